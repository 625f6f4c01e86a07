"""Random kernels for the IR model: a loop over tiles, whose body is a chain of the operations that real kernels use."""

import importlib.util
import random
import sys
from pathlib import Path

from models.kernels import Recipe, area_at_most, powers

_HEAD = """\
import triton
import triton.language as tl


@triton.jit
def kernel(a, b, out, M, N, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr):
    rows, total = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, N, WIDTH * UNROLL):
        for step in tl.static_range(UNROLL):
            span = start + step * WIDTH + tl.arange(0, WIDTH)
            cols = span[None, :]
            inside = (rows < M) & (cols < N)
            x = tl.load(a + rows * N + cols, inside, 0.0).to(tl.float32)
"""
_TAIL = """\
            total += x
    tl.store(out + rows * N + tl.arange(0, WIDTH)[None, :], total, rows < M)
"""
_SQUARE = "tl.load(b + span[:, None] * N + cols)"
_STEPS = (
    "x = x * 1.5 + total",
    "x = tl.where(x > 0, x, 0.1 * x)",
    "x = tl.exp(x)",
    "x = tl.log(tl.abs(x) + 1)",
    "x = tl.erf(x)",
    "x = tl.sin(x)",
    "x = x * tl.sigmoid(x)",
    "x = x / (total + 2)",
    "x = x.to(tl.bfloat16).to(tl.float32)",
    "x += (rows * cols) % M",
    "x += tl.rand(M, rows * N + cols)",
    "x -= tl.max(x, 1)[:, None]",
    "x *= tl.sum(x, 0)[None, :]",
    "x += tl.argmax(x, 1)[:, None]",
    "x = tl.cumsum(x, 0)",
    "x = tl.cumsum(x, 1)",
    "x *= tl.load(b + cols, cols < N)",
    "x += tl.load(b + cols * M + rows, inside)",
    "x += tl.load(b + rows * N + 3 * cols + 1, inside)",
    "tl.store(out + rows * N + cols, x, inside)",
    "tl.store(out + cols * M + rows, x)",
    "tl.atomic_add(out + rows * N + cols, x, inside)",
    f"x = tl.dot(x.to(b.dtype.element_ty), {_SQUARE})",
    f"x = tl.dot(x.to(b.dtype.element_ty), tl.trans({_SQUARE}), total)",
    f"x = tl.dot(x, {_SQUARE}.to(tl.float32), input_precision='ieee')",
    "x = tl.dot(tl.dot(x.to(tl.float16), tl.trans(x.to(tl.float16))).to(tl.float16), x.to(tl.float16))",
)


def generated_kernels(count: int, folder: Path) -> dict[str, Recipe]:
    """Triton reads a kernel's source from its file, so each is written into the folder."""
    recipes = {}
    for number in range(count):
        rng, name = random.Random(number), f"kernel_{number:02}"
        steps = rng.choices(_STEPS, k=rng.randint(1, 5))
        path = folder / f"{name}.py"
        path.write_text(_HEAD + "".join(f"            {step}\n" for step in steps) + _TAIL)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        least = 16 if any("tl.dot" in step for step in steps) else 4
        space = {"HEIGHT": powers(least, 128), "WIDTH": powers(16, 128), "UNROLL": [1, 1, 2, 4]}
        space |= {"num_warps": powers(1, 16), "num_stages": [1, 2, 3]}
        tensors = (rng.choice(["float16", "bfloat16", "float32"]),) * 2 + ("float32",)
        target = rng.choice(["sm_90"] * 4 + ["sm_80", "gfx942"])
        recipes[name] = Recipe(module.kernel, tensors, space, {}, area_at_most("HEIGHT", "WIDTH", 8192), target)
    return recipes
