"""The configs of FlexAttention's kernels: those that a search may try, and those that it starts with.

A program keeps an outer tile of queries, and loops over inner tiles of keys. The backward kernel also has programs that
do the reverse.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from smarttune.bench.machine import Machine
from smarttune.core.config import Config, config_key
from smarttune.integrations.flex_hooks import BACKWARD, DECODING, FORWARD, Attention
from smarttune.search.space import Space

# Inductor drops its bounds checks for lengths that are multiples of 128, so no tile may be larger.
TILES = (16, 32, 64, 128)
WARPS = (2, 4, 8)
STAGES = (1, 2, 3, 4, 5)
# Tensor cores give each warp so many rows of an outer tile, and take up to the second number at once.
ROWS_PER_WARP = 16
FULL_ROWS = 64
# The warps, inner tiles and stages that a search starts with.
FIRST_WARPS = (4, 8)
FIRST_TILES = {FORWARD: (128, 64, 32), BACKWARD: (64, 32), DECODING: (128, 64)}
FIRST_STAGES = {FORWARD: (3, 2), BACKWARD: (3,), DECODING: (3, 2)}


class _Loop(NamedTuple):
    """The names of a loop's tiles, and for each row of the outer one, the elements that it accumulates and reads."""

    outer: str
    inner: str
    accumulated: int
    read: int


class _Footprint:
    """Estimates of what a kernel's configs need. The user's own options count as part of each config."""

    def __init__(self, kernel: Attention) -> None:
        self._kernel = kernel
        self._target = Machine.default().target
        keys, values = (kernel.options[f"{side}_HEAD_DIM_ROUNDED"] for side in ("QK", "V"))
        self._both = both = keys + values
        backward = [_Loop("BLOCK_N1", "BLOCK_M1", both, both), _Loop("BLOCK_M2", "BLOCK_N2", keys, both)]
        self.loops = backward if kernel.kind == BACKWARD else [_Loop("BLOCK_M", "BLOCK_N", values, keys)]

    def registers(self, warps: int) -> int:
        """The most that a program can have."""
        return (self._target.max_registers + 1) * self._target.warp_size * warps

    def spills(self, tuned: Config) -> bool:
        """Whether its accumulators fill the registers. Such a config is slow, and takes longest to compile."""
        config = {**self._kernel.options, **tuned}
        return any(config[each.outer] * each.accumulated >= self.registers(config["num_warps"]) for each in self.loops)

    def pressure(self, tuned: Config) -> float:
        """The share of the registers that accumulators and scores take, or half of an inner tile if that is more."""
        config = {**self._kernel.options, **tuned}
        held = (
            max(config[each.outer] * (each.accumulated + config[each.inner]), config[each.inner] * self._both / 2)
            for each in self.loops
        )
        return float(max(held) / self.registers(config["num_warps"]))

    def most_stages(self, tuned: Config) -> int:
        """So many inner tiles fit into shared memory beside the outer one."""
        config = {**self._kernel.options, **tuned}
        room = self._target.shared_limit // self._kernel.input_bytes
        return int(
            min((room - config[each.outer] * each.read) // (config[each.inner] * self._both) for each in self.loops)
        )


def _mask_block(kernel: Attention, tile: str) -> int:
    """The side of the mask's blocks that this tile must divide."""
    return int(kernel.options[f"SPARSE_{'Q' if tile.startswith('BLOCK_M') else 'KV'}_BLOCK_SIZE"])


def space_of(kernel: Attention, *, with_small_tiles: bool = False) -> Space:
    """Small tiles are those that only serve if nothing else fits the GPU."""
    footprint = _Footprint(kernel)
    outer = [each.outer for each in footprint.loops if each.outer in kernel.baseline and not with_small_tiles]

    def allows(tuned: Config) -> bool:
        is_small = any(tuned[name] < min(kernel.baseline[name] // 2, FULL_ROWS) for name in outer)
        if is_small and tuned not in kernel.inductors:
            return False
        # A tile that the user has set is Inductor's to check.
        if any(_mask_block(kernel, name) % size for name, size in tuned.items() if name.startswith("BLOCK_")):
            return False
        config = {**kernel.options, **tuned}
        if kernel.kind == BACKWARD and any(config[each.outer] % config[each.inner] for each in footprint.loops):
            return False
        return not footprint.spills(tuned) or tuned == kernel.baseline

    usual = {"num_warps": WARPS, "num_stages": STAGES}
    values = {
        name: sorted({*usual.get(name, TILES), *(each[name] for each in kernel.inductors)}) for name in kernel.baseline
    }
    return Space.of_values(values, allows).with_baseline(kernel.baseline)


def first_configs(kernel: Attention, space: Space) -> list[Config]:
    """About one round of compilations: the default, what suits the tensor cores, and Inductor's other tiles."""

    def with_stages(tiles: Config, stages: int) -> Config | None:
        """With fewer stages if those do not fit, and with smaller inner tiles if not even one does."""
        inner = [each.inner for each in footprint.loops if each.inner in tiles]
        while (
            inner and footprint.most_stages(tiles) < 1 and tiles[name := max(inner, key=tiles.__getitem__)] > TILES[0]
        ):
            tiles = {**tiles, name: tiles[name] // 2}
        wanted = {**tiles, "num_stages": max(min(stages, footprint.most_stages(tiles)), 1)}
        return space.find({name: wanted[name] for name in kernel.baseline})

    footprint = _Footprint(kernel)
    stages = FIRST_STAGES[kernel.kind]
    configs = [with_stages(tiles, each) for tiles in _suiting_tensor_cores(kernel, footprint) for each in stages]
    configs += [with_stages(each, stages[0]) for each in kernel.inductors]
    usual = footprint.pressure(kernel.baseline)
    likely = (each for each in configs if each and ((own := footprint.pressure(each)) < 1 or own <= usual))
    return list({config_key(each): each for each in (kernel.baseline, *likely)}.values())


def _suiting_tensor_cores(kernel: Attention, footprint: _Footprint) -> Iterator[Config]:
    """Each warp gets its rows of the outer tile, unless their accumulators would take over half of the registers."""
    for warps, *inner in itertools.product(FIRST_WARPS, *[FIRST_TILES[kernel.kind]] * len(footprint.loops)):
        config = {"num_warps": warps}
        for loop, size in zip(footprint.loops, inner, strict=True):
            config[loop.outer] = min(ROWS_PER_WARP * warps, footprint.registers(warps) // (2 * loop.accumulated))
            config[loop.inner] = size
        for name in config.keys() & kernel.baseline.keys() - {"num_warps"}:
            config[name] = min(config[name], (block := _mask_block(kernel, name)) & -block)
        yield {name: config.get(name, default) for name, default in kernel.baseline.items()}


def smaller_configs(kernel: Attention) -> Iterator[Config]:
    """Ever smaller configs than the default. Each has one stage less, or else a tile of half the size."""
    space = space_of(kernel, with_small_tiles=True)
    config: Config | None = kernel.baseline
    while config:
        tiles = sorted((name for name in config if name.startswith("BLOCK_")), key=config.__getitem__, reverse=True)
        changes = [{"num_stages": config["num_stages"] - 1}] if "num_stages" in config else []
        changes += [{name: config[name] // 2} for name in tiles]
        if config := next(filter(None, [space.find({**config, **change}) for change in changes]), None):
            yield config
