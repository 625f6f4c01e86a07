"""The dispatcher, which takes an autotuner's launch to a config. Keys that are not in memory go to a `Lookup`.

Libraries read and fill a tuner's `.cache`, so that keeps Triton's own keys. Calls that share such a key can still
differ in the rest of their `CacheKey`, and each of these variants has its own config here.
"""

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import triton
from triton.runtime import Autotuner

from smarttune.bench.blank_inputs import ON_BLANK_INPUTS
from smarttune.core.config import Plain, config_key, plain_config
from smarttune.core.errors import EmptyLaunch, TuningError, describe, warn, warn_once, warn_or_log
from smarttune.core.modes import CHECK, FROZEN, RUNNING_SWEEPS, say_mode
from smarttune.dispatch.deferring import searched_in_sweep
from smarttune.dispatch.empty_launches import EmptyLaunches, HasWork
from smarttune.dispatch.guessing import Guesser
from smarttune.dispatch.kernels import KernelLookup
from smarttune.dispatch.keys import CacheKey, Key, Keys, PrunedLists, without_list
from smarttune.dispatch.lookup import Lookup, Otherwise, Pick, TunerOptions
from smarttune.dispatch.pending import PendingKey
from smarttune.dispatch.recording import recording
from smarttune.dispatch.searching import searched
from smarttune.dispatch.strict import refuse_to_guess
from smarttune.dispatch.traced import launchable
from smarttune.engine.events import EMPTY_GRID, GUESSES, Decision, is_logging, log_decision
from smarttune.engine.session import SESSION
from smarttune.store.store import note_use
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import unobserved
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT, is_in_trial, stand_in_launcher
from smarttune.triton_compat.functions import innermost
from smarttune.triton_compat.tuners import base_function, set_search_seconds, set_timings, tuner_name

# A key whose winner was checked on blank inputs has its tensors looked at in so many calls, and then ever more rarely.
WATCHED_CALLS = 64
Cache = dict[Any, triton.Config]
# After this many searches of one kernel, its key is probably too fine.
MANY_KEYS = 16
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_UNSEEN: tuple[None, Kwargs] = None, {}


@dataclass
class _Unchecked:
    """A winner that was checked on blank inputs, with its key's calls since then."""

    winner: Winner
    calls: int = 0


class Memory:
    """The variants behind one tuner's `.cache`. Whoever changes them holds the dispatcher's lock."""

    def __init__(self) -> None:
        # The inner dicts are replaced and never changed, since launches read them without the lock.
        self._variants: dict[Key, dict[Key, triton.Config]] = {}
        # The keys that have been launched, and whose config has been withdrawn since.
        self.withdrawn: set[CacheKey] = set()
        self.unchecked: dict[CacheKey, _Unchecked] = {}

    def get(self, cache: Cache, key: CacheKey) -> triton.Config | None:
        """What a user has put into `.cache`, or has taken out, holds for all variants of the key."""
        config = cache.get(key[0])
        variants = self._variants.get(key[0])
        if variants is None or (own := variants.get(key[1])) is config:
            return config
        return own if id(config) in map(id, variants.values()) else config

    def put(self, cache: Cache, key: CacheKey, config: triton.Config, unchecked: Winner | None) -> None:
        """`unchecked` is the config's winner, if that was checked on blank inputs."""
        earlier = self._variants.get(key[0], {}) if key[0] in cache else {}
        self._variants[key[0]] = {**earlier, key[1]: config}
        cache[key[0]] = config
        self.withdrawn.discard(key)
        self.unchecked.pop(key, None)
        if unchecked is not None:
            self.unchecked[key] = _Unchecked(unchecked)

    def share_among_lists(self, cache: Cache, key: CacheKey, allowed: Collection[triton.Config]) -> None:
        """Give a new pruned list the config of another list of the same key, if pruning has allowed that too."""
        variants = self._variants.get(key[0], {})
        if key[1] in variants or key[0] not in cache:
            return
        for rest, config in variants.items():
            other = key[0], rest
            if without_list(other) == without_list(key) and other not in self.unchecked and config in allowed:
                self._variants[key[0]] = {**variants, key[1]: config}
                return

    def is_due_for_a_look(self, key: CacheKey) -> bool:
        """Count a call of an unchecked key, which needs no lock, and say whether to look at its inputs."""
        if (unchecked := self.unchecked.get(key)) is None:
            return False
        calls = unchecked.calls
        unchecked.calls += 1
        return calls < WATCHED_CALLS or calls.bit_count() == 1

    def watch(self, cache: Cache, key: CacheKey, can_check_better: Callable[[Winner], bool]) -> None:
        """Withdraw an unchecked key's winner, if the call's inputs can show errors."""
        if key in self.unchecked and can_check_better(self.unchecked[key].winner):
            self._withdraw(cache, key[0])

    def withdraw_if(self, cache: Cache, is_doubted: Callable[[triton.Config], bool]) -> None:
        """Have the keys that launch such a config looked up again."""
        for place, variants in list(self._variants.items()):
            if any(map(is_doubted, variants.values())):
                self._withdraw(cache, place)

    def _withdraw(self, cache: Cache, place: Key) -> None:
        """Forget the variants of one key of `.cache`. What a user has put there stays."""
        variants = self._variants.pop(place, {})
        if id(cache.get(place)) in map(id, variants.values()):
            del cache[place]
            self.withdrawn.update((place, rest) for rest in variants)
        for rest in variants:
            self.unchecked.pop((place, rest), None)


class Dispatcher:
    """What smarttune keeps for one autotuner. It holds nothing of a call, so threads may share it."""

    def __init__(self, tuner: Autotuner, options: TunerOptions) -> None:
        self.options = options
        self.name = tuner_name(tuner)
        self.keys = Keys(tuner.arg_names, tuner.keys or (), options.strategies, in_call_order=options.is_foreign)
        self._searched_keys: list[Mapping[str, Plain]] = []
        self._memory = Memory()
        self._lists = PrunedLists(tuner.arg_names, self.keys.exact)
        self._guesser = Guesser()
        # In background mode: the keys without a winner yet, and those whose guess has raised an error.
        self._pending: dict[CacheKey, PendingKey] = {}
        self._misguessed: set[CacheKey] = set()
        # The configs of keys that had to be launched when no search was possible.
        self._fallbacks: dict[CacheKey, triton.Config] = {}
        self._empty = EmptyLaunches()
        # For a subclass with its own `run`: by key, each config's time, and the configs that it has asked about.
        self._answers: dict[CacheKey, tuple[dict[triton.Config, float], set[triton.Config]]] = {}
        # With no GPU, what launches in place of `tuner.fn.run`. It is looked for at the first launch.
        self._launcher: Callable[..., Any] | None = None
        self._has_launcher = False
        # By a config's id: its attributes when it was last launched, and the keyword arguments that those gave.
        self._keywords: dict[int, tuple[Kwargs | None, Kwargs]] = {}
        # A list's only config, and its copy without the options that the target lacks.
        self._only: tuple[triton.Config, triton.Config] = None, None
        for name in tuner.keys or ():
            if name not in tuner.arg_names:
                message = f"the key {name!r} is no argument of {self.name}({', '.join(tuner.arg_names)})"
                warn_once((base_function(tuner), name), f"{message}, so it is ignored")

    def __getstate__(self) -> dict[str, Any]:
        """Another process has its own devices and searches."""
        fresh = {"_guesser": Guesser(), "_pending": {}, "_keywords": {}}
        return vars(self) | fresh | {"_launcher": None, "_has_launcher": False, "_only": (None, None)}

    def run(self, tuner: Autotuner, args: Args, kwargs: Kwargs, configs: list[triton.Config] | None) -> Any:
        """Launch with the key's config. `configs` is None for a space."""
        if configs is not None and len(configs) == 1 and self.options.baseline is None:
            if configs[0] is not self._only[0]:
                self._only = configs[0], launchable(tuner, configs)[0]
                log_decision(Decision(self.name, {}, plain_config(self._only[1].all_kwargs()), "only"))
            return self._launch(tuner, self._only[1], args, kwargs)
        key = self.keys.quick(args, kwargs)
        known = self._lists.known(key, args, kwargs) if self._lists.varies else key
        if known is not None:
            if self._memory.unchecked and self._memory.is_due_for_a_look(known):
                self._look_for_real_inputs(self._lookup(tuner, args, kwargs), known)
            config = self._memory.get(tuner.cache, known)
            if config is not None and not (RUNNING_SWEEPS and self._is_wanted(known)):
                return self._launch(tuner, config, args, kwargs)
            if (pending := self._open_search(tuner, known)) is not None:
                return self._launch_pending(pending, tuner, known, args, kwargs)
            if known in self._empty and not RUNNING_SWEEPS and (grid := self._empty.grid_for(known, args, kwargs)):
                try:
                    return self._launch(tuner, self._fallbacks[known], args, kwargs | {"grid": grid})
                except (HasWork, *DOES_NOT_FIT):
                    pass
        lookup = self._lookup(tuner, args, kwargs)
        return self._run_new(lookup, self._with_list(lookup, key) if lookup.is_pruned else key)

    def _look_for_real_inputs(self, lookup: Lookup, key: CacheKey) -> None:
        """Have the key searched again, if this call can show errors that the inputs of its search could not."""
        with SESSION.lock_for(self), unobserved():
            self._memory.watch(lookup.tuner.cache, key, lookup.can_check_better)

    def _with_list(self, lookup: Lookup, key: CacheKey) -> CacheKey:
        """Prune for this call, and give the key of the list that is left."""
        with unobserved():
            pruned = lookup.pruned
        marked = self._lists.learn(key, lookup.args, lookup.kwargs, pruned)
        with SESSION.lock_for(self):
            self._memory.share_among_lists(lookup.tuner.cache, marked, pruned.configs)
        return marked

    def _run_new(self, lookup: Lookup, key: CacheKey) -> Any:
        """Launch a call for which no config was at hand."""
        tuner = lookup.tuner
        args = lookup.args
        kwargs = lookup.kwargs
        if SESSION.foresee is not None:
            config = SESSION.foresee(lookup, lambda config: self._launch(tuner, config, args, kwargs))
            self._memory.put(tuner.cache, key, config, None)
            return self._launch(tuner, config, args, kwargs)
        if not lookup.can_search:
            if (config := self._memory.get(tuner.cache, key)) is not None:
                return self._launch(tuner, config, args, kwargs)
            return self._launch_untuned(lookup, key)
        if key in self._empty and not RUNNING_SWEEPS and lookup.launches_nothing:
            return self._launch_untuned(lookup, key, is_empty=True)
        with SESSION.lock_for((self, key)), contextlib.suppress(EmptyLaunch):
            # Another thread may have settled the key while this one waited for the lock.
            if (config := self._memory.get(tuner.cache, key)) is not None and not self._is_wanted(key):
                return self._launch(tuner, config, args, kwargs)
            if (pending := self._open_search(tuner, key)) is not None:
                return self._launch_pending(pending, tuner, key, args, kwargs)
            # A function's trials in this process need the winners of the tuners inside it.
            if lookup.mode.name == "background" and not is_in_trial():
                with SESSION.engine.caller_first():
                    return self._settle_later(lookup, key)
            return self._settle(lookup, key)
        return self._launch_untuned(lookup, key, is_empty=True)

    def time_of(self, tuner: Autotuner, args: Args, kwargs: Kwargs, config: triton.Config) -> list[float]:
        """Stands in for `Autotuner._bench`, for a subclass or a patch whose own `run` times config after config.

        The first question tunes the whole list. The answers rank its winner first, and nothing is launched. Whoever
        asks keeps the answer, perhaps on disk, so background mode searches at once.
        """
        key = self.keys.quick(args, kwargs)
        if SESSION.foresee is not None:
            if key not in self._fallbacks:
                lookup = self._lookup(tuner, args, kwargs)
                self._fallbacks[key] = SESSION.foresee(lookup, lambda each: self._launch(tuner, each, args, kwargs))
            return [0.0 if config is self._fallbacks[key] else math.inf] * 3
        # Inside a search, this thread may hold the GPU, for which the holder of the key's lock may be waiting.
        with contextlib.nullcontext() if SESSION.is_searching() else SESSION.lock_for((self, key)):
            # A config that is asked about again starts a new round, perhaps on a list that was pruned otherwise.
            if key not in self._answers or config in self._answers[key][1]:
                lookup = self._lookup(tuner, args, kwargs)
                began = time.perf_counter()
                try:
                    pick = next(self._picks(lookup, searched if lookup.can_search else None))
                except EmptyLaunch:
                    pick = next(self._picks(lookup, None))
                times = {} if pick.winner is None or pick.origin == "nearest" else lookup.timings_of(pick.winner)
                least = times.get(pick.config, 0.0)
                ranked = {each: max(ms, math.nextafter(least, math.inf)) for each, ms in times.items()}
                self._answers[key] = ranked | {pick.config: least}, set()
                self._announce(lookup, key, pick, time.perf_counter() - began)
            times, asked = self._answers[key]
            asked.add(config)
            return [times.get(config, math.inf)] * 3

    def key_names(self, tuner: Autotuner, function: object) -> tuple[Set[str], Set[str]]:
        """Of a jit function's arguments, those that choose a winner by their exact values, and those by buckets."""
        names = set(tuner.keys or ()) if innermost(getattr(tuner, "fn", None)) is function else set()
        if not names or self._only[0] is not None:
            return set(), set()
        return self.keys.exact, names - self.keys.exact

    def _is_wanted(self, key: CacheKey) -> bool:
        """Whether the call belongs to a sweep that has yet to look the key up for its shape."""
        sweep = SESSION.mode_of(self.options.mode).sweep
        return sweep is not None and (self, key) not in sweep.settled

    def _picks(self, lookup: Lookup, search: Otherwise | None) -> Iterator[Pick]:
        mode = lookup.mode
        if search is not None and mode.may_time:
            return lookup.picks(mode.name, search)
        otherwise = refuse_to_guess if mode.name == "strict" else self._guesser.picks
        return lookup.picks(CHECK if mode.name == CHECK else "frozen", otherwise)

    def _settle(self, lookup: Lookup, key: CacheKey) -> Any:
        """A key's first call: find its config, launch it, and remember it."""
        began = time.perf_counter()
        sweep = lookup.mode.sweep
        if sweep is not None and (self, key) in sweep.interim:
            return self._launch_pick(lookup, Pick(sweep.interim[self, key], "trial"))
        search = functools.partial(searched_in_sweep, functools.partial(self._remember, key)) if sweep else searched
        pick, launched = self._launch_first_fit(lookup, self._picks(lookup, search), resets=self._is_first(key))
        if sweep is not None and pick.origin == "trial":
            # A launch that cannot look anything up, as in the capture of a CUDA graph, takes the fallback.
            sweep.interim[self, key] = self._fallbacks[key] = pick.config
            return launched
        self._remember(key, lookup, pick, time.perf_counter() - began)
        if pick.origin in GUESSES and lookup.mode.name not in (CHECK, "strict"):
            baseline = lookup.config_set.baseline
            source = (
                "its baseline" if baseline and lookup.live(baseline) is pick.config else "the first config that fits"
            )
            if (winner := pick.winner) is not None:
                is_winner = lookup.live_alike(config_key(winner.config)) is pick.config
                source = f"{'the winner' if is_winner else 'a fast config'} for {dict(winner.key)}"
                source += f", tuned with {mismatch}" if (mismatch := winner.mismatch(lookup.key)) else ""
            warn_once(
                self,
                f"{say_mode(lookup.mode.name)}, and {self.name} has no stored winner for {dict(lookup.key.key)}: "
                f"it uses {source}. Further keys of this kernel are not reported.",
            )
        return launched

    def _is_first(self, key: CacheKey) -> bool:
        """Whether this is the key's first call, on which `reset_to_zero` acts."""
        return key not in self._memory.withdrawn

    def _settle_later(self, lookup: Lookup, key: CacheKey) -> Any:
        """A key's first call in background mode: launch its winner, or else a guess while a search goes on."""
        began = time.perf_counter()
        choices = self._choices(lookup.tuner)
        on_end = functools.partial(self._end_search, key, choices)
        pending = PendingKey(self._guesser, choices, on_end, may_guess=key not in self._misguessed)
        try:
            pick, launched = self._launch_first_fit(
                lookup, lookup.picks("tune", pending.first_picks), resets=self._is_first(key)
            )
            if pick.origin in GUESSES:
                if SESSION.listeners or is_logging():
                    self._announce(lookup, key, pick, time.perf_counter() - began, is_pending=True)
                pending.begin(lookup, pick.config)
                self._pending[key] = pending
                return launched
        except BaseException as error:
            pending.abandon()
            if not isinstance(error, EmptyLaunch):
                self._misguessed.add(key)
            raise
        pending.abandon()
        self._remember(key, lookup, pick, time.perf_counter() - began)
        return launched

    def _choices(self, tuner: Autotuner) -> list[object]:
        """The tuner's configs or its space, which a user may replace while a background search goes on."""
        options = self.options
        return list(options.configs or tuner.configs) if options.space is None else [options.space]

    def _end_search(self, key: CacheKey, choices: list[object], lookup: Lookup, pick: Pick, seconds: float) -> None:
        """A background search's winner gives way to what a user has put into `.configs` or `.cache` meanwhile."""
        if self._choices(lookup.tuner) == choices and self._memory.get(lookup.tuner.cache, key) is None:
            self._remember(key, lookup, pick, seconds)
            recording().add_winner(lookup, pick.config)
        else:
            self._pending.pop(key, None)
            self._announce(lookup, key, pick, seconds)

    def _open_search(self, tuner: Autotuner, key: CacheKey) -> PendingKey | None:
        """The key's background search, unless that is over, or waits for a call in another mode."""
        pending = self._pending.get(key)
        if pending is None or not pending.is_open or (RUNNING_SWEEPS and SESSION.mode_of(self.options.mode).sweep):
            return None
        if pending.needs_new_start:
            self._memory.withdrawn.add(key)
            pending.abandon()
            return None
        if pending.choices != self._choices(tuner):
            pending.abandon()
            return None
        return pending if pending.is_searching or SESSION.mode_of(self.options.mode).name == "background" else None

    def _launch_pending(self, pending: PendingKey, tuner: Autotuner, key: CacheKey, args: Args, kwargs: Kwargs) -> Any:
        pending.calls += 1
        if pending.wants_snapshot() and (lookup := self._lookup(tuner, args, kwargs)).can_search:
            with SESSION.lock_for((self, key)):
                if pending.is_open and not pending.is_searching:
                    pending.try_again(lookup)
        return self._launch(tuner, pending.config, args, kwargs)

    def _remember(self, key: CacheKey, lookup: Lookup, pick: Pick, seconds: float) -> None:
        """From now on the key launches this config."""
        tuner = lookup.tuner
        with SESSION.lock_for(self):
            if pick.origin == "search" and pick.winner is not None and self.keys.has_buckets:
                rejected = set(map(lookup.usual_key, pick.winner.rejected)) - lookup.rejections.keys()
                if rejected:
                    self._withdraw_doubted(lookup, rejected)
            is_doubted = pick.winner is not None and ON_BLANK_INPUTS in pick.winner.doubt
            is_unchecked = is_doubted and lookup.mode.name not in FROZEN
            self._memory.put(tuner.cache, key, pick.config, pick.winner if is_unchecked else None)
            set_search_seconds(tuner, seconds)
        self._pending.pop(key, None)
        self._announce(lookup, key, pick, seconds)
        if pick.winner is not None and pick.origin not in GUESSES:
            self._guesser.has_seen_fault |= bool(pick.winner.rejected)
            self._guesser.note_winner(lookup.usual_key(config_key(pick.winner.config)))
            set_timings(tuner, lookup.timings_of(pick.winner))
            lookup.tell_triton(key[0], searched=pick.origin == "search")
            if pick.winner.doubt and pick.origin != "search":
                warn_once(
                    (self, "doubt"),
                    f"the stored winner of {self.name} for {dict(lookup.key.key)} may give a wrong result: "
                    f"{pick.winner.doubt}. Further keys of this kernel are not reported.",
                    warn_or_log,
                )

    def _withdraw_doubted(self, lookup: Lookup, rejected: Set[str]) -> None:
        """Have the buckets looked up again whose winners a search has just rejected at another size."""
        self._memory.withdraw_if(
            lookup.tuner.cache, lambda config: lookup.usual_key(config_key(config.all_kwargs())) in rejected
        )

    def _launch_untuned(self, lookup: Lookup, key: CacheKey, *, is_empty: bool = False) -> Any:
        """Launch as in frozen mode, and leave the key for a later call to tune."""
        if lookup.is_abstract:
            # Nothing runs, and tensors without data cannot be looked up, so any config serves.
            with unobserved():
                config = next(lookup.fallbacks())
            return self._launch(lookup.tuner, config, lookup.args, lookup.kwargs)
        is_first = key not in self._fallbacks and not lookup.is_warmup
        is_sound = key in self._fallbacks and not (self._guesser.has_seen_fault or lookup.mode.name == "strict")
        earlier = [Pick(self._fallbacks[key], "fallback")] if is_sound else []
        offered = itertools.chain(earlier, self._picks(lookup, None))
        pick, launched = self._launch_first_fit(lookup, offered, resets=is_first)
        if not lookup.is_warmup:
            self._fallbacks[key] = pick.config
        if is_empty and lookup.launches_nothing:
            self._empty.add(key, lookup.args, lookup.kwargs)
        if is_first or (is_empty and lookup.mode.sweep):
            decision = lookup.decision(pick)
            if is_empty:
                SESSION.announce(replace(decision, notes=(EMPTY_GRID,)))
            else:
                log_decision(replace(decision, notes=(*decision.notes, "no search can run during this call")))
        return launched

    def _launch_first_fit(self, lookup: Lookup, offered: Iterable[Pick], *, resets: bool) -> tuple[Pick, Any]:
        """A stored or guessed config may not fit this call's other arguments. The next one is tried then."""
        errors: dict[triton.Config, Exception] = {}
        for pick in offered:
            if pick.config in errors and pick.origin != "search":
                continue
            if resets:
                with unobserved():
                    lookup.before_first_launch(pick.config)
            try:
                return pick, self._launch_pick(lookup, pick)
            except lookup.misfits as error:
                if pick.origin in ("search", "only"):
                    raise
                errors[pick.config] = error
        if not errors:
            raise TuningError(
                f"every config of {self.name} that can be guessed has been wrong, crashed or hung for "
                f"{dict(lookup.key.key)}, and no search may run now. `smarttune show {self.name} --trials` says how."
            )
        config, first = next(iter(errors.items()))
        raise TuningError(f"none of {len(errors)} configs of {self.name} fits, such as {config}: {describe(first)}")

    def _launch_pick(self, lookup: Lookup, pick: Pick) -> Any:
        sweep = lookup.mode.sweep
        if sweep is None:
            return self._launch(lookup.tuner, pick.config, lookup.args, lookup.kwargs)
        was_interim = sweep.is_launching_interim
        sweep.is_launching_interim |= pick.origin == "trial"
        if sweep.records and not sweep.is_launching_interim:
            recording().release_withheld()
        try:
            return self._launch(lookup.tuner, pick.config, lookup.args, lookup.kwargs)
        finally:
            sweep.is_launching_interim = was_interim

    def _launch(self, tuner: Autotuner, config: triton.Config, args: Args, kwargs: Kwargs) -> Any:
        tuner.best_config = config
        # Seeing that a config is unchanged is several times as quick as `all_kwargs`.
        state, tuned = self._keywords.get(id(config), _UNSEEN)
        if state != config.__dict__:
            tuned = config.all_kwargs()
            self._keywords[id(config)] = vars(config) | {"kwargs": dict(config.kwargs)}, tuned
        if config.pre_hook is not None:
            config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **tuned})
        if not self._has_launcher:
            self._find_launcher(tuner)
        return (self._launcher or tuner.fn.run)(*args, **kwargs, **tuned)

    def _find_launcher(self, tuner: Autotuner) -> None:
        self._launcher = stand_in_launcher(tuner.fn)
        self._has_launcher = True

    def _lookup(self, tuner: Autotuner, args: Args, kwargs: Kwargs) -> Lookup:
        if not self._has_launcher:
            self._find_launcher(tuner)
        return KernelLookup(tuner, args, kwargs, self.options, self.keys, self._launcher or tuner.fn.run)

    def _announce(self, lookup: Lookup, key: CacheKey, pick: Pick, seconds: float, *, is_pending: bool = False) -> None:
        decision = lookup.decision(pick)
        decision = replace(decision, seconds=seconds, dispatcher=self, is_pending=is_pending)
        mode = lookup.mode
        if mode.sweep is not None:
            mode.sweep.settled.add((self, key))
        if mode.name == CHECK and pick.origin in GUESSES:
            decision = lookup.explain_missing(pick.config, decision)
        SESSION.announce(decision)
        if pick.winner is not None and pick.origin in ("search", "store") and mode.name != CHECK:
            note_use(
                SESSION.store, lookup.key, pick.winner, base_function(lookup.tuner), is_new=pick.origin == "search"
            )
        # A sweep meets many keys on purpose, and in the background they keep nobody waiting.
        has_waited = pick.origin == "search" and mode.sweep is None and mode.name != "background"
        if has_waited and lookup.has_users_key:
            self._searched_keys.append(decision.key)
            if len(keys := self._searched_keys) == MANY_KEYS:
                name = max(keys[-1], key=lambda name: len({each.get(name) for each in keys}), default="its key")
                warn(
                    f"{self.name} has now been tuned for {MANY_KEYS} keys, mostly because {name} keeps changing. "
                    'With smarttune.autotune(strategy="log"), similar sizes share a winner.'
                )


_RUN = Dispatcher.run.__code__


def launching_tuner() -> tuple[Dispatcher | None, Any]:
    """The innermost tuner that is launching in this thread. Reading the stack costs known keys nothing."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _RUN:
        frame = frame.f_back
    return (None, None) if frame is None else (frame.f_locals["self"], frame.f_locals["tuner"])
