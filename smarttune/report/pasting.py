"""Stored configs as Python. The store has only a text for a value such as a dtype, a tuple or a function."""

import ast
import contextlib
import keyword
import re
from collections.abc import Mapping, Sequence

from smarttune.core.config import Plain, counted
from smarttune.export.selection import needs_hook
from smarttune.report.evidence import Evidence
from smarttune.report.shortlist import Entry
from smarttune.report.summary import dict_to_paste, dtype_to_paste, line_to_paste

_DTYPE = re.compile(r"fp(16|32|64)|bf16|fp8e\w+|int1|u?int(8|16|32|64)")
_DIGEST = re.compile(r"#[0-9a-f]{8}")


class _Code(str):
    """An expression, which is written without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Pasting:
    """The writer of one kernel's configs. A winner has the trait "values" if some value of it is no plain data."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        # The parameters whose texts are known to be strings, and those whose texts are known to stand for objects.
        self._strings: set[str] = set()
        self._objects: set[str] = set()
        for winner in evidence.winners:
            names = {name for name, value in winner.config.items() if isinstance(value, str)}
            if "values" in winner.traits:
                self._objects |= names if len(names) == 1 else set()
            elif winner.conditions is not None and not winner.is_adopted:
                self._strings |= names
        self._unsure: set[str] = set()

    def code(self, entries: Sequence[Entry]) -> str:
        evidence = self._evidence
        write = dict_to_paste if evidence.is_function else line_to_paste
        lines = [f"    {write(self._values(entry.config))},{self._remark(entry)}" for entry in entries]
        warnings = []
        if any(map(needs_hook, evidence.winners)):
            warnings.append("# Give each config its pre_hook again: the store does not have it.")
        if any(winner.is_pruned for winner in evidence.winners):
            warnings.append("# Keep prune_configs_by: these configs may be wrong for the calls that it rules out.")
        if self._unsure:
            warnings.append(f"# The store has only texts for {sorted(self._unsure)}. Put back any that was an object.")
        return "\n".join([*warnings, "configs = [", *lines, "]"])

    def _remark(self, entry: Entry) -> str:
        parts = [f"best at {counted(entry.best_at, 'key')}"] * (len(self._evidence.searches) > 1)
        parts += [f"fails at {entry.fails_at}"] * bool(entry.fails_at)
        if type(number := entry.config.get("pre_hook")) is int and not self._evidence.is_function:
            parts.append(f"with pre_hook number {number}")
        return f"  # {', '.join(parts)}" if parts else ""

    def _values(self, config: Mapping[str, Plain]) -> dict[str, object]:
        is_function = self._evidence.is_function
        names = (name for name in self._evidence.parameters if name in config and (is_function or name != "pre_hook"))
        return {name: self._value(name, config[name]) for name in names}

    def _value(self, name: str, value: Plain) -> object:
        if not isinstance(value, str):
            return value
        text = _DIGEST.sub("", value)
        is_object = name in self._objects or text != value
        if not is_object and (name in self._strings or name in ("ir_override", "implementation")):
            return value
        if (found := _expression(text, may_be_name=is_object)) is None or not (is_object or text[0] in "(["):
            self._unsure.add(name)
        return value if found is None else found


def _expression(text: str, *, may_be_name: bool) -> object:
    """What gives the value that prints as this text. None if that cannot be told."""
    if _DTYPE.fullmatch(text):
        return _Code(dtype_to_paste(text))
    if text in ("inf", "-inf", "nan"):
        return float(text)
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in text.split(".")):
        return _Code(text) if may_be_name else None
    if may_be_name or text.startswith(("(", "[")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # A tuple of one item is stored without its comma.
            return ast.literal_eval(text.replace(")", ",)").replace("(,)", "()"))
    return None
