"""What the small-shape experiment's runs say: bias, rank correlation and the winner's distance from the best."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from scipy import stats

REFERENCE, CONTROL = "reference", "idle again"
ARMS = (CONTROL, "no overlap", "overlap", "overlap, top k")
TOLERANCE = 0.02
# Whose long readings say which config is best. `do_bench` aims at GPU time too, and is too noisy to judge itself.
TRUTH_BY = {"device": "device", "do_bench": "device", "wall": "wall"}


@dataclass(frozen=True)
class Run:
    case: str
    timer: str
    arm: str
    repeat: int
    seconds: float
    # By config: the search's reading, and the long one of the finals where there is one.
    readings: Mapping[str, float]
    finals: Mapping[str, float]
    winner: str
    # The share of the readings that were taken while some compilation ran.
    under_load: float


@dataclass(frozen=True)
class Score:
    case: str
    timer: str
    arm: str
    seconds: float
    under_load: float
    # Shares of the idle reading, with a 95% interval over the repeats.
    bias: float
    bias_low: float
    bias_high: float
    spearman: float
    # How much slower than the true best the winner is: the mean over the repeats, and the worst.
    regret: float
    worst_regret: float


def score(runs: Sequence[Run]) -> list[Score]:
    scores = []
    for case, timer in dict.fromkeys((run.case, run.timer) for run in runs):
        own = [run for run in runs if (run.case, run.timer) == (case, timer)]
        idle = {run.repeat: run for run in own if run.arm == REFERENCE}
        judges = [run for run in runs if (run.case, run.timer, run.arm) == (case, TRUTH_BY[timer], REFERENCE)]
        truth = {config: median(run.finals[config] for run in judges) for config in own[0].readings}
        scores += [_score_arm([run for run in own if run.arm == arm], idle, truth) for arm in ARMS]
    return scores


def _score_arm(runs: Sequence[Run], idle: Mapping[int, Run], truth: Mapping[str, float]) -> Score:
    # Each run is set against the idle run of its own repeat, so that drift cancels and repeats are independent.
    biases = [fmean(math.log(run.readings[each] / idle[run.repeat].readings[each]) for each in truth) for run in runs]
    bias, margin = fmean(biases), stats.t.ppf(0.975, len(runs) - 1) * stats.sem(biases)
    ranks = [stats.spearmanr([run.readings[each] for each in truth], list(truth.values())).statistic for run in runs]
    regrets = [truth[run.winner] / min(truth.values()) - 1 for run in runs]
    seconds, under_load = median(run.seconds for run in runs), fmean(run.under_load for run in runs)
    interval = math.expm1(bias), math.expm1(bias - margin), math.expm1(bias + margin)
    first = runs[0]
    return Score(
        first.case, first.timer, first.arm, seconds, under_load, *interval, fmean(ranks), fmean(regrets), max(regrets)
    )


def misses(scores: Sequence[Score], timer: str) -> list[str]:
    """Where overlap with the top k is beyond both the tolerance and the control's noise."""
    found = []
    for ours in (each for each in scores if (each.timer, each.arm) == (timer, ARMS[-1])):
        control = next(each for each in scores if (each.case, each.timer, each.arm) == (ours.case, timer, CONTROL))
        if abs(ours.bias) > max(TOLERANCE, abs(control.bias)):
            found.append(f"{ours.case}: a bias of {ours.bias:+.1%}")
        if ours.regret > max(TOLERANCE, control.regret):
            found.append(f"{ours.case}: a winner {ours.regret:.1%} from the best")
    return found


def table(scores: Iterable[Score]) -> str:
    lines = [
        "| Kernel | Timer | Arm | Seconds | Under load | Bias (95% interval) | Spearman | Winner over best (worst) |",
        "|---" * 8 + "|",
    ]
    for each in scores:
        bias = f"{each.bias:+.1%} ({each.bias_low:+.1%} to {each.bias_high:+.1%})"
        figures = f"{each.seconds:.2f} | {each.under_load:.0%} | {bias} | {each.spearman:.2f}"
        regret = f"{each.regret:.1%} ({each.worst_regret:.1%})"
        lines.append(f"| {each.case} | {each.timer} | {each.arm} | {figures} | {regret} |")
    return "\n".join(lines)


def write_files(runs: Sequence[Run], scores: Sequence[Score], title: str, folder: Path) -> None:
    readings = [
        {"case": run.case, "timer": run.timer, "arm": run.arm, "repeat": run.repeat, "config": config, "ms": ms}
        | {"final_ms": run.finals.get(config)}
        for run in runs
        for config, ms in run.readings.items()
    ]
    _write_csv(folder / "readings.csv", readings)
    _write_csv(folder / "summary.csv", [asdict(each) for each in scores])
    _draw(scores, title, folder / "small_shapes.png")


def _write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _draw(scores: Sequence[Score], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    timers, cases = (list(dict.fromkeys(getattr(each, name) for each in scores)) for name in ("timer", "case"))
    figure = Figure(figsize=(4.5 + 3 * len(timers), 4 + 0.7 * len(cases)), layout="constrained")
    figure.suptitle(title)
    for timer, (above, below) in zip(
        timers, figure.subplots(2, len(timers), squeeze=False, sharey=True).T, strict=True
    ):
        for index, arm in enumerate(ARMS):
            own = [each for each in scores if (each.timer, each.arm) == (timer, arm)]
            places, colour = np.arange(len(own)) + 0.2 * index - 0.3, "gray" if arm == CONTROL else f"C{index - 1}"
            bias, low, high, regret = 100 * np.array([(s.bias, s.bias_low, s.bias_high, s.regret) for s in own]).T
            above.errorbar(bias, places, xerr=[bias - low, high - bias], fmt="o", ms=4, color=colour, label=arm)
            below.barh(places, regret, 0.2, color=colour)
        above.axvspan(-100 * TOLERANCE, 100 * TOLERANCE, color="green", alpha=0.1)
        below.axvspan(0, 100 * TOLERANCE, color="green", alpha=0.1)
        above.set(title=timer, xlabel="bias against an idle machine (%)", ylim=(len(cases) - 0.5, -0.5))
        below.set(xlabel="winner over the true best (%)")
        above.set_yticks(range(len(cases)), cases)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(ARMS))
    figure.savefig(path, dpi=100)
