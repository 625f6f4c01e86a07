"""A winner: the config that a search chose, what it was chosen for, and its forms in the store and in an export."""

import functools
import itertools
import json
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from smarttune.core.concealing import Redactor
from smarttune.core.config import Plain, config_key, key_text, plain_config, stable_digest
from smarttune.core.files import write_atomically
from smarttune.core.keys import KeyShape, StoreKey
from smarttune.core.trial import FAULTS, Status, Trial
from smarttune.store.format import FORMAT, REJECTED_SUFFIX, program_name, study_id

# The fields that every record of a winner has.
_REQUIRED = ("kernel", "source", "device", "compiler", "timer", "key", "config", "ms", "space")
_EXPORTED_IF_SET = ("traits", "architecture", "doubt", "has_hook", "is_cleared")
_JSON_TYPES: dict[str, Any] = {
    **dict.fromkeys(("kernel", "source", "device", "compiler", "timer", "space", "search", "study"), str),
    **dict.fromkeys(("architecture", "effort", "doubt", "program"), str),
    **dict.fromkeys(("key", "config", "arguments", "traits"), dict),
    **dict.fromkeys(("timings", "rejected", "dropped"), list),
    **dict.fromkeys(("ms", "published"), int | float),
    **dict.fromkeys(("is_adopted", "has_hook", "is_cleared", "is_limited"), bool),
    "conditions": dict | None,
    "baseline_ms": int | float | None,
    "is_pruned": bool | None,
}
# Each pattern must match whole words of a device's name. The first that matches counts.
_ARCHITECTURES = {
    "sm_75": r"T4|RTX 20[678]0|TITAN RTX|Quadro RTX \d000",
    "sm_89": r"L4|L40S?|L20|RTX 40[6-9]0|Ada Generation",
    "sm_80": r"A100|A800|A30",
    "sm_86": r"A10G?|A16|A40|RTX A(2000|4000|4500|5000|5500|6000)|RTX 30[5-9]0",
    "sm_90": r"H100|H200|H800|H20|GH200",
    "sm_100": r"B100|B200|GB200",
    "sm_103": r"B300|GB300",
    "sm_120": r"RTX 50[6-9]0|RTX PRO \d+ Blackwell",
    "gfx90a": r"MI210|MI250X?",
    "gfx942": r"MI300[AX]|MI308X|MI325X",
    "gfx950": r"MI35[05]X",
}


@functools.lru_cache(maxsize=256)
def architecture_of(device: str) -> str:
    """The architecture of a well-known GPU, such as "sm_90", for winners and keys that lack theirs. Else empty."""
    if stated := re.fullmatch(r"Triton's interpreter \(compiled for (\w+)\)", device):
        return stated[1]
    return next((name for name, pattern in _ARCHITECTURES.items() if re.search(rf"\b({pattern})\b", device)), "")


@functools.lru_cache(maxsize=1 << 14, typed=True)
def stored_config_key(**config: Plain) -> str:
    """`config_key` with a cache. It is the slowest part of reading a winner, and winners share their configs."""
    return config_key(config)


class Provenance(NamedTuple):
    """Which code a winner was found for, and where."""

    kernel: str
    source: str
    device: str
    compiler: str
    # Empty if it is not known.
    architecture: str

    @classmethod
    def of(cls, kernel: str, source: str, device: str, compiler: str, architecture: str) -> "Provenance":
        return cls(kernel, source, device, compiler, architecture or architecture_of(device))

    def differences(self, key: StoreKey) -> tuple[bool, bool, bool]:
        """Whether the source, the device and the compiler differ. The first is the likeliest to change the winner."""
        return self.source != key.source, self.device != key.device, self.compiler != key.compiler

    def can_run_like(self, key: StoreKey) -> bool:
        """Whether the kernel has the key's name, and the device is the same or is known to have its architecture."""
        is_akin = bool(self.architecture) and self.architecture == (key.architecture or architecture_of(key.device))
        return self.kernel == key.kernel and (self.device == key.device or is_akin)


@dataclass(frozen=True, kw_only=True)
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
    # When it was stored. `usage.py` says by which clock.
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
    # That of the device, such as "sm_90". Empty if it was not recorded.
    architecture: str = ""
    effort: str = "default"
    # The keys of the configs that gave a wrong result, crashed or hung in its search.
    rejected: frozenset[str] = frozenset()
    # The keys of the configs that its search dropped untimed, since they could not win.
    dropped: frozenset[str] = frozenset()
    # Why the output check could not vouch for it, as a sentence without a full stop. Empty if it could.
    doubt: str = ""
    # Whether its config has a `pre_hook`, without which a launch may be wrong.
    has_hook: bool = False
    # Whether its tuner prunes configs by the call's arguments, so that it may be wrong for any other call.
    # None for a winner of an earlier release, which recorded neither this nor `has_hook`.
    is_pruned: bool | None = False
    # Whether its search cleared a rejection of its config at the same key, as a new `check=` rule can.
    is_cleared: bool = False
    # Whether a sweep's `max_configs` has left it only a few configs to be chosen from.
    is_limited: bool = False
    # A digest of the name of the script or module that was run. Empty if it was not recorded.
    program: str = ""
    # How many registers its config spills. Only the study stores that, so only the search's own process knows it here.
    spills: int | None = field(default=None, compare=False)

    def __hash__(self) -> int:
        return hash(self.identity)

    @classmethod
    def of(
        cls, key: StoreKey, best: Trial, trials: Sequence[Trial], space: str, search: str, study: StoreKey | None = None
    ) -> "Winner":
        """The winner of a search. `study` is the key of its trials, if that is not `key`."""
        tried = [trial for trial in trials if trial.status is not Status.SKIPPED]
        return cls(
            kernel=key.kernel,
            source=key.source,
            device=key.device,
            compiler=key.compiler,
            timer=key.timer,
            key=key.key,
            config=plain_config(best.config),
            ms=best.final_ms or 0.0,
            space=space,
            search=search,
            timings={trial.key: trial.final_ms or trial.ms for trial in tried},
            study=study_id(study or key),
            published=time.time(),
            conditions=dict(key.conditions),
            baseline_ms=next((trial.final_ms for trial in trials if trial.is_baseline), None),
            arguments=study.key if study else {},
            grids={trial.key: trial.grid for trial in tried if trial.grid},
            architecture=key.architecture or (study or key).architecture,
            rejected=frozenset(trial.key for trial in tried if trial.status in FAULTS and not trial.had_host_trouble),
            program=program_name(),
            spills=best.spills,
        )

    @classmethod
    def from_json(cls, data: object) -> "Winner":
        """Read a record from the store or an export. Raises `ValueError` if it is no winner."""
        if not isinstance(data, dict):
            raise ValueError("it is no JSON object")
        given: dict[str, Any] = {"is_pruned": None}
        for name, kind in _JSON_TYPES.items():
            if name in data:
                if not isinstance(data[name], kind):
                    raise ValueError(f"{name!r} is of the wrong type")
                given[name] = data[name]
            elif name in _REQUIRED:
                raise ValueError(f"{name!r} is missing")
        for name in ("key", "config", "arguments"):
            if not all(isinstance(value, Plain) for value in given.get(name, {}).values()):
                raise ValueError(f"{name!r} holds a value of the wrong type")
        try:
            entries = {stored_config_key(**each["config"]): each for each in given.get("timings", ())}
            given["timings"] = {key: each["ms"] and float(each["ms"]) for key, each in entries.items()}
            given["grids"] = {key: tuple(map(int, each["grid"])) for key, each in entries.items() if "grid" in each}
        except (KeyError, TypeError):
            raise ValueError("'timings' holds a value of the wrong type") from None
        for name in ("rejected", "dropped"):
            try:
                given[name] = frozenset(stored_config_key(**config) for config in given.get(name, ()))
            except TypeError:
                raise ValueError(f"{name!r} holds a value of the wrong type") from None
        return cls(**given)

    def to_json(self) -> dict[str, Any]:
        record = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in ("grids", "spills")}
        grids = {key: {"grid": list(grid)} for key, grid in self.grids.items()}
        timings = [{"config": json.loads(key), "ms": ms, **grids.get(key, {})} for key, ms in self.timings.items()]
        return record | {
            "timings": timings,
            "rejected": _as_configs(self.rejected),
            "dropped": _as_configs(self.dropped),
        }

    def to_file(self) -> str:
        """The text of its file in the store."""
        doubt = Redactor({**self.key, **self.arguments}).text(self.doubt)
        return json.dumps({"format": FORMAT, **self.to_json(), "doubt": doubt}) + "\n"

    def to_export(self) -> dict[str, Any]:
        """Its record in an export."""
        record = {name: getattr(self, name) for name in _REQUIRED}
        record |= {name: getattr(self, name) for name in _EXPORTED_IF_SET if getattr(self, name)}
        if self.conditions is not None and not self.is_adopted:
            record["conditions"] = self.conditions
        if self.is_pruned is not None:
            record["is_pruned"] = self.is_pruned
        if self.is_pruned and self.arguments:
            record["arguments"] = self.arguments
        if self.rejected:
            record["rejected"] = _as_configs(self.rejected)
        return record

    def was_chosen_from(self, space: str, configs: Set[str] | None) -> bool:
        """Whether its search had the space with this digest, or has tried or dropped all of these configs."""
        return self.space == space or (configs is not None and configs <= self.timings.keys() | self.dropped)

    def suffices_for(self, effort: str, configs: Set[str] | None) -> bool:
        """Whether its search was as thorough as that effort asks, or has tried all the configs with these keys."""
        return effort in ("default", self.effort) or (configs is not None and configs <= self.timings.keys())

    def has_traits(self, traits: Mapping[str, str]) -> bool:
        """Whether the traits that both have are equal."""
        return all(self.traits[name] == traits[name] for name in self.traits.keys() & traits.keys())

    def condition(self, name: str) -> str:
        """The value of one of its conditions. Empty if it has no such condition."""
        return str(self.conditions.get(name, "")) if self.conditions else ""

    @property
    def variables(self) -> str:
        """The settings that changed the binaries when it was found. Ordinarily there are none."""
        return self.condition("variables")

    @property
    def compiler_with_variables(self) -> str:
        return f"{self.compiler} {self.variables}".strip()

    @property
    def is_interpreted(self) -> bool:
        return self.device.startswith("Triton's interpreter")

    @property
    def entry_point(self) -> str:
        """The function that stored it. Each has its own form of key, and reads only its own winners."""
        return self.search if self.search in ("optimize", "choose") else "autotune"

    @functools.cached_property
    def key_text(self) -> str:
        return key_text(self.key)

    @functools.cached_property
    def config_text(self) -> str:
        return key_text(self.config)

    @property
    def code(self) -> tuple[str, str, str, str]:
        """Its provenance without the architecture."""
        return self.kernel, self.source, self.device, self.compiler

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        """What a stored winner has in common with its copy in an export, and with no other."""
        return self.code, self.timer, self.key_text, self.config_text, self.ms

    @functools.cached_property
    def provenance(self) -> Provenance:
        return Provenance.of(self.kernel, self.source, self.device, self.compiler, self.architecture)

    @property
    def shape(self) -> KeyShape:
        """The sizes at which it was timed. A key's own may be those of a bucket."""
        return KeyShape.of({**self.key, **self.arguments})

    @property
    def speedup(self) -> float | None:
        return self.baseline_ms / self.ms if self.baseline_ms and self.ms else None

    def is_of(self, key: StoreKey) -> bool:
        is_same_code = self.code == (key.kernel, key.source, key.device, key.compiler)
        return is_same_code and self.timer == key.timer and self.key_text == key_text(key.key)

    def mismatch(self, key: StoreKey) -> str:
        """In words, how its source, device and compiler differ from the key's. Empty if they do not."""
        source, device, compiler = self.provenance.differences(key)
        named = {
            f"another Triton ({self.compiler})": compiler,
            f"another GPU ({self.device})": device,
            "an edited source": source,
        }
        parts = [text for text, differs in named.items() if differs]
        return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))

    def changed_conditions(self, key: StoreKey) -> list[str]:
        ours = key.conditions if self.conditions is None else self.conditions
        return sorted(name for name in {*ours, *key.conditions} if ours.get(name) != key.conditions.get(name))

    def holds_under(self, key: StoreKey, but_for: Collection[str] = ()) -> bool:
        return set(self.changed_conditions(key)) <= set(but_for)

    def order(self) -> tuple[Any, ...]:
        """The order of tables and exports."""
        where = self.kernel, self.device, self.compiler, self.source, self.timer, self.variables
        return *where, self.key_order, self.space, self.ms

    @functools.cached_property
    def key_order(self) -> tuple[tuple[str, int, float | str], ...]:
        """The order of keys, in which numbers come before texts."""
        return tuple(itertools.starmap(_entry_order, sorted(self.key.items())))


@functools.lru_cache(maxsize=4096, typed=True)
def _entry_order(name: str, value: Plain) -> tuple[str, int, float | str]:
    """Keys share most of their entries, so the cache saves memory too."""
    return (name, 0, value) if isinstance(value, int | float) else (name, 1, str(value))


@dataclass(frozen=True)
class Rejection:
    """The configs that gave a wrong result, crashed or hung at one key."""

    provenance: Provenance
    key: Mapping[str, Plain]
    # The configs' keys.
    configs: frozenset[str]

    @functools.cached_property
    def key_text(self) -> str:
        return key_text(self.key)

    @classmethod
    def read(cls, path: Path) -> "Rejection":
        data = json.loads(path.read_bytes())
        provenance = Provenance.of(*(str(data[name]) for name in Provenance._fields))
        configs = frozenset(config_key(dict(config)) for config in data["rejected"])
        return cls(provenance, dict(data["key"]), configs)


def write_rejection(folder: Path, key: StoreKey, configs: Iterable[str]) -> None:
    """Store a record of these configs' keys. Each set of configs has its own file, so writers need no lock."""
    rejected = _as_configs(set(configs))
    about = {name: getattr(key, name) for name in (*Provenance._fields, "timer", "key")}
    path = folder / f"{study_id(key)}-{stable_digest(rejected)}{REJECTED_SUFFIX}"
    write_atomically(path, json.dumps({"format": FORMAT, **about, "rejected": rejected}) + "\n")


def _as_configs(keys: Iterable[str]) -> list[dict[str, Plain]]:
    return [json.loads(key) for key in sorted(keys)]
