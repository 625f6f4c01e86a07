"""The launches whose compilations train the IR model: the project's own kernels, fla's, Liger's and generated ones.

A library's operations are called on CPU tensors while no kernel is launched, which shows each kernel's arguments.
"""

import contextlib
import functools
import importlib
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from triton import JITFunction
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import MockTensor

from experiments.kernels import PROBLEMS
from models.generated import generated_kernels
from models.kernels import RECIPES, powers
from models.record import sample
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import TARGETS

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """A kernel with its arguments, and the configs to compile it with."""

    name: str  # Its source and the kernel's name, such as `fla/chunk_fwd_kernel_o`.
    kernel: JITFunction
    arguments: Arguments
    configs: list[Arguments]
    target: str = "sm_90"


def mock_arguments(kernel: JITFunction, dtypes: tuple[str, ...]) -> Arguments:
    """The tensors come first, and every other run-time argument is a size."""
    values = itertools.chain(map(MockTensor, dtypes), itertools.repeat(4096))
    return {param.name: next(values) for param in kernel.params if not param.is_constexpr}


def own(count: int) -> Iterator[Subject]:
    for name, recipe in RECIPES.items():
        arguments = mock_arguments(recipe.kernel, recipe.tensors) | recipe.fixed
        yield Subject(f"own/{name}", recipe.kernel, arguments, sample(recipe, count), recipe.target)


def generated(count: int, kernels: int, folder: Path) -> Iterator[Subject]:
    for name, recipe in generated_kernels(kernels, folder).items():
        arguments = mock_arguments(recipe.kernel, recipe.tensors)
        yield Subject(f"generated/{name}", recipe.kernel, arguments, sample(recipe, count), recipe.target)


def of_landscape(name: str, configs: list[Arguments]) -> Subject:
    """The kernel of a recorded landscape, as it is specialised at sizes that 16 divides."""
    problem = PROBLEMS[name]
    launch = problem.launch(min(problem.shapes[1:], key=sum), "cpu")
    arguments = dict(zip(problem.kernel.arg_names, launch.args, strict=False)) | launch.fixed
    return Subject(f"landscape/{name}", problem.kernel, arguments, configs)


def library(name: str, count: int) -> Iterator[Subject]:
    # The libraries are imported first, so that they do not take the stand-in driver for a GPU.
    rng, operations = random.Random(0), {"fla": _fla_operations, "liger": _liger_operations}[name]()
    with _captured_launches() as launches:
        for operation in operations:
            outputs = operation()
            (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    for kernel, arguments in launches.items():
        configs = {repr(config): config for config in (_varied(kernel, arguments, rng) for _ in range(5 * count))}
        yield Subject(f"{name}/{kernel.__name__}", kernel, arguments, list(configs.values())[:count])


def _varied(kernel: JITFunction, arguments: Arguments, rng: random.Random) -> Arguments:
    """Other warps and stages, and tiles from half to twice the size. The kernel need not stay right, as none is run."""
    tiles = [
        param.name
        for param in kernel.params
        if param.is_constexpr and param.name.startswith("B") and len(param.name) > 1
        if type(arguments.get(param.name)) is int and arguments[param.name] in powers(16, 65536)
    ]
    sizes = {name: max(int(arguments[name] * rng.choice([0.5, 1, 1, 2])), 16) for name in tiles}
    return sizes | {"num_warps": rng.choice([1, 2, 4, 4, 8, 8, 16]), "num_stages": rng.randint(1, 4)}


@contextlib.contextmanager
def _captured_launches() -> Iterator[dict[JITFunction, Arguments]]:
    launches: dict[JITFunction, Arguments] = {}

    def launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        launches.setdefault(kernel, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)

    def first_config(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
        tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(Autotuner, "run", first_config),
        stand_in_driver(TARGETS["sm_90"]),
    ):
        yield launches


def _tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def _fla_operations() -> list[Callable[[], Any]]:
    def op(module: str, name: str, *args: Any) -> Callable[[], Any]:
        return functools.partial(getattr(importlib.import_module(f"fla.{module}"), name), *args)

    q, k, v, gates = (_tensor(2, 256, 4, 64) for _ in range(4))
    decay, beta, x = _tensor(2, 256, 4, dtype=torch.float32), _tensor(2, 256, 4), _tensor(2, 256, 1024)
    return [
        op("ops.gated_delta_rule", "chunk_gated_delta_rule", q, k, v, decay, beta),
        op("ops.gla", "chunk_gla", q, k, v, gates),
        op("ops.gla", "fused_recurrent_gla", q, k, v, gates),
        op("ops.delta_rule", "chunk_delta_rule", q, k, v, beta),
        op("ops.simple_gla", "parallel_simple_gla", q, k, v, decay),
        op("ops.attn", "parallel_attn", q, k, v),
        op("ops.hgrn", "chunk_hgrn", x, x),
    ]


def _liger_operations() -> list[Callable[[], Any]]:
    def op(module: str, name: str, *args: Any) -> Callable[[], Any]:
        return functools.partial(getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply, *args)

    x, y, weight, labels = _tensor(64, 4096), _tensor(64, 4096), _tensor(4096), torch.zeros(64, dtype=torch.long)
    heads, angles = _tensor(2, 16, 32, 128), torch.zeros(1, 32, 128)
    return [
        op("rms_norm", "LigerRMSNormFunction", x, weight, 1e-6),
        op("layer_norm", "LigerLayerNormFunction", x, weight, weight, 1e-6),
        op("group_norm", "LigerGroupNormFunction", _tensor(4, 16, 1024), _tensor(16), _tensor(16), 16, 4, 1e-6),
        op("geglu", "LigerGELUMulFunction", x, y),
        op("swiglu", "LigerSiLUMulFunction", x, y),
        op("softmax", "LigerSoftmaxFunction", x),
        op("sparsemax", "LigerSparsemaxFunction", x, -1),
        op("cross_entropy", "LigerCrossEntropyFunction", x, labels, None),
        op("kl_div", "LigerKLDivLossFunction", x, y.detach()),
        op("jsd", "LigerJSDFunction", x, y.detach()),
        op("tvd", "LigerTVDLossFunction", x, y.detach()),
        op("rope", "LigerRopeFunction", heads, heads, angles, angles),
        op("poly_norm", "LigerPolyNormFunction", x, _tensor(3), _tensor()),
    ]
