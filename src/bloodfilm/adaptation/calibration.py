"""Temperatures and prototypes: what a freshly trained model needs beside its weights."""

from dataclasses import replace

import cv2
import numpy as np
from scipy.special import log_softmax

from bloodfilm.domain.arrays import FloatArray
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.inference.model import Model

MIN_CELL_COUNT = 30
PROTOTYPES_PER_TYPE = 16


def fit_temperature(logits: np.ndarray, actual: np.ndarray) -> float:
    """The temperature that minimises the negative log-likelihood of the labels."""

    def compute_loss(divisor: float) -> float:
        return -log_softmax(logits / divisor, axis=1)[np.arange(len(actual)), actual].mean()

    return round(min(np.geomspace(0.5, 5, 232).tolist(), key=compute_loss), 3)


def calibrate_temperatures(model: Model, cells: list[Prediction]) -> Model:
    """A copy of `model` with temperatures fitted on held-out `cells`."""
    temperatures = {}
    for head, values in model.card.heads.items():
        labelled = [(cell, label) for cell in cells if (label := cell.example.get_label(head)) in values]
        if len(labelled) >= MIN_CELL_COUNT:
            logits = np.stack([cell.features.mean(axis=0)[model.spans[head]] for cell, _ in labelled])
            temperatures[head] = fit_temperature(logits, np.array([values.index(label or "") for _, label in labelled]))
    return model.copy_with({}, calibration=replace(model.card.calibration, temperatures=temperatures))


def add_prototypes(model: Model, features: FloatArray, types: np.ndarray) -> Model:
    """A copy of `model` with k-means centres of each type's features, which anchor the types during adaptation."""
    centres = [_compute_cluster_centres(features[types == name]) for name in np.unique(types)]
    return model.copy_with({"prototypes.npy": np.vstack(centres).astype(np.float16)})


def _compute_cluster_centres(features: FloatArray) -> FloatArray:
    if len(features) <= PROTOTYPES_PER_TYPE:
        return features
    cv2.setRNGSeed(0)
    criteria = (cv2.TERM_CRITERIA_MAX_ITER + cv2.TERM_CRITERIA_EPS, 100, 1e-3)
    clusters = np.zeros((len(features), 1), np.int32)
    return cv2.kmeans(features.astype(np.float32), PROTOTYPES_PER_TYPE, clusters, criteria, 1, cv2.KMEANS_PP_CENTERS)[2]
