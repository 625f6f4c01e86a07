"""Locks, temporary folders and the number of workers, on hosts that are less than kind."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import smarttune
from smarttune.build_hook import lacks_triton
from smarttune.core import host
from smarttune.core.files import ScratchFolder
from smarttune.store import locks
from tests.kernel.parts import ROOT


@pytest.fixture
def start():
    """Runs Python code in a process of its own, and waits for its first line."""
    processes = []

    def run(source):
        processes.append(
            subprocess.Popen([sys.executable, "-u", "-c", source], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        )
        return processes[-1], processes[-1].stdout.readline().strip()

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def holder(path):
    return f"""
import pathlib, time
from smarttune.store import locks
locks.HEARTBEAT_SECONDS = 0.05
with locks.exclusive(pathlib.Path({str(path)!r}), "testing"):
    print("held")
    time.sleep(60)
"""


def test_a_lock_lets_in_one_at_a_time(tmp_path):
    def work():
        for _ in range(10):
            with locks.exclusive(tmp_path / "lock", "testing"):
                before = count[0]
                time.sleep(0.001)
                count[0] = before + 1

    count, threads = [0], [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (count, list(tmp_path.iterdir())) == ([40], [])


def test_waiting_for_a_busy_holder_is_announced_and_ends(tmp_path, monkeypatch, start):
    monkeypatch.setattr(locks, "ANNOUNCE_SECONDS", 0.1)
    start(holder(tmp_path / "lock"))
    with pytest.warns(smarttune.TuningWarning) as caught, locks.exclusive(tmp_path / "lock", "testing", patience=1.5):
        assert [str(each.message).split()[0] for each in caught] == ["waiting", "going"]


def test_a_stopped_holder_loses_its_lock(tmp_path, monkeypatch, start):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.3)
    start(holder(tmp_path / "lock"))[0].send_signal(signal.SIGSTOP)
    with pytest.warns(smarttune.TuningWarning, match="taking over"), locks.exclusive(tmp_path / "lock", "testing"):
        assert (tmp_path / "lock").exists()


def test_the_next_run_removes_a_killed_processes_folder_and_no_other(start):
    source = "from smarttune.core.files import *; import time; kept = ScratchFolder(); print(kept.path); time.sleep(60)"
    (killed, left), (_, used) = start(source), start(source)
    killed.kill()
    killed.wait()
    ScratchFolder()
    assert [os.access(folder, os.F_OK) for folder in (left, used)] == [False, True]


@pytest.mark.parametrize(
    ("cores", "gib", "workers"), [(16, 64, 15), (96, 64, 31), (1, 64, 2), (16, 2, 4), (16, 0.1, 1)]
)
def test_workers_fit_the_cores_and_the_memory_however_many_ranks_there_are(monkeypatch, cores, gib, workers):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.setattr(host, "free_memory", lambda: gib * 2**30)
    assert host.room_for_workers() == workers


def test_free_memory_is_the_least_that_any_control_group_leaves(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 50 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "groups/job/memory.max": "9000\n",
        "groups/job/memory.stat": "anon 1000\nfile 7000\n",
        "groups/job/step/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.free_memory(tmp_path / "proc", tmp_path / "groups") == 8000


@pytest.mark.parametrize(("installed", "asks"), [([], False), (["torch"], True), (["torch", "triton"], False)])
def test_pip_is_asked_for_triton_only_where_torch_has_come_without_one(tmp_path, installed, asks):
    for name in installed:
        (tmp_path / name).mkdir()
    assert lacks_triton([str(tmp_path)]) is asks
