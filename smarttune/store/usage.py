"""What winners alone cannot tell of a kernel's source: where it is defined, and whether it is still in use."""

import contextlib
import functools
import glob
import inspect
import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from smarttune.core.config import stable_digest
from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store.store import Store
from smarttune.store.winners import Winner

_FILE = "usage.json"


@dataclass(frozen=True)
class Usage:
    """The record in a kernel's folder. It is empty if the folder has none."""

    # Each is `module:qualified name`. Two modules may define the same source.
    definitions: tuple[str, ...] = ()
    # When a winner was last stored, or was used while the store had another folder of the same name.
    used: float = 0.0
    # By `winner_id`, when a winner was last used although its key had a later one.
    winners: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Usage":
        try:
            data = json.loads((folder / _FILE).read_bytes())
            winners = {name: float(used) for name, used in data["winners"].items()}
            return cls(tuple(map(str, data["definitions"])), float(data["used"]), winners)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return cls()

    @property
    def is_from_factory(self) -> bool:
        """Whether it is a nested function, a lambda or an object, of which one definition may make several."""
        return any("<" in definition for definition in self.definitions)


def winner_id(winner: Winner) -> str:
    """It is made of fields that hold no digest of code, since those may be renamed."""
    return stable_digest(winner.published, winner.ms)


def note_use(store: Store, key: StoreKey, winner: Winner, function: object, *, is_new: bool) -> None:
    """Record that a winner of `function` was just stored, or was read from the store.

    A read is recorded only if the winner could otherwise be taken for superseded, so most reads write nothing.
    """
    folder, definition, now = store.folder_of(key), _definition(function), time.time()
    before = Usage.read(folder)
    has_later = any(each.published > winner.published for each in store.winners_of(key).winners())
    is_defined_elsewhere = before.definitions and definition not in before.definitions
    with contextlib.suppress(OSError):
        namesakes = folder.parent.glob(f"{glob.escape(key.kernel[:80])}-*")
        if (
            (is_new and folder.is_dir())
            or has_later
            or is_defined_elsewhere
            or any(each != folder for each in namesakes)
        ):
            winners = {**before.winners, winner_id(winner): now} if has_later else before.winners
            usage = Usage(tuple(sorted({*before.definitions, definition})), now, winners)
            write_atomically(folder / _FILE, json.dumps(asdict(usage)) + "\n")


def _definition(function: object) -> str:
    """A script counts by its file's name, since every script's module is `__main__`."""
    unwrapped = inspect.unwrap(function) if callable(function) else function
    inner = unwrapped.func if isinstance(unwrapped, functools.partial) else unwrapped
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    module = getattr(named, "__module__", None)
    if module == "__main__":
        module = Path(getattr(named, "__globals__", {}).get("__file__") or module).stem
    return f"{module}:{named.__qualname__}" + ".<object>" * (not inspect.isfunction(unwrapped))
