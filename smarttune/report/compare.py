"""`smarttune compare`: the times of two stores or exports, side by side."""

import itertools
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from smarttune.core.config import common_entries, counted, different_names, format_config
from smarttune.core.errors import InputError, TuningError, printable
from smarttune.export.selection import listed, named, note
from smarttune.report.columns import in_columns
from smarttune.report.compare_pairs import Pair, current_winners, pairs_of, place_of
from smarttune.store.origins import Origin
from smarttune.store.winner import Winner

_STATUSES = (
    *("slower", "faster", "same", "not timed again"),
    *("only old", "only new", "other sizes", "other timer", "no time"),
)
_HEADINGS = ("key", "old ms", "new ms", "new/old", "", "the winner's changes")
_ALIGNMENTS = "<>>><<"


def compare(old: str, new: str, kernel: str, max_slowdown: float | None, *, as_json: bool) -> None:
    """Print the comparison. With `max_slowdown`, raise if a key is too slow, or if none could be compared."""
    if max_slowdown is not None and not 1 <= max_slowdown < math.inf:
        raise InputError(f"--max-slowdown takes a ratio of at least 1, such as 1.05 for 5%; got {max_slowdown:g}")
    before, after = (current_winners(Origin.read(name, kernel)) for name in (old, new))
    of_kernel = "" if kernel == "*" else f" of {kernel}"
    if not (before or after):
        raise InputError(f"neither {old} nor {new} has winners{of_kernel}")
    pairs = sorted(pairs_of(before, after), key=_order)
    if as_json:
        lines = (json.dumps(_record(pair, max_slowdown)) for pair in pairs)
        print("[\n  " + ",\n  ".join(lines) + "\n]")
    else:
        print(printable("\n".join([*_tables(pairs, max_slowdown), _summary(pairs)])))
    # In a log that has both streams, what follows belongs below the table.
    sys.stdout.flush()
    if count := sum(pair.is_ambiguous for pair in pairs):
        note(f"{old} has several versions of {counted(count, 'key')}, so the fastest was taken for each")
    if all(pair.obstacle for pair in pairs):
        empty = [f"{name} has no winners{of_kernel}" for name, side in ((old, before), (new, after)) if not side]
        problem = f"nothing could be compared: {empty[0] if empty else _why_apart(pairs, before, after)}"
        if max_slowdown is not None:
            raise InputError(problem)
        note(problem)
    elif max_slowdown is not None:
        _check(pairs, max_slowdown)


def _check(pairs: Sequence[Pair], max_slowdown: float) -> None:
    if count := sum(pair.old is not None and bool(pair.obstacle) for pair in pairs):
        note(f"{counted(count, 'old winner has', 'old winners have')} no new time to compare with, and went unchecked")
    if all(pair.status == "not timed again" for pair in pairs if not pair.obstacle):
        note("no key was timed again: both sides have the very same winners")
    if slow := [pair for pair in pairs if pair.is_slower_than(max_slowdown)]:
        worst = max(slow, key=lambda pair: pair.ratio or 0.0)
        raise TuningError(
            f"{counted(len(slow), 'key takes', 'keys take')} over {max_slowdown:g} times as long as before. "
            f"The worst is {named(worst.winner)}, with {worst.ratio:.3f}"
        )


def _why_apart(pairs: Sequence[Pair], old: Sequence[Winner], new: Sequence[Winner]) -> str:
    if obstacles := sorted({pair.obstacle for pair in pairs if pair.old and pair.new}):
        return f"each key that both sides have is marked {' or '.join(map(repr, obstacles))}"
    for name in ("kernel", "device", "timer"):
        ours, theirs = ({getattr(winner, name) for winner in side} for side in (old, new))
        if ours.isdisjoint(theirs):
            return f"the old {name} is {listed(sorted(ours), 3)}, and the new one {listed(sorted(theirs), 3)}"
    return "no key has a winner on both sides, with the same device and timer"


def _order(pair: Pair) -> tuple[Any, ...]:
    return place_of(pair.winner), pair.winner.key_order, pair.winner.order()


def _record(pair: Pair, max_slowdown: float | None) -> dict[str, Any]:
    def side(winner: Winner | None) -> dict[str, Any] | None:
        if winner is None:
            return None
        ms = winner.ms if math.isfinite(winner.ms) else None
        return {"source": winner.source, "compiler": winner.compiler_with_variables, "config": winner.config, "ms": ms}

    return {
        **{name: getattr(pair.winner, name) for name in ("kernel", "device", "timer", "key")},
        "old": side(pair.old),
        "new": side(pair.new),
        "ratio": pair.ratio,
        "noise_ms": pair.noise_ms,
        "status": pair.status,
        "is_too_slow": max_slowdown is not None and pair.is_slower_than(max_slowdown),
    }


def _tables(pairs: Sequence[Pair], max_slowdown: float | None) -> Iterator[str]:
    """One for each kernel, device and timer."""
    for place, group in itertools.groupby(pairs, lambda pair: place_of(pair.winner)):
        own = list(group)
        yield "{} on {}, timer: {}".format(*place)
        sides = {"old": [pair.old for pair in own if pair.old], "new": [pair.new for pair in own if pair.new]}
        for label, side in sides.items():
            if versions := [f"source {each.source[:8]} with {each.compiler_with_variables}" for each in side]:
                yield f"  {label}: {listed(versions, 3)}"
        keys = [pair.winner.key for pair in own]
        common = common_entries(keys)
        if len(keys) > 1 and 0 < len(common) < len(keys[0]):
            yield f"  every key: {format_config(common)}"
        else:
            common = {}
        has_sources = any(len({each.source for each in side}) > 1 for side in sides.values())
        rows = [_HEADINGS, *(_row(pair, common, max_slowdown, with_sources=has_sources) for pair in own)]
        yield from ("", *in_columns(rows, _ALIGNMENTS), "")


def _row(pair: Pair, common: dict[str, Any], max_slowdown: float | None, *, with_sources: bool) -> tuple[str, ...]:
    old, new = pair.old, pair.new
    key = format_config({name: value for name, value in pair.winner.key.items() if name not in common})
    changes = []
    if with_sources:
        changes.append(f"source {' -> '.join(dict.fromkeys(each.source[:8] for each in (old, new) if each))}")
    if old and new:
        names = different_names(old.config, new.config)
        changes += [f"{name} {old.config.get(name, 'unset')} -> {new.config.get(name, 'unset')}" for name in names]
    times = (f"{each.ms:.4g}" if each else "" for each in (old, new))
    status = "TOO SLOW" if max_slowdown is not None and pair.is_slower_than(max_slowdown) else pair.status
    return key, *times, "" if pair.ratio is None else f"{pair.ratio:.3f}", status, ", ".join(changes)


def _summary(pairs: Sequence[Pair]) -> str:
    counts = Counter(pair.status for pair in pairs)
    text = f"{counted(len(pairs), 'key')}: {', '.join(f'{counts[each]} {each}' for each in _STATUSES if counts[each])}."
    if ratios := [pair.ratio for pair in pairs if pair.ratio and pair.status != "not timed again"]:
        text += f" New over old: {geometric_mean(ratios):.3f} as a geometric mean, and {max(ratios):.3f} at worst."
    return text
