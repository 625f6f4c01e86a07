"""Reading what earlier releases stored. The rest of the package sees only today's form of it.

| Stored by | Differs in |
|---|---|
| the first release | Its digests of code count comments and formatting. It recorded no conditions. |
| the first two | Keys have strings in clear. Winners lack rejections, hooks and pruning. Uses are in `usage.json`. |

The first release's digest of some code is an *alias* of today's. It can be worked out only from the old text, so it is
written down once old results are found under it. From then on they outlast new comments. Results are converted as they
are read, so a read-only store works too.
"""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smarttune.core.config import Digest, Plain, config_key, key_text, stable_digest
from smarttune.core.files import write_atomically
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import StoreKey
from smarttune.core.syntax import NAMED_CODE
from smarttune.core.trial import FAULTS
from smarttune.store.format import FORMAT, PAST_SUFFIX, UNREADABLE, kernel_place, store_root, study_id
from smarttune.store.winner import Provenance, Winner

if TYPE_CHECKING:
    import optuna

ALIASES_SUFFIX = ".aliases"
# The second release also left files that end in ".edited". They are only cleaned up.
ALIAS_NAME = re.compile(r"([0-9a-f]{8,16})-([0-9a-f]{8,16})|[0-9a-f]{16}\.edited")
USAGE_FILE = "usage.json"
# A text with several digests, each with several aliases, has many former spellings. This many are tried.
MAX_SPELLINGS = 32
# The digest in a function's label, such as "relu#199a56c9".
_LABEL_DIGEST = re.compile(r"(?<=#)([0-9a-f]{8})\b")


def as_written(value: Any) -> Any:
    """The value with the first release's digest in place of each digest of code that this process has."""
    if isinstance(value, Digest):
        return stable_digest(*as_written(value.parts))
    if isinstance(value, str):
        if value in NAMED_CODE:
            return NAMED_CODE[value].digest_as_written() or value
        return _LABEL_DIGEST.sub(lambda match: as_written(match[0]), value)
    if isinstance(value, frozenset):
        return frozenset(map(as_written, value))
    if isinstance(value, list | tuple):
        return [as_written(item) for item in value]
    if isinstance(value, dict):
        return {name: as_written(item) for name, item in value.items()}
    return value


class Aliases:
    """The aliases of one kernel's results. Each is the name of a file, so processes need no lock to add one."""

    def __init__(self, kernel: str, parent: Path | None = None, *, roots: Sequence[Path] | None = None) -> None:
        """With `roots`, it has the aliases of all those stores, and writes none."""
        name = f"{kernel[:80]}{ALIASES_SUFFIX}"
        self.folder = (parent or store_root() / f"v{FORMAT}") / name
        self._is_read_only = roots is not None
        # Each is an alias and today's digest. The lambdas of one line share their alias.
        self._pairs: set[tuple[str, str]] = set()
        for folder in [self.folder] if roots is None else (f"{root}/v{FORMAT}/{name}" for root in roots):
            with contextlib.suppress(OSError, ValueError):
                matches = map(ALIAS_NAME.fullmatch, os.listdir(folder))  # noqa: PTH208
                self._pairs |= {(match[1], match[2]) for match in matches if match and match[1]}

    def of(self, digest: str) -> list[str]:
        """The aliases that a digest may have: those in the store, and that of the code's present text."""
        stored = sorted(alias for alias, present in self._pairs if present == digest)
        return [alias for alias in dict.fromkeys([*stored, as_written(digest)]) if alias != digest]

    def spellings(self, text: str) -> list[str]:
        """Each way in which a text with labels of functions may have been stored."""
        pieces = _LABEL_DIGEST.split(text)
        options = [[*self.of(piece), piece] if place % 2 else [piece] for place, piece in enumerate(pieces)]
        return ["".join(each) for each in itertools.islice(itertools.product(*options), MAX_SPELLINGS)]

    def remember(self, alias: str, digest: str) -> None:
        if alias != digest and (alias, digest) not in self._pairs:
            self._pairs.add((alias, digest))
            if not self._is_read_only:
                with contextlib.suppress(OSError):
                    write_atomically(self.folder / f"{alias}-{digest}", "\n")

    def renamed(self, text: str) -> str:
        """A stored text with today's digests in its labels."""
        return _with_labels(text, self._present_digests(_LABEL_DIGEST.findall(text))) if "#" in text else text

    def renamed_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.renamed(value) if isinstance(value, str) else value for name, value in config.items()}

    def renamed_winner(self, winner: Winner) -> Winner:
        if not (self._pairs or NAMED_CODE):
            return winner
        present = self._present_digests([winner.source, winner.space, *_labels_in(winner)])
        return _renamed_winner(winner, frozenset(present.items())) if present else winner

    def _present_digests(self, stored: Iterable[str]) -> dict[str, str]:
        """Today's digest for each of the stored ones that is the alias of just one."""
        found = {}
        for alias in set(stored):
            if len(alias) == 8:
                for digest in list(NAMED_CODE):
                    if len(digest) == 8 and as_written(digest) == alias:
                        self.remember(alias, digest)
            digests = [present for old, present in self._pairs if old == alias]
            if len(digests) == 1:
                found[alias] = digests[0]
        return found


class Migration:
    """Where earlier releases stored the results of one key, and how they read today. `folder` is the key's own."""

    def __init__(self, folder: Path, key: StoreKey) -> None:
        self._folder = folder
        self.key = key
        self._in_clear = _revealed(key.key)
        self.aliases = Aliases(key.kernel, folder.parent)

    @functools.cached_property
    def keys(self) -> list[StoreKey]:
        """The key, and then each form that it may have had."""
        key = self.key
        found = [key]
        spellings = self.aliases.spellings(json.dumps([key.timer, self._in_clear]))
        for source in [*self.aliases.of(key.source), key.source]:
            for timer, values in map(json.loads, spellings):
                if (source, timer, values) != (key.source, key.timer, key.key):
                    found.append(replace(key, source=source, timer=timer, key=values))
        return found

    def key_for(self, theirs: Provenance) -> StoreKey:
        """The form of the key that has the provenance's source, or else the key itself."""
        return next((key for key in self.keys if key.source == theirs.source), self.key)

    def values_for(self, theirs: Provenance, values: dict[str, Plain]) -> dict[str, Plain]:
        """A call's values, as results of that provenance have them."""
        if self.key_for(theirs) is self.key:
            return values
        return dict(json.loads(self.aliases.spellings(json.dumps(values))[0]))

    def places(self) -> list[tuple[Path, StoreKey]]:
        """The key with its folder, and then each former key whose folder exists."""
        found = [(self._folder, self.key)]
        for former in self.keys[1:]:
            folder = self._folder.with_name(kernel_place(former).name)
            if os.access(folder, os.F_OK):
                self.note_results_under(former)
                found.append((folder, former))
        return found

    def folders(self) -> list[Path]:
        return list(dict.fromkeys(folder for folder, _ in self.places()))

    def study_file(self, suffix: str) -> Path:
        """The key's journal or past search. One that an earlier release began goes on in its file."""
        paths = [folder / f"{study_id(key)}{suffix}" for folder, key in self.places()]
        return next((path for path in paths if os.access(path, os.F_OK)), paths[0])

    def note_results_under(self, former: StoreKey) -> None:
        """Write down the key's aliases, since its kernel has old results."""
        if former.source == self.key.source:
            return
        self.aliases.remember(former.source, self.key.source)
        for digest in _LABEL_DIGEST.findall(json.dumps([self.key.timer, self._in_clear])):
            for alias in self.aliases.of(digest)[:1]:
                self.aliases.remember(alias, digest)

    def converted(self, winner: Winner, space: str = "", search: str = "") -> Winner:
        """The winner as it would be stored today. It gets the `space` and `search` if it has their aliases."""
        key = self.key
        changes: dict[str, Any] = {}
        if winner.conditions is None or winner.is_adopted:
            for stored, digest in ((winner.source, key.source), (winner.space, space)):
                if digest not in (stored, "") and stored in self.aliases.of(digest):
                    self.aliases.remember(stored, digest)
            # The alias of a lambda may be that of others too, so only the call can tell which is meant.
            for name, text in (("timer", key.timer), ("search", search)):
                if "#" in text and getattr(winner, name) in self.aliases.spellings(text):
                    changes[name] = text
            winner = self.aliases.renamed_winner(winner)
        if self._in_clear != key.key and key_text(winner.key) == key_text(self._in_clear):
            changes["key"] = key.key
        changes = {name: value for name, value in changes.items() if getattr(winner, name) != value}
        return replace(winner, **changes) if changes else winner

    def converted_rejections(self, theirs: Provenance, found: Mapping[str, Set[str]]) -> Mapping[str, Set[str]]:
        """The keys at which each config was rejected, with today's digests."""
        renamed = self.aliases.renamed
        is_old = self.key_for(theirs) is not self.key
        return {renamed(config): set(map(renamed, keys)) if is_old else keys for config, keys in found.items()}


def renamed_winners(winners: Iterable[Winner], roots: Sequence[Path] | None = None) -> list[Winner]:
    """The winners with today's digests, as far as the store knows them. Commands have no code to work out more.

    With `roots`, those stores are asked in place of this machine's.
    """
    aliases_of = functools.cache(functools.partial(Aliases, roots=roots))
    return [aliases_of(winner.kernel).renamed_winner(winner) for winner in winners]


def adopted(winner: Winner, key: StoreKey, *, has_hook: bool, is_pruned: bool) -> Winner:
    """The winner with what its release did not record, as the first run that uses it shows it."""
    # A run with TRITON_DEBUG or the like is unlikely to have the conditions under which it was stored.
    if winner.conditions is None and not key.has_variables:
        winner = replace(winner, conditions=dict(key.conditions), is_adopted=True)
    if winner.is_pruned is None and (has_hook or is_pruned):
        winner = replace(winner, has_hook=has_hook, is_pruned=is_pruned)
    return winner


def adopt_study(study: "optuna.Study", key: StoreKey) -> bool:
    """Whether the study's trials without conditions hold for the key. As winners do, they take the first run's."""
    assumed = study.user_attrs.get("assumed_conditions")
    if assumed is None and not key.has_variables:
        study.set_user_attr("assumed_conditions", dict(key.conditions))
    return assumed is None or assumed == key.conditions


def lacks_rejections(content: bytes) -> bool:
    """Whether a winner's file says that some configs failed, but not how."""
    return content.rfind(b'"rejected": ') < 0 and b'"ms": null' in content


@functools.lru_cache(maxsize=256)
def with_rejections(winner: Winner, folder: Path) -> Winner:
    """The winner with the rejected configs that its past search tells of."""
    faulty = set()
    with contextlib.suppress(*UNREADABLE):
        for record in map(json.loads, (folder / f"{winner.study}{PAST_SUFFIX}").read_bytes().splitlines()[1:]):
            if record["status"] in FAULTS and not is_host_trouble(record.get("error")):
                faulty.add(config_key(record["config"]))
    return replace(winner, rejected=frozenset(key for key, ms in winner.timings.items() if not ms and key in faulty))


def read_usage(folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """When each definition of a folder's source was last used, and when each of its winners was."""
    with contextlib.suppress(*UNREADABLE, AttributeError):
        data = json.loads((folder / USAGE_FILE).read_bytes())
        winners = {name: float(used) for name, used in data["winners"].items()}
        return dict.fromkeys(data["definitions"], float(data["used"])), winners
    return {}, {}


def _revealed(values: Mapping[str, Plain]) -> dict[str, Plain]:
    """A key with its strings in clear."""
    return {getattr(name, "in_clear", name): getattr(value, "in_clear", value) for name, value in values.items()}


def _with_labels(text: str, present: Mapping[str, str]) -> str:
    return _LABEL_DIGEST.sub(lambda match: present.get(match[0], match[0]), text)


@functools.lru_cache(maxsize=1024)
def _labels_in(winner: Winner) -> frozenset[str]:
    text = repr([winner.timer, winner.search, winner.key, winner.config, *winner.timings])
    return frozenset(_LABEL_DIGEST.findall(text) if "#" in text else ())


@functools.lru_cache(maxsize=1024)
def _renamed_winner(winner: Winner, pairs: frozenset[tuple[str, str]]) -> Winner:
    present = dict(pairs)
    record = json.loads(_with_labels(json.dumps(winner.to_json()), present))
    record["source"] = present.get(winner.source, winner.source)
    record["space"] = present.get(winner.space, winner.space)
    # The functions that `search` names may not have been seen yet, and could be taken for the timer on their line.
    record["search"] = winner.search
    return Winner.from_json(record)
