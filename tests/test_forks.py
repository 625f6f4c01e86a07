"""Workers that are forks of one warm process."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest

from experiments.processes import fork_servers, workers
from smarttune.core.backend import Role, Task
from smarttune.core.host import is_host_trouble
from smarttune.engine.session import SESSION
from smarttune.workers.pool import Pool
from smarttune.workers.process import ForkServer
from smarttune.workers.worker_loop import LIFELINE_FILE

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def kill_and_wait(processes):
    """A fork stays a zombie until its server reaps it."""
    for process in processes:
        process.kill()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)


@contextlib.contextmanager
def two_workers(warm_up=int, *args):
    SESSION.pool.close()
    pool = Pool()
    try:
        yield pool.slots(Role("compile", Task(warm_up, args), forks=True), 2)
    finally:
        pool.close()


def run(slots, place, function, *args):
    while not slots[place].ready():
        time.sleep(0.005)
    slots[place].submit(Task(function, args))
    while (done := slots[place].poll()) is None:
        time.sleep(0.005)
    return done


def test_the_start_up_work_is_inherited_and_a_kill_takes_one_worker_only():
    note = "import os; os.environ.setdefault('WARMED_BY', str(os.getpid()))"
    with two_workers(exec, note) as slots:
        first, second = (run(slots, place, os.getpid).answer for place in (0, 1))
        (server,) = fork_servers()
        slots[0].kill()
        assert run(slots, 0, os.getpid).answer not in (first, second)
        assert run(slots, 1, os.getpid).answer == second
        assert run(slots, 0, os.getenv, "WARMED_BY").answer == str(server.pid)
        started = [server, *workers()]
    assert not any(process.is_running() for process in started)


def test_a_crash_is_reported_with_its_cause_and_output():
    with two_workers() as slots:
        crash = run(slots, 0, exec, "import os; os.write(2, b'last words'); os.abort()").crash
        assert crash == "the worker died (Aborted): last words"
        assert run(slots, 0, os._exit, 3).crash == "the worker died (exit code 3)"
        assert run(slots, 0, abs, -1).answer == 1


def test_workers_outlive_their_server_and_a_new_one_replaces_them():
    with two_workers() as slots:
        first, second = (psutil.Process(run(slots, place, os.getpid).answer) for place in (0, 1))
        kill_and_wait(fork_servers())
        assert run(slots, 0, os.getpid).answer == first.pid
        assert is_host_trouble(run(slots, 0, os.kill, first.pid, 9).crash)
        assert run(slots, 0, os.getppid).answer == fork_servers()[0].pid
    psutil.wait_procs([second], 5)
    assert not second.is_running() or second.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("code", "cause"),
    [("import absent", "No module named 'absent'"), ("import os; os.write(2, b'no'); os.abort()", "(Aborted): no")],
)
def test_start_up_work_that_fails_says_why(code, cause):
    with two_workers(exec, code) as slots:
        done = run(slots, 0, int)
    assert not done.started and done.crash.startswith("a compile worker could not start") and cause in done.crash


def test_a_pool_that_closes_does_not_wait_for_the_start_up_work():
    with two_workers(time.sleep, 1000):
        (server,) = fork_servers()
    assert not server.is_running() and not Path(f"/proc/{server.pid}").exists()


def test_closing_waits_for_a_reaping_that_another_thread_has_begun(tmp_path):
    os.mkfifo(tmp_path / LIFELINE_FILE)
    with (tmp_path / LIFELINE_FILE).open("r+b", buffering=0):
        server = ForkServer(Role("compile", Task(int, ()), forks=True), tmp_path)
        pid, pipe = server.fork(tmp_path)
        with pipe, ThreadPoolExecutor() as threads:
            code = threads.submit(server.reap, pid)
            while pid in server.children:
                time.sleep(0.01)
            closed = threads.submit(server.close)
            wait([closed], 0.5)
            os.kill(pid, signal.SIGTERM)
            closed.result()
    assert code.result() == -signal.SIGTERM
    assert not psutil.pid_exists(pid)
