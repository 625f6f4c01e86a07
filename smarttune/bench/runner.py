"""The copies that trials run on, and launching a config on them from the memory as the caller left it."""

import contextlib
import ctypes
import functools
import pickle
import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from smarttune.bench.compare import coarsest
from smarttune.bench.launch import (
    INTEGER_BYTES,
    POISON,
    Address,
    Content,
    Device,
    FileSource,
    Fill,
    Launch,
    Memory,
    Observed,
    OutOfBounds,
    Output,
    Pointer,
    Problem,
    Region,
    Span,
    TimedLaunch,
    View,
    item_bytes,
    map_leaves,
)
from smarttune.bench.roundings import UNKNOWN, Found, Roundings

# Each copy has this many guard bytes on either side. They reveal a write just out of bounds, which a GPU ignores.
GUARD_BYTES = 1 << 18
ALIGNMENT = 4096
# A sample of an output has three runs of so many elements.
SAMPLE_ELEMENTS = 256


def allocate_anywhere(device: Device, size: int) -> int:
    try:
        return device.allocate(size)
    except MemoryError:
        return device.allocate(size, on_host=True)


class Copy:
    """A region's working memory, at `address`, and its content before a launch, at `initial`.

    A region that is `in_place` works in the caller's own memory. It has no guards, and no backup until `protect`.
    """

    def __init__(self, device: Device, region: Region, index: int) -> None:
        in_place = region.in_place
        self.region = region
        self._device = device
        self._in_place = in_place
        self.guard = 0 if in_place else GUARD_BYTES
        # These bytes read as small finite numbers in every float type, and differ from one region to the next.
        self._guard_byte = 0x81 + index % 24
        self.address = region.address if in_place else self._allocate(on_host=region.on_host)
        self._original: int | None = None
        self._variant: tuple[Content, int] | None = None
        self.content: Content = region.source
        self.initial = self.address
        self._locate: Callable[[Address], int] | None = None

    def fill(self, locate: Callable[[Address], int]) -> None:
        """Load the content. `locate` translates the addresses that the region holds into those of the copies."""
        if not self._in_place:
            self._locate = locate
            self.initial = self._original = self._load(self._allocate(), self.region.source)
            self.restore(self._whole)

    def protect(self) -> None:
        if self._original is None:
            backup = self._allocate()
            self._device.copy(backup, self.address, self.region.size)
            self.initial = self._original = backup

    def use(self, content: Content) -> None:
        """Make `content` what the region holds before a launch."""
        if content == self.content:
            return
        self.protect()
        assert self._original is not None
        if content != self.region.source and (self._variant is None or self._variant[0] != content):
            self._variant = content, self._load(self._variant[1] if self._variant else self._allocate(), content)
        self.initial = self._variant[1] if self._variant and content != self.region.source else self._original
        self.content = content
        self.restore(self._whole)

    @property
    def original(self) -> int:
        return self._original or self.address

    def restore(self, span: Span | None) -> None:
        if span is not None and self.initial != self.address:
            self._device.copy(self.address + span[0], self.initial + span[0], span[1] - span[0])

    def put_back(self) -> None:
        """Leave the original content in the working memory."""
        self.use(self.region.source)
        self.restore(self._whole)

    @property
    def _whole(self) -> Span:
        return -self.guard, self.region.size + self.guard

    def _allocate(self, *, on_host: bool = False) -> int:
        size = self.region.size + 2 * self.guard + ALIGNMENT
        device = self._device
        start = allocate_anywhere(device, size) if self._in_place else device.allocate(size, on_host=on_host)
        address = start + self.guard
        return address + (self.region.address - address) % ALIGNMENT

    def _load(self, address: int, content: Content) -> int:
        device = self._device
        size = self.region.size
        if isinstance(content, tuple):
            device.copy(address - self.guard, self.original - self.guard, size + 2 * self.guard)
            for fill in content:
                self._repeat(address, fill)
            return address
        if self.guard:
            device.fill(address - self.guard, self._guard_byte, self.guard)
            device.fill(address + size, self._guard_byte, self.guard)
        given = 0 if isinstance(content, str) else content.size if isinstance(content, FileSource) else size
        if given < size:
            device.fill(address + given, POISON if content == "poison" else 0, size - given)
        if isinstance(content, str) or not given:
            return address
        device.load(address, content, given)
        if self._locate is not None and self.region.addresses:
            words = (ctypes.c_uint64 * len(self.region.addresses))()
            for index, (offset, target) in enumerate(self.region.addresses):
                words[index] = self._locate(target)
                device.copy(address + offset, ctypes.addressof(words) + 8 * index, 8)
            device.synchronize()
        return address

    def _repeat(self, address: int, fill: Fill) -> None:
        start = address + fill.span[0]
        size = fill.span[1] - fill.span[0]
        done = min(fill.pattern.size, size)
        self._device.load(start, fill.pattern, done)
        while done < size:
            self._device.copy(start + done, start, min(done, size - done))
            done *= 2


def load_function(load: Callable[[Any], Any], artifact: bytes) -> Callable[..., Any]:
    function: Callable[..., Any] = load(pickle.loads(artifact))
    if not callable(function):
        raise TypeError(f"load must give the function that launches, and gave {function!r}")
    return function


class _UserFunctions:
    """The launch functions that come from a user's compiler. Each is loaded once."""

    def __init__(self, *, on_gpu: bool, can_abandon: bool) -> None:
        self._on_gpu = on_gpu
        self._can_abandon = can_abandon
        self._loaded: dict[str, Callable[..., Any]] = {}

    def bind(self, launch: Launch, arguments: dict[str, Any], timeout: float) -> Callable[[], None]:
        if launch.key not in self._loaded:
            self._loaded[launch.key] = load_function(pickle.loads(launch.code), launch.binary.artifact or b"")
        values = [map_leaves(value, self._as_tensor, name) for name, value in arguments.items()]
        call = functools.partial(self._loaded[launch.key], *values)
        return functools.partial(_call_or_die, call, timeout) if self._can_abandon else call

    def close(self) -> None:
        if self._loaded and self._on_gpu:
            import torch

            self._loaded.clear()
            torch.cuda.empty_cache()

    def _as_tensor(self, leaf: object, name: str) -> object:
        from smarttune.bench.tensors import tensor_at  # It imports torch, which most timing workers do without.

        if not isinstance(leaf, Memory) or leaf.view is None:
            return leaf
        return tensor_at(leaf.address, leaf.dtype, leaf.view, on_gpu=self._on_gpu and not leaf.view.on_host)


def _call_or_die(call: Callable[[], Any], timeout: float) -> None:
    with dying_after(timeout):
        call()


@contextlib.contextmanager
def dying_after(seconds: float) -> Iterator[None]:
    """A Python signal handler cannot interrupt hung native code, so the alarm's default action ends the worker.

    With 0 seconds there is no limit, even inside another such context.
    """
    if seconds:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    left, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0 if seconds else left)


@dataclass(frozen=True)
class Run:
    """A launch that has run once, and can be repeated."""

    launch: Launch
    call: Callable[[], None]
    ms: float
    # The bytes that it changed, by region.
    changes: dict[int, Span]
    timeout: float
    observed: Observed


class Runner:
    """The owner of one search's copies, which launches configs on them."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self.device = device
        self.copies = [Copy(device, region, index) for index, region in enumerate(problem.regions)]
        for copy in self.copies:
            copy.fill(self._locate)
        self._functions = _UserFunctions(on_gpu=problem.gpu is not None, can_abandon=not problem.in_caller)
        self._function = problem.load_function and problem.load_function(device, self._address_of)
        self._returned = {
            each.name: Memory(
                self._address_of(each.start), each.start.dtype, View((each.count,), (1,), each.size, False)
            )
            for each in problem.contents
            if problem.regions[each.region].is_returned
        }
        # Regions that held the answer before any launch. They start from zeros, for launches that do not read them.
        self.cleared: set[int] = set()
        # By region, the random values that launches start from at present.
        self.fills: Mapping[int, tuple[Fill, ...]] = {}

    def run(self, launch: Launch, timeout: float) -> Run:
        """Restore the copies, launch once, and find what has changed. Raises `OutOfBounds` or `Unready`."""
        written = self.regions(launch, "writes")
        for index in written:
            self.copies[index].protect()
        self.reset(launch)
        if (function := self._function) is None:
            call = self._bind(launch, timeout)
            observed = Observed()
            ms = self.device.first_launch(call, timeout)
        else:
            began = time.perf_counter()
            observed = function.call(launch, self._returned, timeout, None)
            ms = (time.perf_counter() - began) * 1e3
            binary = replace(launch.binary, precision=coarsest(launch.binary.precision, observed.precision))
            launch = replace(launch, binary=binary, is_first_call=False, if_missing="compile")

            def call() -> None:
                function.call(launch, self._returned, timeout, observed)

        changes = self.changes()
        own_sizes = {index: source.size for index, source in launch.patches}
        for index, (start, end) in changes.items():
            region = self.copies[index].region
            size = own_sizes.get(index, region.size)
            if index not in written:
                raise OutOfBounds(f"into {region.name}, which the kernel only reads")
            if start < 0 or end > size:
                where = f"{-start} bytes before" if start < 0 else f"{end - size} bytes past"
                raise OutOfBounds(f"up to {where} the memory of {region.name}")
        return Run(launch, call, ms, changes, timeout, observed)

    def reset(self, launch: Launch) -> None:
        self._use_contents(launch)
        for index, span in self.changes().items():
            self.copies[index].restore(span)

    def changes(self) -> dict[int, Span]:
        """By region, the bytes that differ from the initial content. They exceed the region if a guard was hit."""
        backed = {index: copy for index, copy in enumerate(self.copies) if copy.initial != copy.address}
        pairs = [(c.address - c.guard, c.initial - c.guard, c.region.size + 2 * c.guard) for c in backed.values()]
        spans = zip(backed.items(), self.device.changed_ranges(pairs), strict=True)
        return {index: (span[0] - copy.guard, span[1] - copy.guard) for (index, copy), span in spans if span}

    def run_again(self, run: Run) -> None:
        """Repeat a run cheaply. Nothing else may have been launched or changed since."""
        for index, span in run.changes.items():
            self.copies[index].restore(span)
        self.device.first_launch(run.call, run.timeout)

    def timed(self, run: Run, all_runs: Sequence[Run]) -> TimedLaunch:
        """A launch for the timer. It first restores whatever it may read and any of `all_runs` has changed."""
        spans = {}
        for index in self.regions(run.launch, "reads"):
            found = [other.changes[index] for other in all_runs if index in other.changes]
            if found:
                spans[index] = min(start for start, _ in found), max(end for _, end in found)

        def prepare() -> None:
            self._use_contents(run.launch)
            for index, span in spans.items():
                self.copies[index].restore(span)

        if self._function is None:
            return TimedLaunch(prepare, run.call, written_share=self._written_share(run))
        prepare()
        call, method = self._function.for_timing(run.launch, run.observed, run.timeout)
        return TimedLaunch(prepare, call, method, self._written_share(run))

    def _written_share(self, run: Run) -> float:
        read = {index: self.copies[index].region.shown for index in self.regions(run.launch, "reads")}
        written = sum(end - start for start, end in run.changes.values())
        used = sum(end - start for start, end in (run.changes | read).values())
        return written / max(used, written, 1)

    def regions(self, launch: Launch, use: Literal["reads", "writes"]) -> set[int]:
        """The regions that the launch may read, or may write."""
        flags = getattr(launch.binary.access, use, ())
        if launch.binary.access is None or len(flags) != len(launch.regions):
            return {at for at, copy in enumerate(self.copies) if use == "writes" or not copy.region.is_returned}
        return {region for region, flag in zip(launch.regions, flags, strict=True) if flag and region is not None}

    def regions_at(self, addresses: Collection[int]) -> set[int]:
        spans = ((copy.address, copy.address + copy.region.size) for copy in self.copies)
        return {index for index, (start, end) in enumerate(spans) if any(start <= at < end for at in addresses)}

    def roundings(self, run: Run) -> Callable[[int], set[str]]:
        """A function that gives, for a region, the types to which the run has rounded its values."""
        launch = run.launch
        record = run.observed.roundings or Roundings()
        if not launch.is_function:
            addresses = [0 if index is None else self.copies[index].address for index in launch.regions]
            record.note_kernel(launch.binary, [(address, Found(address, "")) for address in addresses])

        @functools.cache
        def types_in(index: int) -> set[str]:
            types = record.types_in(lambda at: index in self.regions_at([at]), lambda at: bool(self.regions_at([at])))
            return types | {launch.binary.precision} if UNKNOWN in types else types

        return types_in

    def read(self, output: Output) -> bytes:
        return self._read([(self.copies[output.region].address + output.start.offset, output.size)])

    def sample(self, output: Output, changed: Span) -> bytes:
        """Some of an output's elements, from the start, the middle and the end of the bytes that have changed."""
        size = INTEGER_BYTES.get(output.start.dtype) or item_bytes(output.start.dtype)
        first = max(changed[0] - output.start.offset, 0) // size
        end = -(-min(changed[1] - output.start.offset, output.size) // size)
        count = min(max(end - first, 0), SAMPLE_ELEMENTS)
        starts = dict.fromkeys([first, (first + end - count) // 2, end - count] if count else [])
        address = self.copies[output.region].address + output.start.offset
        return self._read([(address + start * size, count * size) for start in starts])

    def _read(self, pieces: Sequence[tuple[int, int]]) -> bytes:
        """The bytes at these addresses, with these sizes."""
        content = np.empty(sum(size for _, size in pieces), np.uint8)
        offset = 0
        for address, size in pieces:
            self.device.copy(content.ctypes.data + offset, address, size)
            offset += size
        self.device.synchronize()
        return content.tobytes()

    def snapshot(self, index: int) -> int:
        """A new allocation with what the region holds now."""
        copy = self.copies[index]
        address = allocate_anywhere(self.device, copy.region.size)
        self.device.copy(address, copy.address, copy.region.size)
        return address

    @contextlib.contextmanager
    def snapshots(self, regions: Collection[int]) -> Iterator[dict[int, int]]:
        """The address of a temporary snapshot of each region."""
        found: dict[int, int] = {}
        try:
            for index in regions:
                found[index] = self.snapshot(index)
            yield found
        finally:
            for address in found.values():
                self.device.free(address)

    def put_back(self) -> None:
        """Restore the original content of all regions."""
        for copy in self.copies:
            copy.put_back()
        self.device.synchronize()

    def close(self) -> None:
        self._functions.close()
        if self._function is not None:
            for index in self.regions_at(self._function.close()):
                if not self.copies[index].region.in_place:
                    self.device.abandon(self.copies[index].address)
        self.device.close()

    def _bind(self, launch: Launch, timeout: float) -> Callable[[], None]:
        packed = pickle.loads(launch.arguments)
        arguments = {name: map_leaves(value, self._resolve, name) for name, value in packed.items()}
        if launch.is_function:
            return self._functions.bind(launch, arguments, timeout)
        return self.device.bind(launch, arguments)

    def _use_contents(self, launch: Launch) -> None:
        patches = dict(launch.patches)
        # What a user's function reads is not known. We assume that it does not read the cleared regions.
        cleared = self.cleared if launch.is_function else self.cleared - self.regions(launch, "reads")
        for index, copy in enumerate(self.copies):
            usual: Content = "zeros" if index in cleared else copy.region.source
            copy.use(patches.get(index) or self.fills.get(index) or usual)

    def _locate(self, address: Address) -> int:
        return self.copies[address.region].address + address.offset

    def _address_of(self, pointer: Pointer) -> int:
        return 0 if pointer.region is None else self._locate(Address(pointer.region, pointer.offset))

    def _resolve(self, leaf: object, name: str) -> object:
        if isinstance(leaf, Pointer):
            return Memory(self._address_of(leaf), leaf.dtype, leaf.view)
        return self._locate(leaf) if isinstance(leaf, Address) else leaf
