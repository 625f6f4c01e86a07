"""Selecting the winners to export: by `--kernel` and `--where`, and without those that are superseded."""

import fnmatch
import glob
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from smarttune.core.concealing import text_digest_of
from smarttune.core.errors import InputError, printable
from smarttune.store.format import store_root
from smarttune.store.superseded import superseded_ids, variables_of
from smarttune.store.winners import Winner

# The fields that `--where` can name, besides the entries of a key.
_SELECTABLE = ("device", "compiler", "timer", "source")


@dataclass(frozen=True)
class Where:
    """One `--where NAME=VALUE`. In the value, `*` stands for any text, and all else for itself."""

    name: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Where":
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InputError(f"--where takes NAME=VALUE, as in --where N=768; got {text!r}")
        return cls(name, value)

    def matches(self, winner: Winner) -> bool:
        """An argument may be named like a field, such as `device`. Then either of the two may match."""
        pattern = "*".join(map(glob.escape, self.value.split("*")))
        entry = winner.key.get(self.name)
        texts = [] if entry is None else [str(entry)]
        if entry == text_digest_of(self.value):
            return True
        if self.name == "source":
            if fnmatch.fnmatchcase(winner.source, f"{pattern}*"):
                return True
        elif self.name in _SELECTABLE:
            texts += [getattr(winner, self.name), _shown_field(winner, self.name)]
        # An argument that is None leaves no dtype in a key, so a missing entry counts as None.
        is_missing = entry is None and self.value == "None"
        return is_missing or any(fnmatch.fnmatchcase(text, pattern) for text in texts)


def _shown_field(winner: Winner, name: str) -> str:
    """The field as `smarttune show` prints it."""
    if name == "compiler":
        return f"{winner.compiler} {variables_of(winner)}".strip()
    return winner.source[:8] if name == "source" else str(getattr(winner, name))


def listed(values: Iterable[object], limit: int = 12) -> str:
    """The distinct values for a message, cut short if there are many."""
    texts = list(dict.fromkeys(map(str, values)))
    separator = "; " if any("," in text for text in texts) else ", "
    return separator.join([*texts[:limit], *["..."] * (len(texts) > limit)])


def count_of(winners: int) -> str:
    return f"{winners} winner{'s' * (winners != 1)}"


def note(text: str) -> None:
    print(printable(f"smarttune: {text}"), file=sys.stderr)


def winners_to_export(known: list[Winner], kernel: str, where: Sequence[str], *, with_superseded: bool) -> list[Winner]:
    """Says on standard error how many are left out. There is at least one winner."""
    selected = select_winners(known, kernel, where)
    if with_superseded:
        return selected
    # A source that is asked for by name is not replaced by the others.
    by_source = [each for each in map(Where.parse, where) if each.name == "source"]
    # Nothing is known of when an export's winner was last used, so only the store's can be superseded.
    stored = [winner for winner in known if winner.published]
    superseded = superseded_ids(winner for winner in stored if all(each.matches(winner) for each in by_source))
    current = [winner for winner in selected if id(winner) not in superseded]
    if not current:
        raise InputError(f"only superseded winners match --where {' and '.join(where)}; add --all to export them")
    if count := len(selected) - len(current):
        note(f"left out {count} superseded winner{'s' * (count != 1)}; --all includes {'them' if count > 1 else 'it'}")
    return current


def select_winners(winners: list[Winner], kernel: str, where: Sequence[str]) -> list[Winner]:
    """Of the winners of `--kernel`, those that every `--where` matches. There is at least one."""
    filters = list(map(Where.parse, where))
    if not winners:
        raise InputError(f"no winners{'' if kernel == '*' else f' of {kernel}'} are stored in {store_root()}")
    names = [*sorted({name for winner in winners for name in winner.key}), *_SELECTABLE]
    for index, each in enumerate(filters):
        problem = f"no winner matches --where {' and '.join(where[: index + 1])}"
        if each.name not in names:
            raise InputError(f"{problem}: none has {each.name!r}. The names are {listed(names, len(names))}")
        matching = list(filter(each.matches, winners))
        if not matching:
            is_field = each.name in _SELECTABLE
            values = [_shown_field(one, each.name) if is_field else one.key.get(each.name) for one in winners]
            raise InputError(f"{problem}. The values of {each.name} are {listed(values)}")
        winners = matching
    return winners
