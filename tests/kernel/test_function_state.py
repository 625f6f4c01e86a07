"""Functions that keep something between calls, or use what the program has set up."""

import dataclasses
import importlib
import sys
import threading

import pytest
import torch

import smarttune
from smarttune import TuningWarning
from tests.kernel.parts import BLOCKS, double, doubled, faulty, over_n, statuses

CONFIGS = [{"BLOCK": 64}, {"BLOCK": 128}, {"BLOCK": 256}, {"BLOCK": 512, "FAULT": "skips"}]
LIBRARY = """
import functools, torch
from tests.kernel.parts import double, doubled, over_n

@functools.cache
def table(device, block):
    return doubled(torch.arange(200.0, device=device), BLOCK=block)

TABLES = {}

def kept_before_it_is_filled(x):
    if not TABLES:
        TABLES[0] = torch.empty_like(x)
        double[over_n](x, TABLES[0], len(x), BLOCK=256)
    return TABLES[0]

@functools.cache
def workspace(device):
    return torch.empty(200, device=device)
"""


@pytest.fixture(params=["site-packages", "own"])
def library(request, tmp_path, monkeypatch):
    """A worker imports an installed package once, so its caches outlive a trial. The user's own are sent anew."""
    name = f"library_{tmp_path.name}"
    (folder := tmp_path / request.param).mkdir()
    (folder / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module(name)
    del sys.modules[name]


def test_a_cache_neither_keeps_what_a_dry_run_left_nor_hides_skipped_elements(device, library):
    def shifted(x, *, BLOCK, FAULT=None):
        out = library.workspace(x.device)
        double[over_n](x, out, len(x), BLOCK=BLOCK, FAULT=FAULT)
        return out + library.table(x.device, 1024)

    x = torch.randn(200, device=device)
    with pytest.warns(TuningWarning, match="1 of 4 configs of shifted give wrong results"):
        result = smarttune.optimize(
            shifted, (x,), configs=CONFIGS, expected={"return": 2 * x + 2 * torch.arange(200, device=device)}
        )
    assert faulty(result)["skips"].status == "wrong_result"


@pytest.mark.parametrize("library", ["site-packages"], indirect=True)
def test_a_librarys_cache_may_have_an_entry_for_each_config(device, library):
    def shifted(x, *, BLOCK):
        return x + library.table(x.device, BLOCK)

    x = torch.zeros(200, device=device)
    result = smarttune.optimize(shifted, (x,), space=BLOCKS, expected={"return": 2 * torch.arange(200)})
    assert statuses(result) == ["ok"] * 3


def test_in_the_callers_process_no_cache_is_left_half_filled_and_no_tensor_replaced(device):
    class Layer(torch.nn.Module):
        calls = torch.zeros(1, device=device)

        def __init__(self):
            super().__init__()
            self.lock, self.tables, self.mean = threading.Lock(), {}, torch.nn.Buffer(torch.zeros(64, device=device))

        def forward(self, x, *, BLOCK):
            if BLOCK not in self.tables:
                self.tables[BLOCK] = torch.empty_like(x)
                double[over_n](x, self.tables[BLOCK], len(x), BLOCK=BLOCK)
            Layer.calls += 1
            self.mean = self.mean + x
            return self.tables[BLOCK] + self.mean

    layer, x = Layer(), torch.randn(64, device=device)
    with pytest.warns(TuningWarning, match="runs in this process"):
        result = smarttune.optimize(layer, (x,), space=BLOCKS, expected={"return": 3 * x})
    assert statuses(result) == ["ok"] * 3 and not (layer.mean.any() or Layer.calls.any())
    assert layer.tables == {}


@pytest.mark.parametrize("library", ["site-packages"], indirect=True)
def test_in_the_callers_process_a_packages_cache_is_not_left_unfilled(device, library):
    x, lock = torch.randn(64, device=device), threading.Lock()
    with pytest.warns(TuningWarning, match="runs in this process"):
        smarttune.optimize(lambda x, A: lock and library.kept_before_it_is_filled(x) + x, (x,), space={"A": [1]})
    assert torch.equal(library.TABLES[0], 2 * x)


def test_a_module_that_cannot_be_sent_is_not_imported_anew(tmp_path, monkeypatch):
    source = (
        "import threading\nLOCK, SCALE = threading.Lock(), 0\ndef scaled(x, *, A):\n    return LOCK and SCALE * x\n"
    )
    (tmp_path / "set_up_later.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("set_up_later")
    module.SCALE = 3
    with pytest.warns(TuningWarning, match="runs in this process"):
        result = smarttune.optimize(
            module.scaled, (torch.ones(1),), space={"A": [1]}, expected={"return": torch.full((1,), 3)}
        )
    assert statuses(result) == ["ok"]


def test_operators_go_by_name_and_one_that_only_the_caller_has_is_run_there(tmp_path, monkeypatch):
    source = (
        "import torch\nLIBRARY = torch.library.Library('{0}', 'DEF')\nLIBRARY.define('twice(Tensor x) -> Tensor')\n"
    )
    source += "LIBRARY.impl('twice', lambda x: 2 * x, 'CPU')\n"
    monkeypatch.syspath_prepend(tmp_path)
    for module, namespace in (("named_ops", "named_ops"), ("other_name", "hidden_ops")):
        (tmp_path / f"{module}.py").write_text(source.format(namespace))
        importlib.import_module(module)
    relu, x = torch.ops.aten.relu.default, torch.ones(2)
    options = {"space": {"A": [1, 2]}, "expected": {"return": 2 * x}}
    assert statuses(smarttune.optimize(lambda x, A: relu(torch.ops.named_ops.twice(x)), (x,), **options)) == ["ok"] * 2
    with pytest.warns(TuningWarning, match="no other process has its operator in torch.ops.hidden_ops"):
        assert statuses(smarttune.optimize(lambda x, A: torch.ops.hidden_ops.twice(x), (x,), **options)) == ["ok"] * 2


def test_an_optimizer_step_finds_its_gradients(device):
    def step(parameters, *, BLOCK, FAULT=None):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.data -= doubled(parameter.grad, BLOCK=BLOCK, FAULT=FAULT)
                parameter.grad = None

    weight = torch.nn.Parameter(torch.ones(200, device=device))
    weight.grad = torch.ones_like(weight)
    with pytest.warns(TuningWarning, match=r"parameters\[0\] is not as expected"):
        result = smarttune.optimize(step, ([weight],), configs=CONFIGS, expected={"parameters": [-weight.grad]})
    assert statuses(result) == ["ok"] * 3 + ["wrong_result"] and weight.eq(1).all() and weight.grad.eq(1).all()


@dataclasses.dataclass
class Holder:
    value: object = None


@pytest.mark.parametrize(
    ("hand_over", "name"),
    [
        (lambda holder, y: y.numpy(), "return"),
        (lambda holder, y: Holder(y.sum().item()), "return.value"),
        (lambda holder, y: setattr(holder, "value", y), "holder.value"),
    ],
)
def test_results_that_are_no_returned_tensors_are_checked(hand_over, name):
    def function(x, holder, *, BLOCK, FAULT=None):
        return hand_over(holder, doubled(x, BLOCK=BLOCK, FAULT=FAULT))

    with pytest.warns(TuningWarning, match=f"1 of 4 configs.*{name} is not what most configs give"):
        smarttune.optimize(function, (torch.ones(200), Holder()), configs=CONFIGS, top_k=1)


def test_what_cannot_be_checked_or_tuned_is_said():
    def discarding(x, *, BLOCK):
        doubled(x, BLOCK=BLOCK)

    def backward_only(y, *, BLOCK):
        y.backward(torch.ones_like(y), retain_graph=True)

    x = torch.randn(8, requires_grad=True)
    with pytest.warns(TuningWarning, match="nothing checks its configs"):
        smarttune.optimize(discarding, (x,), space={"BLOCK": [64]})
    with pytest.warns(TuningWarning, match="the backward pass stops at y"):
        smarttune.optimize(backward_only, (2 * x,), space={"BLOCK": [64]})
    assert x.grad is None
