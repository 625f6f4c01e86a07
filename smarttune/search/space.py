"""The configs that may be tried. A point is one index into each parameter's values."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from smarttune.core.config import TRITON_OPTIONS, Config, LabelledConfig, Plain, plain, python_value
from smarttune.core.errors import InputError, describe
from smarttune.core.fingerprints import exact

Point = tuple[int, ...]
Constraint = Callable[[Config], object]

# Listing this many configs takes about 30 ms. Larger spaces are sampled.
MAX_LISTED = 10_000
# A longer list of configs is taken to be a product with a constraint.
MAX_WRITTEN = 1000
# Draws after which a constraint counts as too tight to sample.
MAX_DRAWS = 200_000
# A random config has about so many minor parameters that differ from a seed's. With more, most would be slow.
MINOR_CHANGES = 1.0
# It gives each thread at most so many elements of its tile. More spill, and take very long to compile.
MAX_TILE_PER_THREAD = 256
_WARP_SIZE = 32


class _Absent:
    """The value of a parameter in those configs of a list that leave it out."""

    def __repr__(self) -> str:
        return "(not set)"

    def __reduce__(self) -> str:
        return "ABSENT"


ABSENT = _Absent()


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Axis:
    """One parameter and its values: the numbers in rising order, followed by any others."""

    def __init__(self, name: str, values: Iterable[object]) -> None:
        distinct = {repr(exact(value)): value for value in map(python_value, values)}.values()
        numbers = sorted(filter(is_number, distinct))
        self.name = name
        self.values: tuple[Any, ...] = (*numbers, *(value for value in distinct if not is_number(value)))
        # A single value that is no number, as in `maxnreg=[64, 128, None]`, counts as the largest.
        self.ordered = len(self.values) - len(numbers) <= 1 or len(self.values) == 2
        # Whether it may be the length of a tile's side, and whether it seldom matters. A code generator knows better.
        self.is_size = name not in TRITON_OPTIONS and all(type(value) is int and value > 0 for value in self.values)
        self.is_minor = False
        # What each value is called in the store: its plain form, unless another value has the same.
        counts = Counter(repr(plain(value)) for value in self.values)
        self.labels: list[Plain] = [plain(v) if counts[repr(plain(v))] == 1 else exact(v) for v in self.values]
        self.has_ambiguous_values = len(counts) < len(self.values)
        forms = (*enumerate(map(exact, self.values)), *enumerate(self.labels))
        self._indices = {repr(form): index for index, form in forms}
        self._by_identity = {id(value): index for index, value in enumerate(self.values)}
        # The indices of the values, in the order in which they were given.
        self.as_given = [self._by_identity[id(value)] for value in distinct]

    def __len__(self) -> int:
        return len(self.values)

    def index(self, value: object) -> int | None:
        """The index of a value, which may be given in its plain form."""
        index = self._by_identity.get(id(value))
        return index if index is not None and self.values[index] is value else self._indices.get(repr(exact(value)))


class Space:
    """A set of configs: the product of the axes, or the `listed` points, less those that the constraint rejects."""

    def __init__(
        self, axes: Sequence[Axis], constraint: Constraint | None, listed: Sequence[Point] | None = None
    ) -> None:
        if constraint is not None and not callable(constraint):
            raise InputError(f"constraint must be a function of a config, got {constraint!r}")
        self.axes = tuple(axes)
        self.constraint = constraint
        self._ambiguous_axes = [axis for axis in axes if axis.has_ambiguous_values]
        self._sizes = [len(axis) for axis in axes]
        self._members: set[Point] | None = None
        self.is_list = listed is not None
        # The point that the user's baseline has, and whether the space had to be extended by it.
        self.baseline: Point | None = None
        self.is_extended = False
        # Every allowed point, or None for a space too large to list.
        self.points: list[Point] | None = None
        candidates: Iterable[Point] | None = listed
        product = math.prod(self._sizes)
        if listed is None and (product <= MAX_LISTED or (product <= MAX_DRAWS and self._is_sparse())):
            candidates = itertools.product(*map(range, self._sizes))
        if candidates is not None:
            self.points = list(filter(self.allows, dict.fromkeys(candidates)))
            self._members = set(self.points)
        self.examples = self.sample(np.random.default_rng(0), 8, MAX_DRAWS)
        if not self.examples:
            tried = f"all {len(listed or ()) or product}" if candidates is not None else f"{MAX_DRAWS} random"
            raise InputError(f"the space is empty: constraint rejects {tried} configs")

    @classmethod
    def of_values(cls, values: object, constraint: Constraint | None = None) -> "Space":
        if not isinstance(values, Mapping):
            raise InputError(f"space must map parameter names to lists of values, got {type(values).__name__}")
        if not values:
            raise InputError("space is empty: give at least one parameter and its values")
        axes = []
        for name, choices in values.items():
            if not isinstance(name, str):
                raise InputError(f"the names in space must be strings, got {name!r}")
            if isinstance(choices, str | bytes | Mapping) or not isinstance(choices, Iterable):
                raise InputError(f"space[{name!r}] must be a list of values, got {choices!r}")
            axes.append(Axis(name, choices))
            if not axes[-1].values:
                raise InputError(f"space[{name!r}] is empty: give at least one value")
        return cls(axes, constraint)

    @classmethod
    def of_configs(cls, configs: Sequence[Config], constraint: Constraint | None = None) -> "Space":
        if not configs:
            raise InputError("configs is empty: give at least one triton.Config")
        names = dict.fromkeys(name for config in configs for name in config)
        axes = [Axis(name, [config.get(name, ABSENT) for config in configs]) for name in names]
        points = [tuple(axis.index(config.get(axis.name, ABSENT)) or 0 for axis in axes) for config in configs]
        return cls(axes, constraint, points)

    def without(self, names: Collection[str]) -> "Space":
        """The product of the other axes. A config stays if the constraint allows it with some values of `names`."""
        gone = [axis for axis in self.axes if axis.name in names]
        choices = itertools.product(*([(axis.name, value) for value in axis.values] for axis in gone))
        rests = list(map(dict, choices))
        constraint = self.constraint
        kept = [axis for axis in self.axes if axis.name not in names]
        return Space(kept, constraint and (lambda config: any(constraint(config | rest) for rest in rests)))

    def with_baseline(self, baseline: Config) -> "Space":
        """The same configs, and the baseline if it is not among them."""
        if (point := self.point(baseline)) is not None:
            space = copy.copy(self)
            space.baseline = point
            return space
        known = {axis.name: [axis.values[at] for at in axis.as_given] for axis in self.axes}
        axes = [Axis(name, [*known.get(name, [ABSENT]), baseline.get(name, ABSENT)]) for name in {**known, **baseline}]

        def point_of(config: Config) -> Point:
            return tuple(axis.index(config.get(axis.name, ABSENT)) or 0 for axis in axes)

        if self.points is None:
            space = Space(axes, lambda config: point_of(config) == point_of(baseline) or self.point(config) is not None)
        else:
            space = Space(axes, None, list(map(point_of, [*map(self.config, self.points), baseline])))
        space.baseline = point_of(baseline)
        space.is_extended = True
        space.is_list = self.is_list
        return space

    @property
    def size(self) -> int:
        """The number of configs. If the space is too large to list, this ignores its constraint."""
        return math.prod(self._sizes) if self.points is None else len(self.points)

    def config(self, point: Point) -> Config:
        pairs = zip(self.axes, point, strict=True)
        return self.labelled({axis.name: axis.values[at] for axis, at in pairs if axis.values[at] is not ABSENT})

    def labelled(self, config: Config) -> Config:
        """The config, with labels for its key if two values of a parameter have the same plain form."""
        if not self._ambiguous_axes:
            return config
        found = LabelledConfig(config)
        axes = (axis for axis in self._ambiguous_axes if axis.name in config)
        found.labels = {axis.name: axis.labels[axis.index(config[axis.name]) or 0] for axis in axes}
        return found

    @property
    def labels(self) -> dict[str, list[Plain]]:
        """Each parameter's values, as they are stored."""
        return {
            axis.name: [axis.labels[at] for at, v in enumerate(axis.values) if v is not ABSENT] for axis in self.axes
        }

    def point(self, config: Mapping[str, object]) -> Point | None:
        """The point of a config or of its plain form, or None if it is outside the space."""
        indices = [axis.index(config.get(axis.name, ABSENT)) for axis in self.axes]
        point = tuple(index for index in indices if index is not None)
        known = len(point) == len(indices) and config.keys() <= {axis.name for axis in self.axes}
        return point if known and self.allows(point) else None

    def position(self, config: Config) -> tuple[int, ...]:
        """What sorts configs as the user wrote them: by the list's order, or by that of each parameter's values."""
        point = self.point(config)
        assert point is not None
        if self.is_list and self.points is not None:
            return (self.points.index(point),)
        return tuple(axis.as_given.index(at) for axis, at in zip(self.axes, point, strict=True))

    def find(self, config: Mapping[str, object]) -> Config | None:
        """The space's own config for one in plain form."""
        point = self.point(config)
        return None if point is None else self.config(point)

    def normalised(self, point: Point) -> Point | None:
        """The point to try in this one's place, or None if there is none. Unlike `allows`, this may be slow."""
        return point

    def allows(self, point: Point) -> bool:
        if self._members is not None:
            return point in self._members
        if self.constraint is None:
            return True
        try:
            return bool(self.constraint(self.config(point)))
        except Exception as error:
            raise InputError(f"constraint fails on {self.config(point)}: {describe(error)}") from error

    def sample(self, rng: np.random.Generator, count: int, max_draws: int = 20_000) -> list[Point]:
        """Up to `count` different points, uniformly at random."""
        if self.points is not None:
            return [self.points[index] for index in rng.permutation(len(self.points))[:count]]
        found: dict[Point, None] = {}
        batch = max(count, 256)
        for _ in range(0, max_draws, batch):
            for point in map(tuple, rng.integers(self._sizes, size=(batch, len(self._sizes))).tolist()):
                if self.allows(point):
                    found[point] = None
                    if len(found) == count:
                        return list(found)
        return list(found)

    def neighbours(self, point: Point) -> list[Point]:
        """The next allowed point in each direction of each parameter."""
        found: list[Point] = []
        for place, axis in enumerate(self.axes):
            here = point[place]
            ways: list[Sequence[int]] = [range(here - 1, -1, -1), range(here + 1, len(axis))]
            for way in ways if axis.ordered else [[index] for index in range(len(axis)) if index != here]:
                steps = ((*point[:place], index, *point[place + 1 :]) for index in way[:8])
                found += itertools.islice(filter(self.allows, steps), 1)
        if self.is_list and len(found) < len(self.axes) and self.size <= MAX_WRITTEN:
            # The entries of a list that somebody wrote may all differ in several parameters.
            found = list(dict.fromkeys(found + self.nearest(point, self.points or [])[1 : len(self.axes) + 1]))
        return found

    def in_step(self, point: Point, places: Sequence[int]) -> list[Point]:
        """The allowed points at which all of these parameters are one value lower, or one higher."""
        moved = (tuple(at + way * (place in places) for place, at in enumerate(point)) for way in (-1, 1))
        return [each for each in moved if all(0 <= each[p] < self._sizes[p] for p in places) and self.allows(each)]

    def nearest(self, point: Point, among: Sequence[Point]) -> list[Point]:
        steps = np.abs(np.array(among).reshape(len(among), len(point)) - point)
        distances = np.where([axis.ordered for axis in self.axes], steps, steps > 0).sum(axis=1)
        return [among[index] for index in np.argsort(distances, kind="stable")]

    def mutations(self, point: Point, rng: np.random.Generator, count: int) -> list[Point]:
        """Allowed points that differ from this one in about two parameters."""
        shape = (count, len(point))
        sizes = np.array(self._sizes)
        steps = np.rint(rng.normal(size=shape) * np.maximum(sizes / 5, 1)).astype(int)
        moved = np.clip(point + steps * (rng.random(shape) < 2.5 / len(point)), 0, sizes - 1)
        return list(filter(self.allows, dict.fromkeys(map(tuple, moved.tolist()))))

    def _is_sparse(self) -> bool:
        return len(self.sample(np.random.default_rng(0), 100, 2000)) < 100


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
        self._normalise = normalise
        self._normal_forms = dict[Point, Point | None]()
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
        shape = (min(4 * count, max_draws), len(self.axes))
        is_minor = np.array([axis.is_minor for axis in self.axes])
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
