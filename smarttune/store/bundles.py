"""Bundles: an export together with its binaries, as one zip file that is used from memory."""

import hashlib
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smarttune.core.config import different_names
from smarttune.core.errors import InputError
from smarttune.core.files import read_user_file
from smarttune.store.format import UNREADABLE
from smarttune.store.records import RecordedLaunch

MAX_BUNDLE_BYTES = 2 << 30
EXPORT_FILE = "export.json"
_INDEX_FILE = "binaries.json"
_MODULES = "modules/"
_ZIP_START = b"PK\x03\x04"
# The zip file's comment ends the file. It is this text, and then a checksum of all that comes before the checksum.
_SEAL = b"smarttune bundle "
_CHECKSUM_BYTES = 64


@dataclass(frozen=True)
class BundledBinary:
    """One compiled kernel of a bundle."""

    launch: RecordedLaunch
    # The names of its files, in the folder `launch.binary`.
    files: tuple[str, ...]
    # The types of the sizes that vary. The binary takes them as arguments, even where the launch has the constant 1.
    varying: Mapping[str, str] = field(default_factory=dict)

    def less_specialised(self, arguments: Mapping[str, Any]) -> list[str] | None:
        """The arguments of which it assumes less than it could, or None if it cannot take them all."""
        own = self.launch.arguments
        different = different_names(own, arguments)
        for name in different:
            kind = self.varying.get(name)
            is_general = own.get(name) in ([kind, ""], [kind, None])
            if not (is_general and repr(arguments.get(name)) in map(repr, ([kind, "D"], ["constexpr", 1]))):
                return None
        return sorted(different)


class Bundle:
    """The files of a bundle that has been read and found whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_user_file(path, MAX_BUNDLE_BYTES)
        sealed = memoryview(content)[:-_CHECKSUM_BYTES]
        damage = f"{path} is damaged, or is no bundle of smarttune"
        if sealed[-len(_SEAL) :] != _SEAL or _checksum(sealed) != content[-_CHECKSUM_BYTES:]:
            raise InputError(f"{damage}: it was cut off or changed after it was written. Copy or export it again")
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
            self.export = self.read(EXPORT_FILE)
            self.binaries = [
                BundledBinary(RecordedLaunch.from_json(each), tuple(each["files"]), dict(each["varying"]))
                for each in json.loads(self.read(_INDEX_FILE))
            ]
        except (*UNREADABLE, zipfile.BadZipFile) as error:
            raise InputError(f"{damage}: {error}") from None
        # The C modules through which Triton launches, by the names that `triton_compat/c_modules.py` gives them.
        self.modules = {name.removeprefix(_MODULES) for name in self._zip.namelist() if name.startswith(_MODULES)}
        self._by_code: dict[str, list[BundledBinary]] = defaultdict(list)
        for binary in self.binaries:
            self._by_code[binary.launch.code].append(binary)

    def read(self, name: str) -> bytes:
        return self._zip.read(name)

    def read_module(self, name: str) -> bytes:
        return self.read(_MODULES + name)

    def files_of(self, binary: BundledBinary) -> dict[str, bytes]:
        return {name: self.read(f"{binary.launch.binary}/{name}") for name in binary.files}

    def binary_for(self, launch: RecordedLaunch) -> BundledBinary | None:
        """The most specialised binary that can take the launch."""
        rivals = ((each.less_specialised(launch.arguments), each) for each in self._by_code.get(launch.code, ()))
        fitting = [(len(names), each) for names, each in rivals if names is not None]
        return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def is_bundle(path: Path) -> bool:
    """Whether the file looks like one, even if it is damaged. A pipe is not looked into, since that would empty it."""
    try:
        if not path.is_file() or path.suffix == ".bundle":
            return path.suffix == ".bundle"
        with path.open("rb") as file:
            start = file.read(len(_ZIP_START))
            file.seek(max(path.stat().st_size - len(_SEAL) - _CHECKSUM_BYTES, 0))
            return start == _ZIP_START or file.read(len(_SEAL)) == _SEAL
    except OSError:
        return False


def bundle_content(
    export: str, binaries: Iterable[tuple[BundledBinary, Mapping[str, bytes]]], modules: Mapping[str, bytes]
) -> bytes:
    """The same parts always give the same bytes. Each binary comes with its files."""
    files = {EXPORT_FILE: export.encode()} | {_MODULES + name: content for name, content in modules.items()}
    index = []
    for binary, contents in binaries:
        index.append(binary.launch.to_json() | {"files": binary.files, "varying": binary.varying})
        files |= {f"{binary.launch.binary}/{name}": content for name, content in contents.items()}
    files[_INDEX_FILE] = json.dumps(sorted(index, key=repr)).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _SEAL + bytes(_CHECKSUM_BYTES)
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    sealed = buffer.getvalue()[:-_CHECKSUM_BYTES]
    if len(sealed) + _CHECKSUM_BYTES > MAX_BUNDLE_BYTES:
        raise InputError(f"the bundle would be larger than the limit of {MAX_BUNDLE_BYTES >> 20} MiB: add --kernel")
    return sealed + _checksum(sealed)


def _checksum(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
