"""The plain data that describes a launch to a timing worker, and the interface of the device that runs it."""

import ctypes
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from smarttune.core.backend import Binary, Outlines
from smarttune.core.checks import Tolerance
from smarttune.core.host import Environment

Grid = tuple[int, int, int]
# A range of bytes, as a start and an exclusive end.
Span = tuple[int, int]
# How a launch is timed. Only with "host gaps" may it wait for the GPU, and the time that the GPU then idles counts.
Method = Literal["CUDA graph", "GPU events", "GPU events with host gaps", "wall clock"]


@dataclass(frozen=True)
class MissingBinary:
    """What a compile worker needs to build the binary of a launch. The kernel and its specialisation are pickled."""

    kernel: bytes
    specialisation: bytes
    # The kernel's module and qualified name.
    place: tuple[str, str]
    signature: dict[str, Any]


@dataclass
class Unready(Exception):
    """The signal that a function's call lacks something that only the caller can provide."""

    missing: Mapping[str, MissingBinary] = field(default_factory=dict)
    returned: Outlines = field(default_factory=dict)
    # A namespace of `torch.ops` in which the worker lacks an operator.
    lacks_operators: str = ""
    # Modules that the call has imported, and that must get the program's state before it does.
    lacks_state_of: tuple[str, ...] = ()
    # Why only the caller's process can make the call.
    needs_caller: str = ""
    # The call has ruined the worker's context.
    has_ruined_context: bool = False
    # A tensor of the unfinished call lives on, as in a library's cache, with values that no kernel has computed.
    has_left_garbage: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Unready, (), vars(self)

    @property
    def ends_batch(self) -> bool:
        """Missing binaries concern one config. Whatever else the call lacks, the next config's would lack too."""
        return any(value for name, value in vars(self).items() if name != "missing")


class FunctionFailed(Exception):
    """The error of a user's function, as text with its traceback. The error itself is the cause."""


@dataclass(frozen=True)
class Observed:
    """What a checked call of a function has shown."""

    returned: Outlines = field(default_factory=dict)
    # The addresses of the tensors that a kernel or a torch operation may have written.
    written: frozenset[int] = frozenset()
    # The coarsest float type among its tensors.
    precision: str = "float64"
    reads_on_host: bool = False
    # The function in the state in which the call has left it.
    instance: Any = None
    # The `Roundings` of the call.
    roundings: Any = None


@dataclass(frozen=True)
class FileSource:
    """A region's content, stored in a file."""

    path: str
    size: int


@dataclass(frozen=True)
class DeviceSource:
    """Bytes in the caller's memory. Another process reaches them through the IPC handle of their allocation."""

    address: int
    handle: bytes = b""
    offset: int = 0


Source = FileSource | DeviceSource


@dataclass(frozen=True)
class Fill:
    """A range of a region's bytes, and the pattern that is repeated to fill it."""

    span: Span
    pattern: FileSource


# What a region holds before a launch. Zeros follow a file that is shorter than the region. Fills lie over the original.
Content = Source | tuple[Fill, ...] | Literal["zeros", "poison"]
# No kernel stores this byte pattern by chance: it is -2.6e36 as a float32.
POISON = 0xFB
_FLOAT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
INTEGER_BYTES = {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}


def item_bytes(dtype: str) -> int:
    """The size of the units in which a dtype is compared. Whatever is no known float is compared byte by byte."""
    return _FLOAT_BYTES.get(dtype, 1)


@dataclass(frozen=True)
class View:
    """A tensor's shape and strides, which a user's function needs and a Triton kernel does not."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # In bytes, from its first element to the end of its last.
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
    # The bytes that the arguments' views cover, from the first to the last.
    shown: Span
    # Pinned host memory that a GPU kernel reaches across the bus.
    on_host: bool = False
    # Offsets at which the region holds addresses.
    addresses: tuple[tuple[int, Address], ...] = ()
    # Launches use the caller's own memory, which is restored afterwards.
    in_place: bool = False

    @property
    def is_returned(self) -> bool:
        """Whether the region takes a copy of a tensor that a function returns."""
        return self.source == "poison"


@dataclass(frozen=True)
class Output:
    """A run of elements of one dtype in a region. It is compared if a launch changes the region."""

    name: str
    start: Pointer
    count: int
    # A byte for each element, zero for those that are left out, as in the gaps of a strided tensor.
    mask: Source | None = None
    # The user's tolerance, which replaces the built-in rule.
    tolerance: Tolerance | None = None

    @property
    def region(self) -> int:
        assert self.start.region is not None
        return self.start.region

    @property
    def size(self) -> int:
        return self.count * item_bytes(self.start.dtype)


@dataclass(frozen=True)
class Problem:
    """The memory, checks and device that all launches of one search share."""

    id: str
    # The search that it belongs to. A search plans its problem again if a workspace grows.
    search: str
    regions: tuple[Region, ...]
    # Everything in the regions, split by dtype.
    contents: tuple[Output, ...]
    # These are compared between configs, with known values, and by a user's function in the caller's process.
    outputs: tuple[Output, ...]
    expected: Mapping[Output, Source]
    reduced: tuple[Output, ...]
    is_checked: bool
    # The GPU's UUID, or None for the interpreter.
    gpu: bytes | None
    # Launch in the caller's process, and not in a worker.
    in_caller: bool
    timer: str
    # Whether some launch is a user's function.
    has_functions: bool
    environment: Environment
    # For a function that launches kernels: what makes it callable on the copies, given the address of each `Pointer`.
    load_function: "Callable[[Device, Callable[[Pointer], int]], TunedFunction] | None" = None
    # The shapes that `expected` has for what that function returns.
    expected_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class RandomInputs:
    """Random values in place of inputs that hide errors, with how outputs are checked on them."""

    id: str
    # By region.
    fills: Mapping[int, tuple[Fill, ...]]
    # These take the place of the problem's.
    outputs: tuple[Output, ...] = ()
    expected: Mapping[Output, Source] = field(default_factory=dict)
    reduced: tuple[Output, ...] = ()


@dataclass(frozen=True)
class Launch:
    """One config's launch: its binary, its grid and its arguments."""

    key: str
    binary: Binary
    grid: Grid
    # A pickled dict of all arguments, with `Pointer` and `Address` for tensors and addresses.
    arguments: bytes
    # The region of each tensor that the compiled kernel takes, in order.
    regions: tuple[int | None, ...]
    # Regions whose content a hook has changed.
    patches: tuple[tuple[int, FileSource], ...] = ()
    # The pickled kernel for the interpreter, or a user's function that loads the binary.
    code: bytes = b""
    # Whether this is the winner of another implementation, whose outputs stand in for `expected`.
    is_other_winner: bool = False
    # For a reference config: whether `expected` has confirmed all that it writes, on the call's own inputs.
    is_confirmed: bool = False
    # For the problem's function, whose `arguments` are a pickled config: the binaries of its kernels, by name.
    kernels: Mapping[str, Binary] | None = None
    # Only a trial's first call may end with `Unready`.
    is_first_call: bool = False
    # What happens at a kernel that is not among those. A call that goes on dry finds the next ones too.
    if_missing: Literal["compile", "stop", "go on dry"] = "compile"

    @property
    def is_function(self) -> bool:
        """Whether it is a call of a user's code, and no launch of one Triton binary."""
        return self.binary.artifact is not None or self.kernels is not None


class OutOfBounds(Exception):
    """The error of a launch that changed memory which it may not write."""

    def __init__(self, where: str) -> None:
        super().__init__(f"wrote out of bounds, {where}; check the offsets and masks of its stores")


def is_descriptor(value: object) -> bool:
    return type(value).__name__.startswith("TensorDescriptor") and hasattr(value, "block_shape")


def map_leaves(value: Any, convert: Callable[[Any, str], Any], name: str) -> Any:
    """Rebuild an argument with `convert(leaf, leaf's name)` for whatever is inside its tuples and descriptors."""
    if isinstance(value, tuple):
        items = [map_leaves(item, convert, f"{name}[{index}]") for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_descriptor(value):
        duplicate = object.__new__(type(value))
        vars(duplicate).update(vars(value), base=convert(value.base, name))
        duplicate.shape = list(value.shape)
        duplicate.strides = list(value.strides)
        duplicate.block_shape = list(value.block_shape)
        return duplicate
    return convert(value, name)


@dataclass(frozen=True)
class Memory:
    """An address and a dtype, which Triton accepts in place of a tensor."""

    address: int
    dtype: str = "uint8"
    view: View | None = None

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True)
class TimedLaunch:
    """A launch to time, with the untimed work that must come before it."""

    prepare: Callable[[], None]
    launch: Callable[[], None]
    method: Method = "GPU events"
    # The share of the memory that it uses which it writes.
    written_share: float = 1.0


class TunedFunction(Protocol):
    """A user's function that launches kernels, with its arguments on the copies."""

    def call(
        self, launch: Launch, returned: Mapping[str, Memory], timeout: float, earlier: Observed | None
    ) -> Observed:
        """Call it under watch, and copy what it returns to the named regions. Raises `Unready`.

        It starts from the caller's state, or goes on from an `earlier` call.
        """

    def for_timing(self, launch: Launch, observed: Observed, timeout: float) -> tuple[Callable[[], None], Method]: ...

    def close(self) -> Collection[int]:
        """Gives the addresses of the copies that the user's code still holds."""


class Device(Protocol):
    """The memory and timer of a GPU, or of Triton's interpreter. Addresses are plain integers."""

    def allocate(self, size: int, *, on_host: bool = False) -> int:
        """Raises `MemoryError` if there is no room."""

    def free(self, address: int) -> None: ...

    def abandon(self, address: int) -> None:
        """Never free the allocation that holds the address."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def load(self, target: int, source: Source, size: int) -> None: ...

    def changed_ranges(self, pairs: Sequence[tuple[int, int, int]]) -> list[Span | None]:
        """The bytes in which the memory at two addresses differs, from the first to the last."""

    def synchronize(self) -> None: ...

    def kernel_of(self, binary: Binary) -> Any:
        """The binary as Triton's `CompiledKernel`. It stays loaded until `close`."""

    def bind(self, launch: Launch, arguments: dict[str, Any]) -> Callable[[], None]:
        """A function that launches once."""

    def time(self, launches: Sequence[TimedLaunch], timeout: float) -> list[float]:
        """Each launch's milliseconds. Raises `RunTimeout` if one takes more than `timeout` seconds."""

    def first_launch(self, launch: Callable[[], None], timeout: float) -> float:
        """Launch, wait, and return a rough time in milliseconds."""

    def close(self) -> None:
        """Free all memory."""


def host_bytes(address: int, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)
