"""The queue of compilations that no search has asked for yet, with real workers."""

import os
import time
from pathlib import Path

import pytest

from smarttune.core.backend import Role, Task
from smarttune.engine import ahead
from smarttune.engine.ahead import Expected
from smarttune.engine.engine import Engine
from smarttune.workers.pool import Pool

ROLE = Role("compile", Task(int), forks=True)


@pytest.fixture
def queue():
    pool = Pool()
    yield ahead.CompileAhead(Engine(pool))
    pool.close()


def wait_for(queue):
    while queue.job is not None:
        time.sleep(0.01)


def sleeping(seconds):
    return Expected(Task(time.sleep, (seconds,)))


def touching(folder, *names):
    return [Expected(Task(Path.touch, (folder / name,))) for name in names]


def test_tasks_run_unless_their_topic_is_cancelled_and_the_job_starts_again(queue, tmp_path):
    (folder := tmp_path / "made").mkdir()
    queue.add("kept", [sleeping(1), *touching(folder, "a")], ROLE, 1)
    queue.add(topic := object(), touching(folder, "b"), ROLE, 1)
    queue.cancel(topic)
    wait_for(queue)
    queue.add("kept", touching(folder, "c", "d", "e"), ROLE, 2)
    wait_for(queue)
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c", "d", "e"]


def test_a_task_that_hangs_or_fails_does_not_hold_up_the_rest(queue, tmp_path, monkeypatch):
    monkeypatch.setattr(ahead, "AHEAD_SECONDS", 1.0)
    queue.add("", [sleeping(1000), Expected(Task(int, ("no number",))), *touching(tmp_path, "last")], ROLE, 1)
    wait_for(queue)
    assert (tmp_path / "last").exists()


def append(path, name):
    with path.open("a") as file:
        file.write(name)


def test_slow_builds_start_before_their_group_and_deferred_ones_last(queue, tmp_path):
    def expected(name, seconds, **how):
        return Expected(Task(append, (tmp_path / "order", name), name=name), seconds, **how)

    queue.add("", [Expected(Task(time.sleep, (0.5,)), 9)], ROLE, 1)
    queue.add("first", [expected("a", 1), expected("z", 9, is_deferred=True), expected("b", 2)], ROLE, 1)
    queue.add("second", [expected("c", 1), expected("a", 1), expected("d", 3)], ROLE, 1)
    queue.add("third", [expected("a", 1)], ROLE, 1)
    queue.cancel("third")
    wait_for(queue)
    assert (tmp_path / "order").read_text() == "badcz" and queue.ended == queue.added == 6


def test_recalled_builds_give_all_their_workers_to_a_caller_and_then_go_on(tmp_path):
    engine = Engine(pool := Pool())
    recalled = ahead.CompileAhead(engine, gives_way=True)
    until = f"echo >> {tmp_path}/starts; while [ ! -e {tmp_path}/done ]; do sleep 0.05; done"
    recalled.add("", [Expected(Task(os.system, (until,)), limit=100) for _ in range(4)], ROLE, 4)
    while not (tmp_path / "starts").exists() or len((tmp_path / "starts").read_text()) < 4:
        time.sleep(0.01)

    def steps(job):
        # These end only if all four run at once.
        meet = f"echo >> {tmp_path}/met; while [ $(wc -l < {tmp_path}/met) -lt 4 ]; do sleep 0.05; done"
        with engine.compilers(job, ROLE, 4, 4) as compilers:
            builds = [compilers.want(Task(os.system, (meet,))) for _ in range(compilers.room())]
            while not all(build.result for build in builds) and job.now() < 30:
                yield 1.0
            return [build.result and build.result.answer for build in builds]

    assert engine.start(steps).result() == [0] * 4
    (tmp_path / "done").touch()
    wait_for(recalled)
    pool.close()
    assert len((tmp_path / "starts").read_text()) == 8
