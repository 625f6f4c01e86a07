"""The look-ahead of `warmup`: a confined fork makes the user's call on fake tensors, and reports the builds it needs.

Whatever the call changes in Python, it changes in the fork alone. The caller meanwhile makes the real call, and workers
compile what the fork has reported.
"""

import contextlib
import gc
import io
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch

from smarttune.bench.machine import Machine
from smarttune.calls.on_device import timing_role_on
from smarttune.core.backend import Role, Task
from smarttune.core.config import counted
from smarttune.core.errors import LOGGER, SettingError, describe, printable
from smarttune.core.settings import default_workers
from smarttune.dispatch.expecting import Expecting
from smarttune.dispatch.foresight import Foreseen, Foresight
from smarttune.engine.session import SESSION
from smarttune.report.summary import bar
from smarttune.torch_compat.fakes import describe_gpus, fake_everything
from smarttune.triton_compat.compile_worker import COMPILER
from smarttune.triton_compat.loading import replace_driver
from smarttune.triton_compat.routing import routed
from smarttune.workers.confinement import confine
from smarttune.workers.process import Spawned
from smarttune.workers.worker_loop import isolate

_ROLE = Role("look-ahead", Task(int), inherits=True)
_REFRESH_SECONDS = 0.1
# A look-ahead that finds nothing new for so long is stuck, or is going through a long loop. It takes a core meanwhile.
PATIENCE_SECONDS = 60.0


@contextlib.contextmanager
def looking_ahead(call: Callable[[], object], name: str) -> Iterator[None]:
    """Meanwhile, what the call is going to launch is compiled. What is left of that at the end is given up."""
    with contextlib.ExitStack() as stack:
        try:
            SESSION.engine.start_early(COMPILER)
            timing_role = _timing_role()
            fork = _fork(call)
        except SettingError:
            raise
        except Exception as error:
            LOGGER.info("warmup cannot look ahead: %s", describe(error))
        else:
            stack.enter_context(SESSION.ahead.keeping_answers())
            stack.enter_context(_following(fork, name, timing_role))
        yield


def _timing_role() -> Role | None:
    """The timing worker to start as soon as a search is in sight. None if the call may need the memory for itself."""
    machine = Machine.default()
    if machine.index is not None and not torch.cuda.memory_reserved(machine.index):
        return None  # The call may be for another GPU, and this one should get no context.
    with machine.current():
        return None if machine.is_crowded() else timing_role_on(machine)


def _fork(call: Callable[[], object]) -> Spawned:
    expecting = Expecting()
    random_state = random.getstate()
    fake_gpus = describe_gpus()
    machines = [Machine.of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]

    def look_ahead(pipe: Connection, folder: str, lifeline: str) -> None:
        # The collector must leave the caller's garbage alone, since freeing a tensor or a graph would call CUDA.
        gc.freeze()
        outcome = "it has seen the whole call"
        try:
            confine([pipe.fileno(), isolate(folder, lifeline)])
            sys.stdout = sys.stderr = io.StringIO()
            fake_gpus()
            replace_driver(expecting.target, [(each.target.shared_limit, each.processors) for each in machines])
            fake_everything()
            # Python seeds a fork anew, and the call's road may depend on its random numbers.
            random.setstate(random_state)
            foresight = Foresight(pipe, expecting)
            SESSION.foresee = foresight.config_for
            with routed(foresight, all_threads=True):
                call()
        except BaseException as error:
            outcome = f"it has stopped at {describe(error)}\n{''.join(traceback.format_tb(error.__traceback__)[-6:])}"
        pipe.send(outcome)

    return Spawned(_ROLE, SESSION.pool.scratch_folder(), look_ahead)


@contextlib.contextmanager
def _following(fork: Spawned, name: str, timing_role: Role | None) -> Iterator[None]:
    """Meanwhile a thread passes the fork's reports on to the workers, and shows how far they have got."""
    ahead = SESSION.ahead
    workers = default_workers()
    topics = set()
    is_over = threading.Event()
    added, ended = ahead.added, ahead.ended

    def follow(show: Callable[..., None]) -> None:
        outcome = None
        end = time.monotonic() + PATIENCE_SECONDS
        while not is_over.is_set():
            show(ahead.ended - ended, lambda: "binaries and launchers", total=ahead.added - added)
            if outcome is not None:
                is_over.wait(_REFRESH_SECONDS)
            elif isinstance(report := _next_report(fork.pipe), Foreseen):
                topics.add(report.topic)
                end = time.monotonic() + PATIENCE_SECONDS
                ahead.add(report.topic, report.builds, COMPILER, workers)
                if report.design is not None:
                    SESSION.designs[report.topic] = report.design
                    if timing_role is not None:
                        SESSION.engine.start_early(timing_role)
            elif report is not None or time.monotonic() > end:
                fork.kill()
                outcome = printable(report or f"it has been ended after {PATIENCE_SECONDS:g} s with nothing new")
                LOGGER.info("the look-ahead has found %s, and %s", counted(ahead.added - added, "build"), outcome)

    with bar(f"warming up {name}", None) as show:
        thread = threading.Thread(target=follow, args=(show,), name="smarttune look-ahead", daemon=True)
        try:
            thread.start()
            yield
        finally:
            is_over.set()
            fork.kill()
            if thread.ident is not None:
                thread.join()
            fork.close()
            for topic in topics:
                ahead.cancel(topic)
                SESSION.designs.pop(topic, None)


def _next_report(pipe: Connection) -> Foreseen | str | None:
    """The last one is a text that says how the look-ahead has ended."""
    try:
        found: Foreseen | str | None = pipe.recv() if pipe.poll(_REFRESH_SECONDS) else None
    except (EOFError, OSError):
        return "its process has ended early, as it does at a write to shared memory"
    return found
