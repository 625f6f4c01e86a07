"""The operations of fla-core, Liger-Kernel and mamba-ssm whose launches `record_libraries.py` records."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

# Runs an operation forward, with new inputs on torch's default device.
Operation = Callable[[], Any]


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    if module.startswith("mamba_ssm") and "mamba_ssm" not in sys.modules:
        # The package's own `__init__` imports its CUDA extension, which the Triton kernels do not need.
        spec = importlib.util.find_spec("mamba_ssm")
        if spec is not None:
            sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    return getattr(importlib.import_module(module), name)


def leaf(tensor: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return tensor.to(dtype).requires_grad_()


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return leaf(torch.randn(shape), dtype)


def decay(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return leaf(logsigmoid(torch.randn(shape)) / 16, dtype)


def attention(name: str, shape: tuple[int, int, int, int], gate: str = "", *, packed: bool = False) -> Any:
    """An operation of `fla.ops`. The shape is batch, length, heads and head size. `gate` is "head" or "channel"."""
    function = find(f"fla.ops.{name}")
    parameters = inspect.signature(function).parameters
    heads = shape[:3]
    inputs = {each: leaf(normalize(torch.randn(shape), dim=-1) / 2) for each in ("q", "k", "v", "r", "p", "a", "b")}
    inputs |= {"w": decay(*shape), "gk": decay(*shape), "u": randn(*shape[2:]), "s": randn(*heads, 64)}
    inputs = {each: value for each, value in inputs.items() if each in parameters}
    if "beta" in parameters:
        inputs["beta"] = leaf(torch.rand(heads))
    if gate:
        inputs["g"] = decay(*{"head": heads, "channel": shape, "slot": (*heads, 64)}[gate])
    if packed:
        inputs["cu_seqlens"] = torch.tensor([0, shape[1] // 5, shape[1] // 2, shape[1]], dtype=torch.int32)
    return function(**inputs)


def fla_layers(tokens: int, width: int) -> Any:
    x = randn(2, tokens // 2, width)
    heads = randn(2, tokens // 2, width // 64, 64)
    labels = torch.randint(width, (tokens,))

    def layer(name: str, *args: Any, **kwargs: Any) -> Any:
        return find(f"fla.modules.{name}")(*args, **kwargs).bfloat16()

    return [
        layer("RMSNorm", width)(x),
        layer("LayerNorm", width, bias=True)(x),
        layer("FusedRMSNormGated", 64)(heads, heads * 2),
        layer("ShortConvolution", width, 4, backend="triton")(x),
        layer("RotaryEmbedding", 64)(heads, heads * 2),
        layer("FusedCrossEntropyLoss")(x.view(tokens, width), labels),
        layer("L2Norm")(heads),
        find("fla.modules.activations.swiglu")(x, x * 2),
        find("fla.modules.token_shift.token_shift")(x),
    ]


def liger(module: str, name: str, *args: Any) -> Any:
    return find(f"liger_kernel.ops.{module}.Liger{name}Function").apply(*args)


def liger_layers(tokens: int, width: int, vocabulary: int) -> Any:
    def x() -> torch.Tensor:
        return randn(tokens, width) * 1

    def heads() -> torch.Tensor:
        return randn(1, tokens, width // 128, 128).transpose(1, 2) * 1

    weight = randn(width)
    angles = torch.randn(1, tokens, 128).bfloat16()
    return [
        liger("rms_norm", "RMSNorm", x(), weight, 1e-6),
        liger("fused_add_rms_norm", "FusedAddRMSNorm", x(), x(), weight, 1e-6),
        liger("layer_norm", "LayerNorm", x(), weight, randn(width), 1e-6),
        liger("swiglu", "SiLUMul", x(), x()),
        liger("geglu", "GELUMul", x(), x()),
        liger("rope", "Rope", heads(), heads(), angles.cos(), angles.sin()),
        liger("softmax", "Softmax", x()),
        liger("dyt", "DyT", x(), randn(1), weight, randn(width)),
        liger("kl_div", "KLDivLoss", x().log_softmax(-1), x().softmax(-1).detach()),
        liger("cross_entropy", "CrossEntropy", randn(256, vocabulary) * 1, torch.randint(vocabulary, (256,)), None),
    ]


def liger_moe(tokens: int, experts: int, hidden: int, width: int) -> Any:
    scores, chosen = torch.randn(tokens, experts).topk(4)
    weights = randn(experts, 2 * width, hidden), randn(experts, hidden, width)
    return liger("fused_moe", "FusedMoE", randn(tokens, hidden), *weights, chosen.int(), leaf(scores.softmax(-1)))


def mamba2(length: int, heads: int, head_size: int, state: int, chunk: int) -> Any:
    x, z = (randn(2, length, heads, head_size) for _ in range(2))
    b, c = (randn(2, length, 1, state) for _ in range(2))
    a = leaf(-torch.rand(heads), torch.float32)
    skip, bias = (randn(heads, dtype=torch.float32) for _ in range(2))
    scan = find("mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined")
    return scan(x, randn(2, length, heads), a, b, c, chunk, D=skip, z=z, dt_bias=bias, dt_softplus=True)


def mamba3(length: int, heads: int, head_size: int, state: int) -> Any:
    q, k = (randn(2, length, 1, state) for _ in range(2))
    step = torch.rand(2, heads, length) / 10
    steps = leaf(-step, torch.float32), leaf(step, torch.float32), leaf(step)
    biases = (randn(heads, state, dtype=torch.float32) for _ in range(2))
    angles = randn(2, length, heads, state // 4, dtype=torch.float32)
    combined = find("mamba_ssm.ops.triton.mamba3.mamba3_siso_combined.mamba3_siso_combined")
    return combined(q, k, randn(2, length, heads, head_size), *steps, *biases, angles)


def mamba_layers(tokens: int, width: int) -> Any:
    x = randn(tokens, width)
    return [
        find("mamba_ssm.ops.triton.layer_norm.rms_norm_fn")(x, randn(width), None, residual=x * 2),
        find("mamba_ssm.ops.triton.layernorm_gated.rmsnorm_fn")(x, randn(width), None, z=x * 2),
        find("mamba_ssm.ops.triton.k_activations.swiglu")(x),
    ]


def _named(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[str, Operation]:
    words = ("x".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in (*args, *kwargs))
    return " ".join([function.__name__, *words]), functools.partial(function, *args, **kwargs)


SMALL = (2, 1024, 4, 64)
LARGE = (2, 4096, 8, 128)
OPERATIONS = dict(
    [
        _named(attention, "chunk_gated_delta_rule", SMALL, "head"),
        _named(attention, "chunk_gla", SMALL, "channel"),
        _named(mamba2, 2048, 32, 64, 128, 256),
        _named(liger_layers, 4096, 4096, 32000),
        _named(liger_moe, 2048, 32, 2048, 768),
        _named(attention, "chunk_gated_delta_rule", LARGE, "head"),
        _named(attention, "chunk_gla", LARGE, "channel"),
        _named(attention, "chunk_kda", LARGE, "channel"),
        _named(fla_layers, 4096, 2048),
        _named(mamba_layers, 4096, 2048),
        _named(attention, "chunk_rwkv7", (2, 2048, 16, 64)),
        _named(attention, "chunk_delta_rule", (4, 2048, 16, 64)),
        _named(mamba3, 2048, 16, 64, 64),
        _named(attention, "chunk_retention", LARGE),
        _named(attention, "chunk_rwkv6", SMALL),
        _named(attention, "parallel_attn", LARGE),
        _named(attention, "chunk_comba", SMALL, "head"),
        _named(attention, "chunk_gsa", SMALL, "slot"),
        _named(attention, "chunk_gated_delta_rule", (2, 8192, 4, 64), "head"),
        _named(attention, "chunk_gla", (2, 8192, 4, 64), "channel"),
        _named(attention, "chunk_kda", (2, 512, 8, 128), "channel"),
        _named(attention, "chunk_gated_delta_rule", (2, 512, 8, 128), "head"),
        _named(liger_layers, 1024, 768, 128256),
        _named(attention, "fused_recurrent_gla", SMALL),
        _named(attention, "fused_chunk_linear_attn", SMALL),
        _named(attention, "parallel_simple_gla", SMALL, "head"),
        _named(attention, "parallel_forgetting_attn", SMALL, "head"),
        _named(attention, "fused_recurrent_delta_rule", SMALL),
        _named(attention, "chunk_abc", SMALL),
        _named(attention, "parallel_based", (2, 1024, 4, 16)),
        _named(mamba2, 1024, 8, 128, 64, 64),
        _named(attention, "chunk_delta_rule", (1, 4096, 8, 128), packed=True),
        _named(attention, "chunk_linear_attn", (2, 2048, 4, 256)),
        _named(attention, "chunk_kda", SMALL, "channel"),
        _named(fla_layers, 1024, 512),
        _named(attention, "chunk_gated_delta_rule", (2, 2048, 4, 256), "head"),
        _named(attention, "chunk_gla", (1, 4096, 16, 32), "channel", packed=True),
        _named(liger_moe, 256, 8, 1024, 2048),
    ]
)
