"""`smarttune explain`: an explanation as text, as JSON and as a picture."""

import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from smarttune.core.architectures import Occupancy
from smarttune.core.config import Plain, common_entries, counted
from smarttune.core.errors import printable
from smarttune.export.selection import note
from smarttune.report.effects import NEAR, VERDICTS, Edge, Effect
from smarttune.report.evidence import Evidence, gather
from smarttune.report.explain_plot import MAX_DRAWN, draw_explanations
from smarttune.report.explanation import Explanation, KeyReport, Timed, analyse
from smarttune.report.listing import (
    RESOURCE_HEADINGS,
    brief_key,
    number_columns,
    open_console,
    resource_cells,
    title_of,
)
from smarttune.report.picture_file import PictureFile
from smarttune.report.summary import brief_config

MAX_KEYS = 12
# With so many parameters, a table names them once and not in each row.
_COMPACT = range(3, 9)


def explain(kernel: str, where: Sequence[str], *, as_json: bool, plot: str | None) -> None:
    picture = None if plot is None else PictureFile(plot)
    versions, replaced = gather(kernel, where)
    explanations = list(map(analyse, versions))
    if replaced:
        note(f"left out {counted(replaced, 'superseded winner')}; --where source= selects an earlier source")
    if picture is not None:
        picture.save(draw_explanations(explanations), "explain")
        part = f": the first {MAX_DRAWN} of {len(versions)} explanations" if len(versions) > MAX_DRAWN else ""
        note(f"drew {picture.path}{part}")
    if as_json:
        # Without `indent`, the encoder is the one written in C.
        sys.stdout.write(json.dumps(explanations, default=vars) + "\n")
        return
    for place, (evidence, explanation) in enumerate(zip(versions, explanations, strict=True)):
        print(end="\n" * bool(place))
        _print(evidence, explanation)


def _print(evidence: Evidence, found: Explanation) -> None:
    console = open_console()
    console.print(Text(printable(title_of(evidence.winners[0])), style="bold"))
    for part in (*_overview(evidence, found), *_winners(found), *_parameters(found), *_about_list(found)):
        # The terminal wraps sentences itself, so that they can be copied and searched for.
        if isinstance(part, str):
            print(printable(part))
        else:
            console.print(part)
    if found.python:
        print(f"\n{printable(found.python)}")


def _overview(evidence: Evidence, found: Explanation) -> Iterator[str]:
    keys = found.keys
    searched = [each for each in keys if each.tried > 1]
    subject = f"1 key ({brief_key(keys[0].key)})" if len(keys) == 1 else f"{len(keys)} keys"
    if searched:
        tried = _span([str(count) for count in sorted(each.tried for each in searched)])
        noise = statistics.median(each.noise for each in searched)
        at_each = " at each" * (len(keys) > 1)
        yield f"{subject}, with {tried} configs tried{at_each}. Differences of up to about {noise:.1%} are noise."
    else:
        yield f"{subject}."
    if alone := len(keys) - len(searched):
        yield f"Only the winner's time is known{_at(alone, found)}, as for an export or a list of one config."
    if evidence.winners[0].is_interpreted:
        yield "The times are those of Triton's interpreter, and say nothing about speed on a GPU."
    if doubts := [each.doubt for each in keys if each.doubt]:
        yield f"The output check could not vouch for the winner{_at(len(doubts), found)}: {doubts[0]}."


def _winners(found: Explanation) -> Iterator[str | Table]:
    keys = found.keys
    if len(keys) == 1:
        (only,) = keys
        rows = [([_percent(each.slowdown)], each) for each in only.runners_up]
        yield from _config_table(found, number_columns("behind"), [(["winner"], only.winner), *rows])
        if only.runners_up:
            ties = counted(only.ties, "other config is", "other configs are") if only.ties else "No other config is"
            yield f"{ties} within the noise of the winner."
        if any(each.is_scaled for each in only.runners_up):
            yield "A time with ~ is the search's, scaled to the level of the finals."
    else:
        yield from _several_keys(found)
    if spilling := [each for each in keys if each.winner.spills]:
        worst = max(spilling, key=lambda each: each.winner.spills or 0)
        amount = f"{'up to ' * (len(spilling) > 1)}{counted(worst.winner.spills or 0, 'register')}"
        yield f"The winner spills {amount} per thread{_at(len(spilling), found)}."
    if found.is_function and any(each.winner.registers is not None for each in keys):
        yield "Each count is the largest among the kernels that the function launches."


def _several_keys(found: Explanation) -> Iterator[str | Table]:
    keys = found.keys
    common = common_entries([one.key for one in keys])

    def name_of(report: KeyReport) -> str:
        return brief_key({name: value for name, value in report.key.items() if name not in common})

    if common:
        yield f"All keys have {brief_key(common)}."
    shown = _sample(keys)
    leads = [_percent(each.runners_up[0].slowdown) if each.runners_up else "" for each in shown]
    columns = [Column("key", overflow="fold"), *number_columns("runner-up")]
    yield from _config_table(
        found, columns, [([name_of(one), lead], one.winner) for one, lead in zip(shown, leads, strict=True)]
    )
    if len(shown) < len(keys):
        yield f"These are {len(shown)} of the {len(keys)} keys. --where selects others, and --json has them all."
    if contested := [each for each in keys if each.runners_up]:
        tied = sum(each.ties > 0 for each in contested)
        clearest = max(contested, key=lambda each: each.runners_up[0].slowdown)
        lead = f"The largest gap is {_percent(clearest.runners_up[0].slowdown)}, at {name_of(clearest)}."
        yield f"The runner-up is within the noise at {tied} of {counted(len(contested), 'key')}. {lead}"


def _sample(keys: Sequence[KeyReport]) -> Sequence[KeyReport]:
    """Evenly spaced keys, and the one whose winner spills the most."""
    if len(keys) <= MAX_KEYS:
        return keys
    places = {round(step * (len(keys) - 1) / (MAX_KEYS - 2)) for step in range(MAX_KEYS - 1)}
    places.add(max(range(len(keys)), key=lambda place: keys[place].winner.spills or 0))
    return [keys[place] for place in sorted(places)]


def _config_table(
    found: Explanation, first: list[Column], rows: Sequence[tuple[list[str], Timed]]
) -> Iterator[str | Table]:
    varied = {each.name for each in found.parameters}
    configs = [{name: value for name, value in each.config.items() if name in varied or not varied} for _, each in rows]
    names = list(configs[0])
    is_compact = len(names) in _COMPACT and all(list(config) == names for config in configs)
    if is_compact:
        yield f"Each config gives {', '.join(names)}."
    columns = [*first, Column("config", overflow="fold"), *number_columns("ms", *RESOURCE_HEADINGS, "grid")]
    columns += [*number_columns("occupancy"), Column("limited by", overflow="fold")]
    lines = []
    for (cells, each), config in zip(rows, configs, strict=True):
        shown = ", ".join(map(str, config.values())) if is_compact else brief_config(config)
        resources = [*resource_cells(each), str(each.programs or ""), *_occupancy(each.occupancy)]
        lines.append([*cells, shown, f"{'~' * each.is_scaled}{each.ms:.4g}", *resources])
    whole = _table(columns, lines)
    console = open_console()
    split = len(first) + 2
    is_too_wide = console.measure(whole, options=console.options.update_width(1000)).maximum > console.width
    if is_too_wide and any(any(line[split:]) for line in lines):
        yield _table(columns[:split], lines)
        yield _table([columns[0], *columns[split:]], [[line[0], *line[split:]] for line in lines])
    else:
        yield whole


def _table(columns: Sequence[Column], lines: Sequence[Sequence[str]]) -> Table:
    """Columns of which nothing is known are left out."""
    kept = [place for place in range(len(columns)) if any(line[place] for line in lines)]
    table = Table(*(columns[place].copy() for place in kept), box=box.SIMPLE_HEAD, collapse_padding=True)
    for line in lines:
        table.add_row(*(Text(printable(line[place])) for place in kept))
    return table


def _occupancy(occupancy: Occupancy | None) -> list[str]:
    if occupancy is None:
        return ["", ""]
    return [f"{occupancy.warps}/{occupancy.max_warps}", ", ".join(occupancy.limited_by)]


def _parameters(found: Explanation) -> Iterator[str | Table]:
    if all(each.tried == 1 for each in found.keys):
        return
    is_single = len(found.keys) == 1
    yield f"\nParameters, judged by pairs of configs that differ in only one, within {NEAR}x of the winner:"
    columns = [Column("parameter", overflow="fold"), Column("verdict"), *number_columns("pairs", "median", "largest")]
    if is_single:
        columns.append(Column("the winner with another value", overflow="fold"))
    else:
        columns += [Column("wins", overflow="fold"), Column("one value for all")]
    lines = []
    for each in found.parameters:
        verdict = VERDICTS[each.verdict] + (", but can fail" if each.verdict == "none" and each.failures else "")
        values = [_swaps(each)] if is_single else [_wins(each), _cost_of_fixing(each, found)]
        lines.append(
            [each.name, verdict, str(each.pairs), *map(_percent, (each.median_ratio, each.largest_ratio)), *values]
        )
    yield _table(columns, lines)
    for reason in dict.fromkeys(each.reason for each in found.parameters if each.reason):
        yield f"Cannot tell for {', '.join(each.name for each in found.parameters if each.reason == reason)}: {reason}."
    if constants := brief_config(found.constants):
        yield f"Tried with only one value: {constants}."
    if clear := [edge for edge in found.edges if edge.clear_keys]:
        yield "Try values beyond these edges, if the kernel allows them:"
        yield from (f"  {_clear_edge(edge, found)}" for edge in clear)
    if level := [f"{edge.parameter}={edge.value}" for edge in found.edges if not edge.clear_keys]:
        yield f"At an edge, but with no clear lead over the other values: {', '.join(dict.fromkeys(level))}."
    if not found.edges:
        yield "No winner lies at an edge that could be moved."


def _swaps(effect: Effect) -> str:
    return ", ".join(
        f"{each.value}: {_percent(each.swapped_slowdown)}" for each in effect.values if each.swapped_slowdown
    )


def _wins(effect: Effect) -> str:
    return ", ".join(f"{each.value}: {each.wins}" for each in effect.values if each.wins)


def _cost_of_fixing(effect: Effect, found: Explanation) -> str:
    """The best value for all keys. One that was not timed at some key has no known cost."""
    count = sum(each.tried > 1 for each in found.keys)
    known = [each for each in effect.values if each.keys == count]
    best = min(known, key=lambda each: each.worst_slowdown or 1.0, default=None)
    return "" if best is None else f"{best.value}: at most {_percent(best.worst_slowdown)}"


def _clear_edge(edge: Edge, found: Explanation) -> str:
    among = "in the space" if edge.is_of_space else "that was tried"
    lead = f"{(edge.lead or 1) - 1:.0%}" + (" in the median" if edge.clear_keys > 1 else "")
    subject = f"{edge.parameter}={edge.value} is the {edge.side} value {among}"
    return f"{subject}, and leads the others{_at(edge.clear_keys, found)} by {lead}"


def _about_list(found: Explanation) -> Iterator[str]:
    yield ""
    if found.rejected:
        yield f"The list leaves out {counted(found.rejected, 'config')} that gave a wrong result, crashed or hung."
    if not found.coverage:
        yield "No config is left to list."
        return
    last = found.coverage[-1]
    timed = len(found.keys) - last.untimed_keys
    subject = "This config" if last.length == 1 else f"These {last.length} configs"
    keys = (
        "the key" if len(found.keys) == 1 else f"all {timed} keys" if not last.untimed_keys else counted(timed, "key")
    )
    covers = f"{subject} {'covers' if last.length == 1 else 'cover'} {keys}"
    if last.worst_slowdown == 1:
        yield f"{covers} with no loss."
    else:
        worst = f"{last.worst_slowdown - 1:.1%} behind the winner at worst ({_worst_key(last.worst_key, found)})"
        yield f"{covers}, {worst} and {last.mean_slowdown - 1:.1%} on average."
    if last.untimed_keys:
        advice = "smarttune sweep --max-configs makes a list that is timed at all of them"
        yield f"None of them was timed at the other {counted(last.untimed_keys, 'key')}; {advice}."


def _worst_key(key: Mapping[str, Plain], found: Explanation) -> str:
    common = common_entries([key, *(one.key for one in found.keys)])
    return brief_key({name: value for name, value in key.items() if name not in common} or key)


def _at(count: int, found: Explanation) -> str:
    return f" at {count} of {len(found.keys)} keys" if len(found.keys) > 1 else ""


def _span(ordered: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))


def _percent(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:+.1%}" if ratio < 1.1 else f"{ratio - 1:+.0%}"
