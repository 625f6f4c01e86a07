"""Processes that share a host's cores and builds. Two `HostShare`s of one process see each other as two would."""

import multiprocessing
import os
import threading
import time

import pytest

from smarttune.core.backend import Role, Task
from smarttune.engine import builds
from smarttune.engine.engine import Engine
from smarttune.workers import host_share, pool
from smarttune.workers.host_share import HostShare

ROLE = Role("builder", Task(int), forks=True)


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Gives a new process's share of a host with room for 16 workers."""
    monkeypatch.setattr(host_share, "room_on_host", lambda: 16)
    monkeypatch.setattr(host_share, "POLL_SECONDS", 0.0)
    shares = []
    yield lambda: shares.append(HostShare(str(tmp_path))) or shares[-1]
    for share in shares:
        share.close()


@pytest.fixture
def engine(join, monkeypatch):
    monkeypatch.setenv("SMARTTUNE_WORKERS", "6")
    own = pool.Pool()
    own.host = join()
    yield Engine(own)
    own.close()


@pytest.mark.parametrize(
    ("others", "limit"), [([], 15), ([0] * 7, 15), ([3], 13), ([15], 8), ([8, 8, 8], 4), ([2] * 20, 2)]
)
def test_a_process_gets_an_equal_share_and_the_cores_that_the_others_leave(join, others, limit):
    for running in others:
        other = join()
        other.announce(30)
        other.announce(running)
    assert join().limit(15) == limit


def test_processes_that_are_bound_to_other_cores_do_not_count(join, monkeypatch):
    join().announce(16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1000})
    assert (join().limit(15), join().has_company()) == (15, False)


def test_a_killed_process_holds_nothing(join):
    def hold():
        share = join()
        share.announce(16)
        share.claim("binary")
        is_held.set()
        time.sleep(60)

    context = multiprocessing.get_context("fork")
    is_held = context.Event()
    (process := context.Process(target=hold)).start()
    is_held.wait()
    own = join()
    before = own.limit(15), own.claim("binary"), own.claim("another")
    process.kill()
    process.join()
    assert (before, own.limit(15), own.claim("binary")) == ((8, False, True), 15, True)


def test_without_the_folder_a_process_is_alone(tmp_path):
    one, other = (HostShare(str(tmp_path / "missing")) for _ in range(2))
    one.announce(16)
    assert (one.claim("binary"), other.claim("binary"), other.limit(15)) == (True, True, 15)


def test_a_build_that_another_process_has_waits_for_it_and_lets_the_rest_pass(engine, join):
    def release_once_the_rest_is_done(done):
        if done == 2 and not released:
            released.append(time.time())
            other.release("held")

    other, released = join(), []
    other.claim("held")
    other.claim("private")
    tasks = [Task(time.time, name=name, fills_cache=name != "private") for name in ("held", "free", "private")]
    held, *rest = (each.answer for each in engine.build_all(ROLE, tasks, release_once_the_rest_is_done))
    assert max(rest) <= released[0] <= held
    assert other.claim("free")


def test_a_build_does_not_wait_for_ever_for_a_stopped_process(engine, join, monkeypatch):
    monkeypatch.setattr(builds, "PATIENCE_SECONDS", 0.1)
    join().claim("held")
    assert engine.build_all(ROLE, [Task(int, ("7",), name="held", fills_cache=True)])[0].answer == 7


@pytest.mark.parametrize(("others", "used", "kept"), [([], 6, 6), ([0], 6, 2), ([8] * 3, 4, 2)])
def test_beside_other_processes_fewer_workers_run_and_idle_ones_go(engine, join, monkeypatch, others, used, kept):
    monkeypatch.setattr(pool, "FORKS_IDLE_SECONDS", 0.2)
    for running in others:
        join().announce(running)
    engine.build_all(ROLE, [Task(time.sleep, (0.02,))] * 12)
    started = len(engine.pool._slots[ROLE.name])
    engine.pool._idle_timers[ROLE.name].join()
    assert used <= started <= used + 1 and len(engine.pool.slots(ROLE, 0)) == (kept if others else started)


def test_a_process_that_compiles_for_itself_waits_for_the_one_that_began(join):
    def build(name):
        with join().building("binary"):
            order.append(name)

    order = []
    with join().building("binary"):
        (second := threading.Thread(target=build, args=("second",))).start()
        time.sleep(0.1)
        order.append("first")
    second.join()
    assert order == ["first", "second"]
