"""`effort="thorough"`: which searches it starts, and which winners it accepts."""

import json
import sys
import types

import pytest

import smarttune
from smarttune.cli import main
from smarttune.store.winners import stored_winners
from tests.kernel.parts import autotuned, double, doubles, over_n, tune_double, vectors

# Too large to be tried in full. The kernel ignores these faults, so its programs are equal and compile quickly.
SPACE = {"BLOCK": [1024], "FAULT": list(range(100, 140))}


def stored():
    (winner,) = stored_winners()
    return winner


def test_a_thorough_search_resumes_the_default_one_and_its_winner_serves_both(launch_device):
    doubles(autotuned(space=SPACE), launch_device)
    first = stored()
    assert first.effort == "default"
    doubles(autotuned(space=SPACE, effort="thorough"), launch_device)
    second = stored()
    assert second.effort == ("thorough" if len(first.timings) < len(SPACE["FAULT"]) else "default")
    assert first.timings.keys() <= second.timings.keys()
    for effort in (None, "default", "thorough"):
        doubles(autotuned(space=SPACE, effort=effort), launch_device)
        assert stored() == second


def test_a_list_that_was_tried_in_full_is_not_searched_again(launch_device):
    doubles(autotuned(), launch_device)
    first = stored()
    doubles(autotuned(effort="thorough"), launch_device)
    assert stored() == first


def test_the_effort_of_a_choice_reaches_its_searches(device):
    implementation = smarttune.TritonImplementation("triton", double, over_n, space=SPACE)
    arguments = dict(zip(("x", "out", "n"), vectors(device), strict=True))
    for effort in ("default", "thorough"):
        smarttune.choose([implementation], arguments, max_trials=3, effort=effort)
        assert stored().effort == effort


@pytest.mark.parametrize("kind", ["tuner", "optimize"])
def test_a_sweeps_effort_reaches_its_searches_and_its_check(launch_device, kind, tmp_path, monkeypatch, capsys):
    tuner = autotuned(space=SPACE, max_trials=3)

    def launch(n):
        if kind == "tuner":
            return doubles(tuner, launch_device, n)
        return {"kernel": double, "args": vectors(launch_device, n), "grid": over_n, "space": SPACE, "max_trials": 3}

    def reasons(effort):
        main(["sweep", "checked:launch", str(tmp_path / "shapes.json"), "--check", "--json", "--effort", effort])
        return [each["reason"] for each in json.loads(capsys.readouterr().out)["rows"][0]["missing"]]

    (tmp_path / "shapes.json").write_text("[200]")
    monkeypatch.setitem(sys.modules, "checked", types.SimpleNamespace(launch=launch))
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert not smarttune.sweep(launch, [200]).failed
    assert (reasons("default"), reasons("thorough")) == ([], ["the stored winner is not from a thorough search"])
    for effort in ("thorough", None):
        assert not smarttune.sweep(launch, [200], effort=effort).failed
        assert (stored().effort, reasons("default"), reasons("thorough")) == ("thorough", [], [])


@pytest.mark.parametrize("effort", ["full", "", 2])
def test_an_unknown_effort(effort):
    calls = (
        lambda: tune_double(vectors("cpu"), effort=effort),
        lambda: autotuned(effort=effort),
        lambda: smarttune.choose([], {}, effort=effort),
        lambda: smarttune.sweep(lambda n: None, [1], effort=effort),
    )
    for call in calls:
        with pytest.raises(smarttune.TuningError, match="effort must be one of default, thorough"):
            call()
