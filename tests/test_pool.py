"""Searches on several devices, sharing real compile workers."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from smarttune.core.backend import Role, Task
from smarttune.core.host import Environment
from smarttune.workers.pool import Pool

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
ROLE = Role("compile", Task(int))


@pytest.fixture
def pool():
    made = Pool()
    yield made
    made.close()


def idle_slot(lease, running=()):
    return next((slot for slot in lease.compilers if slot not in running and slot.ready()), None)


def test_each_search_gets_its_own_answers_whoever_kills_or_fails(pool):
    def search(seed):
        rng, waiting, running, answers = random.Random(seed), list(range(100 * seed, 100 * seed + 40)), {}, []
        with pool.lease(ROLE, 3, None, time.perf_counter()) as lease:
            while waiting or running:
                for slot, number in list(running.items()):
                    if (done := slot.poll()) is not None:
                        answers.append((running.pop(slot), done.answer))
                    elif rng.random() < 0.03:
                        slot.kill()
                        waiting.append(number)
                        del running[slot]
                if waiting and (slot := idle_slot(lease, running)):
                    running[slot] = waiting.pop()
                    slot.submit(Task(str, (running[slot],)))
                    if seed == 0 and len(waiting) < 30:
                        raise ValueError("this search fails with a task in flight")
                elif waiting or running:
                    # Far beyond the test's own limit, so a lost wake-up fails it.
                    lease.sleep(lease.now() + 1000)
        return sorted(answers)

    with ThreadPoolExecutor(4) as threads:
        failing, *sound = (threads.submit(search, seed) for seed in range(4))
    assert isinstance(failing.exception(), ValueError)
    for seed, found in enumerate(sound, 1):
        assert found.result() == [(number, str(number)) for number in range(100 * seed, 100 * seed + 40)]


def lose_a_variable(monkeypatch):
    """The next listing of the environment has a name that is gone when it is read, as if a thread had removed it."""
    names, lost = type(os.environ).__iter__, iter(["REMOVED_MEANWHILE"])
    monkeypatch.setattr(type(os.environ), "__iter__", lambda self: iter([*names(self), *lost]))
    return lost


def test_the_environment_is_captured_while_another_thread_removes_a_variable(monkeypatch):
    before, lost = Environment.capture(), lose_a_variable(monkeypatch)
    assert Environment.capture() == before and not list(lost)


def test_a_worker_starts_while_another_thread_removes_a_variable(pool, monkeypatch):
    with pool.lease(ROLE, 1, None, time.perf_counter()) as lease:
        while (slot := idle_slot(lease)) is None:
            time.sleep(0.01)
        slot.kill()
        lost = lose_a_variable(monkeypatch)
        while (slot := idle_slot(lease)) is None:
            time.sleep(0.01)
        slot.submit(Task(abs, (-3,)))
        while (done := slot.poll()) is None:
            time.sleep(0.01)
    assert done.answer == 3 and not list(lost)


def test_a_search_holds_more_than_its_share_only_while_no_other_is_short(pool):
    with pool.lease(ROLE, 2, None, 0.0) as first, ThreadPoolExecutor(1) as other_thread:
        leasing = pool.lease(ROLE, 2, None, 0.0)
        second = other_thread.submit(leasing.__enter__).result()
        for slot, seconds in zip(first.compilers, (60, 0), strict=True):
            while not slot.ready():
                first.sleep(first.now() + 0.1)
            slot.submit(Task(time.sleep, (seconds,)))
        assert idle_slot(second) is None
        while first.compilers[1].poll() is None:
            first.sleep(first.now() + 0.1)
        assert idle_slot(first) is None
        assert idle_slot(second) is second.compilers[1]
        # It had no task for the worker after all.
        second.sleep(0)
        second.sleep(0)
        assert idle_slot(first) is first.compilers[1]
        other_thread.submit(leasing.__exit__, None, None, None).result()
