"""Which config wins where outputs have no majority, or no config repeats its own."""

import itertools

import pytest
import torch

import smarttune
from smarttune.bench.checking import MAX_COMPARED
from tests.kernel.stored import latest_winner

LAUNCHES = itertools.count()


def shifted(x, *, SHIFT, FORM=0):
    """A negative shift changes from one call to the next."""
    return x + (SHIFT if SHIFT >= 0 else next(LAUNCHES))


def tune(shifts, **options):
    configs = [{"SHIFT": shift, "FORM": place} for place, shift in enumerate(shifts)]
    return smarttune.optimize(shifted, (torch.arange(8.0),), configs=configs, **options)


def accepted(result):
    return sorted(trial.config["FORM"] for trial in result.trials if trial.status == "ok")


@pytest.mark.parametrize(
    ("shifts", "winners"),
    [([2, 1], [0]), ([3, 1, 1, 3], [0, 3]), ([9, 5, *range(10, 10 + 2 * MAX_COMPARED), 5], [1, 2 + 2 * MAX_COMPARED])],
)
def test_the_largest_group_or_the_first_config_wins_and_the_doubt_is_stored(shifts, winners, empty_store):
    for _ in range(2):
        with pytest.warns(smarttune.TuningWarning, match="may be wrong.*no clear majority") as caught:
            assert accepted(tune(shifts)) == winners
        winner = latest_winner(empty_store)
        assert winner.doubt == "the configs disagree on return with no clear majority"
        assert len(winner.rejected) == len(shifts) - len(winners)
    advice = str(caught.pop(smarttune.TuningWarning).message)
    assert advice.index("expected=") < advice.index("rtol") < advice.index("False")


def test_in_a_space_a_tie_goes_to_the_value_that_was_written_first():
    with pytest.warns(smarttune.TuningWarning, match="no clear majority"):
        result = smarttune.optimize(shifted, (torch.arange(8.0),), space={"SHIFT": [2, 3, 1]})
    assert result.best_config == {"SHIFT": 2}


def test_a_config_that_lost_a_dispute_still_votes_when_the_list_grows():
    with pytest.warns(smarttune.TuningWarning, match="no clear majority"):
        tune([2, 1])
    with pytest.warns(smarttune.TuningWarning, match="1 of 3"):
        assert accepted(tune([2, 1, 1])) == [1, 2]


def test_a_tie_does_not_go_to_a_config_that_cannot_repeat_its_output(empty_store):
    with pytest.warns(smarttune.TuningWarning, match="1 of 2"):
        assert accepted(tune([-1, 1])) == [1]
    assert latest_winner(empty_store).doubt == ""


def test_if_no_config_repeats_its_output_only_the_first_may_win(empty_store):
    with pytest.warns(smarttune.TuningWarning, match="differs from launch to launch with every config"):
        result = tune([-3, -1, -2])
    assert (accepted(result), {trial.differing for trial in result.trials}) == ([0], {("return",)})
    assert "from launch to launch" in latest_winner(empty_store).doubt


def test_a_rejection_by_an_earlier_run_stays_in_the_winners_record(empty_store, monkeypatch):
    with pytest.warns(smarttune.TuningWarning, match="1 of 3"):
        tune([1, 1, 2])
    monkeypatch.setenv("SMARTTUNE_MODE", "retune")
    tune([1, 1, 2], max_trials=1, baseline={"SHIFT": 1, "FORM": 0})
    assert len(latest_winner(empty_store).rejected) == 1
