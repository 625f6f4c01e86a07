"""The queue of background searches, and the race for a first usable config."""

import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.core.backend import Measurement
from smarttune.core.trial import Status, Trial
from smarttune.engine import background
from smarttune.engine.background import Background, QueuedKey
from smarttune.engine.engine import Engine
from smarttune.engine.scheduler import Race
from smarttune.engine.vote import OutputVote
from smarttune.workers.pool import Pool


class Held(QueuedKey):
    """A search that runs until it is told to end."""

    def __init__(self, kernel, size, calls):
        super().__init__(kernel)
        self.size, self.calls, self.cap = size, calls, 10
        self.may_end, self.events = threading.Event(), []

    def steps(self, job):
        self.events.append("ran")
        while not self.may_end.is_set():
            yield 0.001

    def drop(self):
        self.events.append("dropped")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 11), st.integers(1, 9)), max_size=25))
def test_the_queue_keeps_its_bounds_and_ends_every_job_once(specs):
    queue, jobs, taken = Background(Engine(Pool())), [Held(*spec) for spec in specs], []
    held = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "MAX_KEYS", 7)
        patch.setattr(background, "MAX_RUNNING", 3)
        for job in jobs:
            before = list(filter(queue.holds, jobs))
            if queue.reserve(job):
                taken.append(job)
                queue.enqueue(job)
            held = list(filter(queue.holds, jobs))
            assert len(held) <= 7
            assert sum(each.size for each in held) <= 10
            assert all(2 * each.calls < job.calls for each in before if each not in held)
        assert sum(job.events == ["ran"] for job in jobs) <= 3
        for job in jobs:
            job.may_end.set()
        assert queue.wait(30)
    assert [job.events.count("dropped") for job in jobs] == [job in taken for job in jobs]
    assert all(job.events == ["ran", "dropped"] for job in held)


def test_a_search_that_can_start_warm_waits_for_its_kernels_first():
    queue, (first, warm, listed, other) = Background(Engine(Pool())), (Held(kernel, 0, 1) for kernel in "aaab")
    warm.learns_from_others = other.learns_from_others = True
    queue.start_for_caller(first)
    for job in (warm, listed, other):
        assert queue.reserve(job)
        queue.enqueue(job)
    for job in (warm, listed, other):
        job.may_end.set()
    while queue.holds(listed) or queue.holds(other):
        time.sleep(0.01)
    assert (warm.events, queue.holds(warm)) == ([], True)
    first.may_end.set()
    assert queue.wait(30) and warm.events == ["ran", "dropped"]


def test_only_a_few_searches_of_one_large_space_run_at_once():
    queue, keys = Background(Engine(Pool())), [Held("kernel", 0, 1) for _ in range(4)]
    for key in keys:
        key.learns_from_others = True
        assert queue.reserve(key)
        queue.enqueue(key)
    assert not queue.wait(0.2)
    assert [key.events for key in keys] == [["ran"], ["ran"], [], []]
    for key in keys:
        key.may_end.set()
    assert queue.wait(30)


def race_of(outputs, now=0.0, *, favourite=None, is_timing=False):
    """The config that a race accepts after trials with these outputs, of which the first is the fastest."""
    vote, trials, accepted = OutputVote(votes=True, max_voters=12), [], []
    for number, output in enumerate(outputs):
        trial = Trial({"number": number}, blind=True, compile_s=2.0, timed_s=0.0)
        trials.append(trial)
        vote.add_voter(trial)
        if output is not None:
            trial.status, trial.ms = Status.OK, number + 1.0
            differs = {each.key: outputs[each.config["number"]] != output for each in vote.references}
            differences = {key: {"out": "differs"} if is_different else {} for key, is_different in differs.items()}
            vote.record(trial, Measurement(trial.ms, differences=differences, needs_no_vote=output == "expected"))
    race = Race(accepted.append, None if favourite is None else trials[favourite].key)
    for _ in range(2):
        race.update(trials, vote, now, is_timing=is_timing)
    return [trial.config["number"] for trial in accepted]


def test_the_race_takes_an_output_only_once_something_has_confirmed_it():
    assert race_of([None, "expected"]) == [1]
    assert race_of(["a", "a", None]) == [0]
    assert race_of(["wrong", "a", None], now=100) == []
    assert race_of(["wrong", "a", "a"]) == [1]
    assert race_of(["a", None], now=19) == race_of(["a", None], now=19, favourite=0) == []
    assert race_of(["a", None], now=21, is_timing=True) == []
    assert race_of(["a", None], now=21) == [0]
    assert race_of(["a", "b", "c", None]) == race_of(["a", "a", "b", "b", None]) == []


def test_the_race_waits_for_an_earlier_winner_but_does_not_trust_it():
    assert race_of(["a", "a", None], favourite=2) == []
    assert race_of(["a", "a", "a"], favourite=2) == [2]
    assert race_of(["a", "a", "wrong"], favourite=2) == [0]
