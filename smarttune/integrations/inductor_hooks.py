"""All of Inductor's private API that smarttune uses to tune generated kernels."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton
from torch._inductor.runtime import coordinate_descent_tuner, triton_heuristics
from triton import JITFunction

from smarttune.core.config import Config
from smarttune.integrations.takeover import PRIVATE_API_ERRORS, Untimed, hooked
from smarttune.triton_compat.compiler import Specialisation

# Inductor runs no descent on these kinds of kernel.
_NOT_DESCENDED = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")


class GeneratedKernel:
    """One of Inductor's kernels, seen from a config that Inductor has compiled for it."""

    def __init__(self, autotuner: Any, own: triton.Config) -> None:
        if autotuner.fn.fn is None:
            # It was compiled in another process, and came back without its Python function.
            autotuner.fn = autotuner._reload_kernel().fn
        self._autotuner = autotuner
        self._own = own
        self.function: JITFunction = autotuner.fn
        self.name: str = self.function.__name__
        fields = {
            name: coordinate_descent_tuner.get_field(own, name) for name in autotuner.coordesc_tuner.tunable_fields
        }
        # Inductor's values of what its descent would tune.
        self.baseline: Config = {name: value for name, value in fields.items() if value is not None}
        # Its loops' lengths, each rounded up to a power of two.
        self.size_hints: Sequence[int] = list((autotuner.size_hints or {}).values())

    def values(self, steps: int) -> dict[str, list[int]]:
        """The values within so many steps of the baseline. Beyond Inductor's limits, a kernel may lack its masks."""
        near = self._autotuner.coordesc_tuner.get_neighbour_values
        return {name: near(name, value, radius=steps, include_self=True) for name, value in self.baseline.items()}

    def allows(self, config: Config) -> bool:
        return config == self.baseline or bool(self._autotuner.coordesc_tuner.is_valid_config(self.as_own(config)))

    def as_own(self, config: Mapping[str, Any]) -> triton.Config:
        """Inductor's config with these values of the tuned fields."""
        own = copy.copy(self._own)
        own.kwargs = dict(own.kwargs)
        for name in self.baseline:
            coordinate_descent_tuner.set_field(own, name, config[name])
        return own

    def specialise(self, config: Mapping[str, Any]) -> Specialisation:
        """What Inductor would hand to the compiler. It then finds a worker's binary in Triton's cache."""
        own = self.as_own(config)
        meta = self._autotuner._create_compile_meta(own)
        options = self._autotuner._create_compile_options(own, meta)
        return Specialisation(meta["signature"], meta["constants"], meta["configs"][0], options)

    def grid(self, args: Sequence[Any], config: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(self._autotuner._interpret_args_grid(args, self.as_own(self.baseline | dict(config)))[1])

    def fixed_arguments(self, args: Sequence[Any]) -> dict[str, Any]:
        """By name, all of a launch's arguments that are not tuned."""
        constants = self.specialise(self.baseline).constexprs
        passed = [param.name for param in self.function.params if not param.is_constexpr]
        fixed = [param.name for param in self.function.params if param.is_constexpr and param.name not in self.baseline]
        own_args = self._autotuner._interpret_args_grid(args, self._own)[0]
        return dict(zip(passed, own_args, strict=True)) | {name: constants[name] for name in fixed}


class _Answer:
    """A stand-in for Inductor's descent, which knows the winner already."""

    def __init__(self, descent: object, winner: triton.Config) -> None:
        self._descent = descent
        self._winner = winner

    def autotune(self, *_: object, **__: object) -> triton.Config:
        return self._winner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._descent, name)


# Gives the kernel when called. That may fail, and the callee decides what to do then.
Opener = Callable[[], GeneratedKernel]


@contextlib.contextmanager
def in_place_of_descent(
    tune: Callable[[str, Opener, Sequence[Any]], triton.Config | None], foresee: Callable[[Sequence[Opener]], None]
) -> Iterator[None]:
    """Meanwhile, `tune` gets each kernel's name and arguments where the descent would run. None leaves it to that.

    `foresee` hears of such a kernel once Inductor has compiled it, from each config that the descent may start at.
    Entering it raises `UnsupportedError` if this torch has no descent to replace.
    """

    def descend(inductors_descent: Callable[..., Any], autotuner: Any, /, *call: Any, **kwargs: Any) -> Any:
        try:
            launcher, *args = call
            name = autotuner.fn.__name__
            opener = functools.partial(GeneratedKernel, autotuner, launcher.config)
            is_candidate = _is_candidate(autotuner)
        except PRIVATE_API_ERRORS:
            return inductors_descent(autotuner, *call, **kwargs)
        try:
            if is_candidate:
                raise Untimed
            winner = None if kwargs else tune(name, opener, tuple(args))
        except Untimed:
            launcher.config.found_by_coordesc = True  # Or Inductor would ask again at each launch.
            return launcher
        if winner is None:
            return inductors_descent(autotuner, launcher, *args, **kwargs)
        # Inductor's own code loads the winner's binary, and puts the winner into its caches.
        descent = autotuner.coordesc_tuner
        autotuner.coordesc_tuner = _Answer(descent, launcher.config if winner == launcher.config else winner)
        try:
            return inductors_descent(autotuner, launcher, *args)
        finally:
            autotuner.coordesc_tuner = descent

    def precompile(inductors_precompile: Callable[..., Any], autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        answer = inductors_precompile(autotuner, *args, **kwargs)
        with _if_this_torch_allows():
            configs = [launcher.config for launcher in autotuner.launchers]
            if configs and _will_descend(autotuner, configs):
                foresee([functools.partial(GeneratedKernel, autotuner, config) for config in configs])
        return answer

    owner = triton_heuristics.CachingAutotuner
    with hooked(owner, "_coordinate_descent_tuning", descend), contextlib.ExitStack() as others:
        for name, hook in (("precompile", precompile), ("recheck_autotune_cache", _recheck)):
            with _if_this_torch_allows():
                others.enter_context(hooked(owner, name, hook))
        yield


@contextlib.contextmanager
def before_generating(get_ready: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, `get_ready` is called whenever Inductor prepares to generate kernels with the descent turned on.

    That does not happen for a graph from its cache.
    """

    def init(inductors_init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        inductors_init(*args, **kwargs)
        with _if_this_torch_allows():
            if torch._inductor.config.coordinate_descent_tuning:
                get_ready()

    with contextlib.ExitStack() as stack:
        with _if_this_torch_allows():
            # Inductor may be in the middle of importing this when it imports `triton_heuristics`.
            from torch._inductor.codegen.triton import TritonScheduling

            stack.enter_context(hooked(TritonScheduling, "__init__", init))
        yield


def _if_this_torch_allows() -> contextlib.AbstractContextManager[None]:
    """Around work that only saves time. The search does without it if the private API has changed."""
    return contextlib.suppress(*PRIVATE_API_ERRORS)


def _recheck(inductors_recheck: Callable[..., None], autotuner: Any, *args: Any, **kwargs: Any) -> None:
    """Restore the winner of a kernel from the cache of graphs. torch 2.11 often overlooks it, and tunes again."""
    stored = None
    with _if_this_torch_allows():
        own = [result.config for result in autotuner.compile_results]
        stored = triton_heuristics.check_autotune_cache(own, autotuner.filename, autotuner.inductor_meta)[0][0]
    inductors_recheck(autotuner, *args, **kwargs)
    if getattr(stored, "found_by_coordesc", False):
        with _if_this_torch_allows():
            if [result.config for result in autotuner.compile_results] != [stored]:
                (reload_kernel,) = *args, *kwargs.values()
                autotuner.fn = reload_kernel().fn
                autotuner.compile_results = [autotuner._precompile_config(stored)]
            autotuner.compile_results[0].config.found_by_coordesc = True


def _will_descend(autotuner: Any, configs: Sequence[triton.Config]) -> bool:
    is_wanted = autotuner.inductor_meta.get("coordinate_descent_tuning") and not autotuner.deterministic_mode
    is_tuned = any(getattr(config, "found_by_coordesc", False) for config in configs)
    is_left_out = autotuner.heuristic_type.name in _NOT_DESCENDED or _is_candidate(autotuner)
    return bool(is_wanted) and not is_tuned and not is_left_out


def _is_candidate(autotuner: Any) -> bool:
    """Whether Inductor only times it, to decide on a fusion or a split. A kernel gets its name once it is chosen."""
    return str(autotuner.inductor_meta.get("kernel_name")).startswith("Placeholder.")
