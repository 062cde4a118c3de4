"""TWO-DCNN's classical baselines: geometry, Gabor and texture features under four classifiers."""

import cv2
import numpy as np
from skimage import feature, filters, measure, morphology, segmentation
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from bloodfilm.domain.arrays import BoolArray, FloatArray, UInt8Array
from bloodfilm.training.crops import TrainingCrop

GREY_LEVELS = 16
_CLASSIFIERS = {
    "svm": lambda: SVC(kernel="rbf"),
    "mlp": lambda: MLPClassifier(activation="tanh", max_iter=3000, random_state=0),
    "tree": lambda: DecisionTreeClassifier(random_state=0),
    "forest": lambda: RandomForestClassifier(random_state=0),
}


def _compute_entropy(probabilities: FloatArray) -> float:
    return float(-(probabilities * np.log2(probabilities + 1e-12)).sum())


def compute_haralick_features(matrix: FloatArray) -> list[float | np.floating]:
    """The 13 features of a normalised, symmetric co-occurrence matrix."""
    row, column = np.indices(matrix.shape)
    margin = matrix.sum(axis=1)
    sums = np.bincount((row + column).ravel(), matrix.ravel())
    gaps = np.bincount(abs(row - column).ravel(), matrix.ravel())

    def compute_moments(probabilities: FloatArray) -> tuple[float, float]:
        mean = probabilities @ np.arange(len(probabilities))
        return mean, probabilities @ (np.arange(len(probabilities)) - mean) ** 2

    mean, variance = compute_moments(margin)
    joint = _compute_entropy(matrix)
    single = _compute_entropy(margin)
    shared = max(0.0, 2 * single - joint)
    return [
        variance,
        (matrix / (1 + (row - column) ** 2)).sum(),
        (matrix * (row - column) ** 2).sum(),
        joint,
        (matrix**2).sum(),
        (matrix * (row - mean) * (column - mean)).sum() / (variance + 1e-12),
        _compute_entropy(gaps),
        compute_moments(gaps)[1],
        -shared / (single + 1e-12),
        np.sqrt(1 - np.exp(-2 * shared)),
        *compute_moments(sums),
        _compute_entropy(sums),
    ]


def _segment_cell(grey: UInt8Array) -> BoolArray:
    """Otsu's dark pixels, grown from the darkest point near the centre."""
    smooth = cv2.GaussianBlur(grey, (0, 0), 2)
    quarter = len(grey) // 4
    middle = smooth[quarter:-quarter, quarter:-quarter]
    seed = np.add(np.unravel_index(middle.argmin(), middle.shape), quarter)
    return segmentation.flood(smooth <= max(filters.threshold_otsu(smooth), middle.min()), tuple(seed))


def extract_features(pixels: UInt8Array) -> FloatArray:
    """65 numbers: 3 of geometry, 1 Gabor response and 61 of texture."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    region = _segment_cell(grey)
    geometry = [len(cv2.SIFT_create().detect(grey, region.view(np.uint8))), region.sum(), measure.perimeter(region)]
    gabor = np.hypot(*filters.gabor(grey.astype(float), 0.25))[region].mean()
    levels = np.where(region, 1 + grey // (256 // GREY_LEVELS), 0).astype(np.uint8)
    counts = feature.graycomatrix(levels, [1], np.arange(4) * np.pi / 4, GREY_LEVELS + 1, symmetric=True)
    counts = counts[1:, 1:, 0].astype(float)  # level 0 is outside the region
    texture = [
        value
        for angle in range(4)
        for value in compute_haralick_features(counts[..., angle] / max(1, counts[..., angle].sum()))
    ]
    uniform = (feature.local_binary_pattern(grey, 8, 1, "uniform")[region] < 9).mean()
    closed = [cv2.morphologyEx(grey, cv2.MORPH_CLOSE, morphology.disk(radius))[region].mean() for radius in range(8)]
    return np.array([*geometry, gabor, *texture, closed[0], uniform, *np.diff(closed)])


def fit_and_predict(name: str, train: list[TrainingCrop], labels: list[str], test: list[TrainingCrop]) -> list[str]:
    """Fit the classifier called `name` on `train` and `labels`, and predict the labels of `test`."""
    classifier = make_pipeline(StandardScaler(), _CLASSIFIERS[name]())
    classifier.fit([extract_features(crop.pixels) for crop in train], labels)
    return classifier.predict([extract_features(crop.pixels) for crop in test]).tolist()
