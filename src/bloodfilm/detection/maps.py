"""Layout and decoding of the detector's output maps."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray, IntArray, UInt8Array
from bloodfilm.inference.parameters import DetectorConfig
from bloodfilm.io.images.slide import estimate_background_color

UM_PER_PX = DetectorConfig().um_per_px  # for training; inference reads the model card
STRIDE = 4
INPUT_MULTIPLE_PX = 16  # of the input's height and width
WHITE, RED, PLATELET = range(3)
# Channels after the three heat maps: centre offset, log size, is this film, log scale and its log error.
OFFSET = slice(3, 5)
SIZE = slice(5, 7)
FILM = 7
SCALE = 8
SPREAD = 9
CHANNELS = 10
BASE_SIZE_PX = 20


@dataclass(frozen=True)
class DetectedBoxes:
    boxes: FloatArray  # (n, 4)
    kinds: IntArray  # (n,) WHITE, RED or PLATELET
    scores: FloatArray  # (n,)

    def take(self, rows: np.ndarray) -> DetectedBoxes:
        return DetectedBoxes(self.boxes[rows], self.kinds[rows], self.scores[rows])


def pad_input(pixels: UInt8Array) -> UInt8Array:
    """Pad the right and bottom with the background colour to a multiple of the detector's input size."""
    pad_bottom = -pixels.shape[0] % INPUT_MULTIPLE_PX
    pad_right = -pixels.shape[1] % INPUT_MULTIPLE_PX
    return cv2.copyMakeBorder(
        pixels, 0, pad_bottom, 0, pad_right, cv2.BORDER_CONSTANT, value=estimate_background_color(pixels)
    )


def decode_boxes(maps: FloatArray, min_score: float) -> DetectedBoxes:
    """Boxes in input pixels from (h, w, CHANNELS) maps, best first, with no cell twice."""
    heat = np.ascontiguousarray(maps[..., :3])
    local_maxima = np.maximum(cv2.dilate(heat, None), np.float32(math.log(min_score / (1 - min_score))))
    indices, kinds = np.divmod(np.flatnonzero(heat == local_maxima), 3)
    peaks = maps.reshape(-1, maps.shape[2])[indices]
    scores = 1 / (1 + np.exp(-heat.reshape(-1, 3)[indices, kinds]))
    rows, columns = np.divmod(indices, maps.shape[1])
    sizes = np.exp(peaks[:, SIZE]) * BASE_SIZE_PX
    corners = (np.array([columns, rows]).T + 0.5 + peaks[:, OFFSET]) * STRIDE - sizes / 2
    # Kinds are moved far apart, so that one suppression serves all three.
    kept_rows = np.asarray(cv2.dnn.NMSBoxes(np.hstack([corners + kinds[:, None] * 1e5, sizes]), scores, 0.0, 0.5), int)
    detected = DetectedBoxes(np.hstack([corners, corners + sizes])[kept_rows], kinds[kept_rows], scores[kept_rows])
    white = np.flatnonzero(detected.kinds == WHITE)
    if len(white) < 2:
        return detected
    # A lobe of a nucleus can peak inside its own cell's box.
    is_nested = (
        np.tril(geometry.compute_overlap_ratio(detected.boxes[white], detected.boxes[white]), -1).max(axis=1) > 0.65
    )
    return detected.take(np.delete(np.arange(len(detected.kinds)), white[is_nested]))


def decode_scale(maps: FloatArray, input_um_per_px: float) -> tuple[float, float]:
    """Return the evidence (0 to 1) of blood at a usable scale, and the estimated µm per input pixel."""
    logits = maps[..., FILM].ravel()
    film_probabilities = 1 / (1 + np.exp(-np.maximum(logits, -30)))
    weights = film_probabilities**2 * np.exp(-2 * maps[..., SPREAD].ravel())
    top_start = max(0, len(film_probabilities) - 16)
    evidence = np.partition(film_probabilities, top_start)[top_start:].mean()
    return float(evidence), input_um_per_px * float(np.exp(weights @ maps[..., SCALE].ravel() / weights.sum()))
