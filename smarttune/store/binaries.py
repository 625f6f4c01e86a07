"""What a user's compiler has built. It is used again only if this user built it, and it has not changed since.

Loading a binary runs its code, and so does unpickling what `compile` returned. Each config's record is therefore signed
with a secret that lies outside the store. Permissions alone would not do: an unpacked archive has ordinary ones.
"""

import contextlib
import grp
import hashlib
import hmac
import json
import os
import pwd
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
from platformdirs import user_cache_path, user_state_path

from smarttune.core.config import Config, config_key, digest, stable_digest
from smarttune.core.errors import warn_once
from smarttune.core.files import write_atomically
from smarttune.store.format import store_root

# It has a line with the signature of the rest, a line with the files' digests as JSON, and then the pickle.
_RECORD = ".artifact.pickle"


@dataclass(frozen=True)
class Binaries:
    """The binaries of one compiler, with a folder for each config. A private temporary folder needs no secret."""

    root: Path
    secret: bytes = field(default=b"", repr=False)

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
        with contextlib.suppress(OSError):
            signature, _, signed = (folder / _RECORD).read_bytes().partition(b"\n")
            if hmac.compare_digest(signature, self._signature(folder, signed)):
                files, _, artifact = signed.partition(b"\n")
                if all(_file_digest(Path(path)) == known for path, known in json.loads(files).items()):
                    return artifact
        return None

    def build(self, config: Config, compile_in: Callable[[Path], object]) -> bytes:
        """Compile the config in an empty folder, and give the pickle of what that returned."""
        folder = self.folder_of(config)
        if folder.is_symlink():
            folder.unlink()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        result = compile_in(folder)
        artifact: bytes = cloudpickle.dumps(result)
        files = {str(path): _file_digest(path) for path in [*folder.rglob("*"), *_paths_in(result)] if _is_file(path)}
        signed = json.dumps(files).encode() + b"\n" + artifact
        write_atomically(folder / _RECORD, self._signature(folder, signed) + b"\n" + signed)
        return artifact

    def _signature(self, folder: Path, signed: bytes) -> bytes:
        """It covers the folder too, so a record that was moved, or copied to another config, does not pass."""
        return hmac.digest(self.secret, bytes(folder) + b"\0" + signed, "sha256").hex().encode()


def kept_binaries(name: str, built_by: str, *, may_write: bool = True) -> Binaries | None:
    """The binaries that outlast this process, or None if there is no safe place for them.

    They are in the store, unless others can write to that: they could swap a file between its check and its use.
    """
    try:
        secret = _secret(may_write)
    except OSError as error:
        if may_write:
            warn_once("secret", f"binaries cannot be signed, so they are not kept; set XDG_STATE_HOME. {error}")
        return None
    # Each secret has its own folder, so that nobody rebuilds a binary that someone else is about to load.
    place = f"{name[:80]}-{stable_digest(built_by, secret.hex())}"
    for root in (store_root(), user_cache_path("smarttune")):
        with contextlib.suppress(OSError):
            folder = (root / "binaries" / place).resolve()
            if may_write and _is_private(folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The folders that were just made have the permissions that the umask leaves.
            if _is_private(folder) and os.access(folder, os.W_OK if may_write else os.R_OK):
                return Binaries(folder, secret)
    if may_write:
        warn_once("binaries", f"binaries are not kept: they need a folder that only you can write, unlike {root}")
    return None


def _secret(may_write: bool) -> bytes:
    path = user_state_path("smarttune") / "binaries.key"
    if may_write and not (path.exists() and path.stat().st_size):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            # A power failure can leave an empty file.
            write_atomically(path, secrets.token_hex(), replace=path.exists() and not path.stat().st_size)
    return path.read_bytes()


def _is_private(folder: Path) -> bool:
    """Whether only this user and root can change what the resolved path leads to."""
    for path in filter(Path.exists, [*reversed(folder.parents), folder]):
        found = path.stat()
        is_shared = found.st_mode & stat.S_IWOTH or (found.st_mode & stat.S_IWGRP and not _is_own_group(found.st_gid))
        # In a sticky folder, such as /tmp, others cannot rename what is not theirs.
        is_sticky = found.st_mode & stat.S_ISVTX and path != folder
        if found.st_uid not in (0, os.geteuid()) or (is_shared and not is_sticky):
            return False
        if not found.st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            return True  # Nobody else can reach anything below.
    return True


def _is_own_group(number: int) -> bool:
    """Whether it is the group of this user alone, as on systems whose umask is 002."""
    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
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
