"""The help pages, and `smarttune show --trials`."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import smarttune
from smarttune.cli import main, make_parser
from smarttune.core.config import config_key
from smarttune.core.trial import RESOURCES
from tests.kernel.parts import ROOT, blocks, tune_double, vectors, with_faults
from tests.test_formats import SAMPLE

PARSER = make_parser()
(COMMANDS,) = (action.choices for action in PARSER._actions if isinstance(action, argparse._SubParsersAction))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.fixture
def show(capsys):
    def run(*arguments):
        assert main(["show", "--trials", *arguments]) == 0
        return capsys.readouterr().out

    return run


def rows(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines() if "BLOCK=" in line]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_page_has_a_description_and_an_example_that_parses(command, capsys):
    parser = COMMANDS.get(command, PARSER)
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    page, example = capsys.readouterr().out.split("example:\n")
    assert parser.description.endswith(".")
    assert parser.description in page
    assert all(action.help for action in parser._actions)
    assert example.strip().startswith(f"smarttune {command}")
    PARSER.parse_args(shlex.split(example)[1:])


def test_help_imports_no_other_library():
    source = "import sys; old = {*sys.modules}; import smarttune.cli as c; c.make_parser(); print(*{*sys.modules}-old)"
    modules = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True).split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names <= {"smarttune", "__mp_main__"}


def test_the_trials_of_a_search_with_faults(show):
    name = "[bold]\x1b[2J"
    with pytest.warns(smarttune.TuningWarning):
        result = tune_double(vectors("cpu"), configs=[*blocks(100), *with_faults("wrong", name)])
    (study,) = json.loads(show("dou*", "--json"))
    listed = study["trials"]
    assert (study["kernel"], study["key"]["n"]) == ("double", 200)
    assert [trial["status"] for trial in listed] == [*["ok"] * 4, "compile_error", "wrong_result"]
    assert [trial["ms"] for trial in listed] == [*sorted(t.final_ms or t.ms for t in result.trials if t.ms), None, None]
    assert {trial["error"] for trial in listed} == {trial.error for trial in result.trials}

    table = show()
    for row, trial in zip(rows(table), listed, strict=True):
        counts = [str(trial[name]) for name in RESOURCES if trial[name] is not None]
        cells = [f"{trial['ms']:.4g}", *counts] if trial["ms"] else [*counts, trial["error"].splitlines()[0]]
        assert row[1:] == [trial["status"], *cells]
    resources = {trial.key: [getattr(trial, name) for name in RESOURCES] for trial in result.trials}
    assert {config_key(trial["config"]): [trial[name] for name in RESOURCES] for trial in listed} == resources
    assert "FAULT=[bold]\\x1b[2J" in table
    assert "\x1b" not in table


def test_the_trials_of_the_stored_sample(show, empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    before = {path: path.read_bytes() for path in empty_store.rglob("*.*")}
    assert show().startswith("sample(n=1000) b4df21f25a7a07c5 (source d718eac1) on Triton's interpreter")
    assert rows(show("sample")) == [
        ["BLOCK=1024, num_warps=4, num_stages=3", "ok", "5.936", "22", "0", "0"],
        ["BLOCK=64, num_warps=4, num_stages=3", "ok", "56.65", "10", "0", "0"],
        ["BLOCK=100, num_warps=4, num_stages=3", "compile_error", "ValueError: arange's range must be a power of 2"],
    ]
    assert "tl.arange(0, BLOCK)\n" in json.loads(show("--json"))[0]["trials"][-1]["error"]
    assert show("other").startswith("No trials of other are stored")
    assert {path: path.read_bytes() for path in empty_store.rglob("*.*")} == before


def test_a_cause_is_plain_text_and_says_why_as_well_as_where(show, empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    (journal,) = empty_store.rglob("*.journal")
    first_line = "ValueError: arange's range must be a power of 2"
    journal.write_text(journal.read_text().replace(first_line, r"[/red]\u001b[2J at 2:36:"))
    assert rows(show())[-1][-1] == "[/red]\\x1b[2J at 2:36: arange's range must be a power of 2"


def test_a_search_in_which_no_config_works_has_no_trials_to_show(show, capsys):
    with pytest.raises(smarttune.TuningError, match="no config of double works"):
        tune_double(vectors("cpu"), configs=blocks(100))
    assert re.match(r"No trials are stored in .*\nA search in which no config works stores nothing", show())
    assert main(["show", "--trials", "--json"]) == 0
    output, errors = capsys.readouterr()
    assert (json.loads(output), errors[:9]) == ([], "No trials")


def test_trials_cannot_be_plotted(capsys):
    assert main(["show", "--trials", "--plot"]) == 2
    assert "give only one of them" in capsys.readouterr().err
