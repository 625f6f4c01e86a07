"""An export as a table from one size to a config, which is what vLLM and SGLang load."""

import glob
import itertools
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smarttune.core.config import Plain, counted
from smarttune.core.errors import InputError
from smarttune.core.keys import TensorEntry, parse_tensor
from smarttune.export.selection import (
    RejectedConfigs,
    Where,
    are_pruned,
    listed,
    needs_hook,
    note,
    select_winners,
)
from smarttune.store.winner import Winner

# The decorator's key has only a tensor's shape.
_SHAPE = re.compile(r"\(([\d, ]*)\)")
# A size or a stride, but not the digits in a dtype's name.
_NUMBER = re.compile(r"\b(\d+)\b")
# An error lists fewer values than this, so the search for more of them can stop.
_MAX_CHOICES = 16


class _Choice(NamedTuple):
    """One value of something that varies, with the option that selects it and the winners that this leaves."""

    value: str
    option: str
    winners: list[Winner]


class _Variation(NamedTuple):
    """A difference between winners that a table cannot hold."""

    name: str
    choices: list[_Choice]


def table_rows(
    stored: list[Winner], kernel: str, where: Sequence[str], by: str, rejections: RejectedConfigs
) -> dict[int, Winner]:
    """For each size in rising order, its winner among those of `--kernel`."""
    selected = select_winners(stored, kernel, where)
    if all(size_of(winner, by) is None for winner in selected):
        raise _bad_by(selected, by)
    if _variation(selected, stored, by):
        raise InputError(_how_to_select(selected, stored, by))
    winners = _of_latest_source(selected, stored)
    _note_sources(winners, selected, stored)
    rows: dict[int, Winner] = {}
    for winner in sorted(winners, key=lambda each: (not each.variables, each.published)):
        size = size_of(winner, by)
        if size is None:
            raise _bad_by(winners, by)
        rows[size] = winner
    _note_variables(rows, winners, by)
    return _right_at_any_size(dict(sorted(rows.items())), rejections, by)


def table_text(rows: dict[int, Winner]) -> str:
    return json.dumps({str(size): winner.config for size, winner in rows.items()}, indent=2) + "\n"


def _right_at_any_size(rows: dict[int, Winner], rejections: RejectedConfigs, by: str) -> dict[int, Winner]:
    """The rows that depend neither on their size nor on a hook, since a reader launches the nearest row as it is."""
    winners = list(rows.values())
    kernel = winners[0].kernel
    advice = "export it as JSON, or with --format python"
    if any(map(needs_hook, winners)):
        raise InputError(f"{kernel} has a winner with a pre_hook, which a table cannot hold: {advice}")
    if are_pruned(winners):
        raise InputError(f"{kernel} prunes its configs for each call, but a table's rows serve any size: {advice}")
    if rejected := {size: winner for size, winner in rows.items() if rejections.at_any_key(winner)}:
        problem = f"the winners for {by} = {listed(rejected)} failed at other keys, and a table's rows serve any size"
        if len(rejected) == len(rows):
            raise InputError(f"{problem}: {advice}")
        note(f"{problem}, so they are left out")
    return {size: winner for size, winner in rows.items() if size not in rejected}


def size_of(winner: Winner, by: str) -> int | None:
    """The winner's key in the table, or None if the entry is neither a whole number nor a tensor with a dimension."""
    value = winner.key.get(by)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    tensor = _tensor(value)
    sizes = tensor.descriptor + tensor.shape if tensor else ()
    return sizes[0] if sizes else None


def _bad_by(winners: Sequence[Winner], by: str) -> InputError:
    wrong = [repr(winner.key[by]) for winner in winners if by in winner.key and size_of(winner, by) is None]
    problem = f"--by {by} needs whole numbers, but {by} is {listed(wrong)}" if wrong else f"no winner has {by!r}"
    names = sorted({name for each in winners for name in each.key if name != by and size_of(each, name) is not None})
    advice = f"--by can be {listed(names, len(names))}" if names else "No other entry is a whole number or a tensor"
    return InputError(f"{problem}. {advice}")


def _of_latest_source(winners: Sequence[Winner], stored: Sequence[Winner]) -> list[Winner]:
    sources = {winner.source for winner in winners}
    latest = next(source for source in _sources(winners, stored) if source in sources)
    return [winner for winner in winners if winner.source == latest]


def _sources(winners: Sequence[Winner], stored: Sequence[Winner]) -> list[str]:
    """The sources, the last tuned first. All keys count, so that a `--where` does not change the order."""
    places = {(winner.kernel, winner.device, winner.compiler, winner.timer) for winner in winners}
    alike = [each for each in [*winners, *stored] if (each.kernel, each.device, each.compiler, each.timer) in places]
    return list(dict.fromkeys(each.source for each in sorted(alike, key=lambda each: -each.published)))


def _note_sources(winners: Sequence[Winner], selected: Sequence[Winner], stored: Sequence[Winner]) -> None:
    taken = winners[0].source
    sources = _sources(selected, stored)
    if taken != sources[0]:
        note(f"the table is of source {taken[:8]}, but {sources[0][:8]} was tuned more recently")
    if count := len(selected) - len(winners):
        others = {winner.source for winner in selected} - {taken}
        options = listed(_option("source", source[:8]) for source in sources if source in others)
        note(
            f"left out {counted(count, 'winner')} of sources that were tuned before {taken[:8]}. "
            f"To pick another source, add {'one of ' if len(others) > 1 else ''}{options}"
        )


def _note_variables(rows: dict[int, Winner], winners: Sequence[Winner], by: str) -> None:
    for variables in sorted({winner.variables for winner in winners} - {""}):
        found = [winner for winner in winners if winner.variables == variables]
        taken = [size for size in sorted(rows) if rows[size].variables == variables]
        if taken:
            note(f"the table has {counted(len(taken), 'winner')} found under {variables}, for {by} = {listed(taken)}")
        sizes = set(taken)
        if count := sum(size_of(winner, by) not in sizes for winner in found):
            option = _option("compiler", found[0].compiler_with_variables)
            note(
                f"left out {counted(count, 'winner')} found under {variables}. To pick only such winners, add {option}"
            )


def _how_to_select(winners: Sequence[Winner], stored: Sequence[Winner], by: str) -> str:
    """An error message with the options that narrow the winners to one table, with as many sizes as possible."""
    lines = [f"these winners make more than one table by {by}:"]
    options: list[str] = []
    while variation := _variation(winners, stored, by):
        among = f"with {' '.join(options)}, " if options else ""
        lines.append(f"  {among}{variation.name} varies: {listed(choice.value for choice in variation.choices)}")
        if _is_table(winners, stored, variation.name):
            lines[-1] += f" (--by {variation.name} makes one table of these)"
        narrower = [choice for choice in variation.choices if 0 < len(choice.winners) < len(winners)]
        if not narrower:
            break
        best = max(narrower, key=lambda choice: _count_rows(choice.winners, stored, by))
        options.append(best.option)
        winners = best.winners
    if options:
        lines.append(f"To select one, add: {' '.join(options)}")
    return "\n".join(lines)


def _is_table(winners: Sequence[Winner], stored: Sequence[Winner], by: str) -> bool:
    sizes = [size_of(winner, by) for winner in _of_latest_source(winners, stored)]
    return None not in sizes and not _variation(winners, stored, by)


def _count_rows(winners: Sequence[Winner], stored: Sequence[Winner], by: str) -> int:
    return len({size_of(winner, by) for winner in _of_latest_source(winners, stored)} - {None})


def _variation(winners: Sequence[Winner], stored: Sequence[Winner], by: str) -> _Variation | None:
    """The first reason why the winners make more than one table."""
    kernels = Counter(winner.kernel for winner in winners)
    if len(kernels) > 1:
        largest = sorted(kernel for kernel, _ in kernels.most_common(_MAX_CHOICES))
        return _Variation("the kernel", [_kernel_choice(winners, kernel) for kernel in largest])
    for name in ("device", "compiler", "timer"):
        values = sorted({getattr(winner, name) for winner in winners})
        if len(values) > 1:
            return _Variation(name, [_choice(winners, name, value) for value in values])
    winners = _of_latest_source(winners, stored)
    unsized = [winner for winner in winners if size_of(winner, by) is None]
    if not unsized:
        return _key_variation(winners, by)
    if len(unsized) < len(winners) and all(winner.key.get(by) is None for winner in unsized):
        return _Variation(by, [_choice(winners, by, "*"), _choice(winners, by, "None")])
    return None  # No selection is offered for a wrong `--by`, which has its own error.


def _key_variation(winners: Sequence[Winner], by: str) -> _Variation | None:
    """The first entry of the keys that varies. Scalars come first, since a tensor often only follows one of them."""
    tensors = {name for winner in winners for name, value in winner.key.items() if _tensor(value)}
    for name in sorted({name for winner in winners for name in winner.key} - tensors - {by}):
        values = sorted((winner.key.get(name) for winner in winners), key=_numbers_first)
        texts = list(dict.fromkeys(map(str, values)))
        if len(texts) > 1:
            return _Variation(name, [_choice(winners, name, text) for text in texts[:_MAX_CHOICES]])
    for name in sorted(tensors):
        if not _is_in_step(winners, name, by):
            return _Variation(name, list(itertools.islice(_tensor_choices(winners, name, by), _MAX_CHOICES)))
    return None


def _numbers_first(value: Plain) -> tuple[float, bool, str]:
    return value if isinstance(value, int | float) else math.inf, value is None, str(value)


def _kernel_choice(winners: Sequence[Winner], kernel: str) -> _Choice:
    option = f"--kernel{'=' if kernel.startswith('-') else ' '}{_quoted(glob.escape(kernel))}"
    return _Choice(kernel, option, [winner for winner in winners if winner.kernel == kernel])


def _choice(winners: Sequence[Winner], name: str, value: str) -> _Choice:
    return _Choice(value, _option(name, value), list(filter(Where(name, value).matches, winners)))


def _option(name: str, value: str) -> str:
    return f"--where {_quoted(f'{name}={value}')}"


def _quoted(pattern: str) -> str:
    """The pattern for a shell. A character that cannot be pasted becomes a `*`."""
    return shlex.quote("".join(each if each.isprintable() else "*" for each in pattern))


def _tensor_choices(winners: Sequence[Winner], name: str, by: str) -> Iterator[_Choice]:
    """Groups the winners by patterns such as `bfloat16[*, 2048]`, each of which selects tensors that are in step."""
    left = sorted(winners, key=lambda winner: -(size_of(winner, by) or 0))
    while left:
        text = str(left[0].key.get(name))
        patterns = dict.fromkeys(_starred(text, str(other.key.get(name))) for other in left)
        # These also match the sizes at which a strided tensor is contiguous.
        patterns |= {f"{each.partition(' strides ')[0]}*": None for each in patterns if " strides " in each}
        choices = [_choice(winners, name, pattern) for pattern in patterns]
        fitting = [choice for choice in choices if _is_in_step(choice.winners, name, by)]
        best = max(fitting or choices[:1], key=lambda choice: len(choice.winners))
        yield best
        left = [winner for winner in left[1:] if not Where(name, best.value).matches(winner)]


def _starred(text: str, other: str) -> str:
    """The text with a `*` for each number that differs in the other."""
    pairs = itertools.zip_longest(_NUMBER.split(text), _NUMBER.split(other), fillvalue="")
    return "".join("*" if ours != theirs and ours.isdigit() and theirs.isdigit() else ours for ours, theirs in pairs)


def _is_in_step(winners: Sequence[Winner], name: str, by: str) -> bool:
    """Whether each number in the entry is the same in all winners, or proportional to the table's size."""
    entries = [winner.key.get(name) for winner in winners]
    tensors = list(filter(None, map(_tensor, entries)))
    kinds = {(each.dtype, each.is_aligned, len(each.descriptor), len(each.shape)) for each in tensors}
    if len(tensors) < len(entries) or len(kinds) != 1:
        return len(set(map(str, entries))) == 1
    sizes = [size_of(winner, by) or 0 for winner in winners]
    dimensions = zip(*(each.descriptor + each.shape for each in tensors), strict=True)
    if not all(_is_steady(column, sizes) for column in dimensions):
        return False
    if not any(tensor.strides for tensor in tensors):
        return True
    # A view can turn contiguous at size 1, or with unchanged strides, as a slice that fills its buffer does.
    if any(not tensor.strides and size > 1 for tensor, size in zip(tensors, sizes, strict=True)):
        sizes = [1] * len(sizes)
    return all(_is_steady(column, sizes) for column in zip(*map(_strides, tensors), strict=True))


def _strides(tensor: TensorEntry) -> list[int | None]:
    """The tensor's strides, with None where a dimension is too short for its stride to matter."""
    shape = tensor.shape
    strides = tensor.strides or [math.prod(shape[place + 1 :]) for place in range(len(shape))]
    return [stride if size > 1 and all(shape) else None for size, stride in zip(shape, strides, strict=True)]


def _is_steady(numbers: Sequence[int | None], sizes: Sequence[int]) -> bool:
    """Whether the numbers are equal, or proportional to the sizes. None fits anything."""
    pairs = [(number, size) for number, size in zip(numbers, sizes, strict=True) if number is not None]
    if len({number for number, _ in pairs}) <= 1:
        return True
    top, largest = max(pairs, key=lambda pair: abs(pair[1]))
    return largest != 0 and all(number * largest == top * size for number, size in pairs)


def _tensor(entry: Plain) -> TensorEntry | None:
    shape = _SHAPE.fullmatch(str(entry))
    return parse_tensor(f"tensor[{shape[1]}]" if shape else entry)
