"""`install(inductor=True)`, under the real torch.compile."""

import functools
import itertools
import types

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import smarttune
from smarttune.bench.machine import Machine
from smarttune.core.trial import Status
from smarttune.engine.session import SESSION
from smarttune.integrations import inductor, inductor_hooks
from smarttune.integrations.takeover import hooked, trial_to_keep
from tests.kernel.inductor_on_cpu import forget_compilations, wait_for_compiling_ahead
from tests.kernel.parts import run_script

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture
def x(inductor_device, monkeypatch):
    # The interpreter is slow with small blocks.
    monkeypatch.setattr(inductor, "STEPS", 1 if inductor_device == "cpu" else inductor.STEPS)
    return torch.randn((4, 2048) if inductor_device == "cpu" else (512, 4096), device=inductor_device)


def compiled(function, descends=True):
    forget_compilations()
    return torch.compile(function, options={"coordinate_descent_tuning": descends})


def descent_has_run():
    return counters["inductor"]["coordesc_tuning_bench"] > 0


def twice(x):
    return 2 * x


@pytest.mark.contract
def test_a_search_replaces_the_descent_and_inductors_cache_keeps_its_winner(x, results, monkeypatch, empty_store):
    def step(x):
        x += 1
        return (x * x).sum(1)

    launched, run = [], CachingAutotuner.run

    def watched(autotuner, *args, **kwargs):
        run(autotuner, *args, **kwargs)
        launched.append(autotuner.launchers[0].config.all_kwargs())

    monkeypatch.setattr(CachingAutotuner, "run", watched)
    monkeypatch.delattr("smarttune.workers.process.Spawner.fork_caller")
    expected = x.clone()
    with smarttune.install(inductor=True) as installation:
        for is_new_process in (True, False, True):
            if is_new_process:
                function = compiled(step)
            torch.testing.assert_close(function(x), step(expected), rtol=1e-4, atol=0)
            assert torch.equal(x, expected)
            assert not descent_has_run()
    (result,) = results
    assert result.trials[0].config.items() <= launched.pop(0).items()
    assert [result.best_config.kwargs.items() <= each.items() for each in launched] == [True, True]
    assert {each["num_warps"] for each in launched} == {result.best_config.num_warps}
    assert sum(trial.status == "ok" for trial in result.trials) > 4
    assert (installation.searches, installation.kernels[0][:10]) == (1, "triton_red")
    assert not list(empty_store.rglob("*.journal"))


@pytest.mark.parametrize("may_gain", [False, True])
@pytest.mark.parametrize("has_several", [False, True])
@pytest.mark.contract
def test_a_cached_graph_finds_its_winner_even_if_that_is_inductors_only_config(
    x, results, monkeypatch, configure, may_gain, has_several
):
    configure("triton.autotune_pointwise", has_several)
    for name in () if may_gain else ("LEAST_GAIN", "LEAST_GAIN_ON_HOST"):
        monkeypatch.setattr(f"smarttune.engine.search_run.{name}", 1.0)
    with smarttune.install(inductor=True):
        for _ in range(2):
            assert torch.equal(compiled(twice)(x), 2 * x)
    assert counters["inductor"]["triton_bundler_load_static_autotuner"] == 1
    assert (len(results), descent_has_run()) == (1, False)


@pytest.mark.contract
def test_the_baseline_is_inductors_own_binary_and_its_neighbours_are_compiled_ahead(
    x, results, monkeypatch, configure, empty_cache
):
    # Inductor's own workers may have another ptxas than this process, and so other keys in Triton's cache.
    configure("compile_threads", 1)
    finish = inductor._Graph.finish
    monkeypatch.setattr(inductor._Graph, "finish", lambda graph: (wait_for_compiling_ahead(), finish(graph)))
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(twice)(x), 2 * x)
    first = results[0].trials[:5]
    assert [(trial.is_baseline, trial.cached) for trial in first] == [(True, True)] + [(False, True)] * 4


def test_workers_start_before_a_new_graphs_kernels_are_compiled_and_only_if_a_search_may_follow(x, monkeypatch):
    def started_before_compiling(mode, function, descends=True):
        events.clear()
        with smarttune.install(mode, inductor=True):
            assert torch.equal(compiled(function, descends)(x[0, :100]), function(x[0, :100]))
        return {event.split()[0] for event in itertools.takewhile(bool, events)}

    events, start_early = [], SESSION.engine.start_early
    monkeypatch.setattr(SESSION.engine, "start_early", lambda role: (events.append(role.name), start_early(role)))
    monkeypatch.setattr(inductor, "compile_ahead", lambda *_: events.append(None))
    assert started_before_compiling("tune", twice) == {"compile", "timing"}
    # The graph is now in Inductor's cache.
    assert not started_before_compiling("tune", twice)
    assert not started_before_compiling("frozen", torch.neg)
    assert not started_before_compiling("tune", torch.neg, descends=False)


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.contract
def test_a_graphs_kernels_are_searched_together_on_snapshots_if_those_fit(x, results, monkeypatch, has_room):
    def step(x, y):
        x += 1
        y *= 2

    def submit(*args):
        submitted_after.append(len(results))
        return real_submit(*args)

    submitted_after, real_submit = [], SESSION.submit
    monkeypatch.setattr(SESSION, "submit", submit)
    monkeypatch.setenv("SMARTTUNE_SNAPSHOT_MB", "100" if has_room else "0")
    ours = x, torch.cat([x, x])
    expected = [each.clone() for each in ours]
    with smarttune.install(inductor=True):
        function = compiled(step)
        for _ in range(2):
            function(*ours)
            step(*expected)
            assert all(map(torch.equal, ours, expected))
    assert submitted_after == ([0, 0] if has_room else [0, 1])
    assert (len(results), descent_has_run()) == (2, False)


@pytest.mark.contract
def test_snapshots_are_given_up_in_the_middle_of_a_graph_once_memory_gets_scarce(x, results, monkeypatch):
    def layers(x, w):
        for _ in range(3):
            x = x.relu() @ w
        return x

    def run(autotuner, *args, **kwargs):
        inductors_run(autotuner, *args, **kwargs)
        searched.append(len(results))

    searched, inductors_run = [], CachingAutotuner.run
    monkeypatch.setattr(CachingAutotuner, "run", run)
    monkeypatch.setattr(Machine, "is_crowded", lambda _: len(searched) >= 3)
    w = torch.randn(x.shape[1], x.shape[1], device=x.device) / 64
    with smarttune.install(inductor=True):
        compiled(lambda x: layers(x @ w, w).relu() @ w)(x)
    assert searched == [0, 0, 0, 1]


def test_inductors_own_configs_are_tried_by_the_search_and_not_timed_by_inductor(x, results, configure, monkeypatch):
    def precompile(autotuner, *args, **kwargs):
        inductors_precompile(autotuner, *args, **kwargs)
        own.extend((each.config.kwargs["XBLOCK"], each.config.num_warps) for each in autotuner.launchers)

    own, inductors_precompile = [], CachingAutotuner.precompile
    monkeypatch.setattr(CachingAutotuner, "precompile", precompile)
    monkeypatch.delattr(CachingAutotuner, "benchmark_all_configs")
    configure("max_autotune_pointwise", True)
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(twice)(x), 2 * x)
    tried = {(trial.config["XBLOCK"], trial.config["num_warps"]) for trial in results[0].trials if trial.ms}
    assert len(set(own)) > 1 and set(own) <= tried


def test_a_doubted_winner_gives_way_to_the_compilers_own_config_unless_that_has_failed():
    own, fastest = (types.SimpleNamespace(is_baseline=is_own, status=Status.OK) for is_own in (True, False))
    assert [trial_to_keep([own, fastest], fastest, doubt) for doubt in ("", "its inputs are zeros")] == [fastest, own]
    own.status = Status.WRONG_RESULT
    assert trial_to_keep([own, fastest], fastest, "its inputs are zeros") is fastest


def test_a_hook_gets_required_arguments_by_position_however_they_were_passed():
    owner = types.SimpleNamespace(load=lambda name, source, device="cuda": None)
    with hooked(owner, "load", lambda _, *args, **kwargs: (args, kwargs)):
        assert owner.load(source=2, name=1) == owner.load(1, source=2) == ((1, 2), {})
        assert owner.load(1, source=2, device=3) == ((1, 2), {"device": 3})


@pytest.mark.contract
def test_inductor_may_name_the_arguments_when_it_compiles_a_fusion(x):
    loaded = []
    with hooked(AsyncCompile, "triton", lambda load, *args, **kwargs: loaded.append(args) or load(*args, **kwargs)):
        compiled(twice, descends=False)(x)
    _, name, source, *_ = loaded[0]
    with smarttune.install(inductor=True):
        assert AsyncCompile().triton(kernel_name=name, source_code=source) is not None


def test_a_hook_that_a_library_has_wrapped_stays_and_passes_calls_on():
    owner = types.SimpleNamespace(answer=lambda x: x)
    with hooked(owner, "answer", lambda original, x: original(x) + 1):
        ours = owner.answer
        owner.answer = lambda x: 10 * ours(x)
        assert owner.answer(1) == 20
    assert owner.answer(1) == 10


@pytest.mark.contract
def test_a_config_with_another_output_than_inductors_cannot_win(x, results, monkeypatch):
    def one_block_unless_baseline(kernel, args, config):
        return grid(kernel, args, config) if config["XBLOCK"] == kernel.baseline["XBLOCK"] else (1,)

    grid = inductor_hooks.GeneratedKernel.grid
    monkeypatch.setattr(inductor_hooks.GeneratedKernel, "grid", one_block_unless_baseline)
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(twice)(x), 2 * x)
    baseline, *others = results[0].trials
    changed = {str(trial.status) for trial in others if trial.config["XBLOCK"] != baseline.config["XBLOCK"]}
    assert changed - {"skipped"} == {"wrong_result"}
    assert results[0].best_config.kwargs["XBLOCK"] == baseline.config["XBLOCK"]


def test_nothing_is_searched_without_the_descent_or_for_a_tiny_kernel(x, results):
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(twice, descends=False)(x), 2 * x)
        assert torch.equal(compiled(twice)(x[0, :100]), 2 * x[0, :100])
    assert (results, descent_has_run()) == ([], False)


def test_a_kernel_that_inductor_only_times_to_decide_on_a_fusion_is_not_tuned(x, results, configure, tmp_path):
    if not x.is_cuda:
        pytest.skip("Inductor times its candidates only on a GPU")
    configure("benchmark_fusion", True)
    with smarttune.install(inductor=True) as installation:
        torch.testing.assert_close(compiled(lambda x: x.softmax(1))(x), x.softmax(1))
    assert list(tmp_path.rglob("*.kernel_perf"))
    assert (len(results), descent_has_run()) == (len(installation.kernels), False)
    assert {name[:8] for name in installation.kernels} in ({"triton_r"}, {"triton_p"}, {"triton_r", "triton_p"})


@pytest.mark.contract
def test_frozen_mode_times_nothing_and_leaves_the_kernel_to_be_tuned_later(x, results, configure):
    # With several configs of its own, Inductor itself would time those, and store the fastest.
    configure("triton.autotune_pointwise", False)
    for mode, searches in (("frozen", 0), ("tune", 1)):
        with smarttune.install(mode, inductor=True):
            assert torch.equal(compiled(twice)(x), 2 * x)
        assert (len(results), descent_has_run()) == (searches, False)


def test_kernels_that_cannot_be_taken_get_the_descent_with_one_warning(x, monkeypatch):
    monkeypatch.setattr(Machine, "lack_of_room", lambda *_, **__: "there is no room")
    with smarttune.install(inductor=True) as installation, pytest.warns(smarttune.TuningWarning) as caught:
        for function in (twice, torch.neg):
            assert torch.equal(compiled(function)(x), function(x))
            assert descent_has_run()
    (message,) = (str(each.message) for each in caught if each.category is smarttune.TuningWarning)
    assert "left to Inductor's own tuner" in message
    assert "there is no room" in message
    assert (len(installation.left_to_inductor), installation.kernels) == (2, [])


@pytest.mark.contract
def test_a_torch_without_the_hook_keeps_its_descent_and_undoing_restores_it(monkeypatch):
    def methods():
        return dict(vars(CachingAutotuner)), dict(vars(TritonScheduling))

    before = methods()
    with smarttune.install(inductor=True):
        assert [now == then for now, then in zip(methods(), before, strict=True)] == [False, False]
    assert methods() == before
    monkeypatch.delattr(CachingAutotuner, "_coordinate_descent_tuning")
    before = methods()
    with pytest.warns(
        smarttune.TuningWarning, match="Inductor keeps its own tuner.*no function _coordinate_descent_tuning"
    ) as caught:
        installation = smarttune.install(inductor=True)
        smarttune.install(inductor=True)
    assert (len(caught), methods()[0]) == (1, before[0])
    installation.undo()
    assert methods() == before
    with pytest.raises(smarttune.TuningError, match="inductor must be True or False"):
        smarttune.install(inductor="yes")


@pytest.mark.parametrize("name", ["autotune_to_one_config", "recheck_autotune_cache"])
def test_the_search_does_without_a_hook_that_only_saves_time(x, results, monkeypatch, name):
    # torch can still call this, but it is no function to hook.
    monkeypatch.setattr(CachingAutotuner, name, functools.partialmethod(getattr(CachingAutotuner, name)))
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(twice)(x), 2 * x)
    assert (len(results), descent_has_run()) == (1, False)


def test_the_command_reaches_an_inductor_that_is_imported_later(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(
        "import sys\n"
        "print('torch' in sys.modules)\n"
        # The first of these modules is half imported when it imports the second.
        "from torch._inductor.codegen.triton import TritonScheduling\n"
        "from torch._inductor.runtime.triton_heuristics import CachingAutotuner\n"
        "for method in (TritonScheduling.benchmark_codegened_module, CachingAutotuner.autotune_to_one_config):\n"
        "    print(method.__code__.co_filename.endswith('takeover.py'))\n"
    )
    output, _ = run_script(tmp_path, f"from smarttune.cli import main; main(['run', '--inductor', {str(script)!r}])")
    assert output.split() == ["False", "True", "True"]


@pytest.mark.contract
def test_the_splits_of_a_reduction_along_both_axes_are_compiled_by_the_workers(x, configure, monkeypatch, empty_cache):
    def timed(autotuner, *args, **kwargs):
        if "RSPLIT_SIZE" in autotuner.inductor_meta and inductor_hooks._is_candidate(autotuner):
            compiled_here[autotuner.inductor_meta["RSPLIT_SIZE"]] = count_binaries(lambda: precompile(autotuner))
        precompile(autotuner, *args, **kwargs)

    def count_binaries(work):
        before = len(list(empty_cache.rglob("*.cubin")))
        work()
        return len(list(empty_cache.rglob("*.cubin"))) - before

    if not x.is_cuda:
        if not hasattr(scheduler, "_is_gpu_triton_backend"):
            pytest.skip("this torch fuses the two reductions only on a GPU")
        monkeypatch.setattr(scheduler, "_is_gpu_triton_backend", lambda *_: True)
    configure("compile_threads", 1)
    configure("split_reductions", False)
    configure("triton.mix_order_reduction_non_strict_mode", True)
    monkeypatch.setattr(inductor, "TOO_SMALL", 2**30)
    compiled_here, precompile = {}, CachingAutotuner.precompile
    monkeypatch.setattr(CachingAutotuner, "precompile", timed)
    x = x.view(-1, 256)[:64]
    with smarttune.install(inductor=True):
        torch.testing.assert_close(compiled(lambda x: (x.sum(0), x.sum(1)))(x), (x.sum(0), x.sum(1)), rtol=0, atol=1e-3)
    assert [compiled_here[size] for size in (8, 16, 32)] == [0, 0, 0]


@pytest.mark.parametrize(("layers", "climbs"), [(1, False), (3, True)])
def test_a_kernel_gets_further_rounds_by_its_time_in_the_whole_graph(x, monkeypatch, layers, climbs):
    def step(x):
        for _ in range(layers):
            x = x.relu() @ w
        return x

    asked, search_from = [], inductor.search_from
    monkeypatch.setattr(
        inductor, "search_from", lambda *args, **how: asked.append(args[1]) or search_from(*args, **how)
    )
    w = torch.eye(x.shape[1], device=x.device)
    with smarttune.install(inductor=True):
        compiled(lambda x: step(x @ w))(x)
    assert [goes_on(types.SimpleNamespace(ms=inductor.CLIMBING_MS / 2)) for goes_on in asked] == [climbs]


def test_a_fast_config_that_is_right_only_on_zeros_cannot_win(x, results, monkeypatch):
    def one_block_unless_baseline(kernel, args, config):
        return grid(kernel, args, config) if config["XBLOCK"] == kernel.baseline["XBLOCK"] else (1,)

    def in_place(x):
        x *= 2

    grid = inductor_hooks.GeneratedKernel.grid
    monkeypatch.setattr(inductor_hooks.GeneratedKernel, "grid", one_block_unless_baseline)
    values = x.repeat(4, 1)
    with smarttune.install(inductor=True):
        function = compiled(in_place)
        function(torch.zeros_like(values))
        function(values)
    assert torch.equal(values, 2 * x.repeat(4, 1))
    assert any("with random values" in (trial.error or "") for trial in results[0].trials)


@pytest.mark.contract
def test_asking_inductor_for_a_wider_descent_gives_a_thorough_search(x, results, configure):
    configure("coordinate_descent_check_all_directions", True)
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(twice)(x), 2 * x)
    assert len(results[0].trials) >= (30 if x.is_cuda else 9)


def test_a_graph_without_triton_kernels_starts_no_worker(x, configure, monkeypatch):
    started = []
    monkeypatch.setattr(SESSION.engine, "start_early", started.append)
    configure("cpu_backend", "cpp")
    with smarttune.install(inductor=True):
        assert torch.equal(compiled(lambda x: x @ x.T)(x.cpu()), x.cpu() @ x.cpu().T)
    assert not started
