"""The Optuna study that keeps a search's trials, in a journal. Trouble with it costs one warning, never the search."""

import contextlib
import copy
import fnmatch
import functools
import json
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from smarttune.core.backend import Launches
from smarttune.core.concealing import Redactor
from smarttune.core.config import Config, Plain, config_key, plain_config, stable_digest
from smarttune.core.errors import InputError, describe, warn_once
from smarttune.core.fingerprints import inexact_values
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import StudyKey
from smarttune.core.libraries import quiet_optuna
from smarttune.core.trial import RESOURCES, Status, Timeline, Trial
from smarttune.store import legacy
from smarttune.store.format import (
    FORMAT,
    from_record,
    store_root,
    study_name,
    to_record,
    warn_unreadable,
    warn_unwritable,
)
from smarttune.store.legacy import Aliases
from smarttune.store.locks import exclusive
from smarttune.store.winners import may_fit, stored_files

# For so long Optuna lets a writer keep a journal's lock.
OPTUNA_GRACE_SECONDS = 30.0
# MySQL keeps an attribute in a column of 64 KiB.
MAX_ATTRIBUTE_BYTES = 60_000
# A trial waits this long for others to be written with.
BATCH_SECONDS = 0.25
# The codes of two operations in an Optuna journal.
_SET_STUDY_USER_ATTR = 2
_CREATE_TRIAL = 4
_STATES = {Status.OK: TrialState.COMPLETE, Status.SKIPPED: TrialState.PRUNED, Status.COMPILE_TIMEOUT: TrialState.PRUNED}


def open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(ValueError):
        return JournalStorage(_UnsyncedFile(str(path)))
    # On NFS, what another host is just appending can read as zeros.
    with _locked(path):
        return JournalStorage(_UnsyncedFile(str(path)))


def _locked(path: Path) -> contextlib.AbstractContextManager[None]:
    """Hold Optuna's own lock on a journal: both of its kinds of lock count as held while this file exists."""
    lock = Path(f"{path}.lock")
    return exclusive(lock, "writing a study", patience=math.inf, silence=OPTUNA_GRACE_SECONDS)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """Open the journal for one writer at a time, whether smarttune or Optuna."""
    with _locked(path), path.open("a+b") as file:
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            _end_last_line(file, path.read_bytes().rpartition(b"\n")[2], size)
        yield file


def _end_last_line(file: BinaryIO, line: bytes, size: int) -> None:
    """Finish or drop a killed writer's last line. Appending to it would make the whole journal unreadable."""
    try:
        json.loads(line)
    except ValueError:
        file.truncate(size - len(line))
    else:
        file.write(b"\n")
        file.flush()


def _append(path: Path, operations: Iterable[Mapping[str, Any]]) -> None:
    text = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in operations)
    with appending(path) as file:
        file.write(text.encode())


class _UnsyncedFile(JournalFileBackend):
    """A journal file that skips Optuna's fsync, which idles the GPU and guards only against power loss."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._path = Path(path)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        _append(self._path, logs)


def _append_batch(path: Path, study_id: int, trials: Sequence[FrozenTrial], attributes: Mapping[str, Any]) -> None:
    """Append the lines that `add_trial` and `set_user_attr` would. Those lock and read the journal for each line."""
    common = {"worker_id": str(uuid.uuid4()), "study_id": study_id}
    operations = [
        {"op_code": _SET_STUDY_USER_ATTR, **common, "user_attr": {name: each}} for name, each in attributes.items()
    ]
    for trial in trials:
        assert trial.datetime_start and trial.datetime_complete
        operations.append(
            {
                "op_code": _CREATE_TRIAL,
                **common,
                "state": trial.state,
                "value": trial.value,
                "datetime_start": trial.datetime_start.astimezone().isoformat(),
                "datetime_complete": trial.datetime_complete.astimezone().isoformat(),
                "distributions": {name: distribution_to_json(each) for name, each in trial.distributions.items()},
                "params": {
                    name: each.to_internal_repr(trial.params[name]) for name, each in trial.distributions.items()
                },
                "user_attrs": trial.user_attrs,
            }
        )
    _append(path, operations)


def _distribution(values: Sequence[Plain], stored: BaseDistribution | None) -> BaseDistribution:
    """A parameter's distribution. Optuna lets a stored range grow, but its type, scale and choices cannot change."""
    whole = [value for value in values if type(value) is int]
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    if isinstance(stored, IntDistribution | FloatDistribution):
        fitting = whole if isinstance(stored, IntDistribution) else numbers
        bounds = [stored.low, stored.high, *(value for value in fitting if value > 0 or not stored.log)]
        return type(stored)(min(bounds), max(bounds), log=stored.log)  # type: ignore[arg-type]
    if stored is not None:
        return stored
    if len(whole) == len(values):
        return IntDistribution(min(whole), max(whole), log=min(whole) > 0)
    if len(numbers) == len(values):
        return FloatDistribution(min(numbers), max(numbers))
    return CategoricalDistribution([False, True] if all(type(value) is bool for value in values) else values)


def _holds(distribution: BaseDistribution, value: Plain) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    fits = type(value) is int or (type(value) is float and isinstance(distribution, FloatDistribution))
    return fits and isinstance(value, int | float) and distribution.low <= value <= distribution.high


def resolve_storage(storage: Any) -> BaseStorage | Path:
    """A user's `storage=`, as an Optuna storage or the path of a journal."""
    if isinstance(storage, BaseStorage):
        return storage
    if not isinstance(storage, str | os.PathLike) or not str(storage):
        raise InputError(f"storage must be a database URL, a journal's path or an Optuna storage, got {storage!r}")
    if "://" in str(storage):
        try:
            return optuna.storages.get_storage(str(storage))
        except Exception as error:
            raise InputError(f"cannot open the storage URL: {describe(error).splitlines()[0]}") from error
    path = Path(storage).expanduser().absolute()
    with contextlib.suppress(OSError):
        if path.is_dir():
            raise InputError(f"storage must name a journal file, but {path} is a folder")
        with path.open("rb") as file:
            if not b'{"op_code"'.startswith(file.read(10)):
                raise InputError(f"storage {path} is no Optuna journal; for SQLite, write sqlite:///{path}")
    return path


class StudyLog:
    """The reader and writer of one study, in the user's `storage` or else in a journal in `folder`.

    Trials are written in batches. Nothing is written until some config works, so a search that fails as a whole leaves
    nothing behind.
    """

    def __init__(
        self,
        folder: Path,
        study_key: StudyKey,
        storage: BaseStorage | Path | None,
        values: Mapping[str, Sequence[Plain]],
        launches: Launches,
    ) -> None:
        self.began = datetime.now()
        self._key = study_key
        self._launches = launches
        self._redactor = Redactor(study_key.key)
        self._users_storage = storage
        migration = legacy.Migration(folder, study_key)
        self._storage = migration.study_file(".journal") if storage is None else storage
        self._is_in_memory = False
        self._study: optuna.Study | None = None
        # All trials of the study, in case it has to go on in memory.
        self._written: list[FrozenTrial] = []
        self._buffer: list[Trial] = []
        self._due = math.inf
        # Wrong results are held back until a config is valid. If none is, the fault may as well be in `expected`.
        self._held_back: list[Trial] | None = []
        try:
            self._load(migration)
        except Exception as error:
            self._go_on_in_memory(error, {})
        stored = {name: found for trial in self._written for name, found in trial.distributions.items()}
        self._distributions = {name: _distribution(choices, stored.get(name)) for name, choices in values.items()}
        # The stored trials with their records, by config key and the oldest first.
        self._records: dict[str, list[tuple[Trial, Mapping[str, Any]]]] = {}
        for frozen in self._written:
            if trial := from_record(frozen.user_attrs):
                trial.config = migration.aliases.renamed_config(trial.config)
                self._records.setdefault(trial.key, []).append((trial, frozen.user_attrs))

    def earlier_trials(self, config_of: Callable[[Config], Config | None]) -> list[Trial]:
        """The latest result of each config that `config_of` finds in the space, if it would be launched alike."""
        found = []
        for records in self._records.values():
            results = [(trial, record) for trial, record in records if trial.status is not Status.SKIPPED]
            config = config_of(results[0][0].config) if results else None
            if config is None:
                continue
            now = self._launch_record(config)
            alike = [(trial, record) for trial, record in results if self._is_alike(record, now)]
            if alike:
                trial, record = alike[-1]
                if not is_host_trouble(trial.error) and self._launches.are_unchanged(record.get("sources", {})):
                    found.append(trial)
        return found

    def add(self, trial: Trial) -> None:
        """Keep the trial, as it is now, for the next `flush`."""
        trial = copy.copy(self._redactor.trial(trial))
        if trial.status is Status.SKIPPED and (trial.error is None or trial.key in self._records):
            return
        if trial.status is Status.WRONG_RESULT and self._held_back is not None:
            self._held_back.append(trial)
            return
        if trial.status is Status.OK:
            self._release_held_back()
        self._buffer.append(trial)
        if self._due == math.inf and (self._study is not None or trial.status is Status.OK):
            self._due = time.monotonic() + BATCH_SECONDS

    @property
    def seconds_until_due(self) -> float:
        """When `flush_if_due` will next write. It is infinite if there is nothing to write."""
        return max(self._due - time.monotonic(), 0.0)

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """Write the trials that have been added, with one append to the journal."""
        if self._buffer:
            self._write_buffer({})

    def finish(
        self, finalists: Sequence[Trial], sampler: optuna.samplers.BaseSampler | None, timeline: Timeline | None
    ) -> optuna.Study:
        """Write what is left, and return the study. The finalists come in the order of their final times."""
        finals = [{"config": plain_config(trial.config), "ms": trial.final_ms} for trial in finalists]
        fitting = len(finals) * MAX_ATTRIBUTE_BYTES // len(json.dumps(finals))
        attributes: dict[str, Any] = {"finals": finals[: max(fitting, 1)]}
        if timeline is not None:
            attributes["timeline"] = timeline.to_json(MAX_ATTRIBUTE_BYTES)
        self._release_held_back()
        self._write_buffer(attributes)
        assert self._study is not None
        if sampler is not None:
            self._study.sampler = sampler
        return self._study

    def _release_held_back(self) -> None:
        self._buffer += self._held_back or []
        self._held_back = None

    def _launch_record(self, config: Config) -> dict[str, Any]:
        """The part of a trial's record that says how the config is launched."""
        # A heuristic counts by the values that it gives, which are among the traits, and not by its code.
        conditions = {name: value for name, value in self._key.conditions.items() if name != "heuristics"}
        digest = stable_digest(conditions, inexact_values(config), self._launches.traits_of(config))
        return {"grid": list(self._launches.grid_of(config) or ()), "conditions": digest}

    def _is_alike(self, record: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        has_conditions = record["conditions"] == now["conditions"] if "conditions" in record else self._old_trials_hold
        return has_conditions and record.get("grid") == now["grid"]

    @functools.cached_property
    def _old_trials_hold(self) -> bool:
        assert self._study is not None
        try:
            return legacy.adopt_study(self._study, self._key)
        except Exception as error:
            self._go_on_in_memory(error, {})
            return True

    def _frozen(self, trial: Trial) -> FrozenTrial:
        record = to_record(trial)
        if trial.status is not Status.SKIPPED:
            record |= self._launch_record(trial.config)
        if sources := self._launches.sources_of(trial.config):
            record["sources"] = dict(sources)
        shown = {name: value for name, value in record["config"].items() if _holds(self._distributions[name], value)}
        frozen = optuna.create_trial(
            state=_STATES.get(trial.status, TrialState.FAIL),
            value=trial.ms,
            params=shown,
            distributions={name: self._distributions[name] for name in shown},
            user_attrs=record,
        )
        if trial.start_s is not None and trial.end_s is not None:
            frozen.datetime_start = self.began + timedelta(seconds=trial.start_s)
            frozen.datetime_complete = self.began + timedelta(seconds=trial.end_s)
        return frozen

    def _load(self, migration: legacy.Migration) -> None:
        storage = self._storage
        if isinstance(storage, Path):
            path = storage
            if not path.exists():
                return
            try:
                storage = open_journal(path)
            except (ValueError, KeyError, TypeError, AssertionError) as error:
                if self._users_storage is not None:
                    raise
                aside = path.rename(f"{path}.damaged-{time.time_ns()}")
                message = f"a stored study is damaged ({error}), so it starts anew; the old file is now {aside}"
                warn_once(aside.parent, message)
                return
        for key in migration.keys:
            with contextlib.suppress(KeyError):
                self._study = optuna.load_study(study_name=study_name(key), storage=storage)
                self._written = list(self._study.get_trials(deepcopy=False))
                migration.note_results_under(key)
                return

    def _write_buffer(self, attributes: Mapping[str, Any]) -> None:
        trials = [self._frozen(trial) for trial in self._buffer]
        self._buffer = []
        self._due = math.inf
        self._written += trials
        try:
            self._write(trials, attributes)
        except Exception as error:
            self._go_on_in_memory(error, attributes)

    def _write(self, trials: Sequence[FrozenTrial], attributes: Mapping[str, Any]) -> None:
        if self._study is None:
            storage = open_journal(self._storage) if isinstance(self._storage, Path) else self._storage
            with quiet_optuna():
                self._study = optuna.create_study(
                    storage=storage, study_name=study_name(self._key), direction="minimize", load_if_exists=True
                )
            identity = json.loads(json.dumps(vars(self._key)))
            attributes = {"smarttune": {"format": FORMAT, **identity}, **attributes}
        if isinstance(self._storage, Path):
            _append_batch(self._storage, self._study._study_id, trials, attributes)
            return
        for name, value in attributes.items():
            self._study.set_user_attr(name, value)
        self._study.add_trials(trials)

    def _go_on_in_memory(self, error: Exception, attributes: Mapping[str, Any]) -> None:
        if self._is_in_memory or isinstance(error, Warning):
            raise error
        self._is_in_memory = True
        self._storage = optuna.storages.InMemoryStorage()
        self._study = None
        self._write(self._written, attributes)
        warn_unwritable(error, self._users_storage)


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
        shown = ("config", "status", "ms", *RESOURCES, "error")
        trials = [{name: getattr(trial, name) for name in shown} for trial in self.ranked_trials()]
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
        # A study's name begins with its kernel's, so the pattern's plain start rules out most folders.
        kernels = may_fit(re.split(r"[*?[(]", self._pattern)[0] + "*")
        paths = [self._storage] if self._storage else stored_files(store_root(), ".journal", kernels)
        for stamp, path in sorted((_stamp(path), path) for path in paths):
            if stamp[1] and self._seen.get(path) != stamp:
                self._seen[path] = stamp
                try:
                    yield from list(self._studies(JournalStorage(JournalFileBackend(str(path)))))
                except Exception as error:
                    warn_unreadable(path, error)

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
