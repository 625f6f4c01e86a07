"""The command line."""

import argparse
import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from shutil import which
from typing import Any

from smarttune.core.errors import InputError, TuningError, printable
from smarttune.core.libraries import explaining_missing_triton
from smarttune.core.modes import EFFORTS, MODES
from smarttune.core.settings import checked_int, resolve_settings

_KERNEL_HELP = "a kernel's name, or a pattern such as 'chunk_*' (default: all)"
_WHERE_HELP = "select by a key's entry, as in N=768, or by device, compiler, timer or source; may be repeated"


def make_parser() -> argparse.ArgumentParser:
    def page(description: str, example: str) -> dict[str, Any]:
        # The raw formatter keeps an example on one line, so that it can be copied.
        texts = {"description": description, "epilog": f"example:\n  smarttune {example}"}
        return {**texts, "formatter_class": argparse.RawDescriptionHelpFormatter}

    def add_command(name: str, run: Callable[[Namespace], None], summary: str, example: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, **page(f"{summary[0].upper()}{summary[1:]}.", example))
        command.set_defaults(run=run, parser=command)
        return command

    parser = argparse.ArgumentParser("smarttune", **page("A fast, safe autotuner for Triton GPU kernels.", "demo"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", help="each has a --help page of its own")

    demo = add_command("demo", _demo, "tune a matmul over 1,500 configs, with or without a GPU", "demo --max-trials 40")
    demo.add_argument("--max-trials", type=int, metavar="N", help="try at most N configs")

    example = "replay models/landscapes/matmul.csv --seeds 5"
    replay = add_command("replay", _replay, "run the search on recorded compile and run times, with no GPU", example)
    replay.add_argument("file", metavar="FILE.csv", help="a landscape: the recorded times of every config in a space")
    shapes = replay.add_mutually_exclusive_group()
    shapes.add_argument("--shape", metavar="S", help="one of the file's shapes (default: all)")
    shapes.add_argument("--untuned", metavar="S1,S2", help="tune the other shapes, warm, and predict configs for these")
    shapes.add_argument("--together", action="store_true", help="search all shapes together, as a sweep does")
    replay.add_argument("--max-configs", type=int, metavar="K", help="with --together, pick at most K distinct winners")
    replay.add_argument("--seeds", type=int, default=1, metavar="N", help="run with the seeds 0 to N-1 (default: 1)")
    replay.add_argument("--workers", type=int, default=15, metavar="N", help="simulated compile workers (default: 15)")
    replay.add_argument("--effort", choices=EFFORTS, help="a thorough search takes longer and misses less")
    replay.add_argument("--warm", action="store_true", help="start each shape from the shapes before it in the file")
    replay.add_argument("--json", action="store_true", help="print a line of JSON for each run")

    example = "run train.py --epochs 3"
    run = add_command("run", _run, "run a program, with the kernels of all its processes tuned by smarttune", example)
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    run.add_argument("--mode", choices=MODES, help="what a new key does (default: SMARTTUNE_MODE, or else tune)")
    run.add_argument("--plain", action="store_true", help="also tune the launch options of kernels that have no tuner")
    run.add_argument("--inductor", action="store_true", help="also search wherever torch.compile would tune")
    run.add_argument("--helion", action="store_true", help="also take the place of Helion's tuner")
    explanation = "a Python script, or a program on the PATH such as torchrun, and its own arguments"
    run.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT [ARGS]", help=explanation)

    example = "sweep deployment:launch shapes.csv --ngpus 4"
    sweep = add_command("sweep", _sweep, "tune kernels for a table of shapes, ahead of time", example)
    sweep.add_argument("function", metavar="MODULE:FUNCTION", help="a function that launches the kernels for one shape")
    sweep.add_argument("shapes", metavar="SHAPES.csv", help="CSV or JSON, with a column for each of its parameters")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument("--ngpus", metavar="N", help="how many GPUs to time on, or which, as in 0,2 or cuda:3")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    sweep.add_argument("--effort", choices=EFFORTS, help="a thorough search takes longer and misses less")
    sweep.add_argument("--max-configs", type=int, metavar="K", help="pick at most K distinct winners for each kernel")
    sweep.add_argument("--check", action="store_true", help="time nothing; exit 1 if a shape has no current winner")
    sweep.add_argument("--json", action="store_true", help="print JSON in place of the table")

    show = add_command("show", _show, "list the stored winners, or every config that was tried", "show matmul --trials")
    show.add_argument("kernel", nargs="?", default="*", metavar="KERNEL", help=_KERNEL_HELP)
    show.add_argument("--trials", action="store_true", help="list every config's status, time and cause of failure")
    form = show.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON, with all timings, or with --trials whole errors")
    form.add_argument("--plot", nargs="?", const="smarttune.png", metavar="FILE.png", help="draw the latest search")

    summary = "say why a kernel's winners win, and give a short list of configs that covers its keys"
    explain = add_command("explain", _explain, summary, "explain matmul --where M=16")
    explain.add_argument("kernel", metavar="KERNEL", help="a kernel's name, or a pattern such as 'chunk_*'")
    explain.add_argument("--where", action="append", default=[], metavar="NAME=VALUE", help=_WHERE_HELP)
    explain.add_argument("--json", action="store_true", help="print JSON in place of the text")
    explain.add_argument("--plot", nargs="?", const="smarttune.png", metavar="FILE.png", help="also draw a picture")

    summary = "set the times of two stores or exports side by side, key by key"
    compare = add_command("compare", _compare, summary, "compare before.json after.json --max-slowdown 1.05")
    compare.add_argument("old", metavar="OLD", help="a store's folder, or a file that export has written")
    compare.add_argument("new", metavar="NEW", help="the same, as after an edit of the kernel")
    compare.add_argument("--kernel", default="*", metavar="KERNEL", help=_KERNEL_HELP)
    explanation = "exit 1 if a key takes over R times as long as before, beyond the noise"
    compare.add_argument("--max-slowdown", type=float, metavar="R", help=explanation)
    compare.add_argument("--json", action="store_true", help="print JSON in place of the table")

    example = "dashboard matmul --port 8081"
    dashboard = add_command("dashboard", _dashboard, "open stored studies in optuna-dashboard, on 127.0.0.1", example)
    dashboard.add_argument("kernel", nargs="?", default="*", metavar="KERNEL", help=_KERNEL_HELP)
    dashboard.add_argument("--port", type=int, default=8080, metavar="N", help="default: 8080; 0 takes a free one")
    dashboard.add_argument("--storage", metavar="URL", help="a URL or a journal that was given as storage=")

    summary = "write the stored winners as JSON, a table, a Python module or a bundle with binaries"
    export = add_command("export", _export, summary, "export winners.json")
    export.add_argument("file", nargs="?", metavar="FILE", help="the file to write (default: standard output)")
    export.add_argument("--kernel", default="*", metavar="KERNEL", help=_KERNEL_HELP)
    export.add_argument("--where", action="append", default=[], metavar="NAME=VALUE", help=_WHERE_HELP)
    explanation = "merge these stores' folders and exports, in place of this machine's store"
    export.add_argument("--from", dest="origins", nargs="+", action="extend", metavar="PATH", help=explanation)
    explanation = (
        "json, which smarttune loads (default); table, with one config for each size, as in vLLM and SGLang; "
        "python, a module with select(kernel, **key) that needs no other package; "
        "or bundle, which smarttune loads, with the binaries of all recorded launches"
    )
    export.add_argument("--format", choices=("json", "table", "python", "bundle"), default="json", help=explanation)
    explanation = "include winners that later ones have replaced, as after an edit of the kernel or its configs"
    export.add_argument("--all", action="store_true", help=explanation)
    export.add_argument("--superseded", dest="all", action="store_true", help=argparse.SUPPRESS)
    export.add_argument("--by", metavar="NAME", help="a table's size: an argument, or a tensor for its first dimension")

    summary = "remove stored results by kernel, by age, or if they are superseded"
    clean = add_command("clean", _clean, summary, "clean --older-than 30d --dry-run")
    clean.add_argument("name", nargs="?", metavar="KERNEL", help="a kernel's name, or a pattern such as 'chunk_*'")
    clean.add_argument("--kernel", action="append", default=[], metavar="KERNEL", help="the same, as an option")
    clean.add_argument("--older-than", metavar="AGE", help="only what was stored over AGE ago: 12h, 30d, 8w or days")
    clean.add_argument("--superseded", action="store_true", help="only winners that later ones have replaced")
    clean.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    if options.run is _run and not (options.is_module or Path(name := options.command[0]).exists() or which(name)):
        options.parser.error(f"there is no file or program {name}; to run a module, put -m before its name")
    if options.run is not _run and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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


def _demo(options: Namespace) -> None:
    from smarttune.demo.run import run_demo

    run_demo(options.max_trials)


def _run(options: Namespace) -> None:
    from smarttune.api.running import SWITCHES, run

    switches = [name for name in SWITCHES if getattr(options, name)]
    run(options.command, [*switches, options.mode], is_module=options.is_module)


def _sweep(options: Namespace) -> None:
    from smarttune.sweeps.command import run_command

    run_command(
        options.function,
        options.shapes,
        options.ngpus,
        options.scheduler,
        options.effort,
        options.max_configs,
        as_json=options.json,
        only_checks=options.check,
    )


def _show(options: Namespace) -> None:
    from smarttune.report.listing import print_winners
    from smarttune.store.format import store_root
    from smarttune.store.winners import stored_winners

    if options.trials:
        _show_trials(options)
        return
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


def _show_trials(options: Namespace) -> None:
    if options.plot is not None:
        raise InputError("--trials lists configs and --plot draws a search: give only one of them")
    from smarttune.report.listing import print_trials
    from smarttune.store.format import store_root
    from smarttune.store.studies import StudyReader

    studies = list(StudyReader(options.kernel).changed())
    if options.json:
        print(json.dumps([study.to_json() for study in studies], indent=2))
    else:
        print_trials(studies)
    if not studies:
        missing = f"No trials{'' if options.kernel == '*' else f' of {options.kernel}'} are stored in {store_root()}."
        note = "A search in which no config works stores nothing: the error that it raises lists the causes."
        print(printable(missing), note, sep="\n", file=sys.stderr if options.json else sys.stdout)


def _explain(options: Namespace) -> None:
    from smarttune.report.explain import explain

    explain(options.kernel, options.where, as_json=options.json, plot=options.plot)


def _compare(options: Namespace) -> None:
    from smarttune.report.compare import compare

    compare(options.old, options.new, options.kernel, options.max_slowdown, as_json=options.json)


def _dashboard(options: Namespace) -> None:
    from smarttune.report.dashboard import serve

    serve(options.kernel, options.storage, options.port)


def _export(options: Namespace) -> None:
    from smarttune.export.command import export

    if options.format == "table":
        if not options.by:
            raise InputError("--format table needs --by, the argument whose values are the table's keys, as in --by M")
        if options.all:
            raise InputError("a table has one winner for each size, so it cannot take --all; select with --where")
    elif options.by is not None:
        raise InputError("--by names the keys of a table: add --format table")
    by = options.by or ""
    if options.format == "json" and str(options.file).endswith(".bundle"):
        raise InputError(f"{options.file} would get no binaries: add --format bundle")
    arguments = options.file, options.format, options.kernel, options.where
    export(*arguments, by=by, with_superseded=options.all, collect=_collect_binaries, origins=options.origins or ())


def _collect_binaries(records: Any) -> Any:
    """Only a bundle needs Triton."""
    from smarttune.api.bundling import collect

    return collect(records)


def _clean(options: Namespace) -> None:
    from smarttune.report.listing import print_cleaned
    from smarttune.store.cleaning import Cleaning, read_age
    from smarttune.store.format import store_root

    kernels = {options.name, *options.kernel} - {None}
    if len(kernels) > 1 or "" in kernels:
        raise InputError(f"give one kernel's name or one pattern, got {' and '.join(map(repr, sorted(kernels)))}")
    if not kernels and options.older_than is None and not options.superseded:
        raise InputError("say what to remove: a kernel ('*' for all), --older-than 30d or --superseded")
    age = None if options.older_than is None else read_age(options.older_than)
    kernel = kernels.pop() if kernels else "*"
    cleaned = Cleaning(kernel, age, only_superseded=options.superseded, is_dry_run=options.dry_run).run()
    print_cleaned(cleaned, store_root(), is_dry_run=options.dry_run)
    if errors := cleaned.errors:
        raise TuningError(errors[0] if len(errors) == 1 else f"{errors[0]} (and {len(errors) - 1} more)")


def _replay(options: Namespace) -> None:
    from smarttune.api.replay import Replay, Run
    from smarttune.calls.landscape import read_landscape
    from smarttune.report.listing import ReplayRow, print_predictions, print_replays

    if options.seeds < 1:
        raise InputError(f"--seeds must be at least 1, got {options.seeds}")
    if options.together and options.warm:
        raise InputError("--together searches all shapes at once and --warm one after another: give only one of them")
    if checked_int("--max-configs", options.max_configs) and not options.together:
        raise InputError("--max-configs chooses among the winners of all shapes: add --together")
    names = [] if options.untuned is None else [name.strip().lower() for name in options.untuned.split(",")]
    if not all(names):
        raise InputError(f"--untuned takes the names of shapes, separated by commas; got {options.untuned!r}")
    # Only the table needs the untuned shapes' times, to score the guesses.
    landscape = read_landscape(options.file, unread=names if options.json else ())
    replay = Replay(landscape, resolve_settings(workers=options.workers, effort=options.effort))
    if names:
        predictions = [each for seed in range(options.seeds) for each in replay.untuned(names, seed)]
        if options.json:
            print(*(json.dumps(each.to_json()) for each in predictions), sep="\n")
        else:
            print_predictions(replay.landscape.name, [(each.shape, each.config, each.slowdown) for each in predictions])
        return
    rows = []
    for seed in range(options.seeds):
        if options.together:
            runs: Iterable[Run] = replay.together(seed, options.max_configs)
        else:
            runs = replay.runs(seed, options.shape, warm=options.warm)
        for run in runs:
            if options.json:
                print(json.dumps(run.to_json()), flush=True)
            configs = sum(trial.start_s is not None for trial in run.trials)
            rows.append(ReplayRow(run.shape, run.seconds, run.slowdown, configs))
    if not options.json:
        print_replays(replay.landscape.name, rows, is_one_job=options.together)
