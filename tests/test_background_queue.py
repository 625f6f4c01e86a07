"""The rules by which background searches stand back, and the race for a first usable config."""

import threading
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.core.backend import Measurement, Role, Task
from smarttune.core.trial import Status, Trial
from smarttune.engine import background
from smarttune.engine.background import Background, Job
from smarttune.engine.scheduler import Race
from smarttune.engine.vote import OutputVote
from smarttune.workers import priority as priorities
from smarttune.workers.pool import Pool
from smarttune.workers.priority import Allowance, Cancelled, Priority

WORKER = Role("idle", Task(int))


class Held(Job):
    """A job that runs until it is told to end."""

    def __init__(self, kernel, size, calls):
        super().__init__(kernel)
        self.size, self.calls, self.cap = size, calls, 10
        self.may_end, self.events = threading.Event(), []

    def run(self, priority):
        self.events.append("ran")
        assert self.may_end.wait(30)

    def drop(self):
        self.events.append("dropped")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 11), st.integers(1, 9)), max_size=25))
def test_the_queue_keeps_its_bounds_and_ends_every_job_once(specs):
    queue, jobs, taken = Background(lambda: None), [Held(*spec) for spec in specs], []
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
        started = [job.kernel for job in jobs if job.events == ["ran"]]
        assert len(started) <= 3
        assert all(started.count(kernel) <= background.MAX_PER_KERNEL for kernel in started)
        for job in jobs:
            job.may_end.set()
        assert queue.wait(30)
    assert [len(job.events) for job in jobs] == [job in taken for job in jobs]


def test_a_search_that_can_start_warm_waits_for_its_kernels_first():
    queue, (first, warm, listed, other) = Background(lambda: None), (Held(kernel, 0, 1) for kernel in "aaab")
    warm.learns_from_others = other.learns_from_others = True
    priority = queue.start_for_caller(first)
    for job in (warm, listed, other):
        assert queue.reserve(job)
        queue.enqueue(job)
    for job in (warm, listed, other):
        job.may_end.set()
    while queue.holds(listed) or queue.holds(other):
        time.sleep(0.01)
    assert (warm.events, queue.holds(warm), priority.has_followers) == ([], True, True)
    first.may_end.set()
    assert queue.wait(30) and warm.events == ["ran"]


def test_work_is_repaid_by_rest_unless_someone_waits(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(priorities.time, "monotonic", lambda: clock[0])
    allowance = Allowance()
    clock[0] = 1000.0
    allowance.spend(priorities.BURST_SECONDS + 2)
    assert allowance.rest_seconds() == pytest.approx(2 / priorities.TIME_SHARE)
    clock[0] += 1 / priorities.TIME_SHARE
    assert allowance.rest_seconds() == pytest.approx(1 / priorities.TIME_SHARE)
    with allowance.lifted():
        allowance.spend(50)
        assert allowance.rest_seconds() == 0
    assert allowance.rest_seconds() == 0


def test_a_search_gives_way_to_a_first_call_but_not_for_ever(monkeypatch):
    allowance = Allowance()

    def search(*, is_awaited=False):
        thread = threading.Thread(
            target=lambda: (Priority(allowance, is_awaited=is_awaited).own_this_thread(), priorities.give_way())
        )
        thread.start()
        return thread

    def ends(thread, seconds=10):
        thread.join(seconds)
        return not thread.is_alive()

    with allowance.caller_first():
        assert ends(search())
    monkeypatch.setattr(priorities, "FIRST_CALL_SECONDS", 100)
    with allowance.caller_first():
        assert not ends(held := search(), 0.1)
        assert ends(search(is_awaited=True))
        with allowance.lifted():
            assert ends(search())
    assert ends(held)


def take_all(lease):
    """Claim as many compile workers as the lease is given, once they have all started."""
    while not all(slot._process.busy or slot._process.ready() for slot in lease.compilers):
        time.sleep(0.01)
    return sum(slot.ready() for slot in lease.compilers)


def test_background_searches_leave_workers_and_the_gpu_to_whoever_waits():
    pool, allowance = Pool(), Allowance()
    behind, awaited = (Priority(allowance, is_awaited=flag) for flag in (False, True))
    behind.workers = awaited.workers = 2

    def lease(priority):
        return pool.lease(WORKER, 2, None, time.perf_counter(), "GPU", priority)

    with lease(behind) as slow:
        assert take_all(slow) == 1
        with allowance.lifted():
            assert take_all(slow) == 2
        assert slow.timer.ready()
        with lease(awaited) as racing:
            assert take_all(racing) == 2
            assert (racing.timer.ready(), slow.timer.ready()) == (False, False)
            next(slow.wait(0))
            assert racing.timer.ready()
        with lease(None):
            assert (take_all(slow), slow.timer.ready()) == (0, False)
        assert (take_all(slow), slow.timer.ready()) == (1, True)

        allowance.spend(priorities.BURST_SECONDS + 5)
        waiting = slow.wait(0)
        assert next(waiting) == 0
        assert next(waiting) > 4 / priorities.TIME_SHARE
        behind.is_cancelled = True
        with pytest.raises(Cancelled):
            next(waiting)
    pool.close()


def test_during_a_race_background_searches_take_all_workers_but_the_waiters():
    pool, allowance = Pool(), Allowance()
    behind, awaited = (Priority(allowance, is_awaited=flag) for flag in (False, True))
    behind.workers = awaited.workers = 10

    def lease(priority):
        return pool.lease(replace(WORKER, forks=True), 10, None, time.perf_counter(), "GPU", priority)

    with lease(behind) as slow:
        assert take_all(slow) == 5
        with lease(awaited) as racing:
            assert (take_all(slow), take_all(racing)) == (7, 3)
    pool.close()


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
