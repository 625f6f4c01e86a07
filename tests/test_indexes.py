"""The store's indexes give what a plain scan of the files would, whoever changes them, and read few files."""

import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest

from smarttune import TuningWarning
from smarttune.core.keys import StoreKey
from smarttune.store import index
from smarttune.store.format import WINNER_SUFFIX, study_id
from smarttune.store.locks import exclusive
from smarttune.store.store import Store
from smarttune.store.winner import Winner, architecture_of
from tests.made_up_winners import FIELDS, folder_of, key_of

STORE = Store()
RELATIVES = {
    "source": ("a" * 16, "b" * 16),
    "device": ("NVIDIA H100", "NVIDIA H200", "NVIDIA A100"),
    "compiler": ("triton 3.6.0", "triton 3.6.1"),
}


def made(m, n=64, dtype="float16", **fields):
    key = {"M": m, "N": n, "a.dtype": dtype}
    return Winner(**FIELDS | fields, key=key, config={"BLOCK": 64}, ms=1.0, space="list", timings={"{}": 1.0})


def publish(winner):
    STORE.winners_of(key_of(winner)).publish(winner, replace=True)
    (path,) = folder_of(winner).glob(f"{study_id(key_of(winner))}-*{WINNER_SUFFIX}")
    return path


def nearest_sizes(m, count=2):
    return [winner.key["M"] for winner in STORE.nearby_winners(key_of(made(m)), {}, count)]


def scan(root):
    found = []
    for path in root.glob(f"*/*/*{WINNER_SUFFIX}"):
        try:
            found.append(Winner.from_json(json.loads(path.read_bytes())))
        except ValueError:
            continue
    return found


def rank(winner, key):
    """What differs, with the fewest and least differences first, and then the distance."""
    differences = tuple(getattr(winner, name) != getattr(key, name) for name in RELATIVES)
    doublings = math.sqrt(sum(math.log2(winner.key[name] / key.key[name]) ** 2 for name in "MN") / 2)
    return sum(differences), differences, winner.key["a.dtype"] != key.key["a.dtype"], round(doublings, 6)


def assert_as_scanned(root, key, count):
    everything = [each for each in scan(root) if each.kernel == key.kernel]
    same_name = [each for each in everything if each.key == key.key]
    assert sorted(STORE.winners_of(key).of_same_name(), key=Winner.order) == sorted(same_name, key=Winner.order)
    assert STORE.winners_of(key).winners() == [each for each in same_name if not rank(each, key)[0]]
    akin = [each for each in everything if ("A100" in each.device) == ("A100" in key.device)]
    for look_up, is_related in ((STORE.nearby_winners, False), (STORE.related_winners, True)):
        wanted = [each for each in akin if bool(rank(each, key)[0]) == is_related]
        found = look_up(key, {}, count)
        assert [rank(each, key) for each in found] == sorted(rank(each, key) for each in wanted)[:count]
        assert all(each in wanted for each in found)


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("seed", range(3))
def test_look_ups_match_a_scan_while_files_come_go_and_break(empty_store, seed):
    draw, paths = random.Random(seed), []

    def any_winner():
        fields = {name: draw.choice(values) for name, values in RELATIVES.items() if draw.random() < 0.4}
        fields |= {"kernel": "matmul-2"} if draw.random() < 0.1 else {}
        return made(draw.choice([1, 48, 64, 511]), draw.choice([64, 100]), draw.choice(["float16", "int8"]), **fields)

    for _ in range(120):
        paths = [path for path in paths if path.exists()]
        step = draw.choices(["publish", "delete", "cut", "spoil", "delete folder"], [20, 3, 2, 2, 1])[0]
        if step == "publish" or not paths:
            paths.append(publish(any_winner()))
        elif step == "delete":
            draw.choice(paths).unlink()
        elif step == "cut":
            (path := draw.choice(paths)).write_text(path.read_text()[:50])
        elif step == "spoil":
            (path := draw.choice(paths)).write_text(path.read_text().replace('"ms": 1.0}]', '"ms": [1]}]'))
        else:
            shutil.rmtree(draw.choice(paths).parent)
        if draw.random() < 0.6:
            assert_as_scanned(empty_store, key_of(any_winner()), draw.choice([1, 3, 50]))


def test_a_half_copied_winner_is_found_once_it_is_whole():
    publish(made(8))
    whole = (path := publish(made(64))).read_text()
    path.write_text(whole[:50])
    with pytest.warns(TuningWarning, match="is damaged"):
        assert nearest_sizes(64) == [8]
    path.write_text(whole)
    assert nearest_sizes(64) == [64, 8]


def test_another_process_adds_and_removes_winners(tmp_path):
    gone, _, new = (publish(made(m)) for m in (8, 16, 64))
    aside = new.rename(tmp_path / "aside")
    assert nearest_sizes(64) == [16, 8]
    code = "import os, sys; os.remove(sys.argv[1]); os.link(*sys.argv[2:])"
    subprocess.run([sys.executable, "-S", "-c", code, gone, aside, new], check=True)
    assert nearest_sizes(64, 3) == [64, 16]


def test_a_store_that_is_replaced_is_read_again(empty_store, tmp_path):
    publish(made(8))
    assert nearest_sizes(64) == [8]
    empty_store.rename(tmp_path / "former")
    publish(made(16))
    assert nearest_sizes(64) == [16]


def test_a_forked_child_and_its_parent_both_see_every_change():
    publish(made(8))
    assert nearest_sizes(64) == [8]
    # The parent has not looked since this one came, so a child could take the news of it.
    shutil.copy(publish(made(16)), folder_of(made(16)) / "unrelated")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            publish(made(32))
            os._exit(nearest_sizes(64, 5) != [32, 16, 8])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert nearest_sizes(64, 5) == [32, 16, 8]


def test_a_settled_folder_is_listed_again_when_its_time_changes(monkeypatch):
    monkeypatch.setattr(index, "SETTLE_SECONDS", -1.0)
    publish(made(8))
    aside = (late := publish(made(16))).rename(late.with_name("aside"))
    assert nearest_sizes(64) == [8]
    # Two changes may fall within one tick of the file system's clock.
    os.utime(aside.rename(late).parent, (1, 1))
    assert nearest_sizes(64) == [16, 8]


def test_a_large_folder_lags_for_guesses_but_not_for_searches_or_own_winners(monkeypatch, tmp_path):
    aside = (late := publish(made(64))).rename(tmp_path / "aside")
    publish(made(8))
    monkeypatch.setattr(index, "LARGE_FOLDER", 0)
    monkeypatch.setattr(index, "LAG_SECONDS", math.inf)
    publish(made(16))
    aside.rename(late)
    assert nearest_sizes(64) == [16, 8]
    files = STORE.winners_of(key_of(made(64)))
    with exclusive(files.lock_path, "tuning"):
        assert len(files.winners()) == 1
    late.unlink()
    monkeypatch.setattr(index, "LAG_SECONDS", 0.0)
    aside = (other := publish(made(32))).rename(tmp_path / "aside")
    assert nearest_sizes(64) == [16, 8]
    aside.rename(other)
    assert nearest_sizes(64) == [32, 16]


def test_a_look_up_reads_only_what_it_returns_and_what_is_new(monkeypatch):
    for m, compiler in itertools.product(range(2, 120, 2), RELATIVES["compiler"]):
        publish(made(m, compiler=compiler))
    monkeypatch.setattr(index, "SETTLE_SECONDS", -1.0)
    reads, listings = [], []
    monkeypatch.setattr(index, "read_file", lambda path, read=index.read_file: reads.append(path) or read(path))
    monkeypatch.setattr(os, "scandir", lambda path, scandir=os.scandir: listings.append(path) or scandir(path))

    def cost(m):
        reads.clear(), listings.clear()
        key = key_of(made(m))
        assert STORE.winners_of(key).winners() == []
        assert [len(look_up(key, {}, 3)) for look_up in (STORE.nearby_winners, STORE.related_winners)] == [3, 3]
        return len(reads)

    assert cost(1) >= 118
    assert [cost(m) for m in (3, 51, 999)] == [6, 6, 6]
    assert not listings
    publish(made(500))
    assert cost(5) == 7


def test_related_winners_name_their_mismatch_and_need_the_same_architecture():
    key = replace(key_of(made(64)), architecture="sm_90")
    for fields in [
        {"source": "b" * 16, "compiler": "triton 3.7.0", "device": "NVIDIA H200"},
        {"source": "b" * 16},
        {"device": "A new GPU", "architecture": "sm_90"},
        {"compiler": "triton 3.7.0"},
        {"device": "NVIDIA A100"},
        {"device": "An unknown GPU"},
        {},
    ]:
        publish(made(64, **fields))
    assert [winner.mismatch(key) for winner in STORE.related_winners(key, {}, 9)] == [
        "another Triton (triton 3.7.0)",
        "another GPU (A new GPU)",
        "an edited source",
        "another Triton (triton 3.7.0), another GPU (NVIDIA H200) and an edited source",
    ]


def test_an_exported_winner_that_is_also_stored_comes_once_with_its_timings(tmp_path):
    store, both, exported = Store(), made(32), made(16)
    publish(both)
    store.exports[tmp_path] = [Winner.from_json(each.to_export()) for each in (both, exported)]
    found = store.nearby_winners(StoreKey(**FIELDS, key=made(64).key), {}, 5)
    assert [(each.key["M"], bool(each.timings)) for each in found] == [(32, True), (16, False)]


def test_a_gpus_architecture_is_told_from_whole_words_of_its_name():
    expected = {
        "NVIDIA A100-SXM4-80GB": "sm_80",
        "NVIDIA A10G": "sm_86",
        "NVIDIA RTX A1000": "",
        "NVIDIA GH200 480GB": "sm_90",
        "NVIDIA L40S": "sm_89",
        "AMD Instinct MI300X": "gfx942",
        "Triton's interpreter (compiled for sm_80)": "sm_80",
    }
    assert {name: architecture_of(name) for name in expected} == expected
