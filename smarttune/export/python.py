"""An export as a Python module: the text of `python_template.py`, with the winners filled in.

Stored names and strings reach the text only through `_literal`, and never as a comment or a docstring.
"""

import inspect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from smarttune.core.config import counted, key_text
from smarttune.export import python_template
from smarttune.export.python_template import DIGEST, TRITON_DTYPE, Named, tuple_items
from smarttune.export.selection import (
    RejectedConfigs,
    are_pruned,
    has_numbered_hook,
    listed,
    needs_hook,
    note,
    timed_key,
)
from smarttune.store.usage import Version, grouped, versions_by_kernel
from smarttune.store.winner import Winner

_PLACEHOLDER = "WINNERS: dict[str, list[dict[str, Any]]] = {}\n"
_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
# Deeper tuples stay text, because Python's parser limits the depth of brackets.
_MAX_DEPTH = 20


def module_text(
    winners: Sequence[Winner], rejections: RejectedConfigs, roots: Sequence[Path]
) -> tuple[str, list[Winner]]:
    """The module, and the winners that it has. The stores at `roots` say which were used last."""
    lines = [_PLACEHOLDER.removesuffix("}\n")]
    written = []
    right = [winner for winner in winners if not rejections.at_own_key(winner)]
    if count := len(winners) - len(right):
        note(f"left out {counted(count, 'winner')} that another search of the same key has rejected")
    for of_kernel in grouped(sorted(right, key=Winner.order), lambda winner: winner.kernel):
        versions = versions_by_kernel(of_kernel, roots)
        _note_limits(of_kernel, versions)
        lines.append(f"    {_literal(of_kernel[0].kernel)}: [")
        sets = list(itertools.chain(*versions))
        for version in sorted(sets, key=_preference) if len(sets) > 1 else sets:
            rivals = grouped(version.winners, _call)
            rows = [max(each, key=version.last_use_of) if len(each) > 1 else each[0] for each in rivals]
            lines += (f"        {line}" for line in _set_lines(rows, rejections))
            written += rows
        lines.append("    ],")
    head, _, tail = inspect.getsource(python_template).partition(_PLACEHOLDER)
    return head + "\n".join(lines) + "\n}\n" + tail, written


def _call(winner: Winner) -> tuple[str, str]:
    """The call that a winner is for. With pruning a key has several, and `select` must know of their conflict."""
    return (key_text(timed_key(winner)), winner.space) if winner.is_pruned else (winner.key_text, "")


def _preference(version: Version) -> tuple[bool, bool, bool, float]:
    """Ordinary settings come first, then an autotuner's winners, and then the source that was used last."""
    first = version.winners[0]
    return bool(first.variables), first.timer != "device", first.entry_point != "autotune", -version.last_used


def _set_lines(winners: Sequence[Winner], rejections: RejectedConfigs) -> Iterator[str]:
    first = winners[0]
    compiler = first.compiler_with_variables
    about = {"device": first.device, "compiler": compiler, "timer": first.timer, "source": first.source}
    yield "{"
    yield from (f"    {_literal(name)}: {_literal(value)}," for name, value in about.items())
    is_pruned = are_pruned(winners)
    if is_pruned:
        yield '    "serves": "tuned keys",'
    elif any(map(rejections.of_any_config, winners)):
        yield '    "serves": "up to the tuned sizes",'
    marked = {"rejected": list(filter(rejections.at_any_key, winners)), "has_hook": list(filter(needs_hook, winners))}
    for mark in filter(marked.get, marked):
        yield f'    "{mark}": ['
        yield from dict.fromkeys(f"        {_literal(_launch_config(winner))}," for winner in marked[mark])
        yield "    ],"
    yield '    "winners": ['
    for winner in winners:
        is_for_one_call = is_pruned or rejections.at_any_key(winner)
        yield f"        ({_literal(timed_key(winner) if is_for_one_call else dict(winner.key))},"
        yield f"         {_literal(_launch_config(winner))}),"
    yield "    ],"
    yield "},"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(name)}: {_literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, Named):
        return f"Named({_literal(str(value))})"
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _launch_config(winner: Winner) -> dict[str, Any]:
    """The config with its tuples and infinities restored, and with other values that were stored as text marked."""
    config = dict(winner.config)
    if has_numbered_hook(winner):
        del config["pre_hook"]
    has_objects = "values" in winner.traits
    # Only a winner that was stored with its conditions is sure to have this trait if it needs it.
    if not has_objects and winner.conditions is not None and not winner.is_adopted:
        return config
    is_choice = winner.entry_point == "choose"
    return {
        name: value if is_choice and name == "implementation" else _restored(value, has_objects)
        for name, value in config.items()
    }


def _restored(value: Any, has_objects: bool, depth: int = 0) -> Any:
    if not isinstance(value, str):
        return value
    if value in _NOT_FINITE:
        return _NOT_FINITE[value]
    text = DIGEST.sub("", value)
    if re.fullmatch(r"\(.*\)", text) and depth < _MAX_DEPTH:
        return tuple(_restored(item, has_objects, depth + 1) for item in tuple_items(text))
    return Named(value) if has_objects else value


def _names_in(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [name for item in value for name in _names_in(item)]
    return [DIGEST.sub("", value)] if isinstance(value, Named) else []


def _note_limits(winners: Sequence[Winner], versions: Sequence[Sequence[Version]]) -> None:
    kernel = winners[0].kernel
    devices = {winner.device for winner in winners}
    if len(devices) > 1:
        note(f"{kernel} has winners for {listed(sorted(devices))}; select takes the current GPU's, or those of device=")
    if sources := sorted({each.winners[0].source[:8] for alike in versions if len(alike) > 1 for each in alike}):
        note(f"{kernel} has the sources {listed(sources)}; select prefers the one used last, unless it gets source=")
    if any(map(needs_hook, winners)):
        note(f"{kernel} has winners with a pre_hook; select gives those only with calls_hook=True, so call it yourself")
    if any(winner.is_pruned for winner in winners):
        note(f"{kernel} prunes its configs for each call, so select serves only the keys that were tuned")
    if any(winner.is_pruned is None for winner in winners):
        note(
            f"{kernel} has winners of an earlier release, which did not record hooks or pruning. "
            "If it uses either, tune it again with SMARTTUNE_MODE=retune"
        )
    names = sorted({name for winner in winners for name in _names_in(tuple(_launch_config(winner).values()))})
    if names := [name for name in names if not (TRITON_DTYPE.fullmatch(name) or name.startswith("torch."))]:
        note(f"select gives these values of {kernel} as strings, unless the module's OBJECTS has them: {listed(names)}")
