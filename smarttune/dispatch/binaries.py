"""Finding the binary of any kernel's first launch: in a bundle, in Triton's cache, at a worker, or by compiling it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from triton.compiler import CompiledKernel

from smarttune.bench.machine import Machine
from smarttune.core.backend import Task
from smarttune.core.errors import LOGGER, TuningError, describe, warn_once, warn_or_log
from smarttune.core.modes import CHECK, Mode
from smarttune.core.threads import in_thread
from smarttune.dispatch.dispatcher import launching_tuner
from smarttune.dispatch.recording import recording
from smarttune.dispatch.strict import refusal, why_no_binary, why_not_for_here
from smarttune.engine.session import SESSION
from smarttune.store.records import Record, RecordedLaunch, record_files
from smarttune.triton_compat.bundled import load_binary
from smarttune.triton_compat.c_modules import NeedsCCompiler, require_launcher
from smarttune.triton_compat.compile_worker import COMPILER, build_names
from smarttune.triton_compat.compiler import (
    Specialisation,
    cache_name,
    cached_files,
    compiler_hooks,
    is_compiling_anew,
)
from smarttune.triton_compat.cpu_launch import is_in_trial
from smarttune.triton_compat.first_launches import FirstLaunch
from smarttune.triton_compat.loading import build_launcher, needs_launcher
from smarttune.triton_compat.plain_launches import plain_launch
from smarttune.triton_compat.targets import Target


def binary_for(request: FirstLaunch) -> CompiledKernel:
    """The handler of first launches. Those by a user's timer or hook count too, since none comes here twice."""
    function = request.function
    if is_in_trial() or str(function.fn.__module__).startswith("smarttune.bench."):
        return request.compile()
    dispatcher, tuner = launching_tuner()
    mode = SESSION.mode_of(dispatcher.options.mode if dispatcher else None)
    spec = Specialisation(*request.specialisation)
    try:
        target = Machine.default().target.as_seen_by(request.target)
        launch = plain_launch(function, spec, target, cache_name(function, spec, target))
    except Exception as error:
        if mode.name == "strict":
            raise refusal(f"the binary of {function.__name__} cannot be looked up: {describe(error)}") from error
        LOGGER.debug("a launch of %s is not recorded: %s", function.__name__, describe(error))
        return request.compile()
    compiled = _from_bundle(request, spec, launch, mode) or _from_triton(request, spec, target, launch, mode)
    if mode.name == "strict" and request.device is not None:
        try:
            require_launcher(compiled)
        except NeedsCCompiler:
            raise refusal(f"the launcher of {launch.kernel} would have to be compiled") from None
    record = recording()
    # What a hook or an override has made of a kernel does not belong in a bundle.
    stores = mode.may_time and SESSION.store.keeps_records and not _is_altered()
    if stores and mode.sweep and (mode.sweep.is_launching_interim or not mode.sweep.records):
        record.withhold(launch, request.forget)
    else:
        record.add(launch, stores=stores)
    if stores:
        # Each value of an exact key has its own winner, so other specialisations of it would be of no use.
        exact, bucketed = dispatcher.key_names(tuner, function) if dispatcher else ((), ())
        request.watch_sizes(exact, lambda sizes: record.add_sizes(launch.place, sizes, sizes.keys() & bucketed))
    return compiled


def _is_altered() -> bool:
    return bool(compiler_hooks()) or is_compiling_anew()


def _from_bundle(request: FirstLaunch, spec: Specialisation, launch: RecordedLaunch, mode: Mode) -> Any:
    bundles = SESSION.store.bundles()
    for bundle in () if not bundles or _is_altered() else bundles:
        if (found := bundle.binary_for(launch)) is not None:
            if names := found.less_specialised(launch.arguments):
                message = f"the bundled binary of {launch.kernel} assumes nothing of {', '.join(names)}"
                advice = "and may be slower. Add such a call to the tuning run"
                warn_once((bundle, launch.kernel), f"{message}, {advice}.", warn_or_log)
            return load_binary(request.function, spec, found.launch.binary, bundle.files_of(found), found.varying)
    if mode.name != "strict" and (reason := why_not_for_here(launch, bundles)):
        warn_once(reason, f"no bundled binary can be used: {reason}", warn_or_log)
    return None


def _from_triton(
    request: FirstLaunch, spec: Specialisation, target: Target, launch: RecordedLaunch, mode: Mode
) -> CompiledKernel:
    is_cached = cached_files(launch.kernel, launch.binary) is not None
    if mode.name == "strict":
        if not is_cached or is_compiling_anew():
            raise refusal(f"{launch.kernel} would have to be compiled: {why_no_binary(launch, _known_launches())}")
        return request.compile()
    if SESSION.is_searching():
        return request.compile()
    engine = SESSION.engine
    if not is_cached and mode.name != CHECK:
        recording().compile_ahead(launch.kernel)
        if mode.may_time and SESSION.store.is_empty():
            # A search is likely to follow, and will report it if no worker can start.
            with contextlib.suppress(OSError):
                engine.start_early(COMPILER)
    names = build_names(request.function, spec, target)
    binary, launcher = map(_expected_task, names)
    # Until a worker is up, this process compiles sooner itself.
    if (launcher if is_cached else binary) and engine.has_ready_workers(COMPILER):
        # If a build fails, Triton meets the error again and reports it.
        with contextlib.suppress(TuningError):
            engine.build_all(COMPILER, list(filter(None, [None if is_cached else binary, launcher])))
    elif not is_cached:
        with SESSION.pool.host.building(names[0]), _building_launcher(request, spec, target):
            return request.compile()
    return request.compile()


def _expected_task(name: str) -> Task | None:
    return SESSION.ahead.find(name) or SESSION.recalled.find(name)


@contextlib.contextmanager
def _building_launcher(request: FirstLaunch, spec: Specialisation, target: Target) -> Iterator[None]:
    """Meanwhile gcc builds the kernel's launcher, which Triton would do afterwards."""
    building = None
    if request.device is not None and needs_launcher(spec.plain_signature, target):
        with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter shuts down.
            building = in_thread(build_launcher, spec.plain_signature)
    yield
    if building is not None:
        building.exception()


def _known_launches() -> list[RecordedLaunch]:
    exports = SESSION.store.loaded_exports()
    records = [each for export in exports for each in export.records] if exports else map(Record.read, record_files())
    return [*recording().launches.values(), *(launch for record in records for launch in record.launches)]
