"""Dispatching the calls of a plain function under `smarttune.autotune`."""

import contextvars
import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from smarttune.bench.collectives import Collectives
from smarttune.bench.machine import Machine
from smarttune.bench.snapshot import Snapshot
from smarttune.bench.tensors import Layout, launch_device, may_be_address
from smarttune.core.config import Config, Plain, config_key, digest
from smarttune.core.errors import UnsupportedError
from smarttune.core.fingerprints import fingerprint, inexact_values
from smarttune.core.keys import DispatchKey
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.function_versions import Versions
from smarttune.dispatch.keys import CacheKey, Keys
from smarttune.dispatch.request import Request, TunerOptions
from smarttune.store.winners import Winner
from smarttune.triton_compat.cpu_launch import InterpretingRoute, has_accelerator
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.function import FunctionTunable, function_conditions
from smarttune.tunables.function_call import FunctionCall, classes_with_code
from smarttune.tunables.function_identity import are_kernels_unchanged, call_traits
from smarttune.tunables.function_packing import PackedCall
from smarttune.tunables.identity import compiler_name, describe_arguments

# Set while a tuned function runs. Its kernels have a tuner then, though they look plain.
IN_TUNED_FUNCTION = contextvars.ContextVar("in_tuned_function", default=False)


class FunctionConfig(dict[str, Any]):
    """A function's config. It is a dict, with what the dispatcher and policies need of a `triton.Config`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(config_key(self))

    @property
    def kwargs(self) -> Config:
        return dict(self)

    def all_kwargs(self) -> Config:
        return dict(self)


class FunctionRequest(Request):
    """One call of a tuned function."""

    # A function that fails at its second kernel has run its first, which must not happen twice.
    misfits = ()
    why_stale = "a kernel that it launches was edited, or a setting or an attribute that it reads has changed"
    _packed: PackedCall | None = None

    @functools.cached_property
    def call(self) -> FunctionCall:
        return FunctionCall(self.tuner.__wrapped__, self.args, self.kwargs)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return self.call.given

    @property
    def given(self) -> Mapping[str, Any]:
        return self.call.given

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self.call.tensors

    @property
    def keywords(self) -> dict[str, Any]:
        return self.kwargs

    @functools.cached_property
    def config_set(self) -> ConfigSet:
        assert self.options.space is not None
        if not self.is_abstract:
            self.call.check_space(self.options.space.space)
        return self.options.space

    @functools.cached_property
    def key(self) -> DispatchKey:
        call, space, conditions = self.call, self.config_set.space, function_conditions(self.call.source)
        if inexact := inexact_values(self.keys.values(call.given)):
            conditions["constants"] = digest(inexact)
        if space.points is None and self.options.constraint is not None:
            conditions["constraint"] = fingerprint(self.options.constraint)
        identity = call.name, call.source.digest, self.machine.name, compiler_name(), self.timer
        return DispatchKey(
            *identity, self.keys.named(call.given), conditions=conditions, architecture=self.machine.target.name
        )

    @functools.cached_property
    def machine(self) -> Machine:
        return Machine.of(launch_device(list(self.call.tensors.items())))

    @functools.cached_property
    def description(self) -> tuple[Mapping[str, Plain], str, object]:
        return describe_arguments(self.call.keyed_arguments(), (), may_be_address)

    def tunable(self, expected: Callable[[], object]) -> FunctionTunable:
        checks, prepare = self.options.checks, self.tuner.prepare
        # Only the rank that searches calls `expected`, so that must not wait for the others.
        collectives = Collectives(f"the `expected` of {self.name}", ", though only one rank may call it")
        with collectives.intercepting(), collectives.around_call():
            outputs = expected()
        return FunctionTunable(self.call, self.config_set, self.timer, outputs, checks, prepare, self._packed)

    def layout_to_copy(self, *, reads_tables: bool) -> Layout:
        """The function is pickled now, with all its state. That also finds the last of its tensors."""
        self._packed = PackedCall.of(self.call)
        if self._packed.error:
            raise UnsupportedError(f"it cannot be sent to another process: {self._packed.error}")
        return Layout(self.call.tensors, reads_tables=reads_tables)

    def on_snapshot(self, layout: Layout) -> "FunctionRequest":
        snapshot = Snapshot(layout, {}, keeps_grad=True)
        twin = self._twin(snapshot)
        twin.key, twin.call = self.key, self.call.on_copies(snapshot.counterpart)
        twin._traits = self._traits
        twin.args, twin.kwargs = twin.call.args, twin.call.kwargs
        return twin

    def still_holds(self, winner: Winner, but_for: Collection[str] = ()) -> bool:
        return super().still_holds(winner, but_for) and are_kernels_unchanged(winner.traits)

    def traits_of(self, config: Mapping[str, Any]) -> dict[str, str]:
        return super().traits_of(config) | self._traits

    @functools.cached_property
    def _traits(self) -> dict[str, str]:
        return call_traits(self.call.roots, self.call.source)

    def _make_live(self, config: Config) -> FunctionConfig:
        return FunctionConfig(config)


class _VariadicKeys(Keys):
    """The keys of a function whose `*args` count as one argument."""

    place = 0

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        return super().quick((*args[: self.place], args[self.place :]) if len(args) > self.place else args, kwargs)


def _with_version(keys: Keys, version: int) -> Keys:
    """The keys of a later version of the function end with its number."""

    def quick(args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        key, inner = keys.quick(args, kwargs)
        return (*key, f"version {version}"), inner

    twin = copy.copy(keys)
    vars(twin)["quick"] = quick
    return twin


class FunctionDispatcher(Dispatcher):
    """The dispatcher of a plain function."""

    def __init__(self, tuner: Any, options: TunerOptions, variadic: str | None) -> None:
        super().__init__(tuner, options)
        if variadic is not None:
            self.keys = keys = _VariadicKeys(tuner.arg_names, tuner.keys, options.strategies, in_call_order=False)
            keys.place = tuner.arg_names.index(variadic)
        self.versions = Versions(tuner.__wrapped__, self.name)
        self._keys_by_version = {0: self.keys}

    def run_present_version(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`run`, for a call at which something that the function reads may have changed."""
        with self.versions.around_call() as version:
            if version not in self._keys_by_version:
                self._keys_by_version[version] = _with_version(self._keys_by_version[0], version)
            self.keys = self._keys_by_version[version]
            return self.run(tuner, args, kwargs, None)

    def _launch(self, tuner: Any, config: FunctionConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_launcher:
            self._launcher, self._has_launcher = None if has_accelerator() else InterpretingRoute().call, True
        tuner.best_config, token = config, IN_TUNED_FUNCTION.set(True)
        try:
            if self._launcher is not None:
                return self._launcher(functools.partial(tuner.__wrapped__, *args, **kwargs, **config))
            return tuner.__wrapped__(*args, **kwargs, **config)
        finally:
            IN_TUNED_FUNCTION.reset(token)

    def _request(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionRequest:
        self.versions.add_classes(classes_with_code([*args, *kwargs.values()]))
        return FunctionRequest(tuner, args, kwargs, self.options, self.keys)
