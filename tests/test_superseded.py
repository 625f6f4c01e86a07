"""Which winners `export` leaves out."""

import json

import pytest

from smarttune.cli import main
from tests.made_up_winners import folder_of, publish, use

B = {"source": "b" * 16}


@pytest.fixture
def exported(capsys):
    def run(*options):
        assert main(["export", *options]) == 0
        out, run.errors = capsys.readouterr()
        return sorted(winner["config"]["BLOCK"] for winner in json.loads(out)["winners"])

    return run


@pytest.mark.parametrize("change", [{"space": "other"}, {"search": "random"}, {"conditions": {"heuristics": "new"}}])
def test_a_later_winner_of_the_same_key_supersedes(exported, change):
    publish({"M": 1}, 1)
    publish({"M": 2}, 2)
    publish({"M": 1}, 3, **change)
    assert exported() == [2, 3]
    assert exported.errors == "smarttune: left out 1 superseded winner; --all includes it\n"
    assert exported("--all") == exported("--superseded") == [1, 2, 3]
    assert exported.errors == ""


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": "other"},
        {"device": "NVIDIA A100"},
        {"compiler": "triton 3.7.0"},
        {"timer": "wall"},
        {"search": "optimize"},
        {"conditions": {"variables": "TRITON_DEBUG=1"}},
        {"conditions": {"constants": "another lambda"}},
    ],
)
def test_winners_for_other_uses_supersede_nothing(exported, change):
    publish({"M": 1}, 1)
    publish({"M": 1}, 2, space="other", **change)
    publish({"M": 1}, 3, **B, **change)
    assert exported() == [1, 3]


def test_an_edit_supersedes_all_keys_until_it_is_reverted(exported, capsys):
    old = [publish({"M": m}, m, at="ops:matmul") for m in (1, 2)]
    publish({"M": 1}, 3, at="ops:matmul", **B)
    assert exported() == [3]
    assert exported("--where", "source=aaaa") == [1, 2]
    assert main(["export", "--where", "M=2"]) == 2
    assert "only superseded winners match --where M=2; add --all" in capsys.readouterr().err
    use(old[0], "ops:matmul")
    assert exported() == [1, 2, 3]
    publish({"M": 1}, 4, at="ops:matmul", source="c" * 16)
    assert exported() == [4]


def test_a_list_that_is_used_again_is_not_superseded(exported):
    old = publish({"M": 1}, 1)
    publish({"M": 1}, 2, space="other")
    use(old, "ops:matmul")
    assert exported() == [1, 2]


@pytest.mark.parametrize("places", [("add:_kernel", "mul:_kernel"), ("ops:make.<locals>._kernel",) * 2])
def test_kernels_that_only_share_a_name_both_stay(exported, places):
    publish({"M": 1}, 1, at=places[0])
    publish({"M": 1}, 2, at=places[1], **B)
    assert exported() == [1, 2]


def test_a_source_that_two_modules_define_outlives_an_edit_of_one(exported):
    use(publish({"M": 1}, 1, at="add:_kernel"), "copy:_kernel")
    publish({"M": 1}, 2, at="add:_kernel", **B)
    assert exported() == [1, 2]


def test_with_no_sound_record_only_keys_that_were_tuned_again_with_the_same_parameters_go(exported):
    first = publish({"M": 1}, 1)
    publish({"M": 2}, 2)
    publish({"M": 3}, {"BLOCK": 3, "SPLIT": 2})
    (folder_of(first) / "usage.json").write_text('{"winners": [')
    publish({"M": 1}, 4, **B)
    publish({"M": 3}, 5, **B)
    assert exported() == [2, 3, 4, 5]
    publish({"M": 4}, 6)
    assert exported() == [1, 2, 3, 4, 5, 6]


def test_a_table_cannot_take_all(capsys):
    assert main(["export", "--format", "table", "--by", "M", "--all"]) == 2
    assert "cannot take --all" in capsys.readouterr().err
