"""Deferring and dropping the configs of a list, on the replay clock."""

from dataclasses import replace

import pytest

from experiments.benchmarks import lists
from smarttune.calls.landscape import LandscapeCall
from smarttune.core.backend import Failure, Simulated, Task
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import Session
from smarttune.search.constants import SearchConstants
from smarttune.search.pruning import outliers
from smarttune.store.winner import Winner
from smarttune.workers.simulation import SimulatedPool
from tests.made_up import SHAPE, ExactReplay, landscape, row

# For each size: the run time and the compile time, which is predicted exactly.
PAST_THE_BEST = {1: (0.3, 0.2), 2: (0.2, 0.22), 3: (0.1, 0.3), 4: (0.2, 0.4), 5: (0.3, 0.45), 6: (0.9, 1.2), 7: (1, 9)}


class Listed(LandscapeCall):
    """A list in which the `wrong` sizes share one wrong output, and the `fragile` ones fail in the finals."""

    votes = True

    def __init__(self, sizes, wrong=(), fragile=(), cached=(), changes=None):
        rows = {size: replace(row({"SIZE": size}, *times), predicted_s=times[1]) for size, times in sizes.items()}
        rows |= {size: replace(rows[size], **fields) for size, fields in (changes or {}).items()}
        super().__init__(landscape(rows.values()), SHAPE, [config_key({"SIZE": size}) for size in cached])
        self.wrong = wrong
        self.fragile = fragile
        self.started = []

    def builds(self, config):
        self.started.append(config["SIZE"])
        return super().builds(config)

    def time_task(self, candidate, references, timeout):
        took = super().time_task(candidate, references, timeout)()
        is_wrong = candidate.config["SIZE"] in self.wrong
        differences = {
            config_key(each.config): {} if (each.config["SIZE"] in self.wrong) == is_wrong else {"out": "no"}
            for each in references
        }
        return Task(Simulated, (took.seconds, replace(took.answer, differences=differences)))

    def finals_task(self, finalists, timeout):
        if any(each.config["SIZE"] in self.fragile for each in finalists):
            return Task(Simulated, (0.01, Failure(Status.LAUNCH_ERROR, "it crashed")))
        return super().finals_task(finalists, timeout)


def search(call, options=None, workers=15, **settings):
    session = Session(SimulatedPool(ExactReplay.real_clock))
    options = SearchOptions(past_searches=(), **(options or {}))
    return session.submit(call, Settings(workers, **settings), options).result()


def dropped(outcome):
    found = {trial.config["SIZE"] for trial in outcome.result.trials if (trial.error or "").startswith("dropped: ")}
    assert outcome.winner.dropped == {config_key({"SIZE": size}) for size in found}
    return found


def seconds(outcome):
    return sum(outcome.result.breakdown.values())


def test_outliers_are_slow_both_for_their_list_and_in_seconds():
    assert outliers([0.3, 0.4, 0.5, 2.0]) == [False, False, False, True]
    assert not any(outliers([0.05, 0.05, 0.5]) + outliers([3.0, 3.1, 3.2]) + outliers([]))


def test_the_search_does_not_wait_for_outliers_past_the_best():
    outcome = search(Listed(PAST_THE_BEST))
    assert (outcome.trial.config, dropped(outcome)) == ({"SIZE": 3}, {6, 7})
    assert seconds(outcome) < 0.7


def test_with_one_worker_outliers_come_last_and_the_slowest_never_starts():
    call = Listed(PAST_THE_BEST)
    assert dropped(search(call, workers=1)) == {6, 7}
    assert call.started[:5] == [5, 4, 3, 2, 1]
    assert 7 not in call.started


def test_an_outlier_is_awaited_while_the_times_keep_falling():
    outcome = search(Listed({1: (0.5, 0.3), 2: (0.4, 0.35), 3: (0.3, 0.4), 4: (0.2, 0.5), 5: (0.1, 0.9)}))
    assert (outcome.trial.config, dropped(outcome)) == ({"SIZE": 5}, set())


def test_a_costlier_config_that_overruns_is_dropped():
    sizes = {1: (0.3, 0.5), 2: (0.2, 0.5), 3: (0.1, 0.5), 4: (0.9, 0.8)}
    assert dropped(search(Listed(sizes))) == set()
    outcome = search(Listed(sizes, changes={4: {"compile_s": 30.0}}))
    assert dropped(outcome) == {4}
    assert 1 < seconds(outcome) < 1.2


def test_spills_drop_a_config_that_is_no_outlier():
    sizes = {1: (0.3, 0.1), 2: (0.1, 0.2), 3: (0.2, 0.3), 4: (0.4, 0.5)}
    assert dropped(search(Listed(sizes))) == set()
    assert dropped(search(Listed(sizes, changes={3: {"spills": 40}}))) == {4}


def test_a_list_of_quick_compilations_is_tried_in_full():
    outcome = search(Listed({size: (ms, compile_s / 20) for size, (ms, compile_s) in PAST_THE_BEST.items()}))
    assert {trial.status for trial in outcome.result.trials} == {Status.OK}


@pytest.mark.parametrize(
    ("options", "settings"),
    [({}, {"effort": "thorough"}), ({}, {"exhaustive": True}), ({"constants": lists.WITHOUT_MODEL}, {})],
)
def test_some_searches_try_all(options, settings):
    outcome = search(Listed(PAST_THE_BEST), options, **settings)
    assert len(outcome.winner.timings) == len(PAST_THE_BEST)


def test_a_cached_binary_the_baseline_and_a_first_config_are_never_dropped():
    assert dropped(search(Listed(PAST_THE_BEST, cached=[7]), workers=1)) == {6}
    assert dropped(search(Listed(PAST_THE_BEST), {"first": [{"SIZE": 6}]})) == {7}
    call = Listed(PAST_THE_BEST)
    call.space = call.space.with_baseline({"SIZE": 6})
    assert dropped(search(call)) == {7}


def test_cheap_configs_that_are_wrong_alike_cannot_drop_the_majority():
    cheap = {size: (0.1 * size, 0.1 * size + 0.1) for size in (1, 2, 3)}
    outcome = search(Listed(cheap | dict.fromkeys(range(4, 10), (1.0, 5.0)), wrong=cheap))
    assert outcome.trial.config["SIZE"] not in cheap


def test_nothing_is_dropped_while_outputs_are_disputed():
    outcome = search(Listed(PAST_THE_BEST, wrong={3, 4}))
    assert (outcome.trial.config, dropped(outcome)) == ({"SIZE": 2}, set())


def test_dropped_configs_are_tried_after_all_if_the_others_fail():
    outcome = search(Listed(PAST_THE_BEST, fragile=range(1, 6)))
    assert outcome.trial.config == {"SIZE": 6}


def test_a_caller_who_waits_gets_a_config_and_the_outliers_are_still_dropped():
    usable = []
    assert dropped(search(Listed(PAST_THE_BEST), {"on_usable": usable.append}, workers=3)) == {6, 7}
    assert [trial.status for trial in usable] == [Status.OK]


def test_a_winner_covers_its_dropped_configs_only_at_the_default_effort():
    winner = Winner.from_json(search(Listed(PAST_THE_BEST)).winner.to_json())
    some = {config_key({"SIZE": size}) for size in (3, 7)}
    assert winner.was_chosen_from("another list", some)
    assert not winner.was_chosen_from("another list", {*some, config_key({"SIZE": 8})})
    assert (winner.suffices_for("default", some), winner.suffices_for("thorough", some)) == (True, False)


def test_the_recorded_lists_wait_less_and_lose_little():
    some = lists.library_lists()[::6]
    pruned, full = (lists.replay(some, 15, each) for each in (SearchConstants(), lists.WITHOUT_MODEL))
    assert sum(run.seconds for run in pruned) < 0.8 * sum(run.seconds for run in full)
    assert sum(run.slowdown for run in pruned) < 1.003 * len(some)
