"""Holding a stream back until a launch and its events are all queued, so that a busy CPU puts no gaps between them."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator

from smarttune.bench.driver import DriverError

# A call that has waited this long for the GPU, as under CUDA_LAUNCH_BLOCKING, is waiting behind the gate.
STUCK_SECONDS = 0.25


class Gate:
    def __init__(self, flag: int, hold: Callable[[int], None]) -> None:
        """`hold(ticket)` makes the stream wait until the 32 bits of pinned memory at `flag` reach the ticket.

        Where streams cannot wait, as on some virtual GPUs, the gate stays open. Clearing the cache before each launch
        then keeps the GPU busy while the launch is queued.
        """
        self._passed, self._hold = ctypes.c_uint32.from_address(flag) if flag else ctypes.c_uint32(), hold
        self._is_supported = bool(flag)
        self._passed.value = self._ticket = 0
        self._is_stuck = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Around a series. If the gate sticks, it is opened, and left open for the rest."""
        self._is_stuck, over = False, threading.Event()

        def watch() -> None:
            seen = None
            while not over.wait(STUCK_SECONDS):
                ticket = self._ticket
                if ticket == seen != self._passed.value:
                    self._is_stuck, self._passed.value = True, ticket
                seen = ticket

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        try:
            if self._is_supported and not self._is_stuck:
                self._ticket += 1
                try:
                    self._hold(self._ticket)
                except DriverError:
                    self._is_supported = False
            yield
        finally:
            self._passed.value = self._ticket
