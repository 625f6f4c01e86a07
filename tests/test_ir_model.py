"""The model that reads a compilation's IR: its accuracy, and what the scheduler does with its forecasts."""

from dataclasses import replace
from statistics import fmean

import pytest

from models.train_ir import errors_by_kernel, read_compilations, train
from smarttune.core.backend import IrForecast
from smarttune.core.trial import Status
from smarttune.triton_compat.ir_model import load_ir_model
from tests.made_up import VALUES, bowl, landscape, product, replay, row


@pytest.fixture(scope="module")
def compilations():
    return read_compilations()


def test_the_shipped_model_is_what_the_data_trains(compilations):
    shipped, trained = load_ir_model(), train(compilations)
    for each in compilations[::50]:
        assert shipped.seconds(each.features) == pytest.approx(trained.seconds(each.features), rel=0.02)


@pytest.mark.parametrize("library", ["fla", "liger"])
def test_it_predicts_a_library_that_it_never_saw(compilations, library):
    assert fmean(errors_by_kernel(library, compilations).values()) <= 0.15


def unrolled(*, host=1.0, slow_ms=1.0, values=VALUES):
    """A flag that no prior knows makes compiling 50 times as slow."""

    def with_forecast(config):
        seconds = 10.0 if config["UNROLL"] else 0.2
        made = row(config, bowl({name: config[name] for name in VALUES}) * (slow_ms if config["UNROLL"] else 1))
        return replace(made, compile_s=host * (0.05 + seconds), forecast=IrForecast(host * 0.05, seconds))

    return landscape(map(with_forecast, product(values | {"UNROLL": [False, True]})))


def dropped(trials):
    return [trial for trial in trials if "from its IR" in (trial.error or "")]


@pytest.mark.parametrize("host", [0.5, 1.0, 10.0])
def test_a_slow_compilation_ends_at_its_ir_on_any_host(host):
    run = replay(unrolled(host=host), workers=2)
    assert dropped(run.trials)
    for trial in dropped(run.trials):
        assert (trial.status, trial.compile_s, trial.config["UNROLL"]) == (Status.SKIPPED, None, True)
        assert trial.end_s - trial.start_s < host * 0.1
        assert trial.predicted_compile_s == pytest.approx(host * 10.05)
    assert run.slowdown == 1


def test_a_short_list_is_never_dropped_from():
    run = replay(unrolled(slow_ms=0.5, values={"ROWS": [32, 64], "COLS": [32], "num_warps": [4, 8]}), workers=1)
    assert {trial.status for trial in run.trials} == {Status.OK}
    assert run.winner.config["UNROLL"]


def test_a_dropped_config_is_compiled_after_all_if_nothing_else_works():
    found = unrolled()
    # The quick ones compile, and then fail to launch.
    found = landscape(each if each.config["UNROLL"] else replace(each, ms={}) for each in found.rows.values())
    quick, slow = ({"ROWS": 64, "COLS": 32, "num_warps": 4, "UNROLL": flag} for flag in (False, True))
    found = landscape(each for each in found.rows.values() if each.config == slow or not each.config["UNROLL"])
    run = replay(found, first=[quick, slow], workers=1)
    assert (run.winner.config, run.winner.compile_s) == (slow, 10.05)
    # It was proposed second, and its compilation to the end began after all others.
    assert run.winner is run.trials[1] is max(run.trials, key=lambda trial: trial.start_s)
    assert run.winner.predicted_compile_s == pytest.approx(10.05)
