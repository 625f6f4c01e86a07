"""`smarttune compare`: two stores or exports across an edit."""

import json
import shutil
from pathlib import Path

import pytest

from smarttune.cli import main
from smarttune.core.concealing import text_digest_of
from smarttune.core.config import config_key
from tests.made_up_winners import publish, use

SAMPLES = Path(__file__).parent / "samples"
B = {"source": "b" * 16}
C = {"source": "c" * 16}


@pytest.fixture
def keep(empty_store, tmp_path, monkeypatch):
    """Make what is stored so far the folder `old`. Later winners go to `store`."""
    monkeypatch.chdir(tmp_path)
    return lambda *, stays=False: (shutil.copytree if stays else shutil.move)(empty_store, "old")


@pytest.fixture
def compare(capsys):
    """Gives each row's old time, new time and status."""

    def run(*options, sides=("old", "store"), code=0):
        assert main(["compare", *map(str, sides), *options]) == code
        run.text = capsys.readouterr().out
        assert main(["compare", *map(str, sides), "--json", *options]) == code
        out, run.errors = capsys.readouterr()
        rows = json.loads(out or "[]")
        return [(*(row[side] and row[side]["ms"] for side in ("old", "new")), row["status"]) for row in rows]

    return run


def test_keys_are_matched_across_an_edit_of_the_source_the_configs_and_the_compiler(keep, compare):
    for size in (1, 2, 3, 4):
        publish({"M": size, "N": 8}, 16)
    keep()
    for size, ms in ((1, 1.2), (2, 0.5), (3, 1.005), (5, 1.0)):
        publish({"M": size, "N": 8}, 32 if size == 1 else 16, ms=ms, space="other", compiler="triton 3.7.0", **B)
    rows = [(1, 1.2, "slower"), (1, 0.5, "faster"), (1, 1.005, "same"), (1, None, "only old"), (None, 1, "only new")]
    assert compare() == rows
    lines = [" ".join(line.split()) for line in compare.text.splitlines()]
    assert {"M=1 1 1.2 1.200 slower BLOCK 16 -> 32", "M=4 1 only old", "every key: N=8"} < set(lines)
    assert "new: source bbbbbbbb with triton 3.7.0" in lines and lines[-1].startswith("5 keys: 1 slower, 1 faster,")
    main(["export", "old.json", "--from", "old"])
    main(["export", "new.bundle", "--format", "bundle"])
    assert compare(sides=("old.json", "new.bundle")) == rows
    assert compare("--max-slowdown", "1.1", code=1) == rows and "matmul(M=1, N=8), with 1.200" in compare.errors
    assert compare("--max-slowdown", "1.25") == rows and "1 old winner has no new time" in compare.errors


@pytest.mark.parametrize(
    ("device", "old", "within", "beyond"),
    [
        ("NVIDIA H100", 10.0, 10.59, 10.61),
        ("NVIDIA H100", 0.1, 0.1069, 0.1071),
        ("NVIDIA H100", 0.01, 0.01074, 0.01076),
        ("Triton's interpreter (compiled for sm_90)", 10.0, 11.49, 11.51),
    ],
)
def test_a_regression_must_exceed_the_noise(keep, compare, device, old, within, beyond):
    publish({"M": 1}, 1, ms=old, device=device)
    keep()
    for ms, source, code in ((within, B, 0), (beyond, C, 1)):
        publish({"M": 1}, 1, ms=ms, device=device, **source)
        assert compare("--max-slowdown", "1.05", code=code) == [(old, ms, "slower")]
        assert ("TOO SLOW" in compare.text) == bool(code)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"device": "NVIDIA A100"}, "the old device is NVIDIA H100, and the new one NVIDIA A100"),
        ({"timer": "wall"}, "the old timer is device"),
        ({"kernel": "renamed"}, "the old kernel is matmul"),
        ({"key": {"M": 2}}, "no key has a winner on both sides"),
        ({"conditions": {"timer": "edited"}}, "other timer"),
        ({"arguments": {"M": 1, "x": "float16[512]"}}, "other sizes"),
        ({"ms": 0.0}, "no time"),
    ],
)
def test_a_check_that_compares_nothing_fails(keep, compare, change, cause):
    publish({"M": 1}, 1, arguments={"M": 1, "x": "float16[64]"})
    keep()
    publish(**{"key": {"M": 1}, "config": 1} | B | change)
    assert compare() and cause in compare.errors
    assert compare("--max-slowdown", "1.05", code=2) and cause in compare.errors


def test_a_side_with_no_winners_and_bad_input(keep, compare):
    publish({"M": 1}, 1)
    keep()
    for options, sides, message in [
        ([], ("old", "store"), "cannot read store"),
        (["--kernel", "other"], ("old", "old"), "has winners of other"),
        *((["--max-slowdown", ratio], ("old", "old"), "at least 1") for ratio in ("0.05", "nan", "inf")),
    ]:
        assert compare(*options, sides=sides, code=2) == [] and message in compare.errors
    Path("store").mkdir()
    assert compare("--max-slowdown", "2", code=2) == [(1, None, "only old")] and "store has no" in compare.errors


@pytest.mark.parametrize("at", [None, "ops:matmul"])
@pytest.mark.parametrize("change", [C, {"compiler": "triton 3.7.0"}, {"space": "other"}])
def test_of_a_stores_versions_the_one_used_last_counts(keep, compare, at, change):
    publish({"M": 1}, 1, ms=0.1, at=at, days_ago=2)
    publish({"M": 1}, 1, ms=2.0, at=at, days_ago=1, **B)
    keep(stays=True)
    assert compare("--max-slowdown", "1") == [(2, 2, "not timed again")] and "no key was timed again" in compare.errors
    publish({"M": 1}, 1, ms=3.0, at=at, **B | change)
    assert compare() == [(2, 3, "slower")]


def test_an_edit_that_was_reverted_does_not_count(keep, compare):
    first = publish({"M": 1}, 1, at="ops:matmul")
    keep(stays=True)
    publish({"M": 1}, 1, ms=3.0, at="ops:matmul", **B)
    use(first, "ops:matmul")
    assert compare("--max-slowdown", "1.05") == [(1, 1, "not timed again")]


def test_kernels_that_share_a_name_are_kept_apart(keep, compare):
    publish({"M": 1}, 1, ms=5.0, at="add:_kernel")
    publish({"M": 1}, 1, ms=1.0, at="mul:_kernel", **B)
    keep(stays=True)
    publish({"M": 1}, 1, ms=4.0, at="add:_kernel", **C)
    assert compare() == [(1, 1, "not timed again"), (5, 4, "faster")]


def test_of_an_exports_versions_the_fastest_counts(keep, compare):
    publish({"M": 1}, 1, ms=2.0)
    publish({"M": 1}, 1, ms=1.0, **B)
    main(["export", "old.json", "--all"])
    publish({"M": 1}, 1, ms=1.5, **C)
    main(["export", "new.json", "--all"])
    assert compare(sides=("old.json", "new.json")) == [(2, 2, "not timed again"), (1, 1.5, "slower")]
    assert "several versions of 1 key" in compare.errors


def test_a_debug_run_and_a_rejected_winner_are_not_set_beside_ordinary_ones(keep, compare):
    publish({"M": 1}, 1)
    publish({"M": 2}, 1)
    keep()
    publish({"M": 1}, 1, ms=1.001, **B)
    publish({"M": 1}, 1, ms=9.0, conditions={"variables": "TRITON_DEBUG=1"}, **B)
    publish({"M": 2}, 2, ms=3.0, rejected=frozenset([config_key({"BLOCK": 1})]), program="one", **B)
    publish({"M": 2}, 1, ms=0.1, space="other", program="another", **B)
    assert compare() == [(1, 1.001, "same"), (None, 9, "only new"), (1, 3, "slower")]


@pytest.mark.parametrize(
    ("old", "new", "is_matched"),
    [
        ({"x.dtype": "float16"}, {"x.dtype": "float16", "scratch.dtype": "int32"}, True),
        ({"x.dtype": "float16"}, {"y.dtype": "float32"}, False),
        ({"x.dtype": "float16"}, {"x.dtype": "float32"}, False),
        ({"M": 1}, {"M": 1, "N": 2}, False),
        ({"act": "relu"}, {"act": text_digest_of("relu")}, True),
    ],
)
def test_which_changes_of_a_key_are_bridged(keep, compare, old, new, is_matched):
    publish(old, 1)
    keep()
    publish(new, 1, **B)
    assert len(compare()) == (1 if is_matched else 2)


@pytest.mark.parametrize("release", ["format-1", "digests-as-written", "strings-in-clear"])
def test_an_earlier_releases_store_equals_its_export(compare, release):
    rows = compare("--max-slowdown", "1", sides=(SAMPLES / release / "store", SAMPLES / release / "export.json"))
    exported = json.loads((SAMPLES / release / "export.json").read_text())["winners"]
    assert sorted(rows) == sorted((each["ms"], each["ms"], "not timed again") for each in exported)


def test_names_cannot_steer_the_terminal(keep, compare):
    publish({"M": "{0}\x1b[2J"}, 1, kernel="k\x1b")
    keep(stays=True)
    assert len(compare()) == 1 and "\x1b" not in compare.text and "M={0}\\x1b[2J" in compare.text
