"""The space of a code generator: dozens of parameters, of which few matter, and many ways to write one config."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from smarttune.core.config import Config
from smarttune.search.space import Axis, Point, Space

# A random config has about so many minor parameters that differ from a seed's. With more, most would be slow.
MINOR_CHANGES = 1.0
# It gives each thread at most so many elements of its tile. More spill, and take very long to compile.
MAX_TILE_PER_THREAD = 256
_WARP_SIZE = 32


class SeededSpace(Space):
    """A space that is sampled around some configs which are known to be sound, and whose configs have normal forms."""

    def __init__(
        self,
        axes: Sequence[Axis],
        seeds: Sequence[Config],
        normalise: Callable[[Config], Config | None],
        joint_steps: Sequence[Config] = (),
    ) -> None:
        """The axes must have the seeds' values. `normalise` gives None for a config that may not be tried.

        Each of `joint_steps` has values for several parameters, and setting them all leads to one more neighbour.
        """
        self._joint_steps = joint_steps
        self._normalise, self._normal_forms = normalise, dict[Point, Point | None]()
        self._seeds = np.array([[axis.index(seed[axis.name]) for axis in axes] for seed in seeds], dtype=np.intp)
        super().__init__(axes, None)

    def normalised(self, point: Point) -> Point | None:
        if point not in self._normal_forms:
            config = self._normalise(self.config(point))
            self._normal_forms[point] = None if config is None else self.point(config)
        return self._normal_forms[point]

    def find(self, config: Mapping[str, object]) -> Config | None:
        point = self.point(config)
        return self.config(point) if point is not None and self.normalised(point) == point else None

    def sample(self, rng: np.random.Generator, count: int, max_draws: int = 20_000) -> list[Point]:
        """The major parameters are uniformly random, and the minor ones mostly a seed's."""
        shape, is_minor = (min(4 * count, max_draws), len(self.axes)), np.array([axis.is_minor for axis in self.axes])
        stays = is_minor & (rng.random(shape) > MINOR_CHANGES / max(is_minor.sum(), 1))
        seeds = self._seeds[rng.integers(len(self._seeds), size=shape[0])]
        drawn = np.where(stays, seeds, rng.integers([len(axis) for axis in self.axes], size=shape))
        fitting = filter(self._has_modest_tile, map(tuple, drawn.tolist()))
        return list(dict.fromkeys([*fitting, *map(tuple, self._seeds.tolist())]))[:count]

    def neighbours(self, point: Point) -> list[Point]:
        return self._others(point, [*super().neighbours(point), *self.joint_neighbours(point)])

    def joint_neighbours(self, point: Point) -> list[Point]:
        jointly = (self.point(self.config(point) | step) for step in self._joint_steps)
        return self._others(point, filter(None, jointly))

    def in_step(self, point: Point, places: Sequence[int]) -> list[Point]:
        return self._others(point, super().in_step(point, places))

    def _others(self, point: Point, near: Iterable[Point]) -> list[Point]:
        return [each for each in dict.fromkeys(map(self.normalised, near)) if each is not None and each != point]

    def _has_modest_tile(self, point: Point) -> bool:
        values = [(axis, axis.values[at]) for axis, at in zip(self.axes, point, strict=True)]
        sizes = sorted([1, 1, *(value for axis, value in values if axis.is_size)])
        warps = next((value for axis, value in values if axis.name == "num_warps"), 4)
        return bool(sizes[-1] * sizes[-2] <= MAX_TILE_PER_THREAD * warps * _WARP_SIZE)
