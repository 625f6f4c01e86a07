"""The decorator under CUDA graphs and torch.compile."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.dispatch.dispatcher import Dispatcher
from tests.kernel.parts import BLOCKS, LARGE_SPACE, autotuned, block_of_n, blocks, doubles, over_n, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")


@pytest.mark.gpu
@pytest.mark.parametrize("known", [True, False])
def test_a_new_key_during_capture_runs_on_a_known_config_and_is_tuned_later(searches, known):
    tuner = autotuned(policy=block_of_n)
    if known:
        doubles(tuner, "cuda", 600)
    (x, out, n), graph = vectors("cuda", 3001), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tuner[over_n](x, out, n)
    assert (tuner.best_config.kwargs["BLOCK"], len(searches)) == (128 if known else 64, known)
    x.normal_()
    graph.replay()
    assert torch.equal(out, 2 * x)
    assert doubles(tuner, "cuda", 3001).kwargs["BLOCK"] == 256


@triton.jit
def plain_double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def through(tuner):
    def function(x):
        out = torch.zeros_like(x)
        tuner[over_n](x, out, x.numel())
        return out + 1

    return function


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"space": BLOCKS}, {"space": BLOCKS, "prune_configs_by": {"early_config_prune": lambda c, n, **_: c[:2]}}],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile(options):
    torch._dynamo.reset()
    x, function = torch.randn(5000, device="cuda"), through(autotuned(plain_double, **options))
    assert torch.equal(torch.compile(function, fullgraph=True)(x), 2 * x + 1)
    assert torch.equal(function(x), 2 * x + 1)


@pytest.mark.parametrize("options", [{"configs": blocks()}, {"space": LARGE_SPACE}, {"configs": blocks(*range(1, 50))}])
@pytest.mark.contract
def test_torch_finds_no_choice_in_the_tuner_itself(options):
    tuner = autotuned(plain_double, **options)
    with torch._guards.tracing(torch._guards.TracingContext(None)):
        assert len(tuner.configs) == 1


@pytest.mark.parametrize("options", [{"configs": blocks()}, {"space": LARGE_SPACE}])
@pytest.mark.contract
def test_dynamos_guards_hold_when_a_winner_arrives(launch_device, options, monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    torch._dynamo.reset()
    pruning = {"early_config_prune": lambda configs, named, **_: configs[:2]}
    function, graphs = through(autotuned(plain_double, prune_configs_by=pruning, **options)), []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda x: (x,)

    x, compiled = torch.randn(500, device=launch_device), torch.compile(function, backend=backend, fullgraph=True)
    for each in (compiled, function, compiled):
        each(x)
    assert len(graphs) == 1
    assert "triton_kernel_wrapper" in graphs[0].code


def exported(tuner, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return through(torch.library.wrap_triton(tuner))(x)

    return torch.export.export(Model(), (x,), strict=False).module()(x)


def as_triton_op(tuner, x):
    @torch.library.triton_op(f"smarttune_test::op{id(tuner)}", mutates_args=())
    def operation(x: torch.Tensor) -> torch.Tensor:
        return through(torch.library.wrap_triton(tuner))(x)

    eager, compiled = operation(x), torch.compile(operation, backend="inductor" if x.is_cuda else "aot_eager")(x)
    return torch.minimum(eager, compiled)


def after_a_graph_break(tuner, x):
    torch.utils._triton.has_triton = lambda **_: False  # So torch leaves the launch to Python.
    return torch.compile(through(tuner), backend="aot_eager")(x)


TRACED = []
PATHS = {
    "wrap_triton": lambda tuner, x: through(torch.library.wrap_triton(tuner))(x),
    "aot_eager": lambda tuner, x: torch.compile(through(tuner), backend="aot_eager", fullgraph=True)(x),
    "dynamic": lambda tuner, x: torch.compile(through(tuner), backend="eager", dynamic=True, fullgraph=True)(x),
    "inductor": lambda tuner, x: torch.compile(through(tuner), fullgraph=True)(x),
    "export": exported,
    "triton_op": as_triton_op,
    "graph break": after_a_graph_break,
}
# At 300 elements the policy picks 64, which with the grid of the earlier winner, 256, would leave most of them out.
KINDS = {
    "space": {"space": BLOCKS},
    "list": {"configs": blocks()},
    "constrained": {"configs": blocks(), "constraint": bool},
}


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("space", "tune"), ("space", "retune"), ("list", "tune"), ("list", "frozen"), ("constrained", "tune")],
)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:SMARTTUNE_MODE is frozen")
def test_every_path_through_torch_launches_a_config_with_its_own_grid(launch_device, path, kind, mode, monkeypatch):
    if (path, launch_device) == ("inductor", "cpu"):
        pytest.skip("Inductor needs a GPU for Triton kernels")
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    torch._dynamo.reset()
    tuner = autotuned(plain_double, policy=block_of_n, **KINDS[kind])
    assert doubles(tuner, launch_device, 1024).kwargs["BLOCK"] == 256
    monkeypatch.setenv("SMARTTUNE_MODE", mode)
    x = torch.rand(300, device=launch_device) + 1
    for _ in range(2):
        assert torch.equal(PATHS[path](tuner, x), 2 * x + 1)
        doubles(tuner, launch_device, 300)


@pytest.mark.parametrize("decorator", [smarttune.autotune, triton.autotune])
@pytest.mark.contract
def test_dynamo_never_traces_the_dispatcher(launch_device, decorator, monkeypatch):
    from torch._dynamo.comptime import comptime

    def run(*args):
        comptime(lambda context: TRACED.append(context))
        return dispatchers_run(*args)

    dispatchers_run = Dispatcher.run
    monkeypatch.setattr(Dispatcher, "run", run)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: False)
    torch._dynamo.reset()
    TRACED.clear()
    x = torch.rand(300, device=launch_device)
    with smarttune.install():
        tuner = decorator(blocks(), key=["n"])(plain_double)
        assert torch.equal(after_a_graph_break(tuner, x), 2 * x + 1)
    assert not TRACED
