"""What timing needs of the place where kernels run: a GPU, or the interpreter."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from smarttune.bench.launch import Launch, Source, View

# How many launches make one reading at most, in the search and in the finals.
SEARCH_ROUNDS, FINAL_ROUNDS = 11, 101


@dataclass(frozen=True)
class Memory:
    """Passes for a tensor with Triton."""

    address: int
    dtype: str = "uint8"
    view: View | None = None

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True)
class Shot:
    """One timed launch, and what must happen before it, off the clock."""

    prepare: Callable[[], None]
    launch: Callable[[], None]


class Device(Protocol):
    search_rounds: int
    final_rounds: int

    def allocate(self, size: int, *, on_host: bool = False) -> int:
        """Raises `MemoryError` if there is no room."""

    def free(self, address: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def load(self, target: int, source: Source, size: int) -> None: ...

    def changed_range(self, first: int, second: int, size: int) -> tuple[int, int] | None:
        """From the first byte that differs to after the last."""

    def synchronize(self) -> None: ...

    def bind(self, launch: Launch, arguments: dict[str, Any]) -> Callable[[], None]:
        """A function that launches once."""

    def time(self, shots: Sequence[Shot], timeout: float) -> list[float]:
        """Each shot's milliseconds. Raises `RunTimeout` if they take more than `timeout` seconds apiece."""

    def first_launch(self, launch: Callable[[], None], timeout: float) -> float:
        """Launch and wait; a rough time in milliseconds."""

    def close(self) -> None:
        """Give back all memory."""


def host_bytes(address: int, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)
