"""`smarttune export --format python`."""

import ast
import itertools
import json
import math
import runpy
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from smarttune.cli import main
from tests.made_up_winners import publish

OBJECTS = {"traits": {"values": "digest"}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned.py"


@pytest.fixture
def load(path):
    def run(*options):
        assert main(["export", str(path), "--format", "python", *options]) == 0
        module = types.ModuleType("tuned")
        exec(path.read_text(), vars(module))
        return module

    return run


@pytest.fixture
def block(load):
    """Gives a function from a key of `matmul` to its block, for what is stored by now."""

    def run(*options):
        select = load(*options).select
        return lambda **key: select("matmul", **key)["BLOCK"]

    return run


def test_sizes_are_rounded_up_within_the_same_layer(block):
    for m, n in [*itertools.product((16, 64, 1024), (512, 4096)), (8192, 14336), (70, 14336)]:
        publish({"M": m, "N": n}, f"{m}x{n}")
    at = block()
    assert [at(M=m, N=4096) for m in (0, 16, 17, 64, 65, 5000)] == [f"{m}x4096" for m in (16, 16, 64, 64, 1024, 1024)]
    assert [at(M=np.int64(64), N=600), at(M=20, N=500), at(N=14336, M=71)] == ["64x4096", "64x512", "8192x14336"]


def test_other_values_match_before_sizes_and_ties_go_to_the_widest_dtype(block):
    publish({"M": 64, "CAUSAL": False, "x.dtype": "float16"}, 1)
    publish({"M": 64, "CAUSAL": False, "x.dtype": "float32"}, 2)
    publish({"M": 64, "CAUSAL": False, "x.dtype": "int8"}, 3)
    publish({"M": 4096, "CAUSAL": False, "x.dtype": "bfloat16"}, 4)
    publish({"M": 4096, "CAUSAL": True, "x.dtype": "float16"}, 5)
    publish({"M": 128, "CAUSAL": False, "x.dtype": "float16", "bias.dtype": "float16"}, 6)
    at, half = block(), torch.ones(2).half()
    assert [at(M=64, **{"x.dtype": each}) for each in ("bfloat16", torch.bfloat16, tl.bfloat16)] == [4] * 3
    assert [at(M=64, x=each) for each in (half, torch.float16, np.ones(2, "float16"))] == [1] * 3
    assert [at(M=64), at(M=64, CAUSAL=True), at(M=64, bias=half)] == [2, 5, 6]
    assert at(M=128, x=half, CAUSAL=False, bias=None, mask=None) == 1


@pytest.mark.parametrize(
    "stored",
    [
        lambda rows: {"x": f"({rows}, 64)", "x.dtype": "float32"},
        lambda rows: {"x": f"float32[{rows}, 64]", "scale": "float"},
        lambda rows: {"x": f"float32[up to {rows * 64}]"},
    ],
)
def test_tensors_and_shapes_fit_the_keys_of_every_entry_point(block, stored):
    for rows in (128, 512, 2048):
        publish(stored(rows), rows)
    at, x = block(), torch.empty(511, 64)
    assert [at(x=each) for each in (x, x.shape, [128, 64], (513, 64))] == [512, 512, 128, 2048]
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_layouts_tuples_and_multiples_of_16(load):
    publish({"x": "float32[8, 4]"}, 1)
    publish({"x": "float32[8, 4] strides [1, 8]"}, 2)
    for block, dtypes in enumerate(["float32 float32", "float32 int64"]):
        publish({"xs": "((8), (2, 3))", "xs.dtype": dtypes}, block, kernel="pairs")
    for block, n in enumerate(["up to 1024", "up to 1024 in steps of 16", "up to 512 in steps of 16"]):
        publish({"n": n}, block, kernel="plain")
    select = load().select
    assert [select("matmul", x=x)["BLOCK"] for x in (torch.ones(8, 4), torch.ones(4, 8).T)] == [1, 2]
    pairs = [(torch.ones(8), torch.ones(2, 3, dtype=dtype)) for dtype in (torch.float32, torch.int64)]
    assert [select("pairs", xs=xs)["BLOCK"] for xs in pairs] == [0, 1]
    assert [select("plain", n=n)["BLOCK"] for n in (1000, 528, 512)] == [0, 1, 2]


def test_names_in_the_key_and_errors(load):
    for size in (3, 5):
        publish({"kernel": size, "device": size}, size, kernel="conv")
    select = load().select
    assert select("conv", kernel=3) == select("conv", device=3) == select(kernel="conv", device=3) == {"BLOCK": 3}
    select("conv", kernel=5).clear()
    assert select("conv", kernel=5) == {"BLOCK": 5}
    with pytest.raises(KeyError, match=r"no winners of 'cnov'; the kernels are \['conv'\]"):
        select("cnov")
    with pytest.raises(TypeError, match=r"has no 'size'; its names are \['device', 'kernel'\]"):
        select("conv", size=3)


def test_several_devices_compilers_and_timers(block, capsys, monkeypatch):
    publish({"M": 1}, 1, device="NVIDIA A100")
    publish({"M": 1}, 2, compiler=f"triton {triton.__version__}")
    publish({"M": 1}, 3, compiler="triton 9.9")
    publish({"M": 1}, 4, compiler=f"triton {triton.__version__}", timer="wall")
    publish({"M": 1}, 5, compiler=f"triton {triton.__version__}", conditions={"variables": "TRITON_DEBUG=1"})
    monkeypatch.setitem(sys.modules, "torch", None)
    at = block()
    assert "matmul has winners for NVIDIA A100, NVIDIA H100" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="uses its winners for 'NVIDIA H100'; pass device=") as caught:
        assert at(M=1) == 2
    assert caught[0].filename == __file__
    assert [at(device="A100"), at(compiler="9.9"), at(timer="wall"), at(compiler="DEBUG")] == [1, 3, 4, 5]
    with pytest.raises(KeyError, match="for the device 'B200'"):
        at(device="B200")
    assert block("--where", "device=*A100")(M=1) == 1
    cuda = types.SimpleNamespace(is_initialized=lambda: True, get_device_name=lambda: "NVIDIA A100")
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    assert block()(M=1) == 1


def test_kernels_that_share_a_name(block, capsys):
    publish({"rows": 8}, 1, at="norm:matmul", source="1" * 16, timer="device, then do_bench")
    publish({"M": 8}, 2, at="old:matmul", source="2" * 16)
    publish({"M": 64}, 3, at="new:matmul", source="3" * 16)
    at = block()
    assert "has the sources 22222222, 33333333" in capsys.readouterr().err
    assert [at(rows=9), at(M=8), at(M=9), at(M=9, source="2222")] == [1, 2, 3, 2]


def test_values_that_are_stored_as_text(load, capsys):
    stored = {"T": "fp16", "U": "torch.int8", "S": "(1, (2), bf16, 0.5)", "I": "-inf", "F": "relu#0123abcd"}
    publish({}, stored | {"pre_hook": 1, "num_warps": 4}, **OBJECTS)
    publish({}, stored, kernel="strings")
    publish({}, stored, kernel="release", conditions=None)
    module = load()
    notes = capsys.readouterr().err
    assert "unless the module's OBJECTS has them: relu\n" in notes and "pre_hook" in notes
    live = {"T": tl.float16, "U": torch.int8, "S": (1, (2,), tl.bfloat16, 0.5), "I": -math.inf, "num_warps": 4}
    assert module.select("matmul", calls_hook=True) == live | {"F": "relu#0123abcd"}
    module.OBJECTS["relu"] = max
    assert module.select("matmul", calls_hook=True)["F"] is max
    assert module.select("strings") == stored
    assert module.select("release") == stored | {"S": (1, (2,), "bf16", 0.5), "I": -math.inf}


def test_names_and_strings_stay_data_and_the_module_stands_alone(load, path, tmp_path):
    texts = [
        '"""\nraise SystemExit(3)\n"""',
        "'''\r#\\",
        '"+exit(4)+"',
        "\0\u2028\ud800\U0001f600{0}",
        "(" * 300 + ")" * 300,
    ]
    for place, text in enumerate(texts):
        name = text.replace("\0", "").replace("\ud800", "")
        fields = dict.fromkeys(("device", "compiler", "timer", "source"), text)
        publish({text: text[:100]}, {text: text}, kernel=name, **fields)
        publish({}, {"V": text}, kernel=f"objects {place}", **OBJECTS)
    module = load()
    for name, (about,) in module.WINNERS.items():
        ((key, config),) = about["winners"]
        assert module.select(name, **key) == config
        assert not key or config == {about["device"]: about["device"]}
    text = path.read_text()
    assert text.isascii() and len(module.WINNERS) == 2 * len(texts)
    ast.parse(text, feature_version=(3, 9))
    source = "import json, runpy; print(json.dumps(runpy.run_path('tuned.py')['select']('objects 0')))"
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", source], cwd=tmp_path)
    assert json.loads(output) == {"V": texts[0]}


def test_the_text_depends_only_on_the_selected_winners(path, capsys, monkeypatch, tmp_path):
    texts = []
    for order in (1, -1):
        monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / str(order)))
        for kernel, m in [("a", 1), ("a", 2), ("b", 1), ("other", order)][::order]:
            publish({"M": m}, m, kernel=kernel)
        assert main(["export", "--format", "python", "--kernel", "?"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
    path.write_text(texts[0])
    assert list(runpy.run_path(path)["WINNERS"]) == ["a", "b"]
    assert main(["export", str(path)]) == 0
    assert len(json.loads(path.read_text())["winners"]) == 4
