"""Looking up a key that is not in memory: which stored or exported winners hold for a call, and in which order."""

import abc
import copy
import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.runtime import Autotuner

from smarttune.bench.blank_inputs import can_be_checked_better
from smarttune.bench.machine import Machine, is_capturing
from smarttune.bench.sandbox import SnapshotBlocks
from smarttune.bench.tensors import Layout
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.keyed import KeyedCall
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key, digest, key_text, plain_config
from smarttune.core.errors import (
    EmptyLaunch,
    InputError,
    NothingLaunched,
    SettingError,
    StrictModeError,
    TuningError,
    UnsupportedError,
    describe,
)
from smarttune.core.fingerprints import fingerprint, function_name
from smarttune.core.keys import DispatchKey, key_name
from smarttune.core.modes import CHECK, Mode
from smarttune.core.settings import Settings
from smarttune.dispatch.keys import Keys, Pruned, Strategy
from smarttune.engine.events import Decision, Origin, why_not_current
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.search.compile_model import load_prior
from smarttune.search.features import Encoder
from smarttune.search.space import MAX_LISTED, Space
from smarttune.store.ranks import Agreement
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import has_no_data, unobserved
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT
from smarttune.triton_compat.tuners import tuner_name

# How many configs of a space are tried for one that fits.
MAX_FALLBACKS = 64


@dataclass
class TunerOptions:
    """What `smarttune.autotune` adds to `triton.autotune`."""

    # One of these two, or neither if the list is the tuner's `.configs`.
    space: ConfigSet | None = None
    configs: list[triton.Config] | None = None
    constraint: Callable[..., Any] | None = None
    expected: Callable[..., Any] | None = None
    policy: str | Callable[..., Any] = "bayesian"
    strategies: Mapping[str, Strategy] = field(default_factory=dict)
    # Arguments for `resolve_settings`.
    limits: Mapping[str, Any] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    baseline: Any = None
    # Whether the tuner is Triton's own, which `install` has reached. It could do without smarttune.
    is_foreign: bool = False
    mode: str | None = None

    @property
    def for_call(self) -> dict[str, Any]:
        """The keyword arguments of a `KeyedCall`."""
        return {"timer": self.limits.get("timer") or "device", "checks": self.checks, "expected_from": self.expected}


class Pick(NamedTuple):
    """A config to launch, and where it came from."""

    config: triton.Config
    origin: Origin
    # The winner that it is, or for a guess the one whose timings speak for it.
    winner: Winner | None = None
    # Why a search was needed.
    reason: str = ""


# Gives the picks for a key without a winner. It takes the look-up, and the stored winners that did not fit its call.
Otherwise = Callable[["Lookup", list[Winner]], Iterator[Pick]]


class Lookup(abc.ABC):
    """A call with what its tuner adds: the user's key, the mode, and the live configs. Each is made when needed.

    A live config is what the tuner launches with: a `triton.Config`, or for a function something that acts like one.
    """

    # The call only compiles, as `kernel.warmup` does.
    is_warmup = False
    # Whether the winner of another key is a fair guess, where no search can run.
    may_guess = True
    # Whether it is plain that no config would launch anything, so that the key never gets a winner.
    launches_nothing = False
    # Whether the list of configs depends on the call's arguments.
    is_pruned = False
    # Whether the user has named the key, and so could make it coarser.
    has_users_key = True
    # What the log says if a stored winner matches in all but its traits.
    why_stale = "the conditions changed (values)"
    # The errors after which another config may be launched, since nothing has run yet.
    misfits: tuple[type[Exception], ...] = DOES_NOT_FIT

    def __init__(
        self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any], options: TunerOptions, keys: Keys
    ) -> None:
        self.tuner = tuner
        self.args = args
        self.kwargs = kwargs
        self.options = options
        self.keys = keys
        self.name = tuner_name(tuner)
        self._made: dict[str, triton.Config] = {}

    @functools.cached_property
    @abc.abstractmethod
    def call(self) -> KeyedCall: ...

    @abc.abstractmethod
    def _make_live(self, config: Config) -> triton.Config: ...

    @functools.cached_property
    def mode(self) -> Mode:
        return SESSION.mode_of(self.options.mode)

    @functools.cached_property
    def effort(self) -> str:
        return self.options.limits.get("effort") or (self.mode.sweep.effort if self.mode.sweep else "default")

    @functools.cached_property
    def only(self) -> frozenset[str] | None:
        """The keys of the configs that may win, if a sweep with `max_configs` wants this key searched again."""
        sweep = self.mode.sweep
        return sweep.only.get(key_name(self.key)) if sweep and sweep.only else None

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Everything that the tuner was called with, by name."""
        return self.call.bound.given

    @functools.cached_property
    def config_set(self) -> ConfigSet:
        return self.call.config_set

    @functools.cached_property
    def machine(self) -> Machine:
        return self.call.machine

    @functools.cached_property
    def pruned(self) -> Pruned:
        """What the early pruner leaves, if the list `is_pruned`."""
        raise NotImplementedError

    @functools.cached_property
    def key(self) -> DispatchKey:
        timer, conditions = self._timer()
        conditions = self.call.conditions(self.keys.values(self.arguments)) | conditions
        # A smaller space needs no such condition, because its digest covers exactly the allowed configs.
        if self.config_set.space.points is None and self._constraint is not None:
            conditions["constraint"] = fingerprint(self._constraint)
        return self.call.key_for(self.keys.named(self.arguments), timer, conditions)

    @functools.cached_property
    def is_abstract(self) -> bool:
        """Whether the call is on tensors without data, as in a memory estimate or a trace."""
        return has_no_data((self.args, self.kwargs), self.name)

    @property
    def reads_only_exports(self) -> bool:
        return SESSION.reads_only_exports(self.mode)

    @property
    def triton_can_take_over(self) -> bool:
        """Whether Triton's own tuner can do the job if smarttune cannot."""
        return False

    @property
    def can_search(self) -> bool:
        return not (is_capturing() or SESSION.is_searching() or self.is_warmup or self.is_abstract)

    @functools.cached_property
    def search_name(self) -> str:
        """How a winner is chosen and checked, as its `search` says."""
        options = self.options
        parts = [options.policy if isinstance(options.policy, str) else function_name(options.policy)]
        if options.expected is not None:
            parts.append(f"checked by {function_name(options.expected)}")
        if self.config_set.baseline is not None:
            parts.append(f"baseline {digest(config_key(self.config_set.baseline))[:8]}")
        if options.checks.digest:
            parts.append(f"check {options.checks.digest}")
        return ", ".join(parts)

    @property
    def search_with_budget(self) -> str:
        """The `search_name` and the limits, since a search that was cut short may have missed."""
        limits = {name: self.options.limits.get(name) for name in ("max_seconds", "max_trials")}
        budget = [f"{name} {float(limit):g}" for name, limit in limits.items() if limit is not None]
        return ", ".join([self.search_name, *budget])

    @functools.cached_property
    def rejections(self) -> dict[str, bool]:
        """The configs that were wrong, crashed or hung at any key, by `usual_key`: True if it was at this key."""
        found: dict[str, bool] = {}
        if stored := SESSION.store.rejections(self.key, only_exports=self.reads_only_exports):
            here = {key_text(self.key.key), key_text(self.call.description.arguments)}
            for key, places in stored.items():
                usual = self.usual_key(key)
                found[usual] = found.get(usual, False) or not here.isdisjoint(places)
        return found

    def picks(self, mode: str, otherwise: Otherwise) -> Iterator[Pick]:
        """Configs in the order of preference. The caller asks for the next only if one does not fit its arguments."""
        try:
            offered = (pick for pick in self._picks(mode, otherwise) if pick.config is not None)
            while True:
                with unobserved():
                    pick = next(offered, None)
                if pick is None:
                    return
                yield pick
        except (SettingError, StrictModeError, EmptyLaunch, Warning):
            raise
        except Exception as error:
            # With no GPU Triton's tuner fails too, and its error would hide the report on the trials.
            is_refusal = self.options.is_foreign and isinstance(error, InputError | UnsupportedError)
            if is_refusal or self.triton_can_take_over:
                raise NothingLaunched(str(error) if isinstance(error, TuningError) else describe(error)) from error
            raise

    def if_trusted(self, winner: Winner, origin: Origin) -> list[Pick]:
        trusted = self.trusted(winner)
        return [] if trusted is None else [Pick(self.live(trusted.config), origin, trusted)]

    def agreement(self, tried: Collection[Winner]) -> Agreement:
        """With the other ranks, on a winner that is none of those `tried`. A sweep's winners are its own affair."""

        def accepts(winner: Winner) -> bool:
            is_new = all(winner.identity != each.identity for each in tried)
            return is_new and self.is_current(winner) and self.trusted(winner) is not None

        terms = self.config_set.digest, self.search_with_budget, self.effort, self.mode.name == "retune"
        is_on = self.mode.may_time and self.mode.sweep is None
        return Agreement(self.key, SESSION.store.winners_of(self.key), accepts, terms, is_on=is_on)

    def is_current(self, winner: Winner) -> bool:
        """Whether a stored winner can be used, because a search would have nothing new to try."""
        if winner.search not in (self.search_name, self.search_with_budget):
            return False
        sweep = self.mode.sweep if self.mode.may_time else None
        if sweep and (self.only is not None or (winner.is_limited and not sweep.is_limited)):
            return False
        is_enough = self.config_set.is_covered_by(winner) and winner.suffices_for(self.effort, self.config_set.keys)
        return is_enough and self.still_holds(winner) and not self.can_check_better(winner)

    def can_check_better(self, winner: Winner) -> bool:
        """Whether the winner was checked on inputs that hide errors, and this call has real ones."""
        return bool(winner.doubt) and self.can_search and can_be_checked_better(winner.doubt, self.call.inputs)

    def still_holds(self, winner: Winner, but_for: Collection[str] = ()) -> bool:
        """Whether the winner's config is still in the list, and would be compiled and timed as it was when it won."""
        if self.live(winner.config) is None or not winner.holds_under(self.key, but_for):
            return False
        return not winner.traits or winner.has_traits(self.traits_of(winner.config))

    def trusted(self, winner: Winner) -> Winner | None:
        """The winner as it may be launched, or None if another search has rejected its config.

        A bucket's winner also serves sizes at which it has never run. A config that was wrong at any key is unfit for
        that, so the fastest one that was never rejected takes its place.
        """
        is_rejected_here = self.rejections.get(self.usual_key(config_key(winner.config)))
        if is_rejected_here is None or winner.is_cleared:
            return winner
        if is_rejected_here:
            return None
        if not self.keys.has_buckets:
            return winner
        sound = {key: ms for key, ms in winner.timings.items() if ms and self._is_sound(key)}
        if sound:
            fastest = min(sound, key=sound.__getitem__)
            return self._with_config(winner, json.loads(fastest), sound[fastest])
        # An export has no timings, so it does not say what else has passed.
        has_other = not winner.timings and any(map(self._is_sound, self.config_set.keys or ()))
        return None if has_other else winner

    def traits_of(self, config: Mapping[str, Any]) -> dict[str, str]:
        return self.call.launch_traits(self.live(config).all_kwargs())

    def live(self, config: Mapping[str, Any]) -> triton.Config:
        """The `triton.Config` for a config or its plain form, or None if the live, pruned list lacks it."""
        found = self.config_set.space.find(config)
        if found is None:
            return None
        return self.config_set.listed[config_key(found)] if self.config_set.listed else self._from_space(found)

    def live_alike(self, key: str) -> triton.Config:
        """`live` for the key of a config that any entry point has stored."""
        found = self.config_set.alike(key)
        return None if found is None else self.live(found)

    def key_of(self, config: triton.Config) -> str:
        """The key of a config that `live` has given."""
        return next(key for key, each in (self.config_set.listed or self._made).items() if each is config)

    @staticmethod
    def usual_key(key: str) -> str:
        """One spelling for a config's key, whichever entry point has stored it."""
        return key

    def fallbacks(self) -> Iterator[triton.Config]:
        """The configs to launch untimed, in the order in which they are tried."""
        found = self.config_set
        others = (found.configs or []) if found.space.is_list else fallback_configs(found.space)
        return map(self.live, filter(None, [found.baseline, *others]))

    def timings_of(self, winner: Winner) -> dict[triton.Config, float]:
        # A list keeps its own order. A space may have thousands of configs, of which few were tried.
        keys = [key for key in self.config_set.listed or winner.timings if key in winner.timings]
        configs = ((self.live(json.loads(key)), winner.timings[key]) for key in keys)
        found = {config: ms or math.inf for config, ms in configs if config is not None}
        return found | {self.live(winner.config): winner.ms}

    def decision(self, pick: Pick) -> Decision:
        winner = pick.winner
        shown = plain_config(pick.config.all_kwargs()) if winner is None or pick.origin == "nearest" else winner.config
        mismatch = winner.mismatch(self.key) if winner is not None and pick.origin == "nearest" else ""
        notes = (f"it was tuned with {mismatch}",) if mismatch else ()
        key = self.keys.named(self.arguments)
        return Decision(self.name, key, shown, pick.origin, winner, reason=pick.reason, notes=notes)

    def explain_missing(self, config: triton.Config, guess: Decision) -> Decision:
        """For `sweep --check`: the guess, with the reason why `tune` would search."""
        space = self.config_set.digest
        reason = why_not_current(SESSION.store, self.key, space, self.search_with_budget, self.why_stale, self.effort)
        return replace(guess, reason=reason)

    def on_snapshot(self, layout: Layout, shared: SnapshotBlocks | None = None) -> "Lookup":
        """The same look-up for a snapshot of the call. It holds none of the caller's tensors."""
        moved = copy.copy(self)
        call = self.call.on_snapshot(layout, shared)
        vars(moved).update(call=call, args=call.args, kwargs=call.kwargs, arguments=call.bound.given)
        vars(moved).update(key=self.key, search_name=self.search_name, effort=self.effort, mode=self.mode)
        return moved

    def before_search(self, settings: Settings, options: SearchOptions) -> tuple[Settings, SearchOptions]:
        """Prepare the caller's tensors for being copied, and have the last word on how the search runs."""
        return settings, options

    def before_first_launch(self, config: triton.Config) -> None:
        """Prepare the caller's tensors for a key's first launch."""
        return

    def tell_triton(self, key: object, *, searched: bool) -> None:
        """Call Triton's own listener, once the key has a winner."""
        return

    @property
    def _constraint(self) -> Callable[..., Any] | None:
        return self.config_set.space.constraint

    def _timer(self) -> tuple[str, dict[str, str]]:
        """The name of what picks the winner, and the conditions that this adds."""
        return self.call.timer, {}

    def _picks(self, mode: str, otherwise: Otherwise) -> Iterator[Pick]:
        space = self.config_set.space
        if space.size == 1:
            yield Pick(self.live(space.config(space.examples[0])), "only")
            return
        tried: list[Winner] = []
        for winner, origin in () if mode == "retune" else self._known_winners(mode):
            # Other ranks may have other stores. Their winner goes first, and this one is offered again if it is no fit.
            while origin == "store" and mode == "tune" and self.trusted(winner) is not None:
                if (agreed := self.agreement(tried).offer(winner)) is winner:
                    break
                tried.append(agreed)
                yield from self.if_trusted(agreed, origin)
            tried.append(winner)
            yield from self.if_trusted(winner, origin)
        yield from otherwise(self, tried)

    def _known_winners(self, mode: str) -> Iterator[tuple[Winner, Origin]]:
        space = self.config_set.digest
        exported = [each for each in SESSION.store.exported(self.key, space) if self.still_holds(each, ["constraint"])]
        if self.mode.sweep and self.mode.sweep.is_limited:
            exported = []  # They have no timings to choose by.
        for winner in sorted(exported, key=lambda winner: winner.space != space):
            if mode == "frozen" or not self.can_check_better(winner):
                yield winner, "export"
        if self.reads_only_exports:
            return
        files = SESSION.store.winners_of(self.key)
        stored = files.winners(space, self.search_name)
        if mode == "frozen":
            # Nothing can be timed, so the winner of another list is better than a guess.
            usable = [each for each in stored if self.still_holds(each, but_for=["constraint"])]
            for winner in sorted(usable, key=lambda winner: not self.is_current(winner)):
                yield winner, "store"
            return
        for winner in filter(self.is_current, stored):
            if mode != CHECK:
                files.adopt(winner, has_hook=self._has_hook(winner.config), is_pruned=self.is_pruned)
            yield winner, "store"

    def _has_hook(self, config: Mapping[str, Any]) -> bool:
        return getattr(self.live(config), "pre_hook", None) is not None

    def _with_config(self, winner: Winner, config: Mapping[str, Any], ms: float) -> Winner:
        """The winner with another config of its search, and with what it records of that config."""
        of_search = {name: trait for name, trait in winner.traits.items() if name not in self.traits_of(winner.config)}
        traits = of_search | self.traits_of(config)
        return replace(winner, config=plain_config(config), ms=ms, traits=traits, has_hook=self._has_hook(config))

    def _is_sound(self, key: str) -> bool:
        return self.usual_key(key) not in self.rejections and self.live(json.loads(key)) is not None

    def _from_space(self, config: Config) -> triton.Config:
        key = config_key(config)
        if key not in self._made:
            self._made[key] = self._make_live(config)
        return self._made[key]


def listed(config_set: ConfigSet, user: str) -> list[Config]:
    if config_set.configs is None:
        size = config_set.space.size
        raise InputError(f"{user} needs a list of all configs, and the space has {size:,}; the limit is {MAX_LISTED:,}")
    return config_set.configs


def fallback_configs(space: Space) -> list[Config]:
    """Some configs of a space, the same in every process: from mid-sized tiles down to small, then the large ones."""
    points = space.sample(np.random.default_rng(0), MAX_FALLBACKS) or space.examples
    order = np.argsort(load_prior().log_seconds(Encoder(space)(points).tiles), kind="stable").tolist()
    middle = (len(order) + 1) // 2
    return [space.config(points[at]) for at in [*reversed(order[:middle]), *order[middle:]]]
