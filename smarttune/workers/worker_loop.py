"""The code that runs in a worker process: it isolates itself from the caller, and then runs tasks in a loop."""

import contextlib
import fcntl
import gc
import os
import pickle
import resource
import signal
import tempfile
import threading
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle

from smarttune.core.errors import describe
from smarttune.workers.interface import TaskResult

OUTPUT_FILE = "output.log"
LIFELINE_FILE = "lifeline"
_serving = threading.Event()


def is_worker() -> bool:
    return _serving.is_set()


def serve(pipe: Connection, folder: str, lifeline: str) -> None:
    os.set_inheritable(pipe.fileno(), False)
    isolate(folder, lifeline)
    _serving.set()
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = pickle.loads(task)
            reply = cloudpickle.dumps(TaskResult(function(*args)))
        except BaseException as error:
            reply = pickle.dumps(TaskResult(crash=describe(error)))
        pipe.send_bytes(reply)


def serve_as_fork(pipe: Connection, folder: str, lifeline: str) -> None:
    """The collector must leave the caller's garbage alone, since freeing a tensor or a graph would call CUDA."""
    gc.freeze()
    serve(pipe, folder, lifeline)


def serve_forks(pipe: Connection, folder: str, lifeline: str) -> None:
    """The loop of a fork server. A folder asks for a new worker, and a pid for that worker's exit code."""
    os.set_inheritable(pipe.fileno(), False)
    isolate(folder, lifeline)
    # Each worker does the start-up work again, which takes no time if it has succeeded here, and reports it if not.
    with contextlib.suppress(Exception):
        pipe.recv()()
    with contextlib.suppress(EOFError):
        while True:
            request = pipe.recv()
            if isinstance(request, int):
                pipe.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
                continue
            callers_end, workers_end = Pipe()
            with callers_end, workers_end:
                if (pid := os.fork()) == 0:
                    pipe.close()
                    callers_end.close()
                    _serve_and_exit(workers_end, request, lifeline)
                pipe.send(pid)
                reduction.send_handle(pipe, callers_end.fileno(), os.getppid())


def _serve_and_exit(pipe: Connection, folder: str, lifeline: str) -> None:
    try:
        serve(pipe, folder, lifeline)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def isolate(folder: str, lifeline: str) -> int:
    """Gives the descriptor that must stay open for this process to end with the caller."""
    # With its own process group, one signal also kills its ptxas, and the terminal's Ctrl-C reaches only the caller.
    os.setsid()
    descriptor = _die_with_caller(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    # Output goes to a file, because a ptxas failure prints the whole PTX and a kernel may print on every launch.
    output = os.open(Path(folder, OUTPUT_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    return descriptor


def _die_with_caller(lifeline: str) -> int:
    """Have Linux kill this process group when the caller's end of the pipe closes.

    A watchdog thread would starve while the compiler holds the GIL, and PR_SET_PDEATHSIG would leave ptxas running.
    """
    pipe = os.open(lifeline, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    try:
        os.read(pipe, 1)
    except BlockingIOError:
        return pipe
    os._exit(1)  # The caller died before the signal was armed.
