"""Attribution maps: the regions of a crop that support each prediction."""

from collections.abc import Callable
from enum import StrEnum

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.vocabulary import TYPE_HEAD, HeadKind, get_head_kind
from bloodfilm.inference.model import Model
from bloodfilm.white_cells.morphology import add_hull_channel
from bloodfilm.white_cells.observation import ModelOutput, get_top_label

PATCHES_PER_SIDE = 12  # along each side, for occlusion
_FADE = "fade"  # see training.fading
Probabilities = dict[str, dict[str, float]]


class AttributionTechnique(StrEnum):
    GRAD_CAM = "Grad-CAM"
    OCCLUSION = "Occlusion"


def get_top_values(probabilities: Probabilities, best_guess: str) -> dict[str, str]:
    """The reported type, and the most probable value of each attribute."""
    shown = (head for head in probabilities if get_head_kind(head) in (HeadKind.TYPE, HeadKind.ATTRIBUTE))
    return {head: best_guess if head == TYPE_HEAD else get_top_label(probabilities[head]) for head in shown}


def _compute_log_odds(
    model: Model, pixels: UInt8Array, top_values: dict[str, str], **options: np.ndarray
) -> FloatArray:
    outputs = model.classifier(add_hull_channel(pixels) if model.card.takes_hull else pixels, **options)
    probabilities = ModelOutput(model.card, outputs, [outputs], model.compute_logits(outputs)).probabilities
    chosen = [probabilities[head].pop(value) for head, value in top_values.items()]
    others = [sum(probabilities[head].values()) + 1e-30 for head in top_values]
    return np.log(chosen) - np.log(others)


def _evaluate_grid(side: int, compute_ablated_log_odds: Callable[[int, int], np.ndarray]) -> FloatArray:
    return np.array([[compute_ablated_log_odds(row, column) for column in range(side)] for row in range(side)])


def _ablate_features(model: Model, pixels: UInt8Array, top_values: dict[str, str]) -> FloatArray:
    """Grad-CAM with a gradient per position, taken as a finite difference because the graph has no backward pass."""
    shape = model.classifier.options[_FADE]

    def compute_ablated_log_odds(row: int, column: int) -> FloatArray:
        fade = np.zeros(shape, np.float32)
        fade[..., row, column] = 1
        return _compute_log_odds(model, pixels, top_values, fade=fade)

    return _evaluate_grid(shape[-1], compute_ablated_log_odds)


def _occlude_patches(model: Model, pixels: np.ndarray, top_values: dict[str, str]) -> np.ndarray:
    size = len(pixels)
    smooth = cv2.GaussianBlur(pixels, (0, 0), size / 6)
    rows, columns = (np.indices((size, size)) + 0.5) * PATCHES_PER_SIDE / size - 0.5

    def compute_ablated_log_odds(row: int, column: int) -> np.ndarray:
        cover = np.exp(-((np.hypot(rows - row, columns - column) / 1.4) ** 4))[..., None]
        return _compute_log_odds(model, (pixels * (1 - cover) + smooth * cover).astype(np.uint8), top_values)

    return _evaluate_grid(PATCHES_PER_SIDE, compute_ablated_log_odds)


def select_technique(model: Model) -> AttributionTechnique:
    return AttributionTechnique.GRAD_CAM if _FADE in model.classifier.options else AttributionTechnique.OCCLUSION


def compute_attributions(model: Model, pixels: UInt8Array, top_values: dict[str, str]) -> dict[str, np.ndarray]:
    """Per head, a map of the crop's size: the drop in the prediction's log-odds when each position is ablated."""
    probe = _ablate_features if select_technique(model) is AttributionTechnique.GRAD_CAM else _occlude_patches
    drops = _compute_log_odds(model, pixels, top_values) - probe(model, pixels, top_values)
    # Most positions are background, so the median change estimates the int8 quantisation noise.
    drops = np.maximum(drops - np.median(np.abs(drops), axis=(0, 1)), 0).astype(np.float32)
    return {head: cv2.resize(drops[..., index], pixels.shape[:2]) for index, head in enumerate(top_values)}
