"""Fitting a small linear correction to one head, which is a matrix from a cell's features to its logits."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

_MAX_ITERATIONS = 60
_RELATIVE_TOLERANCE = 1e-5


def fit_correction(
    base: np.ndarray, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float
) -> np.ndarray:
    """The small matrix M under which softmax(base + inputs @ M) best fits the targets.

    Args:
        base: (cells, values) logits.
        inputs: (cells, n).
        targets: (cells, values) probabilities.
        weights: (cells,) of each cell's cross-entropy.
        penalty: On half the sum of M's squares.
    """

    def compute_loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(base + inputs @ flat.reshape(-1, base.shape[1]).astype(inputs.dtype), axis=1)
        errors = weights[:, None] * (np.exp(log_probabilities) - targets)
        gradient = inputs.T @ errors.astype(inputs.dtype)
        loss = -weights @ (targets * log_probabilities).sum(axis=1) + penalty / 2 * flat @ flat
        return loss, gradient.ravel() + penalty * flat

    start = np.zeros(inputs.shape[1] * base.shape[1])
    options = {"maxiter": _MAX_ITERATIONS, "ftol": _RELATIVE_TOLERANCE}
    result = minimize(compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options)
    return result.x.reshape(-1, base.shape[1])


PENALTY = 3.0  # on the squared correction, against a sum of losses over cells
ANCHOR_CELLS = 12.0  # the loss weight, in cells, that anchors a value with no labelled cell
LABELLED_ANCHOR_SHARE = 0.2  # of that, for a value that has labelled cells
BALANCE = 0.6  # from 0, where each cell weighs the same, to 1, where each value does
_INPUT_NORM = 16.0  # embeddings are scaled to this length, so that the penalty suits any network
_BIAS_INPUT = 6.0  # a large constant input, so that shifting a whole value costs little


@dataclass(frozen=True)
class HeadTrainingData:
    values: list[str]
    start: np.ndarray  # (features, values): the head so far, with its calibration
    features: np.ndarray  # (cells, views, features)
    labels: np.ndarray  # (cells,) indices into `values`
    anchors: np.ndarray  # (n, features): prototypes of every type, whose predictions should not change
    embedding: slice  # the features that the correction reads
    penalty: float = PENALTY
    balance: float = BALANCE

    @property
    def mean_features(self) -> np.ndarray:
        return self.features.mean(axis=1)

    def fit(self, rows: np.ndarray) -> np.ndarray:
        """The head fitted on the cells at `rows`."""
        parts = [self._build_labelled_rows(rows), *([self._build_anchor_rows(rows)] if len(self.anchors) else [])]
        features, targets, weights = (np.concatenate(columns) for columns in zip(*parts, strict=True))
        centre = self.features[rows][..., self.embedding].mean(axis=(0, 1))
        centred = features[:, self.embedding] - centre
        spread = np.sqrt(np.mean(np.sum(centred**2, axis=1))) / _INPUT_NORM + 1e-6
        inputs = np.column_stack([centred / spread, np.full(len(centred), _BIAS_INPUT)]).astype(np.float32)
        correction = fit_correction(features @ self.start, inputs, targets, weights, self.penalty)
        head = self.start.copy()
        head[self.embedding] += correction[:-1] / spread
        head[-1] += _BIAS_INPUT * correction[-1] - centre @ correction[:-1] / spread
        return head

    def predict_held_out(self, folds: np.ndarray) -> np.ndarray:
        """(cells, values): each cell's logits from a head that learnt from the other folds."""
        features = self.mean_features
        logits = features @ self.start
        for fold in np.unique(folds):
            if len(training_rows := np.flatnonzero(folds != fold)):
                logits[folds == fold] = features[folds == fold] @ self.fit(training_rows)
        return logits

    def _build_labelled_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Features, targets and weights, one row per view."""
        view_count = self.features.shape[1]
        labels = np.repeat(self.labels[rows], view_count)
        weights = np.bincount(labels)[labels] ** -self.balance
        features = self.features[rows].reshape(len(labels), -1)
        return features, np.eye(len(self.values))[labels], weights / weights.mean() / view_count

    def _build_anchor_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same for the anchors, as they are and as this lab's stain and camera would shift them."""
        targets = softmax(self.anchors @ self.start, axis=1)
        anchor_labels = targets.argmax(axis=1)
        labels = self.labels[rows]
        shifts = [
            self.features[rows[labels == value]].mean(axis=(0, 1)) - self.anchors[anchor_labels == value].mean(axis=0)
            for value in np.intersect1d(labels, anchor_labels)
        ]
        shifted = self.anchors + (np.mean(shifts, axis=0) if shifts else 0)
        weights = ANCHOR_CELLS / np.bincount(anchor_labels)[anchor_labels]
        weights[np.isin(anchor_labels, labels)] *= LABELLED_ANCHOR_SHARE
        return np.vstack([self.anchors, shifted]), np.vstack([targets, targets]), np.tile(weights / 2, 2)
