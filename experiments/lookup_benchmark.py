"""What an unseen key costs in frozen mode, by the number of keys in the store or in an export.

    python -m experiments.lookup_benchmark [--keys 100 1000 10000] [--timings 60]

Each case runs in a new process, through the decorator. The kernel's launch does nothing, so only the host's work of
finding a config is timed, and no GPU is needed. In the busy case, another process keeps writing journals, locks and
winners into the same folder.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton

import smarttune
from smarttune.core.config import config_key
from smarttune.core.keys import StoreKey
from smarttune.demo.matmul import matmul
from smarttune.session.session import SESSION
from smarttune.store.format import FORMAT, study_id
from smarttune.store.winners import SUFFIX, Winner, stored_winners

CASES = ("store", "busy store", "export")
LOOK_UPS = 300
SPACE: dict[str, Any] = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 64, 128)) | {"num_warps": (4, 8)}
SPAWN = multiprocessing.get_context("spawn")


def call(tuner: Any, rows: int) -> float:
    """The seconds that a launch takes. Only its key has so many rows."""
    a, b, c = (torch.zeros(16, 16) for _ in range(3))
    began = time.perf_counter()
    tuner[(1,)](a, b, c, rows, 16, 16)
    return time.perf_counter() - began


def new_tuner() -> Any:
    return smarttune.autotune(space=SPACE, key=["M", "N", "K"])(matmul)


def real_winner(root: str, timings: int) -> Winner:
    """One from a real search, with made-up timings of further configs."""
    os.environ["SMARTTUNE_DIR"] = root
    small = {name: values[:1] for name, values in SPACE.items()} | {"num_warps": SPACE["num_warps"]}
    call(smarttune.autotune(space=small, key=["M", "N", "K"])(matmul), 16)
    (winner,) = stored_winners()
    configs = (dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values()))
    keys = [config_key({**winner.config, **config}) for config in itertools.islice(configs, timings)]
    return replace(winner, timings=dict.fromkeys(keys, winner.ms), grids=dict.fromkeys(keys, (1, 1, 1)))


def at_rows(winner: Winner, rows: int) -> tuple[StoreKey, Winner]:
    key, dtype = {**winner.key, "M": rows}, winner.key["a.dtype"]
    arguments = {**winner.arguments, "M": rows, "a": f"{dtype}[{rows}, 16]", "c": f"{dtype}[{rows}, 16]"}
    store_key = StoreKey(winner.kernel, winner.source, winner.device, winner.compiler, winner.timer, key)
    return store_key, replace(winner, key=key, arguments=arguments)


def fill(root: Path, winner: Winner, keys: int) -> None:
    """Each key has a winner, a journal and a past search, as it would after a search. There is an export too."""
    os.environ["SMARTTUNE_DIR"], stored, records = str(root), winner.to_json(), []
    for key, each in (at_rows(winner, 2 * number + 2) for number in range(keys)):
        name = SESSION.store.folder_of(key) / study_id(key)
        name.parent.mkdir(parents=True, exist_ok=True)
        content = {"format": FORMAT, **stored, "key": each.key, "arguments": each.arguments}
        Path(f"{name}-{'0' * 16}{SUFFIX}").write_text(json.dumps(content))
        for suffix in (".journal", ".jsonl"):
            name.with_suffix(suffix).touch()
        records.append(each.to_export())
    (root / "export.json").write_text(json.dumps({"format": FORMAT, "winners": records}))


def keep_writing(winner: Winner, started: Any) -> None:
    for rows in itertools.count(10**6, 2):
        key, each = at_rows(winner, rows)
        files = SESSION.store.winners_of(key)
        with files.locked():
            for _ in range(10):
                files.lock_path.with_suffix(".journal").unlink(missing_ok=True)
                files.lock_path.with_suffix(".journal").touch()
                time.sleep(0.001)
            files.publish(each, replace=False)
        started.set()


def unseen_keys(root: Path, case: str, winner: Winner, keys: int) -> list[float]:
    """The seconds of each look-up. The first includes the one read of the store."""
    warnings.simplefilter("ignore", smarttune.TuningWarning)
    os.environ |= {"SMARTTUNE_MODE": "frozen", "SMARTTUNE_DIR": str(root / "empty")}
    tuner = new_tuner()
    tuner._dispatcher._launcher, tuner._dispatcher._has_launcher = lambda *args, **kwargs: None, True
    call(tuner, 0)
    os.environ |= {"SMARTTUNE_WINNERS": str(root / "export.json")} if case == "export" else {"SMARTTUNE_DIR": str(root)}
    writer = SPAWN.Process(target=keep_writing, args=(winner, started := SPAWN.Event()))
    if case == "busy store":
        writer.start()
        started.wait()
    try:
        rows = random.Random(0).sample(range(1, 2 * max(keys, LOOK_UPS), 2), LOOK_UPS)
        return [call(tuner, each) for each in rows]
    finally:
        if writer.is_alive():
            writer.kill()


def in_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()


def rows_of_table(folder: Path, counts: list[int], timings: int) -> Iterator[str]:
    winner = in_new_process(real_winner, str(folder / "first"), timings)
    yield "| Winners are in | Keys | First, ms | Median, ms | 99th percentile, ms |\n|---|---|---|---|---|"
    for keys in counts:
        fill(folder / str(keys), winner, keys)
        for case in CASES:
            first, *later = (1e3 * each for each in in_new_process(unseen_keys, folder / str(keys), case, winner, keys))
            median, worst = statistics.median(later), statistics.quantiles(later, n=100)[-1]
            yield f"| {case} | {keys:,} | {first:.0f} | {median:.2f} | {worst:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keys", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--timings", type=int, default=60, help="how many configs each winner has timings of")
    options = parser.parse_args()
    print(f"Triton {triton.__version__}, {options.timings} timings in each stored winner")
    with tempfile.TemporaryDirectory() as folder:
        for row in rows_of_table(Path(folder), options.keys, options.timings):
            print(row, flush=True)


if __name__ == "__main__":
    main()
