"""The backend for Triton kernels: turns a config into plain data for the workers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smarttune.backends.triton import private
from smarttune.backends.triton.call import Call, canonical_grid
from smarttune.backends.triton.compile_worker import CompileJob, compile_job
from smarttune.backends.triton.copying import CopyingBackend
from smarttune.backends.triton.hooks import Sandbox
from smarttune.backends.triton.launch import Launch, Pointer, Source, map_leaves
from smarttune.backends.triton.machine import Machine
from smarttune.backends.triton.shipping import ship
from smarttune.backends.triton.tensors import Layout, is_tensor
from smarttune.core.backend import Candidate, Failure, Task
from smarttune.core.config import Config, config_key, format_config
from smarttune.core.errors import InputError, describe
from smarttune.core.trial import Status


@dataclass(frozen=True)
class _Prepared:
    """A config after its hooks, heuristics and grid have run, which they do once."""

    specialisation: bytes
    grid: tuple[int, int, int]
    arguments: bytes
    regions: tuple[int | None, ...]
    patches: tuple[tuple[int, Source], ...]


class TritonBackend(CopyingBackend):
    def __init__(
        self,
        call: Call,
        layout: Layout,
        machine: Machine,
        pre_hooks: Mapping[str, Callable[..., Any] | None],
        expected: Mapping[str, tuple[Any, Any]],
        timer: str,
    ) -> None:
        super().__init__(call.name, layout, machine, expected, timer)
        self._call, self._pre_hooks = call, pre_hooks
        try:
            with private.PATCH_LOCK:
                call.function.cache_key  # noqa: B018  (computed now, so that it travels with the kernel)
                self._kernel = ship(call.function)
        except Exception as error:
            raise InputError(f"{call.name} cannot be compiled: {describe(error)}") from error
        self._specialise = private.Specialiser(call.function, machine.target)
        self._prepared: dict[str, _Prepared] = {}
        self._sandbox: Sandbox | None = None

    def check(self, configs: Sequence[Config]) -> None:
        """Raise if none of these configs can be launched: the fault is then in the grid, the hooks or the arguments."""
        errors = []
        for config in configs:
            try:
                self._prepare(config)
            except Exception as error:
                errors.append(error)
            else:
                return
        first = errors[0]
        cause = str(first) if isinstance(first, InputError) else describe(first)
        raise InputError(f"{self._call.name} cannot be launched with {format_config(configs[0])}: {cause}") from first

    def grid_of(self, config: Config) -> tuple[int, ...] | None:
        with contextlib.suppress(Exception):
            return self._prepare(config).grid
        return None

    def compile_task(self, config: Config) -> Task | Failure:
        try:
            prepared = self._prepare(config)
        except Exception as error:
            return Failure(Status.LAUNCH_ERROR, describe(error))
        return Task(
            compile_job, (CompileJob(self._kernel, prepared.specialisation, self.machine.target, self._environment),)
        )

    def launch_of(self, candidate: Candidate) -> Launch:
        ready, key = self._prepare(candidate.config), config_key(candidate.config)
        code = self._kernel if self.machine.gpu is None else b""
        return Launch(key, candidate.binary, ready.grid, ready.arguments, ready.regions, ready.patches, code)

    def as_users_config(self, config: Config) -> Any:
        return self._call.triton_config(config)

    @contextlib.contextmanager
    def scratch_arguments(self) -> Iterator[dict[str, Any] | None]:
        """Arguments on which the caller's process may launch, or None if the GPU has no room for them."""
        given, blocks = self._call.given, self._layout.blocks
        sandbox = None if self._in_place else self._own_sandbox()
        if sandbox is None or not sandbox.is_beside_originals():
            yield None
        elif self._layout.holds_addresses(given) or any(block.device != self._layout.device for block in blocks):
            # Addresses would lead from the copies back to the originals, and a copy of pinned memory is not pinned.
            with sandbox.as_backup():
                yield given
        else:
            yield sandbox.arguments(given)

    def _own_sandbox(self) -> Sandbox:
        assert self._stage is not None
        self._sandbox = self._sandbox or Sandbox(self._layout, self._stage)
        return self._sandbox

    def _release(self) -> None:
        self._sandbox = None
        super()._release()

    def _prepare(self, config: Config) -> _Prepared:
        key = config_key(config)
        if key in self._prepared:
            return self._prepared[key]
        call, pre_hook, sandbox = self._call, self._pre_hooks.get(key), None
        if pre_hook or call.run_hooks or call.before_trial or call.after_trial:
            sandbox = self._own_sandbox()
        with self.machine.as_triton_target():
            arguments = call.arguments(config, sandbox.arguments(call.given) if sandbox else call.given, pre_hook)
            bound = call.bound(arguments)
            grid = canonical_grid(call.grid(dict(bound)) if callable(call.grid) else call.grid)
        specialisation = self._specialise(arguments)
        self._signature = specialisation.signature
        pointers: list[Pointer] = []

        def detach(leaf: Any, name: str) -> Any:
            if is_tensor(leaf):
                pointers.append(self._layout.pointer(leaf, sandbox.original_address(leaf) if sandbox else None))
                return pointers[-1]
            return self._layout.as_address(leaf) or leaf

        detached = ship({name: map_leaves(value, detach, name) for name, value in bound.items()})
        regions, patches = tuple(pointer.region for pointer in pointers), sandbox.patches() if sandbox else ()
        if call.after_trial is not None:
            call.after_trial(arguments, exception=None)
        self._prepared[key] = _Prepared(ship(specialisation), grid, detached, regions, patches)
        return self._prepared[key]
