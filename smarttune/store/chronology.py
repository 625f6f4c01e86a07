"""When winners were stored and used, in an order that holds whatever the hosts' clocks say.

A stamp is the time by the store's clock, raised if need be above every stamp that it could be compared with. A use is
recorded in the name of a new file, so writers need no lock, and none can undo another's record.
"""

import contextlib
import json
import re
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from smarttune.core.config import stable_digest
from smarttune.store.folders import UNREADABLE, USE_SUFFIX, kernel_folder, subfolders
from smarttune.store.format import store_time
from smarttune.store.winner import Winner

# Earlier releases kept all uses of a folder in this one file. It is still read.
USAGE_FILE = "usage.json"
USE_NAME = re.compile(rf"([0-9a-f]{{16}}|source-(?:defined|made)-[0-9a-f]{{16}})-(\d+\.\d+){re.escape(USE_SUFFIX)}")
# How far a stamp lies at least after an earlier one, in seconds.
_TICK = 1e-5


class Usage:
    """What winners alone cannot tell of a kernel's source: where it is defined, and what of it is still in use."""

    def __init__(self, folder: Path) -> None:
        self._folder = kernel_folder(folder)
        sources = dict(self._uses("source").values())
        self._former_uses: dict[str, float] = {}
        with contextlib.suppress(*UNREADABLE, AttributeError):
            data = json.loads((folder / USAGE_FILE).read_bytes())
            self._former_uses = {name: float(used) for name, used in data["winners"].items()}
            for name in map(definition_name, data["definitions"]):
                sources[name] = max(sources.get(name, 0.0), float(data["used"]))
        # Each is a `definition_name`. Two modules may define the same source.
        self.definitions = set(sources)
        # When a winner was last stored, or was used after another source of the same name had been.
        self.used = max(sources.values(), default=0.0)

    @property
    def is_from_factory(self) -> bool:
        """Whether it is a nested function, a lambda or an object, of which one definition may make several."""
        return any(name.startswith("source-made-") for name in self.definitions)

    def last_use_of(self, winner: Winner) -> float:
        """A use is recorded only if the winner's key has a later one."""
        name = winner_id(winner)
        recorded = (stamp for _, stamp in self._uses(name).values())
        return max(winner.published, self._former_uses.get(name, 0.0), *recorded)

    def record(self, name: str, stamp: float) -> None:
        """Record a use of a `definition_name` or a `winner_id`, in place of its earlier ones. Raises `OSError`."""
        self._folder.path.mkdir(parents=True, exist_ok=True)
        (self._folder.path / f"{name}-{stamp!r}{USE_SUFFIX}").touch()
        for path, (other, earlier) in self._uses(name.partition("-")[0]).items():
            if other == name and earlier < stamp:
                path.unlink(missing_ok=True)

    def _uses(self, subject: str) -> dict[Path, tuple[str, float]]:
        """By file, the name and the stamp of each use of "source" or of a winner. The latest comes last."""
        matches = ((path, USE_NAME.fullmatch(path.name)) for path in self._folder.files_with_id(subject, USE_SUFFIX))
        uses = [(path, (match[1], float(match[2]))) for path, match in matches if match]
        return dict(sorted(uses, key=lambda use: use[1][1]))


def definition_name(definition: str) -> str:
    """The name under which uses of a source are recorded. The definition is `module:qualified name`."""
    return f"source-{'made' if '<' in definition else 'defined'}-{stable_digest(definition)}"


def winner_id(winner: Winner) -> str:
    """It is made of fields that hold no digest of code, since those may be renamed."""
    return stable_digest(winner.published, winner.ms)


def stamped(winner: Winner, folder: Path, rivals: Iterable[Winner]) -> Winner:
    """The winner as it is to be stored in the folder: later than its key's `rivals`, and than its other sources."""
    folder.mkdir(parents=True, exist_ok=True)
    usage = Usage(folder)
    earlier = [*map(usage.last_use_of, rivals), *stamps_of_other_sources(folder, winner, reads_all=True)]
    # A file's time is too coarse to correct the host's by less than a second.
    skew = round(store_time(folder) - time.time())
    return replace(winner, published=_after(earlier, winner.published + skew))


def stamp_after(folder: Path, earlier: Iterable[float]) -> float:
    return _after(earlier, store_time(folder))


def stamps_of_other_sources(folder: Path, winner: Winner, *, reads_all: bool) -> list[float]:
    """When each other source with the winner's name, device and compiler was last stored or used.

    Without `reads_all`, only one winner of each is read. The stamp is then no earlier than the source's first.
    """
    stamps = []
    for other in subfolders(folder.parent).of(winner.kernel):
        if other.path != folder:
            sample = other.sample()
            if sample is None or (sample.device, sample.compiler) == (winner.device, winner.compiler):
                stamps.append(max(Usage(other.path).used, other.latest_stamp(reads_all=reads_all)))
    return stamps


def _after(earlier: Iterable[float], now: float) -> float:
    return max([now, *(stamp + _TICK for stamp in earlier)])
