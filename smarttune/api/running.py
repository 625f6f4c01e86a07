"""`smarttune run` and SMARTTUNE_INSTALL: installing smarttune in all processes of a program, with one report."""

import contextlib
import functools
import json
import multiprocessing.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from smarttune.api.install import install
from smarttune.core.errors import SettingError
from smarttune.core.host import INSTALL_VARIABLE
from smarttune.core.modes import MODES
from smarttune.core.settings import FLAGS
from smarttune.report.tally import Event, Tally

SWITCHES = ("plain", "helion", "inductor")
_STARTUP = Path(__file__).parent.parent / "startup"
# The events of all processes go into a file in the memory of `run`, which leaves nothing behind.
_REPORT = "smarttune-report"
REPORT_VARIABLE = "SMARTTUNE_REPORT"


def install_from_environment() -> None:
    """The variable is a flag, or has switches and a mode, separated by commas."""
    text = os.environ.get(INSTALL_VARIABLE, "")
    words = [word for word in text.lower().replace(",", " ").split() if FLAGS.get(word, True)]
    if any(word not in (*FLAGS, *SWITCHES, *MODES) for word in words):
        names = ", ".join((*SWITCHES, *MODES))
        raise SettingError(f"{INSTALL_VARIABLE} must be 0, 1, or some of {names}, separated by commas; got {text!r}")
    if words:
        mode = next((word for word in reversed(words) if word in MODES), None)
        switches: dict[str, Any] = {name: name in words for name in SWITCHES}
        install(mode, **switches)._tally.on_event = _report  # noqa: SLF001


def run(command: Sequence[str], options: Sequence[str | None], *, is_module: bool) -> None:
    """Run a script or a module as `python` would, or else a program on the PATH. `options` are switches and a mode."""
    target = command[0]
    is_program = not (is_module or Path(target).is_file()) and shutil.which(target) is not None
    report = os.memfd_create(_REPORT)
    os.environ[REPORT_VARIABLE] = f"/proc/{os.getpid()}/fd/{report}"
    os.environ[INSTALL_VARIABLE] = ",".join(filter(None, [os.environ.get(INSTALL_VARIABLE), "1", *options]))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    _print_at_exit(functools.partial(_read_report, report))
    install_from_environment()
    if is_program:
        sys.exit(_run_program(command))
    sys.argv = list(command)
    sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def _run_program(command: Sequence[str]) -> int:
    """Its exit status, as a shell gives it."""
    with subprocess.Popen(command, close_fds=False) as program:

        def pass_on(number: int, _: object) -> None:
            # A terminal has sent Ctrl-C to the program already.
            with contextlib.suppress(OSError):
                if number == signal.SIGINT and os.tcgetpgrp(2) == os.getpgrp():
                    return
            program.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, pass_on)
        status = program.wait()
    return status if status >= 0 else 128 - status


def _report(event: Event) -> None:
    """Each is written at once, since servers kill their workers. A process that cannot reach `run` reports itself."""
    from smarttune.workers.worker_loop import is_worker

    if is_worker():
        return
    path = Path(os.environ.get(REPORT_VARIABLE, ""))
    with contextlib.suppress(OSError):
        # On another host, the same path may lead to any file.
        if _REPORT in str(path.readlink()):
            with path.open("ab") as file:
                file.write(json.dumps([os.getpid(), *event]).encode() + b"\n")
            return
    _own_tally(os.getpid()).add(event)


@functools.cache
def _own_tally(_process: int) -> Tally:
    tally = Tally()
    _print_at_exit(lambda: tally)
    return tally


def _read_report(descriptor: int) -> Tally:
    tally = Tally()
    # The last line may be in the middle of being written.
    for line in os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n")[:-1]:
        process, *event = json.loads(line)
        tally.add(Event(*event), process)
    return tally


def _print_at_exit(tally: Callable[[], Tally]) -> None:
    """After this process's threads and its children of multiprocessing have ended. Those run no `atexit`."""
    multiprocessing.util.Finalize(None, lambda: print(tally(), file=sys.stderr), exitpriority=-1)
