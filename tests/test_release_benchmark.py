"""The arithmetic by which two checkouts' speeds are compared."""

import math

import pytest

from experiments.release_benchmark import ratio_with_error


def test_drift_that_slows_both_of_a_pair_adds_no_error():
    assert ratio_with_error([(1.1 * host, host) for host in (4.0, 7.0, 12.0)]) == pytest.approx((1.1, 0.0))


def test_differences_within_pairs_make_the_error():
    assert ratio_with_error([(9.0, 10.0), (11.0, 10.0)]) == pytest.approx((1.0, 0.1))


def test_one_pair_has_no_error_to_give():
    assert ratio_with_error([(3.0, 2.0)]) == pytest.approx((1.5, math.nan), nan_ok=True)
