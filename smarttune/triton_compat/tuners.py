"""The members of Triton's `Autotuner` that its manual does not describe.

Frameworks rely on `fn`, `configs`, `keys`, `cache`, `arg_names`, `best_config`, `reset_to_zero` and `restore_value`, so
other modules read those directly.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton import JITFunction, knobs
from triton.runtime import Autotuner
from triton.testing import do_bench

from smarttune.triton_compat.functions import innermost

Callback = Callable[..., Any]
_DO_BENCH = inspect.unwrap(do_bench).__code__


def base_function(tuner: Autotuner) -> Any:
    """The Python function beneath the tuner and all other wrappers."""
    return tuner.base_fn


def tuner_name(tuner: Autotuner) -> str:
    return str(tuner.base_fn.__name__)


def bare_tuner(function: JITFunction) -> Autotuner:
    """A tuner with no configs and no key, for a kernel that has no tuner of its own."""
    return Autotuner(function, function.arg_names, [], [], None, None)


def users_pre_hook(tuner: Autotuner) -> Callback | None:
    """The `pre_hook` that the tuner was given. Without one, Triton makes its own for `reset_to_zero`."""
    return tuner.pre_hook if tuner.user_defined_pre_hook else None


def users_post_hook(tuner: Autotuner) -> Callback | None:
    """The `post_hook` that the tuner was given. Without one, Triton makes its own for `restore_value`."""
    return tuner.post_hook if tuner.user_defined_post_hook else None


def users_do_bench(tuner: Autotuner) -> Any:
    """The timer that the tuner was given, or None if it has Triton's."""
    assigned = vars(tuner).get("do_bench")
    return tuner._do_bench if getattr(assigned, "__module__", "triton.testing") == "triton.testing" else assigned


def timer_options(tuner: Autotuner) -> str:
    """The tuner's deprecated options for timing, or "" if it has none. Winners are stored under this text."""
    if (tuner.num_warmups, tuner.num_reps, tuner.use_cuda_graph) == (None, None, False):
        return ""
    return f"warmup={tuner.num_warmups} rep={tuner.num_reps} use_cuda_graph={tuner.use_cuda_graph}"


def early_pruner(tuner: Autotuner) -> Callback | None:
    """The `early_config_prune` of its `prune_configs_by`."""
    return getattr(tuner, "early_config_prune", None)


def set_early_pruner(tuner: Autotuner, pruner: Callback) -> None:
    tuner.early_config_prune = pruner


def prunes_early(tuner: Autotuner) -> bool:
    """Whether the tuner has an early pruner, or a class that prunes in its own way."""
    is_overridden = getattr(type(tuner), "prune_configs", Autotuner.prune_configs) is not Autotuner.prune_configs
    return is_overridden or bool(early_pruner(tuner))


def has_perf_model(tuner: Autotuner) -> bool:
    return bool(tuner.perf_model)


def has_pruning(tuner: Autotuner) -> bool:
    """Whether its `prune_configs_by` has an early pruner or a performance model."""
    return bool(tuner.early_config_prune or tuner.perf_model)


def run_early_pruning(
    tuner: Autotuner, configs: list[triton.Config], positional: dict[str, Any], kwargs: Mapping[str, Any]
) -> list[triton.Config]:
    """The configs that the tuner's pruning leaves, without its performance model. `positional` is by name."""
    return _prune(tuner, configs, kwargs, nargs=positional, perf_model=None)


def run_perf_model(
    tuner: Autotuner, configs: list[triton.Config], positional: dict[str, Any], kwargs: Mapping[str, Any]
) -> list[triton.Config]:
    """The configs that the tuner's performance model ranks best, or all of them if it has none."""
    if not (tuner.perf_model and configs):
        return configs
    return _prune(tuner, configs, kwargs, nargs=positional, early_config_prune=None)


def _prune(
    tuner: Autotuner, configs: list[triton.Config], kwargs: Mapping[str, Any], **members: Any
) -> list[triton.Config]:
    """Prune with a copy, because Triton reads the call's arguments from the tuner, which other threads share."""
    private = copy.copy(tuner)
    vars(private).update(members)
    private.configs = configs
    return list(private.prune_configs(dict(kwargs)))


def set_search_seconds(tuner: Autotuner, seconds: float) -> None:
    """Leave the duration of the last search where Triton's tuner does."""
    tuner.bench_time = seconds


def set_timings(tuner: Autotuner, milliseconds: Mapping[triton.Config, float]) -> None:
    """Leave each config's time where Triton's tuner does."""
    tuner.configs_timings = {config: [ms] * 3 for config, ms in milliseconds.items()}


def tell_listener(tuner: Autotuner, key: object, *, searched: bool) -> None:
    """Tell Triton's own listener of the key's winner, once the search's duration and timings have been set."""
    listener = getattr(knobs.autotuning, "listener", None)
    if listener is not None:
        listener(
            fn=innermost(tuner.fn),
            key=key,
            best_config=tuner.cache[key],
            configs_timings=tuner.configs_timings,
            duration=tuner.bench_time if searched else None,
            cache_hit=not searched,
        )


def is_triton_timing() -> bool:
    """Whether this thread is inside Triton's own tuner, which is timing a config."""
    timing = inspect.unwrap(Autotuner._bench).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not timing:
        frame = frame.f_back
    return frame is not None


def is_called_by_do_bench() -> bool:
    """Whether Triton's `do_bench` has called the function that asks."""
    return sys._getframe(2).f_code is _DO_BENCH
