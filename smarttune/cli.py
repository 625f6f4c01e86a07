"""The command line."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from smarttune.core.errors import InputError, TuningError, printable
from smarttune.core.libraries import explaining_missing_triton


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

    run = commands.add_parser("run", help="run a Python script with all its autotuned kernels tuned by smarttune")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    run.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT [ARGS]")
    run.set_defaults(run=_run)

    sweep = commands.add_parser("sweep", help="tune kernels for a table of shapes, ahead of time")
    sweep.add_argument("function", metavar="MODULE:FUNCTION", help="it launches the kernels for one shape")
    sweep.add_argument("shapes", metavar="SHAPES.csv", help="CSV or JSON, with a column for each of its parameters")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument("--ngpus", metavar="N", help="how many GPUs to time on, or which, as in 0,2 or cuda:3")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    sweep.add_argument("--json", action="store_true", help="print JSON in place of the table")
    sweep.set_defaults(run=_sweep)

    show = commands.add_parser("show", help="list the stored winners")
    show.add_argument("kernel", nargs="?", default="*", metavar="KERNEL", help="a name, or a pattern such as 'chunk_*'")
    form = show.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON, with each config's timing")
    form.add_argument("--plot", nargs="?", const="smarttune.png", metavar="FILE.png", help="draw the latest search")
    show.set_defaults(run=_show)

    dashboard = commands.add_parser("dashboard", help="open the stored studies in optuna-dashboard, on 127.0.0.1")
    dashboard.add_argument("kernel", nargs="?", default="*", metavar="KERNEL", help="a name or a pattern")
    dashboard.add_argument("--port", type=int, default=8080, metavar="N", help="default: 8080; 0 takes a free one")
    dashboard.add_argument("--storage", metavar="URL", help="a URL or a journal that was given as storage=")
    dashboard.set_defaults(run=_dashboard)

    export = commands.add_parser("export", help="write the stored winners as one JSON file")
    export.add_argument("file", nargs="?", metavar="FILE.json", help="default: standard output")
    export.add_argument("--kernel", default="*", metavar="KERNEL", help="a name, or a pattern such as 'chunk_*'")
    export.set_defaults(run=_export)

    options = parser.parse_args(argv)
    if options.run is _run and not (options.is_module or Path(options.command[0]).exists()):
        run.error(f"there is no file {options.command[0]}")
    try:
        with explaining_missing_triton():
            options.run(options)
        sys.stdout.flush()
    except TuningError as error:
        if options.run is _run:
            raise  # The script's author needs the traceback.
        print(printable(f"smarttune: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Without this, Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _demo(options: argparse.Namespace) -> None:
    from smarttune.demo.run import run_demo

    run_demo(options.max_trials)


def _run(options: argparse.Namespace) -> None:
    """Run the script as `python` would, with smarttune installed, and print a report at the end."""
    import runpy

    from smarttune.api.install import install

    installation = install()
    target, sys.argv = options.command[0], options.command
    sys.path.insert(0, str(Path.cwd() if options.is_module else Path(target).resolve().parent))
    try:
        if options.is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    finally:
        print(installation, file=sys.stderr)


def _sweep(options: argparse.Namespace) -> None:
    from smarttune.sweeps.command import run_command

    run_command(options.function, options.shapes, options.ngpus, options.scheduler, as_json=options.json)


def _show(options: argparse.Namespace) -> None:
    from smarttune.report.listing import print_winners
    from smarttune.store.paths import store_root
    from smarttune.store.winners import stored_winners

    if options.plot is not None:
        from smarttune.report.dashboard import plot_latest

        plot_latest(options.kernel, options.plot)
        return
    winners = stored_winners(options.kernel)
    if options.json:
        print(json.dumps([winner.to_json() for winner in winners], indent=2))
    elif winners:
        print_winners(winners)
    else:
        print(f"No winners{'' if options.kernel == '*' else f' of {options.kernel}'} are stored in {store_root()}.")


def _dashboard(options: argparse.Namespace) -> None:
    from smarttune.report.dashboard import serve

    serve(options.kernel, options.storage, options.port)


def _export(options: argparse.Namespace) -> None:
    from smarttune.store.exports import export_winners

    export_winners(options.kernel, options.file)


def _replay(options: argparse.Namespace) -> None:
    from smarttune.api.replay import Replay
    from smarttune.core.settings import resolve_settings
    from smarttune.report.listing import ReplayRow, print_replays
    from smarttune.tunables.landscape_file import read_landscape

    if options.seeds < 1:
        raise InputError(f"--seeds must be at least 1, got {options.seeds}")
    replay = Replay(read_landscape(options.file), resolve_settings(workers=options.workers))
    rows = []
    for seed in range(options.seeds):
        for run in replay.runs(seed, options.shape, warm=options.warm):
            if options.json:
                print(json.dumps(run.to_json()), flush=True)
            configs = sum(trial.start_s is not None for trial in run.trials)
            rows.append(ReplayRow(run.shape, run.seconds, run.slowdown, configs))
    if not options.json:
        print_replays(replay.landscape.name, rows)
