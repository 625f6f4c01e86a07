"""A winner: the config that a search chose, what it was chosen for, and its forms in the store and in an export."""

import functools
import json
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from smarttune.core.aliases import digests_in, renamed, renamed_values, stands_for
from smarttune.core.concealing import revealed
from smarttune.core.config import Plain, config_key, key_text, plain_config, stable_digest
from smarttune.core.files import write_atomically
from smarttune.core.keys import KeyShape, StoreKey
from smarttune.core.trial import FAULTS, Status, Trial
from smarttune.store.architectures import architecture_of
from smarttune.store.format import FORMAT, study_id

_EXPORTED = ("kernel", "source", "device", "compiler", "timer", "key", "config", "ms", "space")
_EXPORTED_IF_SET = ("traits", "architecture", "doubt", "has_hook", "is_cleared")
_RENAMED_TEXTS = ("source", "timer", "space")
# The keys of so many stored configs are kept, by the configs' reprs.
_MAX_KEYS = 1 << 14
_keys: dict[str, str] = {}
REJECTED_SUFFIX = ".rejected.json"


def stored_config_key(config: Mapping[str, object]) -> str:
    """A kernel's winners have timings of the same configs, whose keys take most of the time of reading one."""
    if (key := _keys.get(text := repr(config))) is None:
        if len(_keys) >= _MAX_KEYS:
            _keys.clear()
        key = _keys[text] = config_key(config)
    return key


def _program() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    return stable_digest(path.parent.name if path.name == "__main__.py" else path.name)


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
        return not stands_for(self.source, key.source), self.device != key.device, self.compiler != key.compiler

    def can_run_like(self, key: StoreKey) -> bool:
        """Whether the kernel has the key's name, and the device is the same or is known to have its architecture."""
        is_akin = bool(self.architecture) and self.architecture == (key.architecture or architecture_of(key.device))
        return self.kernel == key.kernel and (self.device == key.device or is_akin)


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
    # When it was stored. `chronology.py` says by which clock.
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
    # Why the output check could not vouch for it, as a sentence without a full stop. Empty if it could.
    doubt: str = ""
    # Whether its config has a `pre_hook`, without which a launch may be wrong.
    has_hook: bool = False
    # Whether its tuner prunes configs by the call's arguments, so that it may be wrong for any other call.
    # None for a winner of an earlier release, which recorded neither this nor `has_hook`.
    is_pruned: bool | None = False
    # Whether its search cleared a rejection of its config at the same key, as a new `check=` rule can.
    is_cleared: bool = False
    # A digest of the name of the script or module that was run. Empty if it was not recorded.
    program: str = ""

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
        architecture = key.architecture or (study or key).architecture
        rejected = frozenset(trial.key for trial in trials if trial.status in FAULTS and not trial.had_host_trouble)
        winner = replace(winner, architecture=architecture, rejected=rejected, program=_program())
        return replace(winner, arguments=study.key if study else {})

    @classmethod
    def from_json(cls, data: object) -> "Winner":
        """Raises `ValueError` if the data is no winner."""
        if not isinstance(data, dict):
            raise ValueError("it is no JSON object")
        texts = dict.fromkeys(("kernel", "source", "device", "compiler", "timer", "space", "search", "study"), str)
        kinds: dict[str, Any] = texts | dict.fromkeys(("key", "config", "arguments"), dict) | {"timings": list}
        kinds |= dict.fromkeys(("ms", "published"), int | float) | {"architecture": str, "effort": str}
        kinds |= {"conditions": dict | None, "is_adopted": bool, "traits": dict, "baseline_ms": int | float | None}
        given: dict[str, Any] = {"search": "", "timings": [], "study": "", "published": 0.0, "arguments": {}}
        kinds |= {"rejected": list, "doubt": str, "has_hook": bool, "is_pruned": bool | None, "is_cleared": bool}
        kinds |= {"program": str}
        given |= {"effort": "default", "rejected": [], "doubt": "", "has_hook": False, "is_pruned": None}
        given |= {"is_cleared": False, "program": ""}
        given |= {"conditions": None, "is_adopted": False, "traits": {}, "baseline_ms": None, "architecture": ""} | data
        for name, kind in kinds.items():
            if not isinstance(given.get(name), kind):
                raise ValueError(f"{name!r} is {'of the wrong type' if name in given else 'missing'}")
        for name in ("key", "config", "arguments"):
            if not all(isinstance(value, Plain) for value in given[name].values()):
                raise ValueError(f"{name!r} holds a value of the wrong type")
        try:
            entries = {stored_config_key(each["config"]): each for each in given["timings"]}
            given["timings"] = {key: each["ms"] and float(each["ms"]) for key, each in entries.items()}
            grids = {key: tuple(map(int, each["grid"])) for key, each in entries.items() if "grid" in each}
        except (AttributeError, KeyError, TypeError):
            raise ValueError("'timings' holds a value of the wrong type") from None
        if not all(isinstance(config, dict) for config in given["rejected"]):
            raise ValueError("'rejected' holds a value of the wrong type")
        given["rejected"] = frozenset(map(stored_config_key, given["rejected"]))
        return cls(**{name: given[name] for name in kinds}, grids=grids)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        grids = {key: {"grid": list(grid)} for key, grid in data.pop("grids").items()}
        timings = [{"config": json.loads(key), "ms": ms, **grids.get(key, {})} for key, ms in self.timings.items()]
        return data | {"timings": timings, "rejected": self._rejected_configs}

    @property
    def _rejected_configs(self) -> list[dict[str, Plain]]:
        return [json.loads(key) for key in sorted(self.rejected)]

    def to_export(self) -> dict[str, Any]:
        """Its record in an export."""
        record = {name: getattr(self, name) for name in _EXPORTED}
        # Adopting a winner teaches nothing new about it, so its export does not change.
        if self.conditions is not None and not self.is_adopted:
            record["conditions"] = self.conditions
        if self.is_pruned is not None:
            record["is_pruned"] = self.is_pruned
        if self.is_pruned and self.arguments:
            record["arguments"] = self.arguments
        if self.rejected:
            record["rejected"] = self._rejected_configs
        return record | {name: value for name in _EXPORTED_IF_SET if (value := getattr(self, name))}

    def with_present_digests(self) -> "Winner":
        """The winner with the present digest in place of each alias that this process knows by now.

        It is the same object until more is known, so a caller may cache what it works out from it. `search` stays as it
        is: its digests are worked out later, and until then an alias in it may seem to be that of the timer alone.
        """
        present = renamed(known := " ".join(self.digests))
        if present == known:
            return self
        if present not in self._renamings:
            self._renamings[present] = self._renamed()
        return self._renamings[present]

    @functools.cached_property
    def _renamings(self) -> dict[str, "Winner"]:
        return {}

    def _renamed(self) -> "Winner":
        changed: dict[str, Any] = {name: renamed(getattr(self, name)) for name in _RENAMED_TEXTS}
        changed |= {name: renamed_values(getattr(self, name)) for name in ("key", "config", "arguments")}
        changed["conditions"] = self.conditions and renamed_values(self.conditions)
        changed["traits"] = {renamed(name): trait for name, trait in renamed_values(self.traits).items()}
        for name in ("timings", "grids"):
            changed[name] = {renamed(key) if "#" in key else key: each for key, each in getattr(self, name).items()}
        changed["rejected"] = frozenset(map(renamed, self.rejected))
        return replace(self, **changed)

    @functools.cached_property
    def digests(self) -> set[str]:
        """Those that it mentions anywhere. In a config, a digest follows a "#"."""
        texts = [self.source, self.timer, self.space, self.search, *(key for key in self.timings if "#" in key)]
        return digests_in(repr([texts, self.key, self.config, self.arguments, self.conditions, self.traits]))

    # An alias is known only once its digest has been worked out. For the next four, that may be after the winner was
    # read, so they should be used in place of `==`.

    def has_space(self, space: str) -> bool:
        return stands_for(self.space, space)

    def has_timer(self, timer: str) -> bool:
        return stands_for(self.timer, timer)

    def has_search(self, search: str) -> bool:
        return stands_for(self.search, search)

    def suffices_for(self, effort: str, configs: Set[str] | None) -> bool:
        """Whether its search was as thorough as that effort asks, or has tried all the configs with these keys."""
        return effort in ("default", self.effort) or (configs is not None and configs <= self.timings.keys())

    def has_traits(self, traits: Mapping[str, str]) -> bool:
        """Only the traits that both have are compared."""
        ours = self.with_present_digests().traits
        return all(stands_for(str(ours[name]), traits[name]) for name in ours.keys() & traits.keys())

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        """What a stored winner has in common with its copy in an export, and with no other."""
        return self.provenance[:4], self.timer, key_text(self.key), key_text(self.config), self.ms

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

    def is_of_kernel(self, key: StoreKey) -> bool:
        """Whether all but the key is the same."""
        return self.kernel == key.kernel and not any(self.provenance.differences(key)) and self.has_timer(key.timer)

    def is_of(self, key: StoreKey) -> bool:
        return self.is_of_kernel(key) and key_text(self.key) in (key_text(key.key), key_text(revealed(key.key)))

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
        names = sorted({*ours, *key.conditions})
        return [name for name in names if not stands_for(str(ours.get(name)), str(key.conditions.get(name)))]

    def holds_under(self, key: StoreKey, but_for: Collection[str] = ()) -> bool:
        return set(self.changed_conditions(key)) <= set(but_for)

    def order(self) -> tuple[Any, ...]:
        key = [
            (name, (0, value) if isinstance(value, int | float) else (1, str(value)))
            for name, value in sorted(self.key.items())
        ]
        variables = str((self.conditions or {}).get("variables", ""))
        return self.kernel, self.device, self.compiler, self.source, self.timer, variables, key, self.space, self.ms


@dataclass(frozen=True)
class Rejection:
    """The configs that gave a wrong result, crashed or hung at one key."""

    provenance: Provenance
    key: Mapping[str, Plain]
    # The configs' keys.
    configs: frozenset[str]

    @classmethod
    def read(cls, path: Path) -> "Rejection":
        data = json.loads(path.read_bytes())
        provenance = Provenance.of(*(str(data[name]) for name in Provenance._fields))
        configs = frozenset(config_key(dict(config)) for config in data["rejected"])
        return cls(provenance, dict(data["key"]), configs)


def write_rejection(folder: Path, key: StoreKey, configs: Iterable[str]) -> None:
    """Store a record of these configs' keys. Each set of configs has its own file, so writers need no lock."""
    rejected = [json.loads(config) for config in sorted(set(configs))]
    about = {name: getattr(key, name) for name in (*Provenance._fields, "timer", "key")}
    path = folder / f"{study_id(key)}-{stable_digest(rejected)}{REJECTED_SUFFIX}"
    write_atomically(path, json.dumps({"format": FORMAT, **about, "rejected": rejected}) + "\n")
