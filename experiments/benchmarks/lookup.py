"""What an unseen key costs in frozen mode, by the number of keys in the store or in an export.

    python -m experiments.benchmarks.lookup [--keys 100 1000 10000] [--timings 60] [--look-ups 300] [--cases store ...]
    PYTHONPATH=RELEASE python experiments/benchmarks/lookup.py --cases store export --look-ups 10

Each case runs in a new process, through the decorator. The kernel's launch does nothing, so only the host's work of
finding a config is timed, and no GPU is needed. That includes predicting the best config, so the store's share is timed
too. In a busy case, another process keeps writing journals and winners into the same folder. An unwatched case does
without inotify, as on a network file system. The second command times a checkout of the first release.

On a busy machine, set CPU_TIME=1 to count only the time for which the calling thread runs, and OPENBLAS_NUM_THREADS=1.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

import smarttune
from smarttune.core.config import digest
from smarttune.demo.matmul import matmul

CASES = ("store", "export", "unwatched store", "busy store", "busy unwatched store")
SPACE: dict[str, Any] = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 64, 128)) | {"num_warps": (4, 8)}
SPAWN = multiprocessing.get_context("spawn")
CLOCK = time.thread_time if os.environ.get("CPU_TIME") else time.perf_counter
IS_FIRST_RELEASE = "wait" not in smarttune.__all__
IDENTITY = ("kernel", "source", "device", "compiler", "timer", "key")
# A winner's file, as JSON.
Record = dict[str, Any]


def call(tuner: Any, rows: int) -> float:
    """The seconds that a launch takes. Only its key has so many rows."""
    a, b, c = (torch.zeros(16, 16) for _ in range(3))
    began = CLOCK()
    tuner[(1,)](a, b, c, rows, 16, 16)
    return CLOCK() - began


def real_winner(root: Path, timings: int) -> tuple[Path, Record]:
    """Its folder within the store, and one from a real search, with made-up timings of further configs."""
    os.environ["SMARTTUNE_DIR"] = str(root)
    small = {name: values[:1] for name, values in SPACE.items()} | {"num_warps": SPACE["num_warps"]}
    call(smarttune.autotune(space=small, key=["M", "N", "K"])(matmul), 16)
    (path,) = root.glob("*/*/*.winner.json")
    winner, noise = json.loads(path.read_text()), random.Random(0)
    configs = (
        winner["config"] | dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())
    )
    winner["timings"] = [
        winner["timings"][0] | {"config": config, "ms": winner["ms"] * noise.uniform(1, 3)}
        for config in itertools.islice(configs, timings)
    ]
    return path.parent.relative_to(root), winner


def store_at_rows(folder: Path, winner: Record, rows: int) -> Record:
    """The key gets a journal, a past search and a winner, as it would from a search."""
    made = winner | {"key": winner["key"] | {"M": rows}}
    if "arguments" in winner:
        made["arguments"] = winner["arguments"] | {"M": rows}
    name = folder / digest(*(made[field] for field in IDENTITY))
    for suffix in (".journal", ".jsonl"):
        name.with_suffix(suffix).touch()
    name.with_suffix(".tmp").write_text(json.dumps(made))
    name.with_suffix(".tmp").rename(f"{name}-{'0' * 16}.winner.json")
    return made


def fill(root: Path, place: Path, winner: Record, keys: int) -> None:
    """Fill a store, and write an export of it."""
    (root / place).mkdir(parents=True)
    stored = (store_at_rows(root / place, winner, 2 * number + 2) for number in range(keys))
    records = [{field: each[field] for field in (*IDENTITY, "config", "ms", "space")} for each in stored]
    (root / "export.json").write_text(json.dumps({"format": 1, "winners": records}))


def keep_writing(folder: Path, winner: Record, started: Any) -> None:
    """Ten winners a second, which is far more than searches give."""
    for rows in itertools.count(10**6, 2):
        store_at_rows(folder, winner, rows)
        started.set()
        time.sleep(0.1)


def time_the_store(spent: list[float]) -> None:
    """From now on, add the seconds of each of the store's look-ups to the list."""
    from smarttune.store.store import Store
    from smarttune.store.winners import WinnerFiles

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any) -> Any:
            began = CLOCK()
            found = method(*args)
            spent.append(CLOCK() - began)
            return found

        return wrapper

    methods = {Store: ("winners_of", "exported", "nearby_winners", "related_winners"), WinnerFiles: ("winners",)}
    for owner, names in methods.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))


def unseen_keys(root: Path, place: Path, winner: Record, case: str, rows: list[int]) -> list[tuple[float, float]]:
    """The seconds of each look-up, and the store's share. The first includes the one read of the store."""
    warnings.simplefilter("ignore", smarttune.TuningWarning)
    os.environ |= {"SMARTTUNE_MODE": "frozen", "SMARTTUNE_DIR": str(root / "empty")}
    tuner: Any = smarttune.autotune(space=SPACE, key=["M", "N", "K"])(matmul)
    spent: list[float] = []
    if IS_FIRST_RELEASE:
        tuner._engine._launcher, tuner._engine._is_ready = lambda *args, **kwargs: None, True
    else:
        tuner._dispatcher._launcher, tuner._dispatcher._has_launcher = lambda *args, **kwargs: None, True
        time_the_store(spent)
    if "unwatched" in case:
        from smarttune.store import inotify

        inotify._LOCAL_FILE_SYSTEMS.clear()
    call(tuner, 0)
    os.environ |= {"SMARTTUNE_WINNERS": str(root / "export.json")} if case == "export" else {"SMARTTUNE_DIR": str(root)}
    writer = SPAWN.Process(target=keep_writing, args=(root / place, winner, started := SPAWN.Event()))
    if "busy" in case:
        writer.start()
        started.wait()
    try:
        found = []
        for each in rows:
            spent.clear()
            found.append((call(tuner, each), sum(spent)))
        return found
    finally:
        if writer.is_alive():
            writer.kill()


def in_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()


def rows_of_table(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    place, winner = in_new_process(real_winner, folder / "first", options.timings)
    yield "| Winners are in | Keys | First, ms | Median, ms | Slowest later one, ms | The store's share, median, ms |"
    yield "|---|---|---|---|---|---|"
    for keys in options.keys:
        fill(root := folder / str(keys), place, winner, keys)
        rows = random.Random(0).sample(range(1, 2 * max(keys, options.look_ups), 2), options.look_ups)
        for case in options.cases:
            first, *later = in_new_process(unseen_keys, root, place, winner, case, rows)
            whole, in_store = ([1e3 * seconds for seconds in column] for column in zip(*later, strict=True))
            share = "" if IS_FIRST_RELEASE else f"{statistics.median(in_store):.2f}"
            times = f"{1e3 * first[0]:.0f} | {statistics.median(whole):.2f} | {max(whole):.1f} | {share}"
            yield f"| {case} | {keys:,} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keys", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--timings", type=int, default=60, help="how many configs each winner has timings of")
    parser.add_argument("--look-ups", type=int, default=300, help="how many unseen keys each case launches")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    print(f"{Path(smarttune.__file__).parent}, Triton {triton.__version__}, {options.timings} timings in each winner")
    with tempfile.TemporaryDirectory() as folder:
        for row in rows_of_table(Path(folder), options):
            print(row, flush=True)


if __name__ == "__main__":
    main()
