"""`max_configs`: further passes over a sweep's shapes, until few configs win at all of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from smarttune.core.config import config_key, counted
from smarttune.core.keys import KeyShape, key_name
from smarttune.search.cover import Cover, Timed
from smarttune.store.winner import Winner
from smarttune.sweeps.one_shape import Entry
from smarttune.sweeps.result import Limited, Row

# Tunes these shapes again, and gives their rows by their places.
Again = Callable[[Sequence[Entry]], Mapping[int, Row]]
Kernel = tuple[str, str]


class Limiter:
    """The winners of a sweep's kernels, as pass after pass replaces them."""

    def __init__(self, entries: Sequence[Entry], rows: Mapping[int, Row], max_configs: int) -> None:
        self._entries = entries
        self._rows = dict(rows)
        self._max_configs = max_configs
        self._winners: dict[Kernel, dict[Hashable, Winner]] = {}
        # By key: the place of the first shape that has it, at which it is searched.
        self._searched_at: dict[Hashable, int] = {}
        for entry in entries:
            self._note(entry.place, rows[entry.place])
        self._covers = {kernel: Cover[Hashable](max_configs) for kernel in self._winners}

    def limit(self, again: Again) -> None:
        while wanted := self._next_round():
            entries = [entry._replace(only=wanted[entry.place]) for entry in self._entries if entry.place in wanted]
            self.add(again(entries))

    def add(self, rows: Mapping[int, Row]) -> None:
        """Take in a further pass. Each row keeps its first error, and adds up its seconds."""
        for place, row in rows.items():
            self._note(place, row)
            first = self._rows[place]
            phases = first.breakdown.keys() | row.breakdown.keys()
            breakdown = {phase: first.breakdown.get(phase, 0.0) + row.breakdown.get(phase, 0.0) for phase in phases}
            self._rows[place] = replace(first, error=first.error or row.error, breakdown=breakdown)

    def launching(self) -> list[Entry]:
        """The shapes whose function launches a winner itself. That pass records the launches for a bundle."""
        return [
            entry
            for entry in self._entries
            if any(tuned.stored and tuned.stored.entry_point != "optimize" for tuned in self._rows[entry.place].winners)
            or not any(tuned.stored for tuned in self._rows[entry.place].winners)
        ]

    def rows(self) -> dict[int, Row]:
        """The rows with their final winners. One fails if none of the chosen configs works at its shape."""
        found = {}
        for place, row in self._rows.items():
            winners = []
            error = row.error
            for tuned in row.winners:
                if tuned.stored is not None and _can_be_limited(tuned.stored):
                    kernel = _kernel_of(tuned.stored)
                    winner = self._winners[kernel][key_name(tuned.stored)]
                    tuned = replace(tuned, config=winner.config, ms=winner.ms, speedup=winner.speedup)
                    tuned = replace(tuned, tried=len(winner.timings))
                    if config_key(winner.config) not in self._covers[kernel].chosen:
                        chosen = counted(self._max_configs, "config")
                        error = (
                            error
                            or f"no {chosen} of {winner.kernel} can serve all shapes, so this keeps its own winner"
                        )
                winners.append(replace(tuned, stored=None))
            found[place] = replace(row, winners=tuple(winners), error=error)
        return found

    def costs(self) -> list[Limited]:
        found = []
        for (name, _), winners in self._winners.items():
            slowdowns = [_timed(winner).slowdown for winner in winners.values()]
            configs = {config_key(winner.config): winner.config for winner in winners.values()}
            found.append(Limited(name, tuple(configs.values()), fmean(slowdowns), max(slowdowns)))
        return found

    def _next_round(self) -> dict[int, dict[Hashable, frozenset[str]]]:
        wanted: dict[int, dict[Hashable, frozenset[str]]] = {}
        for kernel, winners in self._winners.items():
            timed = {key: _timed(winner) for key, winner in winners.items()}
            for key, configs in self._covers[kernel].next_round(timed).items():
                wanted.setdefault(self._searched_at[key], {})[key] = configs
        return wanted

    def _note(self, place: int, row: Row) -> None:
        for winner in (tuned.stored for tuned in row.winners if tuned.stored and _can_be_limited(tuned.stored)):
            key = key_name(winner)
            if self._searched_at.setdefault(key, place) == place:
                self._winners.setdefault(_kernel_of(winner), {})[key] = winner


def _can_be_limited(winner: Winner) -> bool:
    return winner.entry_point != "choose" and bool(winner.timings)


def _kernel_of(winner: Winner) -> Kernel:
    return winner.kernel, winner.source


def _timed(winner: Winner) -> Timed:
    sizes = KeyShape.of(winner.arguments or winner.key).sizes
    return Timed([sizes[name] for name in sorted(sizes)], config_key(winner.config), winner.timings)
