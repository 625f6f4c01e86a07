"""What each search of a kernel leaves for the next: compile times, resources, and run times at its shape."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from smarttune.core.files import write_whole
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import Experience, Subject
from smarttune.core.trial import Status, Trial
from smarttune.store.records import from_record, to_record
from smarttune.store.store import FORMAT, kernel_folder, study_id

# Only the nearest shapes are read, so that time and memory do not grow with the store.
MOST_EXPERIENCES = 8
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


def nearest_experiences(folder: Path, subject: Subject) -> list[tuple[Path, Experience]]:
    """Without their trials. A file that cannot be read is passed over: it would only have saved time."""
    found: list[tuple[Path, Experience]] = []
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob("*.jsonl")):
            with contextlib.suppress(*_UNREADABLE), path.open() as file:
                head = json.loads(file.readline())
                found.append((path, Experience(str(head["specialisation"]), tuple(map(int, head["sizes"])), ())))
    return sorted(found, key=lambda each: subject.distance(each[1]))[:MOST_EXPERIENCES]


def load_experiences(subject: Subject) -> list[Experience]:
    experiences = []
    for path, experience in nearest_experiences(kernel_folder(subject), subject):
        with contextlib.suppress(*_UNREADABLE):
            records = map(json.loads, path.read_text().splitlines()[1:])
            trials = [each for each in map(from_record, records) if each and not is_host_trouble(each.error)]
            experiences.append(replace(experience, trials=trials))
    return experiences


def save_experience(subject: Subject, trials: Sequence[Trial]) -> None:
    """Configs that only earlier searches of the subject have tried are kept. Raises `OSError`."""
    path, found = kernel_folder(subject) / f"{study_id(subject)}.jsonl", {}
    with contextlib.suppress(*_UNREADABLE):
        first, *records = map(json.loads, path.read_text().splitlines())
        if first["specialisation"] == subject.specialisation:
            found = {trial.key: trial for trial in map(from_record, records) if trial}
    for trial in trials:
        if trial.status is not Status.SKIPPED or (trial.built and trial.key not in found):
            found[trial.key] = trial
    head = {"format": FORMAT, "specialisation": subject.specialisation, "sizes": subject.sizes}
    write_whole(path, "".join(json.dumps(line) + "\n" for line in [head, *map(to_record, found.values())]))
