"""A store that is shared: by several lists of configs, by hosts whose clocks differ, and with Optuna."""

import json
import os
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalFileSymlinkLock, JournalStorage

import smarttune
from smarttune.cli import main
from smarttune.store import locks, usage
from smarttune.store import store as store_module
from smarttune.store.index import Listing
from smarttune.store.remote import RemoteStore, apply_changes
from smarttune.store.store import Store
from smarttune.store.studies import appending
from smarttune.store.usage import superseded
from smarttune.store.winners import stored_winners
from smarttune.sweeps import cluster
from tests.made_up_winners import defined, folder_of, key_of, publish, use
from tests.test_store import open_log, stored, timed

AT = "ops:matmul"
YEAR = 365 * 86400


def current():
    """The block sizes of the winners that are not superseded."""
    winners = stored_winners()
    replaced = superseded(winners)
    return sorted(winner.config["BLOCK"] for winner in winners if winner not in replaced)


def new_process():
    usage._used_here.clear()


def skew(monkeypatch, seconds, now=time.time):
    monkeypatch.setattr(time, "time", lambda: now() + seconds)


@pytest.mark.parametrize("change", [{"space": "other"}, {"search": "random"}, {"search": "bayesian, check off"}])
def test_two_tuners_of_one_process_both_keep_their_winners(change):
    first = publish({"M": 1}, 1, at=AT)
    second = publish({"M": 1}, 2, at=AT, **change, timings={'{"BLOCK": 1}': 2.0, '{"BLOCK": 2}': 1.0})
    Store().winners_of(key_of(second)).publish(second, replace=True)
    use(second, AT)
    assert current() == [1, 2]
    new_process()
    use(first, AT)
    publish({"M": 1}, 3, at=AT, space="the second, edited")
    assert current() == [1, 3]


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({"program": "train"}, {"program": "serve"}, [1, 2]),
        ({"is_pruned": True}, {"is_pruned": True}, [1, 2]),
        ({"program": "train"}, {"program": "train"}, [2]),
    ],
)
def test_only_an_edit_supersedes_a_list(first, second, kept):
    publish({"M": 1}, 1, at=AT, **first)
    new_process()
    publish({"M": 1}, 2, at=AT, space="other", **second)
    assert current() == kept


def test_sources_that_one_function_has_in_one_process_are_both_in_use():
    function = defined(AT)
    for block, source in enumerate("ab"):
        winner = publish({"M": 1}, block, source=source * 16)
        store_module.note_use(Store(), key_of(winner), winner, function, is_new=True)
    assert current() == [0, 1]


def test_a_lists_own_winner_comes_first():
    publish({"M": 1}, 1)
    files = Store().winners_of(key_of(publish({"M": 1}, 2, space="other")))
    assert [files.winners(space)[0].config["BLOCK"] for space in ("list", "other", "new")] == [1, 2, 1]


@pytest.mark.parametrize("change", [{"space": "other"}, {"source": "b" * 16}])
@pytest.mark.parametrize("dates_files", [False, True])
def test_what_came_later_is_later_whatever_the_clocks_say(monkeypatch, change, dates_files):
    def on_host(seconds):
        new_process()
        skew(monkeypatch, seconds)

    if dates_files:
        # As on Lustre, where a file gets the time of the host that writes it.
        monkeypatch.setattr(usage, "store_time", lambda folder: time.time())
    on_host(YEAR)
    first = publish({"M": 1}, 1, at=AT)
    on_host(0)
    publish({"M": 1}, 2, at=AT, **change)
    assert current() == [2]
    on_host(-YEAR)
    use(first, AT)
    assert current() == [1, 2]
    on_host(-2 * YEAR)
    publish({"M": 1}, 3, at=AT, **dict.fromkeys(change, "c" * 16))
    assert current() == [3]


def test_a_winner_from_a_cluster_is_later_than_those_that_its_worker_did_not_see(empty_store, tmp_path):
    first = publish({"M": 1}, 1, days_ago=-365)
    edited = replace(first, source="b" * 16, config={"BLOCK": 2}, published=1.0)
    remote = RemoteStore(tmp_path / "remote", lambda key: {}, Store())
    remote.winners_of(key_of(edited)).publish(edited, replace=False)
    assert apply_changes(empty_store, remote.changes())
    assert current() == [2]


def test_ages_go_by_the_stores_clock(monkeypatch):
    skew(monkeypatch, -YEAR)
    draft = folder_of(publish({"M": 1}, 1)) / f".{'0' * 32}.tmp"
    draft.touch()
    publish({"M": 2}, 2, days_ago=2)
    skew(monkeypatch, YEAR)
    assert main(["clean", "--older-than", "1d"]) == 0
    assert current() == [1] and draft.exists()


def test_a_change_within_one_tick_is_seen_from_a_host_whose_clock_is_ahead(tmp_path, monkeypatch):
    status = types.SimpleNamespace(st_dev=1, st_ino=1, st_mtime_ns=10**9, st_ctime_ns=10**9)
    listing = Listing(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda file: status)
        assert listing.changes() == {}
        (tmp_path / "new").touch()
        assert listing.changes() == {"new": True}


def test_uses_that_are_recorded_at_once_are_all_kept():
    earlier = [publish({"M": m}, m) for m in range(16)]
    for m in range(16):
        publish({"M": m}, 100 + m, space="other")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, earlier, [AT] * 16))
    assert len(current()) == 32
    before = set(folder_of(earlier[0]).iterdir())
    new_process()
    use(earlier[0], AT)
    assert set(folder_of(earlier[0]).iterdir()) == before


def test_an_earlier_releases_record_of_uses_still_counts():
    publish({"M": 1}, 1)
    publish({"M": 1}, 2, space="other")
    first = stored_winners()[0]
    record = {"definitions": [AT], "used": 1.0, "winners": {usage.winner_id(first): time.time() + YEAR}}
    (folder_of(first) / "usage.json").write_text(json.dumps(record))
    publish({"M": 1}, 3, at="other:matmul", source="b" * 16)
    assert current() == [1, 2, 3]


@pytest.fixture
def held_elsewhere(monkeypatch):
    """Holds a lock as another host would: no `flock` shows here, and its heartbeats have that host's time."""
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.1)
    ended, threads = threading.Event(), []

    def hold(path, offset):
        def beat():
            while not ended.wait(0.005):
                os.utime(path, (time.time() + offset,) * 2)

        path.write_text("another-host 1")
        threads.append(threading.Thread(target=beat))
        threads[-1].start()

    yield hold
    ended.set()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("offset", [-YEAR, 0, YEAR])
def test_another_hosts_search_is_waited_for_and_not_cleaned(held_elsewhere, offset):
    winner = publish({"M": 1}, 1)
    held_elsewhere(lock := Store().winners_of(key_of(winner)).lock_path, offset)
    with pytest.warns(smarttune.TuningWarning, match="going on without"), locks.exclusive(lock, "tuning", patience=0.2):
        assert lock.read_text() == "another-host 1"
    assert main(["clean", "*"]) == 0
    assert current() == [1]


@pytest.mark.parametrize("is_reaped", [False, True])
def test_of_many_that_find_a_dead_holder_one_at_a_time_gets_the_lock(tmp_path, is_reaped):
    def work(_):
        with locks.exclusive(tmp_path / "lock", "testing", patience=10):
            inside.append(None)
            time.sleep(0.002)
            return len(inside), inside.pop()

    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        os.waitid(os.P_PID, dead.pid, os.WEXITED | (0 if is_reaped else os.WNOWAIT))
        (tmp_path / "lock").write_text(f"{locks._host()} {dead.pid}")
        inside = []
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(work, range(16))) == {(1, None)}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [JournalFileSymlinkLock, JournalFileOpenLock])
def test_a_line_that_optuna_is_writing_is_waited_for(tmp_path, kind):
    def theirs():
        return optuna.create_study(storage=JournalStorage(JournalFileBackend(str(path))), **named)

    path, named = tmp_path / "team.journal", {"study_name": "theirs", "load_if_exists": True}
    theirs().set_user_attr("note", "old")
    line = path.read_bytes().splitlines(keepends=True)[-1].replace(b"old", b"new")
    log, lock = open_log(path), kind(str(path))
    with ThreadPoolExecutor(1) as pool, path.open("ab", buffering=0) as file:
        lock.acquire()
        file.write(line[:20])
        log.add(timed(1))
        ours = pool.submit(log.flush)
        time.sleep(0.3)
        file.write(line[20:])
        lock.release()
        ours.result()
    assert theirs().user_attrs == {"note": "new"}
    assert [trial.config for trial in stored(path)] == [{"A": 1}]


def test_optuna_waits_for_our_line_and_a_line_that_only_lacks_its_end_is_kept(tmp_path):
    (path := tmp_path / "team.journal").write_text('{"first":1}')
    with ThreadPoolExecutor(1) as pool, appending(path) as file:
        pool.submit(JournalFileBackend(str(path)).append_logs, [{"third": 3}])
        time.sleep(0.2)
        file.write(b'{"second":2}\n')
    assert path.read_text() == '{"first":1}\n{"second":2}\n{"third":3}\n'


def test_dask_workers_of_one_gpu_wait_for_each_other_without_a_limit(tmp_path, monkeypatch):
    def time_a_shape():
        with cluster._own_gpu():
            order.append("second")

    monkeypatch.setattr(cluster.Machine, "default", lambda: types.SimpleNamespace(gpu=b"\x01"))
    monkeypatch.setattr(cluster, "GPU_LOCKS", tmp_path)
    for limit in ("PATIENCE_SECONDS", "SILENCE_SECONDS"):
        monkeypatch.setattr(locks, limit, 0.01)
    order = []
    with ThreadPoolExecutor(1) as pool, cluster._own_gpu():
        pool.submit(time_a_shape)
        time.sleep(0.3)
        order.append("first")
    assert order == ["first", "second"]
