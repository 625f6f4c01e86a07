"""Where things are stored, and what studies are called. `docs/storage.md` describes the format."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from smarttune.core.config import digest
from smarttune.core.errors import describe, warn_once
from smarttune.core.keys import Subject

if TYPE_CHECKING:
    from smarttune.store.remote import Borrowed

FORMAT = 1
# On a Dask worker, this stands in for the store.
borrowed: "Borrowed | None" = None


def store_root() -> Path:
    chosen = os.environ.get("SMARTTUNE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("smarttune")


def warn_unwritable(error: BaseException, place: object = None) -> None:
    place = place or store_root()
    warn_once(place, f"results cannot be stored, and stay in memory; set SMARTTUNE_DIR or storage=. {describe(error)}")


def kernel_folder(subject: Subject) -> Path:
    """Holds all shapes of one kernel, on one kind of device, with one compiler."""
    if borrowed is None:
        return store_root() / kernel_place(subject)
    borrowed.provide(subject)
    return borrowed.root / kernel_place(subject)


def kernel_place(subject: Subject) -> Path:
    return Path(f"v{FORMAT}", f"{subject.kernel[:80]}-{digest(subject.source, subject.device, subject.compiler)}")


def binaries_folder(name: str) -> Path | None:
    """For what a user's compiler builds, or None if the store cannot be written."""
    folder = store_root() / "binaries" / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def study_id(subject: Subject) -> str:
    return digest(subject.kernel, subject.source, subject.device, subject.compiler, subject.timer, subject.key)


def study_name(subject: Subject) -> str:
    scalars = [f"{name}={value}" for name, value in subject.key.items() if isinstance(value, int)]
    shown = ", ".join(scalars or [f"{name}={value}" for name, value in subject.key.items()])
    return f"{subject.kernel[:80]}({shown[:120]}) {study_id(subject)}"
