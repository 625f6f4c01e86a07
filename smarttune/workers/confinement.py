"""Confining a fork of the caller, so that the user's code can run in it without any effect outside the process.

Python cannot see what a C extension does, so it is Linux that enforces this, with a seccomp filter.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import stat
import struct
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

# By machine: its number in a seccomp filter, and its column in the tables of system calls, where -1 is "none".
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_HARMLESS = {
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "pread64": (17, 67),
    "close": (3, 57),
    "lseek": (8, 62),
    "fcntl": (72, 25),
    "ioctl": (16, 29),
    "dup": (32, 23),
    "poll": (7, -1),
    "stat": (4, -1),
    "fstat": (5, 80),
    "lstat": (6, -1),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, -1),
    "faccessat": (269, 48),
    "readlink": (89, -1),
    "readlinkat": (267, 78),
    "ppoll": (271, 73),
    "getdents64": (217, 61),
    "getcwd": (79, 17),
    "chdir": (80, 49),
    "uname": (63, 160),
    "sysinfo": (99, 179),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "madvise": (28, 233),
    "brk": (12, 214),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "clone": (56, 220),
    "futex": (202, 98),
    "set_robust_list": (273, 99),
    "rseq": (334, 293),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123),
    "getrandom": (318, 278),
    "getpid": (39, 172),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getrusage": (98, 165),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "prlimit64": (302, 261),
    "pselect6": (270, 72),
}
# These do nothing, and report success. So a step that writes a log or a checkpoint goes on.
_PRETENDED = {
    "mkdir": (83, -1),
    "mkdirat": (258, 34),
    "unlink": (87, -1),
    "unlinkat": (263, 35),
    "rmdir": (84, -1),
    "rename": (82, -1),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "fsync": (74, 82),
    "ftruncate": (77, 46),
}
_OPENAT = 257, 56
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The instructions of classic BPF, the places in its input, and seccomp's verdicts.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT, _THIRD_ARGUMENT = 0, 4, 16, 32
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 4, 22, 38, 2


def confine(kept: Collection[int]) -> None:
    """Cut this process off from everything but the `kept` descriptors. It can still read files, and import modules.

    Call it while the process has one thread. Raises `OSError` if the system cannot do it.
    """
    if platform.machine() not in _MACHINES:
        raise OSError(f"no process can be confined on {platform.machine()}")
    libc = ctypes.CDLL(None, use_errno=True)
    _detach_descriptors(kept)
    _protect_shared_memory(libc)
    sys.addaudithook(_refuse_pipes)
    instructions = _filter(*_MACHINES[platform.machine()])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    # A crash must not leave a core dump, which a system's handler takes whatever the limit on their size.
    _check(libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)))
    _check(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _check(libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program))


def _detach_descriptors(kept: Collection[int]) -> None:
    """The caller's files, sockets and GPUs become /dev/null. Even a read would move the caller's place in a file."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, *(int(path.name) for path in Path("/proc/self/fd").iterdir())} - {null, *kept}:
        os.dup2(null, descriptor)


def _protect_shared_memory(libc: ctypes.CDLL) -> None:
    """A write to a shared tensor or a mapped file would reach the caller. From now on it ends this process."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions.endswith(b"s") and b"w" in permissions:
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            _check(libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ))


def _refuse_pipes(event: str, args: tuple[Any, ...]) -> None:
    """What is read from a named pipe is lost to the caller."""
    if event == "open" and not isinstance(args[0], int):
        is_pipe = False
        with contextlib.suppress(OSError, ValueError):
            is_pipe = stat.S_ISFIFO(os.stat(args[0]).st_mode)  # noqa: PTH116
        if is_pipe:
            raise PermissionError(f"{args[0]} is a pipe")


def _filter(machine: int, column: int) -> list[tuple[int, int, int, int]]:
    """Each instruction has its code, how many to skip if its test holds and if not, and its operand."""
    allow = _RETURN, 0, 0, _ALLOW
    refuse = _RETURN, 0, 0, _ERRNO | errno.ENOSYS
    # The call gives 0. For `openat` that is descriptor 0, which is /dev/null and which therefore cannot be closed.
    pretend = _RETURN, 0, 0, _ERRNO
    found = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, machine), refuse, (_LOAD, 0, 0, _NUMBER)]
    found += [(_IF_EQUAL, 0, 4, _OPENAT[column]), (_LOAD, 0, 0, _THIRD_ARGUMENT)]
    found += [(_IF_ANY_BIT, 0, 1, _WRITING), pretend, allow]
    found += [(_IF_EQUAL, 0, 4, _HARMLESS["close"][column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    found += [(_IF_EQUAL, 0, 1, 0), pretend, allow]
    for calls, verdict in ((_HARMLESS, allow), (_PRETENDED, pretend)):
        for numbers in calls.values():
            if numbers[column] >= 0:
                found += [(_IF_EQUAL, 0, 1, numbers[column]), verdict]
    return [*found, refuse]


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
