"""A kernel under `smarttune.autotune` that is first launched by code that torch.compile has made."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters

import smarttune
from smarttune.dispatch import traced
from smarttune.integrations import tracing_hooks
from tests.kernel.inductor_on_cpu import forget_compilations
from tests.kernel.parts import BLOCKS, autotuned, block_of_n, blocks, over_n

pytestmark = [
    pytest.mark.usefixtures("one_finalist"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
BACKENDS = ("inductor", "aot_eager")
SIZES = {"BLOCK": [32, 64, 128, 256], "num_warps": [1, 2, 4]}
NUMBERS = itertools.count()


@triton.jit
def bump(x, n, BLOCK: tl.constexpr, STEP: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + STEP, at < n)


@pytest.fixture
def x(inductor_device, monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    return torch.zeros(600, device=inductor_device)


def compiled(function, backend="inductor", **options):
    forget_compilations()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def bumping(tuner, **options):
    def function(x):
        tuner[over_n](x, x.numel(), **options)

    return function


def as_operator(tuner, name=None):
    @torch.library.triton_op(f"smarttune_traced::op{name or next(NUMBERS)}", mutates_args=("x",))
    def operation(x: torch.Tensor) -> None:
        torch.library.wrap_triton(tuner)[over_n](x, x.numel())

    return lambda x: operation(x)


def tried(result):
    return {(trial.config["BLOCK"], trial.config.get("num_warps")) for trial in result.trials}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("through", [bumping, as_operator])
@pytest.mark.filterwarnings("ignore:the output of 1 of 13 configs")
@pytest.mark.contract
def test_the_whole_space_is_searched_on_copies_and_checked(x, searches, backend, through):
    space = SIZES | {"STEP": [1, 2]}
    tuner = autotuned(
        bump, space=space, constraint=lambda c: c["STEP"] == 1 or (c["BLOCK"], c["num_warps"]) == (256, 4)
    )
    function = compiled(through(tuner), backend)
    for times in (1, 2):
        function(x)
        assert x.unique().tolist() == [times]
    tuner[over_n](x, len(x))
    (result,) = searches
    assert tried(result) == set(itertools.product(*SIZES.values()))
    assert [trial.config["STEP"] for trial in result.trials if trial.status != "ok"] == [2]
    assert tuner.best_config.kwargs == result.best_config.kwargs


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.contract
def test_one_graph_with_dynamic_sizes_has_a_winner_for_each_key(x, searches, backend, monkeypatch):
    def policy(bench, configs, args, kwargs):
        return block_of_n(bench, configs, (None, *args), kwargs)

    tuner = autotuned(bump, space=BLOCKS, policy=policy)
    for mode in ("tune", "frozen"):
        monkeypatch.setenv("SMARTTUNE_MODE", mode)
        tuner.cache.clear()
        function = compiled(bumping(tuner), backend, dynamic=True)
        for n, block in ((1100, 256), (300, 64), (600, 128)):
            function(values := x.new_zeros(n))
            assert (values.unique().tolist(), tuner.best_config.kwargs["BLOCK"]) == ([1], block)
        assert (len(searches), counters["stats"]["unique_graphs"]) == (3, 1)
    assert backend != "inductor" or counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.contract
def test_an_operators_cached_graph_serves_only_the_configs_that_it_was_traced_for(x, searches, monkeypatch):
    for calls, (sizes, hits) in enumerate([([64, 128], 0), ([32, 256], 0), ([32, 256], 1)], 1):
        monkeypatch.setattr(tracing_hooks, "_launches", {})
        tuner = autotuned(bump, space={"BLOCK": sizes})
        compiled(as_operator(tuner, "cached"))(x)
        assert (x.unique().tolist(), counters["aot_autograd"]["autograd_cache_hit"]) == ([calls], hits)
        assert {block for block, _ in tried(searches[-1])} == set(sizes)
        assert tuner.best_config.kwargs["BLOCK"] in sizes


def test_two_tuners_of_one_kernel_in_one_graph_keep_their_own_configs(x, searches):
    small, large = (autotuned(bump, space={"BLOCK": [size], "num_warps": [1, 2]}) for size in (32, 512))

    def both(x):
        small[over_n](x, x.numel())
        large[over_n](x, x.numel())

    compiled(both)(x)
    assert x.unique().tolist() == [2]
    assert (small.best_config.kwargs["BLOCK"], large.best_config.kwargs["BLOCK"]) == (32, 512)


@triton.jit
def scale(x, bias, out, n, one, factor, HALF: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at * one, at < n) * factor
    if bias is not None:
        values += tl.load(bias + at, at < n)
    tl.store(out + at, values.to(KIND), at < n)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.contract
def test_heuristics_options_and_all_kinds_of_argument_reach_the_kernel(x, searches, backend):
    kernel = triton.heuristics({"BLOCK": lambda args: 2 * args["HALF"]})(scale)
    tuner = autotuned(kernel, space={"HALF": [16, 32, 64]})

    def function(x):
        out = torch.empty_like(x)
        tuner[over_n](x + 1.001, None, out, n=x.numel(), factor=2.0, one=1, KIND=tl.bfloat16, num_warps=2)
        return out + 1

    assert compiled(function, backend)(x).unique().tolist() == [3]
    assert [str(trial.status) for trial in searches[0].trials] == ["ok"] * 3


def halved(configs, named, **_):
    return [triton.Config({"BLOCK": each.kwargs["BLOCK"] // 2}) for each in configs if each.kwargs["BLOCK"] < 256]


def all_but_256(configs, named, **_):
    return [each for each in configs if each.kwargs["BLOCK"] < min(named["n"], 256)]


@pytest.mark.parametrize(
    ("through", "options", "pruner", "sizes"),
    # Dynamo itself cannot follow a pruner that makes up configs.
    [(as_operator, {"configs": blocks()}, halved, {32, 64}), (bumping, {"space": BLOCKS}, all_but_256, {64, 128})],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pruner_holds(x, searches, backend, through, options, pruner, sizes):
    compiled(through(autotuned(bump, prune_configs_by={"early_config_prune": pruner}, **options)), backend)(x)
    assert x.unique().tolist() == [1]
    assert {block for block, _ in tried(searches[0])} == sizes


@pytest.mark.parametrize("options", [{"space": SIZES}, {"configs": blocks(32, 64, 128)}])
def test_configs_without_a_traced_grid_are_not_launched(x, searches, monkeypatch, options):
    monkeypatch.setattr(traced, "MAX_GRIDS", 2)
    compiled(bumping(autotuned(bump, **options)))(x)
    assert x.unique().tolist() == [1]
    assert len({block for block, _ in tried(searches[0])}) == 2
    assert {str(trial.status) for trial in searches[0].trials} == {"ok"}


def test_a_config_that_the_user_adds_later_is_not_launched_with_anothers_grid(x):
    tuner = autotuned(bump)
    function = compiled(bumping(tuner))
    function(x)
    tuner.cache |= dict.fromkeys(tuner.cache, triton.Config({"BLOCK": 16}))
    function(x)
    tuner.configs = blocks(8, 128)
    function(x)
    assert (x.unique().tolist(), tuner.best_config.kwargs["BLOCK"]) == ([3], 128)
    tuner.configs = blocks(8, 16)
    with pytest.raises(smarttune.TuningError, match="the configs of bump have been replaced"):
        function(x)
    compiled(bumping(tuner))(x)
    assert x.unique().tolist() == [4]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{"space": SIZES}, {"configs": blocks(32, 64, 128, 256)}])
def test_a_launch_that_overrides_a_tuned_option_is_searched_with_that_value(x, searches, backend, options):
    compiled(bumping(autotuned(bump, **options), num_warps=2), backend)(x)
    assert x.unique().tolist() == [1]
    assert tried(searches[0]) == {(block, 2) for block in SIZES["BLOCK"]}


@pytest.mark.contract
def test_an_eager_operator_searches_a_kernel_that_was_wrapped_outside_it(x, searches):
    wrapped = torch.library.wrap_triton(autotuned(bump))

    @torch.library.triton_op(f"smarttune_traced::op{next(NUMBERS)}", mutates_args=("x",))
    def operation(x: torch.Tensor) -> None:
        wrapped[over_n](x, x.numel())

    operation(x)
    assert (x.unique().tolist(), len(tried(searches[0]))) == ([1], 3)


@pytest.mark.contract
def test_an_exported_program_and_a_bare_wrap_triton_search_the_whole_space(x, searches):
    class Model(torch.nn.Module):
        def forward(self, x):
            torch.library.wrap_triton(tuner)[over_n](x, x.numel())
            return x

    tuner = autotuned(bump, space=SIZES)
    torch.export.export(Model(), (x,), strict=False).module()(x)
    Model()(shorter := x.new_zeros(300))
    assert (x.unique().tolist(), shorter.unique().tolist()) == ([1], [1])
    assert [tried(each) for each in searches] == [set(itertools.product(*SIZES.values()))] * 2


@pytest.mark.parametrize(
    ("grid", "names"),
    [
        (over_n, {"n", "BLOCK"}),
        (lambda meta, n=3: (n,), set()),
        (lambda m: (m["A"] if m["B"] else 1, len("m")), {"A", "B"}),
        (lambda meta: (meta.get("A", 1),), None),
        (lambda meta: over_n(meta), None),
        (lambda meta: (meta["A" + __name__],), None),
        (lambda meta: tuple(meta[name] for name in "AB"), None),
        (lambda *args: (args[0]["A"],), None),
    ],
)
def test_the_names_that_a_grid_reads_are_known_only_if_it_does_nothing_else(grid, names):
    assert traced.names_read_by(grid.__code__) == names


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["tune", "background"])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_cuda_graphs_and_a_backward_pass(searches, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    tuner = autotuned(bump, space=SIZES, mode=mode)

    class Bump(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            tuner[over_n](out := x.clone(), x.numel())
            return out

        @staticmethod
        def backward(context, gradient):
            tuner[over_n](out := torch.cat([gradient, gradient]), 2 * gradient.numel())
            return out[: len(gradient)]

    function = compiled(lambda x: (3 * Bump.apply(x)).sum(), mode="reduce-overhead")
    for value in range(5):
        x = torch.full((5000,), float(value), device="cuda", requires_grad=True)
        (total := function(x)).backward()
        assert (float(total.detach()), x.grad.unique().tolist()) == (15000 * (value + 1), [4])
    assert smarttune.wait(60)
    assert (len(searches), counters["inductor"]["cudagraph_skips"]) == (2, 0)
