"""Record compile times for the prior. Needs no GPU: `python -m models.record [NAME ...]`."""

import argparse
import csv
import itertools
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton.runtime.jit import MockTensor

from models.kernels import RECIPES, Recipe
from smarttune.core.backend import Compiled, Task
from smarttune.core.host import Environment
from smarttune.engine.session import SESSION
from smarttune.triton_compat.compile_worker import COMPILER, CompileJob, compile_job
from smarttune.triton_compat.compiler import Specialiser
from smarttune.triton_compat.shipping import ship
from smarttune.triton_compat.targets import TARGETS
from smarttune.workers.interface import TaskResult

DATA = Path(__file__).parent / "data"


def sample(recipe: Recipe, count: int) -> list[dict[str, int]]:
    product = (dict(zip(recipe.space, values, strict=True)) for values in itertools.product(*recipe.space.values()))
    configs = list(filter(recipe.allowed, product))
    chosen = random.Random(0).sample(range(len(configs)), min(count, len(configs)))
    return [configs[index] for index in sorted(chosen)]


def compile_tasks(recipe: Recipe, configs: list[dict[str, int]]) -> Iterator[Task]:
    target = TARGETS[recipe.target]
    tensors = itertools.chain((MockTensor(dtype) for dtype in recipe.tensors), itertools.repeat(4096))
    arguments = {param.name: next(tensors) for param in recipe.kernel.params if not param.is_constexpr}
    specialise, kernel = Specialiser(recipe.kernel, target), ship(recipe.kernel)
    for config in configs:
        spec = specialise({**arguments, **recipe.fixed, **config})
        yield Task(compile_job, (CompileJob(kernel, ship(spec), target, Environment.capture()),))


def run_task(task: Task, cutoff: float) -> TaskResult | None:
    """One compilation at a time, so that none slows another. None if it was killed at the cutoff."""
    SESSION.engine.run_task(COMPILER, Task(int))  # The worker's start must not count against the cutoff.
    began = time.perf_counter()
    done = SESSION.engine.run_task(COMPILER, task, cutoff)
    return None if time.perf_counter() - began >= cutoff else done


def measure(task: Task, cutoff: float) -> dict[str, Any]:
    done = run_task(task, cutoff)
    if done is None:
        return {"status": "compile_timeout", "compile_s": cutoff}
    if not isinstance(done.answer, Compiled):
        return {"status": done.answer.status if done.answer else "compile_error", "compile_s": round(done.seconds, 3)}
    found = done.answer
    return {
        "status": "ok",
        "compile_s": round(found.seconds, 3),
        **{name: getattr(found, name) for name in ("shared_bytes", "registers", "spills")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RECIPES), help=f"any of {', '.join(RECIPES)} (default: all)")
    parser.add_argument("--configs", type=int, default=120, help="configs sampled from each space")
    parser.add_argument("--cutoff", type=float, default=15.0, help="seconds after which a compilation is killed")
    options = parser.parse_args()
    for name in options.names:
        recipe = RECIPES[name]
        configs = sample(recipe, options.configs)
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["TRITON_CACHE_DIR"] = empty_cache
            results = [measure(task, options.cutoff) for task in compile_tasks(recipe, configs)]
        with (DATA / f"{name}.csv").open("w", newline="") as file:
            columns = [*recipe.space, "status", "compile_s", "shared_bytes", "registers", "spills"]
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(config | result for config, result in zip(configs, results, strict=True))
        print(f"{name}: {len(configs)} configs in {sum(result['compile_s'] for result in results):.0f} s", flush=True)


if __name__ == "__main__":
    main()
