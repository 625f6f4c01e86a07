"""The agreement of ranks on a key's winner, over a real key-value store. Here, each rank is an `Agreement`."""

import contextlib
import threading
import time
import types
from dataclasses import replace

import pytest
import torch.distributed

import smarttune
from smarttune.core import errors
from smarttune.core.config import config_key
from smarttune.core.keys import DispatchKey
from smarttune.core.trial import Status, Trial
from smarttune.store import locks, ranks
from smarttune.store.winner import Winner
from smarttune.store.winners import WinnerFiles

KEY = DispatchKey("kernel", "source", "device", "compiler", "device", {"n": 1})


def winner_with(block, key=KEY):
    trial = Trial({"BLOCK": block}, Status.OK, 1.0, 1.0)
    return Winner.of(key, trial, [trial], "space", "bayesian")


@pytest.fixture(params=["tcp", "file"])
def group(request, tmp_path, monkeypatch):
    if request.param == "tcp":
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    else:
        store = torch.distributed.FileStore(str(tmp_path / "rendezvous"))
    found = types.SimpleNamespace(size=lambda: 8, rank=lambda: 3, get_group_store=lambda: store)
    monkeypatch.setattr(ranks, "_group", lambda: found)
    monkeypatch.setattr(ranks, "_process", ranks._Process())
    monkeypatch.setattr(ranks, "HEAD_START_SECONDS", 0.0)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(errors, "_warned", set())
    return found


@pytest.fixture
def rank(group, tmp_path):
    """Makes a rank with a store of its own."""

    class Rank:
        def __init__(self, accepts=lambda winner: True, key=KEY):
            self.files = WinnerFiles(tmp_path / str(len(made)), key)
            self.agreement = ranks.Agreement(key, self.files, accepts, ())
            self.stack = contextlib.ExitStack()
            made.append(self)

        def offer(self, block, **options):
            return self.agreement.offer(winner_with(block), **options).config["BLOCK"]

        def lock(self, **options):
            """How often it has had to wait, and the block of the winner that it got."""
            steps, waits = self.agreement.lock("tuning", self.stack, **options), 0
            try:
                while True:
                    time.sleep(next(steps))
                    waits += 1
            except StopIteration as end:
                return waits > 0, end.value and end.value.config["BLOCK"]

        def stored(self):
            return [each.config["BLOCK"] for each in self.files.winners()]

    made = []
    yield Rank
    for each in made:
        each.stack.close()


def test_the_first_rank_searches_and_the_others_wait_for_its_winner_and_store_it(rank):
    first, second, elsewhere = rank(), rank(), rank(key=replace(KEY, device="another"))
    assert [first.lock(), elsewhere.lock()] == [(False, None)] * 2
    threading.Timer(0.1, first.offer, [64]).start()
    assert (second.lock(), rank().lock(), second.stored()) == ((True, 64), (False, 64), [64])


def test_a_stored_winner_ends_a_claim_and_no_rank_loses_its_own(rank):
    searching, old, other = rank(), rank(), rank()
    other.files.publish(winner_with(128), replace=True)
    searching.lock()
    assert [old.offer(64), other.offer(128), searching.offer(32), old.offer(16)] == [64] * 4
    assert other.stored() == [128]


def test_ranks_that_cannot_use_the_winner_agree_on_another(rank):
    rank().offer(256)
    one, other = (rank(lambda winner: winner.config["BLOCK"] < 256) for _ in range(2))
    assert (one.lock(), one.offer(64), other.lock(), rank().lock()) == ((False, None), 64, (False, 64), (False, 256))


def test_a_rank_does_not_take_a_config_that_its_own_search_has_found_wrong(rank):
    rank().offer(256)
    own = replace(winner_with(64), rejected=frozenset([config_key({"BLOCK": 256})]))
    assert rank().agreement.offer(own) is own


def test_the_winner_of_a_search_with_trouble_is_used_and_not_stored(rank):
    rank().offer(64, trials=[Trial({"BLOCK": 32}, had_host_trouble=True)])
    other = rank()
    assert (other.lock(), other.stored()) == ((False, 64), [])


def test_a_failed_search_frees_the_key_at_once(rank):
    failed = rank()
    failed.lock()
    failed.stack.close()
    assert rank().lock() == (False, None)


@pytest.mark.parametrize(("is_alive", "words"), [(False, "taking over"), (True, "going on without")])
def test_a_rank_that_dies_or_stalls_delays_the_others_for_a_bounded_time(rank, monkeypatch, is_alive, words):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1.5 if is_alive else 0.1)
    monkeypatch.setattr(ranks, "PATIENCE_SECONDS", 2.0)
    holder, other = rank(), rank()
    holder.lock()
    if not is_alive:
        locks.HEARTBEAT.remove(holder.agreement._beat)
    with pytest.warns(smarttune.TuningWarning, match=f"{words} the claim of rank 3"):
        assert other.lock() == (True, None)
    assert [other.offer(64), holder.offer(128)] == [64, 64]


def test_a_rank_waits_for_its_gpu_before_others_can_wait_for_it(rank):
    """The GPU of a pipeline's later stage waits for what an earlier stage sends after the same kernel."""
    earlier = rank()
    assert rank().lock(before_claim=lambda: (earlier.lock(), earlier.offer(64))) == (False, 64)


def test_a_rank_that_has_only_waited_leaves_the_next_key_to_one_that_has_workers(rank, monkeypatch):
    monkeypatch.setattr(ranks, "HEAD_START_SECONDS", 0.1)
    ranks._process.has_waited = True
    assert [rank(key=replace(KEY, key={"n": n})).lock() for n in (1, 2)] == [(True, None), (False, None)]


@pytest.mark.parametrize("hangs", [False, True])
def test_without_the_key_value_store_a_rank_goes_on_alone(rank, group, monkeypatch, hangs):
    def compare_set(*_):
        calls.append(is_over.wait(30 * hangs))
        raise torch.distributed.DistNetworkError("Connection reset by peer")

    calls, is_over = [], threading.Event()
    monkeypatch.setattr(ranks, "ANSWER_SECONDS", 0.1 if hangs else 30)
    group.get_group_store = lambda: types.SimpleNamespace(compare_set=compare_set)
    with pytest.warns(smarttune.TuningWarning, match="this rank cannot reach") as caught:
        assert [rank().lock(), rank().offer(64)] == [(False, None), 64]
    assert (len(caught), len(calls)) == (1, 0 if hangs else 2)
    is_over.set()
