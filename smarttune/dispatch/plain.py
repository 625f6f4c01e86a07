"""Tuning the launch options of kernels that have no tuner, for `install(plain=True)`."""

import ast
import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch
import triton
from triton import JITFunction
from triton.runtime import Autotuner

from smarttune.bench.launch import is_descriptor
from smarttune.bench.tensors import is_tensor
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.kernel_arguments import triton_config
from smarttune.core.checks import Checks
from smarttune.core.config import CONFIG_OPTIONS, Config, Plain, config_key, plain
from smarttune.core.errors import NothingLaunched
from smarttune.core.modes import RUNNING_SWEEPS
from smarttune.core.settings import Settings
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.functions import IN_TUNED_FUNCTION
from smarttune.dispatch.kernels import KernelLookup
from smarttune.dispatch.keys import CacheKey, Key, Keys
from smarttune.dispatch.lookup import Lookup, TunerOptions
from smarttune.engine.result import SearchOptions
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.search.space import Space
from smarttune.store.winner import Winner
from smarttune.triton_compat.compiler import lacking_options, option_defaults
from smarttune.triton_compat.cpu_launch import stand_in_launcher
from smarttune.triton_compat.functions import as_compilable, is_jit, parameters_of, source_text, variadic_name
from smarttune.triton_compat.routing import current_route
from smarttune.triton_compat.sources import ModulePart, used_names
from smarttune.triton_compat.tuners import bare_tuner

# What `_bucket` gives, with its commonest cases written out.
_INLINE_BUCKET = (
    "({0}.dtype, ({0}.numel() - 1).bit_length()) if _type({0}) is _Tensor "
    "else (({0} - 1).bit_length(), {0} % 16 == 0) if _type({0}) is _int else None if {0} is None else _bucket({0})"
)
# The values that are tried, besides the caller's own.
VALUES: Mapping[str, Sequence[int | None]] = {
    "num_warps": (1, 2, 4, 8, 16, 32),
    "num_stages": (1, 2, 3, 4, 5),
    "maxnreg": (32, 48, 64, 96, 128, None),
}
# One winner serves a whole bucket of sizes, so replacing the author's choice takes a clear gain.
LEAST_GAIN = 0.03
# After so many keys that could not be tuned, the fault is taken to be the kernel's.
MAX_REFUSALS = 3
# Nobody has picked these configs, so some compile very slowly. Even a small space therefore gets relative deadlines,
# and short ones: a config that takes far longer than the author's has too few warps for its tiles.
_CONSTANTS = replace(DEFAULT_CONSTANTS, always_exhaustive=0, exhaustive_per_worker=0, max_deadline_factor=5.0)


class PlainKeys(Keys):
    """The keys of a kernel whose author named none: its constexprs, its dtypes and its sizes in powers of two.

    Whether an integer is a multiple of 16 counts too, because Triton compiles another binary for those.
    """

    has_buckets = True

    def __init__(self, function: JITFunction, options: Mapping[str, Any]) -> None:
        """`options` are the launch options that the caller passes."""
        self._options = options
        self._names = tuple(function.arg_names)
        self._constants = frozenset(name for name, each in parameters_of(function).items() if each.is_constexpr)
        self.of_call = _key_function(function, self._constants)

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        passed = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        return self.of_call(*args, **passed), ()

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self._names if name in self._constants and name in arguments}

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Plain]:
        found = {name: _describe(_bucket(arguments[name])) for name in self._names if name in arguments}
        return {name: plain(value) for name, value in (found | self.values(arguments) | dict(self._options)).items()}


def _key_function(function: JITFunction, constants: Collection[str]) -> Callable[..., Key]:
    """A function with the kernel's parameters that gives the key.

    Every launch of the program calls it, so it is generated as Triton's binder is, with no loop and few calls.
    """
    names = function.arg_names
    variadic = variadic_name(function)
    parameters = "".join(f"*{name}, " if name == variadic else f"{name}=None, " for name in names)
    items = "".join(f"{name if name in constants else _INLINE_BUCKET.format(name)}, " for name in names)
    source = f"lambda {parameters}**_options: ({items}*_options.items(),)"
    made: Callable[..., Key] = eval(source, {"_type": type, "_int": int, "_Tensor": torch.Tensor, "_bucket": _bucket})
    return made


def _bucket(value: Any) -> Any:
    if type(value) is float:
        return "float"
    if value is None or isinstance(value, bool | str):
        return value
    if type(value) is int:
        return (value - 1).bit_length(), value % 16 == 0
    if isinstance(value, torch.Tensor):
        return value.dtype, (value.numel() - 1).bit_length()
    if isinstance(value, tuple):
        return "tuple", *map(_bucket, value)
    if is_descriptor(value):
        return "tuple", _bucket(value.base), str(value.block_shape)
    if is_tensor(value):
        return str(value.dtype)
    return type(value).__name__


def _describe(bucket: Any) -> Any:
    if not isinstance(bucket, tuple):
        return bucket
    if bucket[0] == "tuple":
        return tuple(map(_describe, bucket[1:]))
    if isinstance(bucket[0], torch.dtype):
        return f"{str(bucket[0]).removeprefix('torch.')}[up to {2 ** bucket[1]}]"
    return f"up to {2 ** bucket[0]}" + " in steps of 16" * bucket[1]


class PlainLookup(KernelLookup):
    """One plain launch. The caller's options are the baseline, the reference output, and the only fallback."""

    may_guess = has_users_key = False

    @property
    def triton_can_take_over(self) -> bool:
        return True

    @functools.cached_property
    def call(self) -> KernelCall:
        call = super().call
        call.passes_default_options = False
        return call

    def _offered(self) -> tuple[ConfigSet, Any]:
        target = self.machine.target
        defaults = option_defaults(target)
        given = {name: value for name, value in self.options.baseline.items() if value is not None}
        baseline = {name: given.get(name, defaults.get(name)) for name in self.tuner.tuned_options}
        values = {name: {*VALUES[name], own} for name, own in baseline.items() if name not in lacking_options(target)}
        if "num_stages" in values and not _has_loop(self.tuner.fn, set()):
            values["num_stages"] = {baseline["num_stages"]}
        fixed = defaults | self.kwargs

        def fits(config: Config) -> bool:
            """A block has at most 1,024 threads, and a limit on registers above what they get anyway does nothing."""
            threads = (fixed | config)["num_warps"] * target.warp_size
            return bool(threads <= 1024 and (config.get("maxnreg") or 0) * threads < 65536)

        space = Space.of_values(values or {"num_ctas": {1}}, fits)
        return ConfigSet(space, {}).with_baseline({name: baseline[name] for name in values}, {"num_ctas": 1}), None

    def before_search(self, settings: Settings, options: SearchOptions) -> tuple[Settings, SearchOptions]:
        # A launch that already works is not worth the risk of trials on the caller's own tensors.
        self.call.may_run_in_caller = False
        return replace(settings, needs_baseline=True), replace(options, constants=_CONSTANTS, least_gain=LEAST_GAIN)

    def fallbacks(self) -> Iterator[triton.Config]:
        yield self.live(self.config_set.baseline or {})

    def trusted(self, winner: Winner) -> Winner | None:
        """A kernel whose result depends on its launch options has a race, which other options may hide only by luck.

        So the author's options stay, at every key, once any others have been rejected.
        """
        baseline = self.config_set.baseline or {}
        own = self.usual_key(config_key(baseline))
        tuned = CONFIG_OPTIONS.keys()
        has_race = any(key != own and json.loads(key).keys() <= tuned for key in self.rejections)
        if not (has_race or winner.rejected or winner.doubt):
            return winner
        return replace(self._with_config(winner, baseline, winner.baseline_ms or winner.ms), doubt="")

    def tell_triton(self, key: object, *, searched: bool) -> None:
        """Triton's listener expects an autotuner's kernels only."""

    def _make_live(self, config: Config) -> triton.Config:
        return triton_config(dict.fromkeys(CONFIG_OPTIONS) | config)


def _has_loop(function: Any, seen: set[int]) -> bool:
    """Whether the kernel or a helper has a loop, without which `num_stages` changes nothing."""
    seen.add(id(function))
    function = as_compilable(function)
    if any(isinstance(node, ast.For | ast.While) for node in ast.walk(ast.parse(source_text(function)))):
        return True
    named = list(used_names(function).values())
    for each in named:
        named += each.members.values() if isinstance(each, ModulePart) else ()
    return any(_has_loop(each, seen) for each in named if is_jit(each) and id(each) not in seen)


class PlainDispatcher(Dispatcher):
    """The dispatcher of one jit function, for one set of the caller's launch options."""

    def __init__(
        self, function: JITFunction, given: Mapping[str, Any], tuned: Sequence[str], on_race: Callable[[], None]
    ) -> None:
        """`given` has all options that the caller passes, and `tuned` names those that are searched."""
        self._on_race = on_race
        self.tuner = bare_tuner(function)
        self.tuner.tuned_options = tuned
        super().__init__(self.tuner, TunerOptions(baseline=dict(given), is_foreign=True))
        self.keys = PlainKeys(function, given)

    def _withdraw_doubted(self, lookup: Lookup, rejected: Set[str]) -> None:
        self._on_race()

    def withdraw_all(self) -> None:
        """Have every key looked up again."""
        self.tuner.cache.clear()

    def _lookup(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PlainLookup:
        if not self._has_launcher:
            self._find_launcher(tuner)
        return PlainLookup(tuner, args, kwargs, self.options, self.keys, self._launcher or tuner.fn.run)


class PlainKernel:
    """What is kept for one jit function that is launched without a tuner."""

    def __init__(
        self, function: JITFunction, checks_of: Callable[[str], Checks], on_refusal: Callable[[str, Exception], None]
    ) -> None:
        """`checks_of` and `on_refusal` take the kernel's name."""
        self._function = function
        self._checks_of = checks_of
        self._on_refusal = on_refusal
        self._launcher = stand_in_launcher(function)
        self._key_of = PlainKeys(function, {}).of_call
        names = [name.lower() for name in function.arg_names]
        fixed = {"num_warps"} if as_compilable(function).is_gluon() else set()
        self._tuned = [name for name in VALUES if name not in names and name not in fixed]
        self._parameters = {*function.arg_names, "grid", "warmup"}
        # An option that is also a parameter reaches the compiler only by keyword, which is how trials pass everything.
        places = (place for place, name in enumerate(function.arg_names) if name in CONFIG_OPTIONS)
        self._most_args = min(places, default=math.inf)
        # By the caller's options.
        self._dispatchers: dict[str, PlainDispatcher] = {}
        self._refusals = 0
        # The winners' options by key, so that a known launch costs the host little.
        self._known: dict[Key, Config] = {}

    def launch(self, grid: Any, /, *args: Any, warmup: bool = False, **kwargs: Any) -> Any:
        run = self._launcher or self._function.run
        if len(args) <= self._most_args and not IN_TUNED_FUNCTION.get() and current_route() is None:
            try:
                key = self._key_of(*args, **kwargs)
                options = self._known.get(key)
            except TypeError:
                # The call is wrong, which Triton will say, or has an option such as `extern_libs` that no key can hold.
                return run(*args, grid=grid, warmup=warmup, **kwargs)
            if (options is None or RUNNING_SWEEPS) and self._refusals < MAX_REFUSALS:
                return self._dispatch(key, args, kwargs | {"grid": grid, "warmup": warmup})
            kwargs.update(options or ())
        return run(*args, grid=grid, warmup=warmup, **kwargs)

    def _forget_winners(self) -> None:
        for dispatcher in list(self._dispatchers.values()):
            dispatcher.withdraw_all()
        self._known = {}

    def _dispatch(self, key: Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {name: value for name, value in kwargs.items() if name not in self._parameters}
        if repr(given) not in self._dispatchers:
            self._dispatchers[repr(given)] = PlainDispatcher(self._function, given, self._tuned, self._forget_winners)
        dispatcher = self._dispatchers[repr(given)]
        untuned = {name: value for name, value in kwargs.items() if name not in self._tuned}
        dispatcher.options.checks = self._checks_of(dispatcher.name)
        try:
            launched = dispatcher.run(dispatcher.tuner, args, untuned, None)
        except NothingLaunched as error:
            self._known[key] = {}
            self._refusals = self._refusals + 1
            if self._refusals == 1:
                self._on_refusal(dispatcher.name, error)
        else:
            if (config := dispatcher.tuner.cache.get(dispatcher.keys.quick(args, untuned)[0])) is not None:
                self._known[key] = {
                    name: getattr(config, name)
                    for name in self._tuned
                    if getattr(config, name) is not None or name in kwargs
                }
            return launched
        return (self._launcher or self._function.run)(*args, **kwargs)
