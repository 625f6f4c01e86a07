"""Following which files a folder has, without listing it again and again."""

import os
import time
from pathlib import Path

from smarttune.store import inotify

# A folder with more entries is watched. Listing this many takes about 0.1 ms.
MAX_UNWATCHED = 200
# Some file systems round times to 2 seconds, so for that long after a change a folder may change again unnoticed.
SETTLE_SECONDS = 2.0
# Times with fractions of a second are rounded to no more than this share of that.
FINE_SHARE = 0.01


class Listing:
    """The names in a folder that have one of some suffixes. It is not safe for threads.

    A large folder on a local disk is listed once, and then followed with inotify. Any other is listed again whenever
    its time of change says that it may differ. A folder that is missing or cannot be read counts as empty.
    """

    def __init__(self, folder: Path, suffixes: tuple[str, ...] = ("",)) -> None:
        self._folder = folder
        self._suffixes = suffixes
        # Each file's inode, by which a new listing shows that it was replaced. It is None if a watch told of the file.
        self._inodes: dict[str, int | None] = {}
        self._watch: inotify.Watch | None = None
        self._identity = 0, 0
        # The folder's times at the last listing, if they had settled by then.
        self._times: tuple[int, int] | None = None
        # The times that were seen last, and since when. Their own value says nothing: it is from another host's clock.
        self._seen = (0, 0), 0.0

    def changes(self) -> dict[str, bool]:
        """The names that were added, replaced or removed since the last call, each with whether it is there now."""
        try:
            # Unlike `stat`, opening a folder makes NFS ask its server.
            file = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                status = os.fstat(file)
            finally:
                os.close(file)
            if self._identity != (identity := (status.st_dev, status.st_ino)):
                self._identity = identity
                self._watch = None
                self._times = None
            if self._watch is not None and (told := self._watch.changes()) is not None:
                return self._note(told)
            times = status.st_mtime_ns, status.st_ctime_ns
            if times == self._times:
                return {}
            if times != self._seen[0]:
                self._seen = times, time.monotonic()
            rounding = SETTLE_SECONDS * (FINE_SHARE if status.st_ctime_ns % 10**9 else 1)
            has_settled = time.monotonic() - self._seen[1] > rounding
            inodes = self._list()
            self._times = times if has_settled and self._watch is None else None
        except OSError:
            inodes = {}
            self._watch = None
            self._times = None
        before, self._inodes = self._inodes, inodes
        if before == inodes:
            return {}
        gone = dict.fromkeys(before.keys() - inodes.keys(), False)
        return gone | {name: True for name, inode in inodes.items() if before.get(name) != inode}

    def _note(self, told: dict[str, bool]) -> dict[str, bool]:
        for name, is_there in told.items():
            if is_there:
                self._inodes[name] = None
            else:
                self._inodes.pop(name, None)
        return told

    def _list(self) -> dict[str, int | None]:
        self._watch = None
        with os.scandir(self._folder) as entries:
            first = [entry for _, entry in zip(range(MAX_UNWATCHED + 1), entries, strict=False)]
        if len(first) <= MAX_UNWATCHED:
            return {entry.name: entry.inode() for entry in first if entry.name.endswith(self._suffixes)}
        # The watch begins before the listing, so that no change falls between the two.
        self._watch = inotify.watch(self._folder, self._suffixes)
        with os.scandir(self._folder) as entries:
            return {entry.name: entry.inode() for entry in entries if entry.name.endswith(self._suffixes)}
