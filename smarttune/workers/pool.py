"""Starting, keeping and ending the worker processes."""

import contextlib
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from joblib.externals.loky.backend import resource_tracker

from smarttune.core.backend import Role
from smarttune.core.files import ScratchFolder
from smarttune.workers.host_share import LEAST_WORKERS, HostShare
from smarttune.workers.interface import Slot
from smarttune.workers.process import ProcessSlot, Spawner, start_resource_trackers
from smarttune.workers.worker_loop import LIFELINE_FILE, is_worker

# A CUDA context takes about half a gigabyte that the caller's job may come to need.
DEVICE_IDLE_SECONDS = 30.0
# Forked workers start in milliseconds, so where other processes have pools too, idle ones go after so long.
FORKS_IDLE_SECONDS = 1.0
# The compiler does not hand memory back after a huge config.
MAX_WORKER_BYTES = 1 << 30


class Pool:
    """The worker processes of a session, and their clock. They start when first needed, and stay for the next job."""

    def __init__(self) -> None:
        # It guards the workers, and all of the engine's records of who has them.
        self.lock = threading.RLock()
        # A worker's thread calls this when its task has ended.
        self.on_news: Callable[[], None] = lambda: None
        self.host = HostShare()
        self._closes_at_exit = False
        self._slots: dict[str, list[Slot]] = {}
        self._spawners: dict[str, Spawner] = {}
        self._home: ScratchFolder | None = None
        # A pipe that every worker watches. When this process ends, it closes, and the workers are killed.
        self._lifeline = -1
        self._idle_timers: dict[str, threading.Timer] = {}

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, news: threading.Event, seconds: float) -> None:
        """Block for so long, or until the event is set."""
        news.wait(seconds)

    def slots(self, role: Role, count: int) -> list[Slot]:
        """All workers of the role. The first `count` are started now, side by side, if they are not running."""
        if role.name in self._idle_timers:
            self._idle_timers.pop(role.name).cancel()
        slots = self._slots.setdefault(role.name, [])
        while len(slots) < count:
            slots.append(self._new_slot(role))
        for slot in slots[:count]:
            slot.start()
        return slots

    def has_workers(self) -> bool:
        return bool(self._slots)

    def refresh(self, role: Role) -> None:
        """Replace killed and bloated workers now, so that the next job finds them ready."""
        for slot in () if role.inherits else self._slots.get(role.name, ()):
            if not slot.busy:
                if _resident_bytes(slot.pid) > MAX_WORKER_BYTES:
                    slot.kill()
                slot.start()

    def end_when_idle(self, role: Role) -> None:
        """End the workers whose memory others may need, unless a job asks for them soon."""

        def end() -> None:
            with self.lock:
                if self._idle_timers.get(role.name) is not timer:
                    return
                slots = self._slots.get(role.name, [])
                if role.holds_device:
                    for slot in slots:
                        slot.kill()
                elif self.host.has_company():
                    while len(slots) > LEAST_WORKERS and not slots[-1].busy:
                        slots.pop().kill()

        if role.holds_device or (role.forks and len(self._slots.get(role.name, ())) > LEAST_WORKERS):
            seconds = DEVICE_IDLE_SECONDS if role.holds_device else FORKS_IDLE_SECONDS
            timer = self._idle_timers[role.name] = threading.Timer(seconds, end)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter shuts down.
                timer.start()

    def retire(self, role: Role) -> None:
        """End the workers of a role that no job has."""
        with self.lock:
            for slot in self._slots.pop(role.name, ()):
                slot.kill()
            spawner = self._spawners.pop(role.name, None)
        if spawner is not None:
            spawner.close()

    def scratch_folder(self) -> Path:
        """A folder that goes when this process does, even by SIGKILL."""
        with self.lock:
            if self._home is None:
                start_resource_trackers()
                self._home = ScratchFolder()
                # A worker's temporary folder lies in its caller's, and goes with that.
                if not is_worker():
                    resource_tracker.register(str(self._home.path), "folder")
                os.mkfifo(self._home.path / LIFELINE_FILE)
                self._lifeline = os.open(self._home.path / LIFELINE_FILE, os.O_RDWR)
                self._close_at_exit()
            return self._home.path

    def close_if_cleaned_away(self) -> None:
        """Start anew if the system's cleaner of temporary files has removed the folder."""
        if self._home is not None and not (self._home.path / LIFELINE_FILE).exists():
            self.close()

    def kill_workers(self) -> None:
        """End every worker. The next job starts new ones."""
        for slots in list(self._slots.values()):
            for slot in slots:
                slot.kill()
        self._slots.clear()
        while self._spawners:
            self._spawners.popitem()[1].close()

    def close(self) -> None:
        """End every worker, and remove the folder."""
        with self.lock:
            self.kill_workers()
            self.host.close()
        home, self._home = self._home, None
        if home is not None:
            os.close(self._lifeline)
            home.remove()
            if not is_worker():
                resource_tracker.unregister(str(home.path), "folder")

    def forget_after_fork(self) -> None:
        """A forked child must neither use its parent's workers nor keep them alive."""
        if self._home is not None:
            os.close(self._lifeline)
        self.host.close()
        vars(self).update(vars(Pool()))

    def _new_slot(self, role: Role) -> Slot:
        if role.name not in self._spawners:
            self._spawners[role.name] = Spawner(role, self.scratch_folder())
        return ProcessSlot(self._spawners[role.name], lambda: self.on_news())

    def _close_at_exit(self) -> None:
        """After the program's last thread has ended. Unlike `atexit`, this also runs in a child of multiprocessing."""
        if not self._closes_at_exit:
            self._closes_at_exit = True
            multiprocessing.util.Finalize(None, self.close, exitpriority=100)


def _resident_bytes(pid: int | None) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
