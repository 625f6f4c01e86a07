"""Records of searches in which every config was rejected. Such a search has no winner to remember that."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from smarttune.core.config import Plain, config_key, stable_digest
from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store.format import FORMAT, study_id
from smarttune.store.winner import Provenance

REJECTED_SUFFIX = ".rejected.json"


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
