from statistics import fmean

import numpy as np
import pytest

from models.lists import read_lists
from models.train import leave_one_kernel_out, read_recordings, train
from models.train_source import fit_weights, leaving_out, score, with_weights
from smarttune.calls.compile_cost import source_weights
from smarttune.search.compile_model import CompileModel, Observation, load_prior
from smarttune.search.features import Encoder
from smarttune.search.space import Space
from tests.made_up import VALUES


@pytest.fixture(scope="module")
def recordings():
    return read_recordings()


def adapted(values, observe, **options):
    """The predictions for all points, after observing every third."""
    space = Space.of_values(values)
    encode = Encoder(space)
    prior = np.exp(load_prior().log_seconds(encode(space.points).tiles))
    model = CompileModel(encode, load_prior(), **options)
    for point, seconds in list(zip(space.points, prior, strict=True))[::3]:
        model.observe(observe(point, seconds))
    model.refit()
    return space, model.predict(encode(space.points)) / prior


def test_the_shipped_priors_are_what_the_data_trains(recordings):
    tiles = np.vstack([each.tiles for each in recordings])
    for name, prior in train(recordings).items():
        shipped = load_prior(for_replay=name == "replay")
        assert shipped.log_seconds(tiles) == pytest.approx(prior.log_seconds(tiles), abs=0.03)


def test_the_prior_ranks_kernels_that_it_never_saw(recordings):
    scores = leave_one_kernel_out(recordings).values()
    assert fmean(each.spearman for each in scores) >= 0.85
    assert fmean(each.auc for each in scores) >= 0.96
    assert max(each.median_error for each in scores) <= 0.25


def test_the_shipped_source_model_is_what_the_data_trains():
    lists = read_lists()
    shipped, trained = (with_weights(weights) for weights in (source_weights(), fit_weights(lists)))
    for each in lists:
        assert shipped(each) == pytest.approx(trained(each), rel=0.03)


def test_the_source_model_ranks_the_binaries_of_libraries_that_it_never_saw():
    lists = read_lists()
    found = score(leaving_out(lists, "library"), lists)
    assert min(found.spearman, found.spearman_in_a_list) >= 0.9
    assert found.median_error <= 0.25


def test_it_adapts_to_a_slow_host():
    _, factors = adapted(VALUES, lambda point, seconds: Observation(point, 10 * seconds))
    assert factors == pytest.approx(10, rel=0.01)


def test_it_learns_the_cost_of_a_parameter_that_the_prior_does_not_know():
    space, factors = adapted(
        VALUES | {"UNROLL": [False, True]}, lambda point, seconds: Observation(point, seconds * (1 + 4 * point[-1]))
    )
    assert factors == pytest.approx([1 + 4 * point[-1] for point in space.points], rel=0.1)


def test_without_the_regressor_it_learns_only_the_hosts_speed():
    def observe(point, seconds):
        return Observation(point, seconds * (50 if point[0] == 0 else 10))

    assert adapted(VALUES, observe)[1].max() > 20
    assert adapted(VALUES, observe, fitter=None)[1] == pytest.approx(10)


def test_a_kill_is_a_lower_bound():
    def killed_after(factor):
        def observe(point, seconds):
            return Observation(point, seconds * factor, lower_bound=True) if point[-1] else Observation(point, seconds)

        space, factors = adapted(VALUES | {"UNROLL": [False, True]}, observe)
        return factors[[bool(point[-1]) for point in space.points]]

    assert killed_after(5).min() > 5
    assert killed_after(0.1) == pytest.approx(1, rel=0.05)
