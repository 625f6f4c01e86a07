"""Jobs of several threads, sharing real compile workers."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from smarttune.core.backend import Role, Task
from smarttune.core.host import Environment
from smarttune.engine.engine import Engine
from smarttune.workers.pool import Pool

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
ROLE = Role("compile", Task(int), forks=True)


@pytest.fixture
def pool():
    made = Pool()
    yield made
    made.close()


def test_each_job_gets_its_own_answers_whoever_gives_up_or_fails(pool):
    engine = Engine(pool)

    def steps(job, seed):
        # The jobs have half of their numbers in common.
        rng, waiting, wanted, answers = random.Random(seed), list(range(20 * seed, 20 * seed + 40)), {}, []
        with engine.compilers(job, ROLE, 3, 3) as compilers:
            while waiting or wanted:
                for build in list(wanted):
                    if build.result is not None:
                        answers.append((wanted.pop(build), build.result.answer))
                    elif rng.random() < 0.03:
                        compilers.give_up(build)
                        waiting.append(wanted.pop(build))
                while waiting and compilers.room() > 0:
                    number = waiting.pop()
                    wanted[compilers.want(Task(str, (number,), name=str(number)))] = number
                    if seed == 0 and len(waiting) < 30:
                        raise ValueError("this job fails with a task in flight")
                compilers.lacks_room = bool(waiting)
                if waiting or wanted:
                    # Far beyond the test's own limit, so a lost wake-up fails it.
                    yield 1000
        return sorted(answers)

    with ThreadPoolExecutor(4) as threads:
        failing, *sound = (
            threads.submit(lambda seed=seed: engine.start(lambda job: steps(job, seed)).result()) for seed in range(4)
        )
    assert isinstance(failing.exception(), ValueError)
    for seed, found in enumerate(sound, 1):
        assert found.result() == [(number, str(number)) for number in range(20 * seed, 20 * seed + 40)]


def lose_a_variable(monkeypatch):
    """The next listing of the environment has a name that is gone when it is read, as if a thread had removed it."""
    names, lost = type(os.environ).__iter__, iter(["REMOVED_MEANWHILE"])
    monkeypatch.setattr(type(os.environ), "__iter__", lambda self: iter([*names(self), *lost]))
    return lost


def test_the_environment_is_captured_while_another_thread_removes_a_variable(monkeypatch):
    before, lost = Environment.capture(), lose_a_variable(monkeypatch)
    assert Environment.capture() == before and not list(lost)


def test_a_worker_starts_while_another_thread_removes_a_variable(pool, monkeypatch):
    pool.scratch_folder()
    lost = lose_a_variable(monkeypatch)
    assert Engine(pool).run_task(ROLE, Task(abs, (-3,))).answer == 3 and not list(lost)
