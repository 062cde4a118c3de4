"""Clopper-Pearson limits."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import betaincinv

from bloodfilm.domain.confidence_intervals import compute_confidence_limits


@given(st.integers(0, 1000), st.integers(1, 5_000_000))
def test_limits_contain_the_share_and_mirror_those_of_its_complement(count, other_count):
    total = count + other_count
    low, high = compute_confidence_limits(count, total)
    assert 0 <= low <= count / total < high <= 1
    assert compute_confidence_limits(other_count, total) == pytest.approx((1 - high, 1 - low))


def test_limits_of_extreme_counts_match_closed_forms():
    assert compute_confidence_limits(0, 100) == (0, pytest.approx(1 - 0.025**0.01))
    assert compute_confidence_limits(100, 100) == (pytest.approx(0.025**0.01), 1)
    assert compute_confidence_limits(0, 0) == (0, 1)


@given(st.floats(1e-12, 1e4), st.floats(1e-12, 5e6))
def test_limits_of_fractional_counts_match_scipy(count, other_count):
    total = count + other_count
    assume(count < total)
    expected = betaincinv(count, total - count + 1, 0.025), betaincinv(count + 1, total - count, 0.975)
    assert compute_confidence_limits(count, total) == pytest.approx(expected, rel=1e-5)
