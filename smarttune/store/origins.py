"""Reading a store or an export that a command line names. Nothing is written to it."""

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path

from smarttune.core.errors import InputError
from smarttune.store import records
from smarttune.store.exports import Export, read_export
from smarttune.store.format import FORMAT
from smarttune.store.winner import Winner
from smarttune.store.winners import stored_winners


@dataclass(frozen=True)
class Origin:
    """A store's folder, a JSON export or a bundle."""

    path: Path
    # Those of the kernels that were asked for, without their timings.
    winners: list[Winner]
    # The whole file. None for a store.
    export: Export | None

    @classmethod
    def read(cls, name: str, kernel: str) -> "Origin":
        if not name:
            raise InputError("an empty path names no store and no export")
        path = Path(os.path.expanduser(name))  # noqa: PTH111  # `Path.expanduser` raises for an unknown user.
        if os.path.isdir(path):  # noqa: PTH112  # `Path.is_dir` raises below a folder that cannot be entered.
            _check_store(path)
            return cls(path, stored_winners(kernel, root=path.absolute(), with_timings=False), None)
        export = read_export(path)
        return cls(path, [winner for winner in export if fnmatch.fnmatchcase(winner.kernel, kernel)], export)

    @property
    def roots(self) -> list[Path]:
        """The store's folder, or none for a file."""
        return [self.path.absolute()] if self.export is None else []


def _check_store(path: Path) -> None:
    """An empty folder is the store of a node that has tuned nothing."""
    winners = f"v{FORMAT}"
    try:
        names = {each.name for each in path.iterdir()}
        if winners in names:
            next((path / winners).iterdir(), None)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if names and names.isdisjoint({winners, records.FOLDER, "binaries"}):
        raise InputError(
            f"{path} is no store of smarttune: it has no folder named {winners}. "
            "Name the folder that SMARTTUNE_DIR named, or an exported file"
        )
