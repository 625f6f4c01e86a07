"""Records of what a program launches: its kernels, each with the types, constants and options that it is compiled for.

A record is a file of JSON lines, named after the program and its first kernel. Every run appends what is new, so ranks
need no lock, and a process that is killed loses nothing.
"""

import contextlib
import functools
import glob
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from smarttune.core.config import stable_digest
from smarttune.core.errors import InputError
from smarttune.core.files import read_user_file, write_atomically
from smarttune.store.format import UNREADABLE, program_name, store_root

FOLDER = "launches"
FILE_NAME = re.compile(r"(.+)-[0-9a-f]{16}\.jsonl", re.DOTALL)
# A record that is full loses the launches that the present run has not made. After that, it takes no more.
MAX_LAUNCHES = 4096


@dataclass(frozen=True)
class RecordedLaunch:
    """One way in which a kernel was compiled. `triton_compat/plain_launches.py` has the form of its arguments."""

    kernel: str
    # The module and the qualified name.
    place: str
    arguments: Mapping[str, Any]
    # Those that do not have their defaults.
    options: Mapping[str, Any]
    # The rest says which binary that gave, and a JSON export leaves it out. First, the Triton and the GPU.
    compiler: str = ""
    target: str = ""
    # A digest of all that the binary depends on but the arguments, and the binary's name in Triton's cache.
    code: str = ""
    binary: str = ""

    @classmethod
    def from_json(cls, data: Any) -> "RecordedLaunch":
        """Raises `ValueError` if it is no launch."""
        kinds = {name: dict if name in ("arguments", "options") else str for name in cls.__dataclass_fields__}
        if not isinstance(data, dict) or not {"kernel", "place", "arguments", "options"} <= data.keys():
            raise ValueError("it needs a kernel, a place, arguments and options")
        known = {name: data[name] for name in kinds if name in data}
        for name, value in known.items():
            if not isinstance(value, kinds[name]):
                raise ValueError(f"{name} must be {'an object' if kinds[name] is dict else 'a string'}")
        return cls(**known)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name in self.__dataclass_fields__ if (value := getattr(self, name)) != ""}

    @functools.cached_property
    def identity(self) -> str:
        return stable_digest(vars(self))

    @property
    def binary_identity(self) -> str:
        """Launches with the same one can share a binary."""
        return stable_digest(self.code, self.arguments)

    @property
    def portable(self) -> "RecordedLaunch":
        """The launch as it would be with any Triton, on any GPU."""
        return replace(self, compiler="", target="", code="", binary="")


@dataclass
class Record:
    """A program's launches, in the order in which they were first made."""

    launches: list[RecordedLaunch] = field(default_factory=list)
    # By a kernel's place: the first value of each whole-number argument, and the names of those that have had others.
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    varying: dict[str, set[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Lines that are damaged are passed over, since they would only have saved time."""
        record = cls()
        lines = []
        with contextlib.suppress(InputError):
            lines = read_user_file(path).splitlines()
        for line in dict.fromkeys(lines):
            with contextlib.suppress(*UNREADABLE):
                data = json.loads(line)
                if "sizes" in data:
                    record.sizes.setdefault(data["place"], dict(data["sizes"]))
                elif "varying" in data:
                    record.varying.setdefault(data["place"], set()).update(map(str, data["varying"]))
                else:
                    record.launches.append(RecordedLaunch.from_json(data))
        return record


class RecordFile:
    """The record that this process adds to. Trouble with the file costs only the record."""

    def __init__(self, first_kernel: str) -> None:
        self.path = _path_of(first_kernel)
        self._record = Record.read(self.path)
        self._stored = {launch.identity for launch in self._record.launches}
        # This run's launches, by their identities.
        self.own: dict[str, RecordedLaunch] = {}

    def add(self, launch: RecordedLaunch) -> None:
        if launch.identity in self.own or len(self.own) >= MAX_LAUNCHES:
            return
        self.own[launch.identity] = launch
        if launch.identity in self._stored:
            return
        self._stored.add(launch.identity)
        if len(self._stored) <= MAX_LAUNCHES:
            self._append(launch.to_json())
            return
        self._stored = set(self.own)
        lines = [each.to_json() for each in self.own.values()]
        lines += [{"place": place, "sizes": sizes} for place, sizes in self._record.sizes.items()]
        lines += [{"place": place, "varying": sorted(names)} for place, names in self._record.varying.items()]
        with contextlib.suppress(OSError):
            write_atomically(self.path, "".join(map(_line, lines)))

    def add_sizes(self, place: str, sizes: Mapping[str, int]) -> None:
        """Note the values of a launch's whole-number arguments."""
        if sizes and place not in self._record.sizes:
            self._record.sizes[place] = dict(sizes)
            self._append({"place": place, "sizes": sizes})
        first = self._record.sizes.get(place, {})
        self.add_varying(place, (name for name, value in sizes.items() if first.get(name, value) != value))

    def add_varying(self, place: str, names: Iterable[str]) -> None:
        if new := set(names) - self._record.varying.get(place, set()):
            self._record.varying.setdefault(place, set()).update(new)
            self._append({"place": place, "varying": sorted(new)})

    def _append(self, data: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(_line(data).encode())


def _line(data: Mapping[str, Any]) -> str:
    """The line break comes first, so that a line which was cut off does not spoil the next."""
    return "\n" + json.dumps(data)


def _path_of(first_kernel: str) -> Path:
    return store_root() / FOLDER / f"{first_kernel[:80]}-{program_name()}.jsonl"


def record_files(first_kernel: str | None = None, root: Path | None = None) -> list[Path]:
    """All of them, or those of the programs that begin with this kernel. `root` names another store."""
    pattern = "*" if first_kernel is None else f"{glob.escape(first_kernel[:80])}-{'?' * 16}.jsonl"
    with contextlib.suppress(OSError):
        paths = ((root or store_root()) / FOLDER).glob(pattern)
        return sorted(path for path in paths if FILE_NAME.fullmatch(path.name))
    return []


def record_from(first_kernel: str) -> Record:
    """This program's record if it begins with the kernel, or else the latest such record of any program."""
    path = _path_of(first_kernel)
    with contextlib.suppress(OSError):
        if not path.exists():
            path = max(record_files(first_kernel), key=lambda each: each.stat().st_mtime, default=path)
    return Record.read(path)
