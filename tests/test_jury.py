import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.core.backend import Reading
from smarttune.core.trial import Trial
from smarttune.scheduler.vote import Jury


def hold_vote(blind, chosen=""):
    """Each letter is a config's output. Gives the outputs that were called wrong, and the undecided arguments."""
    jury, outputs = Jury(votes=True, seats=len(blind)), {}
    for index, output in enumerate(blind + chosen):
        trial = Trial({"index": index}, blind=index < len(blind))
        outputs[trial] = output
        jury.seat(trial)
    order = sorted(outputs, key=lambda trial: trial.blind)
    for trial in order:
        differences = {w.key: {} if outputs[w] == outputs[trial] else {"out": "differs"} for w in jury.witnesses}
        jury.hear(trial, Reading(1.0, differences=differences))
        jury.deliberate(more_to_come=False)
    jury.close()
    return "".join(sorted(outputs[trial] for trial in order if jury.verdict(trial))), jury.undecided


@given(st.permutations("aaaaaaabbc"), st.text("abd", max_size=30))
def test_the_blind_majority_decides_in_any_order_however_the_sampler_crowds(blind, chosen):
    assert hold_vote("".join(blind), chosen) == ("".join(sorted("bbc" + chosen.replace("a", ""))), [])


@pytest.mark.parametrize("blind", ["abc", "aabb", "aaabb", "aabcd"])
def test_without_a_clear_majority_no_config_is_called_wrong(blind):
    assert hold_vote(blind, "aaaa") == ("", ["out"])


@pytest.mark.parametrize(("chosen", "outcome"), [("", ("", ["out"])), ("a", ("b", [])), ("bb", ("a", []))])
def test_other_configs_make_up_the_quorum(chosen, outcome):
    assert hold_vote("ab", chosen) == outcome
