"""Record every config of the fused MoE layer as a landscape, and compare a sweep's winners with its fastest configs.

    python -m experiments.landscapes.record_moe --cache /tmp/moe --output moe.csv [--winners winners.json]

smarttune's exhaustive policy compiles, checks and times the configs. The first batch size gives each config's status
and `compile_s`, which is that of its slowest binary. The other sizes reuse the binaries of the configs that worked.
With `--winners` from `moe_benchmark`, each size's winner is timed anew beside the recording's ten fastest configs, in
turns and with a timer that is not smarttune's.

After `--seconds` it stops between two searches, and the same command resumes it.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from experiments.landscapes.recording import Recording, add_options
from experiments.moe import SPACE, Layer, brief, moe, reference, time_configs

RIVALS, ROUNDS = 10, 201


def expected(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
) -> dict[str, torch.Tensor]:
    return {"return": reference(x, w1, w2, topk_weights, topk_ids)}


def compare(layer: Layer, tokens: int, winner: dict[str, int], recording: Recording) -> None:
    recorded = {key: record["ms"] for key, record in recording.at(str(tokens)).items() if record["ms"]}
    ranking, point = sorted(recorded, key=recorded.__getitem__), recording.point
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


def record(options: argparse.Namespace) -> None:
    winners, layer = json.loads(options.winners.read_text()) if options.winners else {}, Layer()

    def launch(tokens: str, tuner: Callable[..., Any]) -> None:
        tuner(key=["x"], expected=expected)(moe)(*layer.inputs(int(tokens)))

    recording = Recording(SPACE, list(map(str, options.sizes)), launch, options)
    for tokens in recording.record(split_by="GROUP_SIZE_M"):
        if tokens in winners:
            compare(layer, int(tokens), winners[tokens], recording)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser)
    parser.add_argument("--winners", type=Path, help="the JSON file that moe_benchmark wrote")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 256, 2048], metavar="TOKENS")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n", flush=True)
    record(options)


if __name__ == "__main__":
    main()
