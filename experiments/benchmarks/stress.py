"""Background mode under stress: four threads call many keys, in processes that are killed or exit at random moments.

    python -m experiments.benchmarks.stress [--keys 1000] [--seed 0]

Every launch's output is checked, and its tensors are then overwritten. After each process, no winner or finished trial
that was stored before may be missing, and no process or temporary file may be left. The last process waits until every
key has a winner.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import psutil
import torch
import triton

import smarttune
from experiments.kernels import scale
from experiments.processes import empty_caches, fork_servers, workers
from experiments.reporting import make_parser
from smarttune.store.studies import StudyReader
from smarttune.store.winners import stored_winners

THREADS = 4
ENDINGS = ("SIGKILL", "SIGTERM", "exit", "os._exit", "kill a worker, then exit")
# How long a process's workers and temporary files may outlive it.
LINGER_SECONDS = 15.0


def serve(keys: int, seed: int, ending: str, seconds: float) -> None:
    """The process under test. With the ending "wait", it goes on until all keys are tuned."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tuner = smarttune.autotune(space={"BLOCK": [512, 1024, 2048]}, key=["n"], mode="background")(scale)
    stop = threading.Event()
    failures: list[BaseException] = []
    threading.excepthook = lambda failure: failures.append(failure.exc_value or Exception())

    def call(n: int) -> None:
        x, out = torch.randn(n, device=device), torch.empty(n, device=device)
        tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
        if not torch.equal(out, 2 * x):
            raise AssertionError(f"a wrong result for n={n}")
        x.fill_(torch.nan)
        out.fill_(torch.nan)

    def keep_calling(rng: random.Random) -> None:
        while not stop.wait(0.02):
            call(rng.randint(1, keys))

    threads = [threading.Thread(target=keep_calling, args=(random.Random(f"{seed} {at}"),)) for at in range(THREADS)]
    for thread in threads:
        thread.start()
    print("serving", flush=True)
    # Waiting lifts the limits on background work, so that the ending finds searches at every stage.
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or ending.startswith("SIG"):
        if smarttune.wait(0.05):
            time.sleep(0.05)
    if ending == "os._exit":
        os._exit(len(failures))
    stop.set()
    for thread in threads:
        thread.join()
    while ending == "wait" and (missing := set(range(1, keys + 1)) - {key[0] for key in list(tuner.cache)}):
        for n in missing:
            call(n)
        smarttune.wait()
    print("exiting", flush=True)
    sys.exit(len(failures))


def stored() -> tuple[dict[Any, Any], set[tuple[str, int]]]:
    """The winners by key, and the finished trials."""
    trials = {(study.name, trial.number) for study in StudyReader().changed() for trial in study.frozen}
    return {winner.key["n"]: winner.config for winner in stored_winners()}, trials


def survivors(mark: str) -> list[Any]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("STRESS_MARK") == mark:
                found.append(process)
    return found


def run_process(keys: int, rng: random.Random, ending: str, most_seconds: float) -> float:
    """Gives the seconds from the end of its script to its exit. Raises if it fails, warns or leaves anything."""
    mark = uuid.uuid4().hex
    seconds = rng.uniform(0, most_seconds)
    exit_seconds = 0.0
    arguments = map(str, (keys, rng.getrandbits(32), ending, seconds))
    command = [sys.executable, "-m", __spec__.name, "--serve", *arguments]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        environment = os.environ | {"STRESS_MARK": mark, "TMPDIR": scratch}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            assert process.stdout is not None
            process.stdout.readline()
            if ending.startswith("SIG"):
                time.sleep(seconds)
                process.send_signal(getattr(signal, ending))
            elif ending.startswith("kill"):
                time.sleep(0.7 * seconds)
                found = workers(process.pid) + fork_servers(process.pid)
                for worker in rng.sample(found, min(len(found), 1)):
                    worker.kill()
            if process.stdout.readline():
                began = time.perf_counter()
                process.wait()
                exit_seconds = time.perf_counter() - began
        deadline = time.monotonic() + LINGER_SECONDS
        while left := [*survivors(mark), *Path(scratch).glob("smarttune*")]:
            if time.monotonic() > deadline:
                raise AssertionError(f"after {ending}, these are left: {left}")
            time.sleep(0.1)
        errors.seek(0)
        text = errors.read()
    is_abrupt = ending.startswith("SIG") or ending == "os._exit"
    if process.returncode > 0 or "TuningWarning" in text or "Traceback" in text or (text and not is_abrupt):
        raise AssertionError(f"after {ending}, the exit code is {process.returncode}:\n{text}")
    if process.returncode < 0 and not ending.startswith("SIG"):
        raise AssertionError(f"after {ending}, the process died of signal {-process.returncode}")
    return exit_seconds


def stress(keys: int, seed: int, endings: list[str], most_seconds: float) -> None:
    """Uses the store that SMARTTUNE_DIR names."""
    rng = random.Random(seed)
    winners, trials = stored()
    for ending in [*endings, "wait"]:
        exit_seconds = run_process(keys, rng, ending, most_seconds)
        now_winners, now_trials = stored()
        if not (winners.items() <= now_winners.items() and trials <= now_trials):
            raise AssertionError(f"after {ending}, stored results are missing or have changed")
        winners, trials = now_winners, now_trials
        took = f", exit in {exit_seconds:.1f} s" if exit_seconds else ""
        print(f"{ending}: {len(winners)} winners, {len(trials)} trials{took}", flush=True)
    if set(winners) != set(range(1, keys + 1)):
        raise AssertionError(f"only {len(winners)} of {keys} keys have a winner")
    if locks := list(Path(os.environ["SMARTTUNE_DIR"]).rglob("*.lock")):
        print(f"{len(locks)} lock files of killed processes are left, for `smarttune clean`")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--keys", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2, help="how often each ending occurs")
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        keys, seed, ending, seconds = options.serve
        return serve(int(keys), int(seed), ending, float(seconds))
    with empty_caches():
        return stress(options.keys, options.seed, [*ENDINGS] * options.rounds, most_seconds=15.0)


if __name__ == "__main__":
    main()
