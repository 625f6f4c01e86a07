"""Starting, lending out and ending the worker processes."""

import contextlib
import multiprocessing.util
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from joblib.externals.loky.backend import resource_tracker

from smarttune.core.backend import Role
from smarttune.core.files import ScratchFolder
from smarttune.workers.lease import WORKERS_FOR_WAITER, Lease, Sharing
from smarttune.workers.priority import Priority
from smarttune.workers.process import ProcessSlot, Spawner, start_resource_trackers
from smarttune.workers.worker_loop import LIFELINE_FILE, is_worker

# A CUDA context takes about half a gigabyte that the caller's job may come to need.
DEVICE_IDLE_SECONDS = 30.0
# The compiler does not hand memory back after a huge config.
MAX_WORKER_BYTES = 1 << 30


class Pool:
    """The worker processes of a session. They start when a search first needs them, and stay for the next."""

    def __init__(self) -> None:
        self._sharing = Sharing()
        self._lock = self._sharing.lock
        self._thread = threading.local()
        self._closes_at_exit = False
        self._slots: dict[str, list[ProcessSlot]] = {}
        self._spawners: dict[str, Spawner] = {}
        self._home: ScratchFolder | None = None
        # A pipe that every worker watches. When this process ends, it closes, and the workers are killed.
        self._lifeline = -1
        self._idle_timers: dict[str, threading.Timer] = {}

    @contextlib.contextmanager
    def lease(
        self,
        compiler: Role,
        count: int,
        timer: Role | None,
        began: float,
        device: str = "",
        priority: Priority | None = None,
    ) -> Iterator[Lease]:
        """Start the missing workers side by side. Without a `timer` role, timing stays in the caller's process.

        Leases with the same `device` take turns at timing. A background search has a `priority`.
        """
        sharing = self._sharing
        with self._lock:
            timing = self._take(timer, 1)[0] if timer else None
            if priority is None or priority.is_awaited:
                # Background compilations may hold their workers for minutes, so further ones start for a waiter.
                count = max(count, min(sharing.background_workers(), 2 * count) + min(count, WORKERS_FOR_WAITER))
            compilers = self._take(compiler, count)
            lease = Lease(sharing, compilers, device, timing, self._news, began, priority)
            sharing.leases.append(lease)
            sharing.wake(but=lease)
        succeeded = False
        try:
            yield lease
            succeeded = True
        finally:
            with self._lock:
                if not succeeded:
                    lease.timer.kill()
                sharing.leases.remove(lease)
                sharing.release(device, lease)
                for slot in sharing.compilers_of(lease):
                    if slot.busy:
                        slot.kill()
                    sharing.release(slot, lease)
                if succeeded and not compiler.inherits:
                    self._refresh(compilers)
                elif not (succeeded or sharing.leases):
                    self._kill_all()
                if timer and timing:
                    self._end_when_idle(timer, timing)
                sharing.wake()

    def start_early(self, role: Role) -> None:
        """Start one worker before any search needs it. If the role forks, the others then take no time."""
        with self._lock:
            self._end_when_idle(role, *self._take(role, 1))

    def retire(self, role: Role) -> None:
        """End the workers of a role that no search has, or will have again."""
        with self._lock:
            for slot in self._slots.pop(role.name, ()):
                slot.kill()
            spawner = self._spawners.pop(role.name, None)
        if spawner is not None:
            spawner.close()

    def sleep(self, seconds: float) -> None:
        """Block for so long, or until a worker has news for a search of this thread."""
        self._news.wait(seconds)
        self._news.clear()

    def wake(self) -> None:
        self._sharing.wake()

    def is_in_use(self, device: str) -> bool:
        return bool(self._sharing.on_device(device))

    def interrupt(self) -> None:
        """Pass Ctrl-C on to the searches of other threads."""
        with self._lock:
            for lease in self._sharing.leases:
                lease.is_interrupted = True
            self._sharing.wake()

    def has_workers(self) -> bool:
        return bool(self._slots)

    def scratch_folder(self) -> Path:
        """A folder that goes when this process does, even by SIGKILL."""
        with self._lock:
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

    def close(self) -> None:
        """End every worker. The next search starts new ones."""
        self._kill_all()
        home, self._home = self._home, None
        if home is not None:
            os.close(self._lifeline)
            home.remove()
            if not is_worker():
                resource_tracker.unregister(str(home.path), "folder")

    @property
    def _news(self) -> threading.Event:
        event: threading.Event = vars(self._thread).setdefault("news", threading.Event())
        return event

    def _kill_all(self) -> None:
        for slots in list(self._slots.values()):
            for slot in slots:
                slot.kill()
        self._slots.clear()
        while self._spawners:
            self._spawners.popitem()[1].close()

    def _take(self, role: Role, count: int) -> list[ProcessSlot]:
        if role.name in self._idle_timers:
            self._idle_timers.pop(role.name).cancel()
        if self._home is not None and not (self._home.path / LIFELINE_FILE).exists():
            self.close()  # The system's cleaner of temporary files has removed the folder.
        spawner = self._spawners.setdefault(role.name, Spawner(role, self.scratch_folder()))
        slots = self._slots.setdefault(role.name, [])
        slots.extend(ProcessSlot(spawner, self._sharing.wake) for _ in range(count - len(slots)))
        for slot in self._unheld(slots[:count]):
            slot.start()
        return slots[:count]

    def _refresh(self, compilers: Sequence[ProcessSlot]) -> None:
        """Replace killed and bloated workers now, so that the next search finds them ready."""
        for slot in self._unheld(compilers):
            if _resident_bytes(slot.pid) > MAX_WORKER_BYTES:
                slot.kill()
            slot.start()

    def _unheld(self, slots: Sequence[ProcessSlot]) -> list[ProcessSlot]:
        return [slot for slot in slots if slot not in self._sharing.holders]

    def _end_when_idle(self, role: Role, slot: ProcessSlot) -> None:
        """Only a worker that holds a device is ended, and only if no search has it."""
        if not role.holds_device or any(lease.timer.process == slot for lease in self._sharing.leases):
            return

        def end() -> None:
            with self._lock:
                if self._idle_timers.get(role.name) is timer:
                    slot.kill()

        timer = self._idle_timers[role.name] = threading.Timer(DEVICE_IDLE_SECONDS, end)
        timer.daemon = True
        timer.start()

    def _close_at_exit(self) -> None:
        """After the program's last thread has ended. Unlike `atexit`, this also runs in a child of multiprocessing."""
        if not self._closes_at_exit:
            self._closes_at_exit = True
            multiprocessing.util.Finalize(None, self.close, exitpriority=100)

    def forget_after_fork(self) -> None:
        """A forked child must neither use its parent's workers nor keep them alive."""
        if self._home is not None:
            os.close(self._lifeline)
        vars(self).update(vars(Pool()))


def _resident_bytes(pid: int | None) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
