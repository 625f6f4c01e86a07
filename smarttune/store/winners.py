"""Stored winners: a file for each key and each list of configs that it was tuned on."""

import contextlib
import fnmatch
import glob
import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from smarttune.core.config import Plain, config_key, digest, plain_config
from smarttune.core.errors import warn_once
from smarttune.core.files import write_atomically
from smarttune.core.key_shapes import KeyShape
from smarttune.core.keys import StoreKey, shape_distance
from smarttune.core.trial import Status, Trial
from smarttune.store.format import FORMAT, store_root, study_id, warn_unwritable
from smarttune.store.locks import exclusive

SUFFIX = ".winner.json"


@dataclass(frozen=True)
class Winner:
    """The config that won a search, with the fields of the key that it is stored under."""

    kernel: str
    source: str
    device: str
    compiler: str
    timer: str
    key: Mapping[str, Plain]
    config: Mapping[str, Plain]
    ms: float
    # A digest of the configs that it was chosen from.
    space: str
    # The policy, and the check of outputs, by which it was chosen.
    search: str = ""
    # By their keys, all configs that were tried: the time, or None after a failure.
    timings: Mapping[str, float | None] = field(default_factory=dict)
    # The id of the study that has the trials.
    study: str = ""
    published: float = 0.0
    # Those of its key. A winner stored with none matches any, until a run adopts it by writing down its own.
    conditions: Mapping[str, str] | None = None
    is_adopted: bool = False
    # Digests of what its config's stored form does not show. Each is compared only if a later call has it too.
    traits: Mapping[str, str] = field(default_factory=dict)
    # The time of the baseline in the same finals, if there was one.
    baseline_ms: float | None = None
    # Its study's key, which has every argument of the call that was timed. Empty if that is `key`, or is not known.
    arguments: Mapping[str, Plain] = field(default_factory=dict)
    # By their keys, the grids with which the configs were timed, as far as they are known.
    grids: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, key: StoreKey, best: Trial, trials: Sequence[Trial], space: str, search: str, study: StoreKey | None = None
    ) -> "Winner":
        baseline_ms = next((trial.final_ms for trial in trials if trial.is_baseline), None)
        timings = {trial.key: trial.final_ms or trial.ms for trial in trials if trial.status is not Status.SKIPPED}
        identity = (key.kernel, key.source, key.device, key.compiler, key.timer, key.key)
        found = plain_config(best.config), best.final_ms or 0.0, space, search, timings, study_id(study or key)
        grids = {trial.key: trial.grid for trial in trials if trial.grid and trial.key in timings}
        winner = cls(*identity, *found, time.time(), dict(key.conditions), baseline_ms=baseline_ms, grids=grids)
        return replace(winner, arguments=study.key) if study else winner

    @classmethod
    def from_json(cls, data: object) -> "Winner":
        """Raises `ValueError` if the data is no winner."""
        if not isinstance(data, dict):
            raise ValueError("it is no JSON object")
        texts = dict.fromkeys(("kernel", "source", "device", "compiler", "timer", "space", "search", "study"), str)
        kinds: dict[str, Any] = texts | dict.fromkeys(("key", "config", "arguments"), dict) | {"timings": list}
        kinds |= dict.fromkeys(("ms", "published"), int | float)
        kinds |= {"conditions": dict | None, "is_adopted": bool, "traits": dict, "baseline_ms": int | float | None}
        given: dict[str, Any] = {"search": "", "timings": [], "study": "", "published": 0.0, "arguments": {}}
        given |= {"conditions": None, "is_adopted": False, "traits": {}, "baseline_ms": None} | data
        for name, kind in kinds.items():
            if not isinstance(given.get(name), kind):
                raise ValueError(f"{name!r} is {'of the wrong type' if name in given else 'missing'}")
        for name in ("key", "config", "arguments"):
            if not all(isinstance(value, Plain) for value in given[name].values()):
                raise ValueError(f"{name!r} holds a value of the wrong type")
        try:
            entries = {config_key(each["config"]): each for each in given["timings"]}
            given["timings"] = {key: each["ms"] and float(each["ms"]) for key, each in entries.items()}
            grids = {key: tuple(map(int, each["grid"])) for key, each in entries.items() if "grid" in each}
        except (AttributeError, KeyError, TypeError):
            raise ValueError("'timings' holds a value of the wrong type") from None
        return cls(**{name: given[name] for name in kinds}, grids=grids)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        grids = {key: {"grid": list(grid)} for key, grid in data.pop("grids").items()}
        timings = [{"config": json.loads(key), "ms": ms, **grids.get(key, {})} for key, ms in self.timings.items()]
        return data | {"timings": timings}

    @property
    def shape(self) -> KeyShape:
        """The sizes at which it was timed. A key's own may be those of a bucket."""
        return KeyShape.of({**self.key, **self.arguments})

    @property
    def speedup(self) -> float | None:
        return self.baseline_ms / self.ms if self.baseline_ms and self.ms else None

    def is_of_kernel(self, key: StoreKey) -> bool:
        """Whether all but the key is the same."""
        names = ("kernel", "source", "device", "compiler", "timer")
        return all(getattr(self, name) == getattr(key, name) for name in names)

    def is_of(self, key: StoreKey) -> bool:
        return self.is_of_kernel(key) and digest(self.key) == digest(key.key)

    def changed_conditions(self, key: StoreKey) -> list[str]:
        ours = key.conditions if self.conditions is None else self.conditions
        return sorted(name for name in {*ours, *key.conditions} if ours.get(name) != key.conditions.get(name))

    def holds_under(self, key: StoreKey, but_for: Collection[str] = ()) -> bool:
        return set(self.changed_conditions(key)) <= set(but_for)

    def order(self) -> tuple[Any, ...]:
        key = [
            (name, (0, value) if isinstance(value, int | float) else (1, str(value)))
            for name, value in sorted(self.key.items())
        ]
        variables = str((self.conditions or {}).get("variables", ""))
        return self.kernel, self.device, self.compiler, self.source, self.timer, variables, key, self.space, self.ms


def nearest_first(winners: Iterable[Winner], key: Mapping[str, Plain]) -> list[Winner]:
    """Those that differ in the fewest values other than sizes come first, as a dtype matters more than any size."""

    def distance(winner: Winner) -> tuple[int, float]:
        pairs: list[Any] = [(key.get(name), winner.key.get(name)) for name in sorted({*key, *winner.key})]
        sizes = [pair for pair in pairs if all(type(value) in (int, float) for value in pair)]
        others = sum(pair[0] != pair[1] for pair in pairs if pair not in sizes)
        return others, shape_distance([pair[0] for pair in sizes], [pair[1] for pair in sizes])

    return sorted(winners, key=lambda winner: (distance(winner), winner.key != key, winner.order()))


class WinnerFiles:
    """The stored winners of one key. Trouble with them costs one warning, never the launch."""

    def __init__(self, folder: Path, key: StoreKey) -> None:
        self._key, self._folder, self._id = key, folder, study_id(key)
        # Why the last winner could not be stored.
        self.error: OSError | None = None

    def winners(self) -> list[Winner]:
        """Those of this key. The oldest comes first, so that all processes take the same."""
        found = _read_all(self._folder, f"{self._id}-*").values()
        return sorted((winner for winner in found if winner.is_of(self._key)), key=lambda each: each.published)

    def at_any_key(self) -> list[Winner]:
        return [winner for winner in self.of_any_timer() if winner.is_of_kernel(self._key)]

    def of_any_timer(self) -> list[Winner]:
        return list(_read_all(self._folder, "*").values())

    def of_same_name(self) -> list[Winner]:
        """Those of every kernel with this name, whatever its source, device and compiler."""
        found = _read_all(self._folder.parent, f"{glob.escape(self._key.kernel[:80])}-*/*").values()
        return [winner for winner in found if winner.kernel == self._key.kernel]

    def publish(self, winner: Winner, *, replace: bool) -> Winner:
        """Gives the winner that is now stored. Without `replace`, that is another process's if it came first."""
        names = [winner.space, winner.search, *filter(None, [winner.conditions])]
        path, text = self._folder / f"{self._id}-{digest(*names)}{SUFFIX}", _as_text(winner)
        try:
            try:
                write_atomically(path, text, replace=replace)
            except FileExistsError:
                first = _read(path)
                if first is not None and first.holds_under(self._key):
                    return first
                write_atomically(path, text)
            for other, older in _read_all(self._folder, f"{self._id}-*").items():
                outdated = replace or older.timings.keys() <= winner.timings.keys()
                if other != path and older.search == winner.search and outdated and self._supersedes(older):
                    other.unlink(missing_ok=True)
        except OSError as error:
            self.error = error
            warn_unwritable(error)
        return winner

    def adopt(self, winner: Winner) -> None:
        """Store the present conditions with a winner that has none, so that a later change to them is noticed."""
        if winner.conditions is not None or self._key.has_variables:
            return
        adopted = replace(winner, conditions=dict(self._key.conditions), is_adopted=True)
        with contextlib.suppress(OSError):
            for path, found in _read_all(self._folder, f"{self._id}-*").items():
                if found == winner:
                    write_atomically(path, _as_text(adopted))

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """One process searches, and the others wait for its winner. Where locks fail, `publish` still settles it."""
        return exclusive(self._folder / f"{self._id}.lock", f"tuning {self._key.kernel}")

    def _supersedes(self, older: Winner) -> bool:
        """A winner that was found under other conditions is kept, since those may come back."""
        return not self._key.has_variables if older.conditions is None else older.holds_under(self._key)


def _as_text(winner: Winner) -> str:
    return json.dumps({"format": FORMAT, **winner.to_json()}) + "\n"


def stored_winners(kernel: str = "*") -> list[Winner]:
    found = _read_all(store_root() / f"v{FORMAT}", "*/*").values()
    return sorted((winner for winner in found if fnmatch.fnmatchcase(winner.kernel, kernel)), key=Winner.order)


def _read_all(folder: Path, pattern: str) -> dict[Path, Winner]:
    paths: Sequence[Path] = ()
    with contextlib.suppress(OSError):
        paths = sorted(folder.glob(pattern + SUFFIX))
    return {path: winner for path in paths if (winner := _read(path)) is not None}


def _read(path: Path) -> Winner | None:
    try:
        return Winner.from_json(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        warn_once(path.parent, f"the stored winner {path} is damaged, and is passed over: {error}")
        return None
