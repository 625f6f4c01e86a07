"""The plain data that describes a launch to a timing worker, and the interface of the device that runs it."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from smarttune.core.backend import Binary
from smarttune.core.checks import Tolerance
from smarttune.core.environment import Environment

# How many launches make one reading at most, in the search and in the finals.
SEARCH_ROUNDS, FINAL_ROUNDS = 11, 101


@dataclass(frozen=True)
class FileSource:
    """Bytes that wait in a file."""

    path: str
    size: int


@dataclass(frozen=True)
class DeviceSource:
    """Bytes in the caller's memory. Another process reaches them through the IPC handle of their allocation."""

    address: int
    handle: bytes = b""
    offset: int = 0


Source = FileSource | DeviceSource
# What a region holds before a launch. Zeros follow a file that is shorter than the region.
Content = Source | Literal["zeros"]
_FLOAT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def item_bytes(dtype: str) -> int:
    """The size of the units in which a dtype is compared. Whatever is no known float is compared byte by byte."""
    return _FLOAT_BYTES.get(dtype, 1)


@dataclass(frozen=True)
class View:
    """What a user's function needs of a tensor, and Triton does not."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # The bytes from its first element to after its last.
    size: int
    on_host: bool


@dataclass(frozen=True)
class Pointer:
    """A tensor, as a place in a region. An empty tensor has no region."""

    region: int | None
    offset: int
    dtype: str
    view: View | None = None


@dataclass(frozen=True)
class Address:
    """An integer that is the address of a place in a region."""

    region: int
    offset: int


@dataclass(frozen=True)
class Region:
    """A storage, copied as a whole, so that all views of it keep their offsets, strides and aliasing."""

    name: str
    size: int
    # The original's address, whose alignment the copy keeps.
    address: int
    source: Content
    # The bytes from the first to the last that some argument shows.
    shown: tuple[int, int]
    # Pinned host memory that a GPU kernel reaches across the bus.
    on_host: bool = False
    # Offsets at which the region holds addresses.
    addresses: tuple[tuple[int, Address], ...] = ()
    # A hook has enlarged or made it, so the caller has no memory of this size.
    is_workspace: bool = False


@dataclass(frozen=True)
class Output:
    """Elements of one dtype in a region, which are compared if a launch changes the region."""

    name: str
    start: Pointer
    count: int
    # A byte for each element, zero for those that are left out, as in the gaps of a strided tensor.
    mask: Source | None = None
    # The user's, in place of the built-in rule.
    tolerance: Tolerance | None = None

    @property
    def region(self) -> int:
        assert self.start.region is not None
        return self.start.region

    @property
    def size(self) -> int:
        return self.count * item_bytes(self.start.dtype)


@dataclass(frozen=True)
class Expectation:
    output: Output
    values: Source


@dataclass(frozen=True)
class Problem:
    """What all launches of one search share."""

    id: str
    regions: tuple[Region, ...]
    # All that the regions hold, by dtype.
    contents: tuple[Output, ...]
    # What is compared between configs, what with known values, and what by a function in the caller's process.
    outputs: tuple[Output, ...]
    expectations: tuple[Expectation, ...]
    reduced: tuple[Output, ...]
    is_checked: bool
    # The GPU's UUID, or None for the interpreter.
    gpu: bytes | None
    # Launch on the caller's own tensors, in the caller's process.
    in_place: bool
    timer: str
    # Whether some launch is a user's function.
    has_functions: bool
    environment: Environment


@dataclass(frozen=True)
class Launch:
    key: str
    binary: Binary
    grid: tuple[int, int, int]
    # A shipped dict of all arguments, with `Pointer` and `Address` for tensors and addresses.
    arguments: bytes
    # The region of each tensor that the compiled kernel takes, in order.
    regions: tuple[int | None, ...]
    # Regions whose content a hook has changed.
    patches: tuple[tuple[int, FileSource], ...] = ()
    # The shipped kernel for the interpreter, or a user's function that loads the binary.
    code: bytes = b""
    # It is the winner of another implementation, whose outputs stand in for `expected`.
    is_of_other_kernel: bool = False

    @property
    def is_function(self) -> bool:
        return self.binary.artifact is not None


def is_descriptor(value: Any) -> bool:
    return type(value).__name__.startswith("TensorDescriptor") and hasattr(value, "block_shape")


def map_leaves(value: Any, convert: Callable[[Any, str], Any], name: str) -> Any:
    """Rebuild an argument with `convert(leaf, leaf's name)` for whatever is inside its tuples and descriptors."""
    if isinstance(value, tuple):
        items = [map_leaves(item, convert, f"{name}[{index}]") for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_descriptor(value):
        twin = object.__new__(type(value))
        vars(twin).update(vars(value), base=convert(value.base, name))
        twin.shape, twin.strides, twin.block_shape = list(value.shape), list(value.strides), list(value.block_shape)
        return twin
    return convert(value, name)


@dataclass(frozen=True)
class Memory:
    """Passes for a tensor with Triton."""

    address: int
    dtype: str = "uint8"
    view: View | None = None

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True)
class TimedLaunch:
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

    def time(self, shots: Sequence[TimedLaunch], timeout: float) -> list[float]:
        """Each shot's milliseconds. Raises `RunTimeout` if they take more than `timeout` seconds apiece."""

    def first_launch(self, launch: Callable[[], None], timeout: float) -> float:
        """Launch and wait; a rough time in milliseconds."""

    def close(self) -> None:
        """Give back all memory."""


def host_bytes(address: int, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)
