"""Collecting a bundle's binaries: those of the recorded launches, and others for the sizes that vary.

It works from Triton's cache alone, and so imports none of the user's modules.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from smarttune.core.backend import Task
from smarttune.core.config import counted
from smarttune.core.host import Environment
from smarttune.engine.session import SESSION
from smarttune.export.bundle import Binaries
from smarttune.export.selection import listed, note
from smarttune.report.summary import bar
from smarttune.store.bundles import BundledBinary
from smarttune.store.records import Record, RecordedLaunch
from smarttune.triton_compat.bundled import metadata_of, read_binary, respecialise
from smarttune.triton_compat.c_modules import modules_for
from smarttune.triton_compat.compile_worker import COMPILER, in_environment
from smarttune.triton_compat.compiler import cache_folder, cached_files
from smarttune.triton_compat.plain_launches import is_of_this_build, signature_of
from smarttune.workers.interface import TaskResult

# With more sizes that vary, a kernel gets each size's three ways one at a time, and not all their combinations.
MAX_COMBINED = 3


def collect(records: Sequence[Record]) -> tuple[Binaries, dict[str, bytes]]:
    """The binaries with their files, and the C modules by name. Standard error says what is missing."""
    varying: dict[str, set[str]] = {}
    for record in records:
        for place, sizes in record.sizes.items():
            # Launches that were all alike do not show which sizes are fixed.
            varying.setdefault(place, set()).update(record.varying.get(place) or sizes)
    launches = (launch for record in records for launch in record.launches if is_of_this_build(launch))
    binaries: dict[str, tuple[BundledBinary, Mapping[str, bytes]]] = {}
    lost = {}
    for launch in launches:
        files = cached_files(launch.kernel, launch.binary)
        if files is None:
            lost[launch.binary_identity] = launch.kernel
        else:
            contents = read_binary(files)
            kinds = _varying_types(launch, varying.get(launch.place, set()))
            binaries[launch.binary_identity] = BundledBinary(launch, tuple(contents), kinds), contents
    if kernels := [kernel for name, kernel in lost.items() if name not in binaries]:
        count = counted(len(kernels), "recorded binary", "recorded binaries")
        note(
            f"{cache_folder()} lacks {count}, of {listed(kernels, 3)}. Running the program again compiles those in use"
        )
    seen = list(binaries.values())
    environment = Environment.capture()
    return seen + _other_ways(seen, environment), _c_modules(seen, environment)


def _varying_types(launch: RecordedLaunch, names: set[str]) -> dict[str, str]:
    """The types of the sizes that vary. One that was 1 in this launch has left no trace in its IR."""
    kinds = {name: str(argument[0]) for name, argument in launch.arguments.items() if name in names}
    return {name: kind for name, kind in kinds.items() if kind in ("i32", "i64")}


def _changes(binary: BundledBinary) -> Iterator[dict[str, list[Any]]]:
    """The ways in which to specialise the binary's sizes. The one with none specialised can take any launch."""
    arguments = binary.launch.arguments
    ways: dict[str, list[list[Any]]] = {
        name: [[kind, ""], [kind, "D"], *([["constexpr", 1]] if kind == "i32" else [])]
        for name, kind in binary.varying.items()
        if arguments[name][1] is not None  # The kernel's author has turned specialisation off.
    }
    if len(ways) <= MAX_COMBINED:
        yield from (dict(zip(ways, each, strict=True)) for each in itertools.product(*ways.values()))
        return
    yield from ({name: own[at] for name, own in ways.items()} for at in (0, 1))
    yield from ({name: way} for name, own in ways.items() for way in own)


def _other_ways(seen: Binaries, environment: Environment) -> Binaries:
    names = {binary.launch.binary_identity for binary, _ in seen}
    wanted = []
    tasks = []
    for binary, _ in seen:
        for change in _changes(binary):
            launch = replace(binary.launch, arguments={**binary.launch.arguments, **change})
            if launch.binary_identity not in names:
                names.add(launch.binary_identity)
                wanted.append(replace(binary, launch=launch))
                tasks.append(Task(in_environment, (environment, respecialise, launch.kernel, launch.binary, change)))
    found: Binaries = []
    failures = {}
    for binary, result in zip(wanted, _run(tasks, "compiling for other sizes"), strict=True):
        if result.crash is None:
            name, contents = result.answer
            found.append((replace(binary, launch=replace(binary.launch, binary=name), files=tuple(contents)), contents))
        else:
            failures[binary.launch.kernel] = result.crash
    for kernel, crash in failures.items():
        note(f"{kernel} lacks some binaries for other sizes: {crash}")
    return found


def _c_modules(seen: Binaries, environment: Environment) -> dict[str, bytes]:
    tasks = {}
    for binary, contents in seen:
        metadata = metadata_of(contents)
        needs = metadata["target"]["backend"], signature_of(binary.launch), metadata.get("tensordesc_meta")
        tasks[repr(needs)] = Task(in_environment, (environment, modules_for, *needs))
    results = _run(list(tasks.values()), "building launchers")
    if crash := next((result.crash for result in results if result.crash), None):
        note(f"the bundle lacks launchers. Building them needs a C compiler and the GPU's driver: {crash}")
    return {name: content for result in results if result.crash is None for name, content in result.answer.items()}


def _run(tasks: Sequence[Task], title: str) -> list[TaskResult]:
    with bar(title, len(tasks)) as show:
        return SESSION.engine.build_all(COMPILER, tasks, lambda done: show(done, str))
