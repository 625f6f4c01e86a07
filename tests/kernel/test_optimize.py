import optuna
import pytest
import triton
import triton.language as tl

import smarttune
from experiments.kernels import PROBLEMS
from tests.kernel.parts import BLOCKS, double, over_n, statuses, tune_double, vectors, with_faults

WIDE = {"BLOCK": [64, 128, 256, 512, 1024, 2048], "num_warps": [1, 2, 4], "num_stages": [1, 2]}


def test_the_result_tells_the_whole_search(device, capfd):
    result = tune_double(vectors(device), space={"BLOCK": [64, 100, 1024], "num_warps": [2, 4]}, top_k=2)

    assert statuses(result) == ["compile_error"] * 2 + ["ok"] * 4
    assert all("power of 2" in trial.error for trial in result.trials if trial.status == "compile_error")
    valid = sorted((trial for trial in result.trials if trial.status == "ok"), key=lambda trial: trial.ms)
    assert all(trial.compile_s > 0 and trial.predicted_compile_s > 0 and trial.registers > 0 for trial in valid)
    assert [trial.final_ms is not None for trial in valid] == [True, True, False, False]
    winner = min(valid[:2], key=lambda trial: trial.final_ms)
    assert result.best_ms == winner.final_ms
    assert result.best_config == triton.Config({"BLOCK": winner.config["BLOCK"]}, num_warps=winner.config["num_warps"])
    assert result.is_gpu_timing == (device == "cuda")
    assert ("no GPU timing" in str(result)) == (device == "cpu")
    assert eval(str(result).splitlines()[1]) == result.best_config
    assert list(result.breakdown) == ["setup", "start", "sampler", "compile", "timing", "finals"]
    assert sorted(trial.user_attrs["status"] for trial in result.study.trials) == statuses(result)
    assert capfd.readouterr() == ("", "")


@triton.jit
def repeats(x, out, n, BLOCK: tl.constexpr, TIMES: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for _ in range(n * 0 + TIMES):
        tl.store(out + at, tl.load(x + at, at < n, volatile=True), at < n)


@pytest.mark.parametrize("timer", ["device", "wall"])
def test_the_config_that_does_least_work_wins(device, timer):
    space = {"BLOCK": [1024], "TIMES": [400, 1, 200] if device == "cuda" else [100, 1, 50]}
    result = smarttune.optimize(repeats, vectors(device), over_n, space=space, timer=timer)
    assert result.best_config.kwargs["TIMES"] == 1


@pytest.mark.parametrize("name", list(PROBLEMS))
@pytest.mark.usefixtures("one_finalist")
def test_the_example_kernels_match_pytorch(device, name):
    problem = PROBLEMS[name]
    launch = problem.launch({"matmul": (48, 40, 72), "attention": (2, 80)}.get(name, (6, 72)), device)
    space = {parameter: values[1:3] for parameter, values in list(problem.space.items())[:2]}
    space |= {"BLOCK_K": [32]} if name == "matmul" else {}
    expected = launch.expectation(problem.kernel)
    result = smarttune.optimize(
        problem.kernel, launch.args, launch.grid, kwargs=launch.fixed, space=space, expected=expected
    )
    assert statuses(result) == ["ok"] * 4


def test_a_list_gives_back_the_users_own_config_and_tries_duplicates_once(device):
    configs = [*with_faults(), triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 64}, maxnreg=32, num_ctas=1)]
    result = tune_double(vectors(device), configs=configs)
    assert statuses(result) == ["ok"] * 4
    assert any(result.best_config is config for config in configs)


def test_launch_options_reach_the_compiler(empty_cache):
    tune_double(
        vectors("cpu"), space={"BLOCK": [1024], "maxnreg": [None, 40], "num_ctas": [1, 2]}, kwargs={"num_warps": 2}
    )
    built = [path.read_text() for path in empty_cache.glob("*/double.ttgir")]
    found = {('"ttg.num-ctas" = 2' in ir, "ttg.maxnreg = 40" in ir, '"ttg.num-warps" = 2' in ir) for ir in built}
    assert found == {(ctas, limited, True) for ctas in (False, True) for limited in (False, True)}


def test_a_large_space_is_searched_inside_its_constraint_and_budget(device):
    def allowed(config):
        return config["BLOCK"] >= 32 * config["num_warps"]

    result = tune_double(vectors(device), space=WIDE, constraint=allowed, max_trials=15, seed=0)
    tried = [trial for trial in result.trials if trial.status != "skipped"]
    assert len({str(trial.config) for trial in tried}) == len(tried) == 15
    assert all(allowed(trial.config) for trial in result.trials)


def test_an_expired_budget_still_gives_a_valid_config():
    result = tune_double(vectors("cpu"), space=WIDE, max_seconds=1e-3)
    assert 1 <= statuses(result).count("ok") < 12


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_users_sampler_proposes():
    space = {"BLOCK": [64, 128, 256, 512], "num_warps": [1, 2, 4]}
    sampler = optuna.samplers.PartialFixedSampler({"num_warps": 2}, optuna.samplers.GridSampler(space, seed=0))
    result = tune_double(vectors("cpu"), space=space, sampler=sampler, max_trials=2)
    assert [trial.config["num_warps"] for trial in result.trials] == [2, 2]
    assert result.study.sampler is sampler


def test_heuristics_keywords_and_an_autotuner_around_the_kernel(device):
    @triton.autotune([triton.Config({"BLOCK": 4096})], key=["n"])
    @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def copy(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.static_assert(EVEN == (BLOCK < 256))  # noqa: SIM300
        tl.store(out + at, tl.load(x + at, at < n), at < n)

    x, out, n = vectors(device, 384)
    result = smarttune.optimize(
        copy, (), over_n, kwargs={"n": n, "out": out, "x": x}, space=BLOCKS, expected={"out": x}
    )
    assert statuses(result) == ["ok"] * 3


def test_a_grid_that_fails_for_one_config_costs_that_config():
    result = smarttune.optimize(double, vectors("cpu"), lambda meta: {64: (4,), 128: (2,)}[meta["BLOCK"]], space=BLOCKS)
    assert [(trial.status, trial.error) for trial in result.trials if trial.error] == [
        ("launch_error", "KeyError: 256")
    ]


def test_with_few_expected_calls_enough_configs_run_to_outvote_a_wrong_one(device, empty_cache):
    # With its workers up, the search has its first times while most configs still wait.
    tune_double(vectors(device, 10), space={"BLOCK": [16]})
    result = tune_double(vectors(device), space={"BLOCK": [256, 512], "num_stages": range(1, 17)}, expected_calls=0.01)
    assert statuses(result).count("ok") >= 3
    assert "expected calls" in str(result)
