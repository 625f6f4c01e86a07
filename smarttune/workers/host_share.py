"""How the processes of one host, such as a job's ranks, share its cores and avoid building the same binary.

Each says what it is doing by read locks on ranges of one folder that they all have. Nothing is written, and Linux drops
a process's locks when it dies. A range's start says what a lock means, and its length how many builds are running.
"""

import contextlib
import fcntl
import functools
import math
import os
import struct
import time
from collections.abc import Iterator

from smarttune.core.config import stable_digest
from smarttune.core.host import room_on_host

# A build that another process has is waited for at most so long, since that process may be stopped.
PATIENCE_SECONDS = 30.0
POLL_SECONDS = 0.02
# However busy the others are, a process may run so many builds.
LEAST_WORKERS = 2
_LOCK = struct.Struct("hhqqi4x")
# Each process has a range of this length, within that of all processes which have the same cores.
_OWN_RANGE = 1 << 10
_CORES_RANGE = 1 << 46
_BUILDS_START = 1 << 62


class HostShare:
    """One process's part in that. Without a folder that can be locked, it takes itself for the only one."""

    def __init__(self, path: str | None = "/dev/shm") -> None:
        self._path = path
        self._folder: int | None = None
        self._offset = int.from_bytes(os.urandom(4), "big") * _OWN_RANGE
        self._running = -1
        # When the others were last looked at, and the builds of each that had any.
        self._looked = -math.inf
        self._busy: list[int] = []

    def close(self) -> None:
        """A fork must call this, or its parent's locks would last as long as it does."""
        folder, self._folder = self._folder, None
        self._running = -1
        if folder is not None:
            os.close(folder)

    def announce(self, running: int) -> None:
        """Say how many builds this process is running."""
        if running != self._running:
            self._running = running
            own = self._start + self._offset
            length = min(1 + running, _OWN_RANGE - 2)
            self._set(fcntl.F_RDLCK, own, length)
            self._set(fcntl.F_UNLCK, own + length, _OWN_RANGE - length)

    def has_company(self) -> bool:
        """Whether another process with these cores has had builds."""
        return self._find(self._start, _CORES_RANGE) is not None

    def limit(self, workers: int) -> int:
        """How many of its workers this process may keep busy: an equal share, and more while cores would be idle."""
        if workers <= LEAST_WORKERS:
            return workers
        if (now := time.monotonic()) > self._looked + POLL_SECONDS:
            self._looked = now
            self._busy = [each - 1 for each in self._lengths(self._start, self._start + _CORES_RANGE) if each > 1]
        busy = self._busy
        if not busy:
            return workers
        return min(workers, max(math.ceil(self._room / (len(busy) + 1)), self._room - sum(busy), LEAST_WORKERS))

    def claim(self, build: str) -> bool:
        """Say that this process is building that, unless another is. Two that ask at the same moment may both fail."""
        place = _place_of(build)
        self._set(fcntl.F_RDLCK, place, 1)
        if self._find(place, 1) is None:
            return True
        self.release(build)
        return False

    def release(self, build: str) -> None:
        self._set(fcntl.F_UNLCK, _place_of(build), 1)

    @contextlib.contextmanager
    def building(self, build: str) -> Iterator[None]:
        """Wait until no other process is building that, and have the others wait meanwhile."""
        end = time.monotonic() + PATIENCE_SECONDS
        while not self.claim(build) and time.monotonic() < end:
            time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            self.release(build)

    @functools.cached_property
    def _start(self) -> int:
        """A rank may bind itself to its cores after its imports, so they are looked at only when it first builds."""
        return int(stable_digest(sorted(os.sched_getaffinity(0))), 16) % (1 << 16) * _CORES_RANGE

    @functools.cached_property
    def _room(self) -> int:
        return room_on_host()

    def _lengths(self, start: int, end: int) -> Iterator[int]:
        """Those of all other processes' locks in a range."""
        if start < end and (found := self._find(start, end - start)) is not None:
            yield found[1]
            yield from self._lengths(start, found[0])
            yield from self._lengths(found[0] + found[1], end)

    def _find(self, start: int, length: int) -> tuple[int, int] | None:
        """The start and length of any lock of another process in a range."""
        kind, _, start, length, _ = self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length)
        return None if kind == fcntl.F_UNLCK else (start, length or 1 << 63)

    def _set(self, kind: int, start: int, length: int) -> None:
        self._call(fcntl.F_OFD_SETLK, kind, start, length)

    def _call(self, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        if self._path is not None:
            with contextlib.suppress(OSError):
                if self._folder is None:
                    self._folder = os.open(self._path, os.O_RDONLY)
                return _LOCK.unpack(fcntl.fcntl(self._folder, command, _LOCK.pack(kind, os.SEEK_SET, start, length, 0)))
        return fcntl.F_UNLCK, 0, 0, 0, 0


def _place_of(build: str) -> int:
    return _BUILDS_START + int(stable_digest(build), 16) % (1 << 61)
