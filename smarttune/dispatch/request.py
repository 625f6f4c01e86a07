"""A call whose key is new to this process: its live configs, and its place in the store."""

import abc
import copy
import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.blank_inputs import can_be_checked_better
from smarttune.bench.machine import Machine
from smarttune.bench.sandbox import Snapshot
from smarttune.bench.tensors import Layout
from smarttune.calls.closures import with_present_variables
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.on_device import DeviceTunable
from smarttune.core.checks import Checks
from smarttune.core.config import Config, Plain, config_key, digest, key_text, plain_config
from smarttune.core.errors import InputError
from smarttune.core.fingerprints import function_name, inexact_values
from smarttune.core.keys import DispatchKey
from smarttune.core.settings import Settings, read_effort
from smarttune.dispatch.keys import Keys, Strategy
from smarttune.dispatch.pruning import Pruned
from smarttune.engine.events import Decision, Origin
from smarttune.engine.options import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.search.compile_model import load_prior
from smarttune.search.features import Encoder
from smarttune.search.space import MAX_LISTED, Space
from smarttune.store.winners import Winner
from smarttune.torch_compat.state import has_no_data
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT

# How many configs of a space are tried for one that fits.
MAX_FALLBACKS = 64
R = TypeVar("R", bound="Request")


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


class Pick(NamedTuple):
    """A config to launch, and where it came from."""

    config: triton.Config
    origin: Origin
    # The winner that it is, or for a guess the one whose timings speak for it.
    winner: Winner | None = None
    # Why a search was needed.
    reason: str = ""


class Request(abc.ABC):
    """One call of a tuner, with its live configs and its key in the store, each made when needed.

    A live config is what the tuner launches with: a `triton.Config`, or for a function something that acts like one.
    """

    # The call only compiles, as `kernel.warmup` does.
    is_warmup = False
    # Whether the winner of another key is a fair guess, where no search can run.
    may_guess = True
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
        self.name = str(tuner.base_fn.__name__)
        self.is_foreign = options.is_foreign
        self._made: dict[str, triton.Config] = {}
        # The timer that the search uses, and the copies that the arguments are views of, if they are.
        self.timer: str = options.limits.get("timer") or "device"
        self.snapshot: Snapshot | None = None
        self.effort = read_effort(options.limits.get("effort"))

    @functools.cached_property
    @abc.abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Everything that the tuner was called with, by name."""

    @property
    @abc.abstractmethod
    def given(self) -> Mapping[str, Any]:
        """The arguments by name, as a user's `expected` gets them."""

    @property
    @abc.abstractmethod
    def keywords(self) -> dict[str, Any]:
        """Those of `given` that came by keyword."""

    @functools.cached_property
    @abc.abstractmethod
    def config_set(self) -> ConfigSet: ...

    @functools.cached_property
    @abc.abstractmethod
    def key(self) -> DispatchKey: ...

    @functools.cached_property
    @abc.abstractmethod
    def machine(self) -> Machine: ...

    @functools.cached_property
    @abc.abstractmethod
    def description(self) -> tuple[Mapping[str, Plain], str, object]:
        """What `describe_arguments` gives for the call."""

    @property
    def described_arguments(self) -> Mapping[str, Plain]:
        """All arguments, as a study's key would have them."""
        return self.description[0]

    def specialisation_of(self, key: str) -> str:
        """Calls that give the same text for a config need the same binary for it."""
        return self.description[1]

    @abc.abstractmethod
    def tunable(self, expected: Callable[[], object]) -> DeviceTunable:
        """`expected` calls the user's function of that name."""

    @abc.abstractmethod
    def layout_to_copy(self, *, reads_tables: bool) -> Layout:
        """The memory that a search needs. Raises `EmptyLaunch` if it is plain that there is nothing to time."""

    @abc.abstractmethod
    def on_snapshot(self, layout: Layout) -> "Request":
        """The same call on copies of that memory, which holds none of the caller's tensors."""

    def freeze_callbacks(self) -> bool:
        """On a snapshot, fix the variables of the user's callbacks. Says whether they can then run after the call."""
        return True

    @functools.cached_property
    def pruned(self) -> Pruned:
        """What `early_config_prune` leaves, if the request `is_pruned`."""
        raise NotImplementedError

    def grid_of(self, key: str) -> Sequence[int] | None:
        """A config's grid, if that can be known without side effects."""
        return None

    def has_binary(self, key: str) -> bool | None:
        """Whether a config can be launched without compiling, or None if that cannot be known."""
        return None

    @staticmethod
    def usual_key(key: str) -> str:
        """One spelling for a config's key, whichever entry point has stored it."""
        return key

    @property
    def can_search(self) -> bool:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (capturing or SESSION.is_searching() or self.is_warmup or self.is_abstract)

    @functools.cached_property
    def is_abstract(self) -> bool:
        """Whether the call is on tensors without data, as in a memory estimate or a trace."""
        return has_no_data((self.args, self.kwargs), self.name)

    @property
    def triton_can_take_over(self) -> bool:
        return False

    def adjust(self, settings: Settings, options: SearchOptions) -> tuple[Settings, SearchOptions]:
        """The last word on how the search runs."""
        return settings, options

    @functools.cached_property
    def search_name(self) -> str:
        policy = self.options.policy
        expected = self.options.expected
        name = policy if isinstance(policy, str) else function_name(policy)
        name += "" if expected is None else f", checked by {function_name(expected)}"
        if (baseline := self.config_set.baseline) is not None:
            name += f", baseline {digest(config_key(baseline))[:8]}"
        return name + (f", check {checks}" if (checks := self.options.checks.digest) else "")

    @property
    def budget(self) -> str:
        """What a winner's `search` has after the `search_name`, since a search that was cut short may have missed."""
        limits = {name: self.options.limits.get(name) for name in ("max_seconds", "max_trials")}
        return "".join(f", {name} {float(limit):g}" for name, limit in limits.items() if limit is not None)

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

    def has_hook(self, config: Mapping[str, Any]) -> bool:
        return getattr(self.live(config), "pre_hook", None) is not None

    def usual_key_of(self, config: triton.Config) -> str:
        return self.usual_key(self.key_of(config))

    def is_current(self, winner: Winner) -> bool:
        """Whether a stored winner can be used, because a search would have nothing new to try."""
        keys = self.config_set.keys
        covers = winner.has_space(self.config_set.digest) or (keys is not None and keys <= winner.timings.keys())
        had_budget = winner.has_search(self.search_name) or winner.has_search(self.search_name + self.budget)
        is_enough = covers and had_budget and winner.suffices_for(self.effort, keys)
        return is_enough and self.still_holds(winner) and not self.can_check_better(winner)

    def can_check_better(self, winner: Winner) -> bool:
        """Whether the winner was checked on inputs that hide errors, and this call has real ones."""
        return bool(winner.doubt) and self.can_search and can_be_checked_better(winner.doubt, self.inputs)

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The arguments, under the names that the output check has for their tensors."""
        return self.given

    def still_holds(self, winner: Winner, but_for: Collection[str] = ()) -> bool:
        """Whether the winner's config is still in the list, and would be compiled and timed as it was when it won."""
        if self.live(winner.config) is None or not winner.holds_under(self.key, but_for):
            return False
        return not winner.traits or winner.has_traits(self.traits_of(winner.config))

    @functools.cached_property
    def rejections(self) -> dict[str, bool]:
        """The configs that were wrong, crashed or hung at any key, by `usual_key`: True if it was at this key."""
        found: dict[str, bool] = {}
        if stored := SESSION.store.rejections(self.key):
            here = {key_text(self.key.key), key_text(self.described_arguments)}
            for key, places in stored.items():
                usual = self.usual_key(key)
                found[usual] = found.get(usual, False) or not here.isdisjoint(places)
        return found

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

    def _with_config(self, winner: Winner, config: Mapping[str, Any], ms: float) -> Winner:
        """The winner with another config of its search, and with what it records of that config."""
        of_search = {name: trait for name, trait in winner.traits.items() if name not in self.traits_of(winner.config)}
        traits = of_search | self.traits_of(config)
        return replace(winner, config=plain_config(config), ms=ms, traits=traits, has_hook=self.has_hook(config))

    def _is_sound(self, key: str) -> bool:
        return self.usual_key(key) not in self.rejections and self.live(json.loads(key)) is not None

    def traits_of(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Digests of what a config's stored form does not show, such as the values that heuristics give for it."""
        tuned = self.live(config).all_kwargs()
        return {"values": digest(inexact)} if (inexact := inexact_values(tuned)) else {}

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
        is_guess = pick.origin == "nearest"
        shown = plain_config(pick.config.all_kwargs()) if winner is None or is_guess else winner.config
        mismatch = winner.mismatch(self.key) if winner is not None and is_guess else ""
        notes = (f"that was tuned with {mismatch}",) if mismatch else ()
        key = self.keys.named(self.arguments)
        return Decision(self.name, key, shown, pick.origin, winner, reason=pick.reason, notes=notes)

    def reset_outputs(self, config: triton.Config) -> None:
        """Prepare the caller's tensors for a key's first launch."""
        return

    def tell_triton(self, key: object, *, searched: bool) -> None:
        """Call Triton's own listener, once the key has a winner."""
        return

    @abc.abstractmethod
    def _make_live(self, config: Config) -> triton.Config: ...

    def _twin(self: R, snapshot: Snapshot) -> R:
        """A copy of the request that is yet to get its arguments."""
        twin = copy.copy(self)
        twin.config_set = self.config_set
        twin.search_name = self.search_name
        twin.snapshot = snapshot
        twin.options = replace(
            self.options, expected=with_present_variables(self.options.expected, snapshot.counterpart)
        )
        vars(twin).pop("arguments", None)
        return twin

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
