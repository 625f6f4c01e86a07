"""Strings outside `key=` reach the store only as digests, and what the second release stored in clear still opens.

That release made the sample by calling the functions at the end of `program.txt`. The sample is never made anew.
"""

import dataclasses
import json
import runpy
import shutil
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

import smarttune
from smarttune.calls.identity import describe_arguments
from smarttune.cli import main
from smarttune.core.backend import Launches
from smarttune.core.trial import Status, Trial
from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION
from smarttune.store.store import save_past_search
from smarttune.store.studies import StudyLog
from smarttune.store.winner import Winner
from smarttune.store.winners import stored_winners
from tests.made_up_winners import key_of, publish
from tests.test_store import STUDY, timed

SAMPLE = Path(__file__).parent / "samples" / "strings-in-clear"
SECRET = "Xylo-quokka 7731"
WON = {"kernel": 128, "space": 128, "one_wrong_config": 64, "string_argument": 1, "string_in_key": 1}
WON |= {"long_argument": 2, "short_table": 1}


@dataclasses.dataclass
class Request:
    prompt: str


def described(constants=(), **arguments):
    return describe_arguments(arguments, constants, lambda value: False)[0]


def leaks(store):
    texts = (f"{path} {path.read_bytes() if path.is_file() else ''}".lower() for path in store.rglob("*"))
    return [word for text in texts for word in ("xylo", "quok") if word in text]


@pytest.mark.parametrize("constants", [(), ("value",)])
@pytest.mark.parametrize(
    "value", [SECRET, SECRET.encode(), Path("/data", SECRET), (1, SECRET), [[SECRET]], {SECRET: 1}, Request(SECRET)]
)
def test_no_file_has_a_string_or_an_error_that_quotes_it(empty_store, value, constants):
    key = replace(STUDY, key=described(constants, value=value))
    error = f"KeyError: no entry {value!r}, nor 'x{SECRET.upper()[:9]}'"
    trials = [timed(1), Trial({"A": 2}, Status.LAUNCH_ERROR, error=error)]
    log = StudyLog(folder := SESSION.store.folder_of(key), key, None, {"A": [1, 2]}, Launches())
    for trial in trials:
        log.add(trial)
    log.flush()
    save_past_search(folder, key, trials)
    winner = Winner.of(key, trials[0], trials, "list", "optimize", key)
    SESSION.store.winners_of(key).publish(replace(winner, doubt=error), replace=True)
    assert leaks(empty_store) == [] and trials[1].error == error
    resumed = StudyLog(folder, key, None, {"A": [1, 2]}, Launches()).earlier_trials(lambda config: config)
    assert resumed[1].error.startswith("KeyError: no entry ")


def test_the_hosts_trouble_is_not_stored_as_a_configs_failure():
    key = replace(STUDY, key=described(prompt="how much space is left?"))
    log = StudyLog(folder := SESSION.store.folder_of(key), key, None, {"A": [1, 2]}, Launches())
    log.add(timed(1))
    log.add(Trial({"A": 2}, Status.COMPILE_ERROR, error="OSError: No space left on device"))
    log.flush()
    assert len(StudyLog(folder, key, None, {"A": [1, 2]}, Launches()).earlier_trials(lambda config: config)) == 1


@pytest.mark.parametrize("is_in_clear", [False, True])
def test_the_nearest_winner_has_the_same_string(is_in_clear):
    for m, mode in ((64, "causal"), (4096, "full")):
        arguments = {"mode": mode} if is_in_clear else described(mode=mode)
        key = key_of(publish({"M": m}, m, arguments=arguments))
    nearest = SESSION.store.nearby_winners(replace(key, key={"M": 65}), described(mode="full"), 1)
    assert nearest[0].key == {"M": 4096}


def test_a_functions_strings_stay_out_of_the_store_and_its_study_resumes(empty_store):
    def embed(batch, request, token, *, STEP):
        if STEP == 3:
            raise ValueError(f"cannot embed {request} for {token} with {list(batch)}")
        return sum(batch.values()) + 1

    args = {"quokka": torch.ones(8)}, Request("xylophone"), "token"
    for is_resumed in (False, True):
        trials = smarttune.optimize(embed, args, space={"STEP": [1, 2, 3]}).trials
        assert {trial.resumed for trial in trials} == {is_resumed}
    assert leaks(empty_store) == []
    assert not any(
        trial.resumed for trial in smarttune.optimize(embed, (*args[:2], "other"), space={"STEP": [1]}).trials
    )


def test_a_concealed_string_still_selects_its_winner(tmp_path, capsys):
    for block, mode in enumerate(("causal", "full")):
        publish(described(M=64, mode=mode), block, search="optimize")
    assert main(["export", "--where", "mode=full"]) == 0
    assert [each["config"] for each in json.loads(capsys.readouterr().out)["winners"]] == [{"BLOCK": 1}]
    assert main(["export", str(tmp_path / "tuned.py"), "--format", "python"]) == 0
    select = runpy.run_path(str(tmp_path / "tuned.py"))["select"]
    assert [select("matmul", M=64, mode=mode)["BLOCK"] for mode in ("causal", "full")] == [0, 1]


@pytest.fixture
def program(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the sample was stored with no GPU")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    path = shutil.copy(SAMPLE / "program.txt", tmp_path / "program.py")
    return types.SimpleNamespace(**runpy.run_path(str(path), run_name="program"))


@pytest.fixture
def old_store(empty_store):
    return shutil.copytree(SAMPLE / "store", empty_store)


def origins(program, won):
    found = set()
    with SESSION.listening(Listener(on_decision=lambda decision: found.add(decision.origin))):
        assert {name: getattr(program, name)() for name in won} == won
    return found


def test_the_samples_winners_are_used(program, old_store):
    assert origins(program, WON) == {"store"}


def test_the_samples_export_is_used(program):
    smarttune.load_winners(SAMPLE / "export.json")
    assert origins(program, WON) == {"export"}


def test_the_sample_is_shown_and_exported_whole(old_store, capsys):
    def output(*options):
        assert main(list(options)) == 0
        return json.loads(capsys.readouterr().out)

    assert (len(output("show", "--json")), len(output("show", "--trials", "--json"))) == (12, 12)
    now, then = output("export")["winners"], json.loads((SAMPLE / "export.json").read_text())["winners"]
    assert [{name: new[name] for name in old} for new, old in zip(now, then, strict=True)] == then
    table = output("export", "--format", "table", "--by", "n", "--kernel", "doubling", "--where", "n=200")
    assert table == json.loads((SAMPLE / "table.json").read_text())
    module = runpy.run_path(str(SAMPLE / "export.py.txt"))
    assert module["select"]("doubling", n=200)["BLOCK"] == 128


def test_the_samples_studies_resume(program, old_store, tmp_path, searches):
    program.kernel((64, 128, 256))
    program.string_argument((1, 2, 3))
    program.optimize_kernel()
    program.optimize_function()
    program.optimize_function(shutil.copy(SAMPLE / "own.journal", tmp_path / "own.journal"))
    program.choose()
    assert [sum(trial.resumed for trial in result.trials) for result in searches] == [2] * 6
    # The new winners of `optimize` and `choose` have replaced the old ones.
    assert len(stored_winners()) == 12 + 2


def test_times_that_might_be_another_calls_only_guide_the_search(program, old_store, searches, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(smarttune.TuningWarning):
        patch.setenv("SMARTTUNE_MODE", "frozen")
        assert origins(program, {"long_table": 1}) == {"nearest"}
    program.long_table()
    program.optimize_long_argument((900,) * 5000)
    assert [sum(trial.resumed for trial in result.trials) for result in searches] == [0, 0]
