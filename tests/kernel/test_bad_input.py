import pytest
import torch
import triton

import smarttune
from smarttune.engine.session import SESSION
from tests.kernel.parts import BLOCKS, double, over_n, vectors, workers

X, OUT, N = vectors("cpu")
CASES = [
    ({"space": {}}, "space is empty"),
    ({"space": {"BLOCK": []}}, r"space\['BLOCK'\] is empty"),
    ({"space": {"BLOCK": 64}}, "must be a list of values, got 64"),
    ({"space": None}, "give one of space= and configs="),
    ({"configs": [triton.Config({"BLOCK": 64})]}, "not both"),
    ({"space": None, "configs": []}, "configs is empty"),
    ({"space": None, "configs": [{"BLOCK": 64}]}, r"configs\[0\] must be a triton.Config"),
    ({"constraint": lambda config: False}, "constraint rejects all 3 configs"),
    ({"constraint": lambda config: config["BLOK"]}, "constraint fails on .*KeyError"),
    ({"space": {"BLOK": [64]}}, "'BLOK' is neither a parameter of double.*did you mean 'BLOCK'"),
    ({"kwargs": {"CAUSAL": True}}, "'CAUSAL' is neither a parameter"),
    ({"space": BLOCKS | {"num_warps": [4, 3]}}, "num_warps must be a power of two from 1 to 32, got 3"),
    ({"space": BLOCKS | {"num_stages": [2.5]}}, "num_stages must be a whole number"),
    ({"space": {"BLOCK": [[64]]}}, r"Triton cannot take BLOCK=\[64\]"),
    ({"space": {"BLOCK": [object()]}}, "Triton cannot take BLOCK="),
    ({"args": (X.numpy(), OUT, N)}, "Triton cannot take x="),
    ({"args": (X, OUT)}, "double has no value for n: args has 2 arguments"),
    ({"args": (X, OUT, N, 64)}, "BLOCK is tuned, but args gives it too"),
    ({"args": (X, OUT, N, 1, 2, 3)}, "args has 6 arguments, but double.* takes 5"),
    ({"args": X}, "args must be a tuple"),
    ({"kwargs": {"n": N}}, "n is given in both args and kwargs"),
    ({"args": (X.to("meta"), OUT, N)}, "x must be a dense CPU or CUDA tensor"),
    ({"kernel": print}, "decorated with @triton.jit"),
    ({"grid": 8}, "grid must be a tuple"),
    ({"grid": lambda meta: meta["SIZE"]}, "cannot be launched with .*KeyError: 'SIZE'"),
    ({"expected": {"y": X}}, "expected names 'y', but the tensor arguments are x, out"),
    ({"expected": {"out": torch.zeros(3)}}, r"has shape \(3,\), but out has \(200,\)"),
    ({"max_trials": 0}, "max_trials must be a whole number of at least 1, got 0"),
    ({"max_seconds": 0}, "max_seconds must be a number of seconds above 0"),
    ({"compile_timeout": float("nan")}, "compile_timeout must be"),
    ({"run_timeout": -1}, "run_timeout must be"),
    ({"workers": 0}, "workers must be"),
    ({"top_k": True}, "top_k must be"),
    ({"timer": "gpu"}, "timer must be one of"),
    ({"sampler": "tpe"}, "sampler must be an Optuna sampler"),
    ({"storage": "nosuch://place"}, "cannot open the storage URL"),
    ({"storage": __file__}, "is no Optuna journal"),
]


@pytest.mark.parametrize(("change", "message"), CASES, ids=[message[:30] for _, message in CASES])
def test_bad_input_is_refused_before_any_worker_starts(change, message, empty_store):
    SESSION.pool.close()
    before = {worker.pid for worker in workers()}
    with pytest.raises(smarttune.TuningError, match=message):
        smarttune.optimize(**{"kernel": double, "args": (X, OUT, N), "grid": over_n, "space": BLOCKS} | change)
    assert {worker.pid for worker in workers()} <= before
    assert not empty_store.exists()
