"""What each command that reads the store costs, by the store's size and shape. It needs no GPU.

    python -m experiments.benchmarks.commands [--winners 20000] [--shapes keys] [--commands clean] [--beside DIR]

Each command runs as users run it, in a new process. The figures are its CPU seconds, and the dashboard's end when it
listens. With --beside, the figure of that other checkout follows in brackets.
"""

import itertools
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks.lookup import IDENTITY, Record, real_winner
from experiments.processes import checkouts, empty_caches, in_new_process
from experiments.reporting import make_parser, print_header, print_row
from smarttune.core.keys import StoreKey
from smarttune.store.format import USE_SUFFIX, WINNER_SUFFIX, kernel_place, study_id, study_name

SHAPES = ("empty", "small", "kernels", "keys", "sources")
# In this order, since some read what others have written, and the last empties the store.
COMMANDS = (
    "show",
    "show kernel_0",
    "export {out}/all.json",
    "export {out}/one.json --kernel kernel_0",
    "export {out}/tuned.py --format python",
    "export {out}/table.json --format table --by M --kernel kernel_0",
    "export {out}/app.bundle --format bundle",
    "export {out}/merged.json --from {store} {out}/all.json",
    "compare {out}/all.json {store}",
    "dashboard kernel_0 --port 0",
    "clean --superseded --dry-run",
    "clean *",
)


def places(shape: str, winners: int) -> Iterator[tuple[int, ...]]:
    """The number of each winner's kernel, source and key."""
    counts = {
        "empty": (0, 0, 0),
        "small": (5, 1, 4),
        "kernels": (winners // 4, 1, 4),
        "keys": (1, 1, winners),
        "sources": (1, winners // 4, 4),
    }
    return itertools.product(*map(range, counts[shape]))


def fill(store: Path, shape: str, winners: int, winner: Record, journal: str) -> None:
    """Write the files that searches would have left. Each source is an edit of the one before."""
    name = json.loads(journal.partition("\n")[0])["study_name"]
    began = time.time() - 86400
    store.mkdir()
    for number, (kernel, source, size) in enumerate(places(shape, winners)):
        made = winner | {field: winner[field] | {"M": 16 * (size + 1)} for field in ("key", "arguments")}
        made |= {"kernel": f"kernel_{kernel}", "source": f"{source:016x}", "published": began + number}
        key = StoreKey(*(made[field] for field in IDENTITY))
        study = made["study"] = study_id(key)
        folder = store / kernel_place(key)
        if size == 0:
            folder.mkdir(parents=True)
            (folder / f"source-defined-{kernel:016x}-{made['published']!r}{USE_SUFFIX}").touch()
        (folder / f"{study}-{'0' * 16}{WINNER_SUFFIX}").write_text(json.dumps(made))
        (folder / f"{study}.journal").write_text(journal.replace(name, study_name(key)))
        (folder / f"{study}.jsonl").touch()


def cpu_seconds(arguments: list[str]) -> float | None:
    """Run a command. Gives None if it fails, as most do on an empty store."""
    command = [sys.executable, "-m", "smarttune", *arguments]
    is_server = arguments[0] == "dashboard"
    output = subprocess.PIPE if is_server else subprocess.DEVNULL
    with subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as process:
        is_listening = process.stdout is not None and bool(process.stdout.readline())
        if is_listening:
            process.terminate()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime if is_listening or process.returncode == 0 else None


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--winners", type=int, default=20_000, help="how many each of the large stores has")
    parser.add_argument("--timings", type=int, default=60, help="how many configs each winner has timings of")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--commands", nargs="+", default=[""], help="only those that begin with one of these texts")
    parser.add_argument("--beside", type=Path, help="another checkout to measure")
    options = parser.parse_args()
    with empty_caches() as scratch:
        _, winner = in_new_process(real_winner, options.timings)
        (journal,) = (path.read_text() for path in scratch.glob("smarttune/*/*/*.journal"))
    commands = [command for command in COMMANDS if command.startswith(tuple(options.commands))]
    cells: dict[tuple[str, str], list[str]] = {}
    for shape, checkout in itertools.product(options.shapes, checkouts(options.beside).values()):
        with empty_caches() as scratch:
            store = Path(os.environ["SMARTTUNE_DIR"])
            fill(store, shape, options.winners, winner, journal)
            for command in commands:
                arguments = [word.format(out=scratch, store=store) for word in command.split()]
                seconds = in_new_process(cpu_seconds, arguments, checkout=checkout)
                text = "fails" if seconds is None else f"{seconds:.2f}"
                cells.setdefault((command, shape), []).append(f"({text})" if checkout else text)
    print_header("Command", *options.shapes)
    for command in commands:
        shown = command.replace("{out}/", "").format(store="STORE")
        print_row(f"`{shown}`", *(" ".join(cells[command, shape]) for shape in options.shapes))


if __name__ == "__main__":
    main()
