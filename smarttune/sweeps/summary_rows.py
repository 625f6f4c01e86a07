"""Telling a row of totals or averages from a shape. A word alone is not enough: "sum" may be a kernel's reduction."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

_WORDS = {
    "total": "(?:sub|grand )?totals?|gesamt|gesamtergebnis|totale?",
    "sum": "sum|summe|somme|suma",
    "mean": "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio",
    "other": "median|min|minimum|max|maximum|count|std|stdev",
}
_ANYWHERE = re.compile("|".join(rf"\b(?P<{kind}>{words})\b" for kind, words in _WORDS.items()), re.IGNORECASE)
# What may follow a label that is nothing else, as in "Total:" or "Total (12 shapes)".
_TAIL = re.compile(r"\W*|\s*\(.*\)\W*")


class _Sums:
    """The sums of some rows, by parameter."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._first: dict[str, float] = {}
        self._varying: set[str] = set()

    def add(self, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            self._totals[name] = self._totals.get(name, 0) + number
            self._counts[name] += 1
            if self._first.setdefault(name, number) != number:
                self._varying.add(name)

    def give(self, numbers: Mapping[str, float], kind: str) -> bool:
        """Whether the numbers are these rows' sums, or their rounded means."""
        if not numbers or any(self._counts[name] < 2 for name in numbers):
            return False
        if kind == "mean":
            are_means = (abs(self._totals[name] / self._counts[name] - each) < 1 for name, each in numbers.items())
            return all(are_means) and bool(self._varying & numbers.keys())
        return all(math.isclose(self._totals[name], number) for name, number in numbers.items())


class SummaryRows:
    """It sees a table's rows in order."""

    def __init__(self) -> None:
        self._all, self._since_summary = _Sums(), _Sums()
        self._numeric: set[str] = set()
        self._follows_summary = False

    def add_shape(self, numbers: Mapping[str, float]) -> None:
        self._all.add(numbers)
        self._since_summary.add(numbers)
        self._numeric.update(numbers)
        self._follows_summary = False

    def label(self, texts: Iterable[tuple[str | None, str]], numbers: Mapping[str, float]) -> str | None:
        """The text that shows the row to be a summary, if it is one. Each comes with its column's parameter, if any."""
        for name, text in texts:
            if (found := _ANYWHERE.search(text)) and self._is_summary(name, found, numbers):
                self._since_summary, self._follows_summary = _Sums(), True
                return text
        return None

    def _is_summary(self, name: str | None, found: re.Match[str], numbers: Mapping[str, float]) -> bool:
        kind = str(found.lastgroup)
        if name in self._numeric or any(each.give(numbers, kind) for each in (self._all, self._since_summary)):
            return kind != "other" or name in self._numeric
        if found.start() or not _TAIL.fullmatch(found.string, found.end()):
            return False
        is_title = found.string[0].isupper()
        if kind == "total":
            return name is None or is_title
        return self._follows_summary or (name is None and is_title and kind != "other")
