"""Linux's inotify, which tells of every name that comes or goes in a folder, whichever process did it."""

import contextlib
import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

# These are in <sys/inotify.h>.
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATE = 0x100
_DELETE = 0x200
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_EVENT = struct.Struct("iIII")
# The numbers of ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS. On others, such as NFS, another host may write, and
# inotify would not tell of it.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630, 0x2FC12FC1, 0xF2F52010}
_LIBC = ctypes.CDLL(None)


class Watch:
    """The changes in one folder to the files that have one of some suffixes."""

    def __init__(self, number: int, suffixes: tuple[str, ...]) -> None:
        self.number = number
        self.suffixes = tuple(map(os.fsencode, suffixes))
        # Whether each name that has changed is there now. None once events were lost, or the folder was deleted.
        self.pending: dict[str, bool] | None = {}

    def changes(self) -> dict[str, bool] | None:
        """Those since the last call. None means that this watch has ended."""
        with _QUEUE.lock:
            _QUEUE.deliver()
            found = self.pending
            self.pending = None if found is None else {}
        return found


class _Queue:
    """The one inotify instance of this process. A user may have only 128, so all folders share it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file = -1
        self.watches: weakref.WeakSet[Watch] = weakref.WeakSet()

    def deliver(self) -> None:
        by_number: dict[int, list[Watch]] = {}
        for number, mask, name in self._events():
            if not by_number:
                for each in self.watches:
                    by_number.setdefault(each.number, []).append(each)
            for each in self.watches if mask & _OVERFLOW else by_number.get(number, ()):
                if mask & (_OVERFLOW | _IGNORED):
                    each.pending = None
                elif each.pending is not None and name.endswith(each.suffixes):
                    each.pending[os.fsdecode(name)] = bool(mask & (_CREATE | _MOVED_TO))

    def forget_after_fork(self) -> None:
        """A child that read from the queue would take events away from its parent."""
        if self.file >= 0:
            os.close(self.file)
        for each in self.watches:
            each.pending = None
        self.lock = threading.Lock()
        self.file = -1

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        with contextlib.suppress(BlockingIOError):
            while self.file >= 0:
                data = os.read(self.file, 1 << 16)
                at = 0
                while at < len(data):
                    number, mask, _, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    yield number, mask, data[at - size : at].rstrip(b"\0")


def watch(folder: Path, suffixes: tuple[str, ...]) -> Watch | None:
    """None if the folder is not on a local file system, or the system's limits allow no further watch."""
    # The first field of `struct statfs` is the kind of file system.
    path = os.fsencode(folder)
    statfs = (ctypes.c_long * 32)()
    if _LIBC.statfs(path, statfs) != 0 or statfs[0] not in _LOCAL_FILE_SYSTEMS:
        return None
    with _QUEUE.lock:
        if _QUEUE.file < 0:
            _QUEUE.file = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        _QUEUE.deliver()
        number = _LIBC.inotify_add_watch(_QUEUE.file, path, _CREATE | _DELETE | _MOVED_FROM | _MOVED_TO)
        if number < 0:
            return None
        _QUEUE.watches.add(made := Watch(number, suffixes))
    return made


_QUEUE = _Queue()
os.register_at_fork(after_in_child=_QUEUE.forget_after_fork)
