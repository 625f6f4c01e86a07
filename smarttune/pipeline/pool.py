"""The process's workers. They outlive a search, and serve one search at a time."""

import contextlib
import multiprocessing.util
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from joblib.externals.loky.backend import resource_tracker

from smarttune.core.backend import Role, Task
from smarttune.core.errors import TuningError
from smarttune.pipeline.slot import ProcessSlot, wait_for_killed_executors
from smarttune.pipeline.workers import Done

# A CUDA context takes about half a gigabyte that the caller's job may come to need.
DEVICE_IDLE_SECONDS = 30.0
# The compiler does not hand memory back after a huge config.
MOST_WORKER_BYTES = 1 << 30


class TimerSlot:
    """The timing worker, or the caller's own process for tasks that ask for it."""

    def __init__(self, process: ProcessSlot | None) -> None:
        self.process = process
        self._done: Done | None = None

    def ready(self) -> bool:
        return self._done is None and (self.process is None or self.process.ready())

    def submit(self, task: Task) -> None:
        if task.in_caller or self.process is None:
            self.kill()
            self.process = None
            self._done = Done(task())
        else:
            self.process.submit(task)

    def poll(self) -> Done | None:
        done, self._done = self._done, None
        return done if self.process is None else self.process.poll()

    def kill(self) -> None:
        self._done = None
        if self.process is not None:
            self.process.kill()

    @property
    def answered(self) -> bool:
        return self._done is not None


class Lease:
    """The workers of one search, on the wall clock."""

    def __init__(self, compilers: Sequence[ProcessSlot], timer: TimerSlot, news: threading.Event, began: float) -> None:
        self.compilers, self.timer = compilers, timer
        self._news, self._began = news, began

    def now(self) -> float:
        return time.perf_counter() - self._began

    def wait(self, until: float) -> None:
        if not self.timer.answered:
            self._news.wait(max(until - self.now(), 0.0))
        self._news.clear()


class Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._leased = self._exit_hooks_set = False
        self._news = threading.Event()
        self._slots: dict[str, list[ProcessSlot]] = {}
        self._home: Path | None = None
        self._lifeline = -1
        self._idle_timers: dict[str, threading.Timer] = {}

    @contextlib.contextmanager
    def lease(self, compiler: Role, count: int, timer: Role | None, began: float) -> Iterator[Lease]:
        """Start the workers that are missing, side by side. Without a `timer` role, timing stays in the caller."""
        with self.lock:
            if self._leased:
                raise TuningError("a search cannot be started from inside another one's grid, hook or constraint")
            self._leased = True
            try:
                timers = self._take(timer, 1) if timer else []
                compilers = self._take(compiler, count)
                self._close_first_at_exit()
                yield Lease(compilers, TimerSlot(timers[0] if timers else None), self._news, began)
                self._refresh(compilers)
                if timer is not None and timer.holds_device:
                    self._end_when_idle(timer, timers[0])
            except BaseException:
                self.close()
                raise
            finally:
                self._leased = False

    def has_workers(self) -> bool:
        return bool(self._slots)

    def scratch_folder(self) -> Path:
        """A folder that goes when this process does, even by SIGKILL."""
        with self.lock:
            if self._home is None:
                self._home = Path(tempfile.mkdtemp(prefix="smarttune-"))
                resource_tracker.register(str(self._home), "folder")
                os.mkfifo(self._home / "lifeline")
                self._lifeline = os.open(self._home / "lifeline", os.O_RDWR)
            return self._home

    def close(self) -> None:
        """End every worker. The next search starts new ones."""
        for slots in self._slots.values():
            for slot in slots:
                slot.kill()
        self._slots.clear()
        wait_for_killed_executors()
        home, self._home = self._home, None
        if home is not None:
            os.close(self._lifeline)
            shutil.rmtree(home, ignore_errors=True)
            resource_tracker.unregister(str(home), "folder")

    def _take(self, role: Role, count: int) -> list[ProcessSlot]:
        if role.name in self._idle_timers:
            self._idle_timers.pop(role.name).cancel()
        if self._home is not None and not (self._home / "lifeline").exists():
            self.close()  # A cleaner of temporary files has been here.
        home = self.scratch_folder()
        slots = self._slots.setdefault(role.name, [])
        slots.extend(ProcessSlot(role, home, home / "lifeline", self._news) for _ in range(count - len(slots)))
        for slot in slots[:count]:
            slot.start()
        return slots[:count]

    def _refresh(self, compilers: Sequence[ProcessSlot]) -> None:
        """Replace killed and bloated workers now, so that the next search finds them ready."""
        for slot in compilers:
            if slot.busy or _resident_bytes(slot.pid) > MOST_WORKER_BYTES:
                slot.kill()
            slot.start()

    def _end_when_idle(self, role: Role, slot: ProcessSlot) -> None:
        def end() -> None:
            with self.lock:
                if self._idle_timers.get(role.name) is timer:
                    slot.kill()

        timer = self._idle_timers[role.name] = threading.Timer(DEVICE_IDLE_SECONDS, end)
        timer.daemon = True
        timer.start()

    def _close_first_at_exit(self) -> None:
        """loky and multiprocessing both wait for workers at exit, before `atexit` runs. Later hooks run earlier."""
        if not self._exit_hooks_set:
            self._exit_hooks_set = True
            threading._register_atexit(self.close)  # type: ignore[attr-defined]
            multiprocessing.util.Finalize(None, self.close, exitpriority=100)

    def forget_after_fork(self) -> None:
        """A forked child must neither use its parent's workers nor keep them alive."""
        if self._home is not None:
            os.close(self._lifeline)
        _inherited.append(dict(vars(self)))
        vars(self).update(vars(Pool()))


def _resident_bytes(pid: int | None) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


# Collecting an inherited executor would tell the parent's worker to stop.
_inherited: list[object] = []
POOL = Pool()
os.register_at_fork(after_in_child=POOL.forget_after_fork)
