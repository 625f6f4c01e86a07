"""What the first release stored under digests of code as it was written is still found, and outlasts new comments.

That release made the sample by calling the functions at the end of `program.txt`. The sample is never made anew.
"""

import ast
import itertools
import json
import re
import runpy
import shutil
import types
from collections import Counter
from pathlib import Path

import pytest
import torch
import triton

import smarttune
from smarttune.cli import main
from smarttune.core.fingerprints import function_name
from smarttune.core.syntax import NAMED_CODE
from smarttune.engine.events import Listener, why_not_current
from smarttune.engine.session import SESSION
from smarttune.store import legacy
from smarttune.store.winners import stored_winners
from smarttune.triton_compat.sources import Source
from tests.made_up_winners import key_of

SAMPLE = Path(__file__).parent / "samples" / "digests-as-written"
PROGRAM = (SAMPLE / "program.txt").read_text()
EXPORTED = json.loads((SAMPLE / "export.json").read_text())["winners"]
# Other quotes and brackets, with a comment and a docstring in every function. Every line has moved.
REFORMATTED = "# A header.\n" + re.sub(
    r"(def .*:)\n", r'\1  # A comment.\n    """A docstring."""\n', ast.unparse(ast.parse(PROGRAM))
)
# The block size that each function of the program got.
WON = {
    "decorator": 128,
    "callbacks": 64,
    "lambdas_in_one_line": 128,
    "function_in_config": 128,
    "function_in_key": [64, 128],
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a program's text, knowing no more aliases than a new process would."""
    if torch.cuda.is_available():
        pytest.skip("the sample was stored with no GPU")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    paths = (tmp_path / f"program_{number}.py" for number in itertools.count())

    def run(text=PROGRAM):
        NAMED_CODE.clear()
        (path := next(paths)).write_text(text)
        return types.SimpleNamespace(**runpy.run_path(str(path), run_name="program"))

    return run


@pytest.fixture
def old_store(empty_store):
    return shutil.copytree(SAMPLE / "store", empty_store)


def decisions_of(function, *args):
    decisions = []
    with SESSION.listening(Listener(on_decision=decisions.append)):
        function(*args)
    return decisions


def origins(program, names=tuple(WON)):
    """Where the configs come from. Each must be the one that won."""
    found = set()
    with SESSION.listening(Listener(on_decision=lambda decision: found.add(decision.origin))):
        assert {name: getattr(program, name)() for name in names} == {name: WON[name] for name in names}
    return found


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_kernels_digest_and_its_alias_are_pinned(start):
    """If this fails, users lose their stored results. Never change a value here."""
    source = Source.of(start().plain)
    assert (source.digest, source.definitions) == ("36bc3c5505c06562", "")
    assert source.as_written in (SAMPLE / "export.json").read_text()
    assert Source.of(start(REFORMATTED).plain).digest == source.digest


def test_a_kernels_digest_follows_real_edits_to_it_and_to_its_helpers(start):
    edits = [
        ("", ""),
        ("2 * value", "2.0 * value"),
        ("twice(tl.load(x + at, at < n))", "added(tl.load(x + at, at < n))"),
        ("return 2 * value", "tl.static_print('a # b')\n    return 2 * value"),
        ("return 2 * value", "tl.static_print('a # c')\n    return 2 * value"),
        ("return 2 * value", "if value:\n        value += 1\n    value *= 2\n    return value"),
        ("return 2 * value", "if value:\n        value += 1\n        value *= 2\n    return value"),
    ]
    assert len({Source.of(start(PROGRAM.replace(*edit)).plain).digest for edit in edits}) == len(edits)


@pytest.mark.parametrize("first_mode", ["tune", "frozen"])
def test_old_winners_are_found_and_then_outlast_comments(start, old_store, monkeypatch, first_mode):
    for text, mode in ((PROGRAM, first_mode), (REFORMATTED, "tune")):
        monkeypatch.setenv("SMARTTUNE_MODE", mode)
        assert origins(start(text)) == {"store"}
    assert Counter(winner.ms for winner in stored_winners()) == Counter(each["ms"] for each in EXPORTED)
    # Those that a tuner has used are now stored as any other.
    assert len(list(old_store.glob("*/plain-41575201a2fb5d48/*.winner.json"))) == 0


@pytest.mark.parametrize("mode", ["tune", "frozen"])
def test_a_read_only_store_is_used(start, old_store, monkeypatch, mode):
    def refuse(path, *args, **kwargs):
        raise PermissionError(path)

    program, before = start(), files_in(old_store)
    monkeypatch.setenv("SMARTTUNE_MODE", mode)
    # Permissions would not stop root.
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert origins(program) == {"store"}
    assert files_in(old_store) == before


def test_an_old_export_is_used_and_then_outlasts_comments(start, monkeypatch):
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    smarttune.load_winners(SAMPLE / "export.json")
    for text in (PROGRAM, REFORMATTED):
        assert origins(start(text)) == {"export"}


def test_a_new_export_holds_for_new_comments_on_another_machine(start, old_store, tmp_path, monkeypatch):
    for text in (PROGRAM, REFORMATTED):
        origins(start(text))
    start("")
    main(["export", str(tmp_path / "new.json")])
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    smarttune.load_winners(tmp_path / "new.json")
    for text in (REFORMATTED, PROGRAM):
        assert origins(start(text)) == {"export"}


@pytest.mark.parametrize(("text", "is_seen"), [(PROGRAM.replace("2 * value", "value * 2"), True), (REFORMATTED, False)])
def test_a_real_edit_or_a_text_that_was_never_seen_gets_only_a_guess(start, old_store, monkeypatch, text, is_seen):
    if is_seen:
        start().decorator()
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    with pytest.warns(smarttune.TuningWarning, match="an edited source"):
        assert [each.origin for each in decisions_of(start(text).decorator)] == ["nearest"]


def test_a_guess_comes_from_the_old_winner_of_the_same_function(start, old_store, monkeypatch):
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    with pytest.warns(smarttune.TuningWarning):
        decisions = decisions_of(start().function_in_key, (699, 601))
    assert [(each.config["BLOCK"], each.winner.key["n"]) for each in decisions] == [(64, 600), (128, 700)]


def test_an_old_winner_is_renamed_only_once(start, old_store):
    program = start()
    # The first look-up adopts it, which changes its file.
    _, second, third = (decisions_of(program.function_in_config)[0].winner for _ in range(3))
    assert second.source == Source.of(program.applying).digest
    assert third is second


def test_the_reason_for_a_search_names_only_the_true_mismatch(start, old_store):
    program = start()
    program.callbacks()
    winner = decisions_of(program.callbacks)[0].winner
    key = key_of(winner)
    search = f"{function_name(program.first)}, checked by {function_name(program.reference)}"

    def reason(space=winner.space, search=search):
        return why_not_current(SESSION.store, key, space, search, "nothing", "default")

    assert reason() == "nothing"
    assert reason(space="other") == "the list of configs changed"
    assert reason(search="bayesian") == "the policy, expected= or check= changed"
    assert reason(search=f"{search}, baseline 12345678") == "the baseline changed"


def test_old_studies_resume_with_their_timings(start, old_store, tmp_path):
    own = shutil.copy(SAMPLE / "own.journal", tmp_path)
    journals = set(old_store.rglob("*.journal"))
    for text, storage in itertools.product((PROGRAM, REFORMATTED), (None, own)):
        assert [trial.resumed for trial in start(text).optimize(storage).trials] == [True, True]
    assert set(old_store.rglob("*.journal")) == journals
    assert len(stored_winners()) == len(EXPORTED)


def test_an_old_choice_resumes_with_its_binaries(start, old_store, searches):
    binaries = files_in(old_store / "binaries")
    start().choose()
    assert [trial.resumed for trial in searches[0].trials] == [True, True]
    assert files_in(old_store / "binaries") == binaries


def test_code_that_has_changed_or_gone_since_it_was_named_gets_no_alias():
    def made(table):
        return lambda: table  # The comment makes its alias differ from its digest.

    kept, changed, gone = made([1]), made(table := [2]), made([3])
    names = [function_name(each, with_values=True) for each in (kept, changed, gone)]
    table[0] = 1
    del gone
    assert [legacy.as_written(name) != name for name in names] == [True, False, False]
