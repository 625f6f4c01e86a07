"""When winners were stored and used, and which of them later ones have superseded. In doubt, none is superseded.

The order holds whatever the hosts' clocks say. A stamp is the time by the store's clock, raised if need be above every
stamp that it could be compared with. A use is recorded in the name of a new file, so writers need no lock, and none can
undo another's record.
"""

import contextlib
import functools
import inspect
import math
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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
    """The winners of one source of a kernel, with the same device, compiler, timer, variables and entry point.

    What is known of their use is in the stores at `roots`, which are read only once it matters.
    """

    def __init__(self, winners: Sequence[Winner], roots: Sequence[Path]) -> None:
        self.winners = winners
        self._roots = roots
        self.first_stored = min(winner.published for winner in winners)

    @functools.cached_property
    def definitions(self) -> frozenset[str]:
        return frozenset(name for usage in self._usages for name in usage.definitions)

    @property
    def is_from_factory(self) -> bool:
        """Whether it is a nested function, a lambda or an object, of which one definition may make several."""
        return any(name.startswith("source-made-") for name in self.definitions)

    @functools.cached_property
    def last_used(self) -> float:
        return max([*(usage.used for usage in self._usages), *(winner.published for winner in self.winners)])

    def last_use_of(self, winner: Winner) -> tuple[float, float]:
        """When it was last used, and when it was stored."""
        return max((usage.last_use_of(winner) for usage in self._usages), default=0.0), winner.published

    def replaced_winners(self) -> Iterator[Winner]:
        """Those that have not been used since their key got a later winner of this source."""
        for rivals in grouped(self.winners, _exact_key):
            for each in rivals if len(rivals) > 1 else ():
                used, _ = self.last_use_of(each)
                if any(used < other.published and _may_replace(other, each) for other in reversed(rivals)):
                    yield each

    @functools.cached_property
    def _usages(self) -> list[Usage]:
        first = self.winners[0]
        place = kernel_place(StoreKey(first.kernel, first.source, first.device, first.compiler, first.timer, {}))
        return [Usage(root / place) for root in self._roots]


def versions_by_kernel(winners: Iterable[Winner], roots: Sequence[Path]) -> list[list[Version]]:
    """Group winners by source. Each list has the versions that could replace each other."""

    def slot(winner: Winner) -> Hashable:
        return winner.kernel, winner.device, winner.compiler, winner.timer, winner.variables, winner.entry_point

    by_source = (grouped(alike, lambda winner: winner.source) for alike in grouped(winners, slot))
    return [[Version(each, roots) for each in sources] for sources in by_source]


def superseded(winners: Iterable[Winner], root: Path | None = None) -> set[Winner]:
    """Those of a store's winners that another of them has replaced. `root` names any store but this machine's."""
    found: set[Winner] = set()
    for versions in versions_by_kernel(winners, [root or store_root()]):
        found.update(*(version.replaced_winners() for version in versions))
        if len(versions) > 1:
            found.update(_of_edited_sources(versions))
    return found


def _of_edited_sources(versions: Iterable[Version]) -> Iterator[Winner]:
    """The winners of the sources that were last used before an edit of them was first stored.

    Sources that were in use side by side are different kernels, or an edit that was reverted.
    """
    # The latest comes last, so that each of these has the latest time at which such a version was first stored.
    editable = sorted((each for each in versions if not each.is_from_factory), key=lambda each: each.first_stored)
    by_definition: dict[str, dict[frozenset[str], float]] = defaultdict(dict)
    for version in editable:
        for name in version.definitions:
            by_definition[name][version.definitions] = version.first_stored
    # Without a record of where both are defined, only a key that was tuned again is evidence of an edit.
    unrecorded = [version for version in editable if not version.definitions]
    tuned_by_unrecorded = _when_tuned(unrecorded)
    tuned_by_any = _when_tuned(editable if unrecorded else ())
    for version in editable:
        ours = version.definitions
        sharing = min((by_definition[name] for name in ours), key=len, default={})
        tuned = tuned_by_unrecorded if ours else tuned_by_any
        if any(stored > version.last_used and ours <= theirs for theirs, stored in sharing.items()):
            yield from version.winners
        else:
            yield from (each for each in version.winners if tuned.get(_outline(each), -math.inf) > version.last_used)


def _when_tuned(versions: Iterable[Version]) -> dict[Hashable, float]:
    """By outline, when the last of the versions that have it was first stored."""
    return {_outline(winner): version.first_stored for version in versions for winner in version.winners}


def _may_replace(later: Winner, earlier: Winner) -> bool:
    """Whether one winner of a key may replace another. Each program and each pruned call may have its own list."""
    is_of_another_program = later.program and earlier.program and later.program != earlier.program
    is_of_another_call = later.is_pruned and earlier.is_pruned and later.space != earlier.space
    return later.published > earlier.published and not (is_of_another_program or is_of_another_call)


def _exact_key(winner: Winner) -> Hashable:
    """The key with the condition `constants`, which tells apart arguments that print alike, such as two lambdas."""
    return winner.key_text, winner.condition("constants")


def _outline(winner: Winner) -> Hashable:
    return _exact_key(winner), frozenset(winner.config.keys() - TRITON_OPTIONS)
