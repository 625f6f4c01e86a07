"""What users have stored opens in every later release. The samples are never made anew: a new format adds its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.cli import main
from smarttune.core.keys import StudyKey
from smarttune.engine.session import SESSION
from smarttune.store.exports import read_export
from smarttune.store.store import load_past_searches
from smarttune.triton_compat.plain_launches import is_of_this_build
from tests.kernel.parts import blocks, over_n, vectors

SAMPLE = Path(__file__).parent / "samples" / "format-1"
FACTOR = tl.constexpr(2)


@triton.jit
def scaled(value):
    return FACTOR * value


@triton.jit
def sample(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scaled(tl.load(x + at, at < n)), at < n)


def launch(sizes=(64, 100, 1024)):
    tuner = smarttune.autotune(blocks(*sizes), ["n"], strategy="log")(sample)
    tuner[over_n](*vectors("cpu", 1000))
    return tuner.best_config.kwargs


@pytest.fixture(autouse=True)
def as_when_it_was_stored(monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("the sample was stored with no GPU")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def test_a_stored_winner_is_used_shown_and_exported(empty_store, searches, capsys):
    shutil.copytree(SAMPLE / "store", empty_store)
    main(["export"])
    assert json.loads(capsys.readouterr().out) == json.loads((SAMPLE / "export.json").read_text())
    assert (launch(), searches) == ({"BLOCK": 1024}, [])
    main(["show", "--json"])
    assert [len(winner["timings"]) for winner in json.loads(capsys.readouterr().out)] == [3]


def test_a_stored_study_resumes(empty_store, searches):
    shutil.copytree(SAMPLE / "store", empty_store)
    launch((64, 100, 512, 1024))
    resumed = {trial.config["BLOCK"]: trial.status for trial in searches[0].trials if trial.resumed}
    assert resumed == {64: "ok", 100: "compile_error", 1024: "ok"}


def test_a_stored_past_search_is_read(empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    (winner,) = read_export(SAMPLE / "export.json")
    study_key = StudyKey(winner.kernel, winner.source, winner.device, winner.compiler, "device", {}, "", (1000, 1000))
    (past,) = load_past_searches(SESSION.store.folder_of(study_key), study_key)
    assert sorted(trial.config["BLOCK"] for trial in past.trials) == [64, 100, 1024]


def test_an_export_is_used(searches):
    smarttune.load_winners(SAMPLE / "export.json")
    assert (launch(), searches) == ({"BLOCK": 1024}, [])


def test_a_winner_without_conditions_takes_those_of_its_first_plain_run(empty_store, searches, monkeypatch):
    shutil.copytree(SAMPLE / "store", empty_store)
    for debug in "101":
        monkeypatch.setenv("TRITON_DEBUG", debug)
        assert searches == []
        launch((64, 1024))
    assert len(searches) == 1
    monkeypatch.setenv("TRITON_DEBUG", "0")
    assert (launch(), len(searches)) == ({"BLOCK": 1024}, 1)


def test_a_bundle_and_its_record_are_used_and_exported_whole(empty_store, searches, tmp_path, capsys, monkeypatch):
    folder = SAMPLE.parent / "bundle"
    shutil.copytree(folder / "launches", empty_store / "launches")
    main(["export"])
    (record,) = read_export(folder / "app.bundle").records
    assert json.loads(capsys.readouterr().out)["launches"] == [[launch.to_json() for launch in record.launches]]
    main(["export", copy := shutil.copy(folder / "app.bundle", tmp_path), "--format", "bundle"])
    assert len(read_export(Path(copy)).bundle.binaries) == 3 and smarttune.load_winners(copy) == 1
    # Its binaries are for the one build of Triton that has compiled them.
    is_for_here = is_of_this_build(read_export(Path(copy)).bundle.binaries[0].launch)
    monkeypatch.setenv("SMARTTUNE_MODE", "strict" if is_for_here else "frozen")
    assert (launch(), searches) == ({"BLOCK": 1024}, [])
