"""Clearing the L2 cache before a timed launch, so that the launch costs what it would in a series over new inputs.

In such a series, a launch finds the cache full of the lines of the launches before it. It must write back the dirty
ones as it evicts them, and leaves its own output for the next launch to write back. So the flush writes the same share
of its lines as the launch does, and only reads the others.

A flush that wrote every line would charge a kernel that only reads for up to 13 us of write-backs on an H100, and loads
with `evict_first` would gain up to 16% by avoiding them. One that only read would never charge for the output.
"""

import triton
import triton.language as tl

from smarttune.bench.launch import Memory

# The 32-bit words that one program reads or writes.
WORDS = 2048
# The written share is counted in so many parts.
PARTS = 256


@triton.jit(do_not_specialize=["written_parts"])
def _flush(
    buffer: tl.tensor,
    unused_1: tl.tensor,
    unused_2: tl.tensor,
    unused_3: tl.tensor,
    unused_4: tl.tensor,
    written_parts: tl.int64,
    unused_5: tl.float32,
    unused_6: tl.float32,
    WORDS: tl.constexpr,
    PARTS: tl.constexpr,
    UNUSED_7: tl.constexpr,
    UNUSED_8: tl.constexpr,
) -> None:
    """It has the comparison kernel's signature, because Triton 3.6 spends 0.35 s in gcc on each signature."""
    words = buffer + tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    # This spreads the programs that write evenly among those that read.
    if tl.program_id(0) * written_parts % PARTS < written_parts:
        tl.store(words, 0)
    else:
        # The store keeps the compiler from removing the load. A word meets its condition at most once.
        tl.store(words, 0, tl.load(words) == 1)


def flush_arguments(address: int, written_share: float) -> tuple[object, ...]:
    return *[Memory(address, "int32")] * 5, round(PARTS * written_share), 0.0, 0.0, WORDS, PARTS, 0, 0


def compile_flush() -> None:
    _flush.run(*flush_arguments(0, 1.0), grid=(1,), warmup=True)


class Flush:
    """A buffer, and the passes over it on Triton's current stream. An empty buffer flushes nothing."""

    def __init__(self, address: int, size: int) -> None:
        """It makes a first pass, since loading the kernel may wait for the GPU, which a timed launch must not."""
        self.address = address
        self.size = size
        if size:
            grid = size // (4 * WORDS), 1, 1
            # A launch of the binary takes the host 6 us, and one of the jit function 14 us.
            self._launch = _flush.run(*flush_arguments(address, 1.0), grid=grid, warmup=False)[grid]

    def __call__(self, written_share: float) -> None:
        if self.size:
            self._launch(*flush_arguments(self.address, written_share))
