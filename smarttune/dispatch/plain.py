"""Tuning the launch options of kernels that have no tuner, for `install(plain=True)`."""

import ast
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import triton
from triton import JITFunction
from triton.runtime import Autotuner

from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.kernel_arguments import triton_config
from smarttune.core.checks import Checks
from smarttune.core.config import CONFIG_OPTIONS, Config, config_key
from smarttune.core.errors import NothingLaunched
from smarttune.core.modes import RUNNING_SWEEPS
from smarttune.core.settings import Settings
from smarttune.dispatch.dispatcher import Args, Dispatcher, Kwargs
from smarttune.dispatch.functions import IN_TUNED_FUNCTION
from smarttune.dispatch.kernels import KernelLookup
from smarttune.dispatch.keys import CacheKey, Key
from smarttune.dispatch.lookup import Lookup, TunerOptions
from smarttune.dispatch.plain_keys import PlainKeys
from smarttune.dispatch.plain_shortcut import Form, Shortcut
from smarttune.engine.result import SearchOptions
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.search.space import Space
from smarttune.store.winner import Winner
from smarttune.triton_compat.compiler import lacking_options, option_defaults
from smarttune.triton_compat.cpu_launch import stand_in_launcher
from smarttune.triton_compat.functions import as_compilable, is_jit, source_text
from smarttune.triton_compat.routing import current_route
from smarttune.triton_compat.sources import ModulePart, used_names
from smarttune.triton_compat.tuners import bare_tuner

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
        """Each option that is passed costs the host time, so a default is passed only in place of the caller's own."""
        defaults = option_defaults(self.machine.target)
        own = self.options.baseline
        passed = {name: value for name, value in config.items() if name in own or value != defaults.get(name)}
        return triton_config(dict.fromkeys(CONFIG_OPTIONS) | passed)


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

    def options_of(self, config: triton.Config) -> Config:
        """All options of a launch with the config. Triton finds a binary in memory by their text, order included."""
        own: Config = self.options.baseline
        values = ((name, getattr(config, name)) for name in self.tuner.tuned_options)
        return own | {name: value for name, value in values if value != own.get(name)}

    def while_pending(self, key: CacheKey) -> Callable[[], Config | None] | None:
        """For a key in a background search, a function that gives its options while a call has nothing else to do."""
        pending = self._pending.get(key)
        if pending is None:
            return None
        config = pending.config
        options = self.options_of(config)

        def options_meanwhile() -> Config | None:
            if self._open_search(self.tuner, key) is not pending or pending.config is not config:
                return None
            if pending.wants_snapshot():
                return None
            pending.calls += 1
            return options

        return options_meanwhile

    def _launch(self, tuner: Autotuner, config: triton.Config, args: Args, kwargs: Kwargs) -> Any:
        options = self.options_of(config)
        arguments = {name: value for name, value in kwargs.items() if name not in options}
        return (self._launcher or tuner.fn.run)(*args, **arguments, **options)

    def _lookup(self, tuner: Autotuner, args: Args, kwargs: Kwargs) -> PlainLookup:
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
        # By the number of positional arguments and the keywords. None for launches that are not tuned.
        self._shortcuts: dict[tuple[int, frozenset[str]], Shortcut | None] = {}
        # All that have options, also those that have been replaced. A caller may have kept what `kernel[grid]` gave.
        self._filled: set[Shortcut] = set()

    def launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """While the kernel is only called in one form, that form's shortcut takes this method's place."""
        if shortcut := self._shortcuts.get((len(args), frozenset(kwargs))):
            return shortcut.launch(grid, *args, **kwargs)
        return self._launch_missed(None, grid, args, kwargs)

    def _launch_missed(self, tried: Shortcut | None, grid: Any, args: Args, kwargs: Kwargs) -> Any:
        """A launch that is of another form than the shortcut's, or for which it has no options."""
        warmup = kwargs.pop("warmup", False)
        if not IN_TUNED_FUNCTION.get() and current_route() is None:
            place = len(args), frozenset(kwargs)
            if place not in self._shortcuts:
                form = Form(self._function, args, kwargs)
                is_tuned = form.is_valid and len(args) <= self._most_args
                self._shortcuts[place] = Shortcut(form, self._launcher, self._launch_missed) if is_tuned else None
            if (shortcut := self._shortcuts[place]) is not None:
                if shortcut is not tried and not warmup:
                    return shortcut.launch(grid, *args, **kwargs)
                try:
                    shortcut, mark = shortcut.fitting(args, kwargs)
                    self._shortcuts[place] = shortcut
                    hash(mark)
                except TypeError:
                    pass  # No key can hold an option such as `extern_libs`.
                else:
                    return self._dispatch(shortcut, mark, args, kwargs | {"grid": grid, "warmup": warmup})
        return (self._launcher or self._function.run)(*args, grid=grid, warmup=warmup, **kwargs)

    def _forget_winners(self) -> None:
        for dispatcher in list(self._dispatchers.values()):
            dispatcher.withdraw_all()
        for shortcut in list(self._filled):
            shortcut.known.clear()

    def _dispatch(self, shortcut: Shortcut, mark: Key, args: Args, kwargs: Kwargs) -> Any:
        run = self._launcher or self._function.run
        given = {name: value for name, value in kwargs.items() if name not in self._parameters}
        self._filled.add(shortcut)
        if len(self._shortcuts) == 1:
            vars(self)["launch"] = shortcut.launch
        else:
            vars(self).pop("launch", None)
        if self._refusals >= MAX_REFUSALS or (mark in shortcut.known and not RUNNING_SWEEPS):
            return run(*args, **kwargs | shortcut.known.setdefault(mark, given))
        if repr(given) not in self._dispatchers:
            self._dispatchers[repr(given)] = PlainDispatcher(self._function, given, self._tuned, self._forget_winners)
        dispatcher = self._dispatchers[repr(given)]
        untuned = {name: value for name, value in kwargs.items() if name not in self._tuned}
        dispatcher.options.checks = self._checks_of(dispatcher.name)
        try:
            launched = dispatcher.run(dispatcher.tuner, args, untuned, None)
        except NothingLaunched as error:
            shortcut.known[mark] = given
            self._refusals = self._refusals + 1
            if self._refusals == 1:
                self._on_refusal(dispatcher.name, error)
        else:
            key = dispatcher.keys.quick(args, untuned)
            shortcut.waiting.pop(mark, None)
            if (config := dispatcher.tuner.cache.get(key[0])) is not None:
                shortcut.known[mark] = dispatcher.options_of(config)
            elif (options_meanwhile := dispatcher.while_pending(key)) is not None:
                shortcut.waiting[mark] = options_meanwhile
            return launched
        return run(*args, **kwargs)
