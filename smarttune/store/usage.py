"""Recording that a winner is in use, so that `export` and `clean` do not take it for superseded."""

import contextlib
import functools
import inspect
import weakref
from pathlib import Path

from smarttune.core.keys import StoreKey
from smarttune.store.chronology import Usage, definition_name, stamp_after, stamps_of_other_sources, winner_id
from smarttune.store.store import Store
from smarttune.store.winners import Winner

# The `winner_id` of each winner that this process has used.
_used_here: set[str] = set()
# By function, the folders of the sources that it has had in this process, as when a global constant is switched.
_variants_here: weakref.WeakKeyDictionary[object, set[Path]] = weakref.WeakKeyDictionary()


def note_use(store: Store, key: StoreKey, winner: Winner, function: object, *, is_new: bool) -> None:
    """Record that a winner of `function` was just stored, or was read from the store.

    A read is recorded only if the winner could otherwise be taken for superseded, so most reads write nothing.
    """
    folder, rivals = store.folder_of(key), store.winners_of(key).winners()
    stored, usage = _as_stored(winner, rivals), Usage(folder)
    _used_here.add(winner_id(stored))
    with contextlib.suppress(OSError):
        latest = max((each.published for each in rivals), default=0.0)
        for each in rivals:
            # A process that has used several winners of one key has several tuners for it, and needs them all.
            if winner_id(each) in _used_here and usage.last_use_of(each) < latest:
                usage.record(winner_id(each), stamp_after(folder, [latest]) if each is stored else latest)
        definition = definition_name(_definition(function))
        others = stamps_of_other_sources(folder, stored, reads_all=False)
        is_overtaken = any(stamp >= usage.used for stamp in others)
        is_defined_elsewhere = usage.definitions and definition not in usage.definitions
        if (is_new and folder.is_dir()) or is_overtaken or is_defined_elsewhere:
            usage.record(definition, stamp_after(folder, [usage.used, latest, *others]))
        if inspect.isfunction(function):
            variants = _variants_here.setdefault(function, set())
            variants.add(folder)
            for other in variants - {folder}:
                if other.parent == folder.parent and other.is_dir() and (theirs := Usage(other)).used < latest:
                    theirs.record(definition, latest)


def _as_stored(winner: Winner, rivals: list[Winner]) -> Winner:
    """The store may have given a new winner another stamp."""
    marks = winner.identity, winner.space, winner.search, winner.conditions
    return next((each for each in rivals if (each.identity, each.space, each.search, each.conditions) == marks), winner)


def _definition(function: object) -> str:
    """A script counts by its file's name, since every script's module is `__main__`."""
    unwrapped = inspect.unwrap(function) if callable(function) else function
    inner = unwrapped.func if isinstance(unwrapped, functools.partial) else unwrapped
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    module = getattr(named, "__module__", None)
    if module == "__main__":
        module = Path(getattr(named, "__globals__", {}).get("__file__") or module).stem
    return f"{module}:{named.__qualname__}" + ".<object>" * (not inspect.isfunction(unwrapped))
