"""Which configs the store knows to have been rejected, and at which keys."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import smarttune
from smarttune.cli import main
from smarttune.core.config import config_key, key_text
from smarttune.engine.session import SESSION
from smarttune.store import index
from smarttune.store.winners import stored_winners
from tests.made_up_winners import folder_of, key_of, publish

SAMPLE = Path(__file__).parent / "samples" / "strings-in-clear"


def configs(*blocks):
    return frozenset(config_key({"BLOCK": block}) for block in blocks)


def rejected(winner, **options):
    """By block size, the values of M."""
    found = SESSION.store.rejections(key_of(winner), **options)
    return {json.loads(each)["BLOCK"]: sorted(json.loads(key)["M"] for key in found[each]) for each in found}


def test_rejections_follow_all_winners_as_they_come_and_go():
    first = publish({"M": 1}, 1, rejected=configs(8))
    publish({"M": 10**6}, 1, rejected=configs(8, 16), timer="wall")
    publish({"M": 3}, 1, rejected=configs(32), source="b" * 16)
    publish({"M": 4}, 1, rejected=configs(64), kernel="other")
    assert rejected(first) == {8: [1, 10**6], 16: [10**6]}
    assert rejected(first, with_related=True) == {8: [1, 10**6], 16: [10**6], 32: [3]}
    SESSION.store.winners_of(key_of(first)).publish(replace(first, rejected=configs(4)), replace=True)
    assert rejected(first) == {4: [1], 8: [10**6], 16: [10**6]}


def test_exports_bring_their_rejections(tmp_path, empty_store):
    publish({"M": 1}, 1, rejected=configs(8))
    main(["export", str(tmp_path / "winners.json")])
    shutil.rmtree(empty_store)
    smarttune.load_winners(tmp_path / "winners.json")
    assert rejected(publish({"M": 2}, 1, rejected=configs(8))) == {8: [1, 2]}


def test_asking_again_reads_no_file(monkeypatch):
    winners = [publish({"M": m}, 1, rejected=configs(8)) for m in range(5)]
    before = rejected(winners[0])
    monkeypatch.delattr(index, "read_file")
    assert rejected(winners[0]) == before == {8: list(range(5))}


def test_a_search_with_no_winner_is_remembered_until_its_configs_are_tried_again():
    winner = publish({"M": 1}, 1)
    SESSION.store.note_rejected(replace(key_of(winner), key={"M": 2}), configs(8, 16, 32))
    assert rejected(winner) == {8: [2], 16: [2], 32: [2]}
    assert [main([command]) for command in ("show", "export")] == [0, 0]
    publish({"M": 2}, 1, timings=dict.fromkeys(configs(8)), rejected=configs(8))
    assert rejected(winner) == {8: [2], 16: [2], 32: [2]}
    publish({"M": 2}, 16, space="other")
    assert rejected(winner) == {8: [2]}
    assert not list(folder_of(winner).glob("*.rejected.json"))


def test_an_earlier_releases_winner_has_the_rejections_of_its_past_search(empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    (winner,) = stored_winners("capped")
    assert [json.loads(config)["BLOCK"] for config in winner.rejected] == [512]
    assert SESSION.store.rejections(key_of(winner)) == {key: {key_text(winner.key)} for key in winner.rejected}


def test_rejections_that_cannot_be_stored_stay_in_memory(empty_store):
    winner = publish({"M": 1}, 1)
    shutil.rmtree(empty_store)
    empty_store.write_text("")
    with pytest.warns(smarttune.TuningWarning, match="cannot be stored"):
        SESSION.store.note_rejected(key_of(winner), configs(8))
    assert rejected(winner) == {8: [1]}
