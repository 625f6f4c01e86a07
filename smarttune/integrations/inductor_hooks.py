"""All of Inductor's private API that smarttune uses to tune generated kernels."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import triton
from torch._inductor.runtime import coordinate_descent_tuner, triton_heuristics
from triton import JITFunction

from smarttune.core.config import Config
from smarttune.integrations.takeover import PRIVATE_API_ERRORS, hooked, if_this_torch_allows
from smarttune.triton_compat.compiler import Specialisation

# Inductor runs no descent on these kinds of kernel.
_NOT_DESCENDED = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")
# Attributes of an autotuner: the launchers that Inductor has not timed, whether smarttune has left it to Inductor, and
# whether it could take its fast path.
_UNTIMED = "_smarttune_untimed"
_LEFT = "_smarttune_left"
_HAD_FAST_PATH = "_smarttune_had_fast_path"


class GeneratedKernel:
    """One of Inductor's kernels, with the configs that Inductor has for it. The first is the baseline."""

    def __init__(self, autotuner: Any, configs: Sequence[triton.Config], tuned: Iterable[str] | None = None) -> None:
        """By default, what Inductor's descent would tune is `tuned`."""
        if autotuner.fn.fn is None:
            # It was compiled in another process, and came back without its Python function.
            autotuner.fn = autotuner._reload_kernel().fn
        self._autotuner = autotuner
        self._own = own = configs[0]
        self.function: JITFunction = autotuner.fn
        self.name: str = self.function.__name__
        names = autotuner.coordesc_tuner.tunable_fields if tuned is None else tuned
        fields = {name: coordinate_descent_tuner.get_field(own, name) for name in names}
        # Inductor's values of what is tuned.
        self.baseline: Config = {name: value for name, value in fields.items() if value is not None}
        self.own_configs: list[Config] = [
            {name: coordinate_descent_tuner.get_field(each, name) for name in self.baseline} for each in configs
        ]
        # Its loops' lengths, each rounded up to a power of two.
        self.size_hints: Sequence[int] = list((autotuner.size_hints or {}).values())

    @property
    def will_descend(self) -> bool:
        return _will_descend(self._autotuner, [self._own])

    @property
    def is_thorough(self) -> bool:
        """Whether the user has asked Inductor for more than its usual descent."""
        meta = self._autotuner.inductor_meta
        return bool(meta.get("coordinate_descent_check_all_directions")) or (
            meta.get("coordinate_descent_search_radius", 1) > 1
        )

    def values(self, steps: int) -> dict[str, list[int]]:
        """The values within so many steps of the baseline. Beyond Inductor's limits, a kernel may lack its masks."""
        near = self._autotuner.coordesc_tuner.get_neighbour_values
        return {name: near(name, value, radius=steps, include_self=True) for name, value in self.baseline.items()}

    def allows(self, config: Config) -> bool:
        return config in self.own_configs or bool(self._autotuner.coordesc_tuner.is_valid_config(self.as_own(config)))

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


class Descent:
    """A kernel's coordinate descent, which is due. Until it is settled or left, Inductor launches its first config."""

    def __init__(self, autotuner: Any, launcher: Any, inductors_descent: Callable[..., Any]) -> None:
        self._autotuner = autotuner
        self._launcher = launcher
        self._inductors_descent = inductors_descent
        self.id = id(autotuner)
        self.name: str = autotuner.fn.__name__
        # Newer releases of torch would launch past all tuning from the second launch on.
        vars(autotuner).setdefault(_HAD_FAST_PATH, getattr(autotuner, "_cache_eligible", False))
        autotuner._cache_eligible = False

    def open(self) -> GeneratedKernel:
        launchers = [self._launcher, *vars(self._autotuner).get(_UNTIMED, ())]
        return GeneratedKernel(self._autotuner, [each.config for each in launchers])

    def settle(self, winner: triton.Config) -> None:
        """Inductor's own code loads the winner's binary, and puts the winner into its caches."""
        autotuner = self._autotuner
        descent = autotuner.coordesc_tuner
        own = self._launcher.config
        autotuner.coordesc_tuner = _Answer(descent, own if winner == own else winner)
        try:
            self._use([self._inductors_descent(autotuner, self._launcher)])
        finally:
            autotuner.coordesc_tuner = descent

    def leave(self) -> None:
        """Inductor tunes the kernel at its next launch."""
        vars(self._autotuner)[_LEFT] = True
        self._use([self._launcher, *vars(self._autotuner).get(_UNTIMED, ())])

    def _use(self, launchers: list[Any]) -> None:
        self._autotuner.launchers = launchers
        self._autotuner._cache_eligible = vars(self._autotuner)[_HAD_FAST_PATH]
        vars(self._autotuner).pop(_UNTIMED, None)


class DescentTuner(Protocol):
    def may_time(self) -> bool: ...

    def tune(self, descent: Descent, args: Sequence[Any]) -> None:
        """Settle or leave the descent, now or later. `args` are those of the launch that is about to happen."""


@contextlib.contextmanager
def in_place_of_descent(tuner: DescentTuner) -> Iterator[None]:
    """Entering it raises `UnsupportedError` if this torch has no descent to replace."""

    def pick(inductors_pick: Callable[..., None], autotuner: Any, /, *args: Any, **kwargs: Any) -> None:
        """Before its descent, Inductor times its own configs. The search does that sooner."""
        with if_this_torch_allows():
            if (
                not kwargs
                and _will_descend(autotuner, [each.config for each in autotuner.launchers])
                and tuner.may_time()
            ):
                vars(autotuner)[_UNTIMED] = autotuner.launchers[1:]
                autotuner.launchers = autotuner.launchers[:1]
                return
        inductors_pick(autotuner, *args, **kwargs)

    def descend(inductors_descent: Callable[..., Any], autotuner: Any, /, *call: Any, **kwargs: Any) -> Any:
        try:
            launcher, *args = call
            is_candidate = _is_candidate(autotuner)
        except PRIVATE_API_ERRORS:
            return inductors_descent(autotuner, *call, **kwargs)
        if is_candidate or not tuner.may_time():
            launcher.config.found_by_coordesc = True  # Or Inductor would ask again at each launch.
            return launcher
        if not kwargs and _LEFT not in vars(autotuner):
            tuner.tune(Descent(autotuner, launcher, inductors_descent), tuple(args))
            if _LEFT not in vars(autotuner):
                return autotuner.launchers[0]
        if len(autotuner.launchers) > 1:
            autotuner.autotune_to_one_config(*args, **kwargs)
        return inductors_descent(autotuner, autotuner.launchers[0], *args, **kwargs)

    owner = triton_heuristics.CachingAutotuner
    with hooked(owner, "_coordinate_descent_tuning", descend), contextlib.ExitStack() as others:
        hooks = {"autotune_to_one_config": pick, "recheck_autotune_cache": _recheck}
        for name, hook in hooks.items():
            with if_this_torch_allows():
                others.enter_context(hooked(owner, name, hook))
        yield


@contextlib.contextmanager
def around_graphs(around: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Meanwhile, each run of a compiled graph is handed to `around` as a function."""

    def call(inductors_call: Callable[..., Any], *args: Any) -> Any:
        return around(functools.partial(inductors_call, *args))

    with contextlib.ExitStack() as stack:
        with if_this_torch_allows():
            from torch._inductor.output_code import CompiledFxGraph

            stack.enter_context(hooked(CompiledFxGraph, "__call__", call))
        yield


def _recheck(inductors_recheck: Callable[..., None], autotuner: Any, *args: Any, **kwargs: Any) -> None:
    """Restore the winner of a kernel from the cache of graphs. torch 2.11 often overlooks it, and tunes again."""
    stored = None
    with if_this_torch_allows():
        own = [result.config for result in autotuner.compile_results]
        stored = triton_heuristics.check_autotune_cache(own, autotuner.filename, autotuner.inductor_meta)[0][0]
    inductors_recheck(autotuner, *args, **kwargs)
    if getattr(stored, "found_by_coordesc", False):
        with if_this_torch_allows():
            if [result.config for result in autotuner.compile_results] != [stored]:
                (reload_kernel,) = *args, *kwargs.values()
                autotuner.fn = reload_kernel().fn
                autotuner.compile_results = [autotuner._precompile_config(stored)]
            autotuner.compile_results[0].config.found_by_coordesc = True


def _will_descend(autotuner: Any, configs: Iterable[triton.Config]) -> bool:
    """Whether smarttune will be asked in place of the descent."""
    is_wanted = autotuner.inductor_meta.get("coordinate_descent_tuning") and not autotuner.deterministic_mode
    is_tuned = any(getattr(each, "found_by_coordesc", False) for each in configs)
    is_left_out = (
        autotuner.heuristic_type.name in _NOT_DESCENDED or _is_candidate(autotuner) or _LEFT in vars(autotuner)
    )
    return bool(is_wanted) and not is_tuned and not is_left_out


def _is_candidate(autotuner: Any) -> bool:
    """Whether Inductor only times it, to decide on a fusion or a split. A kernel gets its name once it is chosen."""
    return str(autotuner.inductor_meta.get("kernel_name")).startswith("Placeholder.")
