"""Record every config of the fused MoE layer as a landscape, and compare a sweep's winners with its fastest configs.

    python -m experiments.moe_landscape --cache /tmp/moe --output moe.csv [--winners winners.json]

smarttune's exhaustive policy compiles, checks and times the configs. The first batch size gives each config's status
and `compile_s`, which is that of its slowest binary. The other sizes reuse the binaries of the configs that worked.
With `--winners` from `moe_benchmark`, each size's winner is timed anew beside the recording's ten fastest configs, in
turns and with a timer that is not smarttune's.

After `--seconds` it stops between two searches, and the same command resumes it. The first size takes one search for
each GROUP_SIZE_M, because a search that is killed loses the compile times of the configs that it has not yet timed.
"""

import argparse
import contextlib
import csv
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import smarttune
from experiments.moe import SPACE, Layer, brief, moe, reference, time_configs
from experiments.processes import cache_variables
from smarttune.session.events import Listener
from smarttune.session.result import Result
from smarttune.session.session import SESSION

Record = dict[str, Any]
COLUMNS = ("status", "compile_s", "shared_bytes", "registers", "spills")
RIVALS, ROUNDS = 10, 201


def point(config: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(config[name] for name in SPACE)


def expected(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
) -> dict[str, torch.Tensor]:
    return {"return": reference(x, w1, w2, topk_weights, topk_ids)}


class Recording:
    """The trials of the finished searches, in a file that outlives the process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: list[Record] = json.loads(path.read_text()) if path.exists() else []

    def at(self, tokens: int) -> dict[tuple[int, ...], Record]:
        return {point(record): record for record in self._records if record["tokens"] == tokens}

    def add(self, tokens: int, result: Result) -> None:
        for trial in result.trials:
            details = {name: getattr(trial, name) for name in (*COLUMNS, "ms", "cached", "error")}
            self._records.append({"tokens": tokens, **trial.config, **details})
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self._records))
        draft.replace(self._path)

    def write_landscape(self, path: Path, sizes: list[int]) -> None:
        shapes = {f"ms@{tokens}": records for tokens in sizes if (records := self.at(tokens))}
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*SPACE, *COLUMNS, *shapes], extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            for key, first in sorted(self.at(sizes[0]).items()):
                times = {name: f"{ms:.5g}" for name, at in shapes.items() if (ms := at.get(key, {}).get("ms"))}
                writer.writerow(first | {"compile_s": f"{first['compile_s'] or 0:.3f}"} | times)


def search(layer: Layer, tokens: int, allowed: Callable[[Any], bool], cutoff: float, recording: Recording) -> None:
    def keep(breakdown: Mapping[str, float], result: Result | None) -> None:
        if result is not None:
            recording.add(tokens, result)
            statuses = dict(Counter(str(trial.status) for trial in result.trials))
            phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in breakdown.items())
            print(f"batch size {tokens}: best {result.best_ms:.4f} ms; {statuses}; {phases}", flush=True)

    tune = smarttune.autotune(
        space=SPACE, constraint=allowed, key=["x"], expected=expected, policy="exhaustive", compile_timeout=cutoff
    )
    with SESSION.listening(Listener(on_search=keep)):
        tune(moe)(*layer.inputs(tokens))


def compare(layer: Layer, tokens: int, winner: dict[str, int], recording: Recording) -> None:
    recorded = {key: record["ms"] for key, record in recording.at(tokens).items() if record["ms"]}
    ranking = sorted(recorded, key=recorded.__getitem__)
    rivals = ranking[:RIVALS]
    configs = {key: dict(zip(SPACE, key, strict=True)) for key in [*rivals, point(winner)]}
    times = dict(zip(configs, time_configs(layer.inputs(tokens), list(configs.values()), ROUNDS), strict=True))
    print(f"\n| Config at batch size {tokens} | Recorded rank | Recorded (us) | Timed anew (us) |\n" + "|---" * 4 + "|")
    for key, ms in times.items():
        name = brief(configs[key]) + " (winner)" * (key == point(winner))
        then = f"{ranking.index(key) + 1} | {1e3 * recorded[key]:.1f}" if key in recorded else "none | none"
        print(f"| {name} | {then} | {1e3 * ms:.1f} |")
    ratio = times[point(winner)] / min(times[key] for key in rivals)
    print(f"\nWinner / best at batch size {tokens}: {ratio:.3f} (goal: at most 1.02)\n", flush=True)


def record(options: argparse.Namespace, cache: Path) -> None:
    stop_at = time.perf_counter() + options.seconds
    winners = json.loads(options.winners.read_text()) if options.winners else {}
    layer, recording, first = Layer(), Recording(cache / "recording.json"), options.sizes[0]

    def complete(tokens: int, points: Callable[[Any], bool]) -> None:
        if not any(map(points, recording.at(tokens).values())):
            if time.perf_counter() > stop_at:
                raise SystemExit("out of time: run it again with the same --cache to go on")
            search(layer, tokens, points, options.cutoff, recording)
        recording.write_landscape(options.output, options.sizes)

    for group in SPACE["GROUP_SIZE_M"]:
        complete(first, lambda config, group=group: config["GROUP_SIZE_M"] == group)  # type: ignore[misc]
    valid = {key: each for key, each in recording.at(first).items() if each["status"] == "ok"}
    if cached := sum(each["cached"] for each in valid.values()):
        print(f"{cached} configs were already in Triton's cache, so their compile_s is too low", flush=True)
    for tokens in options.sizes:
        complete(tokens, lambda config: point(config) in valid)
        if str(tokens) in winners:
            compare(layer, tokens, winners[str(tokens)], recording)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="the landscape, rewritten after each search")
    parser.add_argument("--cache", type=Path, help="a folder to keep the work in and resume from, empty at first")
    parser.add_argument("--winners", type=Path, help="the JSON file that moe_benchmark wrote")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 256, 2048], metavar="TOKENS")
    parser.add_argument("--cutoff", type=float, default=6.0, help="seconds after which a compilation is killed")
    parser.add_argument("--seconds", type=float, default=450.0, help="start no search after this many seconds")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n", flush=True)
    with contextlib.ExitStack() as stack:
        folder = options.cache or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        cache = Path(folder).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        os.environ |= cache_variables(cache)
        record(options, cache)


if __name__ == "__main__":
    main()
