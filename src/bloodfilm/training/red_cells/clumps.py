"""The platelet-clump head: a logistic regression on the white-cell classifier's embedding."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from bloodfilm.domain.arrays import BoolArray, FloatArray, RecordArray
from bloodfilm.inference.card import CLUMP_HEAD
from bloodfilm.inference.model import Model
from bloodfilm.training.red_cells.clump_examples import CLUMP_SOURCES

MIN_LOG_ODDS = 1.0  # chosen on Erlangen's val split and LLD


def fit_clump_head(embeddings: FloatArray, is_clump: BoolArray) -> FloatArray:
    """Return a weight per column of `embeddings`, then a bias. Their sum is positive for a clump."""
    scaler = StandardScaler().fit(embeddings)
    regression = LogisticRegression(max_iter=1000).fit(scaler.transform(embeddings), is_clump)
    weights = regression.coef_[0] / scaler.scale_
    return np.append(weights, regression.intercept_[0] - weights @ scaler.mean_ - MIN_LOG_ODDS).astype(np.float32)


def attach_clump_head(model: Model, head: FloatArray) -> Model:
    """Return `model` with `head`. Its card records which classifier the head was fitted on."""
    training = model.card.training | {"clump_head_classifier": model.card.sha256["describer.onnx"]}
    return model.copy_with({CLUMP_HEAD: head}, training=training)


def add_clump_head(model: Model, examples: RecordArray) -> Model:
    """Return `model` with a head fitted on `examples` from `build_clump_examples`. Repeat it for a new classifier."""
    embeddings = np.array([model.classifier(np.ascontiguousarray(crop))["embedding"] for crop in examples["pixels"]])
    return attach_clump_head(model, fit_clump_head(embeddings, np.isin(examples["source"], CLUMP_SOURCES)))
