"""Searches in which several configs are one program, on the replay clock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.calls.landscape import LandscapeCall
from smarttune.core.backend import Failure, Measurement, Simulated, Task
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.timing_queue import MAX_UNSTABLE
from smarttune.search.search import PriorKnowledge, Search
from tests.made_up import SHAPE, exact_engine, landscape, row, scheduling

PROGRAMS, FORMS, BASELINE = 6, MAX_UNSTABLE + 1, 3
CONFIGS = [{"A": value, "IDLE": form} for value in range(PROGRAMS) for form in range(FORMS)]
LANDSCAPE = landscape(row(config, 1 + config["A"] + config["IDLE"] / 1000) for config in CONFIGS)
RACE = Measurement(0.0, unstable={"out": "it differs"})


class Forms(LandscapeCall):
    """A alone decides the program, and 0 is the fastest. `repeats` has, by A, the answers to its checks in turn."""

    checks_outputs = votes = True

    def __init__(self, wrong=(), repeats=()):
        super().__init__(LANDSCAPE, SHAPE)
        self.wrong, self.repeats, self.launched, self.repeated = wrong, dict(repeats), [], []

    def builds(self, config):
        needs = super().builds(config)
        ((name, task),) = needs.binaries.items()
        took = task()
        answer = replace(took.answer, program=f"program {config['A']}")
        return replace(needs, binaries={name: Task(Simulated, (took.seconds, answer))})

    def time_task(self, compiled, references, timeout):
        self.launched.append(compiled.config)
        took, value = super().time_task(compiled, references, timeout)(), compiled.config["A"]
        differences = {
            config_key(each.config): {"out": "no"} if (each.config["A"] in self.wrong) != (value in self.wrong) else {}
            for each in references
        }
        return Task(Simulated, (took.seconds, replace(took.answer, differences=differences)))

    def repeat_task(self, compiled, references, timeout):
        self.repeated.append(compiled.config)
        answers = self.repeats.get(compiled.config["A"])
        return Task(Simulated, (0.01, answers.pop(0) if answers else Measurement(0.0)))


def search(backend, **options):
    settings = Settings(**{"workers": 4, "seed": 0, "exhaustive": True, "top_k": 2} | options)
    found = Search(LANDSCAPE.space.with_baseline({"A": BASELINE, "IDLE": 0}), PriorKnowledge(), settings)
    announced = {}
    job = scheduling(exact_engine(), found, backend, settings, on_result=lambda t: announced.update({t: t.status}))
    finalists, scheduler = job.result()
    assert announced == {trial: trial.status for trial in found.trials}
    return finalists, found.trials, scheduler.vote


@given(st.integers(1, 8), st.integers(1, 5), st.booleans(), st.sets(st.integers(0, BASELINE - 1)))
def test_a_right_program_is_launched_once_and_every_finalist_itself(workers, top_k, overlap, wrong):
    backend = Forms(wrong)
    finalists, trials, _ = search(backend, workers=workers, top_k=top_k, overlap=overlap)
    right = sorted({*range(PROGRAMS)} - wrong)
    assert [trial.config["A"] for trial in finalists] == sorted({*right[:top_k], BASELINE})
    assert all(trial.config in backend.launched and trial.config in backend.repeated for trial in finalists)
    assert len(trials) == len(CONFIGS)
    assert all((trial.status is Status.OK) == (trial.config["A"] in right) for trial in trials)
    assert len({trial.ms for trial in trials if trial.ms}) == len(right)
    # Besides, the fastest are launched at the end, and a few configs may be timed before the baseline.
    assert sum(config["A"] in right for config in backend.launched) <= len(right) + top_k + workers


@pytest.mark.parametrize(
    ("fault", "status"),
    [(RACE, Status.WRONG_RESULT), (Failure(Status.LAUNCH_ERROR, "illegal access"), Status.LAUNCH_ERROR)],
)
def test_a_program_that_fails_now_and_then_gets_no_second_chance_under_another_config(fault, status):
    backend = Forms(repeats={0: [fault]})
    finalists, trials, vote = search(backend, top_k=1)
    assert finalists[0].config["A"] == 1
    assert {trial.status for trial in trials if trial.config["A"] == 0} == {status}
    assert (sum(config["A"] == 0 for config in backend.repeated), vote.unstable) == (1, [])


def test_many_configs_of_one_racing_program_do_not_pass_for_a_kernel_that_always_races():
    finalists, _, vote = search(Forms(repeats={0: [RACE] * FORMS, BASELINE: [RACE] * FORMS}), top_k=1)
    assert (finalists[0].config["A"], vote.unstable) == (1, [])


def test_if_every_program_races_only_the_baseline_may_win():
    backend = Forms(repeats={value: [RACE] * FORMS for value in range(PROGRAMS)})
    finalists, trials, vote = search(backend)
    assert (finalists[0].config["A"], vote.unstable) == (BASELINE, ["out"])
    assert [(trial.is_baseline, trial.differing) for trial in trials if trial.status is Status.OK] == [(True, ("out",))]
