"""What an unseen key costs in frozen mode, by the number of keys in the store or in an export. It needs no GPU.

    python -m experiments.benchmarks.lookup [--keys 1000 10000] [--timings 60] [--look-ups 100]

Each case runs in a new process, through the decorator. The kernel's launch does nothing, so only the host's work of
finding a config is timed, which includes predicting the best one. In a busy store, another process writes winners.
"""

import itertools
import json
import multiprocessing
import os
import random
import statistics
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import smarttune
from experiments.processes import empty_caches, in_new_process
from experiments.reporting import make_parser, print_header, print_row
from smarttune.core.config import digest
from smarttune.demo.matmul import matmul

CASES = ("store", "export", "busy store")
SPACE: dict[str, Any] = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 64, 128)) | {"num_warps": (4, 8)}
IDENTITY = ("kernel", "source", "device", "compiler", "timer", "key")
# A winner's file, as JSON.
Record = dict[str, Any]


def launch_seconds(tuner: Any, rows: int) -> float:
    """Time a launch. Only its key has that many rows."""
    a, b, c = (torch.zeros(16, 16) for _ in range(3))
    began = time.perf_counter()
    tuner[(1,)](a, b, c, rows, 16, 16)
    return time.perf_counter() - began


def real_winner(timings: int) -> tuple[str, Record]:
    """Search one key. Gives its folder within the store, and its winner with made-up timings of further configs."""
    small = {name: values[:1] for name, values in SPACE.items()} | {"num_warps": SPACE["num_warps"]}
    launch_seconds(smarttune.autotune(space=small, key=["M", "N", "K"])(matmul), 16)
    store = Path(os.environ["SMARTTUNE_DIR"])
    (path,) = store.glob("*/*/*.winner.json")
    winner = json.loads(path.read_text())
    noise = random.Random(0)
    measured = winner["timings"][0]
    winner["timings"] = []
    for values in itertools.islice(itertools.product(*SPACE.values()), timings):
        config = winner["config"] | dict(zip(SPACE, values, strict=True))
        winner["timings"].append(measured | {"config": config, "ms": winner["ms"] * noise.uniform(1, 3)})
    return str(path.parent.relative_to(store)), winner


def store_copy(folder: Path, winner: Record, rows: int) -> Record:
    """Write the files that a search would have left at another number of rows."""
    made = winner | {field: winner[field] | {"M": rows} for field in ("key", "arguments")}
    name = folder / digest(*(made[field] for field in IDENTITY))
    for suffix in (".journal", ".jsonl"):
        name.with_suffix(suffix).touch()
    name.with_suffix(".tmp").write_text(json.dumps(made))
    name.with_suffix(".tmp").rename(f"{name}-{'0' * 16}.winner.json")
    return made


def keep_writing(folder: Path, winner: Record) -> None:
    """Store ten winners a second, which is far more than searches give."""
    for rows in itertools.count(10**6, 2):
        store_copy(folder, winner, rows)
        time.sleep(0.1)


def unseen_keys(variables: dict[str, str], sizes: list[int]) -> list[float]:
    """The milliseconds of each look-up, once `variables` say where the winners are."""
    warnings.simplefilter("ignore", smarttune.TuningWarning)
    tuner: Any = smarttune.autotune(space=SPACE, key=["M", "N", "K"], mode="frozen")(matmul)
    # There is no public way to skip the launch. Unlike an assignment, this fails if the attributes are renamed.
    mock.patch.multiple(tuner._dispatcher, _launcher=lambda *args, **kwargs: None, _has_launcher=True).start()
    launch_seconds(tuner, 3)
    os.environ |= variables
    return [1e3 * launch_seconds(tuner, rows) for rows in sizes]


def measure(keys: int, look_ups: int, subfolder: str, winner: Record, scratch: Path) -> None:
    """Store winners at even sizes, and look up odd ones."""
    store = scratch / "filled"
    export = scratch / "export.json"
    (store / subfolder).mkdir(parents=True)
    stored = (store_copy(store / subfolder, winner, 2 * number + 2) for number in range(keys))
    records = [{field: each[field] for field in (*IDENTITY, "config", "ms", "space")} for each in stored]
    export.write_text(json.dumps({"format": 1, "winners": records}))
    sizes = random.Random(0).sample(range(5, 5 + 2 * max(keys, look_ups), 2), look_ups)
    writer = multiprocessing.get_context("fork").Process(
        target=keep_writing, args=(store / subfolder, winner), daemon=True
    )
    for case in CASES:
        if case == "busy store":
            writer.start()
        variables = {"SMARTTUNE_WINNERS": str(export)} if case == "export" else {"SMARTTUNE_DIR": str(store)}
        first, *later = in_new_process(unseen_keys, variables, sizes)
        print_row(case, f"{keys:,}", f"{first:.0f}", f"{statistics.median(later):.1f}")
    writer.kill()
    writer.join()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--keys", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--timings", type=int, default=60, help="how many configs each winner has timings of")
    parser.add_argument("--look-ups", type=int, default=100, help="how many unseen keys each case launches")
    options = parser.parse_args()
    with empty_caches():
        subfolder, winner = in_new_process(real_winner, options.timings)
    print_header("The winners are in", "Keys", "The first key (ms)", "Later keys, median (ms)")
    for keys in options.keys:
        with empty_caches() as scratch:
            measure(keys, options.look_ups, subfolder, winner, scratch)


if __name__ == "__main__":
    main()
