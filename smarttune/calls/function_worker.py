"""Calling a user's function on the copies, in the timing worker, with binaries that the compile workers have built.

Nobody knows a config's binaries until the function launches its kernels. So the first launch that lacks its binary
turns the call into a dry run, in which launches are only noted. That ends when the host reads a tensor, whose values
no kernel has computed, and the next call then gets further.
"""

import contextlib
import functools
import gc
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from triton import JITFunction, OutOfResources
from triton.compiler import CompiledKernel

from smarttune.bench.launch import (
    Device,
    FunctionFailed,
    Launch,
    Memory,
    Method,
    MissingBinary,
    Observed,
    Unready,
    View,
)
from smarttune.bench.runner import dying_after
from smarttune.bench.tensors import dtype_name, has_memory, named_tensors, tensor_at, unwrap
from smarttune.bench.watching import OperatorWatch, TensorUse
from smarttune.calls.function_variables import Overlay, Reach, Reached, as_tensor, reachable, with_tensors
from smarttune.calls.identity import place_of
from smarttune.core.backend import Access, Binary, Compiled, Failure, Outlines
from smarttune.core.checks import Checks
from smarttune.core.config import Config
from smarttune.core.errors import TuningError, describe, is_library
from smarttune.torch_compat.dynamo import CompiledCode
from smarttune.torch_compat.graphs import GraphRecorder
from smarttune.torch_compat.objects import is_wrapper, missing_namespace
from smarttune.torch_compat.side_effects import Collectives, OutsideEffects, noting_use_of_ranks
from smarttune.torch_compat.state import TorchState, apply_settings, keeping_random_state, read_settings
from smarttune.triton_compat.compile_worker import compile_here
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.cpu_launch import PrebuiltKernel
from smarttune.triton_compat.functions import by_name
from smarttune.triton_compat.routing import routed
from smarttune.triton_compat.shipping import ship
from smarttune.triton_compat.targets import Target
from smarttune.triton_compat.tuners import is_triton_timing

# A dry run ends after so many launches, in case its loop waits for a result that never comes.
MAX_DRY_LAUNCHES = 1000
# In a new worker, a config that has run before or that uses torch.compile gets so much more time for its imports.
WARM_UP_SECONDS = 60.0
MAX_FRAMES = 8


@dataclass(frozen=True)
class Instance:
    """A function with arguments on the copies. Each trial gets a new one, without what other configs have cached."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The names of `args`.
    names: Sequence[str]
    tensors: Mapping[str, torch.Tensor]
    # The trial's own values for variables that it shares with its process.
    overlay: Overlay = field(default_factory=Overlay)
    # In the caller's process: the tensors in objects, which a call must not leave replaced.
    captured: Sequence[Reached] = ()
    # Whether the function can reach a tensor that wraps others, such as a `DTensor`.
    has_wrappers: bool = True

    def find_wrappers(self) -> dict[str, torch.Tensor]:
        holders = [*zip(self.names, self.args, strict=True), *self.kwargs.items(), ("self", self.function)]
        found = (each for name, value in holders for each in reachable(value, name))
        return {each.name: each.value for each in found if is_wrapper(type(each.value))}

    @functools.cached_property
    def _leaves(self) -> dict[str, torch.Tensor]:
        """The tensors in which a backward pass may leave gradients. A wrapper has its own."""
        wrappers = self.find_wrappers() if self.has_wrappers else {}
        return {name: tensor for name, tensor in {**wrappers, **self.tensors}.items() if tensor.is_leaf}

    def call(self, config: Config, watching: contextlib.AbstractContextManager[None] | None) -> list[Reached]:
        """Call the function, with new lists and dicts, and with the gradients that the caller had.

        `watching` goes around the function alone. Without it the call is only timed, and gives no results.
        """
        args, kwargs = with_tensors((self.args, self.kwargs), lambda tensor: tensor)
        leaves = self._leaves
        with contextlib.ExitStack() as stack:
            for tensor in leaves.values():
                stack.callback(setattr, tensor, "grad", tensor.grad)
            stack.enter_context(self.overlay.applied())
            for each in self.captured:
                stack.callback(each.put_back)
            with watching or contextlib.nullcontext():
                result = self.function(*args, **kwargs, **config)
            return [] if watching is None else self._results(result, args, kwargs)

    def _results(self, result: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Reached]:
        """What the call has returned, and the new tensors that it has left in gradients or in its arguments."""
        returned = reachable(result, "return", is_result=True)
        left = []
        for name, leaf in self._leaves.items():
            if leaf.grad is not None:
                left += reachable(leaf.grad, f"{name}.grad")
        if not returned:
            # It may have assigned its result to an item or an attribute of an argument.
            for name, value in [*zip(self.names, args, strict=True), *kwargs.items()]:
                left += [each for each in reachable(value, name) if "._" not in each.name]
        given = set(map(id, self.tensors.values()))
        for each in left:
            if not is_wrapper(type(each.value)) and has_memory(each.value) and id(each.value) not in given:
                returned.append(each._replace(name=f"new {each.name}") if each.name in self.tensors else each)
        return returned


@dataclass(frozen=True)
class CallContext:
    """What all calls in one search have in common."""

    target: Target
    state: TorchState
    # Which results are compared. The user's check functions stay in the caller's process.
    checks: Checks
    timer: str
    in_caller: bool
    uses_torch_compile: bool
    # Whether the program has a process group, and what stands in for its other ranks.
    is_distributed: bool
    collectives: Collectives


class _Stop(BaseException):
    """The signal that a dry run can learn no more. It is no `Exception`, so that the function cannot catch it."""


@dataclass
class _CheckedCall:
    """The state of one call under watch."""

    launch: Launch
    instance: Instance | None
    watch: OperatorWatch
    outside: OutsideEffects
    missing: dict[str, MissingBinary] = field(default_factory=dict)
    dry_launches: int = 0
    # What made the call unlike a real one.
    lack: Unready | None = None


class LoadedFunction:
    """The caller of a user's function in one search. It is the route of the launches that the function makes."""

    def __init__(
        self,
        context: CallContext,
        device: Device,
        new_instance: Callable[[], Instance],
        storages: Sequence[tuple[int, StorageWeakRef]],
        find_lack: Callable[[], Unready | None] | None,
    ) -> None:
        """`storages` are those of the copies, each with its address. `find_lack` is asked after first calls."""
        self._find_lack = find_lack
        self._context = context
        self._device = device
        self._storages = storages
        self._new_instance: Callable[[], Instance] | None = new_instance
        self._state = context.state
        self._on_gpu = context.state.device.type == "cuda"
        self._kernels: dict[int, tuple[JITFunction, PrebuiltKernel]] = {}
        self._binaries: dict[str, Binary] = {}
        self._checked: _CheckedCall | None = None
        self._is_warm = False
        # A capture that fails can leave torch in a bad state, which the caller's process must be spared.
        self._graphs = GraphRecorder() if self._on_gpu and not context.in_caller else None
        self._compiled = CompiledCode() if context.uses_torch_compile else None
        # A config may change torch's settings, which neither the next one nor the program must find.
        self._settings = read_settings()
        self._at_close = contextlib.ExitStack()
        self._at_close.callback(apply_settings, self._settings)
        if self._compiled is not None:
            self._at_close.callback(self._compiled.close)
        if context.in_caller:
            self._at_close.enter_context(context.collectives.intercepting())
            self._at_close.enter_context(keeping_random_state())

    def call(
        self, launch: Launch, returned: Mapping[str, Memory], timeout: float, earlier: Observed | None
    ) -> Observed:
        assert self._new_instance is not None
        self._binaries |= launch.kernels or {}
        if earlier is None:
            apply_settings(self._settings)
        watch = OperatorWatch(self._state.device, self._stop_if_dry, self._context.collectives.check_operator)
        instance = earlier.instance if earlier else self._new_instance()
        checked = _CheckedCall(launch, instance, watch, OutsideEffects(self._stop_if_dry))
        self._checked = checked
        del instance
        if not self._is_warm and (self._compiled or not launch.is_first_call):
            timeout += WARM_UP_SECONDS
            self._is_warm = True
        self._state.seed()
        try:
            with self._time_limit(timeout), self._finding_lacks(checked):
                outlines = self._call_checked(checked, returned)
        except (_Stop, Exception):
            # After a missing binary, the function has met values that no kernel computed.
            if not (checked.missing or checked.lack):
                raise
        finally:
            self._checked = None
        if checked.missing or checked.lack:
            checked.instance = None
            has_garbage = bool(checked.missing) and not self._context.in_caller and watch.has_survivors()
            raise replace(checked.lack or Unready(checked.missing), has_left_garbage=has_garbage)
        written = frozenset(watch.written)
        return Observed(outlines, written, watch.precision, watch.reads_on_host, checked.instance, watch.roundings)

    def for_timing(self, launch: Launch, observed: Observed, timeout: float) -> tuple[Callable[[], None], Method]:
        config = pickle.loads(launch.arguments)

        def call() -> None:
            with self._time_limit(timeout):
                self._call(observed.instance, config, None)

        if observed.reads_on_host or self._context.timer == "wall":
            return call, "GPU events with host gaps"
        if self._graphs is None:
            return call, "GPU events"
        replay = self._graphs.capture(call)
        if replay is None:
            return call, "GPU events with host gaps"
        # The first replay uploads the graph.
        self._device.first_launch(replay, timeout)
        return replay, "CUDA graph"

    def close(self) -> list[int]:
        self._graphs = None
        self._new_instance = None
        self._kernels = {}
        self._at_close.close()
        if not self._context.in_caller:
            if self._on_gpu:
                torch.cuda.empty_cache()
            return []
        # A function that has kept an argument, as in a cache, would leave the caller with a pointer to freed memory.
        if not all(storage.expired() for _, storage in self._storages):
            gc.collect()
        return [address for address, storage in self._storages if not storage.expired()]

    def launch(
        self, kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        checked = self._checked
        if checked is None:
            return self._prebuilt(kernel).run(args, kwargs, grid, warmup)
        with checked.outside.watching(False), checked.watch.paused():
            with self._time_limit(0.0):
                name = self._look_up(checked, kernel, args, kwargs)
            if checked.missing:
                checked.dry_launches += 1
                if checked.launch.if_missing == "stop" or checked.dry_launches > MAX_DRY_LAUNCHES or is_triton_timing():
                    raise _Stop
                checked.outside.is_dry = True
                return None
            prebuilt = self._prebuilt(kernel)
            uses = [] if warmup else _uses(prebuilt.function, args, kwargs, self._binaries[name])
            checked.watch.roundings.note_launch(self._binaries[name], [use.tensor for use in uses])
            with checked.watch.around_launch(uses):
                return prebuilt.run(args, kwargs, grid, warmup)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._stop_if_dry()
        with self._unwatched():
            yield

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Around work inside a call that is not the function's own, such as a compilation."""
        with contextlib.ExitStack() as stack:
            if self._checked is not None:
                stack.enter_context(self._checked.outside.watching(False))
                stack.enter_context(self._checked.watch.paused())
            stack.enter_context(self._time_limit(0.0))
            yield

    @contextlib.contextmanager
    def _finding_lacks(self, checked: _CheckedCall) -> Iterator[None]:
        """Note what the program has and a config's first call has missed. Such a call does not count."""
        context = self._context
        uses_ranks = list[bool]()
        lacks_ranks = context.is_distributed and not context.in_caller
        try:
            with noting_use_of_ranks(uses_ranks) if lacks_ranks else contextlib.nullcontext():
                yield
        except FunctionFailed as error:
            if lacks_ranks and "/torch/distributed/" in str(error):
                uses_ranks.append(True)
            raise
        finally:
            if checked.launch.is_first_call and (uses_ranks or context.collectives.refusal):
                checked.lack = Unready(needs_caller="it uses torch.distributed")
            elif checked.launch.is_first_call and self._find_lack is not None:
                checked.lack = self._find_lack()

    def _prebuilt(self, kernel: JITFunction) -> PrebuiltKernel:
        if id(kernel) not in self._kernels:
            made = PrebuiltKernel(kernel, self._context.target, self._find, on_gpu=self._on_gpu)
            self._kernels[id(kernel)] = kernel, made
        return self._kernels[id(kernel)][1]

    def _look_up(
        self, checked: _CheckedCall, kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str:
        """The name of the launch's binary. It is at hand afterwards, or else noted as missing."""
        prebuilt = self._prebuilt(kernel)
        launch = checked.launch
        spec = prebuilt.specialise(args, kwargs)
        name = prebuilt.name_of(spec)
        if name in (launch.kernels or ()) or name in checked.missing:
            return name
        if launch.if_missing == "compile" or (not checked.missing and self._must_go_on(checked)):
            self._find(prebuilt, spec)
        else:
            checked.missing[name] = MissingBinary(prebuilt.shipped, ship(spec), place_of(kernel), spec.plain_signature)
        return name

    def _must_go_on(self, checked: _CheckedCall) -> bool:
        """Whether giving up would leave a half-written file, or an unfilled tensor in a package of the program's."""
        instance = checked.instance if self._context.in_caller else None
        held = Reach(instance.function, instance.args, instance.kwargs).tensors if instance else ()
        return checked.outside.has_begun_file or any(map(checked.watch.has_allocated, held))

    def _call_checked(self, checked: _CheckedCall, regions: Mapping[str, Memory]) -> Outlines:
        assert checked.instance is not None
        try:
            try:
                with checked.watch:
                    config = pickle.loads(checked.launch.arguments)
                    results = self._call(checked.instance, config, checked.outside.watching())
            finally:
                if self._on_gpu:
                    torch.cuda.synchronize()
        except OutOfResources:
            raise
        except (Exception, SystemExit) as error:
            namespace = missing_namespace(error)
            if namespace and checked.launch.is_first_call and not self._context.in_caller:
                raise Unready(lacks_operators=namespace) from None
            raise FunctionFailed(_explain(error)) from error
        self._stop_if_dry()
        checked.watch.raise_overruns()
        collectives = self._context.collectives
        collectives.compare_with_other_configs()
        results += [Reached(f"all_reduce[{place}]", each, True) for place, each in enumerate(collectives.sent)]
        return self._copy_out(checked, results, regions)

    def _call(
        self, instance: Instance, config: Config, watching: contextlib.AbstractContextManager[None] | None
    ) -> list[Reached]:
        context = self._context
        with contextlib.ExitStack() as stack:
            if context.in_caller:
                stack.enter_context(context.collectives.around_call(keeps_sent=watching is not None))
            stack.enter_context(self._state.in_this_thread())
            stack.enter_context(routed(self, all_threads=not context.in_caller))
            if self._compiled is not None:
                stack.enter_context(self._compiled.around_call(self._unwatched))
            return instance.call(config, watching)

    def _copy_out(self, checked: _CheckedCall, results: list[Reached], regions: Mapping[str, Memory]) -> Outlines:
        checks = self._context.checks
        compared = {each.name: as_tensor(each.value) for each in results if checks.rule_for(each.name) is not False}
        outlines = {name: (dtype_name(tensor), tuple(tensor.shape)) for name, tensor in compared.items()}
        for name, tensor in compared.items():
            if not tensor.numel():
                continue
            room = regions.get(name)
            size = tensor.numel() * getattr(torch, room.dtype).itemsize if room else 0
            if room is not None and room.view is not None and size <= room.view.size:
                view = View((tensor.numel(),), (1,), size, on_host=False)
                tensor_at(room.address, room.dtype, view, on_gpu=self._on_gpu).view(tensor.shape).copy_(tensor)
                checked.watch.roundings.note_returned(tensor, room.address)
            elif checked.launch.is_first_call:
                raise Unready(returned=outlines)
        return outlines

    def _find(self, kernel: PrebuiltKernel, spec: Specialisation) -> CompiledKernel:
        name = kernel.name_of(spec)
        with self._time_limit(0.0):
            if name not in self._binaries:
                answer = compile_here(kernel.function, spec, self._context.target)
                if isinstance(answer, Failure):
                    raise answer.exception or TuningError(answer.error)
                assert isinstance(answer, Compiled), "only a compilation with a limit is dropped"
                self._binaries[name] = answer.binary
            return self._device.kernel_of(self._binaries[name])

    def _stop_if_dry(self) -> None:
        if self._checked is not None and self._checked.missing:
            raise _Stop

    def _time_limit(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """End the worker if the block takes longer. 0 seconds stop the clock, for work that is not the function's."""
        return contextlib.nullcontext() if self._context.in_caller else dying_after(seconds)


def _uses(kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], binary: Binary) -> list[TensorUse]:
    arguments = by_name(kernel, args) | kwargs
    tensors = named_tensors({name: arguments[name] for name in kernel.arg_names if name in arguments})
    access = binary.access
    if access is None or len(access.writes) != len(tensors):
        access = Access((True,) * len(tensors), (True,) * len(tensors))
    return [
        TensorUse(unwrap(tensor), f"the tensor that {kernel.__name__} gets as {name}", reads, writes)
        for (name, tensor), reads, writes in zip(tensors, access.reads, access.writes, strict=True)
    ]


def _explain(error: BaseException) -> str:
    """The error with the user's part of its traceback."""
    if isinstance(error, torch.OutOfMemoryError):
        free, total = torch.cuda.mem_get_info()
        if free + torch.cuda.memory_reserved() > total / 2:
            # Torch's own words would count as trouble with the host.
            return "it allocates more than the GPU has, though most of that is free"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    text = describe(error)
    if frames:
        text += "\nTraceback (most recent call last):\n" + "".join(traceback.format_list(frames[-MAX_FRAMES:]))
    return text.rstrip()
