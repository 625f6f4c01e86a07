"""The host that smarttune runs on: its room for workers, the errors that are its fault, and its environment."""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# A search seldom has use for more configs in flight, and each worker costs memory.
MAX_DEFAULT_WORKERS = 31
# An idle compile worker holds about 150 MiB. LLVM and ptxas take the rest for a large config.
BYTES_PER_WORKER = 512 << 20
_HOST_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|File too large|File size limit exceeded|Read-only file system"
    r"|Input/output error|Stale file handle|Too many open files|Cannot allocate memory|std::bad_alloc"
    r"|^PermissionError|^BlockingIOError|^\w*MemoryError|(CUDA|HIP)\b.{0,20}out of memory|Memory allocation failure"
    # Linux's out-of-memory killer, a job scheduler or a person sends these signals. A compiler crash raises others.
    r"|the worker died \((Killed|Terminated|Hangup|Interrupt)\)"
    r"|error code -(9|15|25)\b|died with <Signals.SIG(KILL|TERM|XFSZ)",
    re.MULTILINE,
)

# A blocking launch returns only when the kernel ends, so a worker could not enforce the launch's time limit.
NON_BLOCKING = {"CUDA_LAUNCH_BLOCKING": "0", "HIP_LAUNCH_BLOCKING": "0", "AMD_SERIALIZE_KERNEL": "0"}
# How `smarttune run` reaches a program's processes. Workers are no such processes.
INSTALL_VARIABLE = "SMARTTUNE_INSTALL"
# Each worker has its own value of these.
_WORKERS_OWN = (
    "TMPDIR",
    "TRITON_INTERPRET",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    INSTALL_VARIABLE,
    *NON_BLOCKING,
)


def is_host_trouble(error: str | None) -> bool:
    """Whether an error is the host's fault and not the config's. It takes text, since that is all a trial stores."""
    return _HOST_TROUBLE.search(error or "") is not None


def room_on_host() -> int:
    """How many workers fit the cores and the memory that this process can use."""
    from joblib import cpu_count

    return max(int(min(max(cpu_count() - 1, 2), free_memory() / BYTES_PER_WORKER)), 1)


def room_for_workers() -> int:
    """The most workers for one process. Those of one host share its room by need, as `HostShare` says."""
    return min(room_on_host(), MAX_DEFAULT_WORKERS)


def free_memory(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> float:
    """The bytes that this process can still use, within the limits of the host and of each enclosing cgroup."""
    free = [_field(proc / "meminfo", "MemAvailable:") * 1024]
    with contextlib.suppress(OSError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in ("", "memory"):
                limit, used = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
                own = Path(name.lstrip("/"))
                for group in (cgroups / controller / each for each in (own, *own.parents)):
                    free.append(_field(group / limit, "") - _field(group / "memory.stat", used, default=0))
    return min(free)


def _field(path: Path, name: str, default: float = math.inf) -> float:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name}\s*(\d+)", path.read_text(), re.MULTILINE):
            return int(found[1])
    return default


@dataclass(frozen=True)
class NeedsFork:
    """A worker's answer to a task for which it differs too much from the caller. A fork of the caller then does it."""

    reason: str
    # What the caller does first, so that no fork has to.
    prepare: Callable[[], object]


@dataclass(frozen=True)
class Environment:
    """A snapshot of the caller's environment variables, import path and working directory."""

    variables: dict[str, str]
    import_path: tuple[str, ...]
    # None if it has been deleted.
    folder: str | None

    @classmethod
    def capture(cls) -> "Environment":
        # Another thread may remove a variable meanwhile, and `os.environ.items()` would then raise a KeyError.
        found = {name: os.environ.get(name) for name in os.environ if name not in _WORKERS_OWN}
        variables = {name: value for name, value in found.items() if value is not None}
        return cls(variables, tuple(sys.path), working_folder())

    def apply(self) -> None:
        for name in os.environ.keys() - self.variables.keys() - set(_WORKERS_OWN):
            del os.environ[name]
        os.environ.update(self.variables)
        sys.path[:] = self.import_path
        try:
            os.chdir(self.folder or "")
        except FileNotFoundError:
            # As in the caller's process, a relative path then finds none of the user's files.
            os.chdir(tempfile.gettempdir())


def working_folder() -> str | None:
    """The working directory, or None if it has been deleted."""
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        return None
