"""The command line."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from smarttune.core.errors import InputError, TuningError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="smarttune", description="A fast, safe autotuner for Triton GPU kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="tune a matmul over 1,500 configs")
    demo.add_argument("--max-trials", type=int, metavar="N", help="try at most N configs")
    demo.set_defaults(run=_demo)

    replay = commands.add_parser("replay", help="run the search on a recorded landscape, with no GPU")
    replay.add_argument("file", metavar="FILE.csv")
    replay.add_argument("--shape", metavar="S", help="one of the file's shapes (default: all)")
    replay.add_argument("--seeds", type=int, default=1, metavar="N", help="run with the seeds 0 to N-1 (default: 1)")
    replay.add_argument("--workers", type=int, default=15, metavar="N", help="simulated compile workers (default: 15)")
    replay.add_argument("--warm", action="store_true", help="start each shape from the shapes before it in the file")
    replay.add_argument("--json", action="store_true", help="print a line of JSON for each run")
    replay.set_defaults(run=_replay)

    options = parser.parse_args(argv)
    try:
        options.run(options)
        sys.stdout.flush()
    except TuningError as error:
        print(f"smarttune: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _demo(options: argparse.Namespace) -> None:
    from smarttune.demo.run import run_demo

    run_demo(options.max_trials)


def _replay(options: argparse.Namespace) -> None:
    from smarttune.backends.landscape_file import read_landscape
    from smarttune.core.settings import resolve_settings
    from smarttune.replay import Replay
    from smarttune.report.replays import print_replays

    if options.seeds < 1:
        raise InputError(f"--seeds must be at least 1, got {options.seeds}")
    replay = Replay(read_landscape(options.file), resolve_settings(workers=options.workers))
    rows = []
    for seed in range(options.seeds):
        for run in replay.runs(seed, options.shape, warm=options.warm):
            if options.json:
                print(json.dumps(run.to_json()), flush=True)
            rows.append((run.shape, run.seconds, run.slowdown, sum(trial.start_s is not None for trial in run.trials)))
    if not options.json:
        print_replays(replay.landscape.name, rows)
