"""Where things are stored, and what studies are called. `docs/storage.md` describes the format."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from smarttune.core.config import digest
from smarttune.core.errors import describe, warn_once
from smarttune.core.keys import StudyKey

if TYPE_CHECKING:
    from smarttune.store.remote import RemoteStore

FORMAT = 1
# On a Dask worker, this stands in for the store.
borrowed: "RemoteStore | None" = None


def store_root() -> Path:
    chosen = os.environ.get("SMARTTUNE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("smarttune")


def warn_unwritable(error: BaseException, place: object = None) -> None:
    place = place or store_root()
    warn_once(place, f"results cannot be stored, and stay in memory; set SMARTTUNE_DIR or storage=. {describe(error)}")


def kernel_folder(study_key: StudyKey) -> Path:
    """Holds all shapes of one kernel, on one kind of device, with one compiler."""
    if borrowed is None:
        return store_root() / kernel_place(study_key)
    borrowed.provide(study_key)
    return borrowed.root / kernel_place(study_key)


def kernel_place(study_key: StudyKey) -> Path:
    return Path(
        f"v{FORMAT}", f"{study_key.kernel[:80]}-{digest(study_key.source, study_key.device, study_key.compiler)}"
    )


def binaries_folder(name: str) -> Path | None:
    """For what a user's compiler builds, or None if the store cannot be written."""
    folder = store_root() / "binaries" / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def study_id(study_key: StudyKey) -> str:
    return digest(
        study_key.kernel, study_key.source, study_key.device, study_key.compiler, study_key.timer, study_key.key
    )


def study_name(study_key: StudyKey) -> str:
    scalars = [f"{name}={value}" for name, value in study_key.key.items() if isinstance(value, int)]
    shown = ", ".join(scalars or [f"{name}={value}" for name, value in study_key.key.items()])
    return f"{study_key.kernel[:80]}({shown[:120]}) {study_id(study_key)}"
