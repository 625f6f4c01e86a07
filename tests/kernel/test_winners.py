"""Stored winners, the modes, and `show` and `export`."""

import json
import shutil

import pytest
import torch
import triton

import smarttune
from smarttune.cli import main
from smarttune.demo import matmul
from tests.kernel.parts import (
    LARGE_SPACE,
    autotuned,
    block_of_n,
    blocks,
    double,
    doubles,
    start_script,
    tune_double,
    vectors,
)

pytestmark = pytest.mark.usefixtures("one_finalist")


def block(device, n=1000, **options):
    return doubles(autotuned(**{"policy": block_of_n} | options), device, n).kwargs["BLOCK"]


def test_an_added_config_costs_one_timing_and_a_removed_loser_none(launch_device, searches):
    first = doubles(autotuned(), launch_device)
    best = doubles(autotuned(configs=blocks(64, 128, 256, 512)), launch_device)
    assert [trial.config["BLOCK"] for trial in searches[1].trials if not trial.resumed] == [512]
    other = next(config for config in blocks() if config != best)
    assert doubles(autotuned(configs=[other, best]), launch_device) in (best, first)
    assert len(searches) == 2


def test_two_overlapping_lists_keep_their_winners_and_both_are_exported(launch_device, searches, capsys):
    def last(bench, configs, args, kwargs):
        return configs[-1], bench.many(configs)

    lists = blocks(64, 128), blocks(64, 128, 256)
    for _ in range(2):
        assert [block(launch_device, configs=configs, policy=last) for configs in lists] == [128, 256]
    assert len(searches) == 2
    assert main(["export"]) == 0
    assert sorted(each["config"]["BLOCK"] for each in json.loads(capsys.readouterr().out)["winners"]) == [128, 256]


def test_an_edited_body_is_searched_again_and_a_moved_one_is_not(launch_device, searches, tmp_path):
    source = """
@triton.jit
def twice(value):
    return 2 * value
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, twice(tl.load(x + at, at < n)), at < n)
"""
    counts = []
    for index, text in enumerate([source, "\n\n" + source, source.replace("2 * value", "value + value")]):
        path, names = tmp_path / f"version{index}.py", {"triton": triton, "tl": triton.language, "__name__": "edited"}
        path.write_text(text)
        exec(compile(text, path, "exec"), names)
        doubles(autotuned(names["kernel"]), launch_device)
        counts.append(len(searches))
    assert counts == [1, 1, 2]


def test_adding_expected_checks_the_stored_winner(launch_device):
    doubles(autotuned(), launch_device)
    with pytest.raises(smarttune.TuningError, match="3 wrong_result"):
        doubles(autotuned(expected=lambda x: {"out": 3 * x}), launch_device)


def multiply(device, configs, dtype=torch.float16, **kwargs):
    a, b, c = (torch.randn(64, 64, device=device, dtype=dtype) for _ in range(3))
    tuner = autotuned(matmul.matmul, configs=configs, key=["M"], policy=lambda bench, configs, *_: (configs[0], {}))
    tuner[matmul.grid](a, b, c, 64, 64, 64, **kwargs)
    torch.testing.assert_close(c, a @ b, atol=0.1, rtol=0.01)
    return tuner.best_config


TILES = [triton.Config({"BLOCK_M": size, "BLOCK_N": size}, 8, 4) for size in (128, 32)]


def test_a_stored_winner_that_does_not_fit_an_argument_outside_the_key_gives_way(launch_device):
    assert multiply(launch_device, TILES, BLOCK_K=32) is TILES[0]
    a, b, c = (torch.randn(64, 64, device=launch_device, dtype=torch.float16) for _ in range(3))
    tuner = autotuned(matmul.matmul, configs=TILES, key=["M"])
    tuner[matmul.grid](a, b, c, 64, 64, 64, BLOCK_K=256)
    assert tuner.best_config is TILES[1]


def test_many_processes_on_one_empty_store_search_once(tmp_path, launch_device):
    source = """
        import sys
        from tests.kernel.parts import *

        if sys.argv[1] == "cpu":
            autotuned().run(*vectors("cpu"), grid=(1,), warmup=True)  # Or each child would load the compiler.
        # Forked after the imports and before CUDA starts, so that all four arrive together.
        tuner, children = autotuned(), []
        for _ in range(4):
            if not (child := os.fork()):
                os.write(1, f"{doubles(tuner, sys.argv[1]).kwargs['BLOCK']} {bool(workers())}\\n".encode())
                sys.exit()
            children.append(child)
        sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
    """
    process = start_script(tmp_path, source, launch_device)
    output, errors = process.communicate()
    assert (process.returncode, "Warning" in errors) == (0, False), errors
    winners, searched = zip(*map(str.split, output.splitlines()), strict=True)
    assert (len(winners), len(set(winners)), searched.count("True")) == (4, 1, 1)


def test_an_unwritable_store_costs_one_warning(launch_device, empty_store):
    empty_store.write_text("a file where the folder should be")
    with pytest.warns(smarttune.TuningWarning, match="cannot be stored") as caught:
        for n in (100, 200):
            doubles(autotuned(), launch_device, n)
    assert len(caught) == 1


def test_a_truncated_winner_costs_one_warning_and_no_other_entry(launch_device, empty_store, searches):
    block(launch_device, 300)
    (path,) = empty_store.rglob("*.winner.json")
    block(launch_device, 600)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(smarttune.TuningWarning, match="damaged") as caught:
        assert [block(launch_device, n) for n in (300, 600, 300)] == [64, 128, 64]
    assert (len(caught), len(searches)) == (1, 3)


def test_frozen_takes_the_stored_winner_or_the_nearest_keys_and_says_so_once(
    launch_device, monkeypatch, searches, empty_store
):
    def timing_only_its_choice(bench, configs, args, kwargs):
        """On a GPU the blocks are equally fast here, so a guess from all their times would follow the noise."""
        choice = [config for config in configs if config.kwargs["BLOCK"] <= args[2] / 4][-1]
        return choice, bench.many([choice])

    assert [block(launch_device, n, policy=timing_only_its_choice) for n in (300, 2000)] == [64, 256]
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    files = {path: path.read_bytes() for path in empty_store.rglob("*.*")}
    tuner = autotuned(configs=blocks(32, 64, 128, 256))
    assert doubles(tuner, launch_device, 2000).kwargs["BLOCK"] == 256
    with pytest.warns(smarttune.TuningWarning, match="uses the winner for {'n': 300") as caught:
        assert [doubles(tuner, launch_device, n).kwargs["BLOCK"] for n in (100, 1500)] == [64, 256]
    assert (len(caught), len(searches)) == (1, 2)
    assert {path: path.read_bytes() for path in empty_store.rglob("*.*")} == files


def test_frozen_with_an_empty_store_takes_the_first_config_that_fits(launch_device, monkeypatch, searches):
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    with pytest.warns(smarttune.TuningWarning, match="the first config that fits"):
        assert multiply(launch_device, TILES, BLOCK_K=256) is TILES[1]
    with pytest.raises(smarttune.TuningError, match=r"none of 2 configs of double fits.*power of 2"):
        block(launch_device, configs=blocks(100, 200))
    assert searches == []


def test_retune_times_everything_again_and_replaces_the_winner(launch_device, monkeypatch, searches, capsys):
    doubles(autotuned(), launch_device)
    monkeypatch.setenv("SMARTTUNE_MODE", "retune")
    tuner = autotuned()
    for _ in range(2):
        doubles(tuner, launch_device)
    assert [trial.resumed for result in searches for trial in result.trials] == [False] * 6
    main(["show", "--json"])
    assert [winner["ms"] for winner in json.loads(capsys.readouterr().out)] == [searches[1].best_ms]
    monkeypatch.setenv("SMARTTUNE_MODE", "fast")
    with pytest.raises(
        smarttune.TuningError, match="SMARTTUNE_MODE must be one of tune, background, frozen, strict, retune"
    ):
        doubles(tuner, launch_device, 7)


def test_show(launch_device, capsys):
    assert main(["show"]) == 0
    assert "No winners are stored" in capsys.readouterr().out
    block(launch_device, 600, configs=blocks(64, 100, 128))
    tune_double(vectors(launch_device))
    main(["show", "dou*"])
    table = capsys.readouterr().out
    assert "n=600, x: float32, out: float32" in table
    assert "BLOCK=128, num_warps=4, num_stages=3" in table
    assert "x=float32[200]" in table
    main(["show", "--json"])
    winner = next(each for each in json.loads(capsys.readouterr().out) if each["key"]["n"] == 600)
    failed = {each["config"]["BLOCK"]: each["ms"] is None for each in winner["timings"]}
    assert failed == {64: False, 100: True, 128: False}


@pytest.mark.parametrize("by_variable", [False, True])
def test_an_export_serves_another_machine(launch_device, tmp_path, empty_store, monkeypatch, searches, by_variable):
    path = tmp_path / "winners.json"
    assert main(["export", str(path)]) == 2
    assert [block(launch_device, n) for n in (2000, 300, 600)] == [256, 64, 128]
    assert main(["export", str(path)]) == 0
    assert [winner["key"]["n"] for winner in json.loads(path.read_text())["winners"]] == [300, 600, 2000]
    shutil.rmtree(empty_store)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    if by_variable:
        monkeypatch.setenv("SMARTTUNE_WINNERS", str(path))
    else:
        assert smarttune.load_winners(path) == 3
    assert [block(launch_device, n) for n in (2000, 300, 600)] == [256, 64, 128]
    assert (len(searches), empty_store.exists()) == (3, False)
    assert block(launch_device, 600, configs=blocks(32, 64)) == 64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1,\n "winners": [', "no valid JSON.*line 2"),
        ("[]", "no export of smarttune"),
        ('{"format": 2, "winners": []}', "has format 2"),
        ('{"format": 1, "winners": [{"kernel": "a"}]}', "winner 1: 'source' is missing"),
    ],
)
def test_a_bad_export_is_refused(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(smarttune.TuningError, match=message):
        smarttune.load_winners(tmp_path / "bad.json")


def test_a_space_shows_others_its_winners_or_a_short_list(launch_device):
    assert len(autotuned(double, space=LARGE_SPACE).configs) == 8
    best = doubles(autotuned(space=LARGE_SPACE, policy=lambda bench, configs, *_: (configs[70], {})), launch_device)
    assert autotuned(space=LARGE_SPACE).configs == [best]
