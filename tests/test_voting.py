"""The scheduler's votes, over searches that resume each other on spaces that grow and shrink."""

from dataclasses import replace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from smarttune.calls.landscape import LandscapeCall
from smarttune.core.backend import Failure, Simulated, Task
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.vote import QUORUM, lost_dispute
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space
from smarttune.store.format import from_record, to_record
from tests.made_up import SHAPE, finalists_of, landscape, row

FAST = 30
LANDSCAPE = landscape(row({"A": value}, 0.1 + abs(value - FAST) / 100) for value in range(60))


class Voting(LandscapeCall):
    """Each wrong config has an output of its own. A config in `unlucky` meets a full GPU so many times."""

    votes = True

    def __init__(self, wrong, unlucky=()):
        super().__init__(LANDSCAPE, SHAPE)
        self.wrong, self.unlucky, self.heard = wrong, dict(unlucky), set()

    def time_task(self, candidate, references, timeout):
        value = candidate.config["A"]
        if self.unlucky.get(value):
            self.unlucky[value] -= 1
            return Task(Simulated, (0.01, Failure(Status.OUT_OF_RESOURCES, "MemoryError: cuMemAlloc: out of memory")))
        self.heard.add(value)
        took = super().time_task(candidate, references, timeout)()
        pairs = {config_key(each.config): {value, each.config["A"]} for each in references}
        differences = {key: {"out": "no"} if len(pair) > 1 and pair & self.wrong else {} for key, pair in pairs.items()}
        return Task(Simulated, (took.seconds, replace(took.answer, differences=differences)))


def search(values, backend, records, *, resume=True, **options):
    """Gives the finalists' values and the trials, and updates `records` as a study would."""
    stored = [from_record(records[value]) for value in values if value in records]
    rejected_before = {trial.key: trial.error for trial in stored if trial.status is Status.WRONG_RESULT}
    chosen = Settings(**{"workers": 4, "seed": 0} | options)
    found = Search(Space.of_values({"A": values}), PriorKnowledge(resumed=stored if resume else []), chosen)

    def note(trial):
        if trial.status is not Status.SKIPPED:
            records[trial.config["A"]] = to_record(trial)

    finalists = finalists_of(found, backend, chosen, on_result=note, rejected_before=rejected_before)
    return [trial.config["A"] for trial in finalists], found.trials


spaces = st.one_of(
    st.sets(st.integers(FAST - 3, FAST + 3), min_size=1),
    st.builds(range, st.integers(0, FAST), st.integers(FAST + 1, 60)),
).map(sorted)
runs = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "workers": st.integers(1, 8), "top_k": st.integers(1, 5), "resume": st.booleans()}
)


@settings(max_examples=60)
@given(st.lists(st.tuples(spaces, runs), min_size=2, max_size=4))
@example([(list(range(60)), {}), ([FAST, FAST + 1], {}), ([FAST], {})])
def test_a_config_once_barred_never_wins_and_no_valid_one_is_barred(searches):
    records, rejected = {}, set()
    for values, options in searches:
        backend = Voting({FAST})
        finalists, trials = search(values, backend, records, **options)
        wrong = (trial for trial in trials if trial.status is Status.WRONG_RESULT)
        rejected |= {trial.config["A"] for trial in wrong if not lost_dispute(trial)}
        assert rejected <= {FAST}
        assert not rejected & set(finalists)
        assert set(finalists) <= backend.heard
        assert finalists or values == [FAST]
        if len(values) >= QUORUM:
            assert FAST not in finalists


@given(others=st.sets(st.integers(FAST + 1, FAST + 20), min_size=1), options=runs)
def test_a_comparison_clears_a_verdict(others, options):
    records = {}
    search(range(FAST - 3, FAST + 4), Voting({FAST}), records)
    assert records[FAST]["status"] == "wrong_result"
    assert search([FAST, *others], Voting(set()), records, **options)[0][0] == FAST
    assert records[FAST]["status"] == "ok"


@given(st.dictionaries(st.integers(FAST - 3, FAST + 3), st.integers(1, 4)), st.integers(1, 8))
def test_trouble_with_the_host_is_retried_and_never_stored(unlucky, workers):
    records, values = {}, range(FAST - 3, FAST + 4)
    _, trials = search(values, Voting(set(), unlucky), records, workers=workers)
    lost = {value for value, times in unlucky.items() if times > 2}
    assert {trial.config["A"] for trial in trials if trial.had_host_trouble} == lost
    assert {value: record["status"] for value, record in records.items()} == dict.fromkeys({*values} - lost, "ok")
