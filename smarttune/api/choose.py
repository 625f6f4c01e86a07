"""Searching each implementation that can pay, the cheapest first, and then picking among their winners."""

import contextlib
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from smarttune.api.choice import Choice, skipped_lines
from smarttune.api.contenders import Contender, Problem, enter
from smarttune.api.implementation import Implementation, TritonImplementation
from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.tensors import Layout, named_tensors, unwrap
from smarttune.core.checks import Checks
from smarttune.core.config import digest
from smarttune.core.errors import InputError, TuningError, warn
from smarttune.core.settings import positive, read_mode, resolve_settings
from smarttune.core.timeline import PHASES
from smarttune.core.trial import Status, Trial, has_new_results
from smarttune.report.progress import is_terminal
from smarttune.scheduler.deadlines import Payback
from smarttune.session.events import TunedKernel, note_winner
from smarttune.session.publishing import publish
from smarttune.session.result import NoValidConfigError, Result
from smarttune.session.session import check_call
from smarttune.store.winners import Winner
from smarttune.workers.pool import POOL


def choose(
    implementations: Iterable[Implementation | TritonImplementation],
    args: Mapping[str, Any],
    *,
    expected: Mapping[str, Any] | None = None,
    check: Mapping[str, Any] | bool | None = None,
    size: float | None = None,
    expected_calls: float | None = None,
    max_trials: int | None = None,
    max_seconds: float | None = None,
    compile_timeout: float | None = None,
    run_timeout: float | None = None,
    workers: int | None = None,
    overlap: bool | None = None,
    timer: str | None = None,
    top_k: int | None = None,
    seed: int | None = None,
) -> Choice:
    """Find the fastest implementation of an operation, and its config. The tensors are left as they were.

    Parameters
    ----------
    implementations : list of Implementation or TritonImplementation
    args : dict
        The operation's arguments by name, outputs included, in the order in which a launch takes them.
    expected : dict of str to torch.Tensor, optional
        What arguments must hold after one launch. For all other outputs, the first winner's must be matched.
    check : dict or False, optional
        How arguments are compared, as in `optimize`.
    size : float, optional
        The problem's size, such as M * N * K, for `min_size`. By default the elements of the largest tensor.
    expected_calls : float, optional
        How often the winner will be launched. What would take longer to compile than it could save is skipped.
    max_trials, max_seconds, compile_timeout, run_timeout, workers, overlap, timer, top_k, seed
        As in `optimize`, for each implementation. For an `Implementation`, `compile_timeout` is 1800 by default.

    Returns
    -------
    Choice

    Raises
    ------
    TuningError
        For bad input, before any worker starts, and if no implementation has a valid config.

    Examples
    --------
    >>> choice = smarttune.choose([triton_matmul, cutlass], {"a": a, "b": b, "c": c}, expected_calls=1e6)
    >>> choice.launch(a, b, c)
    """
    began = time.perf_counter()
    settings = resolve_settings(
        workers=workers,
        overlap=overlap,
        timer=timer,
        top_k=top_k,
        max_trials=max_trials,
        max_seconds=max_seconds,
        compile_timeout=compile_timeout,
        run_timeout=run_timeout,
        seed=seed,
        expected_calls=expected_calls,
    )
    offered = _check_implementations(implementations)
    if not (isinstance(args, Mapping) and all(isinstance(name, str) for name in args) and named_tensors(args)):
        raise InputError("args must map the names of the operation's arguments to their values, a tensor among them")
    size = positive("size", size) or max(unwrap(tensor).numel() for _, tensor in named_tensors(args))
    layout, own_timeout = Layout(args), compile_timeout and settings.compile_timeout
    rules = OutputRules.read(args, expected, Checks.read(check))
    problem = Problem(args, layout, Machine.of(layout.device), rules, settings, own_timeout)
    skipped = {each.name: reason for each in offered if (reason := each._objection(args, size))}
    contenders = sorted((enter(each, problem) for each in offered if each.name not in skipped), key=lambda e: e.order)
    choice = _Race(problem, skipped).run(contenders, began)
    if is_terminal():
        print(choice, file=sys.stderr)
    return choice


def _check_implementations(implementations: Any) -> list[Implementation | TritonImplementation]:
    offered = list(implementations) if isinstance(implementations, Iterable) else [implementations]
    if not offered or not all(isinstance(each, Implementation | TritonImplementation) for each in offered):
        raise InputError(f"implementations must be a list of Implementation or TritonImplementation, got {offered!r}")
    names = [each.name for each in offered]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two implementations are named {name!r}")
    return offered


class _Race:
    def __init__(self, problem: Problem, skipped: dict[str, str]) -> None:
        self._problem, self._skipped = problem, skipped
        self._results: dict[str, Result] = {}
        self._finishers: dict[str, Contender] = {}
        # The trials of the implementations that have no winner, or lost it in the finals.
        self._unfinished: list[Trial] = []
        self._breakdown = dict.fromkeys(PHASES, 0.0)

    def run(self, contenders: Sequence[Contender], began: float) -> Choice:
        # A winner's launch may use what its hooks wrote, which goes with its session.
        with POOL.turn(self._problem.machine.place), contextlib.ExitStack() as sessions:
            for contender in contenders:
                sessions.enter_context(contender.job.backend.session(POOL.scratch_folder))
                check_call(contender.job.backend, contender.job.config_set.space)
            for contender in contenders:
                self._search(contender)
            times = self._final_times()
        if not times:
            reasons = (f"{name}: {reason}" for name, reason in self._skipped.items())
            raise TuningError("\n".join(["no implementation has a valid config", *reasons]))
        name = next(iter(times))
        best = self._finishers[name]
        config, champion = self._results[name].best_config, best.job.champion
        assert champion is not None
        self._publish(contenders, Trial({"implementation": name, **champion.config}, final_ms=times[name]))
        self._breakdown["setup"] += time.perf_counter() - began - sum(self._breakdown.values())
        launcher = best.launcher
        return Choice(
            best=name,
            best_config=config,
            best_ms=times[name],
            times=times,
            results=self._results,
            skipped=self._skipped,
            breakdown=self._breakdown,
            _launcher=lambda: launcher(config, champion.binary),
        )

    def _search(self, contender: Contender) -> None:
        calls, job = self._problem.settings.expected_calls, contender.job
        rival_ms = min((result.best_ms for result in self._results.values()), default=None)
        objection = calls and Payback(calls, lambda _: False, rival_ms).objection(contender.entry_seconds or 0.0)
        if objection:
            self._skipped[contender.name] = objection
            return
        if self._finishers:
            job.backend.other_winner = next(iter(self._finishers.values())).as_other_winner()
        try:
            result, _ = job.run(
                time.perf_counter(), resume=contender.resumes and read_mode() != "retune", rival_ms=rival_ms
            )
        except NoValidConfigError as error:
            self._charge(error.breakdown)
            self._unfinished += error.trials
            if calls and all(
                t.status in (Status.SKIPPED, Status.COMPILE_TIMEOUT) and not t.had_host_trouble for t in error.trials
            ):
                self._skipped[contender.name] = error.trials[0].error or str(error)
            else:
                self._fail(contender.name, str(error))
        else:
            self._charge(result.breakdown)
            self._results[contender.name], self._finishers[contender.name] = result, contender

    def _final_times(self) -> dict[str, float]:
        if len(self._results) < 2:
            return {name: result.best_ms for name, result in self._results.items()}
        from smarttune.api.contest import run_contest

        trials, breakdown = run_contest(list(self._finishers.values()), self._problem)
        self._charge(breakdown)
        for name, trial in trials.items():
            if trial.final_ms is None:
                self._unfinished.append(trial)
                self._fail(name, f"its winner ended as {trial.status} in the finals: {trial.error}")
        times = {name: trial.final_ms for name, trial in trials.items() if trial.final_ms is not None}
        return dict(sorted(times.items(), key=lambda named: named[1]))

    def _fail(self, name: str, reason: str) -> None:
        self._skipped[name] = reason
        warn(f"{name} is left out: {reason}")

    def _charge(self, breakdown: Mapping[str, float]) -> None:
        for phase, seconds in breakdown.items():
            self._breakdown[phase] += seconds

    def _publish(self, contenders: Sequence[Contender], best: Trial) -> None:
        """For `smarttune show` and for sweeps."""
        jobs = {contender.name: contender.job for contender in sorted(contenders, key=lambda contender: contender.name)}
        sources = digest([(job.study_key.source, job.study_key.compiler) for job in jobs.values()])
        study_key = self._problem.study_key(" or ".join(jobs), sources, "several compilers")
        tried = [(name, trial) for name, result in self._results.items() for trial in result.trials]
        trials = [Trial({"implementation": name, **t.config}, t.status, t.ms, t.final_ms) for name, t in tried]
        space = digest([job.config_set.digest for job in jobs.values()])
        winner = Winner.of(study_key, best, trials, space, "choose", jobs[best.config["implementation"]].study_key)
        if not jobs[best.config["implementation"]].backend.launches_nothing:
            publish(study_key, winner, [*self._unfinished, *(trial for _, trial in tried)], replace=True)
        notes = skipped_lines(self._skipped)
        note_winner(TunedKernel.of(winner, searched=has_new_results(trial for _, trial in tried), notes=notes))
