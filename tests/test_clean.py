"""`smarttune clean`."""

import errno
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from smarttune.cli import main
from smarttune.store import locks
from smarttune.store.cleaning import read_age
from smarttune.store.locks import exclusive, searching_in
from smarttune.store.store import Store
from smarttune.store.winners import stored_winners
from tests.made_up_winners import folder_of, key_of, publish, use
from tests.test_formats import SAMPLE

DRAFT = f".{'0' * 32}.tmp"
AB, CD, DD, EE = (name * 8 for name in ("ab", "cd", "dd", "ee"))


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(path, days_ago=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("x")
    os.utime(path, (time.time() - days_ago * 86400,) * 2)
    return path


def blocks():
    return sorted(winner.config["BLOCK"] for winner in stored_winners())


@pytest.fixture
def clean(capsys, empty_store):
    """Gives the output. A dry run comes first, which must say the same and change nothing."""

    def run(*options):
        before = files_in(empty_store)
        assert main(["clean", *options, "--dry-run"]) == 0
        planned = capsys.readouterr().out
        assert files_in(empty_store) == before
        assert main(["clean", *options]) == 0
        output = capsys.readouterr().out
        assert output == planned.replace("Would remove", "Removed")
        return output

    return run


def test_a_kernel_goes_with_its_studies_and_its_folder(clean, empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    others = files_in(empty_store)
    folder = folder_of(publish({"M": 1}, 1, at="ops:matmul"))
    write(folder / f"{AB}.journal.damaged-1")
    size = sum(path.stat().st_size for path in folder.iterdir())
    amount = f"1 winner, 2 studies, 1 past search ({size} bytes)"
    assert clean("mat*") == f"matmul: {amount}\nRemoved {amount} from {empty_store}.\n"
    assert files_in(empty_store) == others
    assert clean("--kernel", "matmul") == f"Removed nothing from {empty_store}.\n"
    clean("*")
    assert not list((empty_store / "v1").iterdir())


def test_filters_combine_and_a_study_stays_while_a_winner_uses_it(clean):
    for kernel in ("matmul", "other"):
        publish({"M": 1}, 1, kernel=kernel, days_ago=50, study="aa" * 8)
        publish({"M": 2}, 2, kernel=kernel, days_ago=50, study="bb" * 8)
        publish({"M": 3}, 3, kernel=kernel, days_ago=5, study="cc" * 8)
        publish({"M": 3}, 4, kernel=kernel, space="new", study="cc" * 8)
        folder = folder_of(publish({"M": 1}, 5, kernel=kernel, space="new", study="aa" * 8))
    orphans = write(folder / f"{DD}.journal", 50), write(folder / f"{EE}.journal", 5)
    clean("other", "--superseded", "--older-than", "30")
    assert blocks() == [1, 2, 2, 3, 3, 4, 4, 5, 5]
    clean("--superseded")
    assert blocks() == [2, 2, 4, 4, 5, 5] and all(map(Path.exists, orphans))
    clean("--older-than", "30d")
    assert blocks() == [4, 4, 5, 5]
    assert sorted(path.stem[:2] for path in folder.glob("*.journal")) == ["aa", "cc", "ee"]


def test_an_edited_source_loses_its_folder(clean):
    old = publish({"M": 1}, 1, at="ops:matmul")
    publish({"M": 2}, 2, at="ops:matmul", source="b" * 16)
    clean("--superseded")
    assert blocks() == [2] and not folder_of(old).exists()


def test_an_earlier_releases_winner_is_known_by_its_present_source(clean, empty_store):
    former, present = "1234567890abcdef", "fedcba0987654321"
    old = publish({"M": 1}, 1, source=former)
    alias = write(empty_store / "v1" / "matmul.aliases" / f"{former}-{present}")
    publish({"M": 1}, 2, at="ops:matmul", source="b" * 16)
    use(replace(old, source=present), "ops:matmul")
    for _ in range(2):
        clean("--superseded")
    assert blocks() == [1, 2] and alias.exists()
    clean("matmul")
    assert not list((empty_store / "v1").iterdir())


def test_a_choice_goes_with_the_studies_and_binaries_that_no_other_needs(clean, empty_store):
    studies = [write(empty_store / "v1" / f"{name}-{'0' * 16}" / f"{name * 16}.journal") for name in "abc"]
    binaries = [write(empty_store / "binaries" / f"{name}-{'0' * 16}" / CD / "lib.so") for name in "abc"]
    publish({}, 1, kernel="a or b", search="choose", study="aa" * 8)
    publish({}, 2, kernel="b or c", search="choose", study="cc" * 8)
    clean("c")
    clean("--older-than", "1d")
    assert all(path.exists() for path in studies + binaries)
    assert "a: 1 study, 1 folder of binaries (2 bytes)" in clean("a or b")
    assert [path.exists() for path in studies + binaries] == [False, True, True] * 2


def test_what_killed_processes_left_goes_and_running_searches_stay(clean, empty_store, monkeypatch):
    monkeypatch.setattr(locks, "WATCHED_HEARTBEATS", 0)
    folder = folder_of(publish({"M": 1}, 1))
    left = [write(folder / DRAFT, 1), write(folder / f"{AB}.lock", 1), write(folder / f"{AB}.journal.append", 1)]
    fresh = write(folder / DRAFT.replace("0", "1"))
    compiling = write(empty_store / "binaries" / f"gemm-{'0' * 16}" / CD / "lib.so")
    for lock in (exclusive(folder / f"{CD}.lock", "tuning"), searching_in(folder)):
        with lock, exclusive(compiling.parent.with_suffix(".lock"), "compiling"):
            before = files_in(empty_store)
            assert clean("*").count("left alone where a search is running") == 2
            assert files_in(empty_store) == before
    assert "3 leftover files" in clean("--superseded")
    assert not any(map(Path.exists, left)) and fresh.exists() and blocks() == [1]


def test_searches_share_a_folder_and_leave_none_that_is_empty(empty_store):
    folder = empty_store / "v1" / "kernel"
    with searching_in(folder), searching_in(folder):
        assert len(list(folder.iterdir())) == 2
    assert not empty_store.exists()


def test_links_and_other_peoples_files_stay(clean, empty_store, tmp_path):
    folder = folder_of(publish({"M": 1}, 1))
    outside = shutil.copytree(folder, tmp_path / "outside" / folder.name)
    before, name = files_in(outside), f"linked-{'0' * 16}"
    (empty_store / "v1" / name).symlink_to(outside)
    (folder / f"{AB}.journal").symlink_to(next(outside.glob("*.journal")))
    write(empty_store / "binaries" / name / CD / "lib.so").with_name("link").symlink_to(outside)
    foreign = [
        write(folder / "notes.txt"),
        write(empty_store / "v1/mine/ab.journal"),
        write(empty_store / f"{AB}.lock"),
    ]
    clean("*")
    assert sorted(path.name for path in folder.iterdir()) == [f"{AB}.journal", "notes.txt"]
    (empty_store / "binaries").rmdir()
    (empty_store / "binaries").symlink_to(outside.parent)
    clean("*")
    assert files_in(outside) == before and all(map(Path.exists, foreign))


def test_files_with_names_like_ours_stay(clean, empty_store):
    folder = folder_of(publish({"M": 1}, 1, at="ops:matmul"))
    binary = write(empty_store / "binaries" / f"matmul-{AB}" / CD / "lib.so")
    alias = write(empty_store / "v1" / "matmul.aliases" / f"{AB}-{CD}")
    names = "notes.json", "2024.jsonl", "cafe.journal", "uv.lock", "1.winner.json", "how-to.use", "old/usage.json"
    theirs = {write(place / name, 9) for place in (folder, binary.parents[1], alias.parent) for name in names}
    clean("*")
    assert {path for path in empty_store.rglob("*") if path.is_file()} == theirs


def test_a_search_with_no_winner_goes_by_kernel_or_age_only(clean, empty_store):
    winner = publish({"M": 1}, 1)
    clean("*")
    Store().note_rejected(key_of(winner), winner.timings)
    clean("--superseded")
    clean("--older-than", "1d")
    assert Store().rejections(key_of(winner)).keys() == winner.timings.keys()
    clean("matmul")
    assert not list((empty_store / "v1").iterdir())


def test_a_damaged_winner_goes_by_kernel_or_age_only(clean):
    damaged = write(folder_of(publish({"M": 1}, 1)) / f"{AB}-{CD}.winner.json", 5)
    clean("--superseded")
    clean("--older-than", "6")
    assert damaged.exists()
    clean("--older-than", "4")
    assert blocks() == [1] and not damaged.exists()


def test_a_winner_that_cannot_be_removed_is_reported_and_keeps_its_study(capsys, monkeypatch, empty_store):
    publish({"M": 1}, 1)
    before, unlink = files_in(empty_store), Path.unlink

    def refuse(path, **options):
        # Permissions would not stop root.
        if path.name.endswith(".winner.json"):
            raise OSError(errno.EROFS, "Read-only file system")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse)
    assert main(["clean", "matmul"]) == 1
    output, errors = capsys.readouterr()
    assert output.startswith("Removed nothing") and errors.endswith(".winner.json: Read-only file system\n")
    assert files_in(empty_store) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "say what to remove"),
        (["--dry-run"], "say what to remove"),
        (["", "--superseded"], "give one kernel's name"),
        (["matmul", "--kernel", "other"], "give one kernel's name"),
        *((["--older-than=" + age], "--older-than takes days") for age in ("", "-1", "nan", "3M", "1d2h")),
    ],
)
def test_bad_input_removes_nothing(capsys, options, message):
    publish({"M": 1}, 1, days_ago=1000)
    assert main(["clean", *options]) == 2
    assert message in capsys.readouterr().err and blocks() == [1]


def test_ages():
    assert list(map(read_age, ["0", "45s", "90m", "1.5h", "2", "2d", "1w"])) == [
        0,
        45,
        5400,
        5400,
        172800,
        172800,
        604800,
    ]
