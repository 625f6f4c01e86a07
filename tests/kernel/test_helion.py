"""smarttune as the tuner of real Helion kernels."""

import functools
import importlib.metadata
import itertools
import os
import sys
import traceback
from dataclasses import dataclass, field, replace

import optuna
import pytest
import torch

import smarttune
from smarttune.bench.machine import Machine
from smarttune.calls.function import FunctionCall
from smarttune.cli import main
from smarttune.core.trial import GPU_LANE
from smarttune.engine.session import SESSION
from smarttune.integrations.helion_hooks import unhonoured_settings
from smarttune.integrations.helion_source import HostFunction
from smarttune.report.dashboard import Mirror
from smarttune.store.studies import StudyReader
from tests.kernel.parts import run_script

# Helion itself may be missing. If it is there, a hook that does not fit it fails these tests.
helion = pytest.importorskip("helion", exc_type=ModuleNotFoundError)
hl = importlib.import_module("helion.language")
hooks = importlib.import_module("smarttune.integrations.helion_hooks")
integration = importlib.import_module("smarttune.integrations.helion")

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning")]
OFFSET = 3.0
# With these fixed, a block size and the warps are left.
PINNED = {"pid_type": "flat", "indexing": "pointer", "load_eviction_policies": [""], "num_stages": 1}


def bump(x):
    """It changes its argument, reads a global, and has work in its host function after the launch."""
    doubled = torch.empty_like(x)
    for tile in hl.tile(x.shape[0]):
        values = x[tile] + 1
        x[tile] = values
        doubled[tile] = 2 * values
    return doubled + OFFSET


def bumped(x):
    return 2 * x.add_(1) + OFFSET


def wrong_with_large_blocks(x):
    out = torch.empty_like(x)
    for tile in hl.tile(x.shape[0]):
        out[tile] = x[tile] + (tile.index - tile.begin >= 64) * 0.25
    return out


def kernel_of(function, **settings):
    return helion.kernel(function, **{"autotune_config_overrides": PINNED, "autotune_effort": "quick", **settings})


@pytest.fixture(autouse=True)
def helions_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HELION_CACHE_DIR", str(tmp_path / "helion"))
    monkeypatch.setattr(integration, "QUICK", replace(integration.QUICK, initial_design=4, min_patience=3))
    if not torch.cuda.is_available():
        # Helion's cache has no name for a CPU, and asks the driver for the winner's binary.
        monkeypatch.setattr("helion.autotuner.local_cache.extract_device", lambda args: torch.device("mps"))
        monkeypatch.setattr("helion.autotuner.local_cache.get_device_name", lambda device: "the interpreter")
        monkeypatch.setattr(sys.modules["helion.runtime.kernel"].BoundKernel, "backend_cache_key", lambda *_: None)


@pytest.fixture
def few_trials(monkeypatch):
    """For tests of a search's first configs. Each further one takes a third of a second to generate and compile."""
    monkeypatch.setattr(integration, "resolve_settings", functools.partial(integration.resolve_settings, max_trials=8))


@pytest.fixture
def x(launch_device):
    """The interpreter's time goes by the number of programs, and Helion's blocks can be as small as one element."""
    return torch.randn(128 if launch_device == "cpu" else 1 << 20, device=launch_device)


@pytest.fixture
def helions_own(monkeypatch):
    """The kernels that have reached Helion's own tuner, which needs a GPU and takes minutes."""
    reached = []

    def autotune(search, **_):
        reached.append(search.kernel.kernel.name)
        return search.config_spec.default_config()

    monkeypatch.setattr(helion.autotuner.LFBOTreeSearch, "autotune", autotune)
    return reached


@pytest.mark.contract
def test_an_unchanged_kernel_is_tuned_on_copies_and_helions_cache_keeps_the_winner(x, searches, caplog, monkeypatch):
    before, seed = x.clone(), helion.Config(block_sizes=[128], num_warps=8)
    with smarttune.install(helion=True) as installation, caplog.at_level("INFO", "smarttune"):
        winner = kernel_of(bump, autotune_seed_configs=[seed]).autotune((x,), force=False)
        assert kernel_of(bump).autotune((x,), force=False) == winner
    (result,) = searches
    assert torch.equal(x, before)
    assert "one by one" not in caplog.text
    assert (installation.kernels, installation.left_to_helion) == (["bump"], [])
    assert (winner.block_sizes, winner.num_warps) == (
        [result.best_config["block_sizes[0]"]],
        result.best_config["num_warps"],
    )
    baseline, first, *_ = result.trials
    assert (baseline.is_baseline, first.config["block_sizes[0]"], first.config["num_warps"]) == (True, 128, 8)
    assert {str(trial.status) for trial in result.trials} <= {"ok", "skipped", "compile_timeout"}
    assert result.best_ms <= result.baseline_ms
    assert len(result.study.trials) >= sum(trial.status == "ok" for trial in result.trials) > 5
    assert not any(name.startswith("compile ") for name in SESSION.pool._slots)
    if x.is_cuda:
        assert torch.equal(helion.kernel(bump, config=winner)(x), bumped(before))

    # Without Helion's cache, the study is resumed.
    monkeypatch.setenv("HELION_CACHE_DIR", os.environ["HELION_CACHE_DIR"] + "2")
    kernel_of(bump, autotuner_fn=smarttune.helion_autotuner).autotune((x,), force=False)
    timed = {trial.key for trial in result.trials if trial.ms}
    assert timed <= {trial.key for trial in searches[1].trials if trial.resumed}


@pytest.mark.parametrize(
    ("settings", "rejects"),
    [
        ({"autotune_baseline_fn": torch.clone}, True),
        ({"autotune_baseline_fn": torch.clone, "autotune_baseline_atol": 0.3}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*give wrong results", "ignore:the baseline of")
@pytest.mark.usefixtures("few_trials")
def test_helions_baseline_and_tolerance_decide_what_is_wrong(x, searches, settings, rejects):
    seeds = [helion.Config(block_sizes=[size]) for size in (64, 128)]
    with smarttune.install(helion=True):
        winner = kernel_of(wrong_with_large_blocks, autotune_seed_configs=seeds, **settings).autotune((x,))
    tried = [trial for trial in searches[0].trials if trial.status in ("ok", "wrong_result")]
    assert all((t.status == "wrong_result") == (rejects and t.config["block_sizes[0]"] > 64) for t in tried)
    assert any(trial.config["block_sizes[0]"] == 128 for trial in tried)
    assert winner.block_sizes[0] <= 64 or not rejects


@pytest.mark.usefixtures("few_trials", "one_finalist")
def test_the_filter_holds_and_sources_are_generated_here_if_a_fork_cannot(x, searches, monkeypatch, caplog):
    x = x.repeat(4)

    def two_warps_and_large_blocks(config):
        return helion.Config(**{**config, "num_warps": 2}) if config.block_sizes[0] >= 128 else None

    def only_here(kernel, config):
        assert os.getpid() == pid, "no CUDA in a fork"
        return source(kernel, config)

    source, pid = hooks.HelionKernel.source, os.getpid()
    monkeypatch.setattr(hooks.HelionKernel, "source", only_here)
    kernel = kernel_of(bump, autotune_config_filter=two_warps_and_large_blocks, autotune_baseline_fn=bumped)
    with smarttune.install(helion=True), caplog.at_level("INFO", "smarttune"):
        winner = kernel.autotune((x,))
    assert "one by one, because workers cannot: AssertionError: no CUDA in a fork" in caplog.text
    assert (winner.num_warps, winner.block_sizes[0] >= 128) == (2, True)
    assert all(t.config["num_warps"] == 2 and t.config["block_sizes[0]"] >= 128 for t in searches[0].trials)
    assert "wrong_result" not in {trial.status for trial in searches[0].trials}


def largest(x, y):
    """It uses helpers of Helion's and of Inductor's."""
    out = torch.empty([x.shape[0]], device=x.device)
    for rows in hl.tile(x.shape[0]):
        out[rows] = torch.maximum(x[rows, :].amax(1), y[rows])
    return out


def doubled_copy(x):
    """Its host function reads a tensor."""
    out, copied = torch.empty_like(x), x.cpu().to(x.device)
    for tile in hl.tile(x.shape[0]):
        out[tile] = 2 * copied[tile]
    return out


@pytest.mark.parametrize("is_foreseen", [True, False])
@pytest.mark.contract
@pytest.mark.usefixtures("few_trials", "one_finalist")
def test_binaries_are_built_before_the_first_launch_unless_the_host_needs_data(x, searches, monkeypatch, is_foreseen):
    def provide(call, config, unready):
        missing.extend(unready.missing)
        return usual(call, config, unready)

    missing, usual = [], FunctionCall._provide
    monkeypatch.setattr(FunctionCall, "_provide", provide)
    # The second argument is not aligned.
    function, args = (largest, (x[:128].view(16, 8), x[1:17])) if is_foreseen else (doubled_copy, (x,))
    overrides = {name: value for name, value in PINNED.items() if name != "load_eviction_policies"}
    with smarttune.install(helion=True):
        kernel_of(function, autotune_config_overrides=overrides, ignore_warnings=[helion.exc.BaseWarning]).autotune(
            args
        )
    statuses = [str(trial.status) for trial in searches[0].trials]
    assert statuses.count("ok") > 4
    assert set(statuses) <= {"ok", "skipped", "compile_timeout"}
    assert bool(missing) != is_foreseen


@pytest.mark.usefixtures("few_trials")
def test_configs_that_are_one_program_share_a_time_and_a_place_in_the_finals(x, searches):
    seeds = [helion.Config(block_sizes=[128], num_warps=2, num_stages=stages) for stages in (1, 2, 3)]
    overrides = {name: value for name, value in PINNED.items() if name != "num_stages"}
    with smarttune.install(helion=True):
        kernel_of(bump, autotune_config_overrides=overrides, autotune_seed_configs=seeds).autotune((x,))
    by_program = {}
    for trial in (trial for trial in searches[0].trials if trial.ms):
        by_program.setdefault((trial.config["block_sizes[0]"], trial.config["num_warps"]), []).append(trial)
    assert len(by_program[128, 2]) >= 3
    assert {len({(trial.program, trial.ms) for trial in same}) for same in by_program.values()} == {1}
    assert len({same[0].program for same in by_program.values()}) == len(by_program)
    assert max(sum(bool(trial.final_ms) for trial in same) for same in by_program.values()) == 1


@pytest.mark.usefixtures("few_trials", "one_finalist")
def test_the_default_with_one_policy_for_all_loads_comes_right_after_the_seeds(x, searches):
    overrides = {name: value for name, value in PINNED.items() if name != "load_eviction_policies"}
    with smarttune.install(helion=True):
        kernel_of(largest, autotune_config_overrides=overrides).autotune((x[:128].view(16, 8), x[:16]))
    default, *others = searches[0].trials
    loads = [name for name in default.config if name.startswith("load_eviction_policies")]
    before_the_initial_design = [trial.config for trial in itertools.takewhile(lambda trial: not trial.blind, others)]
    assert len(loads) > 1
    assert before_the_initial_design[-2:] == [default.config | dict.fromkeys(loads, each) for each in ("first", "last")]


@pytest.mark.usefixtures("few_trials")
def test_without_overlap_nothing_compiles_while_a_config_is_timed(x, searches, monkeypatch):
    monkeypatch.setenv("HELION_AUTOTUNE_OVERLAP_COMPILATION", "0")
    with smarttune.install(helion=True):
        kernel_of(bump).autotune((x,))
    spans = searches[0]._timeline.spans
    timed, built = ([span for span in spans if (span.lane == GPU_LANE) == is_gpu] for is_gpu in (True, False))
    assert min(len(timed), len(built)) > 4
    assert not any(one.start_s < other.end_s and other.start_s < one.end_s for one in timed for other in built)


def test_a_traceback_quotes_the_source_that_failed():
    sources = [f"def host(x):\n    return x / {divisor}\n" for divisor in (0, 2)]
    host = HostFunction("host", ["x"], sources[0], hooks.RUNTIME)
    for _ in range(2):
        assert host(1, source=sources[1]) == 0.5
        with pytest.raises(ZeroDivisionError) as caught:
            host(1, source=sources[0])
        assert traceback.extract_tb(caught.tb)[-1].line == "return x / 0"
        assert host(1, source=sources[1] + "\n") == 0.5


@pytest.mark.contract
def test_generated_code_loads_without_helion_and_both_can_still_be_imported(x, tmp_path):
    bound = kernel_of(largest, autotune_config_overrides={}).bind((x[:128].view(16, 8), x[:16]))
    source = f"""
        import sys
        from smarttune.integrations.helion_source import Runtime, _loaded

        (runtime := {hooks.RUNTIME!r}).load()
        scope = _loaded({bound.to_triton_code(bound.config_spec.default_config())!r}, runtime.launcher)
        print(any("triton_helpers" in name for name in scope), scope["helion"].runtime.get_num_sm.__name__)
        print([name for name in ("helion", "torch._dynamo", "torch._inductor") if name in sys.modules])
        print(scope["helion"].cdiv(7, 2))
        import helion, torch

        print(helion.runtime.triton.launcher.__name__, torch._inductor.runtime.triton_helpers.maximum.__name__)
    """
    expected = ["True get_num_sm", "[]", "4", f"{hooks.RUNTIME.launcher} maximum"]
    assert run_script(tmp_path, source)[0].splitlines() == expected


@pytest.mark.usefixtures("few_trials", "one_finalist")
def test_another_shape_starts_from_the_fastest_configs_and_both_can_be_looked_at(x, searches, tmp_path):
    with smarttune.install(helion=True):
        for size in (len(x) // 2, len(x)):
            kernel_of(bump).autotune((x.new_zeros(size),))
    first, second = searches
    fastest = min((trial for trial in first.trials if trial.ms), key=lambda trial: trial.ms)
    assert fastest.key in [trial.key for trial in second.trials[:8] if not trial.blind or trial.is_baseline]
    assert len(second.to_dataframe()["block_sizes[0]"]) == len(second.trials)
    assert main(["show", "bump*", "--plot", str(tmp_path / "sheet.png")]) in (0, None)
    assert (tmp_path / "sheet.png").read_bytes()[:4] == b"\x89PNG"
    mirror = Mirror(StudyReader("bump"))
    mirror.refresh()
    shown = [
        optuna.load_study(study_name=each.study_name, storage=mirror.storage)
        for each in mirror.storage.get_all_studies()
    ]
    assert sorted(study.best_value for study in shown) == sorted(each.study.best_value for each in searches)
    assert "block_sizes[0]" in shown[0].best_params


def test_what_cannot_be_taken_is_left_to_helion_with_one_warning(x, helions_own, monkeypatch):
    monkeypatch.setattr("smarttune.core.errors._warned", set())
    monkeypatch.setattr(Machine, "lack_of_room", lambda *_, **__: "there is no room")
    with smarttune.install(helion=True) as installation, pytest.warns(smarttune.TuningWarning) as caught:
        for _ in range(2):
            kernel_of(bump, autotune_benchmark_fn=print).autotune((x,))
        kernel_of(wrong_with_large_blocks).autotune((x,))
    first, second = (str(each.message) for each in caught if each.category is smarttune.TuningWarning)
    assert "bump is left to Helion's own tuner" in first
    assert "autotune_benchmark_fn" in first
    assert "there is no room" in second
    assert helions_own == ["bump", "bump", "wrong_with_large_blocks"]
    assert "left to Helion: bump" in str(installation)


@pytest.mark.contract
def test_frozen_mode_takes_the_default_and_stores_nothing_and_undoing_restores_helion(x, helions_own, searches):
    with smarttune.install("frozen", helion=True):
        kernel = kernel_of(bump)
        assert kernel.autotune((x,), force=False) == kernel.bind((x,)).config_spec.default_config()
    assert (helions_own, searches) == ([], [])
    kernel_of(bump).autotune((x,), force=False)
    assert helions_own == ["bump"]


HANDOFF = {"autotune_handoff": True, "autotune_handoff_agent": print}


@pytest.mark.parametrize("settings", [{"autotune_best_of_k": 3}, HANDOFF])
@pytest.mark.parametrize("way", [{}, {"autotuner_fn": smarttune.helion_autotuner}])
@pytest.mark.contract
def test_frozen_mode_times_and_caches_nothing_whatever_helion_would_do_next(x, tmp_path, monkeypatch, settings, way):
    for method in ("benchmark", "benchmark_batch", "_prepare"):
        monkeypatch.setattr(hooks.BaseSearch, method, lambda *_, **__: pytest.fail("Helion times"))
    if not all(hasattr(helion.Settings(), name) for name in settings):
        pytest.skip("this Helion lacks the setting")
    with smarttune.install("frozen", helion=not way):
        kernel = kernel_of(bump, **settings, **way)
        assert kernel.autotune((x,), force=False) == kernel.bind((x,)).config_spec.default_config()
    assert not list(tmp_path.rglob("*.best_config"))


@pytest.mark.contract
def test_only_the_settings_that_ask_for_helions_own_tuner_are_found(monkeypatch):
    @dataclass
    class Newer:
        autotune_effort: str = "quick"
        autotune_telepathy: int = field(default_factory=functools.partial(os.getenv, "HELION_MIND", 1))

    honoured = helion.Settings(autotune_effort="quick", autotune_baseline_atol=0.1, static_shapes=False)
    assert unhonoured_settings(honoured) == unhonoured_settings(Newer()) == []
    assert unhonoured_settings(helion.Settings(autotune_max_generations=2)) == ["autotune_max_generations"]
    for name, value in {"MIND": "2", "AUTOTUNE_BEST_OF_K": "2", "AUTOTUNE_L2_FLUSH": "off"}.items():
        monkeypatch.setenv(f"HELION_{name}", value)
    assert unhonoured_settings(helion.Settings()) == ["autotune_best_of_k", "HELION_AUTOTUNE_L2_FLUSH"]
    assert unhonoured_settings(Newer())[0] == "autotune_telepathy"


@pytest.mark.contract
def test_a_kernel_that_is_to_be_timed_fused_is_left_to_helion(x, helions_own, monkeypatch):
    # Helion cannot fuse on an older torch.
    fusion = pytest.importorskip("helion._compiler._inductor.template_buffer", exc_type=ImportError)
    monkeypatch.setattr("smarttune.core.errors._warned", set())
    bound = kernel_of(bump, autotune_with_torch_compile_fusion=True).bind((x,))
    with smarttune.install(helion=True), pytest.warns(smarttune.TuningWarning, match="timed inside other code"):
        bound.env.backend.autotune(fusion._FusionAutotuneAdapter(bound, None, "an epilogue"), (x,))
    assert helions_own == ["bump"]


@pytest.mark.parametrize("way", [{}, {"autotuner_fn": smarttune.helion_autotuner}])
def test_a_helion_without_the_hook_keeps_its_tuner(x, helions_own, monkeypatch, way):
    monkeypatch.setattr("smarttune.core.errors._warned", set())
    settings = sys.modules["helion.runtime.settings"]
    # Helion can still call this, but it is no function to hook.
    monkeypatch.setattr(settings, "_env_get_str", functools.partial(settings._env_get_str))
    with pytest.warns(smarttune.TuningWarning, match="Helion keeps its own tuner"), smarttune.install(helion=not way):
        kernel_of(bump, **way).autotune((x,))
    assert helions_own == ["bump"]


def test_helions_variable_reaches_a_program_that_never_imports_smarttune(tmp_path):
    if not list(importlib.metadata.distributions(name="smarttune")):
        pytest.skip("smarttune is not installed")
    source = """
        import importlib.util
        import sys

        print("smarttune" in sys.modules, "torch" in sys.modules)
        if "smarttune" in sys.modules and importlib.util.find_spec("helion"):
            from helion.autotuner import search_algorithms

            print("smarttune" in search_algorithms)
    """
    assert run_script(tmp_path, source, HELION_AUTOTUNER="smarttune")[0].split() == ["True", "False", "True"]
    assert run_script(tmp_path, source, HELION_AUTOTUNER="PatternSearch")[0].split() == ["False", "False"]


@pytest.mark.contract
def test_helions_own_variables_choose_smarttune_and_its_overlap(x, monkeypatch):
    def submit(call, settings, options):
        seen.append((settings.overlap, settings.max_seconds))
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(SESSION, "submit", submit)
    monkeypatch.setenv("HELION_AUTOTUNER", "smarttune")
    for value, error in (("0", KeyboardInterrupt), ("1", KeyboardInterrupt), ("maybe", smarttune.TuningError)):
        monkeypatch.setenv("HELION_AUTOTUNE_OVERLAP_COMPILATION", value)
        with pytest.raises(error):
            kernel_of(bump, autotune_budget_seconds=7).autotune((x,))
    assert seen == [(False, 7), (True, 7)]
