"""What a compile worker runs for a user's compiler. Each config has a folder, which is also its cache."""

import contextlib
import inspect
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smarttune.core.backend import Binary, Compiled, Failure
from smarttune.core.config import Config
from smarttune.core.errors import describe
from smarttune.core.host import Environment
from smarttune.core.trial import Status
from smarttune.store.binaries import Binaries
from smarttune.store.locks import exclusive
from smarttune.triton_compat.compile_worker import unpack

_OUTPUT_SHOWN = 1000


@dataclass(frozen=True)
class BuildJob:
    """One config to build. `compile` is the user's function, pickled."""

    compile: bytes
    config: Config
    binaries: Binaries
    precision: str
    environment: Environment


def build(job: BuildJob) -> Compiled | Failure:
    folder = job.binaries.folder_of(job.config)
    try:
        job.environment.apply()
        # The wait for the lock needs no limit of its own, because the compile timeout ends it.
        with exclusive(folder.with_suffix(".lock"), "compiling this config", patience=math.inf):
            artifact = job.binaries.read(job.config)
            cached = artifact is not None
            function: Any = None if cached else unpack(job.compile)
            began = time.perf_counter()
            artifact = artifact or compile_into(job.binaries, function, job.config)
            seconds = time.perf_counter() - began
        return Compiled(Binary({}, folder.name, {}, None, job.precision, artifact), seconds, cached)
    except (Exception, SystemExit) as error:
        return Failure(Status.COMPILE_ERROR, "\n".join(filter(None, [describe(error), _compilers_output(error)])))


def compile_into(binaries: Binaries, function: Callable[..., object], config: Config) -> bytes:
    """Build a config with the user's function, and give the pickle of what that returned."""

    def compile_in(folder: Path) -> object:
        with _temporary_files_in(folder):
            return function(dict(config), folder) if _takes_a_folder(function) else function(dict(config))

    return binaries.build(config, compile_in)


def _takes_a_folder(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind({})
    except TypeError:
        return True
    except ValueError:
        return False
    return "folder" in inspect.signature(function).parameters


@contextlib.contextmanager
def _temporary_files_in(folder: Path) -> Iterator[None]:
    """The worker's own temporary folder is deleted when it is killed, which may be before the binary is loaded."""
    before = tempfile.gettempdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    try:
        yield
    finally:
        os.environ["TMPDIR"] = tempfile.tempdir = before


def _compilers_output(error: BaseException) -> str:
    """The start of what a subprocess wrote, since the first error causes the rest. The worker's stderr is a file."""
    output = getattr(error, "stderr", None) or getattr(error, "output", None)
    if not isinstance(output, str | bytes):
        with Path("/proc/self/fd/2").open("rb") as file:
            output = file.read(_OUTPUT_SHOWN)
    return (output.decode(errors="replace") if isinstance(output, bytes) else output)[:_OUTPUT_SHOWN].strip()
