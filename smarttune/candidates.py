"""What may be tried: a space, and the `triton.Config` that stands for each of its points."""

import functools
from typing import Any

from smarttune.backends.triton.call import read_configs
from smarttune.core.config import Config, config_key, digest, plain
from smarttune.core.errors import InputError
from smarttune.search.space import Space


class Candidates:
    def __init__(self, space: Space, listed: dict[str, Any]) -> None:
        """`listed` has a list's own `triton.Config`s by their keys, and is empty for a space of values."""
        self.space, self.listed = space, listed

    @classmethod
    def read(cls, space: Any = None, configs: Any = None, constraint: Any = None) -> "Candidates":
        if (space is None) == (configs is None):
            raise InputError("give one of space= and configs=" + ("" if space is None else ", not both"))
        if configs is None:
            return cls(Space.of_values(space, constraint), {})
        pairs = read_configs(configs)
        listed = {config_key(config): own for config, own in pairs}
        return cls(Space.of_configs([config for config, _ in pairs], constraint), listed)

    @functools.cached_property
    def configs(self) -> list[Config] | None:
        """None for a space too large to list."""
        return None if self.space.points is None else [self.space.config(point) for point in self.space.points]

    @functools.cached_property
    def keys(self) -> set[str] | None:
        return None if self.configs is None else set(map(config_key, self.configs))

    @functools.cached_property
    def digest(self) -> str:
        if self.keys is None:
            return digest({axis.name: [plain(value) for value in axis.values] for axis in self.space.axes})
        return digest(sorted(self.keys))
