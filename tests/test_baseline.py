"""A baseline in a space and in the scheduler, on made-up times."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.calls.landscape import LandscapeCall
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.engine.scheduler import with_ties_to_baseline
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space
from tests.made_up import SHAPE, VALUES, finalists_of, landscape, rough, row

CONFIGS = st.fixed_dictionaries(
    {"ROWS": st.sampled_from([8, 16, 48]), "COLS": st.sampled_from([16, 256]), "num_warps": st.sampled_from([1, 16])},
    optional={"OTHER": st.booleans()},
)


@given(baseline=CONFIGS)
def test_a_space_gains_its_baseline_and_nothing_else(baseline):
    space = Space.of_values(VALUES, lambda config: config["ROWS"] >= config["COLS"])
    extended = space.with_baseline(baseline)
    before, after = ([each.config(point) for point in each.points] for each in (space, extended))
    assert after == before + [baseline] * (baseline not in before)
    assert extended.config(extended.baseline) == baseline and space.baseline is None


def test_so_does_a_space_too_large_to_list():
    space = Space.of_values({name: range(30) for name in "ABCD"}, lambda config: config["A"] > 3)
    baseline = {"A": 0, "B": 99, "C": 1, "D": 1}
    extended = space.with_baseline(baseline)
    assert extended.find(baseline) == baseline and extended.find(baseline | {"A": 5}) is None
    assert all(space.find(extended.config(point)) for point in extended.sample(np.random.default_rng(0), 200))


@given(
    seed=st.integers(0, 1000), workers=st.integers(1, 8), overlap=st.booleans(), budget=st.sampled_from([1, 9, None])
)
def test_the_baseline_reaches_the_finals_however_slowly_it_compiles_and_runs(seed, workers, overlap, budget):
    others, slow = rough(seed, 60, 0.3), row({"ROWS": 4096, "COLS": 4096, "num_warps": 1}, 9.0, compile_s=100)
    settings = Settings(workers, overlap, top_k=2, max_trials=budget, max_seconds=5, seed=seed)
    space = Space.of_configs([each.config for each in others.rows.values()]).with_baseline(slow.config)
    backend = LandscapeCall(landscape([*others.rows.values(), slow]), SHAPE)
    finalists = finalists_of(Search(space, PriorKnowledge(), settings), backend, settings)
    assert (finalists[-1].config, finalists[-1].final_ms, finalists[-1].is_baseline) == (slow.config, 9.0, True)


@pytest.mark.parametrize(
    ("ms", "noise_ms", "keeps_baseline"), [(0.995, 0, True), (0.98, 0, False), (0.95, 0.03, True), (0.9, 0.03, False)]
)
def test_a_gain_must_exceed_the_noise_of_both_times(ms, noise_ms, keeps_baseline):
    fastest = Trial({"A": 1}, final_ms=ms, noise_ms=noise_ms)
    baseline = replace(fastest, config={"A": 2}, final_ms=1.0, is_baseline=True)
    assert with_ties_to_baseline([fastest, baseline], 0.01) == [fastest, baseline][:: -1 if keeps_baseline else 1]
