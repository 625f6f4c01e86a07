"""Where things are stored, and what studies are called. `docs/storage.md` describes the format."""

import contextlib
import os
from pathlib import Path

from platformdirs import user_cache_path

from smarttune.core.config import digest
from smarttune.core.errors import describe, warn_once
from smarttune.core.keys import StoreKey

FORMAT = 1


def store_root() -> Path:
    chosen = os.environ.get("SMARTTUNE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("smarttune")


def warn_unwritable(error: BaseException, place: object = None) -> None:
    place = place or store_root()
    warn_once(place, f"results cannot be stored, and stay in memory; set SMARTTUNE_DIR or storage=. {describe(error)}")


def kernel_place(key: StoreKey) -> Path:
    """Within the store, the folder for all shapes of one kernel, on one kind of device, with one compiler."""
    return Path(f"v{FORMAT}", f"{key.kernel[:80]}-{digest(key.source, key.device, key.compiler)}")


def binaries_folder(name: str) -> Path | None:
    """For what a user's compiler builds, or None if the store cannot be written."""
    folder = store_root() / "binaries" / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def study_id(key: StoreKey) -> str:
    return digest(key.kernel, key.source, key.device, key.compiler, key.timer, key.key)


def study_name(key: StoreKey) -> str:
    scalars = [f"{name}={value}" for name, value in key.key.items() if isinstance(value, int)]
    shown = ", ".join(scalars or [f"{name}={value}" for name, value in key.key.items()])
    return f"{key.kernel[:80]}({shown[:120]}) {study_id(key)}"
