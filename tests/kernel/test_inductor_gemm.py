"""Matrix products under `install(inductor=True)` and max-autotune, with Inductor's real lowering and scheduler."""

import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import scheduler
from torch._inductor.utils import run_and_get_code

import smarttune
from smarttune.cli import main
from smarttune.integrations import gemm, gemm_hooks
from smarttune.store.winners import stored_winners
from tests.kernel.inductor_on_cpu import forget_compilations, forget_inductors_cache

CONTRACT = pytest.mark.contract
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:TypedStorage"),
    pytest.mark.usefixtures("small_space"),
]


@pytest.fixture
def small_space(inductor_device, monkeypatch, configure):
    configure("max_autotune_gemm_backends", "ATEN,TRITON")
    monkeypatch.setattr(gemm, "WARPS", (2, 4))
    monkeypatch.setattr(gemm, "STAGES", (2,))
    monkeypatch.setattr(gemm, "LADDER", ((64, 64, 64, 4, 2), (16, 32, 64, 4, 2), (16, 16, 32, 2, 2)))
    monkeypatch.setattr(gemm, "PROBES", 2)
    monkeypatch.setattr(gemm, "CLIMBING_MS", 0.0)


@pytest.fixture
def random(inductor_device):
    return lambda *shape: torch.randn(shape, device=inductor_device).half()


@pytest.fixture
def aten_takes(monkeypatch):
    """Makes ATen seem to take so many milliseconds, and a fusion seem to save nothing."""

    def pretend(ms):
        time = gemm._Product.time
        monkeypatch.setattr(gemm._Product, "time", lambda *args: [*time(*args)[:-1], ms])
        monkeypatch.setattr(gemm, "fusion_saves_ms", lambda _: 0.0)

    return pretend


def run(function, *args, **options):
    """Compile as a new process would, check the result, and give the generated code."""
    forget_compilations()
    compiled = torch.compile(function, options={"max_autotune": True}, **options)
    result, (code,) = run_and_get_code(compiled, *args)
    torch.testing.assert_close(result, function(*args), rtol=1e-2, atol=5e-2)
    return code


def tiles_in(code):
    return {name: int(value) for name, value in re.findall(r"(BLOCK_[MNK]) : tl.constexpr = (\d+)", code)}


def inductor_has_timed():
    return counters["inductor"]["select_algorithm_autotune"] > 0


@pytest.mark.contract
def test_the_winner_is_fused_with_its_epilogue_and_serves_another_graph_from_the_store(
    random, results, aten_takes, monkeypatch, tmp_path, capsys
):
    aten_takes(1e6)
    # The epilogue seems slow by itself, so that noise cannot decide against the fusion.
    monkeypatch.setattr(scheduler.Scheduler, "benchmark_fused_nodes", lambda *_: (1e6, ""))
    x, w = random(32, 64), random(64, 32)
    with smarttune.install(inductor=True) as installation:
        code = run(lambda x, w: torch.relu(x @ w), x, w)
        assert not inductor_has_timed()
        (winner,) = stored_winners()
        assert tiles_in(code).items() <= winner.config.items() and len(tiles_in(code)) == 3
        assert "extern_kernels.mm(" not in code and code.count(".run(") == 1
        assert len(results[-1].trials) > gemm.PROBES
        assert re.search(r"inductor_mm with batch=1, M=32, N=32, K=64: \S+x over ATen", str(installation))
        results.clear()
        forget_inductors_cache(monkeypatch, tmp_path)
        assert tiles_in(run(lambda x, w: (x @ w).sigmoid(), x, w)) == tiles_in(code)
    assert (results, "1 searched, 1 from the store" in str(installation)) == ([], True)
    assert main(["show"]) == 0 and "inductor_mm" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "winners.json")]) == 0
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "elsewhere"))
    smarttune.load_winners(tmp_path / "winners.json")
    with smarttune.install("strict", inductor=True):
        assert tiles_in(run(torch.mm, x, w)) == tiles_in(code)


@pytest.mark.contract
def test_where_aten_is_far_ahead_only_a_few_configs_are_tried_and_no_fusion_is_timed(
    random, results, aten_takes, monkeypatch
):
    def layers(x, w, v, u):
        return torch.relu(torch.relu(torch.relu(torch.relu(x) @ w) @ v) @ u)

    aten_takes(1e-6)
    monkeypatch.delattr(scheduler.Scheduler, "benchmark_fused_nodes")
    with smarttune.install(inductor=True):
        code = run(layers, random(32, 64) / 8, random(64, 64) / 8, random(64, 64) / 8, random(64, 32))
    assert (code.count("extern_kernels.mm("), tiles_in(code)) == (3, {})
    assert [len(result.trials) for result in results] == [gemm.PROBES] * 2


@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        pytest.param(
            "addmm", lambda b, x, w: b.addmm(x, w, beta=0.5, alpha=2), [(24,), (20, 64), (64, 24)], marks=CONTRACT
        ),
        # The newest Triton's interpreter cannot run this template.
        ("bmm", lambda x, w: x @ w.mT, [(2, 16, 64), (2, 32, 64)]),
        pytest.param("mm", lambda x, w: x[1:] @ w, [(18, 40), (40, 24)], marks=CONTRACT),
        ("mm", lambda x: x @ x.T, [(16, 64)]),
    ],
    ids=["addmm", "bmm", "an offset and an odd length", "one input twice"],
)
def test_each_kind_of_product_is_checked_against_aten(random, results, aten_takes, name, function, shapes):
    aten_takes(1e6)
    with smarttune.install(inductor=True) as installation:
        code = run(function, *(random(*shape) for shape in shapes))
    assert (installation.kernels, installation.left_to_inductor) == ([f"inductor_{name}"], [])
    assert {str(trial.status) for trial in results[-1].trials} <= {"ok", "skipped", "compile_timeout"}
    assert tiles_in(code) and not inductor_has_timed()


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_scaled_product(random, results, aten_takes, by_rows):
    x, w = random(32, 256).to(torch.float8_e4m3fn), random(64, 256).to(torch.float8_e4m3fn)
    if not x.is_cuda:
        pytest.skip("the interpreter has no 8-bit floats")
    scales = [random(*shape).float().abs() / 16 for shape in ([(32, 1), (1, 64)] if by_rows else [(), ()])]
    aten_takes(1e6)
    with smarttune.install(inductor=True) as installation:
        code = run(lambda x, w, *scales: torch._scaled_mm(x, w.T, *scales, out_dtype=torch.bfloat16), x, w, *scales)
    assert (installation.kernels, installation.left_to_inductor) == (["inductor_scaled_mm"], [])
    assert tiles_in(code)


def test_nothing_more_is_tried_once_the_largest_tile_is_the_best(random, results, aten_takes, monkeypatch):
    monkeypatch.setattr(gemm, "LADDER", gemm.LADDER[:1])
    aten_takes(1e6)
    with smarttune.install(inductor=True):
        code = run(torch.mm, random(64, 64), random(64, 64))
    assert ([len(result.trials) for result in results], tiles_in(code)["BLOCK_M"]) == ([1], 64)


def test_with_dynamic_shapes_one_winner_serves_other_sizes(random, results, aten_takes):
    aten_takes(1e6)
    forget_compilations()
    compiled = torch.compile(lambda x, w: x @ w, dynamic=True, options={"max_autotune": True})
    with smarttune.install(inductor=True) as installation:
        for m, k in ((24, 64), (37, 50)):
            x, w = random(m, k), random(k, 16)
            torch.testing.assert_close(compiled(x, w), x @ w, rtol=1e-2, atol=5e-2)
    assert (installation.searches, counters["stats"]["unique_graphs"]) == (1, 1)


def test_a_config_with_another_output_than_atens_cannot_win(random, results, aten_takes, monkeypatch):
    monkeypatch.setattr(gemm, "PROBES", 3)
    grid = gemm_hooks.Gemm.grid
    monkeypatch.setattr(gemm_hooks.Gemm, "grid", lambda *args: grid(*args) if args[2]["BLOCK_M"] == 32 else (1, 1, 1))
    aten_takes(1e6)
    with smarttune.install(inductor=True), pytest.warns(smarttune.TuningWarning, match="not as expected"):
        code = run(torch.mm, random(32, 64), random(64, 32))
    assert tiles_in(code)["BLOCK_M"] == 32


def test_if_every_config_is_wrong_aten_is_taken(random, aten_takes, monkeypatch):
    monkeypatch.setattr(gemm_hooks.Gemm, "grid", lambda *_: (1, 1, 1))
    aten_takes(1e6)
    with smarttune.install(inductor=True), pytest.warns(smarttune.TuningWarning, match="inductor_mm is left to ATen"):
        code = run(torch.mm, random(128, 64), random(64, 256))
    assert (tiles_in(code), inductor_has_timed(), stored_winners()) == ({}, False, [])


@pytest.mark.contract
def test_frozen_mode_times_nothing_and_no_cached_graph_hides_a_later_winner(random, results, aten_takes):
    aten_takes(1e6)
    args = random(16, 64), random(64, 16)
    found = []
    for mode in ("frozen", "tune", "tune", "frozen", "frozen", "retune"):
        results.clear()
        with smarttune.install(mode, inductor=True):
            has_triton = bool(tiles_in(run(torch.mm, *args)))
        found.append((has_triton, bool(results), counters["inductor"]["fxgraph_cache_hit"], inductor_has_timed()))
    assert found == [
        (False, False, 0, False),
        (True, True, 0, False),
        (True, False, 1, False),
        (True, False, 0, False),
        (True, False, 1, False),
        (True, True, 0, False),
    ]


@pytest.mark.parametrize("reason", ["ATen is not among its backends", "there is no room"])
def test_what_cannot_be_searched_goes_to_inductor_with_the_reason(random, configure, monkeypatch, reason):
    if "ATen" in reason:
        configure("max_autotune_gemm_backends", "TRITON")
    else:
        monkeypatch.setattr("smarttune.bench.machine.Machine.lack_of_room", lambda *_, **__: reason)
    configure("test_configs.max_mm_configs", 2)
    with (
        smarttune.install(inductor=True) as installation,
        pytest.warns(smarttune.TuningWarning, match=reason) as caught,
    ):
        run(torch.mm, random(32, 128), random(128, 32))
    assert sum(each.category is smarttune.TuningWarning for each in caught) == 1
    assert inductor_has_timed() and installation.left_to_inductor


def test_a_product_that_takes_little_of_its_graphs_time_gets_one_round(random, results, aten_takes, monkeypatch):
    monkeypatch.setattr(gemm, "CLIMBING_MS", 1e6)
    aten_takes(1e6)
    with smarttune.install(inductor=True):
        code = run(torch.mm, random(32, 64), random(64, 32))
    assert [len(result.trials) for result in results] == [gemm.PROBES] and tiles_in(code)


@pytest.mark.contract
def test_inductors_exhaustive_switch_gives_a_thorough_search_once(
    random, results, aten_takes, configure, monkeypatch, tmp_path
):
    aten_takes(1e-6)
    args = random(16, 32), random(32, 16)
    found = []
    for wanted in ("DEFAULT", "EXHAUSTIVE", "EXHAUSTIVE", "DEFAULT"):
        configure("max_autotune_gemm_search_space", wanted)
        forget_inductors_cache(monkeypatch, tmp_path)
        with smarttune.install(inductor=True):
            run(torch.mm, *args)
        found.append((len(results), *(winner.effort for winner in stored_winners())))
    assert found == [(1, "default"), *[(2, "thorough")] * 3]
    assert len(results[1].trials) > len(results[0].trials)
