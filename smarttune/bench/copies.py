"""The memory that trial launches touch, and what it held before."""

import ctypes
from collections.abc import Callable

from smarttune.bench.launch import POISON, Address, Content, Device, FileSource, Fill, Region, Span

# Each copy has this many guard bytes on either side. They reveal a write just out of bounds, which a GPU ignores.
GUARD_BYTES = 1 << 18
ALIGNMENT = 4096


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
        self.region, self._device, self._in_place = region, device, in_place
        self._guard = 0 if in_place else GUARD_BYTES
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

    def changes(self) -> Span | None:
        """The bytes that differ from the initial content, as offsets. They exceed the region if a guard was hit."""
        if self.initial == self.address:
            return None
        guard = self._guard
        span = self._device.changed_range(self.address - guard, self.initial - guard, self.region.size + 2 * guard)
        return span and (span[0] - guard, span[1] - guard)

    def restore(self, span: Span | None) -> None:
        if span is not None and self.initial != self.address:
            self._device.copy(self.address + span[0], self.initial + span[0], span[1] - span[0])

    def put_back(self) -> None:
        """Leave the original content in the working memory."""
        self.use(self.region.source)
        self.restore(self._whole)

    @property
    def _whole(self) -> Span:
        return -self._guard, self.region.size + self._guard

    def _allocate(self, *, on_host: bool = False) -> int:
        size = self.region.size + 2 * self._guard + ALIGNMENT
        device = self._device
        start = allocate_anywhere(device, size) if self._in_place else device.allocate(size, on_host=on_host)
        address = start + self._guard
        return address + (self.region.address - address) % ALIGNMENT

    def _load(self, address: int, content: Content) -> int:
        device, size = self._device, self.region.size
        if isinstance(content, tuple):
            device.copy(address - self._guard, self.original - self._guard, size + 2 * self._guard)
            for fill in content:
                self._repeat(address, fill)
            return address
        if self._guard:
            device.fill(address - self._guard, self._guard_byte, self._guard)
            device.fill(address + size, self._guard_byte, self._guard)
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
        start, size = address + fill.span[0], fill.span[1] - fill.span[0]
        done = min(fill.pattern.size, size)
        self._device.load(start, fill.pattern, done)
        while done < size:
            self._device.copy(start + done, start, min(done, size - done))
            done *= 2
