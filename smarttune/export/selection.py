"""Selecting the winners to export, and saying where one may be wrong, since an export cannot check that at a call."""

import contextlib
import fnmatch
import functools
import glob
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from smarttune.core.concealing import text_digest_of
from smarttune.core.config import CONFIG_OPTIONS, Plain, counted, format_config, key_text, plain
from smarttune.core.errors import InputError, printable
from smarttune.store.format import REJECTED_SUFFIX, UNREADABLE, store_root
from smarttune.store.usage import superseded
from smarttune.store.winner import Rejection, Winner
from smarttune.store.winners import stored_files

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
        """Whether the winner has this value. If an argument is named like a field, such as `device`, either may."""
        pattern, digest = self._spellings
        entry = winner.key.get(self.name)
        texts = [] if entry is None else [str(entry)]
        if entry == digest:
            return True
        if self.name == "source":
            if fnmatch.fnmatchcase(winner.source, f"{pattern}*"):
                return True
        elif self.name in _SELECTABLE:
            texts += [getattr(winner, self.name), _shown_field(winner, self.name)]
        # An argument that is None leaves no dtype in a key, so a missing entry counts as None.
        is_missing = entry is None and self.value == "None"
        return is_missing or any(fnmatch.fnmatchcase(text, pattern) for text in texts)

    @functools.cached_property
    def _spellings(self) -> tuple[str, str]:
        """The value as a pattern, and as a key has it if it is a concealed string."""
        return "*".join(map(glob.escape, self.value.split("*"))), text_digest_of(self.value)


def _shown_field(winner: Winner, name: str) -> str:
    """The field as `smarttune show` prints it."""
    if name == "compiler":
        return winner.compiler_with_variables
    return winner.source[:8] if name == "source" else str(getattr(winner, name))


def listed(values: Iterable[object], limit: int = 12) -> str:
    """The distinct values for a message, cut short if there are many."""
    texts = list(dict.fromkeys(map(str, values)))
    separator = "; " if any("," in text for text in texts) else ", "
    return separator.join(texts if len(texts) <= limit else [*texts[:limit], "..."])


def note(text: str) -> None:
    print(printable(f"smarttune: {text}"), file=sys.stderr)


def named(winner: Winner) -> str:
    return f"{winner.kernel}({format_config(winner.key)})"


def superseded_winners(known: Iterable[Winner], where: Sequence[str], root: Path | None = None) -> set[Winner]:
    """Those that later winners of their store have replaced. `root` names any store but this machine's."""
    # A source that is asked for by name is not replaced by the others.
    by_source = [each for each in map(Where.parse, where) if each.name == "source"]
    # Nothing is known of when an export's winner was last used, so only the store's can be superseded.
    stored = (winner for winner in known if winner.published)
    return superseded((winner for winner in stored if all(each.matches(winner) for each in by_source)), root)


def winners_to_export(
    known: list[Winner],
    kernel: str,
    where: Sequence[str],
    *,
    with_superseded: bool,
    replaced: Set[Winner] | None = None,
) -> list[Winner]:
    """The selected winners, of which there is at least one. Standard error says how many superseded ones are not.

    Those are the `replaced` ones, or by default the ones that this machine's store has replaced.
    """
    selected = select_winners(known, kernel, where)
    if with_superseded:
        return selected
    if replaced is None:
        replaced = superseded_winners(known, where)
    current = [winner for winner in selected if winner not in replaced]
    if not current:
        raise InputError(f"only superseded winners match --where {' and '.join(where)}; add --all to export them")
    if count := len(selected) - len(current):
        note(f"left out {counted(count, 'superseded winner')}; --all includes {'them' if count > 1 else 'it'}")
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


class RejectedConfigs:
    """The configs that were found wrong, or that faulted, at any key of a kernel's source.

    They are those that the winners tell of, and the searches with no winner in this machine's store, or in those at
    `roots`.
    """

    def __init__(self, winners: Iterable[Winner], roots: Sequence[Path] | None = None) -> None:
        # By kernel and source, and then by config, the device and the key of each rejection.
        self._found: dict[tuple[str, str], dict[str, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
        # The configs' keys, by a winner's `code` and its key.
        self._by_key: dict[tuple[tuple[str, ...], str], set[str]] = defaultdict(set)
        kernels = set()
        for winner in winners:
            kernels.add(winner.kernel[:80])
            if winner.rejected:
                self._add(Rejection(winner.provenance, winner.key, winner.rejected))
        roots = [store_root()] if roots is None else roots
        for path in (path for root in roots for path in stored_files(root, REJECTED_SUFFIX, kernels.__contains__)):
            with contextlib.suppress(*UNREADABLE):
                self._add(Rejection.read(path))

    def of_any_config(self, winner: Winner) -> bool:
        return (winner.kernel, winner.source) in self._found

    def at_any_key(self, winner: Winner) -> bool:
        return any(place != (winner.device, winner.key_text) or not winner.is_cleared for place in self._places(winner))

    def at_own_key(self, winner: Winner) -> bool:
        """Whether another search of the winner's key has rejected its config."""
        return not winner.is_cleared and (winner.device, winner.key_text) in self._places(winner)

    def at_key_of(self, winner: Winner) -> frozenset[str]:
        """The keys of all configs that were rejected at the winner's key, with its source, device and compiler."""
        return frozenset(self._by_key.get((winner.code, winner.key_text), ()))

    def _places(self, winner: Winner) -> Set[tuple[str, str]]:
        of_source = self._found.get((winner.kernel, winner.source))
        return of_source.get(_without_defaults(winner.config_text), set()) if of_source else set()

    def _add(self, rejection: Rejection) -> None:
        kernel, source, device, *_ = rejection.provenance
        self._by_key[rejection.provenance[:4], rejection.key_text] |= rejection.configs
        for config in rejection.configs:
            self._found[kernel, source][_without_defaults(config)].add((device, rejection.key_text))


@functools.lru_cache(maxsize=1 << 14)
def _without_defaults(config_key: str) -> str:
    """A config's key without Triton's default options, which a list's configs spell out and a space's do not."""
    config = json.loads(config_key)
    return key_text({name: value for name, value in config.items() if (name, value) not in CONFIG_OPTIONS.items()})


def has_numbered_hook(winner: Winner) -> bool:
    """Whether its config has the number of its `pre_hook`, as configs that differ only in that do."""
    return type(winner.config.get("pre_hook")) is int and "num_warps" in winner.config


def needs_hook(winner: Winner) -> bool:
    return winner.has_hook or has_numbered_hook(winner)


def are_pruned(winners: Sequence[Winner]) -> bool:
    """Whether their tuner prunes. An earlier release did not record that, but pruning leaves keys different lists."""
    unrecorded = [winner for winner in winners if winner.is_pruned is None and winner.entry_point == "autotune"]
    return any(winner.is_pruned for winner in winners) or len({winner.space for winner in unrecorded}) > 1


def timed_key(winner: Winner) -> dict[str, Plain]:
    """Its key, with the sizes that were timed in place of a strategy's buckets."""
    key = dict(winner.key)
    for name, value in winner.key.items():
        timed = winner.arguments.get(name)
        is_tensor = isinstance(timed, str) and "[" in timed and f"{name}.dtype" in key
        items = [item for inner, item in winner.arguments.items() if inner.startswith(f"{name}[")]
        if type(timed) is int or is_tensor:
            key[name] = timed
        elif items and all(type(item) is int for item in items) and str(value).count("(") == 1:
            key[name] = plain(tuple(items))
    return key
