"""Sweeps of spaces that are too large to try in full, whose shapes are searched together."""

import gc
import json
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.bench.sandbox import Snapshot
from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.core.trial import Trial
from smarttune.engine.session import SESSION
from smarttune.store.records import Record, record_files
from smarttune.store.winners import stored_winners
from tests.kernel.parts import autotuned, blocks, double, doubled, doubles, over_n, run_script, tune_double, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")
SPACE = {"BLOCK": [256, 512, 1024], "num_warps": [1, 2, 4, 8], "num_stages": [1, 2, 3]}
FUNCTION_SPACE = {"BLOCK": [256, 512, 1024], "unused": range(12)}


@triton.jit
def fill_one_block(out, n, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Only a block of the shape's own size compiles."""
    tl.static_assert(BLOCK == SIZE)
    tl.store(out + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)


def twice(x, *, BLOCK, unused):
    return doubled(x, BLOCK=BLOCK)


@pytest.fixture(autouse=True)
def never_launched():
    """Only a binary's first launch in a process is recorded, and an earlier test has had another store."""
    double.device_caches.clear()


def recorded_configs():
    launches = [launch for path in record_files() for launch in Record.read(path).launches]
    return {(each.arguments["BLOCK"][1], each.options.get("num_warps", 4)) for each in launches}


def as_recorded(result):
    return {(each.config["BLOCK"], each.config["num_warps"]) for row in result.rows for each in row.winners}


def is_launched(winner, config):
    return winner.items() <= config.all_kwargs().items()


def count_of(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


@pytest.mark.filterwarnings("ignore:the output of")
def test_the_function_runs_once_for_each_shape_and_gets_right_results_while_searches_go_on(
    launch_device, empty_cache, searches
):
    def is_allowed(config):
        return config["FAULT"] is None or (config["num_warps"], config["num_stages"]) == (4, 2)

    tuner = autotuned(space=SPACE | {"FAULT": [None, "wrong"]}, constraint=is_allowed)
    x, out, _ = vectors(launch_device, 512)
    calls = []

    def launch(n):
        # Each shape overwrites the tensors that the searches before it were started with.
        x.normal_()
        for _ in range(2):
            tuner[over_n](x[:n], out[:n], n)
            assert torch.equal(out[:n], 2 * x[:n])
        calls.append((n, threading.get_ident(), len(searches)))
        assert n != 384, "this size is cursed"

    trials = count_of(Trial)
    result = smarttune.sweep(launch, [512, 256, 384, 128])
    assert [call[:2] for call in calls] == [(n, threading.get_ident()) for n in (128, 256, 384, 512)]
    assert calls[0][2] == 0
    assert result.failed == [result.rows[2]] and "cursed" in result.rows[2].error
    assert sum(result.breakdown.values()) == pytest.approx(result.seconds, abs=0.5)
    assert len(searches) == 4
    paid_for = Counter(trial.key for each in searches for trial in each.trials if trial.built and not trial.cached)
    assert set(paid_for.values()) == {1}
    assert recorded_configs() == as_recorded(result)
    for row in result.rows:
        (winner,) = row.winners
        assert winner.config["FAULT"] is None
        again = autotuned(space=SPACE | {"FAULT": [None, "wrong"]}, constraint=is_allowed)
        assert is_launched(winner.config, doubles(again, launch_device, row.shape["n"]))
        assert is_launched(winner.config, doubles(tuner, launch_device, row.shape["n"]))
    assert "0 searched, 3 from the store" in str(smarttune.sweep(launch, [512, 256, 384, 128]))
    assert len(searches) == 4
    searches.clear()
    assert count_of(Trial) <= trials


def test_a_kernel_a_function_a_list_and_optimize_at_each_shape(launch_device):
    kernel = autotuned(space=SPACE, max_trials=8)
    listed = autotuned(key=["n", "x"])
    function = smarttune.autotune(space=FUNCTION_SPACE, key=["x"], max_trials=8)(twice)
    expected = torch.empty(300, device=launch_device)

    def launch(n):
        doubles(kernel, launch_device, n)
        doubles(listed, launch_device, n)
        x = vectors(launch_device, n)[0]
        assert torch.equal(function(x), 2 * x)
        expected[:n] = 2 * x
        options = {"space": FUNCTION_SPACE, "expected": {"return": expected[:n]}, "max_trials": 8}
        return {"kernel": twice, "args": (x,), **options}

    result = smarttune.sweep(launch, [100, 200, 300])
    assert [row.error for row in result.rows] == [None] * 3
    for row in result.rows:
        assert sorted(each.kernel for each in row.winners) == ["double", "double", "twice", "twice"]
        assert all(each.searched and 3 <= each.tried <= 8 for each in row.winners)
    assert not any(winner.rejected for winner in stored_winners())


def test_a_tuned_functions_winner_is_recorded_and_its_interim_config_is_not(launch_device):
    function = smarttune.autotune(space=FUNCTION_SPACE, key=["x"], max_trials=9)(twice)
    result = smarttune.sweep(lambda n: function(vectors(launch_device, n)[0]), [128, 256])
    assert recorded_configs() == {(row.winners[0].config["BLOCK"], 4) for row in result.rows}


@pytest.mark.parametrize(("megabytes", "most"), [("0.0001", 0), ("0.005", 2)])
def test_snapshots_stay_within_their_cap(launch_device, monkeypatch, megabytes, most):
    monkeypatch.setenv("SMARTTUNE_SNAPSHOT_MB", megabytes)
    tuner = autotuned(space=SPACE, max_trials=10)
    before = count_of(Snapshot)
    held = []

    def launch(n):
        doubles(tuner, launch_device, n)
        held.append(count_of(Snapshot) - before)

    assert not smarttune.sweep(launch, [256, 272, 288, 304]).failed
    assert min(most, 1) <= max(held) <= most


def test_snapshots_share_a_tensor_until_it_changes(launch_device):
    tuner = autotuned(space=SPACE)
    weights = torch.randn(512, device=launch_device)
    copies = []

    def launch(n):
        if n == 384:
            weights.mul_(3)
        out = torch.empty(n, device=launch_device)
        tuner[over_n](weights, out, n)
        latest = [each for each in gc.get_objects() if type(each) is Snapshot and each.arguments["n"] == n]
        copies.append(latest[0].arguments["x"])

    assert not smarttune.sweep(launch, [128, 256, 384]).failed
    assert copies[0].data_ptr() == copies[1].data_ptr() != copies[2].data_ptr()
    assert torch.equal(3 * copies[0], weights) and torch.equal(copies[2], weights)


def test_shapes_with_one_key_have_one_search_and_wait_gives_its_winner(launch_device, searches):
    tuner = autotuned(space=SPACE, strategy="log")
    launched = {}

    def launch(n):
        doubles(tuner, launch_device, n)
        if n == 512:
            assert smarttune.wait()
            launched[n] = doubles(tuner, launch_device, n)

    rows = smarttune.sweep(launch, [144, 150, 256, 512]).rows
    assert [row.winners[0].searched for row in rows] == [True, False, False, True]
    assert rows[0].winners[0].config == rows[1].winners[0].config == rows[2].winners[0].config
    assert is_launched(rows[3].winners[0].config, launched[512])
    assert len(searches) == 2


def test_a_thread_of_the_function_can_tune_the_key_that_is_being_searched(launch_device):
    def beside(n):
        doubles(autotuned(), launch_device, n)
        tune_double(vectors(launch_device, n), overlap=False)

    def launch(n):
        doubles(autotuned(space=SPACE), launch_device, n)
        thread = threading.Thread(target=beside, args=(n,), daemon=True)
        thread.start()
        thread.join(120)
        assert not thread.is_alive()

    result = smarttune.sweep(launch, [128, 256])
    assert [(row.error, len(row.winners)) for row in result.rows] == [(None, 3)] * 2


def test_a_shape_with_no_valid_config_fails_alone(launch_device):
    def launch(n):
        x, out, _ = vectors(launch_device, n)
        expected = {"out": (3 if n == 256 else 2) * x}
        return {"kernel": double, "args": (x, out, n), "grid": over_n, "space": SPACE, "expected": expected}

    rows = smarttune.sweep(launch, [128, 256, 384]).rows
    assert [row.error is None for row in rows] == [True, False, True]
    assert "no config of double works" in rows[1].error
    assert len(stored_winners()) == 2


def test_ctrl_c_in_the_function_ends_all_searches_and_keeps_their_trials(launch_device, searches):
    tuner = autotuned(space=SPACE)

    def launch(n):
        doubles(tuner, launch_device, n)
        if n == 256 and not searches:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        smarttune.sweep(launch, [128, 256, 384])
    assert not (searches or tuner.cache or SESSION.engine.turns.holders)
    assert len(SESSION.listeners) == 1
    assert not smarttune.sweep(lambda n: doubles(tuner, launch_device, n), [128, 256]).failed
    assert all(any(trial.resumed for trial in each.trials) for each in searches)


def test_shapes_whose_snapshots_a_ruined_context_has_taken_are_tuned_again(launch_device, tmp_path):
    source = f"""
        import sys
        from smarttune.sweeps import one_shape
        from tests.kernel.parts import *

        def launch(n):
            if n == 144 and sys.argv[1] == "cuda":
                torch.zeros(1, device="cuda")[torch.tensor([n], device="cuda")].item()
            elif n == 144:
                one_shape.is_ruined = lambda device: True
                raise RuntimeError("as after a device-side assert")
            doubles(autotuned(space={SPACE}, max_trials=9), sys.argv[1], n)

        print([row.error is None for row in smarttune.sweep(launch, [128, 144, 256]).rows])
    """
    output, _ = run_script(tmp_path, source, launch_device)
    assert output.splitlines()[-1] == "[True, False, True]"
    assert [winner.key["n"] for winner in stored_winners()] == [128, 256]


@pytest.mark.skipif(torch.cuda.is_available(), reason="each device is an interpreter")
def test_two_devices_share_one_planner():
    tuner = autotuned(space=SPACE)
    result = smarttune.sweep(lambda n: doubles(tuner, "cpu", n), range(128, 512, 64), ngpus=2)
    assert [row.error for row in result.rows] == [None] * 6
    assert {row.device for row in result.rows} == {"interpreter 0", "interpreter 1"}
    assert len(stored_winners()) == 6
    SESSION.pool.close()


@pytest.mark.parametrize("options", [{"space": SPACE}, {"configs": blocks(64, 256, 1024)}], ids=["space", "list"])
def test_max_configs_limits_the_stored_winners_until_a_sweep_without_it(launch_device, options):
    def launch(n):
        doubles(autotuned(**options), launch_device, n)

    shapes = [16, 64, 2048]
    result = smarttune.sweep(launch, shapes, max_configs=1)
    (limit,) = result.limits
    assert not result.failed and "double uses 1 config, which costs" in str(result)
    assert [row.winners[0].config for row in result.rows] == [limit.configs[0]] * 3
    assert [winner.config for winner in stored_winners()] == [limit.configs[0]] * 3
    assert recorded_configs() == as_recorded(result)
    slowdowns = [each.ms / min(each.timings.values()) for each in stored_winners()]
    assert (limit.mean_slowdown, limit.worst_slowdown) == pytest.approx((sum(slowdowns) / 3, max(slowdowns)))
    assert is_launched(limit.configs[0], doubles(autotuned(**options), launch_device, 16))
    was_limited = [winner.is_limited for winner in stored_winners()]
    assert [row.winners[0].searched for row in smarttune.sweep(launch, shapes).rows] == was_limited
    assert not any(winner.is_limited for winner in stored_winners())


def test_max_configs_says_which_shapes_no_choice_can_serve(launch_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("picky.py").write_text(
        f"from {__name__} import *\n"
        "def launch(n, device):\n"
        "    tuner = autotuned(fill_one_block, configs=blocks(64, 128))\n"
        "    tuner[(1,)](torch.zeros(n, device=device), n, SIZE=triton.next_power_of_2(n))\n"
    )
    Path("shapes.csv").write_text("n\n48\n64\n128\n")
    command = ["sweep", "picky:launch", "shapes.csv", "--json", "--max-configs"]
    assert main([*command, "1"]) == 1
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["winners"][0]["config"]["BLOCK"] for row in rows] == [64, 64, 128]
    assert [bool(row["error"]) for row in rows] == [False, False, True]
    assert main([*command, "2"]) == 0
    (limit,) = json.loads(capsys.readouterr().out)["limits"]
    assert (len(limit["configs"]), limit["worst_slowdown"]) == (2, 1.0)
    for arguments, message in [(["0"], "at least 1"), (["2", "--check"], "cannot take --max-configs")]:
        assert main([*command, *arguments]) == 2
        assert message in capsys.readouterr().err


def test_max_configs_with_optimize(launch_device):
    def launch(n):
        return {"kernel": double, "args": vectors(launch_device, n), "grid": over_n, "space": {"BLOCK": [16, 2048]}}

    result = smarttune.sweep(launch, [16, 4096], max_configs=1)
    assert not result.failed
    assert len({config_key(winner.config) for winner in stored_winners()}) == 1
