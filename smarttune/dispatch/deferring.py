"""A launch in a sweep: its search goes on beside those of later shapes, on a snapshot of its tensors."""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from smarttune.bench.sandbox import Snapshot, SnapshotBlocks, equal_blocks
from smarttune.bench.tensors import Layout
from smarttune.calls.keyed import KeyedCall
from smarttune.core.errors import EmptyLaunch, SettingError, TuningError
from smarttune.core.keys import key_name
from smarttune.core.modes import Sweep, belonging_to
from smarttune.core.settings import Settings, snapshot_cap
from smarttune.dispatch.lookup import Lookup, Pick
from smarttune.dispatch.recording import recording
from smarttune.dispatch.searching import search_options, searched, settings_of, settle
from smarttune.engine.group import Group, GroupedSearch
from smarttune.engine.job import Job, Steps, T, within
from smarttune.engine.result import NoValidConfigError, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.search.exhaustive import is_tried_exhaustively
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import TorchState, unobserved
from smarttune.triton_compat.compiler import compiler_hooks

# Hears of a key's winner, and of the seconds since its search began.
OnEnd = Callable[[Lookup, Pick, float], None]


class SweepGroup(Group):
    """The searches that one thread of a sweep has running, with their snapshots."""

    def __init__(self, planners: dict[Hashable, Any]) -> None:
        super().__init__(SESSION.engine, planners)
        self._thread = threading.get_ident()
        self._blocks: dict[GroupedSearch[Any], SnapshotBlocks] = {}
        # The latest search of each tuner's key.
        self.by_key: dict[Hashable, GroupedSearch[Any]] = {}

    @property
    def is_this_threads(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def stands_still(self) -> bool:
        """Whether it has searches that cannot advance while this thread waits."""
        return not self.is_this_threads and any(not search.job.done() for search in list(self._blocks))

    def takes(self, call: KeyedCall, settings: Settings) -> bool:
        """A short list gains nothing from other shapes, and a budget of seconds would be spent on waiting for them."""
        is_shareable = settings.overlap and not (settings.max_seconds or compiler_hooks())
        return is_shareable and self.is_this_threads and not is_tried_exhaustively(call.config_set.space, settings)

    def room_for(self, call: KeyedCall) -> tuple[Layout, SnapshotBlocks] | None:
        """Wait until a snapshot of the call fits. Gives what to copy and the copies that it can share, or None."""
        machine = call.machine
        machine.finish_pending_work()
        self.wait_until(lambda: not self.is_full)
        try:
            layout = call.layout_to_copy(reads_tables=True)
        except (EmptyLaunch, SettingError):
            raise
        except Exception:
            return None  # A search on the caller's own tensors says what is wrong, or finds a way round it.
        size = sum(block.size for block in layout.blocks)
        cap = snapshot_cap(machine.memory_bytes)
        shared = equal_blocks(layout, self._held().values())

        def fits() -> bool:
            held = self._held() | {id(block): (place, block) for place, block in shared.items()}
            more = size - sum(map(len, shared.values()))
            with machine.current():
                # Besides the snapshot, the timing worker needs two copies.
                is_short = machine.lack_of_room(more + 2 * size)
            return sum(len(block) for _, block in held.values()) + more <= cap and not is_short

        while self.running and size <= cap and not fits():
            self.wait_until(functools.partial(lambda count: len(self.running) < count, len(self.running)))
        return (layout, shared) if fits() else None

    def defer(
        self,
        sweep: Sweep,
        snapshot: Snapshot,
        state: TorchState,
        work: Callable[[Job[T], SearchOptions], Steps[T]],
        options: SearchOptions,
    ) -> GroupedSearch[T]:
        """Start a search. Each of its steps runs as the shape's function would have run it, whichever runs now."""

        @contextlib.contextmanager
        def in_callers_place() -> Iterator[None]:
            with belonging_to(sweep), unobserved(), state.in_this_thread():
                yield

        search = self.start(lambda job, options: within(in_callers_place, work(job, options)), options)
        self._blocks[search] = snapshot.blocks
        sweep.searches.append(search)
        return search

    def has_failed_to_start(self, sweep: Sweep, search: GroupedSearch[Any]) -> bool:
        """Wait for a valid config. Says whether the search has to run in the caller's process instead, or raises."""
        search.wait_for_valid_config()
        try:
            if search.job.done():
                search.job.result()
        except (NoValidConfigError, EmptyLaunch, SettingError, Warning):
            sweep.searches.remove(search)
            raise
        except TuningError:
            sweep.searches.remove(search)
            return True
        return False

    def _held(self) -> dict[int, tuple[tuple[int, int], torch.Tensor]]:
        """The blocks that running searches hold, each with its original's place."""
        self._blocks = {search: self._blocks[search] for search in self.running}
        self.by_key = {key: search for key, search in self.by_key.items() if search in self._blocks}
        return {id(block): (place, block) for blocks in self._blocks.values() for place, block in blocks.items()}


def group_for(sweep: Sweep | None, call: KeyedCall, settings: Settings) -> SweepGroup | None:
    """The group in which the call's search runs, if it belongs to a sweep of several shapes."""
    group: SweepGroup | None = sweep.group if sweep else None
    return group if group is not None and group.takes(call, settings) else None


def searched_in_sweep(on_end: OnEnd, lookup: Lookup, tried: list[Winner]) -> Iterator[Pick]:
    """A config that has passed the checks, while the search goes on. `on_end` gets its winner later.

    If the search cannot be put off, or ends at once, the picks are those of `searched`.
    """
    sweep = lookup.mode.sweep
    settings = settings_of(lookup)
    group = group_for(sweep, lookup.call, settings) if lookup.options.policy == "bayesian" else None
    if sweep is None or group is None or lookup.only is not None:
        yield from searched(lookup, tried)
        return
    options = search_options(lookup)
    recording().compile_ahead(lookup.name)
    # The user's timer launches in this process, and a snapshot must already have the zeros that it is reset to.
    has_users_timer = lookup.before_search(settings, options)[1].rerank is not None
    moved = None if has_users_timer else _on_snapshot(group, lookup)
    if moved is not None and moved.call.snapshot is not None:
        deferred = _DeferredKey(group, sweep, moved, tried, on_end)
        yield from deferred.picks(lookup, moved.call.snapshot, options)
        if deferred.has_searched:
            return
    yield from searched(lookup, tried, group.planners)


def _on_snapshot(group: SweepGroup, lookup: Lookup) -> Lookup | None:
    with contextlib.suppress(torch.OutOfMemoryError):
        if (room := group.room_for(lookup.call)) is not None:
            moved = lookup.on_snapshot(*room)
            return moved if moved.call.freeze_callbacks() else None
    return None


class _DeferredKey:
    """One key at one shape. If an earlier shape is searching the same key, this waits for that one's winner."""

    def __init__(self, group: SweepGroup, sweep: Sweep, lookup: Lookup, tried: list[Winner], on_end: OnEnd) -> None:
        self._group = group
        self._sweep = sweep
        self._lookup = lookup
        self._tried = tried
        self._on_end = on_end
        self._has_caller_gone_on = False
        self.has_searched = False

    def picks(self, live: Lookup, snapshot: Snapshot, options: SearchOptions) -> Iterator[Pick]:
        """`live` has the caller's own tensors."""
        group = self._group
        key = self._lookup.key
        name = key_name(key), live.config_set.digest, live.search_name
        earlier = group.by_key.get(name)
        state = TorchState.capture(live.machine.device)
        search = group.defer(self._sweep, snapshot, state, functools.partial(self._steps, earlier), options)
        if earlier is None:
            group.by_key[name] = search
        elif earlier.valid is not None and live.call.foreseen_launches(earlier.valid.config):
            search.valid = earlier.valid
        if group.has_failed_to_start(self._sweep, search):
            return
        if search.valid is not None and not search.job.done():
            self._has_caller_gone_on = True
            yield Pick(live.live(json.loads(search.valid.key)), "trial")
            # That config does not fit the call.
            self._has_caller_gone_on = False
            group.wait_until(search.job.done)
        picks = search.job.result()
        self.has_searched = picks[-1].origin == "search"
        yield from picks

    def _steps(self, earlier: GroupedSearch[Any] | None, job: Job[Any], options: SearchOptions) -> Steps[list[Pick]]:
        lookup = self._lookup
        began = time.perf_counter()
        picks = yield from settle(job, lookup, self._tried, options, after=earlier.job if earlier else None)
        if self._has_caller_gone_on:
            self._on_end(lookup, picks[0], time.perf_counter() - began)
            if self._sweep.records:
                recording().add_winner(lookup, picks[0].config)
        return picks
