"""Record the IR model's data. Needs no GPU.

    pip install fla-core liger-kernel && python -m models.record_ir FOLDER [SOURCE ...]

The folder keeps each compilation's TTGIR, and kernels that it has are not compiled again. So after a change of the
features, the same command rewrites `models/ir/` in seconds.
"""

import argparse
import csv
import json
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from models import corpus
from models.ir_worker import compile_and_watch
from models.record import run_task
from models.train_ir import config_text
from smarttune.calls.landscape import read_landscape
from smarttune.core.backend import Task
from smarttune.core.host import Environment
from smarttune.core.trial import Status
from smarttune.triton_compat.compile_worker import CompileJob
from smarttune.triton_compat.compiler import Specialiser
from smarttune.triton_compat.ir_features import FEATURES, ir_features
from smarttune.triton_compat.shipping import ship
from smarttune.triton_compat.targets import TARGETS

MODELS = Path(__file__).parent
SOURCES = ("own", "fla", "liger", "generated", "landscape")
COLUMNS = ("kernel", "config", "before_llir_s", "compile_s", "killed", *FEATURES)


def record(subject: corpus.Subject, cutoff: float, *, to_the_end: bool = True) -> list[dict[str, Any]]:
    """A row for each config that reaches LLVM."""
    target, rows = TARGETS[subject.target], []
    specialise, kernel = Specialiser(subject.kernel, target), ship(subject.kernel)
    for config in subject.configs:
        job = CompileJob(kernel, ship(specialise(subject.arguments | config)), target, Environment.capture())
        with tempfile.NamedTemporaryFile("r") as report:
            done = run_task(Task(compile_and_watch, (job, report.name, to_the_end)), cutoff)
            row = json.loads(report.read() or "null")
        if row and (done is None or done.answer is not None):
            seconds = cutoff if done is None else done.answer
            rows.append({"config": config, **row, "compile_s": seconds, "killed": done is None})
    return rows


def record_landscape(path: Path, cutoff: float) -> list[dict[str, Any]]:
    """Only the IR is made here. The times are the landscape's, which come from another host."""
    known = [row for row in read_landscape(path).rows.values() if row.status in (Status.OK, Status.COMPILE_TIMEOUT)]
    by_config = {json.dumps(row.config): row for row in known}
    rows = record(corpus.of_landscape(path.stem, [dict(row.config) for row in known]), cutoff, to_the_end=False)
    for row in rows:
        recorded = by_config[json.dumps(row["config"])]
        killed = recorded.status is Status.COMPILE_TIMEOUT
        row |= {"before_llir_s": recorded.before_llir_s, "compile_s": recorded.compile_s, "killed": killed}
    return rows


def subjects(source: str, options: argparse.Namespace) -> Iterable[corpus.Subject]:
    if source == "own":
        return corpus.own(options.configs)
    if source == "generated":
        return corpus.generated(options.configs, options.generated, options.folder)
    return corpus.library(source, options.configs)


def record_source(source: str, options: argparse.Namespace) -> None:
    folder: Path = options.folder / source
    folder.mkdir(parents=True, exist_ok=True)
    landscapes = sorted(MODELS.glob("landscapes/*.csv"))
    work: dict[str, Any] = (
        {path.stem: path for path in landscapes}
        if source == "landscape"
        else {subject.name.split("/")[1]: subject for subject in subjects(source, options)}
    )
    for name, each in work.items():
        if not (path := folder / f"{name}.json").exists():
            began = time.perf_counter()
            rows = (record_landscape if source == "landscape" else record)(each, options.cutoff)
            path.write_text(json.dumps(rows))
            print(f"{source}/{name}: {len(rows)} configs in {time.perf_counter() - began:.0f} s", flush=True)
    with (MODELS / "ir" / f"{source}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for name in work:
            for row in json.loads((folder / f"{name}.json").read_text()):
                times = (row[column] and round(row[column], 3) for column in ("before_llir_s", "compile_s"))
                config, features = config_text(row["config"]), ir_features(row["ttgir"])
                writer.writerow([name, config, *times, int(row["killed"]), *(features[key] for key in FEATURES)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sources", nargs="*", default=SOURCES, help=f"any of {', '.join(SOURCES)} (default: all)")
    parser.add_argument("--configs", type=int, default=14, help="configs of each kernel")
    parser.add_argument("--generated", type=int, default=50, help="how many kernels to generate")
    parser.add_argument("--cutoff", type=float, default=8.0, help="seconds after which a compilation is killed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=cache, TRITON_ALWAYS_COMPILE="1")
        for source in options.sources:
            record_source(source, options)


if __name__ == "__main__":
    main()
