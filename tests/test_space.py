import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.core.config import config_key, plain_config
from smarttune.core.errors import InputError
from smarttune.search.space import Space
from tests.made_up import product

value = st.one_of(st.integers(-2, 300), st.booleans(), st.none(), st.sampled_from(["a", "b", 0.5, (1, 2)]))
values = st.dictionaries(st.sampled_from("ABCD"), st.lists(value, min_size=1, max_size=4), min_size=1)


@given(values, st.integers(1, 3))
def test_a_space_holds_exactly_the_distinct_configs_that_its_constraint_allows(choices, modulus):
    kept = config_key(product(choices)[0])

    def allowed(config):
        return len(config_key(config)) % modulus == len(kept) % modulus

    space = Space.of_values(choices, allowed)
    assert sorted(config_key(space.config(point)) for point in space.points) == sorted(
        {config_key(config) for config in product(choices) if allowed(config)}
    )
    rng = np.random.default_rng(0)
    for point in space.sample(rng, 5):
        assert space.point(space.config(point)) == space.point(plain_config(space.config(point))) == point
        assert point not in space.neighbours(point)
        assert {*space.neighbours(point), *space.mutations(point, rng, 10)} <= set(space.points)


@given(st.lists(st.dictionaries(st.sampled_from("ABC"), value), min_size=1, max_size=8))
def test_a_list_never_grows_into_a_product(configs):
    space = Space.of_configs(configs)
    keys = list(dict.fromkeys(map(config_key, configs)))
    assert [config_key(space.config(point)) for point in space.points] == keys
    assert {near for point in space.points for near in space.neighbours(point)} <= set(space.points)


def test_equal_values_of_different_types_stay_apart_and_numpy_scalars_become_pythons():
    space = Space.of_values({"A": [1, True, 1.0, np.int64(1)], "B": np.array([4, 2])})
    assert [[type(each) for each in axis.values] for axis in space.axes] == [[int, float, bool], [int, int]]


def test_a_tight_constraint_in_a_large_space_is_still_found():
    space = Space.of_values({name: range(50) for name in "ABC"}, lambda config: sum(config.values()) == 147)
    assert [space.config(point) for point in space.points] == [{"A": 49, "B": 49, "C": 49}]


def test_a_huge_space_that_nothing_satisfies_is_refused():
    with pytest.raises(InputError, match="rejects 200000 random configs"):
        Space.of_values({name: range(1000) for name in "ABC"}, lambda config: False)
