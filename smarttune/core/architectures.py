"""The limits of the GPU architectures, and the occupancy that they leave a kernel."""

from dataclasses import dataclass

_KIB = 1024
# A multiprocessor has four register files, and each warp lives in one. A thread gets registers eight at a time.
_REGISTER_FILES = 4
_REGISTERS_PER_LANE = 512
_REGISTER_STEP = 8
# NVIDIA's driver takes some shared memory in each block, and rounds the block's total up.
_RESERVED_SHARED = _KIB
_SHARED_STEP = 128


@dataclass(frozen=True)
class Occupancy:
    """How much of a kernel one multiprocessor can hold at a time. AMD calls that a compute unit."""

    blocks: int
    warps: int
    max_warps: int
    # What leaves no room for one more block: "registers", "shared memory" or "blocks". Empty if the warps are full.
    limited_by: tuple[str, ...]


@dataclass(frozen=True)
class Architecture:
    """A kind of GPU, with the most shared memory for a block in bytes, and the limits of one multiprocessor."""

    backend: str
    arch: int | str
    warp_size: int
    shared_limit: int
    max_warps: int
    max_blocks: int

    def occupancy(self, num_warps: int, registers: int, shared_bytes: int) -> Occupancy:
        """An upper bound, since tensor memory, AMD's scalar registers and specialised warps are not counted."""
        warps_by_registers = _REGISTERS_PER_LANE // _rounded_up(max(registers, 1), _REGISTER_STEP) * _REGISTER_FILES
        reserved = _RESERVED_SHARED if self.backend == "cuda" else 0
        shared = _rounded_up(max(shared_bytes + reserved, 1), _SHARED_STEP)
        limits = {
            "registers": warps_by_registers // num_warps,
            "shared memory": (self.shared_limit + reserved) // shared,
            "blocks": self.max_blocks,
        }
        full = self.max_warps // num_warps
        blocks = min(full, *limits.values())
        limited_by = tuple(name for name, limit in limits.items() if limit == blocks < full)
        return Occupancy(blocks, blocks * num_warps, self.max_warps, limited_by)


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


ARCHITECTURES = {
    "sm_80": Architecture("cuda", 80, 32, 163 * _KIB, 64, 32),
    "sm_86": Architecture("cuda", 86, 32, 99 * _KIB, 48, 16),
    "sm_89": Architecture("cuda", 89, 32, 99 * _KIB, 48, 24),
    "sm_90": Architecture("cuda", 90, 32, 227 * _KIB, 64, 32),
    "sm_100": Architecture("cuda", 100, 32, 227 * _KIB, 64, 32),
    "sm_120": Architecture("cuda", 120, 32, 99 * _KIB, 48, 24),
    "gfx90a": Architecture("hip", "gfx90a", 64, 64 * _KIB, 32, 32),
    "gfx942": Architecture("hip", "gfx942", 64, 64 * _KIB, 32, 32),
    "gfx950": Architecture("hip", "gfx950", 64, 160 * _KIB, 32, 32),
}
