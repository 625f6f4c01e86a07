"""Background mode: a call launches at once, and its search goes on behind it."""

import gc
import logging
import threading
import types
import weakref

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.dispatch.searching import search
from smarttune.engine import background
from smarttune.engine.session import SESSION
from smarttune.store.winners import stored_winners
from tests.kernel.parts import autotuned, block_of_n, blocks, double, doubled, doubles, over_n, vectors, with_faults


class Gate:
    """A gate that holds every search up until it is opened, and notes their order."""

    def __init__(self):
        self.opened, self.sizes = threading.Event(), []
        self.opened.set()

    def __call__(self, job, lookup, options):
        self.sizes.append(lookup.key.key["n"])
        while not self.opened.is_set():
            yield 0.01
        return (yield from search(job, lookup, options))


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    monkeypatch.setattr("smarttune.dispatch.searching.search", gate)
    yield gate
    gate.opened.set()


def behind(**options):
    return autotuned(mode="background", **options)


def warmed(gate, device, **options):
    """A tuner that has a winner at one key, and whose further searches wait for the gate."""
    tuner = behind(**options)
    doubles(tuner, device, 256)
    assert smarttune.wait(60)
    gate.opened.clear()
    gate.sizes.clear()
    return tuner


def tuned_sizes():
    return sorted(winner.key["n"] for winner in stored_winners())


def test_a_new_key_launches_a_guess_and_a_later_call_the_winner(launch_device, gate, caplog):
    tuner = warmed(gate, launch_device, policy=block_of_n)
    with caplog.at_level(logging.INFO, "smarttune"):
        guess = doubles(tuner, launch_device, 1024)
    assert "a guess from the stored key (n=256" in caplog.text
    assert "it is tuned in the background" in caplog.text
    assert (smarttune.wait(0), smarttune.wait(0.05), tuned_sizes()) == (False, False, [256])
    assert doubles(tuner, launch_device, 1024) is guess
    gate.opened.set()
    assert smarttune.wait()
    assert (doubles(tuner, launch_device, 1024).kwargs, tuned_sizes()) == ({"BLOCK": 256}, [256, 1024])
    assert (len(tuner.cache), gate.sizes) == (2, [1024])


def test_a_winner_does_not_replace_what_the_user_has_put_into_the_cache(launch_device, gate):
    tuner, own = warmed(gate, launch_device), triton.Config({"BLOCK": 32})
    doubles(tuner, launch_device, 1024)
    tuner.cache[1024, "torch.float32", "torch.float32"] = own
    gate.opened.set()
    assert smarttune.wait()
    assert doubles(tuner, launch_device, 1024) is own


@pytest.mark.parametrize("calls_meanwhile", [False, True])
def test_a_list_that_is_replaced_during_a_search_is_launched_no_more(launch_device, gate, calls_meanwhile):
    tuner = warmed(gate, launch_device)
    doubles(tuner, launch_device, 1024)
    tuner.configs = blocks(16, 32)
    gate.opened.set()
    if calls_meanwhile:
        assert doubles(tuner, launch_device, 1024) in blocks(16, 32)
    assert smarttune.wait()
    assert doubles(tuner, launch_device, 1024) in blocks(16, 32)


def test_the_first_call_waits_only_for_the_first_usable_config(launch_device, monkeypatch):
    monkeypatch.setattr("smarttune.engine.scheduler.MIN_OUTLIER_SECONDS", 1.0)
    monkeypatch.setattr("smarttune.engine.scheduler.OUTLIER_FACTOR", 0.0)
    monkeypatch.setenv("SMARTTUNE_MODE", "background")
    slow = triton.Config({"BLOCK": 2048, "FAULT": "endless"})
    crashing = triton.Config({"BLOCK": 16, "FAULT": "overruns"})
    assert doubles(autotuned(configs=[slow, crashing, *blocks(64)]), launch_device).kwargs == {"BLOCK": 64}
    assert not smarttune.wait(0)
    # The compilation that never ends has one of the two workers. A new caller does not queue behind it.
    other = autotuned(configs=[slow, *blocks(128)], key=[])
    assert doubles(other, launch_device, dtype=torch.float16).kwargs == {"BLOCK": 128}
    assert smarttune.optimize(double, vectors(launch_device, 300), over_n, configs=blocks(64, 128)).best_ms > 0
    assert not smarttune.wait(0)


def test_the_cheapest_config_does_not_win_the_race_with_a_wrong_output(launch_device):
    wrong = triton.Config({"BLOCK": 16, "FAULT": "wrong"})
    tuner = behind(configs=[wrong, *blocks()], expected=lambda x: {"out": 2 * x})
    assert "FAULT" not in doubles(tuner, launch_device, 200).kwargs


def test_with_no_usable_config_the_first_call_raises_and_launches_nothing(launch_device):
    x, out, n = vectors(launch_device, 200)
    before = out.clone()
    with pytest.raises(smarttune.TuningError, match="no config of double works"):
        behind(expected=lambda x: {"out": 3 * x})[over_n](x, out, n)
    assert torch.equal(out, before)
    assert smarttune.wait(10)


def test_the_caller_may_change_and_free_all_that_it_has_passed(launch_device, gate, searches):
    tuner, state = warmed(gate, launch_device), types.SimpleNamespace(n=1000)
    x, out, _ = vectors(launch_device, 1000)
    tuner[lambda meta, x=x: (triton.cdiv(min(state.n, len(x)), meta["BLOCK"]),)](x, out, 1000)
    state.n, alive = 1, weakref.ref(x)
    out.fill_(7)
    del x
    assert alive() is None
    gate.opened.set()
    assert smarttune.wait()
    assert {trial.config["BLOCK"]: trial.grid[0] for trial in searches[-1].trials} == {64: 16, 128: 8, 256: 4}
    assert torch.equal(out, torch.full_like(out, 7))


@triton.jit
def add_by_table(x, out, starts, n, BLOCK: tl.constexpr):
    at = tl.load(starts + tl.program_id(0)) + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + 2 * tl.load(x + at, at < n), at < n)


def test_callbacks_that_name_the_callers_tensors_reach_only_copies(launch_device, gate, searches):
    starts = torch.zeros(16, dtype=torch.int32, device=launch_device)
    configs = [triton.Config({"BLOCK": size}, pre_hook=lambda _: starts.zero_()) for size in (64, 128, 256)]
    tuner = autotuned(add_by_table, configs=configs, mode="background", reset_to_zero=["out"])

    def grid(meta):
        tiles = n // meta["BLOCK"]
        starts[:tiles] = torch.arange(tiles, device=launch_device) * meta["BLOCK"]
        return (tiles,)

    for size in (256, 1024):
        assert smarttune.wait()
        (gate.opened.set if size == 256 else gate.opened.clear)()
        x, out, n = vectors(launch_device, size)
        tuner[grid](x, out, starts, n)
    n = 0
    starts.fill_(-1)
    gate.opened.set()
    assert smarttune.wait()
    assert [trial.status for trial in searches[-1].trials] == ["ok"] * 3
    assert starts.eq(-1).all()
    # `reset_to_zero` is for a key's first call, and not for the first call of its winner.
    n = 1024
    tuner[grid](x, out, starts, n)
    assert torch.equal(out, 4 * x)


@triton.jit
def double_by_address(table, n, BLOCK: tl.constexpr):
    x, out = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def test_a_snapshot_follows_a_table_of_addresses(launch_device, gate, searches):
    gate.opened.clear()
    tuner = behind(kernel=double_by_address, baseline={"BLOCK": 64})
    # The system takes memory of this size back when it is freed.
    x, out, _ = vectors(launch_device, 1 << 18)
    tuner[over_n](torch.tensor([x.data_ptr(), out.data_ptr()], device=launch_device), 300)
    assert torch.equal(out[:300], 2 * x[:300])
    del x, out
    gc.collect()
    gate.opened.set()
    assert smarttune.wait()
    assert [trial.status for trial in searches[0].trials] == ["ok"] * 3


def test_past_the_cap_a_key_is_tuned_at_a_later_call(launch_device, gate, monkeypatch):
    tuner = warmed(gate, launch_device)
    monkeypatch.setenv("SMARTTUNE_SNAPSHOT_MB", "0.01")
    for n in (1000, 1008):
        doubles(tuner, launch_device, n)
    with pytest.warns(smarttune.TuningWarning, match="SMARTTUNE_SNAPSHOT_MB is 0.010"):
        doubles(tuner, launch_device, 2000)
    gate.opened.set()
    assert smarttune.wait()
    assert tuned_sizes() == [256, 1000]
    for n in (1008, 2000):
        doubles(tuner, launch_device, n)
    assert smarttune.wait()
    assert tuned_sizes() == [256, 1000, 1008]


def test_without_a_snapshot_the_first_config_still_has_a_trial(launch_device, monkeypatch):
    monkeypatch.setenv("SMARTTUNE_SNAPSHOT_MB", "0")
    tuner = behind(configs=[triton.Config({"BLOCK": 16, "FAULT": "overruns"}), *blocks()])
    with pytest.warns(smarttune.TuningWarning, match="double is not tuned for"):
        assert "FAULT" not in doubles(tuner, launch_device, 200).kwargs
    assert smarttune.wait(10)


def test_the_most_called_keys_go_first_and_displace_others(launch_device, gate, monkeypatch):
    monkeypatch.setattr(background, "MAX_KEYS", 4)
    monkeypatch.setattr(background, "MAX_RUNNING", 1)
    tuner = warmed(gate, launch_device)
    for n, calls in {16: 1, 32: 1, 48: 2, 64: 5, 80: 4, 96: 1}.items():
        for _ in range(calls):
            doubles(tuner, launch_device, n)
    gate.opened.set()
    assert smarttune.wait()
    assert gate.sizes == [16, 64, 80, 48]


def test_a_failed_search_warns_once_and_leaves_the_guess(launch_device):
    calls = []

    def policy(bench, configs, args, kwargs):
        calls.append(args[2])
        raise KeyError("a bug in the policy")

    tuner = behind(baseline={"BLOCK": 128}, policy=policy)
    with pytest.warns(smarttune.TuningWarning, match="has failed, so it keeps its guess") as warned:
        for n in (100, 200, 100, 200):
            assert doubles(tuner, launch_device, n).kwargs == {"BLOCK": 128}
            assert smarttune.wait()
    assert (len(warned), calls, stored_winners()) == (1, [100, 200], [])


@triton.jit
def double_whole_blocks(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n // BLOCK * BLOCK)


@pytest.mark.filterwarnings("ignore:.* cannot win")
def test_a_guess_that_fails_its_trial_is_replaced_with_a_warning(launch_device):
    doubles(autotuned(double_whole_blocks, configs=blocks(256, 512)), launch_device, 1024)
    tuner = behind(kernel=double_whole_blocks, configs=blocks(16, 32, 64, 256))
    with pytest.warns(smarttune.TuningWarning, match="BLOCK=256.* failed its trial .* results may be wrong"):
        tuner[over_n](*vectors(launch_device, 1088))
        assert smarttune.wait()
    assert doubles(tuner, launch_device, 1088).kwargs != {"BLOCK": 256}


def test_an_empty_launch_starts_no_search(launch_device):
    tuner = behind(key=[])
    doubles(tuner, launch_device, 0)
    assert (smarttune.wait(0), tuner.cache) == (True, {})
    doubles(tuner, launch_device, 100)
    assert smarttune.wait()
    assert len(stored_winners()) == 1


def test_a_function_is_tuned_on_a_snapshot(launch_device, searches):
    tuner = smarttune.autotune(space={"BLOCK": [64, 128, 256]}, key=["x"], mode="background")(doubled)
    for n in (200, 400):
        x = torch.randn(n, device=launch_device)
        assert torch.equal(tuner(x), 2 * x)
        alive = weakref.ref(x)
        del x
        assert alive() is None
    assert smarttune.wait()
    assert [[trial.status for trial in result.trials] for result in searches] == [["ok"] * 3] * 2
    assert len(tuner.cache) == 2


def test_install_takes_a_mode_for_tuners_and_plain_launches(launch_device, monkeypatch):
    monkeypatch.setattr("smarttune.engine.scheduler.MIN_OUTLIER_SECONDS", 1.0)
    monkeypatch.setattr("smarttune.engine.scheduler.OUTLIER_FACTOR", 0.0)
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    tuner = triton.autotune([*blocks(64), with_faults("endless")[-1]], ["n"])(double)
    with smarttune.install("background", plain=True) as installation, monkeypatch.context() as patch:
        # A search that nobody waits for rests, so that neither ends before the report.
        patch.setattr(SESSION.engine, "_rest_seconds", lambda: 0.05)
        x, out, n = vectors(launch_device, 100)
        double_whole_blocks[over_n](x, out, n, BLOCK=4)
        assert doubles(tuner, launch_device, 100).kwargs == {"BLOCK": 64}
        assert "2 kernels: 0 searched, 0 from the store, 2 still to be tuned in the background" in str(installation)
    with pytest.warns(smarttune.TuningWarning, match="SMARTTUNE_MODE is frozen"):
        doubles(autotuned(), launch_device)


def test_the_decorator_takes_a_budget_and_a_timer(launch_device, searches):
    sizes = blocks(16, 32, 64, 128, 256)
    for options, tried in (
        ({"max_trials": 3}, [3]),
        ({"max_trials": 3}, [3]),
        ({}, [3, 5]),
        ({"max_seconds": 9}, [3, 5]),
    ):
        doubles(autotuned(configs=sizes, **options), launch_device, 100)
        assert [sum(trial.status == "ok" for trial in result.trials) for result in searches] == tried
    doubles(autotuned(timer="wall"), launch_device, 100)
    assert sorted({winner.timer for winner in stored_winners()}) == ["device", "wall"]


def test_bad_input(monkeypatch):
    for name, value in {"mode": "later", "max_seconds": 0, "max_trials": 1.5, "timer": "cpu"}.items():
        with pytest.raises(smarttune.TuningError, match=f"{name} must be"):
            autotuned(**{name: value})
    with pytest.raises(smarttune.TuningError, match="mode must be one of"):
        smarttune.install({"double": False})
    for timeout in (-1, "1", float("nan"), True):
        with pytest.raises(smarttune.TuningError, match="timeout must be"):
            smarttune.wait(timeout)
    assert smarttune.wait(float("inf"))
    monkeypatch.setenv("SMARTTUNE_SNAPSHOT_MB", "2 GB")
    with pytest.raises(smarttune.TuningError, match="SMARTTUNE_SNAPSHOT_MB must be"):
        doubles(behind(), "cuda" if torch.cuda.is_available() else "cpu")
