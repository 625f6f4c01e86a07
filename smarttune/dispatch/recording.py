"""Recording this process's launches, and compiling ahead those that an earlier run has made after the same start."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeAlias

import triton
from triton import JITFunction
from triton.runtime import Autotuner

from smarttune.bench.machine import Machine
from smarttune.core.config import counted
from smarttune.core.errors import LOGGER, SettingError, describe
from smarttune.core.settings import default_workers
from smarttune.core.threads import fork_safe_lock
from smarttune.dispatch.expecting import Expecting
from smarttune.dispatch.lookup import Lookup
from smarttune.dispatch.traced import launchable, stored_winners_of
from smarttune.engine.session import SESSION
from smarttune.search.pruning import LONGEST_LIST, outliers
from smarttune.store.format import store_root
from smarttune.store.records import RecordedLaunch, RecordFile, record_from
from smarttune.triton_compat.compile_worker import COMPILER
from smarttune.triton_compat.compiler import Specialisation, cache_name, cached_files, compiler_hooks, is_cached
from smarttune.triton_compat.first_launches import Sizes
from smarttune.triton_compat.plain_launches import (
    LiveKernels,
    compiler_build,
    leaving_hashes_open,
    live_specialisation,
    plain_launch,
)

# A recorded launch, with its kernel in this process and the tuner above that.
LiveLaunch: TypeAlias = tuple[RecordedLaunch, JITFunction, Autotuner | None]


class Recording:
    """What one process keeps of the records in one store."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._file: RecordFile | None = None
        # The kernels that have been met, in order, each with whether the records that begin with it have been read.
        self._met: dict[str, bool] = {}
        # Recorded launches that may be yet to come, but whose kernels have not been imported.
        self._awaited: list[RecordedLaunch] = []
        self._withheld: list[Callable[[], object]] = []
        # The launches so far, also those of modes that store nothing.
        self.launches: dict[str, RecordedLaunch] = {}

    def add(self, launch: RecordedLaunch, *, stores: bool) -> None:
        with self._lock:
            self._met.setdefault(launch.kernel, False)
            self.launches[launch.identity] = launch
            if stores:
                self._file = self._file or RecordFile(launch.kernel)
                self._file.add(launch)

    def withhold(self, launch: RecordedLaunch, forget: Callable[[], object]) -> None:
        """Leave out a launch whose config is no winner. `forget` has its binary's next launch count as the first."""
        with self._lock:
            self._file = self._file or RecordFile(launch.kernel)
            self._withheld.append(forget)

    def release_withheld(self) -> None:
        """From now on, a launch of a binary that was withheld is recorded as any other."""
        with self._lock:
            while self._withheld:
                self._withheld.pop()()

    def add_winner(self, lookup: Lookup, config: triton.Config) -> None:
        """Record the winner of a search that has outlasted its launch. The program may never launch that."""
        call = lookup.call
        own = call.config_set.space.find(json.loads(lookup.key_of(config)))
        for function, spec in call.foreseen_launches(own or config.all_kwargs()) if SESSION.store.keeps_records else ():
            parts = function, spec, call.machine.target
            self.add(plain_launch(*parts, cache_name(*parts)), stores=True)

    def add_sizes(self, place: str, sizes: Sizes, varying: Collection[str] = ()) -> None:
        with self._lock:
            if self._file is not None:
                self._file.add_sizes(place, sizes)
                self._file.add_varying(place, varying)

    def compile_ahead(self, kernel: str) -> None:
        """The kernel lacks a binary or a winner. So the later ones of its record probably do too."""
        try:
            launches = self._take_live_launches(kernel)
            if launches and not compiler_hooks():
                _expect(launches)
        except SettingError:
            raise
        except Exception as error:
            LOGGER.debug("nothing is compiled ahead: %s", describe(error))

    def _take_live_launches(self, kernel: str) -> list[LiveLaunch]:
        with self._lock:
            self._met.setdefault(kernel, False)
            unread = [name for name, was_read in self._met.items() if not was_read]
            self._met = dict.fromkeys(self._met, True)
            new = [launch for name in unread for launch in _launches_after(name)]
            # Looking through all objects takes time, so a launch gets that only once.
            kernels = LiveKernels(may_scan=bool(new))
            awaited = {launch.portable.identity: launch for launch in [*self._awaited, *new]}
            found = [(launch, kernels.find(launch.place)) for launch in awaited.values()]
            self._awaited = [launch for launch, live in found if live is None]
        return [(launch, *live) for launch, live in found if live is not None]


def _launches_after(kernel: str) -> list[RecordedLaunch]:
    """The launches of the records that begin with the kernel, but for those whose binaries are plainly there."""
    records = [record_from(kernel), *(each for export in SESSION.store.loaded_exports() for each in export.records)]
    records = [record for record in records if record.launches and record.launches[0].kernel == kernel]
    if not records:
        return []
    here = compiler_build(), Machine.default().target.name
    launches = [launch for record in records for launch in record.launches]
    of_here = (launch for launch in launches if (launch.compiler, launch.target) == here)
    cached = {launch.portable.identity for launch in of_here if cached_files(launch.kernel, launch.binary)}
    return [launch for launch in launches if launch.portable.identity not in cached]


def _expect(launches: list[LiveLaunch]) -> None:
    expecting = Expecting()
    workers = default_workers()
    added = SESSION.recalled.added
    with leaving_hashes_open() as open_hash_of:
        for launch, function, tuner in launches:
            try:
                open_hash_of(function)
                specs = list(_specialisations(launch, function, tuner, expecting))
                missing = [(function, spec) for spec in specs if not is_cached(function, spec, expecting.target)]
                builds = expecting.builds(missing, outliers if len(specs) > 1 else None)
            except Exception as error:
                LOGGER.debug("a recorded launch of %r is passed over: %s", launch.kernel, describe(error))
            else:
                SESSION.recalled.add("record", builds, COMPILER, workers)
    if count := SESSION.recalled.added - added:
        LOGGER.info("compiling ahead %s that an earlier run has needed", counted(count, "build"))


def _specialisations(
    launch: RecordedLaunch, function: JITFunction, tuner: Autotuner | None, expecting: Expecting
) -> Iterator[Specialisation]:
    """The launch as it was. But if the kernel has lost its winners, as to a new Triton, its whole list is due."""
    yield live_specialisation(function, launch, expecting.target)
    if tuner is None or SESSION.mode_of().name not in ("tune", "retune"):
        return
    configs = launchable(tuner, tuner.configs)
    if 1 < len(configs) <= LONGEST_LIST and not stored_winners_of(tuner, count=1):
        for config in configs:
            with contextlib.suppress(Exception):
                yield live_specialisation(function, launch, expecting.target, config.all_kwargs())


_recordings: dict[tuple[int, Path], Recording] = {}
_lock = fork_safe_lock()


def recording() -> Recording:
    """A forked child has its own."""
    with _lock:
        return _recordings.setdefault((os.getpid(), store_root()), Recording())
