"""An exported module or table gives no config that there is reason to doubt."""

import hashlib
import json
import runpy

import pytest
import torch

from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.store.store import Store
from tests.made_up_winners import folder_of, key_of, publish

TABLE = ["export", "--format", "table", "--by", "M"]


@pytest.fixture
def blocks(tmp_path):
    """Exports what is stored by now. Gives the block of each key, or of each M, and None where select refuses."""

    def run(*keys, options=(), name="tuned.py"):
        assert main(["export", str(tmp_path / name), "--format", "python", *options]) == 0
        select = runpy.run_path(tmp_path / name)["select"]

        def block(key):
            try:
                return select("matmul", **key if isinstance(key, dict) else {"M": key})["BLOCK"]
            except LookupError as error:
                assert "known to be right" in str(error) or "pre_hook" in str(error)
                return None

        return list(map(block, keys))

    return run


def rejecting(*sizes):
    return frozenset(config_key({"BLOCK": size}) for size in sizes)


def test_a_pruned_winner_serves_only_its_own_key(blocks, capsys):
    for m, causal in [(32, False), (256, False), (256, True)]:
        publish({"M": m, "CAUSAL": causal, "x.dtype": "float16"}, m + causal, is_pruned=True)
    half = {"CAUSAL": False, "x": torch.ones(1).half()}
    assert blocks(*({"M": m} | half for m in (16, 32, 100, 256, 300))) == [None, 32, None, 256, None]
    others = {"M": 32, "CAUSAL": True}, {"M": 32, "CAUSAL": False, "x": torch.ones(1)}, {"M": 32}, {}
    assert blocks({"M": 256, "CAUSAL": True}, *others) == [257, None, None, None, None]
    assert main([*TABLE, "--where", "CAUSAL=False"]) == 2 and "prunes its configs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "arguments", "timed", "other"),
    [
        ({"M": 128}, {"M": 96}, {"M": 96}, {"M": 128}),
        ({"M": "(128, 8)"}, {"M[0]": 96, "M[1]": 8}, {"M": (96, 8)}, {"M": (128, 8)}),
        ({"x": "(128)", "x.dtype": "float32"}, {"x": "float32[96]"}, {"x": torch.ones(96)}, {"x": (128,)}),
    ],
)
def test_a_pruned_winner_does_not_serve_the_rest_of_its_bucket(blocks, key, arguments, timed, other):
    publish(key, 32, is_pruned=True, arguments=arguments)
    assert blocks(timed, other) == blocks(timed, other) == [32, None]


def test_pruned_winners_that_the_given_key_cannot_tell_apart(blocks):
    publish({"M": 8, "x.dtype": "float16"}, 1, is_pruned=True)
    publish({"M": 8, "x.dtype": "float32"}, 2, is_pruned=True)
    for block in (3, 4):
        publish({"M": 9, "x.dtype": "float32"}, block, is_pruned=True, space=f"pruned by another argument to {block}")
    assert blocks(8, {"M": 8, "x": torch.float32}, 9, options=["--all"]) == [None, 2, None]


def test_a_config_that_was_rejected_anywhere_serves_only_its_own_key(blocks, capsys):
    publish({"M": 32}, {"BLOCK": 32, "num_warps": 4})
    publish({"M": 64}, 64)
    publish({"M": 256}, 256, rejected=rejecting(32))
    assert blocks(16, 32, 33, 200, 257) == [64, 32, 64, 256, None]
    assert blocks(16, 32, options=["--where", "M=32"]) == [None, 32]
    assert main(TABLE) == 0
    out, err = capsys.readouterr()
    assert list(json.loads(out)) == ["64", "256"] and "M = 32 failed at other keys" in err
    assert main([*TABLE, "--where", "M=32"]) == 2


@pytest.mark.parametrize(("is_cleared", "block"), [(False, 64), (True, 32)])
def test_a_config_that_was_rejected_at_its_own_key(blocks, is_cleared, block):
    publish({"M": 64}, 64)
    winner = publish({"M": 32}, 32, is_cleared=is_cleared)
    Store().note_rejected(key_of(winner), rejecting(32))
    assert blocks(32) == [block]


@pytest.mark.parametrize(
    ("fields", "beyond"),
    [({}, 64), ({"is_pruned": None}, 64), ({"search": "optimize"}, 64), ({"rejected": rejecting(16)}, None)],
    ids=["autotune", "earlier release", "optimize", "rejected"],
)
def test_larger_sizes_are_served_unless_a_config_was_rejected(blocks, fields, beyond):
    publish({"M": 64, "N": 8}, 64, **fields)
    assert blocks({"M": 50, "N": 8}, {"M": 65, "N": 8}, {"M": 50, "N": 9}) == [64, beyond, beyond]


def test_an_earlier_releases_lists_show_its_pruning(blocks, capsys):
    for m in (32, 256):
        publish({"M": m}, m, is_pruned=None, space=f"pruned for {m}")
    assert blocks(32, 100) == [32, None] and "earlier release" in capsys.readouterr().err


@pytest.mark.parametrize(("status", "block"), [("wrong_result", 256), ("compile_timeout", 32)])
def test_an_earlier_releases_searches_show_its_rejections(blocks, status, block):
    publish({"M": 32}, 32, is_pruned=None)
    winner = publish({"M": 256}, 256, is_pruned=None)
    for path in folder_of(winner).glob("*.winner.json"):
        data = json.loads(path.read_text())
        del data["rejected"]
        path.write_text(json.dumps(data | {"timings": [*data["timings"], {"config": {"BLOCK": 32}, "ms": None}]}))
    record = json.dumps({"config": {"BLOCK": 32}, "status": status})
    (folder_of(winner) / f"{winner.study}.jsonl").write_text(f"{{}}\n{record}\n")
    assert blocks(20) == [block]


def test_a_config_with_a_hook_goes_only_to_a_caller_who_calls_it(blocks, capsys):
    publish({"M": 32}, 32, has_hook=True)
    publish({"M": 64}, 64)
    assert blocks(20, 32, 64, {"M": 32, "calls_hook": True}) == [None, None, 64, 32]
    assert main(TABLE) == 2 and "pre_hook, which a table cannot hold" in capsys.readouterr().err


def test_a_string_matches_its_stored_digest(blocks):
    for block, text in enumerate(["relu", "gelu", "tanh"]):
        publish({"ACT": f"str#{hashlib.sha256(text.encode()).hexdigest()[:16]}"}, block, search="optimize")
    assert blocks({"ACT": "relu"}, {"ACT": "gelu"}, {"ACT": "tanh"}) == [0, 1, 2]
    assert blocks({}, options=["--where", "ACT=gelu"], name="gelu.py") == [1]


@pytest.mark.parametrize("command", [["show"], ["export"], ["export", "--format", "python"], TABLE], ids=" ".join)
def test_a_winners_doubt_is_told(capsys, command):
    publish({"M": 1}, 1, doubt="no two configs agree")
    publish({"M": 2}, 2)
    assert main(command) == 0
    out, err = capsys.readouterr()
    (line,) = (line for line in (out if command == ["show"] else err).splitlines() if "could not vouch" in line)
    assert "M=1" in line and "no two configs agree" in line
