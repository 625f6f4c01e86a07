"""The queue of compilations that no search has asked for yet, with real workers."""

import time
from pathlib import Path

import pytest

from smarttune.core.backend import Role, Task
from smarttune.engine import background
from smarttune.engine.engine import Engine
from smarttune.workers.pool import Pool

ROLE = Role("compile", Task(int), forks=True)


@pytest.fixture
def queue():
    pool = Pool()
    yield background.CompileAhead(Engine(pool))
    pool.close()


def wait_for(queue):
    while queue.job is not None:
        time.sleep(0.01)


def touching(folder, *names):
    return [Task(Path.touch, (folder / name,)) for name in names]


def test_tasks_run_unless_their_topic_is_cancelled_and_the_job_starts_again(queue, tmp_path):
    (folder := tmp_path / "made").mkdir()
    queue.add("kept", [Task(time.sleep, (1,)), *touching(folder, "a")], ROLE, 1)
    queue.add(topic := object(), touching(folder, "b"), ROLE, 1)
    queue.cancel(topic)
    wait_for(queue)
    queue.add("kept", touching(folder, "c", "d", "e"), ROLE, 2)
    wait_for(queue)
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c", "d", "e"]


def test_a_task_that_hangs_or_fails_does_not_hold_up_the_rest(queue, tmp_path, monkeypatch):
    monkeypatch.setattr(background, "AHEAD_SECONDS", 1.0)
    queue.add("", [Task(time.sleep, (1000,)), Task(int, ("no number",)), *touching(tmp_path, "last")], ROLE, 1)
    wait_for(queue)
    assert (tmp_path / "last").exists()
