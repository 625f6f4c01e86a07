"""Hill climbing in rounds, on made-up times."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.calls.landscape import LandscapeCall
from smarttune.core.keys import PastSearch
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.hill_climbing import HillClimbing
from smarttune.search.search import PriorKnowledge
from smarttune.search.space import Space
from tests.made_up import SHAPE, VALUES, bowl, finalists_of, landscape, product, rough, row

CONFIGS = product(VALUES)
CORNER, BEST = CONFIGS[0], min(CONFIGS, key=bowl)


def climb(found, first, goes_on=lambda best: True, *, baseline=None, workers=4, past=(), trusts_baseline=False):
    """The finalists, and all trials."""
    call = LandscapeCall(found, SHAPE)
    call.trusts_baseline = trusts_baseline
    space = Space.of_values(VALUES)
    settings = Settings(workers, top_k=2)
    knowledge = PriorKnowledge(first=first, study_key=call.study_key, past_searches=past)
    search = HillClimbing(space.with_baseline(baseline) if baseline else space, knowledge, settings, goes_on)
    return finalists_of(search, call, settings), search.trials


def with_times(ms):
    return landscape(row(config, ms(config)) for config in CONFIGS)


def test_it_reaches_the_bottom_of_a_bowl_without_trying_all():
    finalists, trials = climb(with_times(bowl), [CORNER])
    assert finalists[0].config == BEST and len(trials) < len(CONFIGS) / 3


@given(seed=st.integers(0, 1000), workers=st.integers(1, 15), failing=st.sampled_from([0, 0.3, 1]))
def test_all_first_configs_are_tried_and_the_result_does_not_depend_on_the_workers(seed, workers, failing):
    found = rough(seed, len(CONFIGS), failing)
    found = landscape(row(each.config, each.ms.get(SHAPE), status=each.status) for each in found.rows.values())
    first = CONFIGS[seed % 7 :: 13]
    finalists, trials = climb(found, first, workers=workers)
    assert [trial.config for trial in trials[: len(first)]] == first
    assert len({trial.key for trial in trials}) == len(trials)
    fastest = min((trial.ms for trial in trials if trial.ms), default=None)
    assert [trial.ms for trial in finalists[:1]] == ([fastest] if fastest else [])
    assert [trial.ms for trial in climb(found, first, workers=1)[0]] == [trial.ms for trial in finalists]


def test_the_caller_hears_of_each_rounds_best_and_can_end_the_search():
    heard = []
    _, trials = climb(with_times(bowl), CONFIGS[:3], lambda best: heard.append(best.config))
    assert (len(trials), heard[0]) == (3, min(CONFIGS[:3], key=bowl))


@pytest.mark.parametrize(("is_first", "wins"), [(True, True), (False, False)])
def test_only_a_first_config_may_compile_for_far_longer_than_the_others(is_first, wins):
    slow = CONFIGS[1]
    found = landscape(row(each, 0.5, compile_s=30) if each == slow else row(each, 1.0) for each in CONFIGS)
    assert (climb(found, [CORNER, slow][: 1 + is_first])[0][0].config == slow) == wins


def test_gains_within_the_noise_lead_nowhere():
    _, trials = climb(with_times(lambda config: 1 + bowl(config) / 100), [CORNER], baseline=CORNER)
    assert max(trial.config["ROWS"] for trial in trials) == 2 * CORNER["ROWS"]


@pytest.mark.parametrize(("gain", "count"), [(0.005, 1), (0.1, 2)])
def test_only_a_clear_gain_over_a_trusted_baseline_gets_finals(monkeypatch, gain, count):
    finals, finals_task = [], LandscapeCall.finals_task
    monkeypatch.setattr(LandscapeCall, "finals_task", lambda *args: finals.append(args) or finals_task(*args))
    found = with_times(lambda config: 1 - gain * (config == BEST))
    finalists, _ = climb(found, [CORNER, BEST], baseline=CORNER, trusts_baseline=True)
    assert (len(finalists), len(finals), finalists[-1].config, finalists[-1].final_ms) == (count, count - 1, CORNER, 1)


def test_another_shapes_winner_joins_the_second_round():
    far = CONFIGS[-1]
    found = with_times(lambda config: 0.5 if config == far else 1.0)
    past = [PastSearch("another", LandscapeCall(found, SHAPE).study_key.sizes, [Trial(far, status=Status.OK, ms=3.0)])]
    assert [climb(found, [CORNER], past=each)[0][0].config == far for each in (past, ())] == [True, False]
    assert len(climb(found, [CORNER], lambda _: False, past=past)[1]) == 1


def test_another_shapes_winner_alone_makes_no_round():
    found = with_times(lambda config: 1.0)
    _, around = climb(found, [CORNER])
    past = [PastSearch("another", LandscapeCall(found, SHAPE).study_key.sizes, [Trial(BEST, status=Status.OK, ms=3.0)])]
    assert len(climb(found, [trial.config for trial in around], past=past)[1]) == len(around)
