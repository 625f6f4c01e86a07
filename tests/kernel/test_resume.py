import resource

import optuna
import pytest
import torch

import smarttune
from tests.kernel.parts import BLOCKS, double, statuses, tune_double, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")


def new_trials(result):
    return [trial.config for trial in result.trials if not trial.resumed]


def test_a_second_run_resumes_and_a_grown_space_costs_only_what_is_new():
    first = tune_double(vectors("cpu"), space={"BLOCK": [64, 100, 128]})
    again = tune_double(vectors("cpu"), space={"BLOCK": [64, 100, 128]})
    grown = tune_double(vectors("cpu"), space={"BLOCK": [128, 4096]})
    assert (len(new_trials(first)), new_trials(again), new_trials(grown)) == (3, [], [{"BLOCK": 4096}])
    assert statuses(again) == statuses(first) == ["compile_error", "ok", "ok"]
    assert grown.study.study_name == first.study.study_name
    assert sorted(trial.params["BLOCK"] for trial in grown.study.trials) == [64, 100, 128, 4096]
    assert grown.best_config.kwargs["BLOCK"] in (128, 4096)


def test_what_changes_the_time_makes_another_study():
    x, out, n = vectors("cpu")
    one = {"BLOCK": [64]}
    results = [
        tune_double((x, out, n), space=one),
        tune_double((x, out, n - 1), space=one),
        tune_double(vectors("cpu", dtype=torch.float16), space=one),
        tune_double((x, out, n), space=one, timer="wall"),
        tune_double((x, out, n), space=one, kwargs={"FAULT": "none"}),
    ]
    assert len({result.study.study_name for result in results}) == len(results)


def test_a_stored_time_is_not_used_for_another_grid():
    tune_double(vectors("cpu"))
    assert len(new_trials(smarttune.optimize(double, vectors("cpu"), (32,), space=BLOCKS))) == 3


def test_a_stored_winner_is_checked_against_todays_expected():
    x, out, n = vectors("cpu")
    tune_double((x, out, n))
    with pytest.raises(smarttune.TuningError, match="3 wrong_result"):
        tune_double((x, out, n), expected={"out": 3 * x})


@pytest.mark.parametrize("form", ["sqlite:///{}/studies.db", "{}/more/studies.log"])
def test_a_users_storage(tmp_path, form):
    storage = form.format(tmp_path)
    name = tune_double(vectors("cpu"), storage=storage).study.study_name
    assert new_trials(tune_double(vectors("cpu"), storage=storage)) == []
    if "://" not in storage:
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    assert len(optuna.load_study(study_name=name, storage=storage).trials) == 3


def test_a_store_that_cannot_be_made_costs_one_warning(empty_store):
    empty_store.write_text("a file where the folder should be")
    with pytest.warns(smarttune.TuningWarning, match="cannot be stored") as caught:
        result = tune_double(vectors("cpu"))
    assert len(caught) == 1
    assert len(result.study.trials) == 3


def test_a_disk_that_fills_up_costs_one_warning_and_no_earlier_trial(empty_store):
    args = vectors("cpu", 100)
    tune_double(args)
    (journal,) = empty_store.rglob("*.journal")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (journal.stat().st_size + 50, limits[1]))
    try:
        with pytest.warns(smarttune.TuningWarning, match="cannot be stored") as caught:
            assert len(tune_double(args, space={"BLOCK": [64, 512]}).study.trials) == 4
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1
    assert new_trials(tune_double(args, space={"BLOCK": [64, 128, 256, 512]})) == [{"BLOCK": 512}]
