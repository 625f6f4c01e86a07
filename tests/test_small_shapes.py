import csv
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from experiments import small_shapes
from experiments.overlap import bias_report
from experiments.overlap.bias_report import ARMS, REFERENCE, Run
from tests.kernel.parts import ROOT

TRUTH = {"a": 1.0, "b": 1.1, "c": 2.0}


def test_the_quick_form(tmp_path):
    command = [sys.executable, ROOT / "experiments" / "small_shapes.py", "--quick", "--out", tmp_path / "new"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "new" / "summary.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["timer"] == "device"]
    assert [(row["case"].split()[0], row["arm"]) for row in rows] == [
        (name, arm) for name in (*small_shapes.QUICK_KERNELS, "matmul") for arm in ARMS
    ]
    assert all(float(row["bias_low"]) < float(row["bias"]) < float(row["bias_high"]) for row in rows)
    assert all(float(row["under_load"]) == 0 for row in rows if row["arm"] in ARMS[:2])
    assert any(float(row["under_load"]) > 0 for row in rows)
    assert (tmp_path / "new" / "small_shapes.png").read_bytes()[:4] == b"\x89PNG"


@pytest.mark.parametrize("name", small_shapes.KERNELS)
def test_every_kernel_has_a_small_case_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    case = small_shapes.make_case(name, small_shapes.SMALL, 1, "cuda" if torch.cuda.is_available() else "cpu")
    result = small_shapes.tune(case, "device", tmp_path, overlap=True)
    assert [trial.status for trial in result.trials] == ["ok"]


def test_a_planted_bias_and_a_wrong_winner_are_found():
    def run(arm, repeat, factor, winner):
        readings = {config: ms * factor for config, ms in TRUTH.items()}
        return Run("case", "device", arm, repeat, 1.0, readings, TRUTH, winner, 0.0)

    runs = [run(arm, repeat, 1.0, "a") for arm in (REFERENCE, *ARMS[:3]) for repeat in range(3)]
    biased = [run(ARMS[3], repeat, 1.1 * 1.01 ** (repeat - 1), "abb"[repeat]) for repeat in range(3)]
    scores = bias_report.score(runs + biased)
    ours = scores[-1]
    assert (ours.bias, ours.bias_low, ours.bias_high) == pytest.approx((0.1, 0.0731, 0.1275), abs=1e-4)
    assert (ours.spearman, ours.regret, ours.worst_regret) == pytest.approx((1, 0.2 / 3, 0.1))
    assert bias_report.misses(scores, "device") == ["case: a bias of +10.0%", "case: a winner 6.7% from the best"]
    assert bias_report.misses([replace(scores[0], bias=-0.2, regret=0.1), ours], "device") == []


def test_a_timer_in_the_caller_reads_every_config_and_checks_it(tmp_path, monkeypatch):
    readings = []

    def timer(call):
        began = time.perf_counter()
        call()
        readings.append(time.perf_counter() - began)
        return readings[-1]

    monkeypatch.setattr(small_shapes, "short_do_bench", timer)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    case = small_shapes.make_case("cross_entropy", 16, 3, "cuda" if torch.cuda.is_available() else "cpu")
    logits = case.launch.args[0].clone()
    result = small_shapes.tune(case, "do_bench", tmp_path, overlap=True)
    assert sorted(trial.ms for trial in result.trials) == sorted(readings[:3])
    assert torch.equal(case.launch.args[0], logits)
    case.launch.expected().add_(1)
    with pytest.raises(Exception, match="3 wrong_result"):
        small_shapes.tune(case, "do_bench", tmp_path, overlap=True)
