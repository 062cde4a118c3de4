"""Groups of similar white cells within one film, and type suggestions that follow the reviewer's decisions.

Groups depend on the draft alone, so no edit changes a `group_id`. Suggestions never enter a count.
"""

import math
from dataclasses import dataclass

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, ObjectArray
from bloodfilm.domain.cells import Cells, ClassifierOutputs
from bloodfilm.domain.vocabulary import DROPPED, UNIDENTIFIED

_MAX_GROUP_COUNT = 8
_CELLS_PER_EXTRA_GROUP = 10  # limits the group count of a small film
# Feature weights, relative to a unit embedding. They were chosen with benchmarks/review.py.
_LOG_NUCLEUS_AREA_WEIGHT = 0.5
_NC_RATIO_WEIGHT = 1.5
_PROBABILITY_WEIGHT = 0.3
_MAX_DEVIATION = 0.7  # from the film's median, so that a failed outline does not form a group
_MAX_CLUSTERED_CELLS = 1000  # a larger film's centroids come from a sample, so the cost is linear
_MAX_TRAINING_CELLS = 400  # likewise for the decisions that suggestions are fitted to
_ITERATION_COUNT = 5
_MIN_SQUARED_DISTANCE = 1e-6  # embeddings that are nearer are equal within their float16 storage
_KERNEL_WIDTH = 0.4  # a squared distance between unit vectors, whose range is 0 to 4
_DECISION_VARIANCE = 0.6  # high, because a decision on a group is wrong for some of its cells


def _normalize_rows(embeddings: FloatArray) -> FloatArray:
    """Return unit vectors. A missing embedding becomes the zero vector."""
    norms = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))[:, None]
    return np.divide(embeddings, norms, out=np.zeros_like(embeddings), where=norms > 0)


def _compute_deviations(values: FloatArray) -> FloatArray:
    """Return the clipped differences of `values` from their median, and 0 for NaN."""
    measured = values[np.isfinite(values)]
    median = np.median(measured) if len(measured) else 0
    return np.clip(np.nan_to_num(values - median), -_MAX_DEVIATION, _MAX_DEVIATION)


def compute_features(cells: Cells, outputs: ClassifierOutputs) -> FloatArray:
    """Return the (cells, width) points that one film is clustered by.

    In an unfamiliar stain the embeddings of blasts and lymphocytes overlap, while their nuclei still differ in size.
    """
    columns = [
        _normalize_rows(outputs.embeddings),
        _LOG_NUCLEUS_AREA_WEIGHT * _compute_deviations(np.log1p(cells["nucleus_area_um2"]))[:, None],
        _NC_RATIO_WEIGHT * _compute_deviations(cells["nc_ratio"])[:, None],
        _PROBABILITY_WEIGHT * np.sqrt(np.nan_to_num(outputs.probabilities)),
    ]
    return np.hstack(columns, dtype=np.float32)


def _sample_evenly(rows: IntArray, max_count: int) -> IntArray:
    return rows if len(rows) <= max_count else rows[np.arange(max_count) * len(rows) // max_count]


def _compute_squared_distances(points: FloatArray, other_points: FloatArray) -> FloatArray:
    squared_norms = np.einsum("ij,ij->i", points, points)[:, None] + np.einsum("ij,ij->i", other_points, other_points)
    return np.maximum(squared_norms - 2 * points @ other_points.T, 0)


@dataclass(frozen=True)
class _Cluster:
    """Points, and their division by 2-means."""

    points: FloatArray
    is_first_half: BoolArray
    split_score: float  # 0 if the points cannot be divided

    @classmethod
    def from_points(cls, points: FloatArray) -> _Cluster:
        centred = points - points.mean(axis=0)
        squared_norms = np.einsum("ij,ij->i", centred, centred)
        if squared_norms.max() < _MIN_SQUARED_DISTANCE:
            return cls(points, np.ones(len(points), bool), 0.0)
        axis = centred[squared_norms.argmax()]
        for _ in range(_ITERATION_COUNT):  # power iteration: the principal axis is a deterministic initialisation
            axis = centred.T @ (centred @ axis)
            axis /= np.linalg.norm(axis)
        mask = centred @ axis > 0
        for _ in range(_ITERATION_COUNT):
            first_sum = mask.astype(centred.dtype) @ centred  # the other half's sum is its negative
            first_mean, second_mean = first_sum / int(mask.sum()), -first_sum / int((~mask).sum())
            axis = first_mean - second_mean
            mask = centred @ axis > (first_mean + second_mean) @ axis / 2
        # Ward's criterion, discounted by size so that a small mixed cluster is split before a large uniform one.
        return cls(points, mask, float(mask.sum() * (~mask).sum() * (axis @ axis) / len(points) ** 1.5))


def _cluster_points(points: FloatArray, max_cluster_count: int) -> IntArray:
    """Return each point's cluster by bisecting k-means, numbered from 0 by descending size."""
    if max_cluster_count < 2 or not len(points):
        return np.zeros(len(points), np.int64)
    clusters = [_Cluster.from_points(points[_sample_evenly(np.arange(len(points)), _MAX_CLUSTERED_CELLS)])]
    while len(clusters) < max_cluster_count and clusters[-1].split_score:
        parent = clusters.pop()
        clusters += [
            _Cluster.from_points(parent.points[mask]) for mask in (parent.is_first_half, ~parent.is_first_half)
        ]
        clusters.sort(key=lambda cluster: cluster.split_score)
    centroids = np.array([cluster.points.mean(axis=0) for cluster in clusters])
    labels = _compute_squared_distances(points, centroids).argmin(axis=1)
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def compute_group_ids(features: FloatArray, is_possible_blast: BoolArray) -> IntArray:
    """Return a group id for each row of `features`, from 1, by descending count of possible blasts and then size."""
    cell_count = len(features)
    group_count = min(_MAX_GROUP_COUNT, round(math.log2(cell_count + 1)), 1 + cell_count // _CELLS_PER_EXTRA_GROUP)
    labels = _cluster_points(features, group_count)
    return np.argsort(np.argsort(-np.bincount(labels, is_possible_blast), kind="stable"))[labels] + 1


def _find_runners_up(best_guesses: ObjectArray, outputs: ClassifierOutputs) -> ObjectArray:
    names = np.array(["", *outputs.types], object)  # the blank wins where a cell has no probabilities
    probabilities = np.column_stack([np.zeros(len(best_guesses)), np.nan_to_num(outputs.probabilities)])
    return names[np.where(best_guesses[:, None] == names, 0, probabilities).argmax(axis=1)]


def add_group_columns(cells: Cells, outputs: ClassifierOutputs, counted_rows: IntArray) -> Cells:
    """Return one film's `cells` with `group_id` and `runner_up`. A duplicate has the group of its counted row."""
    unique_rows, indices = np.unique(counted_rows, return_inverse=True)
    features = compute_features(cells, outputs)[unique_rows]
    group_ids = compute_group_ids(features, cells["possible_blast"][unique_rows])[indices]
    return Cells({**cells.columns, "group_id": group_ids, "runner_up": _find_runners_up(cells["best_guess"], outputs)})


def compute_outlier_scores(embeddings: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return each cell's squared distance from the centroid of its group."""
    points = _normalize_rows(embeddings)
    unique_ids, indices = np.unique(group_ids, return_inverse=True)
    membership = (indices == np.arange(len(unique_ids))[:, None]).astype(points.dtype)
    centroids = membership @ points / membership.sum(axis=1, keepdims=True)
    return _compute_squared_distances(points, centroids)[np.arange(len(points)), indices]


def find_smaller_cluster(features: FloatArray) -> BoolArray:
    """Return the mask of the smaller of two clusters in `features`. It is all False if all rows are equal."""
    return _cluster_points(features, 2) == 1


def suggest_types(cells: Cells, outputs: ClassifierOutputs) -> np.ndarray:
    """Return each cell's likeliest type, given the types that a person gave to similar cells of the film.

    A Gaussian process interpolates the differences between those decisions and the classifier's probabilities, so a
    cell that resembles no decided cell keeps the classifier's type.
    """
    types = cells["cell_type"]
    is_decided = cells["reviewed"] & (types != UNIDENTIFIED)
    suggestions = np.where(is_decided, types, cells["best_guess"])
    # A cell can be dropped for a reason that says nothing about its type.
    decided_rows = np.flatnonzero(is_decided & (types != DROPPED) & (cells["duplicate_of"] == ""))
    if not len(decided_rows) or not outputs.types:
        return suggestions
    decided_types = sorted(set(types[decided_rows]))
    max_rows_per_type = max(1, _MAX_TRAINING_CELLS // len(decided_types))
    training_rows = np.concatenate(
        [_sample_evenly(decided_rows[types[decided_rows] == name], max_rows_per_type) for name in decided_types]
    )
    names = np.array(list(dict.fromkeys([*outputs.types, *decided_types])), object)
    priors = np.pad(np.nan_to_num(outputs.probabilities), ((0, 0), (0, len(names) - len(outputs.types))))
    rows = np.flatnonzero(~is_decided & priors.any(axis=1))
    training_points = _normalize_rows(outputs.embeddings[training_rows])

    def compute_kernel(points: np.ndarray) -> np.ndarray:
        return np.exp(_compute_squared_distances(points, training_points) / -_KERNEL_WIDTH)

    covariance = compute_kernel(training_points) + _DECISION_VARIANCE * np.eye(len(training_rows))
    weights = np.linalg.solve(covariance, (types[training_rows, None] == names) - priors[training_rows])
    scores = priors[rows] + compute_kernel(_normalize_rows(outputs.embeddings[rows])) @ weights.astype(np.float32)
    suggestions[rows] = names[scores.argmax(axis=1)]
    return suggestions
