"""FlexAttention under `install(inductor=True)` and max-autotune, with Inductor's real lowering."""

import ast
import contextlib
import re
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import smarttune
from smarttune.integrations import flex, flex_hooks, flex_space
from smarttune.store.winners import stored_winners
from smarttune.triton_compat.targets import TARGETS
from tests.kernel.inductor_on_cpu import forget_compilations, lowering_attention_as_on_a_gpu

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:flex_attention called without"),
    pytest.mark.usefixtures("small_space"),
]


@pytest.fixture
def small_space(inductor_device, monkeypatch):
    monkeypatch.setattr(flex_space, "TILES", (64,))
    monkeypatch.setattr(flex_space, "WARPS", (4,))
    monkeypatch.setattr(flex_space, "STAGES", (1,))
    monkeypatch.setattr(flex, "TOP_K", 1)
    monkeypatch.setattr(flex, "CLIMBING_MS", 0.0)
    if inductor_device == "cuda":
        # Inductor's own list is tried too, and is long.
        offer = flex_hooks._OnlyTheDefault._offer
        monkeypatch.setattr(
            flex_hooks._OnlyTheDefault, "_offer", lambda self, own, *args: offer(self, lambda *_: own(*args)[-1:])
        )
    with lowering_attention_as_on_a_gpu() if inductor_device == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def inputs(inductor_device):
    def make(queries=128, keys=128, *, heads=1, size=16, requires_grad=False):
        shapes = (1, heads, queries, size), *[(1, 1, keys, size)] * 2
        return [torch.randn(shape, device=inductor_device).half().requires_grad_(requires_grad) for shape in shapes]

    return make


def mask_for(q, k, rule=lambda b, h, i, j: i >= j, **options):
    return create_block_mask(rule, None, None, q.shape[2], k.shape[2], device=q.device, **options)


def compiled(function=flex_attention, **options):
    forget_compilations()
    return torch.compile(function, options={"max_autotune": True}, **options)


def assert_as_in_eager_mode(function, *tensors, **options):
    ours = function(*tensors, **options)
    exact = flex_attention(*(each.float() for each in tensors), **options)
    torch.testing.assert_close(ours.float(), exact, rtol=1e-2, atol=1e-2)
    return ours, exact


def options_to_paste(installation):
    return list(map(ast.literal_eval, re.findall(r"kernel_options=(.*)", str(installation))))


def statuses(result):
    return {str(trial.status) for trial in result.trials}


@pytest.mark.contract
def test_both_passes_are_searched_at_their_launches_and_a_second_process_tunes_nothing(inputs, results, monkeypatch):
    def twice_over():
        bias = slopes.clone().requires_grad_()
        options = {"block_mask": mask, "score_mod": lambda score, b, h, i, j: score + bias[j], "enable_gqa": True}
        outputs = assert_as_in_eager_mode(compiled(dynamic=False), *tensors, **options)
        weights = torch.randn_like(outputs[0])
        ours, exact = (torch.autograd.grad(each, [*tensors, bias], weights.to(each.dtype)) for each in outputs)
        torch.testing.assert_close(ours, exact, rtol=2e-2, atol=2e-2)

    def launcher(kernel, config):
        launched.append(dict(config))
        return real_launcher(kernel, config)

    launched, real_launcher = [], flex_hooks.Attention.launcher
    monkeypatch.setattr(flex_hooks.Attention, "launcher", launcher)
    monkeypatch.setattr(flex_space, "WARPS", (4, 8))
    tensors = inputs(130, 128, heads=2, requires_grad=True)
    slopes = torch.randn(128, device=tensors[0].device)
    mask = mask_for(*tensors[:2])
    with smarttune.install(inductor=True) as installation:
        twice_over()
        assert counters["inductor"]["select_algorithm_autotune"] == 0
        twice_over()
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    assert [statuses(result) for result in results] == [{"ok"}] * 2
    winners = [dict(winner.config) for winner in stored_winners()]
    assert (installation.kernels, launched) == (["flex_attention", "flex_attention_backward"], winners * 2)
    prefixed = [
        {f"{prefix}_{name}": each[name] for name in each} for prefix, each in zip(("fwd", "bwd"), winners, strict=True)
    ]
    assert options_to_paste(installation)[:2] == prefixed


@pytest.mark.contract
def test_decoding_compares_the_merged_splits(inputs, results, monkeypatch):
    monkeypatch.setattr(flex_space, "TILES", (32, 128))
    q, k, v = inputs(2, 320, heads=2)
    with smarttune.install(inductor=True) as installation:
        mask = mask_for(q, k, lambda b, h, i, j: j <= 300 + i)
        assert_as_in_eager_mode(compiled(), q, k, v, block_mask=mask, enable_gqa=True)
    assert (installation.kernels, statuses(results[0])) == (["flex_decoding"], {"ok"})
    assert {trial.config["BLOCK_N"] for trial in results[0].trials} >= {32, 128}


def test_merging_splits_hides_where_they_are_and_nothing_else():
    def checked(scores, values, at):
        parts = [(each, own) for each, own in zip(scores.tensor_split([at]), values.tensor_split([at]), strict=True)]
        maxima = torch.stack([torch.cat([each, torch.tensor([-torch.inf])]).max() for each, _ in parts])
        weights = [(each - maximum).exp2() for (each, _), maximum in zip(parts, maxima, strict=True)]
        sums = torch.stack([each.sum() for each in weights])
        outputs = torch.stack([each @ own for each, (_, own) in zip(weights, parts, strict=True)])
        rules = flex.merging_splits().rules.values()
        return [rule(each[None], {}) for rule, each in zip(rules, (maxima, sums, outputs), strict=True)]

    scores, values = torch.randn(8), torch.randn(8, 4)
    for at in (0, 5):
        torch.testing.assert_close(checked(scores, values, at), checked(scores, values, 3))
    assert not torch.allclose(checked(scores, values.flip(0), 3)[2], checked(scores, values, 3)[2])


def test_a_mask_of_very_different_density_is_another_key(inputs, results):
    q, k, v = inputs(128, 1024)
    length = torch.tensor([0], device=q.device)
    function = compiled(dynamic=False)
    searches = []
    with smarttune.install(inductor=True):
        for keys in (128, 200, 1024, 100):
            length.fill_(keys)
            assert_as_in_eager_mode(function, q, k, v, block_mask=mask_for(q, k, lambda b, h, i, j: j < length[0]))
            searches.append(len(results))
    assert searches == [1, 1, 2, 2]
    assert sorted(winner.key["blocks_per_row"] for winner in stored_winners()) == [1, 8]


def test_dynamic_lengths_share_a_winner_up_to_a_power_of_two(inputs, results):
    function = compiled(dynamic=True)
    with smarttune.install(inductor=True):
        for length in (130, 200):
            q, k, v = inputs(length, length)
            assert_as_in_eager_mode(function, q, k, v, block_mask=mask_for(q, k))
    assert (len(results), counters["inductor"]["fxgraph_cache_miss"]) == (1, 1)


@pytest.mark.contract
def test_the_users_options_stay_and_tiles_divide_the_masks_blocks(inputs, results, monkeypatch):
    monkeypatch.setattr(flex_space, "TILES", (32, 64, 128))
    q, k, v = inputs()
    options = {"block_mask": mask_for(q, k, BLOCK_SIZE=64), "kernel_options": {"fwd_BLOCK_N": 64, "num_stages": 1}}
    with smarttune.install(inductor=True):
        assert_as_in_eager_mode(compiled(), q, k, v, **options)
    assert {name for trial in results[0].trials for name in trial.config} == {"BLOCK_M", "num_warps"}
    assert {trial.config["BLOCK_M"] for trial in results[0].trials} == {32, 64}


def test_the_printed_options_can_be_pasted_and_leave_nothing_to_search(inputs, results):
    q, k, v = inputs()
    mask = mask_for(q, k)
    with smarttune.install(inductor=True) as installation:
        tuned, _ = assert_as_in_eager_mode(compiled(), q, k, v, block_mask=mask)
        (options,) = options_to_paste(installation)
        assert torch.equal(compiled()(q, k, v, block_mask=mask, kernel_options=options), tuned)
    forget_compilations()
    assert torch.equal(torch.compile(flex_attention)(q, k, v, block_mask=mask, kernel_options=options), tuned)
    assert (len(results), installation.left_to_inductor) == (1, [])


def test_one_tensor_may_be_all_three_inputs_and_there_need_be_no_mask(inputs, results):
    x, *_ = inputs()
    with smarttune.install(inductor=True) as installation:
        result = compiled(lambda x: flex_attention(x, x, x))(x)
    torch.testing.assert_close(result, flex_attention(x, x, x), rtol=1e-2, atol=1e-2)
    assert (installation.left_to_inductor, statuses(results[0])) == ([], {"ok"})


def test_a_config_with_another_output_than_the_defaults_cannot_win(inputs, results, monkeypatch):
    def too_few_programs(kernel, args, config):
        return grid(kernel, args, {**config, "BLOCK_M": kernel.baseline["BLOCK_M"]})

    grid = flex_hooks.Attention.grid
    monkeypatch.setattr(flex_hooks.Attention, "grid", too_few_programs)
    monkeypatch.setattr(flex_space, "TILES", (32,))
    monkeypatch.setattr(flex_space, "FULL_ROWS", 32)
    q, k, v = inputs()
    with smarttune.install(inductor=True), pytest.warns(smarttune.TuningWarning, match="differs"):
        assert_as_in_eager_mode(compiled(), q, k, v, block_mask=mask_for(q, k))
    assert {str(trial.status) for trial in results[0].trials if trial.config["BLOCK_M"] == 32} == {"wrong_result"}


def test_a_kernel_whose_grid_cannot_be_worked_out_keeps_the_default_and_inductors_grid(inputs, results, monkeypatch):
    monkeypatch.setattr(flex_hooks, "flex_attention_grid", lambda *_: (1, 1, 1))
    q, k, v = inputs(256)
    with smarttune.install(inductor=True), pytest.warns(smarttune.TuningWarning, match="keeps Inductor's default"):
        assert_as_in_eager_mode(compiled(), q, k, v, block_mask=mask_for(q, k))
    assert results == []


@pytest.mark.parametrize("mode", ["tune", "frozen"])
def test_the_call_works_if_the_default_does_not_fit_in_shared_memory(
    inductor_device, inputs, results, monkeypatch, mode
):
    def huge(self, own):
        return replace(own, block_m=128, block_n=128, num_stages=3)

    monkeypatch.setattr(flex_hooks._OnlyTheDefault, "_within_the_masks_blocks", huge)
    monkeypatch.setattr(flex_space, "STAGES", (1, 2))
    # Without a GPU, a smaller limit saves compiling large kernels.
    monkeypatch.setitem(TARGETS, "sm_90", replace(TARGETS["sm_90"], shared_limit=20_000))
    q, k, v = inputs(128, 256, size=256 if inductor_device == "cuda" else 64)
    with smarttune.install(mode, inductor=True) as installation:
        assert_as_in_eager_mode(compiled(), q, k, v, block_mask=mask_for(q, k))
    if mode == "tune":
        assert [str(trial.status) for trial in results[0].trials if trial.is_baseline] == ["out_of_resources"]
        assert "the default does not work" in str(installation)
    else:
        assert (results, stored_winners()) == ([], [])


def test_without_max_autotune_nothing_is_searched(inputs, results):
    q, k, v = inputs()
    forget_compilations()
    with smarttune.install(inductor=True) as installation:
        assert_as_in_eager_mode(torch.compile(flex_attention), q, k, v, block_mask=mask_for(q, k))
    assert (results, installation.kernels) == ([], [])


@pytest.mark.filterwarnings("ignore:attend runs in this process")
def test_a_tuned_function_may_call_compiled_attention(inputs):
    def attend(q, k, v, **options):
        return attention(q, k, v, block_mask=mask, kernel_options=options)

    tensors = inputs()
    mask = mask_for(*tensors[:2])
    forget_compilations()
    attention = torch.compile(flex_attention, backend="inductor" if tensors[0].is_cuda else "aot_eager", dynamic=False)
    result = smarttune.optimize(attend, tensors, space={"BLOCK_M": [64, 128]})
    assert [str(trial.status) for trial in result.trials] == ["ok"] * 2
    assert result.best_config["BLOCK_M"] in (64, 128) and result.best_ms > 0


def test_a_step_with_every_kind_of_kernel_runs_in_cuda_graphs(inputs, results):
    def step(q, k, v, w):
        return (flex_attention(q, k, v, block_mask=mask).flatten(0, 2) @ w).float().softmax(1)

    q, k, v = inputs(1024, 1024, size=64)
    if not q.is_cuda:
        pytest.skip("needs CUDA graphs")
    mask = mask_for(q, k)
    w = torch.randn(64, 256, device="cuda").half()
    forget_compilations()
    function = torch.compile(step, mode="max-autotune")
    with smarttune.install(inductor=True) as installation:
        for _ in range(4):
            q.normal_()
            torch.testing.assert_close(function(q, k, v, w), step(q, k, v, w), rtol=5e-2, atol=1e-3)
    assert not counters["inductor"]["cudagraph_skips"] and not installation.left_to_inductor
    assert torch._inductor.cudagraph_trees.get_manager(q.device.index).roots
    assert {name[:11] for name in installation.kernels} >= {"inductor_mm", "flex_attent", "triton_per_"}


@pytest.mark.contract
def test_inductors_exhaustive_switch_gives_a_thorough_search(inputs, results, configure, monkeypatch):
    monkeypatch.setattr(flex, "CLIMBING_MS", 1e6)
    q, k, v = inputs()
    efforts = []
    for wanted in ("DEFAULT", "EXHAUSTIVE", "DEFAULT"):
        configure("max_autotune_flex_search_space", wanted)
        with smarttune.install(inductor=True):
            assert_as_in_eager_mode(compiled(), q, k, v, block_mask=mask_for(q, k))
        efforts += [winner.effort for winner in stored_winners()]
    assert (efforts, len(results)) == (["default", "thorough", "thorough"], 2)
