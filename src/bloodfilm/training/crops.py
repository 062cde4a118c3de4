"""Labelled cells as arrays, cut by the same path that `analyze` takes."""

import zlib
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.masks import crop_mask, read_mask
from bloodfilm.evaluation.preparation import Degradation, PredictionOptions, classify_located_cell, locate_example
from bloodfilm.inference.model import Model
from bloodfilm.io.images.slide import Photo, extract_crop
from bloodfilm.white_cells.observation import compute_crop_window

WINDOW_UM = 21.76
# TWO-DCNN's two poor sets. Its noise has a variance of 0.02 of the full range.
HALF_RESOLUTION = Degradation(resolution=0.5)
NOISY = Degradation(noise=0.02**0.5 * 255)
Window = tuple[int, int, int]  # left, top and side, in image pixels


@dataclass(frozen=True)
class TrainingCrop:
    example: Example
    pixels: UInt8Array  # (size, size, 3) uint8
    digests: tuple[int, ...] = ()  # see evaluation.training_images
    degraded: tuple[np.ndarray, ...] = ()  # the same cell in poorer copies of the image
    mask: np.ndarray | None = None  # (size, size): 0 background, 1 cytoplasm, 2 nucleus
    measurements: dict[str, float] = field(default_factory=dict)  # the bundled model's

    def sample_copy(self, rng: np.random.Generator) -> UInt8Array:
        """The pixels or one of their degraded copies, at random."""
        copies = (self.pixels, *self.degraded)
        return copies[rng.integers(len(copies))] if self.degraded else self.pixels


def extract_training_crop(
    example: Example, model: Model, options: PredictionOptions, size: int, outlined: bool, degraded: bool
) -> TrainingCrop:
    """With `outlined`, also the example's mask or, where it has none, the bundled model's."""
    located = locate_example(example, model, options)
    image = located.image
    window = compute_crop_window(located.centre.box, located.centre.um_per_px, WINDOW_UM)
    degradations = (HALF_RESOLUTION, NOISY) if degraded else ()
    copies = tuple(_crop_degraded(image, window, size, degradation) for degradation in degradations)
    plain = TrainingCrop(example, extract_crop(image, *window, size), located.digests, copies)
    if not outlined:
        return plain
    described = classify_located_cell(located, model)
    if example.mask:
        labelled = read_mask(example.mask)
        mask = cv2.resize(labelled, (image.width, image.height), interpolation=cv2.INTER_NEAREST)
    else:
        mask = described.to_image_mask(image)
    return replace(plain, mask=crop_mask(mask, window, size), measurements=described.cell.measurements)


def _crop_degraded(image: Photo, window: Window, size: int, degradation: Degradation) -> UInt8Array:
    """The whole image is degraded before the cell is cut from it, just as `evaluate` does."""
    degraded = Photo(degradation.apply(image.pixels, zlib.crc32(image.pixels.tobytes())))
    left, top, side = (round(length * degraded.width / image.width) for length in window)
    return extract_crop(degraded, left, top, side, size)


def apply_jitter(image: UInt8Array, rng: np.random.Generator, zoom: float = 0.04, shear: float = 0.0) -> UInt8Array:
    """Any rotation, mirrored or not, with a small shift. Further channels move with the first three."""
    size = len(image)
    matrix = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, rng.uniform(0, 360), np.exp(rng.uniform(-zoom, zoom)))
    slant = rng.uniform(-shear, shear)
    matrix[0] += slant * (matrix[1] - (0, 0, (size - 1) / 2))
    matrix[:, 2] += rng.normal(0, 0.02 * size, 2)
    moved = cv2.warpAffine(image, matrix, (size, size), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return cv2.flip(moved, 1) if rng.random() < 0.5 else moved
