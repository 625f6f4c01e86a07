"""What each search of a kernel leaves for the next: compile times, resources, and run times at its shape."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from smarttune.core.aliases import renamed
from smarttune.core.concealing import Redactor
from smarttune.core.files import write_atomically
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.trial import Status, Trial
from smarttune.store.folders import PAST_SUFFIX, UNREADABLE, kernel_folder, past_shape
from smarttune.store.format import FORMAT, from_record, to_record
from smarttune.store.former_names import folders_of, study_file

# Only the nearest shapes are read, so that time and memory do not grow with the store.
MAX_PAST_SEARCHES = 8


def nearest_past_searches(folder: Path, study_key: StudyKey) -> list[Path]:
    shape = past_shape(study_key.specialisation, study_key.sizes)
    indexes = map(kernel_folder, folders_of(folder, study_key))
    near = [(each, index.path) for index in indexes for each in index.past_searches(shape, MAX_PAST_SEARCHES)]
    return [path / each.name for each, path in sorted(near)[:MAX_PAST_SEARCHES]]


def load_past_searches(folder: Path, study_key: StudyKey) -> list[PastSearch]:
    """The nearest comes first. A file that cannot be read is passed over: it would only have saved time."""
    past_searches = []
    for path in nearest_past_searches(folder, study_key):
        with contextlib.suppress(*UNREADABLE):
            head, *records = map(json.loads, path.read_text().splitlines())
            trials = [each for each in map(from_record, records) if each and not is_host_trouble(each.error)]
            specialisation = renamed(str(head["specialisation"]))
            past_searches.append(PastSearch(specialisation, tuple(map(int, head["sizes"])), trials))
    return past_searches


def save_past_search(folder: Path, study_key: StudyKey, trials: Sequence[Trial]) -> None:
    """Configs that only earlier runs of the study have tried are kept. Raises `OSError`."""
    path, found = study_file(folder, study_key, PAST_SUFFIX), {}
    with contextlib.suppress(*UNREADABLE):
        first, *records = map(json.loads, path.read_text().splitlines())
        if renamed(first["specialisation"]) == study_key.specialisation:
            found = {trial.key: trial for trial in map(from_record, records) if trial}
    for trial in map(Redactor(study_key.key).trial, trials):
        if trial.status is not Status.SKIPPED or (trial.built and trial.key not in found):
            found[trial.key] = trial
    head = {"format": FORMAT, "specialisation": study_key.specialisation, "sizes": study_key.sizes}
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in [head, *map(to_record, found.values())]))
