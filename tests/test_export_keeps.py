"""An export loses nothing: no winner, no file that is not an export, and no file's permissions or links."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from smarttune.cli import main
from smarttune.store.exports import read_export
from tests.made_up_winners import publish

SAMPLES = Path(__file__).parent / "samples"
FORMATS = {"json": [], "python": ["--format", "python"], "table": ["--format", "table", "--by", "M"]}
in_every_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned"


@pytest.fixture
def export(path, capsys):
    """Gives what went to standard error. A refusal must leave the file as it was."""

    def run(*options, to=path, code=0):
        before = to.read_bytes() if code else None
        assert main(["export", str(to), *options]) == code
        assert not code or to.read_bytes() == before
        return capsys.readouterr().err

    return run


def blocks(path):
    return [(winner.key["M"], winner.config["BLOCK"]) for winner in read_export(path)]


def test_the_replaced_files_winners_stay_unless_their_key_was_tuned_again(export, path, empty_store):
    publish({"M": 1}, 1, has_hook=True)
    publish({"M": 2}, 2)
    publish({"M": 3}, 3)
    export()
    shutil.rmtree(empty_store)
    publish({"M": 2}, 20)
    publish({"M": 3}, 30, space="another list")
    publish({"M": 4}, 4)
    notes = export()
    assert blocks(path) == [(1, 1), (2, 20), (3, 30), (3, 3), (4, 4)] and read_export(path)[0].has_hook
    assert "found 2 winners in" in notes and "left out 1 winner of" in notes
    text = path.read_text()
    export()
    assert path.read_text() == text


def test_a_winner_for_other_conditions_stays(export, path, empty_store):
    for block, conditions in enumerate([None, {"definitions": "one"}, {"definitions": "another"}]):
        shutil.rmtree(empty_store, ignore_errors=True)
        publish({"M": 1}, block, conditions=conditions)
        export()
    assert sorted(blocks(path)) == [(1, 1), (1, 2)]


def test_what_is_superseded_or_deselected_leaves_the_file_with_a_note(export, path):
    publish({"M": 1}, 1, days_ago=1)
    publish({"M": 2}, 2)
    export()
    publish({"M": 1}, 10, space="an edited list")
    assert "left out 1 superseded winner" in export() and blocks(path) == [(1, 10), (2, 2)]
    assert "left out 1 winner of" in export("--where", "M=2") and blocks(path) == [(2, 2)]


@in_every_format
def test_loaded_winners_are_exported(export, path, options, tmp_path, empty_store, monkeypatch):
    publish({"M": 1}, 111)
    export(to=tmp_path / "loaded.json")
    shutil.rmtree(empty_store)
    publish({"M": 2}, 222)
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "loaded.json"))
    export(*options)
    assert '"BLOCK": 111' in path.read_text() and '"BLOCK": 222' in path.read_text()


@pytest.mark.parametrize(
    ("old", "new"), [("python", "python"), ("table", "table"), ("json", "python"), ("json", "table"), ("table", "json")]
)
def test_winners_that_cannot_be_carried_over_stop_the_export(export, path, old, new, empty_store, monkeypatch):
    publish({"M": 1}, 1)
    export(*FORMATS[old])
    shutil.rmtree(empty_store)
    publish({"M": 2}, 2)
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(path) if old == "json" else "")
    assert "would lose" in export(*FORMATS[new], code=2)


@in_every_format
def test_an_export_is_updated(export, path, options):
    publish({"M": 1}, {"BLOCK": 1, "KIND": "fp16"}, traits={"values": "digest"})
    export(*options)
    publish({"M": 2}, 222)
    export(*options)
    assert '"BLOCK": 222' in path.read_text()


@pytest.mark.parametrize(
    ("store", "old", "options"),
    [
        ("format-1", "format-1/export.json", []),
        ("digests-as-written", "digests-as-written/export.json", []),
        ("digests-as-written", "python-module/tuned.txt", FORMATS["python"]),
    ],
)
def test_the_exports_of_earlier_releases_are_exports(export, path, empty_store, store, old, options):
    shutil.copytree(SAMPLES / store / "store", empty_store)
    shutil.copy(SAMPLES / old, path)
    export(*options)
    assert options or path.read_text() == (SAMPLES / old).read_text()


@in_every_format
@pytest.mark.parametrize(
    "content",
    ["import os\n", "M,N\n1,2\n", '{"hidden_size": 4096}', '{"0": "cat"}', "[]", '{"format": 2, "winners": []}', "\0"],
)
def test_a_file_that_is_no_export_is_left_alone(export, path, options, content):
    publish({"M": 1}, 1)
    path.write_text(content)
    assert "is no export" in export(*options, code=2)


@pytest.mark.parametrize("addition", ["def launch(): ...", 'OBJECTS["relu"] = max', "import torch", "<<<<<<< HEAD"])
def test_a_module_with_the_users_own_code_is_left_alone(export, path, addition):
    publish({"M": 1}, 1)
    export(*FORMATS["python"])
    path.write_text(f"{path.read_text()}\n{addition}\n")
    assert "changed by hand" in export(*FORMATS["python"], code=2)


@in_every_format
@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_permissions_owners_and_links_stay(export, path, tmp_path, options, link):
    publish({"M": 1}, 1)
    export(*options)
    path.chmod(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    name = tmp_path / "link" if link else path
    if link:
        link(name, path)
    publish({"M": 2}, 222)
    export(*options, to=name)
    assert '"BLOCK": 222' in path.read_text() and name.samefile(path)
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid) == (0o640, *owner)
    export(*options, "--where", "M=2", to=name)
    export(*options, "--where", "M=2", to=tmp_path / "fresh")
    assert path.read_text() == (tmp_path / "fresh").read_text() and not list(tmp_path.glob(".*"))


def test_a_new_file_follows_the_umask_and_an_empty_one_is_filled(export, path, tmp_path):
    publish({"M": 1}, 1)
    path.touch(0o600)
    before = os.umask(0o027)
    try:
        export(to=tmp_path / "new")
        export()
    finally:
        os.umask(before)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "new", path)] == [0o640, 0o600]
    assert blocks(path) == [(1, 1)]


def test_dev_stdout_appends_to_a_log(path):
    publish({"M": 1}, 1)
    path.write_text("earlier\n")
    with path.open("a") as log:
        subprocess.run([sys.executable, "-m", "smarttune", "export", "/dev/stdout"], stdout=log, check=True)
    first, rest = path.read_text().split("\n", 1)
    assert first == "earlier" and len(json.loads(rest)["winners"]) == 1


@pytest.mark.parametrize("name", ["mine.png", "paper.pdf", "figure.svg"])
def test_a_plot_replaces_only_a_plot(tmp_path, empty_store, name):
    shutil.copytree(SAMPLES / "format-1" / "store", empty_store)
    (path := tmp_path / name).write_text("the user's own")
    assert main(["show", "--plot", str(path)]) == 2 and path.read_text() == "the user's own"
    path.unlink()
    assert main(["show", "--plot", str(path)]) == main(["show", "--plot", str(path)]) == 0
