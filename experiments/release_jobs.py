"""One checkout's side of `release_benchmark.py`, which runs this file as `release_jobs.py CHECKOUT JOB RUN`.

Nothing of `smarttune` or `experiments` is imported at the top, because both must come from that checkout.
"""

import contextlib
import csv
import io
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Row = dict[str, Any]
HERE = Path(__file__).resolve().parent.parent
READY = "ready for a turn"
# The search's constants were chosen on landscapes of the first four kernels.
KERNELS = [
    ("matmul", (2048, 2048, 2048)),
    ("attention", (32, 1024)),
    ("layernorm", (4096, 4096)),
    ("softmax", (4096, 1024)),
    ("tma_matmul", (2048, 2048, 2048)),
    ("attention_backward", (32, 1024, 64)),
]
MATMUL_SHAPES = HERE / "models" / "matmul_shapes.csv"
SAMPLED_SHAPES = 12
LANDSCAPES = sorted((HERE / "models" / "landscapes").glob("*.csv"))
LAUNCH_TURNS = 20
LIST_ROUNDS = 4


def empty_caches(folder: Path) -> None:
    from experiments.processes import cache_variables

    os.environ |= cache_variables(folder)


def workers_cpu_seconds() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def wait_for_turn() -> None:
    # Workers killed at a search's end are replaced at once, and their start must not slow the other checkout.
    for _ in range(50):
        before = workers_cpu_seconds()
        time.sleep(0.2)
        if abs(workers_cpu_seconds() - before) < 0.05:
            break
    print(READY, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def search(name: str, shape: tuple[int, ...], seed: int, caches: Path) -> tuple[Row, Callable[..., list[float]]]:
    """One turn of `optimize`, and a function that times its winner and some other configs with Triton's timer."""
    import smarttune
    from experiments.gpu_benchmark import time_side_by_side
    from experiments.hard_kernels import HARD_PROBLEMS
    from experiments.kernels import PROBLEMS, check_output

    problem = (PROBLEMS | HARD_PROBLEMS)[name]
    launch = problem.launch(shape, "cuda")
    empty_caches(caches)
    options: dict[str, Any] = {"kwargs": launch.fixed, "space": problem.space, "constraint": problem.allowed}
    wait_for_turn()
    began = time.perf_counter()
    result = smarttune.optimize(problem.kernel, launch.args, launch.grid, seed=seed, **options)
    row = {
        "seconds": time.perf_counter() - began,
        "case": f"{name}@{'x'.join(map(str, shape))}",
        "winner": (winner := result.best_config.all_kwargs()),
        "ms": result.best_ms,
        "phases": result.breakdown,
        # These tell a search that tries more configs from a host that compiles more slowly.
        "trials": len(result.trials),
        "median_compile_s": statistics.median(trial.compile_s or 0.0 for trial in result.trials if trial.built),
    }

    def time_again(*others: dict[str, int]) -> list[float]:
        problem.kernel[launch.grid](*launch.args, **launch.fixed, **winner)
        check_output(launch)
        return time_side_by_side(problem.kernel, launch, [winner, *others])

    return row, time_again


def measure_first(run: int, folder: Path) -> Iterator[Row]:
    row, _ = search(*KERNELS[run % len(KERNELS)], run, folder / "first")
    yield row | {"jobs": ["`optimize`, a process's first kernel"]}


def measure_optimize(run: int, folder: Path) -> Iterator[Row]:
    yield from measure_first(run, folder)
    for turn, (name, shape) in enumerate(KERNELS, start=1):
        row, _ = search(name, shape, 100 * turn + run, folder / name)
        yield row | {"jobs": [f"`optimize`, warm workers: {name}", "`optimize`, warm workers"]}


def recorded_best_configs() -> dict[tuple[int, ...], dict[str, int]]:
    """At shapes that are spread evenly over the recording."""
    with MATMUL_SHAPES.open() as file:
        rows = list(csv.DictReader(file))
    names, columns = list(rows[0])[: list(rows[0]).index("status")], [each for each in rows[0] if "@" in each]
    found = {}
    for place in range(SAMPLED_SHAPES):
        column = columns[int((place + 0.5) * len(columns) / SAMPLED_SHAPES)]
        _, best = min((float(row[column]), [int(row[name]) for name in names]) for row in rows if row[column])
        found[tuple(map(int, column.removeprefix("ms@").split("x")))] = dict(zip(names, best, strict=True))
    return found


def measure_winners(run: int, folder: Path) -> Iterator[Row]:
    for turn, (shape, recorded) in enumerate(recorded_best_configs().items()):
        row, time_again = search("matmul", shape, 100 * turn + run, folder / str(turn))
        # Two timings of one config would measure only the timer's noise.
        ours, theirs = (1.0, 1.0) if recorded.items() <= row["winner"].items() else time_again(recorded)
        yield row | {"jobs": ["`optimize`, a matmul's shapes"], "slowdown": ours / theirs}


def measure_sweep(run: int, folder: Path) -> Iterator[Row]:
    import smarttune
    from experiments.sweep_benchmark import SHAPES, launch

    empty_caches(folder)
    wait_for_turn()
    result = smarttune.sweep(launch, SHAPES)
    if result.failed:
        raise SystemExit(str(result))
    ms = statistics.geometric_mean(row.winners[0].ms or 0.0 for row in result.rows)
    yield {"jobs": ["the sweep of 32 shapes"], "seconds": result.seconds, "ms": ms, "phases": result.breakdown}


def measure_fla(run: int, folder: Path) -> Iterator[Row]:
    import smarttune
    from experiments.fla_benchmark import make_calls, seconds

    empty_caches(folder)
    smarttune.install()
    call = make_calls("chunk_gated_delta_rule")[0]
    wait_for_turn()
    yield {"jobs": ["fla's first call"], "seconds": seconds(call)}


def measure_launch(run: int, folder: Path) -> Iterator[Row]:
    """The host's time, on a shape so small that the GPU keeps up."""
    import torch
    import triton

    import smarttune
    from experiments.kernels import PROBLEMS
    from experiments.list_benchmark import CONFIGS, KEY

    empty_caches(folder)
    problem, launch = PROBLEMS["matmul"], PROBLEMS["matmul"].launch((64, 64, 64), "cuda")
    kernel, configs = problem.kernel, CONFIGS[:2]
    pruning = {"early_config_prune": lambda configs, named, **_: configs if named["M"] > 1 else configs[:1]}
    tritons, ours = (make(configs, KEY)(kernel) for make in (triton.autotune, smarttune.autotune))
    pruned = smarttune.autotune(configs, KEY, prune_configs_by=pruning, strategy="log")(kernel)
    grid, sizes = launch.grid, configs[0].all_kwargs()

    @smarttune.autotune(space={"num_warps": [4, 8]}, key=["a"])
    def function(a: torch.Tensor, *rest: Any, num_warps: int) -> None:
        kernel[grid](a, *rest, **sizes | {"num_warps": num_warps})

    calls = {
        "the decorator": ours[grid],
        "`install`": tritons[grid],
        "the decorator with a pruner and buckets": pruned[grid],
        "the decorator on a function": function,
    }
    smarttune.install()
    for call in calls.values():
        call(*launch.args)
    for how, call in itertools.islice(itertools.cycle(calls.items()), LAUNCH_TURNS):
        wait_for_turn()
        batches = []
        for _ in range(40):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(200):
                call(*launch.args)
            batches.append((time.perf_counter() - began) / 200)
        yield {"jobs": [f"a million launches of a known key, under {how}"], "seconds": 1e6 * statistics.median(batches)}


def measure_list(run: int, folder: Path) -> Iterator[Row]:
    """A list is tried in full, so both checkouts do the same work, which they do not where a sampler chooses."""
    import triton

    import smarttune
    from experiments.kernels import PROBLEMS
    from experiments.list_benchmark import CONFIGS, KEY, SHAPES, first_call_seconds

    def as_function(kernel: Any, grid: Any) -> Callable[..., None]:
        def function(*args: Any, **config: int) -> None:
            kernel[grid](*args, **config)

        return function

    problem = PROBLEMS["matmul"]
    for turn in range(LIST_ROUNDS + 1):
        # The first round starts the workers.
        workers = "warm workers" if turn else "a process's first"
        empty_caches(folder / f"kernel {turn}")
        tuner = smarttune.autotune(CONFIGS, KEY)(triton.jit(problem.kernel.fn))
        for shape, job in zip(SHAPES, (f"a list of 24, {workers}", "a list of 24, a further shape"), strict=False):
            wait_for_turn()
            yield {"jobs": [job], "seconds": first_call_seconds(tuner, "matmul", shape)}
        empty_caches(folder / f"function {turn}")
        launch, configs = problem.launch(SHAPES[0], "cuda"), [config.all_kwargs() for config in CONFIGS]
        function = as_function(triton.jit(problem.kernel.fn), launch.grid)
        wait_for_turn()
        began = time.perf_counter()
        result = smarttune.optimize(function, launch.args, configs=configs)
        seconds = time.perf_counter() - began
        yield {"jobs": [f"a function with 24 configs, {workers}"], "seconds": seconds, "phases": result.breakdown}


def measure_replay(run: int, folder: Path) -> Iterator[Row]:
    from smarttune.cli import main

    for path in LANDSCAPES:
        wait_for_turn()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["replay", str(path), "--seeds", "3", "--json"])
        seconds = [json.loads(line)["seconds"] for line in output.getvalue().splitlines()]
        yield {"jobs": ["a search in replay"], "seconds": statistics.geometric_mean(seconds)}


class Job(NamedTuple):
    measure: Callable[[int, Path], Iterator[Row]]
    turns: int


JOBS = {
    "optimize": Job(measure_optimize, 1 + len(KERNELS)),
    "first": Job(measure_first, 1),
    "winners": Job(measure_winners, SAMPLED_SHAPES),
    "sweep": Job(measure_sweep, 1),
    "fla": Job(measure_fla, 1),
    "list": Job(measure_list, 3 * (LIST_ROUNDS + 1)),
    "launch": Job(measure_launch, LAUNCH_TURNS),
    "replay": Job(measure_replay, len(LANDSCAPES)),
}


def serve(job: str, run: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for row in JOBS[job].measure(run, Path(folder)):
            print(json.dumps(row), flush=True)
        # Ending the workers and removing the caches must not fall into the other checkout's turn.
        wait_for_turn()


if __name__ == "__main__":
    # What the other checkout lacks of `experiments`, such as a newer kernel, is taken from this one.
    sys.path[:1] = [sys.argv[1], str(HERE)]
    serve(sys.argv[2], int(sys.argv[3]))
