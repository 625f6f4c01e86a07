"""What the store and the loaded exports know of a kernel's searches, in the form that `explain` analyses."""

import difflib
import fnmatch
import functools
import itertools
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from smarttune.core.config import CONFIG_OPTIONS, Plain, config_key, key_text
from smarttune.core.errors import InputError
from smarttune.core.noise import BIAS, LEAST_GAIN_ON_HOST
from smarttune.core.trial import FAULTS, Status, Trial
from smarttune.export.selection import RejectedConfigs, listed, select_winners, superseded_winners
from smarttune.store.exports import exports_in_variable
from smarttune.store.format import FORMAT, UNREADABLE, store_root, warn_unreadable
from smarttune.store.journal import Journal
from smarttune.store.legacy import ALIASES_SUFFIX, Aliases, renamed_winners
from smarttune.store.usage import grouped
from smarttune.store.winner import Winner
from smarttune.store.winners import may_fit, stored_files, stored_winners

RUNNERS_UP = 4
# Two equal configs seldom differ by more than this many times the range of a handful of readings.
NOISE_PER_SPREAD = 1.5


@dataclass(frozen=True)
class Searched:
    """One key's search. Configs are given by their keys in `Evidence.configs`."""

    winner: Winner
    best: str
    # None for a config that has failed. An export's winner has only its own time.
    times: Mapping[str, float | None]
    # The configs that were timed again in the finals. The times of the others are scaled to the level of those.
    finalists: Set[str]
    # The fastest of the others.
    runners_up: Sequence[str]
    # Those of the winner and the runners-up, as far as the study has them.
    trials: Mapping[str, Trial]
    # The bounds of the space. Empty without a study.
    ranges: Mapping[str, tuple[float, float]]
    # Times that differ by no more than this share cannot be told apart.
    noise: float

    @property
    def ms(self) -> float:
        """The winner's time beside the others. That of a template was taken once more for `winner.ms`."""
        return self.times[self.best] or self.winner.ms


@dataclass(frozen=True)
class Evidence:
    """The searches of one source of a kernel, with one device, compiler and timer."""

    searches: Sequence[Searched]
    # Whether it is a function or a choice of implementations, which may launch several kernels.
    is_function: bool
    # The configs that gave a wrong result, crashed or hung at any key, selected or not.
    rejected: frozenset[str]
    # By key, each config that was tried.
    configs: Mapping[str, Mapping[str, Plain]]

    @property
    def winners(self) -> list[Winner]:
        return [each.winner for each in self.searches]

    @functools.cached_property
    def parameters(self) -> list[str]:
        """Their names, in the order in which the user wrote them."""
        names = dict.fromkeys(name for winner in self.winners for name in winner.config)
        return list(names | dict.fromkeys(name for config in self.configs.values() for name in config))


@dataclass(frozen=True)
class _Study:
    """A winner's search, with its configs under their stored keys. The journal is let go, as there may be thousands."""

    times: Mapping[str, float | None]
    # The winner and the runners-up.
    leaders: Sequence[str]
    finalists: Set[str] = frozenset()
    trials: Mapping[str, Trial] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # By what share the finalists' times in the search and in the finals disagree, beyond a common factor.
    spread: float | None = None


def gather(kernel: str, where: Sequence[str]) -> tuple[list[Evidence], int]:
    """The evidence for each version of the kernels that fit, and the number of superseded winners left out."""
    journals = {path.stem: path for path in stored_files(store_root(), ".journal", may_fit(kernel))}
    stored = stored_winners(kernel)
    stored += _without_winners(journals, stored, kernel)
    exported = renamed_winners(winner for each in exports_in_variable().values() for winner in each)
    known = [*stored, *(winner for winner in exported if fnmatch.fnmatchcase(winner.kernel, kernel))]
    if not known:
        raise InputError(_unknown(kernel, exported))
    selected = select_winners(known, kernel, where)
    replaced = superseded_winners(selected, ())
    current = [winner for winner in selected if winner not in replaced]
    # Of a key's several winners, the latest has the most trials behind it.
    latest = [max(alike, key=lambda winner: winner.published) for alike in grouped(current, _call)]
    rejections = RejectedConfigs(known)
    versions = grouped(sorted(latest, key=Winner.order), _version)
    return [_evidence(winners, journals, rejections) for winners in versions], len(selected) - len(current)


def _version(winner: Winner) -> tuple[object, ...]:
    return winner.code, winner.timer, winner.variables


def _call(winner: Winner) -> tuple[object, ...]:
    return _version(winner), winner.key_text, winner.space if winner.is_pruned else ""


def _unknown(kernel: str, exported: Sequence[Winner]) -> str:
    folders = (path for path in store_root().glob(f"v{FORMAT}/*-*") if path.suffix != ALIASES_SUFFIX)
    names = {path.name.rpartition("-")[0] for path in folders} | {winner.kernel for winner in exported}
    names.discard(kernel)
    if close := difflib.get_close_matches(kernel, names, 1):
        advice = f"did you mean {close[0]}?"
    else:
        advice = f"it has {listed(sorted(names))}" if names else "tune the kernel first, or set SMARTTUNE_DIR"
    return f"no search of {kernel} is stored in {store_root()}; {advice}"


def _without_winners(journals: Mapping[str, Path], stored: Sequence[Winner], kernel: str) -> Iterator[Winner]:
    """Winners made from finished studies, for kernels whose winners Inductor or Helion keeps in its own cache."""
    versions = {winner.code for winner in stored}
    explained = {journals[winner.study].parent for winner in stored if winner.study in journals}
    for folder, paths in itertools.groupby(journals.values(), lambda path: path.parent):
        if folder not in explained:
            aliases = Aliases(folder.name.rpartition("-")[0])
            for winner in renamed_winners(filter(None, (_winner_of(path, aliases) for path in paths))):
                if fnmatch.fnmatchcase(winner.kernel, kernel) and winner.code not in versions:
                    yield winner


def _winner_of(path: Path, aliases: Aliases) -> Winner | None:
    try:
        journal = Journal(path, aliases)
        if not (finals := journal.finals):
            return None
        tried = [trial for trial in map(journal.trial, journal.keys) if trial and trial.status is not Status.SKIPPED]
        best = next(iter(finals))
        config = next((trial.config for trial in tried if trial.key == best), json.loads(best))
        about = {"config": config, "ms": finals[best], "space": "", "study": path.stem}
        return replace(
            Winner.from_json({**journal.identity, **about, "published": path.stat().st_mtime}),
            timings={trial.key: trial.ms and finals.get(trial.key, trial.ms) for trial in tried},
            rejected=frozenset(trial.key for trial in tried if trial.status in FAULTS),
        )
    except UNREADABLE as error:
        warn_unreadable(path, error)
        return None


def _read_study(winner: Winner, path: Path | None, aliases: Aliases) -> _Study:
    if path is not None:
        try:
            return _with_journal(winner, Journal(path, aliases))
        except UNREADABLE as error:
            warn_unreadable(path, error)
    return _Study({config_key(winner.config): winner.ms, **winner.timings}, _leaders(winner, winner.timings))


def _with_journal(winner: Winner, journal: Journal) -> _Study:
    """The finals run on a warmer GPU, so all their times may differ from the search's by several percent."""
    trials = {key: trial for key in journal.finals if (trial := journal.trial(key))}
    factors = {
        key: final / trial.ms for key, trial in trials.items() if trial.ms and (final := winner.timings.get(key))
    }
    scale = statistics.median(factors.values()) if factors else 1.0
    scaled = {key: ms if key in factors else ms and ms * scale for key, ms in winner.timings.items()}
    times = {config_key(winner.config): winner.ms, **scaled}
    leaders = _leaders(winner, times)
    trials |= {key: trial for key in leaders if key not in trials and (trial := journal.trial(key))}
    spread = max(factors.values()) / min(factors.values()) - 1 if len(factors) > 1 else None
    return _Study(times, leaders, factors.keys(), trials, journal.ranges, spread)


def _leaders(winner: Winner, times: Mapping[str, float | None]) -> list[str]:
    best = config_key(winner.config)
    others = sorted((ms, key) for key, ms in times.items() if ms and key != best)
    return [best, *(key for _, key in others[:RUNNERS_UP])]


def _evidence(winners: Sequence[Winner], journals: Mapping[str, Path], rejections: RejectedConfigs) -> Evidence:
    first = winners[0]
    aliases = Aliases(first.kernel)
    studies = [_read_study(winner, journals.get(winner.study), aliases) for winner in winners]
    grids = [trial.grid for study in studies for trial in study.trials.values()]
    is_function = (bool(grids) and not any(grids)) or first.entry_point == "choose" or "sources" in first.traits
    stored = {key: json.loads(key) for key in dict.fromkeys(key for study in studies for key in study.times)}
    # A list's configs spell out Triton's default options, and a space's may not.
    named = {name for config in stored.values() for name in config if not is_function}
    defaults = {name: value for name, value in CONFIG_OPTIONS.items() if name in named and value is not None}
    usual = {key: key_text(defaults | config) for key, config in stored.items()}
    configs = {usual[key]: defaults | config for key, config in stored.items()}
    is_hosts_clock = first.is_interpreted or first.device == "the CPU" or first.timer == "wall"
    least = LEAST_GAIN_ON_HOST if is_hosts_clock else BIAS
    # A few finalists may agree by chance, so no key counts as steadier than the kernel's typical one.
    typical = statistics.median([each.spread for each in studies if each.spread is not None] or [0.0])
    searches = [
        Searched(
            winner,
            best=usual[study.leaders[0]],
            times={usual[key]: ms for key, ms in study.times.items()},
            finalists={usual[key] for key in study.finalists},
            runners_up=[usual[key] for key in study.leaders[1:]],
            trials={usual[key]: study.trials[key] for key in study.leaders if key in study.trials},
            ranges=study.ranges,
            noise=max(least, NOISE_PER_SPREAD * max(typical, study.spread or 0.0)),
        )
        for winner, study in zip(winners, studies, strict=True)
    ]
    suspects = configs if rejections.of_any_config(first) else {}
    rejected = (key for key in suspects if rejections.at_any_key(replace(first, config=configs[key])))
    return Evidence(searches, is_function, frozenset(rejected), configs)
