"""What a user's compiler has built. It is used again only if nobody else could have written it, and it is whole.

Loading a binary runs its code, and so does unpickling what `compile` returned.
"""

import contextlib
import grp
import hashlib
import json
import os
import pickletools
import pwd
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
from platformdirs import user_cache_path

from smarttune.core.config import Config, config_key, digest
from smarttune.core.errors import warn_once
from smarttune.core.files import write_atomically
from smarttune.store.format import store_root
from smarttune.store.legacy import as_written

# The pickle of what `compile` returned. It is written last, so a folder without it is a compilation that was cut short.
_RECORD = ".artifact.pickle"
# The digests of the record and of the binary's files, by their paths. Earlier releases wrote none.
_DIGESTS = ".digests.json"


@dataclass(frozen=True)
class Binaries:
    """The binaries of one compiler, with a folder for each config."""

    root: Path

    def folder_of(self, config: Config) -> Path:
        return self.root / digest(config_key(config))

    def is_empty(self) -> bool:
        return not any(self.root.glob(f"*/{_RECORD}"))

    def has_record(self, config: Config) -> bool:
        """Whether the config was built. Only `read` checks that it is still whole."""
        return (self.folder_of(config) / _RECORD).exists()

    def read(self, config: Config) -> bytes | None:
        """The pickle of what `compile` returned, or None if the config has to be built."""
        folder = self.folder_of(config)
        with contextlib.suppress(OSError, ValueError):
            if not folder.is_symlink() and all(_is_private(path.resolve()) for path in [folder, *folder.rglob("*")]):
                artifact = (folder / _RECORD).read_bytes()
                return artifact if _is_whole(folder, artifact) else None
        return None

    def build(self, config: Config, compile_in: Callable[[Path], object]) -> bytes:
        """Compile the config in an empty folder, and give the pickle of what that returned."""
        folder = self.folder_of(config)
        if folder.is_symlink():
            folder.unlink()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o755, parents=True)
        result = compile_in(folder)
        artifact: bytes = cloudpickle.dumps(result)
        files = {str(path): _file_digest(path) for path in [*folder.rglob("*"), *_paths_in(result)] if _is_file(path)}
        write_atomically(folder / _DIGESTS, json.dumps([hashlib.sha256(artifact).hexdigest(), files]))
        write_atomically(folder / _RECORD, artifact)
        for path in folder.rglob("*"):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))
        return artifact


def _is_whole(folder: Path, artifact: bytes) -> bool:
    """Raises `ValueError` or `OSError` for some kinds of damage."""
    if not (folder / _DIGESTS).exists():
        # A pickle that was cut off cannot be parsed to its end, and a power failure leaves files empty.
        return bool(list(pickletools.genops(artifact))) and all(path.stat().st_size for path in folder.rglob("*.so"))
    own, files = json.loads((folder / _DIGESTS).read_bytes())
    is_same = own == hashlib.sha256(artifact).hexdigest()
    return is_same and all(_file_digest(Path(path)) == known for path, known in files.items())


def kept_binaries(name: str, built_by: str, *, may_write: bool = True) -> Binaries | None:
    """The binaries that outlast this process, or None if there is no safe place for them.

    They are in the store, unless others can write to that: they could swap a file between its check and its use.
    """
    for root in (store_root(), user_cache_path("smarttune")):
        with contextlib.suppress(OSError):
            folder = (root / "binaries" / f"{name[:80]}-{as_written(built_by)}").resolve()
            if not os.access(folder, os.W_OK):
                folder = (root / "binaries" / f"{name[:80]}-{built_by}").resolve()
            if may_write and _is_private(folder):
                folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            # The folders that were just made have the permissions that the umask leaves.
            if _is_private(folder) and os.access(folder, os.W_OK if may_write else os.R_OK):
                return Binaries(folder)
    if may_write:
        warn_once("binaries", f"binaries are not kept: they need a folder that only you can write, unlike {root}")
    return None


def _is_private(resolved: Path) -> bool:
    """Whether only this user and root can change what the path leads to, or could where it was copied from."""
    is_reachable = True
    for path in filter(Path.exists, [*reversed(resolved.parents), resolved]):
        found = path.stat()
        # A umask of 002 opens every file to the group, which is harmless below a folder that the group cannot enter.
        is_open_to_group = is_reachable and found.st_mode & stat.S_IWGRP and not _is_own_group(found.st_gid)
        # In a sticky folder, such as /tmp, others cannot rename what is not theirs.
        is_sticky = found.st_mode & stat.S_ISVTX and path != resolved
        is_shared = (found.st_mode & stat.S_IWOTH or is_open_to_group) and not is_sticky
        if is_shared or found.st_uid not in (0, os.geteuid()):
            return False
        is_reachable &= bool(found.st_mode & (stat.S_IXGRP | stat.S_IXOTH))
    return True


def _is_own_group(number: int) -> bool:
    """Whether it is the group of this user alone, as on systems whose umask is 002."""
    try:
        group = grp.getgrgid(number)
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _paths_in(result: object) -> Iterator[Path]:
    """What may name a file in a result, since `compile` can also write outside its folder."""
    if isinstance(result, str | Path):
        yield Path(result).absolute()
    elif isinstance(result, list | tuple | dict):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _paths_in(item)


def _is_file(path: Path) -> bool:
    # `Path.is_file` raises for a text that is too long for a path, such as a kernel's source.
    return os.path.isfile(path)  # noqa: PTH113


def _file_digest(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            found.update(block)
    return found.hexdigest()
