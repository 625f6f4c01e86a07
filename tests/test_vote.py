import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.core.backend import Measurement
from smarttune.core.trial import Trial
from smarttune.engine.vote import OutputVote


def hold_vote(blind, chosen=""):
    """Each letter is a config's output. Gives the outputs that were rejected, and the undecided arguments."""
    vote, outputs = OutputVote(votes=True, max_voters=len(blind), position=lambda c: (c["index"],)), {}
    for index, output in enumerate(blind + chosen):
        trial = Trial({"index": index}, blind=index < len(blind))
        outputs[trial] = output
        vote.add_voter(trial)
    order = sorted(outputs, key=lambda trial: trial.blind)
    for trial in order:
        differences = {t.key: {} if outputs[t] == outputs[trial] else {"out": "differs"} for t in vote.references}
        vote.record(trial, Measurement(1.0, differences=differences))
        vote.close_if_decided(more_to_come=False)
    vote.close()
    return "".join(sorted(outputs[trial] for trial in order if vote.verdict(trial))), vote.undecided


@given(st.permutations("aaaaaaabbc"), st.text("abd", max_size=30))
def test_the_blind_majority_decides_in_any_order_however_the_sampler_crowds(blind, chosen):
    assert hold_vote("".join(blind), chosen) == ("".join(sorted("bbc" + chosen.replace("a", ""))), [])


@pytest.mark.parametrize(("blind", "kept"), [("cba", "c"), ("baab", "b"), ("bbaaa", "a"), ("bcdaa", "a")])
def test_without_a_clear_majority_the_largest_group_is_kept_and_a_tie_goes_to_the_first_config(blind, kept):
    assert hold_vote(blind, "dddd") == ("".join(sorted((blind + "dddd").replace(kept, ""))), ["out"])


@pytest.mark.parametrize(("chosen", "outcome"), [("", ("b", ["out"])), ("a", ("b", [])), ("bb", ("a", []))])
def test_other_configs_make_up_the_quorum(chosen, outcome):
    assert hold_vote("ab", chosen) == outcome
