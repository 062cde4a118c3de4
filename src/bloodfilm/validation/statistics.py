"""The statistics of a method comparison. All limits are at 95%."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.confidence_intervals import compute_confidence_limits

Z_95 = 1.959963984540054
_TIE_DECIMALS = 9  # shares that are equal but for rounding are ties


@dataclass(frozen=True)
class IntervalEstimate:
    value: float
    low: float
    high: float

    def contains(self, value: float) -> bool:
        return self.low - 1e-9 <= value <= self.high + 1e-9


@dataclass(frozen=True)
class Regression:
    slope: IntervalEstimate
    intercept: IntervalEstimate


@dataclass(frozen=True)
class BlandAltman:
    bias: IntervalEstimate  # the mean difference
    lower_agreement: float  # 95% of differences are expected between these two
    upper_agreement: float


@dataclass(frozen=True)
class Proportion:
    """A count out of a total, with exact (Clopper-Pearson) limits."""

    count: int
    total: int

    @property
    def percent(self) -> IntervalEstimate | None:
        if not self.total:
            return None
        low, high = compute_confidence_limits(self.count, self.total)
        return IntervalEstimate(100 * self.count / self.total, 100 * low, 100 * high)


def fit_passing_bablok(reference: FloatArray, measured: FloatArray) -> Regression | None:
    """The regression of Passing and Bablok (1983), which allows for error in both methods.

    Args:
        reference: The established method's results, shape (n,).
        measured: The new method's, in the same order.

    Returns:
        Slope and intercept, or None where the data give no finite limits.

    Example:
        >>> fit_passing_bablok(np.arange(10.0), 2 * np.arange(10.0) + 1).slope.value
        2.0
    """
    slopes = _compute_pairwise_slopes(reference, measured)
    shift = int((slopes < -1).sum())
    sample_count = len(reference)
    spread = Z_95 * math.sqrt(sample_count * (sample_count - 1) * (2 * sample_count + 5) / 18)
    low_rank = round((len(slopes) - spread) / 2)
    high_rank = len(slopes) - low_rank + 1
    if low_rank < 1 or high_rank + shift > len(slopes) or math.isinf(slopes[high_rank + shift - 1]):
        return None
    middle = slopes[[(len(slopes) - 1) // 2 + shift, len(slopes) // 2 + shift]].mean()
    slope = IntervalEstimate(float(middle), float(slopes[low_rank + shift - 1]), float(slopes[high_rank + shift - 1]))
    intercepts = (float(np.median(measured - value * reference)) for value in (slope.value, slope.high, slope.low))
    return Regression(slope, IntervalEstimate(*intercepts))


def _compute_pairwise_slopes(reference: FloatArray, measured: FloatArray) -> FloatArray:
    """In rising order, without identical points and slopes of -1. A vertical pair is infinite whichever comes first."""
    first, second = np.triu_indices(len(reference), 1)
    run = np.round(reference[second] - reference[first], _TIE_DECIMALS)
    rise = np.round(measured[second] - measured[first], _TIE_DECIMALS)
    slopes = np.divide(rise, run, out=np.full(len(run), np.inf), where=run != 0)
    return np.sort(slopes[rise != -run])


def compute_correlation(reference: FloatArray, measured: FloatArray) -> IntervalEstimate | None:
    """Pearson's r with limits from Fisher's transformation, or None if either method gives one value throughout."""
    if len(reference) < 4 or min(np.ptp(reference), np.ptp(measured)) < 10**-_TIE_DECIMALS:
        return None
    r = float(np.corrcoef(reference, measured)[0, 1])
    centre = math.atanh(r * (1 - 1e-15))
    margin = Z_95 / math.sqrt(len(reference) - 3)
    return IntervalEstimate(r, math.tanh(centre - margin), math.tanh(centre + margin))


def compute_bland_altman(reference: np.ndarray, measured: FloatArray) -> BlandAltman:
    """The mean of measured minus reference, and 1.96 standard deviations either side. It needs two pairs or more."""
    differences = measured - reference
    mean = float(differences.mean())
    deviation = float(differences.std(ddof=1))
    margin = float(stdtrit(len(differences) - 1, 0.975)) * deviation / math.sqrt(len(differences))
    bias = IntervalEstimate(mean, mean - margin, mean + margin)
    return BlandAltman(bias, mean - Z_95 * deviation, mean + Z_95 * deviation)


def estimate_share_difference(count: float, total: float, other_count: float, other_total: float) -> IntervalEstimate:
    """The first share minus the other, as fractions, with Newcombe's (1998) score limits.

    Two counts agree within their sampling error if the limits include 0.
    """
    first = _compute_wilson_interval(count, total)
    other = _compute_wilson_interval(other_count, other_total)
    difference = first.value - other.value
    below = math.hypot(first.value - first.low, other.high - other.value)
    above = math.hypot(first.high - first.value, other.value - other.low)
    return IntervalEstimate(difference, difference - below, difference + above)


def _compute_wilson_interval(count: float, total: float) -> IntervalEstimate:
    share = min(count / total, 1)
    weight = Z_95**2 / total
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return IntervalEstimate(share, centre - margin, centre + margin)
