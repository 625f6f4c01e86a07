"""All of Helion's private API that smarttune uses.

Most of it is imported and read only for a kernel's search. If it has changed, that kernel is left to Helion.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import helion
import torch
from helion import autotuner
from helion.autotuner.base_search import BaseSearch

from smarttune.core.config import Config
from smarttune.core.errors import UnsupportedError
from smarttune.integrations.helion_source import Runtime
from smarttune.integrations.takeover import PRIVATE_API_ERRORS, hooked

# These take effect in smarttune's search, or in the parts of Helion that stay around it.
_HONOURED = (
    *("effort", "budget_seconds", "compile_timeout", "precompile_jobs", "random_seed", "seed_configs"),
    *("config_overrides", "config_filter", "force_persistent", "search_acf", "cache"),
    *("accuracy_check", "baseline_fn", "baseline_atol", "baseline_rtol", "overlap_compilation"),
    # This one counts only for a kernel that is fused, which is left to Helion anyway.
    "with_torch_compile_fusion",
)
# These are about Helion's own processes and display, or count only beside `autotune_handoff`.
_WITHOUT_EFFECT = (
    *("precompile", "benchmark_subprocess", "worker_start_timeout", "log_level", "progress_bar"),
    *("handoff_agent", "handoff_budget_seconds", "ignore_errors"),
)
_KNOWN = {f"autotune_{name}" for name in (*_HONOURED, *_WITHOUT_EFFECT)}
_KNOWN |= {"autotuner_fn", "force_autotune", "disable_autotuner_heuristics"}
VERSION = importlib.metadata.version("helion")
NAME = "smarttune"
_VARIABLE = "HELION_AUTOTUNER"
RUNTIME = Runtime(
    "helion.runtime.triton.launcher", ("helion.runtime.triton.helpers", "torch._inductor.runtime.triton_helpers")
)
# The fields that are sizes of tiles, and those others that matter to almost any kernel.
_SIZES = ("block_sizes", "reduction_loops")
_MAJOR = ("num_warps", "num_stages")
# A loop nest with more orders than this gets only those that one swap reaches.
MAX_ORDERS = 24
# Helion's own tolerance, where the user has named a baseline or only one of the two tolerances.
_TOLERANCE = 1e-2
_IS_ABOUT_TUNING = re.compile("autotun|benchmark")
# Some of Helion's settings exist only as variables.
_IS_VARIABLE = re.compile("HELION_(AUTOTUNE|BENCHMARK)_")


class Untimed(Exception):
    """The signal that a kernel keeps Helion's own config, which must not be stored as a winner."""


def unhonoured_settings(settings: Any) -> list[str]:
    """The names of the settings and variables with which a user asks for something that only Helion's tuners do."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    names = (name for name in dir(settings) if _IS_ABOUT_TUNING.search(name) and not name.startswith("_"))
    changed = [
        name for name in names if name not in _KNOWN and _is_changed(getattr(settings, name, None), fields.get(name))
    ]
    judged = {f"HELION_{name.upper()}" for name in _KNOWN} | set(map(_variable_of, fields.values()))
    variables = (name for name in os.environ if _IS_VARIABLE.match(name) and os.environ.get(name, "").strip())
    return changed + sorted(set(variables) - judged)


def _is_changed(value: object, field: dataclasses.Field[Any] | None) -> bool:
    if field is None:
        return bool(value) and not inspect.ismethod(value)
    return bool(value != _default_of(field))


def _variable_of(field: dataclasses.Field[Any]) -> str | None:
    """The environment variable that gives the setting its value."""
    factory = field.default_factory
    first = next(iter(factory.args), None) if isinstance(factory, functools.partial) else None
    return first if isinstance(first, str) and first.startswith("HELION_") else None


def _default_of(field: dataclasses.Field[Any]) -> Any:
    """The value that a setting has if neither the kernel nor the environment sets it."""
    factory: Any = field.default_factory
    if _variable_of(field) is not None:
        return factory.func("a variable that is never set", *factory.args[1:], **factory.keywords)
    return field.default if factory is dataclasses.MISSING else factory()


class HelionKernel:
    """A Helion kernel that is bound to its arguments. Its configs are flat here, with names like `indexing[2]`."""

    def __init__(self, bound: Any, args: Sequence[Any]) -> None:
        from helion.autotuner import config_fragment

        _check_support(bound, args)
        self._bound = bound
        self._settings = bound.settings
        self.args = tuple(args)
        self.name: str = bound.kernel.name
        self.text = inspect.getsource(bound.kernel.fn)
        self.arg_names = list(inspect.signature(bound.kernel.fn).parameters)
        self._generation = bound.config_spec.create_config_generation(
            overrides=self._settings.autotune_config_overrides or None,
            advanced_controls_files=self._settings.autotune_search_acf or None,
        )
        # For each of Helion's flat values: the names of its parts if it is a list, and else its name.
        self._layout: list[str | list[str]] = []
        self.values: dict[str, list[Any]] = {}
        for field, (places, is_sequence) in self._generation._key_to_flat_indices.items():
            for number, place in enumerate(places):
                name = f"{field}[{number}]" if is_sequence else field
                fragment = self._generation.flat_spec[place]
                if isinstance(fragment, config_fragment.ListOf):
                    parts = [f"{name}[{at}]" for at in range(fragment.length)]
                    self._layout.append(parts)
                    self.values |= dict.fromkeys(parts, _values_of(fragment.inner))
                else:
                    self._layout.append(name)
                    self.values[name] = _values_of(fragment)
        self.sizes = [name for name in self.values if name.startswith(_SIZES)]
        self.major = [*self.sizes, *_MAJOR]

    @property
    def joint_steps(self) -> list[Config]:
        """Changes that may pay only together: one value for all loads and stores, and descriptors made on the host."""
        lists = (parts for parts in self._layout if isinstance(parts, list) and parts)
        steps = [dict.fromkeys(parts, value) for parts in lists for value in self.values[parts[0]]]
        if True in self.values.get("host_tensor_descriptors", ()):
            with_descriptors = [step for step in steps if "tensor_descriptor" in step.values()]
            steps += [step | {"host_tensor_descriptors": True} for step in with_descriptors]
        return steps

    @functools.cached_property
    def default(self) -> Config:
        """What Helion launches if it does not tune."""
        return self._as_dict(self._generation.flatten(self._bound.config_spec.default_config()))

    @functools.cached_property
    def seeds(self) -> list[Config]:
        """The first configs to try: the user's, then those of Helion's formulas."""
        given = self._settings.autotune_seed_configs or ()
        listed = [given] if isinstance(given, helion.Config | Mapping) else given
        users = [each if isinstance(each, helion.Config) else helion.Config.from_dict(each) for each in listed]
        pairs = self._generation.user_seed_flat_config_pairs(users) + self._generation.seed_flat_config_pairs()
        return [self._as_dict(flat) for flat, _ in pairs]

    @property
    def limits(self) -> dict[str, Any]:
        """Helion's settings, as arguments of `resolve_settings`."""
        settings = self._settings
        return {
            "max_seconds": settings.autotune_budget_seconds,
            "compile_timeout": settings.autotune_compile_timeout,
            "workers": settings.autotune_precompile_jobs,
            "seed": abs(settings.autotune_random_seed),
        }

    @property
    def is_quick(self) -> bool:
        return bool(self._settings.autotune_effort == "quick")

    @property
    def is_checked(self) -> bool:
        return bool(self._settings.autotune_accuracy_check)

    @property
    def tolerance(self) -> dict[str, float] | None:
        settings = self._settings
        given = {"atol": settings.autotune_baseline_atol, "rtol": settings.autotune_baseline_rtol}
        if settings.autotune_baseline_fn is None and all(value is None for value in given.values()):
            return None
        return {name: _TOLERANCE if value is None else value for name, value in given.items()}

    def baseline_outputs(self) -> tuple[Any, Sequence[Any]] | None:
        """What the user's baseline function returns, and the copies of the arguments as it leaves them."""
        if self._settings.autotune_baseline_fn is None:
            return None
        from helion.autotuner import benchmark_provider

        copies = benchmark_provider._clone_args(self.args, None)
        return self._settings.autotune_baseline_fn(*copies), copies

    def as_own(self, config: Config) -> helion.Config:
        def value(name: str) -> Any:
            return list(config[name]) if isinstance(config[name], tuple) else config[name]

        flat = [value(part) if isinstance(part, str) else list(map(value, part)) for part in self._layout]
        return self._generation.unflatten(flat)

    def normalise(self, config: Config) -> Config | None:
        """The form that Helion gives it, after the user's filter. None if either of them refuses it."""
        try:
            own = self.as_own(config)
        except helion.exc.Base:
            return None
        users_filter = self._settings.autotune_config_filter
        if users_filter is None:
            return self._as_dict(self._generation.flatten(own))
        own = users_filter(own)
        if own is None:
            return None
        # The filter may have changed it. What is launched later must be what the filter gives.
        changed = self._as_dict(self._generation.flatten(own))
        own = self.as_own(changed)
        return changed if users_filter(copy.deepcopy(own)) == own else None

    def source(self, config: Config) -> str:
        """A module with the Triton kernels and the host function."""
        return str(self._bound.to_triton_code(self.as_own(config), output_origin_lines=False))

    def _as_dict(self, flat: Sequence[Any]) -> Config:
        config: Config = {}
        for part, value in zip(self._layout, flat, strict=True):
            config |= {part: value} if isinstance(part, str) else dict(zip(part, value, strict=True))
        return {name: tuple(value) if isinstance(value, list) else value for name, value in config.items()}


def _values_of(fragment: Any) -> list[Any]:
    from helion.autotuner import config_fragment

    if not isinstance(fragment, config_fragment.PermutationFragment):
        return list(fragment.search_values(1000) or [fragment.default()])
    orders = list(itertools.islice(itertools.permutations(range(fragment.length)), MAX_ORDERS + 1))
    if len(orders) <= MAX_ORDERS:
        return orders
    return [orders[0], *map(tuple, fragment.pattern_neighbors(fragment.default()))]


def _check_support(bound: Any, args: Sequence[Any]) -> None:
    from helion.runtime.kernel import BoundKernel

    if not isinstance(bound, BoundKernel):
        raise UnsupportedError("it is to be timed inside other code, as with autotune_with_torch_compile_fusion")
    if bound.settings.backend != "triton":
        raise UnsupportedError(f"its backend is {bound.settings.backend}, and not Triton")
    if not isinstance(args, tuple | list):
        raise UnsupportedError("it is tuned for several shapes at once")
    if bound.env.process_group_name is not None and torch.distributed.is_initialized():
        raise UnsupportedError("it is tuned by several processes together")
    if names := unhonoured_settings(bound.settings):
        raise UnsupportedError(f"it sets {', '.join(names)}")


# Takes a function that gives the kernel, its name, and whether to ignore stored times. None leaves it to Helion.
Tune = Callable[[Callable[[], HelionKernel], str, bool], helion.Config | None]


class _KeepDefault(BaseException):
    """The signal that carries a kernel's default config past all that Helion would time or cache after a search."""


# It has `is_catching` while this thread is inside `_catching_defaults`.
_thread = threading.local()
# These hooks stay for good, as the registered autotuner does.
_hooks = contextlib.ExitStack()


def _catching_defaults(autotune: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "is_catching", False):
        return autotune(*args, **kwargs)
    _thread.is_catching = True
    try:
        return autotune(*args, **kwargs)
    except _KeepDefault as signal:
        return signal.args[0]
    finally:
        _thread.is_catching = False


def register(tune: Tune) -> None:
    """Make `tune` the autotuner that Helion knows by `NAME`."""

    class SmarttuneSearch(BaseSearch):  # type: ignore[misc]
        def autotune(self, *, skip_cache: bool = False, **more: Any) -> helion.Config:
            try:
                winner = tune(lambda: HelionKernel(self.kernel, self.args), self.kernel.kernel.name, skip_cache)
            except Untimed:
                if getattr(_thread, "is_catching", False):
                    raise _KeepDefault(self.config_spec.default_config()) from None
                self._search_policy_cacheable = False
                return self.config_spec.default_config()
            if winner is not None:
                return winner
            own = self._helions_own()
            winner = own.autotune(skip_cache=skip_cache, **more)
            # Helion's cache asks the search how fast its winner is, to choose the best of several.
            self.best_perf_so_far = getattr(own, "best_perf_so_far", math.inf)
            return winner

        def _helions_own(self) -> Any:
            from helion.autotuner.effort_profile import get_effort_profile

            own = autotuner.LFBOTreeSearch
            profile = get_effort_profile(self.settings.autotune_effort)
            options = own.get_kwargs_from_profile(profile, self.settings)
            names = inspect.signature(own).parameters
            return own(self.kernel, self.args, **{name: value for name, value in options.items() if name in names})

    autotuner.search_algorithms[NAME] = SmarttuneSearch
    for module, owner in (("_compiler.backend", "Backend"), ("autotuner.base_cache", "AutotuneCacheBase")):
        # Either is enough for all but `autotune_handoff`.
        with contextlib.suppress(*PRIVATE_API_ERRORS):
            found = getattr(importlib.import_module(f"helion.{module}"), owner)
            _hooks.enter_context(hooked(found, "autotune", _catching_defaults))


def in_helions_cache(bound: Any, args: Sequence[Any]) -> Any:
    """The registered autotuner for this kernel, inside the cache that Helion would put around its own."""
    from helion.runtime.settings import default_autotuner_fn

    thread = threading.get_ident()
    with _naming_ours(lambda named: NAME if threading.get_ident() == thread else named):
        return default_autotuner_fn(bound, args)


def as_default_autotuner() -> contextlib.AbstractContextManager[None]:
    """Meanwhile, Helion takes the registered autotuner unless a kernel or HELION_AUTOTUNER names another."""
    return _naming_ours(lambda named: named or NAME)


def _naming_ours(choose: Callable[[str], str]) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, Helion takes the autotuner whose name `choose` makes of HELION_AUTOTUNER."""
    from helion.runtime import settings

    def read_variable(read: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
        value = read(*args, **kwargs)
        return choose(value) if args[:1] == (_VARIABLE,) else value

    return hooked(settings, "_env_get_str", read_variable)
