"""The statistics of a validation, against other implementations and a published example."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bloodfilm.validation import statistics

MANUAL = np.array([61, 48, 72, 35, 55, 80, 22, 67, 41, 58, 9, 75, 52, 30, 64.0])
MEASURED = np.array([58.5, 51.2, 74.9, 31.4, 57.7, 77.1, 25.6, 70.3, 38.8, 62.4, 7.2, 79.6, 49.9, 35.1, 60.2])


def test_passing_bablok_equals_mcr():
    """R's mcr 1.3.3.1: mcreg(x, y, method.reg = "PaBa", method.ci = "analytical", slope.measure = "tangent")."""
    line = statistics.fit_passing_bablok(MANUAL, MEASURED)
    assert astuple(line.slope) == pytest.approx((0.99310345, 0.93043478, 1.12653061), abs=1e-7)
    assert astuple(line.intercept) == pytest.approx((3.07931034, -5.17755102, 5.13043478), abs=1e-7)


@given(st.integers(0, 1000))
def test_the_line_is_the_same_in_any_order_of_films_with_ties(seed):
    rng = np.random.default_rng(seed)
    shares = rng.uniform(0.02, 0.3, 25)
    manual = rng.binomial(100, shares).astype(float)
    measured = rng.binomial(200, shares) / 2
    order = rng.permutation(25)
    line = statistics.fit_passing_bablok(manual, measured)
    assert statistics.fit_passing_bablok(manual[order], measured[order]) == line
    assert line.slope.low <= line.slope.value <= line.slope.high


def test_degenerate_points_return_none():
    assert statistics.fit_passing_bablok(np.zeros(12), np.arange(12.0)) is None
    assert statistics.fit_passing_bablok(np.ones(12), np.ones(12)) is None
    assert statistics.compute_correlation(np.ones(12), np.arange(12.0)) is None


def test_correlation_bias_and_proportions_equal_scipy():
    pearson = stats.pearsonr(MANUAL, MEASURED)
    expected = (pearson.statistic, *pearson.confidence_interval())
    assert astuple(statistics.compute_correlation(MANUAL, MEASURED)) == pytest.approx(expected)
    spread = statistics.compute_bland_altman(MANUAL, MEASURED)
    assert astuple(spread.bias)[1:] == pytest.approx(stats.ttest_rel(MEASURED, MANUAL).confidence_interval())
    expected = stats.norm.interval(0.95, np.mean(MEASURED - MANUAL), stats.tstd(MEASURED - MANUAL))
    assert (spread.lower_agreement, spread.upper_agreement) == pytest.approx(expected)
    for count in (0, 7, 20):
        expected = 100 * np.array(stats.binomtest(count, 20).proportion_ci())
        assert astuple(statistics.Proportion(count, 20).percent)[1:] == pytest.approx(expected)


def test_the_difference_of_shares_equals_newcombes_example():
    """Newcombe (1998), example (a), method 10."""
    assert astuple(statistics.estimate_share_difference(56, 70, 48, 80)) == pytest.approx(
        (0.2, 0.0524, 0.3339), abs=5e-5
    )


def test_two_perfect_counts_agree_nineteen_times_in_twenty():
    rng = np.random.default_rng(0)
    pairs = zip(rng.binomial(100, 0.3, 3000), rng.binomial(200, 0.3, 3000), strict=True)
    agree = [statistics.estimate_share_difference(first, 100, second, 200).contains(0) for first, second in pairs]
    assert np.mean(agree) == pytest.approx(0.95, abs=0.015)
