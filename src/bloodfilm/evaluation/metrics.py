"""Scores with 95% limits, and the paired test between two methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray
from bloodfilm.domain.confidence_intervals import compute_confidence_limits

RESAMPLE_COUNT = 300
SIGN_FLIP_COUNT = 10_000
MIN_GROUP_COUNT = 10
SIGNIFICANCE = 0.05

type Groups = Sequence[str] | np.ndarray
Statistic = Callable[[np.ndarray], float | np.floating]  # of row indices


@dataclass(frozen=True)
class Score:
    """A figure with its 95% limits, from `n` cells or images."""

    value: float
    low: float
    high: float
    n: int


@dataclass(frozen=True)
class PairedTest:
    difference: Score
    p_value: float  # two-sided


def _round_score(value: float | np.floating, low: float, high: float, n: int) -> Score:
    return Score(round(float(value), 5), round(float(low), 5), round(float(high), 5), n)


def estimate_proportion(hits: Sequence[bool] | np.ndarray) -> Score | None:
    """A proportion with exact limits, or None if there is nothing to count."""
    if not len(hits):
        return None
    return _round_score(np.mean(hits), *compute_confidence_limits(int(np.sum(hits)), len(hits)), len(hits))


def _has_enough_groups(groups: Groups) -> bool:
    names = set(groups)
    return len(names) >= MIN_GROUP_COUNT and "" not in names


def _get_sampling_units(groups: Groups) -> IntArray:
    """Each row's unit: its group where there are enough groups, and otherwise the row itself."""
    return np.unique(groups, return_inverse=True)[1] if _has_enough_groups(groups) else np.arange(len(groups))


def estimate_by_bootstrap(statistic: Statistic, groups: Groups) -> Score:
    """A statistic of row indices with bootstrap limits: over groups where there are enough, else over rows."""
    rng = np.random.default_rng(0)
    rows = np.arange(len(groups))
    units = _get_sampling_units(groups)
    count = units.max() + 1
    draws = (np.bincount(rng.integers(count, size=count), minlength=count)[units] for _ in range(RESAMPLE_COUNT))
    low, high = np.nanquantile([statistic(np.repeat(rows, repeat_counts)) for repeat_counts in draws], (0.025, 0.975))
    return _round_score(statistic(rows), low, high, len(rows))


def estimate_mean(values: Sequence[float] | np.ndarray, groups: Groups | None = None) -> Score:
    numbers = np.asarray(values)
    return estimate_by_bootstrap(lambda rows: numbers[rows].mean(), [""] * len(numbers) if groups is None else groups)


def estimate_accuracy(is_correct: Sequence[bool] | np.ndarray, groups: Groups) -> Score:
    """Exact limits, unless the cells come from enough groups to resample those."""
    if _has_enough_groups(groups):
        return estimate_mean(is_correct, groups)
    return _round_score(
        np.mean(is_correct), *compute_confidence_limits(int(np.sum(is_correct)), len(is_correct)), len(is_correct)
    )


def run_paired_test(first: Sequence[float], second: Sequence[float], groups: Groups) -> PairedTest:
    """Whether two methods differ on the same cells, by flipping the sign of each unit's difference at random.

    For single cells that are right or wrong, this estimates McNemar's exact test.
    """
    differences = np.subtract(first, second, dtype=float)
    per_unit = np.bincount(_get_sampling_units(groups), differences)
    per_unit = per_unit[per_unit != 0]
    rng = np.random.default_rng(0)
    flipped = np.array([(2 * rng.integers(2, size=len(per_unit)) - 1) @ per_unit for _ in range(SIGN_FLIP_COUNT)])
    as_extreme = int(np.sum(np.abs(flipped) >= abs(per_unit.sum()) - 1e-9))
    return PairedTest(estimate_mean(differences, groups), (as_extreme + 1) / (SIGN_FLIP_COUNT + 1))


def compute_confusion(actual: IntArray, predicted: IntArray, class_count: int) -> IntArray:
    """Rows are true classes. Both arguments are indices."""
    return np.bincount(actual * class_count + predicted, minlength=class_count**2).reshape(class_count, class_count)


def compute_macro_f1(matrix: IntArray) -> float:
    """The mean F1 of the classes that truly occur."""
    present = matrix.sum(axis=1) > 0
    return float(np.mean(2 * np.diag(matrix)[present] / (matrix.sum(axis=0) + matrix.sum(axis=1))[present]))


def encode_labels(actual: Sequence[str], predicted: Sequence[str]) -> tuple[list[str], IntArray, IntArray]:
    """The names that occur, and both sequences as indices into them."""
    names, codes = np.unique([*actual, *predicted], return_inverse=True)
    return names.tolist(), codes[: len(actual)], codes[len(actual) :]


def compute_roc_curve(positive: BoolArray, scores: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The false and the true positive rate, as the threshold falls through each distinct score."""
    _, rank = np.unique(-np.asarray(scores), return_inverse=True)
    false = np.append(0, np.bincount(rank, ~positive).cumsum())
    true = np.append(0, np.bincount(rank, positive).cumsum())
    return false / false[-1], true / true[-1]


def compute_auc(positive: BoolArray, scores: FloatArray) -> float:
    """The area under the ROC curve; NaN unless there are both positives and negatives."""
    if positive.all() or not positive.any():
        return float("nan")
    false_rate, true_rate = compute_roc_curve(positive, scores)
    return float(np.trapezoid(true_rate, false_rate))


def compute_calibration_error(confidence: FloatArray, is_correct: BoolArray, bins: int = 15) -> float:
    """Expected calibration error, over bins of equal width."""
    bin_of_cell = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(bin_of_cell, confidence - is_correct)).sum() / len(is_correct))


def format_score(score: Score | None) -> str:
    """As percentages, such as `94.3 (94.1–94.6)`."""
    return "" if score is None else f"{100 * score.value:.1f} ({100 * score.low:.1f}–{100 * score.high:.1f})"


def format_difference(score: Score) -> str:
    """In percentage points, such as `1.2 (−0.3 to 2.6)`. A spreadsheet would take a hyphen for a formula."""
    return f"{100 * score.value:.1f} ({100 * score.low:.1f} to {100 * score.high:.1f})".replace("-", "−")
