"""`smarttune.choose`: searching each implementation that can pay, and then picking among their winners."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from smarttune.api.checking import check_choice
from smarttune.api.implementation import (
    NAME,
    Candidate,
    Implementation,
    TritonImplementation,
    WinnersCall,
    external_candidate,
    identify_choice,
    kernel_candidate,
)
from smarttune.bench.tensors import named_tensors, unwrap
from smarttune.calls.on_device import Inputs
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError, TuningError, printable, warn
from smarttune.core.modes import CHECK, read_mode
from smarttune.core.settings import Settings, checked_positive, resolve_settings
from smarttune.core.trial import PHASES, Status, Trial
from smarttune.engine.deadlines import Payback
from smarttune.engine.result import NoValidConfigError, Outcome, Result, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.report.summary import failures_by_cause, is_terminal, time_by_phase
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import require_data, unobserved

# The default `compile_timeout` of a compiler that may take minutes.
SLOW_COMPILE_TIMEOUT = 1800.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice:
    """The best implementation and its config. `print(choice)` gives a summary.

    Attributes
    ----------
    best : str
        The winning implementation's name.
    best_config : dict or triton.Config
    best_ms : float
    times : dict of str to float
        The milliseconds of each implementation's winner, timed in turns with the others. The fastest comes first.
    results : dict of str to Result
        The search of each implementation that has a valid config.
    skipped : dict of str to str
        Each other implementation, and the reason.
    breakdown : dict of str to float
        The elapsed seconds, by phase.
    """

    best: str
    best_config: Any
    best_ms: float
    times: dict[str, float]
    results: dict[str, Result] = field(repr=False)
    skipped: dict[str, str]
    breakdown: dict[str, float] = field(repr=False)
    _launcher: Callable[[], Callable[..., Any]] = field(repr=False)

    @functools.cached_property
    def launch(self) -> Callable[..., Any]:
        """The winner, loaded into this process. It takes the operation's arguments by position."""
        return self._launcher()

    def __str__(self) -> str:
        lines = [f"{self.best} wins: {self.best_ms:.4g} ms on {self.results[self.best].where}"]
        for name, ms in self.times.items():
            result = self.results[name]
            tried = f"{len(result.trials)} configs in {sum(result.breakdown.values()):.2f} s"
            lines += [f"{name}: {ms:.4g} ms, {tried}", f"  {result.line}", *result.notes]
            lines += failures_by_cause(result.trials)
        lines += skipped_lines(self.skipped)
        return printable("\n".join([*lines, *time_by_phase(self.breakdown)]))


def skipped_lines(skipped: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{name} was skipped: {reason}" for name, reason in skipped.items())


@unobserved()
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
    effort: str | None = None,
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
    max_trials, max_seconds, compile_timeout, run_timeout, workers, overlap, timer, top_k, seed, effort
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
    require_data(args)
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
        effort=effort,
    )
    offered = _check_implementations(implementations)
    if not (isinstance(args, Mapping) and all(isinstance(name, str) for name in args) and named_tensors(args)):
        raise InputError("args must map the names of the operation's arguments to their values, a tensor among them")
    size = checked_positive("size", size) or max(unwrap(tensor).numel() for _, tensor in named_tensors(args))
    inputs = Inputs.read(args, settings.timer, expected, Checks.read(check))
    patient = replace(settings, compile_timeout=settings.compile_timeout if compile_timeout else SLOW_COMPILE_TIMEOUT)
    skipped = {each.name: reason for each in offered if (reason := each.objection(args, size))}
    candidates = [
        external_candidate(each, inputs, patient)
        if isinstance(each, Implementation)
        else kernel_candidate(each, inputs, settings)
        for each in offered
        if each.name not in skipped
    ]
    if read_mode() == CHECK and candidates:
        return _stored_choice(candidates, inputs, skipped)
    choice = _Race(sorted(candidates, key=lambda each: each.order), inputs, settings, skipped).run(began)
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


def _stored_choice(candidates: list[Candidate], inputs: Inputs, skipped: dict[str, str]) -> Choice:
    best, result = check_choice(candidates, inputs)
    return Choice(
        best=best.name,
        best_config=result.best_config,
        best_ms=result.best_ms,
        times={best.name: result.best_ms},
        results={best.name: result},
        skipped=skipped,
        breakdown={},
        _launcher=lambda: best.launcher(result.best_config, best.binary_without_worker(result.best_config)),
    )


class _Race:
    """One call of `choose`: a search for each candidate, and then finals among their winners."""

    def __init__(
        self, candidates: list[Candidate], inputs: Inputs, settings: Settings, skipped: dict[str, str]
    ) -> None:
        self._candidates = {candidate.name: candidate for candidate in candidates}
        self._inputs = inputs
        self._settings = settings
        self._skipped = skipped
        self._outcomes: dict[str, Outcome] = {}
        # The trials of the implementations that have no winner, or lost it in the finals.
        self._unfinished: list[Trial] = []
        self._breakdown = dict.fromkeys(PHASES, 0.0)

    def run(self, began: float) -> Choice:
        # A winner's launch may use what its hooks wrote, which is kept only while its call is open.
        with contextlib.ExitStack() as stack:
            for call in (candidate.call for candidate in self._candidates.values()):
                stack.enter_context(call.active())
                stack.enter_context(call.opened(SESSION.pool.scratch_folder))
                call.check()
            for candidate in self._candidates.values():
                self._search(candidate)
            times = self._final_times()
        if not times:
            reasons = (f"{name}: {reason}" for name, reason in self._skipped.items())
            raise TuningError("\n".join(["no implementation has a valid config", *reasons]))
        name = next(iter(times))
        best = self._outcomes[name]
        self._conclude(name, times[name], began)
        self._breakdown["setup"] += time.perf_counter() - began - sum(self._breakdown.values())
        return Choice(
            best=name,
            best_config=best.result.best_config,
            best_ms=times[name],
            times=times,
            results={name: outcome.result for name, outcome in self._outcomes.items()},
            skipped=self._skipped,
            breakdown=self._breakdown,
            _launcher=functools.partial(self._candidates[name].launcher, best.result.best_config, best.compiled.binary),
        )

    def _search(self, candidate: Candidate) -> None:
        calls = self._settings.expected_calls
        rival_ms = min((outcome.result.best_ms for outcome in self._outcomes.values()), default=None)
        if objection := calls and Payback(calls, lambda _: False, rival_ms).objection(candidate.entry_seconds or 0.0):
            self._skipped[candidate.name] = objection
            return
        if self._outcomes:
            name, first = next(iter(self._outcomes.items()))
            candidate.call.compare_with(self._candidates[name].call.as_other_winner(first.compiled, name))
        options = SearchOptions(resume=candidate.resumes and read_mode() != "retune", rival_ms=rival_ms)
        try:
            outcome = SESSION.submit(candidate.call, candidate.settings, options).result()
        except NoValidConfigError as error:
            self._charge(error.breakdown)
            self._unfinished += error.trials
            too_slow = (Status.SKIPPED, Status.COMPILE_TIMEOUT)
            if calls and all(trial.status in too_slow and not trial.had_host_trouble for trial in error.trials):
                self._skipped[candidate.name] = error.trials[0].error or str(error)
            else:
                self._fail(candidate.name, str(error))
        else:
            self._charge(outcome.result.breakdown)
            self._outcomes[candidate.name] = outcome

    def _final_times(self) -> dict[str, float]:
        if len(self._outcomes) < 2:
            return {name: outcome.result.best_ms for name, outcome in self._outcomes.items()}
        winners = {name: (self._candidates[name].call, each.compiled) for name, each in self._outcomes.items()}
        settings = replace(
            self._settings, top_k=len(winners), exhaustive=True, max_trials=None, max_seconds=None, expected_calls=None
        )
        finals = SESSION.submit(WinnersCall(winners, self._inputs), settings, SearchOptions(past_searches=()))
        try:
            result = finals.result().result
            trials = result.trials
            breakdown = result.breakdown
        except NoValidConfigError as error:
            trials = error.trials
            breakdown = dict(error.breakdown)
        self._charge(breakdown)
        for trial in trials:
            if trial.final_ms is None:
                self._unfinished.append(trial)
                self._fail(trial.config[NAME], f"its winner ended as {trial.status} in the finals: {trial.error}")
        times = {trial.config[NAME]: trial.final_ms for trial in trials if trial.final_ms is not None}
        return dict(sorted(times.items(), key=lambda named: named[1]))

    def _charge(self, breakdown: Mapping[str, float]) -> None:
        for phase, seconds in breakdown.items():
            self._breakdown[phase] += seconds

    def _fail(self, name: str, reason: str) -> None:
        self._skipped[name] = reason
        warn(f"{name} is left out: {reason}")

    def _conclude(self, name: str, ms: float, began: float) -> None:
        """The overall winner is stored for `smarttune show`, and announced for the log and for sweeps."""
        key, space = identify_choice(self._candidates.values(), self._inputs)
        call = self._candidates[name].call
        own = self._outcomes[name]
        tried = [(each, trial) for each, outcome in self._outcomes.items() for trial in outcome.result.trials]
        named = [Trial({NAME: each, **trial.config}, trial.status, trial.ms, trial.final_ms) for each, trial in tried]
        best = Trial({NAME: name, **own.trial.config}, final_ms=ms, spills=own.trial.spills)
        winner = replace(
            Winner.of(key, best, named, space, "choose", call.study_key),
            traits=own.winner.traits,
            effort=own.winner.effort,
            has_hook=own.winner.has_hook,
            # All later implementations were compared with the first one's winner, and so share its doubt.
            doubt=own.winner.doubt or next(iter(self._outcomes.values())).winner.doubt,
        )
        SESSION.conclude(
            key,
            winner,
            [*self._unfinished, *(trial for _, trial in tried)],
            stores=not call.launches_nothing,
            otherwise="an implementation had configs left to try",
            seconds=time.perf_counter() - began,
            notes=skipped_lines(self._skipped),
        )
