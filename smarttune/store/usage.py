"""When winners were stored and used, and which of them later ones have superseded. In doubt, none is superseded.

The order holds whatever the hosts' clocks say. A stamp is the time by the store's clock, raised if need be above every
stamp that it could be compared with. A use is recorded in the name of a new file, so writers need no lock, and none can
undo another's record.
"""

import contextlib
import functools
import inspect
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from smarttune.core.config import TRITON_OPTIONS, stable_digest
from smarttune.core.keys import StoreKey
from smarttune.store import legacy
from smarttune.store.format import USE_SUFFIX, kernel_place, store_root, store_time
from smarttune.store.index import folders_of_same_name, kernel_folder
from smarttune.store.winner import Winner

USE_NAME = re.compile(rf"([0-9a-f]{{16}}|source-(?:defined|made)-[0-9a-f]{{16}})-(\d+\.\d+){re.escape(USE_SUFFIX)}")
# How far a stamp lies at least after an earlier one, in seconds.
_TICK = 1e-5
# The `winner_id` of each winner that this process has used.
_used_here: set[str] = set()
# By function, the folders of the sources that it has had in this process, as when a global constant is switched.
_variants_here: weakref.WeakKeyDictionary[object, set[Path]] = weakref.WeakKeyDictionary()


class Usage:
    """What winners alone cannot tell of a kernel's source: where it is defined, and what of it is still in use."""

    def __init__(self, folder: Path) -> None:
        self._folder = kernel_folder(folder)
        old_definitions, self._old_uses = legacy.read_usage(folder)
        uses = [*self._uses("source").values(), *((_definition_name(name), at) for name, at in old_definitions.items())]
        # Two modules may define the same source.
        self.definitions = {name for name, _ in uses}
        # When a winner was last stored, or was used after another source of the same name had been.
        self.used = max((stamp for _, stamp in uses), default=0.0)

    @property
    def is_from_factory(self) -> bool:
        """Whether it is a nested function, a lambda or an object, of which one definition may make several."""
        return any(name.startswith("source-made-") for name in self.definitions)

    def last_use_of(self, winner: Winner) -> float:
        """When the winner was stored, or was last used although its key had a later one."""
        name = winner_id(winner)
        recorded = (stamp for _, stamp in self._uses(name).values())
        return max(winner.published, self._old_uses.get(name, 0.0), *recorded)

    def record(self, name: str, stamp: float) -> None:
        """Record a use of a definition or a winner, in place of its earlier ones. Raises `OSError`."""
        earlier = self._uses(name.partition("-")[0])
        self._folder.path.mkdir(parents=True, exist_ok=True)
        (self._folder.path / f"{name}-{stamp!r}{USE_SUFFIX}").touch()
        for path, (other, other_stamp) in earlier.items():
            if other == name and other_stamp < stamp:
                path.unlink(missing_ok=True)
        self._folder.refresh()

    def _uses(self, subject: str) -> dict[Path, tuple[str, float]]:
        """By file, the name and the stamp of each use of "source" or of a winner."""
        matches = ((path, USE_NAME.fullmatch(path.name)) for path in self._folder.files_with_id(subject, USE_SUFFIX))
        return {path: (match[1], float(match[2])) for path, match in matches if match}


def winner_id(winner: Winner) -> str:
    """The name under which a winner's uses are recorded. It stays the same when the winner is migrated."""
    return stable_digest(winner.published, winner.ms)


def stamped(winner: Winner, folder: Path, rivals: Iterable[Winner]) -> Winner:
    """The winner as it is to be stored in the folder: later than its key's `rivals`, and than its other sources."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [Usage(folder).last_use_of(rival) for rival in rivals]
    earlier += _stamps_of_other_sources(folder, winner, reads_all=True)
    # A file's time is too coarse to correct the host's by less than a second.
    skew = round(store_time(folder) - time.time())
    return replace(winner, published=_after(earlier, winner.published + skew))


def record_use(folder: Path, winner: Winner, rivals: Sequence[Winner], function: object, *, is_new: bool) -> None:
    """Record that a winner of `function` was just stored, or was read. `rivals` are all stored winners of its key.

    A read is recorded only if the winner could otherwise be taken for superseded, so most reads write nothing.
    """
    # The store may have given a new winner another stamp.
    stored = next((each for each in rivals if _choice(each) == _choice(winner)), winner)
    _used_here.add(winner_id(stored))
    usage = Usage(folder)
    latest = max((each.published for each in rivals), default=0.0)
    with contextlib.suppress(OSError):
        for each in rivals:
            # A process that has used several winners of one key has several tuners for it, and needs them all.
            if winner_id(each) in _used_here and usage.last_use_of(each) < latest:
                usage.record(winner_id(each), _after([latest], store_time(folder)) if each is stored else latest)
        definition = _definition_name(_definition(function))
        others = _stamps_of_other_sources(folder, stored, reads_all=False)
        is_overtaken = any(stamp >= usage.used for stamp in others)
        is_defined_elsewhere = usage.definitions and definition not in usage.definitions
        if (is_new and folder.is_dir()) or is_overtaken or is_defined_elsewhere:
            usage.record(definition, _after([usage.used, latest, *others], store_time(folder)))
        if inspect.isfunction(function):
            variants = _variants_here.setdefault(function, set())
            variants.add(folder)
            for other in variants - {folder}:
                if other.parent == folder.parent and other.is_dir() and Usage(other).used < latest:
                    Usage(other).record(definition, latest)


def _choice(winner: Winner) -> object:
    return winner.identity, winner.space, winner.search, winner.conditions


def _definition(function: object) -> str:
    """`module:qualified name`. A script counts by its file's name, since every script's module is `__main__`."""
    unwrapped = inspect.unwrap(function) if callable(function) else function
    inner = unwrapped.func if isinstance(unwrapped, functools.partial) else unwrapped
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    module = getattr(named, "__module__", None)
    if module == "__main__":
        module = Path(getattr(named, "__globals__", {}).get("__file__") or module).stem
    suffix = "" if inspect.isfunction(unwrapped) else ".<object>"
    return f"{module}:{named.__qualname__}{suffix}"


def _definition_name(definition: str) -> str:
    """The name under which the uses of a source with this definition are recorded."""
    return f"source-{'made' if '<' in definition else 'defined'}-{stable_digest(definition)}"


def _stamps_of_other_sources(folder: Path, winner: Winner, *, reads_all: bool) -> list[float]:
    """When each other source with the winner's name, device and compiler was last stored or used.

    Without `reads_all`, only one winner of each is read. The stamp is then no earlier than the source's first.
    """
    stamps = []
    for other in folders_of_same_name(folder, winner.kernel):
        if other.path != folder:
            theirs = other.provenance()
            if theirs is None or (theirs.device, theirs.compiler) == (winner.device, winner.compiler):
                stamps.append(max(other.latest_stamp(reads_all=reads_all), Usage(other.path).used))
    return stamps


def _after(earlier: Iterable[float], now: float) -> float:
    return max([now, *(stamp + _TICK for stamp in earlier)])


def grouped(winners: Iterable[Winner], by: Callable[[Winner], Hashable]) -> list[list[Winner]]:
    groups = defaultdict(list)
    for winner in winners:
        groups[by(winner)].append(winner)
    return list(groups.values())


class Version:
    """The winners of one source of a kernel, with the same device, compiler, timer, variables and entry point."""

    def __init__(self, winners: Sequence[Winner]) -> None:
        self.winners = winners
        first = winners[0]
        key = StoreKey(first.kernel, first.source, first.device, first.compiler, first.timer, {})
        self.usage = Usage(store_root() / kernel_place(key))
        self.first_stored = min(winner.published for winner in winners)
        self.last_used = max(self.usage.used, *(winner.published for winner in winners))

    def last_use_of(self, winner: Winner) -> tuple[float, float]:
        """When it was last used, and when it was stored."""
        return self.usage.last_use_of(winner), winner.published

    def superseded(self, versions: Iterable["Version"]) -> list[Winner]:
        # Sources that were in use side by side are different kernels, or an edit that was reverted.
        later = [other for other in versions if other.first_stored > self.last_used and self._may_be_edited_to(other)]
        if self.usage.definitions and any(other.usage.definitions for other in later):
            return list(self.winners)
        # Without a record of where both are defined, only a key that was tuned again is evidence of an edit.
        tuned_again = {outline for other in later for outline in other.outlines}
        found = []
        for rivals in grouped(self.winners, _exact_key):
            for each in rivals:
                replacing = [other.published for other in rivals if _may_replace(other, each)]
                is_replaced = replacing and self.usage.last_use_of(each) < max(replacing)
                if is_replaced or (later and _outline(each) in tuned_again):
                    found.append(each)
        return found

    @functools.cached_property
    def outlines(self) -> set[Hashable]:
        return set(map(_outline, self.winners))

    def _may_be_edited_to(self, other: "Version") -> bool:
        ours = self.usage
        theirs = other.usage
        if ours.is_from_factory or theirs.is_from_factory:
            return False
        return not theirs.definitions or ours.definitions <= theirs.definitions


def versions_by_kernel(winners: Iterable[Winner]) -> list[list[Version]]:
    """Group winners by source. Each list has the versions that could replace each other."""

    def slot(winner: Winner) -> Hashable:
        return winner.kernel, winner.device, winner.compiler, winner.timer, winner.variables, winner.entry_point

    return [list(map(Version, grouped(alike, lambda each: each.source))) for alike in grouped(winners, slot)]


def superseded(winners: Iterable[Winner]) -> set[Winner]:
    """Those of the winners that another of them has replaced."""
    return {
        winner for versions in versions_by_kernel(winners) for each in versions for winner in each.superseded(versions)
    }


def _may_replace(later: Winner, earlier: Winner) -> bool:
    """Whether one winner of a key may replace another. Each program and each pruned call may have its own list."""
    is_of_another_program = later.program and earlier.program and later.program != earlier.program
    is_of_another_call = later.is_pruned and earlier.is_pruned and later.space != earlier.space
    return later.published > earlier.published and not (is_of_another_program or is_of_another_call)


def _exact_key(winner: Winner) -> str:
    """The key with the condition `constants`, which tells apart arguments that print alike, such as two lambdas."""
    return stable_digest(winner.key, (winner.conditions or {}).get("constants"))


def _outline(winner: Winner) -> Hashable:
    return _exact_key(winner), frozenset(winner.config.keys() - TRITON_OPTIONS)
