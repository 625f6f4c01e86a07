"""`smarttune export --from`: one export of several stores and exports."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest

from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.store.exports import read_export
from smarttune.store.store import Store
from tests.made_up_winners import key_of, publish, use

SAMPLES = Path(__file__).parent / "samples"
FORMATS = {"json": [], "python": ["--format", "python"], "table": ["--format", "table", "--by", "M"]}
B = {"source": "b" * 16}


def wrong(*blocks):
    return frozenset(config_key({"BLOCK": block}) for block in blocks)


def blocks(text):
    return [(winner["key"]["M"], winner["config"]["BLOCK"]) for winner in json.loads(text)["winners"]]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Within `with node(name)`, the store is that folder of the working directory."""
    monkeypatch.chdir(tmp_path)

    @contextlib.contextmanager
    def enter(name):
        with monkeypatch.context() as patch:
            patch.setenv("SMARTTUNE_DIR", str(tmp_path / name))
            yield

    return enter


@pytest.fixture
def export(capsys):
    def run(*options, code=0):
        assert main(["export", *map(str, options)]) == code
        out, run.errors = capsys.readouterr()
        return out

    return run


@pytest.fixture
def merged(export):
    """The export of some origins, which must be the same in every order."""

    def run(*origins, options=()):
        (text,) = {export(*options, "--from", *order) for order in itertools.permutations(origins)}
        return text

    return run


@pytest.fixture
def job(node):
    with node("a"):
        publish({"M": 1}, 1, ms=2.0)
        publish({"M": 2}, 2)
        publish({"M": 3}, 3)
    with node("b"):
        publish({"M": 1}, 111, ms=1.5)
        publish({"M": 2}, 2, ms=1.1)
        publish({"M": 4}, 444)


def test_each_key_gets_its_fastest_winner_and_this_machines_store_has_no_say(job, node, export, merged, monkeypatch):
    publish({"M": 5}, 5)
    export("own.json")
    monkeypatch.setenv("SMARTTUNE_WINNERS", "own.json")
    assert blocks(text := merged("a", "b")) == [(1, 111), (2, 2), (3, 3), (4, 444)]
    assert "differed on 1 of 4 keys" in export.errors and export.errors.endswith(": matmul(M=1)\n")
    export("a.json", "--from", "a")
    export("b.bundle", "--format", "bundle", "--from", "b")
    assert merged("a.json", "b.bundle") == merged("a.json", "b", "b.bundle") == text


@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
def test_every_format_and_selection(job, merged, export, options):
    text = merged("a", "b", options=options)
    assert '"BLOCK": 111' in text and '"BLOCK": 444' in text and '"BLOCK": 3' in text
    text = merged("a", "b", options=[*options, "--kernel", "mat*", "--where", "M=4"])
    assert '"BLOCK": 111' not in text and '"BLOCK": 444' in text and "on 0 of 1 key" in export.errors
    export(*options, "--kernel", "other", "--from", "a", "b", code=2)
    assert "no winners of other are in a, b" in export.errors


def test_equal_times_are_settled_by_the_config(node, merged):
    for name, block in zip("abc", (2, 1, 3), strict=True):
        with node(name):
            publish({"M": 1}, block)
    assert blocks(merged("a", "b", "c")) == [(1, 1)]


@pytest.mark.parametrize("how", ["at this key", "at another key", "with no winner", "cleared", "in doubt"])
def test_a_config_that_may_be_wrong_loses_to_a_slower_one(node, merged, how):
    with node("a"):
        fast = publish({"M": 1}, 1, ms=0.1, is_cleared=how == "cleared", doubt="no inputs" if how == "in doubt" else "")
    with node("b"):
        publish({"M": 1}, 2, rejected=wrong(1) if how in ("at this key", "cleared") else frozenset())
    with node("c"):
        publish({"M": 2}, 3, rejected=wrong(1) if how == "at another key" else frozenset())
        if how == "with no winner":
            Store().note_rejected(key_of(fast), wrong(1))
    assert blocks(merged("a", "b", "c")) == [(1, 2), (2, 3)]


def test_a_losers_rejections_are_kept_for_later_merges(node, export, merged):
    for name, block, ms, rejected in (("a", 1, 1.0, ()), ("b", 2, 2.0, [3]), ("c", 3, 0.1, ())):
        with node(name):
            publish({"M": 1}, block, ms=ms, rejected=wrong(*rejected))
    export("ab.json", "--from", "a", "b")
    assert blocks(text := merged("ab.json", "c")) == [(1, 1)] and text == merged("a", "b", "c")


def test_a_key_whose_winners_were_all_rejected_is_not_served(node, export, merged, monkeypatch):
    with node("a"):
        winner = publish({"M": 1}, 111, rejected=wrong(222))
        publish({"M": 2}, 3)
    with node("b"):
        publish({"M": 1}, 222, rejected=wrong(111))
    assert json.loads(merged("a", "b", options=FORMATS["table"])) == {"2": {"BLOCK": 3}}
    export("out.json", "--from", "a", "b")
    assert "every winner of 1 key was rejected" in export.errors
    monkeypatch.setenv("SMARTTUNE_WINNERS", "out.json")
    assert Store().rejections(key_of(winner)) == {config: {'{"M": 1}'} for config in wrong(111, 222)}


@pytest.mark.parametrize(
    "change", [B, {"device": "NVIDIA A100"}, {"timer": "wall"}, {"space": "other"}, {"conditions": {"values": "x"}}]
)
def test_winners_for_other_uses_are_no_rivals(node, export, merged, change):
    with node("a"):
        publish({"M": 1}, 1)
    with node("b"):
        publish({"M": 1}, 2, **change)
    assert sorted(blocks(merged("a", "b"))) == [(1, 1), (1, 2)] and "on 0 of 2 keys" in export.errors


def test_a_winner_is_superseded_only_by_its_own_store(node, merged):
    with node("a"):
        old = [publish({"M": size}, size, at="ops:matmul") for size in (1, 2)]
        publish({"M": 1}, 3, at="ops:matmul", **B)
    with node("b"):
        publish({"M": 1}, 4, at="ops:matmul", ms=5.0)
    assert blocks(merged("a")) == [(1, 3)]
    assert blocks(merged("a", "b")) == [(1, 4), (1, 3)]
    assert blocks(merged("a", "b", options=["--all"])) == [(1, 4), (2, 2), (1, 3)]
    assert blocks(merged("a", options=["--where", "source=aaaa"])) == [(1, 1), (2, 2)]
    with node("a"):
        use(old[0], "ops:matmul")
    assert blocks(merged("a")) == [(1, 1), (2, 2), (1, 3)]


@pytest.mark.parametrize("release", ["format-1", "digests-as-written", "strings-in-clear"])
def test_what_earlier_releases_stored_is_merged_whole_and_left_as_it_is(node, export, merged, release, tmp_path):
    shutil.copytree(SAMPLES / release, "old")
    before = contents(tmp_path / "old")
    texts = [export(*options, "--from", "old/store") for options in ([], ["--all"], FORMATS["python"])]
    both = merged("old/store", "old/export.json", options=["--all"])
    assert contents(tmp_path / "old") == before
    assert len(json.loads(both)["winners"]) >= len(read_export(Path("old/export.json"))) and both == texts[1]
    with node("old/store"):
        assert [export(*options) for options in ([], ["--all"], FORMATS["python"])] == texts


def test_bundles_keep_their_binaries_and_launches(job, export):
    sample = read_export(SAMPLES / "bundle" / "app.bundle")
    export("out.bundle", "--format", "bundle", "--from", "a", sample.bundle.path)
    found = read_export(Path("out.bundle"))
    assert (len(found), found.records, found.bundle.modules) == (4, sample.records, sample.bundle.modules)
    assert list(map(found.bundle.files_of, found.bundle.binaries)) == list(
        map(sample.bundle.files_of, sample.bundle.binaries)
    )
    assert json.loads(export("--from", SAMPLES / "bundle"))["launches"]


def test_a_file_that_is_an_origin_loses_no_key(job, export):
    export("all.json", "--from", "b")
    Path("link").symlink_to("all.json")
    before = Path("all.json").read_text()
    for options in (["--where", "M=1"], ["--kernel", "mat*"], FORMATS["python"], FORMATS["table"]):
        export("all.json", *options, "--from", "link", "a", code=2)
        assert "is one of the origins" in export.errors and Path("all.json").read_text() == before
    export("all.json", "--from", "all.json", "a")
    assert blocks(Path("all.json").read_text()) == [(1, 111), (2, 2), (3, 3), (4, 444)]


def test_a_file_that_is_no_origin_keeps_the_keys_that_were_not_tuned_again(job, export):
    export("all.json", "--from", "b")
    export("all.json", "--from", "a")
    assert blocks(Path("all.json").read_text()) == [(1, 1), (2, 2), (3, 3), (4, 444)]


def test_a_file_after_from_is_not_written(job, export):
    export("--from", "a", "b", "out.json", code=2)
    assert "put it before --from" in export.errors and not Path("out.json").exists()
    export("out.json", "--from", "a")
    before = Path("out.json").read_text()
    assert len(blocks(export("--from", "a", "b", "out.json"))) == 4
    assert "out.json is merged and not written" in export.errors and Path("out.json").read_text() == before


@pytest.mark.parametrize(
    ("origin", "message"),
    [("missing", "cannot read missing"), ("a/v1", "is no store"), ("", "empty path"), ("table", "is no export")],
)
def test_a_bad_origin_stops_the_export(job, export, origin, message):
    export("table", *FORMATS["table"], "--from", "a")
    export("out.json", "--from", origin, "a", code=2)
    assert message in export.errors and not Path("out.json").exists()


def test_a_node_that_has_tuned_nothing_is_mentioned(job, export):
    Path("idle").mkdir()
    assert len(blocks(export("--from", "a", "idle"))) == 3 and "no winners to merge in idle" in export.errors
