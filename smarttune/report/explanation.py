"""The analysis behind `smarttune explain`, as plain values. Their fields are those of its JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from smarttune.core.architectures import ARCHITECTURES, Occupancy
from smarttune.core.config import CONFIG_OPTIONS, Plain
from smarttune.core.trial import Trial
from smarttune.report.effects import VERDICTS, Edge, Effect, Parameter
from smarttune.report.evidence import Evidence, Searched
from smarttune.report.pasting import Pasting
from smarttune.report.shortlist import Coverage, Entry, shortlist


@dataclass(frozen=True)
class Timed:
    """A config at one key. What the store does not know of it is None."""

    config: Mapping[str, Plain]
    ms: float
    # Whether that is the search's reading, scaled to the level of the finals.
    is_scaled: bool
    # Its time over the winner's.
    slowdown: float
    registers: int | None
    spills: int | None
    shared_bytes: int | None
    occupancy: Occupancy | None
    # How many blocks its grid has.
    programs: int | None


@dataclass(frozen=True)
class KeyReport:
    """One key's winner, and the configs that came nearest to it."""

    key: Mapping[str, Plain]
    winner: Timed
    runners_up: Sequence[Timed]
    tried: int
    failed: int
    noise: float
    # How many other configs were within the noise of the winner.
    ties: int
    doubt: str


@dataclass(frozen=True)
class Explanation:
    """Why the winners of one source of a kernel win, with one device, compiler and timer."""

    kernel: str
    source: str
    device: str
    compiler: str
    timer: str
    is_function: bool
    keys: Sequence[KeyReport]
    # Those that had several values, the weightiest first, and the values of the others.
    parameters: Sequence[Effect]
    constants: Mapping[str, Plain]
    edges: Sequence[Edge]
    shortlist: Sequence[Entry]
    # For each length of the list. The last is that of `shortlist`.
    coverage: Sequence[Coverage]
    # How many configs were kept out of the list, because they were wrong, crashed or hung at some key.
    rejected: int
    python: str


def analyse(evidence: Evidence) -> Explanation:
    first = evidence.winners[0]
    parameters = [Parameter(name, evidence) for name in evidence.parameters]
    effects = [each.effect() for each in parameters if len(each.values) > 1]
    entries, coverage = shortlist(evidence)
    return Explanation(
        kernel=first.kernel,
        source=first.source,
        device=first.device,
        compiler=first.compiler_with_variables,
        timer=first.timer,
        is_function=evidence.is_function,
        keys=[_key_report(search, evidence) for search in evidence.searches],
        parameters=sorted(effects, key=lambda each: (list(VERDICTS).index(each.verdict), -(each.median_ratio or 0.0))),
        constants={each.name: each.values[0] for each in parameters if len(each.values) == 1},
        edges=sorted((edge for each in parameters for edge in each.edges()), key=lambda edge: -edge.clear_keys),
        shortlist=entries,
        coverage=coverage,
        rejected=len(evidence.rejected),
        python=Pasting(evidence).code(entries) if entries else "",
    )


def _key_report(search: Searched, evidence: Evidence) -> KeyReport:
    others = [ms for key, ms in search.times.items() if key != search.best]
    return KeyReport(
        key=search.winner.key,
        winner=_timed(search, search.best, evidence),
        runners_up=[_timed(search, key, evidence) for key in search.runners_up],
        tried=len(search.times),
        failed=others.count(None),
        noise=search.noise,
        ties=sum(ms <= (1 + search.noise) * search.ms for ms in others if ms),
        doubt=search.winner.doubt,
    )


def _timed(search: Searched, key: str, evidence: Evidence) -> Timed:
    stored = evidence.configs[key]
    config = {name: stored[name] for name in evidence.parameters if name in stored}
    trial = search.trials.get(key) or Trial(config)
    ms = search.times[key] or search.ms
    architecture = ARCHITECTURES.get(search.winner.provenance.architecture)
    occupancy = None
    # A function's counts are each the largest among its kernels, and its `num_warps` may mean anything.
    warps = None if evidence.is_function else config.get("num_warps", CONFIG_OPTIONS["num_warps"])
    if architecture and type(warps) is int and warps > 0 and trial.registers and trial.shared_bytes is not None:
        occupancy = architecture.occupancy(warps, trial.registers, trial.shared_bytes)
    return Timed(
        config=config,
        ms=ms,
        is_scaled=bool(search.finalists) and key not in search.finalists and key != search.best,
        slowdown=ms / search.ms if search.ms else 1.0,
        registers=trial.registers,
        spills=trial.spills,
        shared_bytes=trial.shared_bytes,
        occupancy=occupancy,
        programs=math.prod(trial.grid) if trial.grid else None,
    )
