"""Reading stored studies in order to show them. Nothing here writes."""

import fnmatch
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial

from smarttune.core.config import config_key
from smarttune.core.errors import InputError, describe, warn_once
from smarttune.core.trial import Status, Timeline, Trial
from smarttune.store.format import FORMAT, from_record, store_root
from smarttune.store.legacy import Aliases
from smarttune.store.studies import resolve_storage


@dataclass(frozen=True)
class StoredStudy:
    """An Optuna study as it was read, with its user attributes and Optuna's own trials."""

    name: str
    attributes: dict[str, Any]
    frozen: list[FrozenTrial]

    @property
    def identity(self) -> dict[str, Any]:
        found = self.attributes.get("smarttune")
        return found if isinstance(found, dict) else {}

    @property
    def timeline(self) -> Timeline:
        return Timeline.from_json(self.attributes.get("timeline"))

    @property
    def trials(self) -> list[Trial]:
        """The latest trial of each config."""
        latest = {}
        for trial in filter(None, (from_record(each.user_attrs) for each in self.frozen)):
            trial.config = self._aliases.renamed_config(trial.config)
            latest[trial.key] = trial
        return list(latest.values())

    @functools.cached_property
    def _aliases(self) -> Aliases:
        return Aliases(self.name.partition("(")[0])

    def ranked_trials(self) -> list[Trial]:
        """Valid trials, the fastest first, and then the others by status. A finalist has its time from the finals."""
        finals = {
            self._aliases.renamed(config_key(each["config"])): each["ms"]
            for each in self.attributes.get("finals") or []
        }
        trials = self.trials
        for trial in trials:
            trial.ms = trial.ms and (finals.get(trial.key) or trial.ms)
        return sorted(trials, key=lambda trial: (trial.ms or math.inf, list(Status).index(trial.status)))

    def to_json(self) -> dict[str, object]:
        about = {name: self.identity.get(name) for name in ("kernel", "source", "device", "compiler", "timer", "key")}
        trials = [{"config": t.config, "status": t.status, "ms": t.ms, "error": t.error} for t in self.ranked_trials()]
        return {"study": self.name, **about, "trials": trials}


class StudyReader:
    """A reader of the studies, in the store or in one `storage=`, whose kernel or whole name fits a pattern."""

    def __init__(self, pattern: str = "*", storage: str | None = None) -> None:
        self._pattern = pattern
        self._storage = None if storage is None else resolve_storage(storage)
        if isinstance(self._storage, Path) and not self._storage.exists():
            raise InputError(f"there is no file {storage}: give the journal or URL that was passed as storage=")
        self._seen: dict[Path, tuple[int, int]] = {}

    def changed(self) -> Iterator[StoredStudy]:
        """The studies that may have changed since the last call, the least recently written first."""
        if isinstance(self._storage, BaseStorage):
            yield from self._studies(self._storage)
            return
        paths = [self._storage] if self._storage else store_root().glob(f"v{FORMAT}/*/*.journal")
        for stamp, path in sorted((_stamp(path), path) for path in paths):
            if stamp[1] and self._seen.get(path) != stamp:
                self._seen[path] = stamp
                try:
                    yield from list(self._studies(JournalStorage(JournalFileBackend(str(path)))))
                except Exception as error:
                    warn_once(path, f"{path} cannot be read, and is left out; delete it if damaged: {describe(error)}")

    def _studies(self, storage: BaseStorage) -> Iterator[StoredStudy]:
        for study in storage.get_all_studies():
            name = study.study_name
            if any(fnmatch.fnmatchcase(each, self._pattern) for each in (name, name.partition("(")[0])):
                yield StoredStudy(name, study.user_attrs, storage.get_all_trials(study._study_id, deepcopy=False))


def _stamp(path: Path) -> tuple[int, int]:
    try:
        found = path.stat()
    except OSError:
        return 0, 0
    return found.st_mtime_ns, found.st_size
