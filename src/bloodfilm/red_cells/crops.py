"""Preprocessing for the two red-cell networks, shared by training and inference.

A crop is a square whose size and scale `RedCropConfig` gives. Optical density is the logarithm of how much darker
than bare glass a pixel is.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.inference.parameters import RedCropConfig
from bloodfilm.io.images.slide import Slide

LOG_OFFSET = 12  # grey levels added before the logarithm, so that noise in a black pixel is not magnified
USUAL_RED_CELL = np.array([0.2, 0.42, 0.28], np.float32)  # densities, for an area that shows no red cell
_POOLED_UM_PER_PX = 0.9
_LOGARITHM = np.log(np.arange(256, dtype=np.float32) + LOG_OFFSET)

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom, in slide pixels


@dataclass(frozen=True)
class ScaledArea:
    """A part of a slide at the networks' scale."""

    pixels: UInt8Array  # (height, width, 3) uint8
    corner: np.ndarray  # x and y of its top left, in slide pixels
    zoom: FloatArray  # its pixels per slide pixel, along x and y
    config: RedCropConfig

    def extract_crops(
        self, centres: np.ndarray, size: int | None = None, fill_colour: tuple[int, ...] | None = None
    ) -> UInt8Array:
        """(n, size, size, 3) crops around (n, 2) points of the slide. Padding is `fill_colour`, or mirrored."""
        size = size or self.config.size_px
        half = size // 2
        border = cv2.BORDER_CONSTANT if fill_colour else cv2.BORDER_REFLECT
        padded = cv2.copyMakeBorder(self.pixels, half, half, half, half, border, value=fill_colour or ())
        points = np.clip(np.rint((centres - self.corner) * self.zoom).astype(int), 0, self.pixels.shape[1::-1])
        crops = [padded[y : y + size, x : x + size] for x, y in points.tolist()]
        return np.array(crops, np.uint8).reshape(-1, size, size, 3)


def read_area(slide: Slide, um_per_px: float, rectangle: Rectangle, config: RedCropConfig) -> ScaledArea:
    """A rectangle of the slide, with the margin that crops at its edge need."""
    margin = round(config.size_px / 2 * config.um_per_px / um_per_px)
    corner = np.maximum(np.array(rectangle[:2]) - margin, 0)
    extent = np.minimum(np.array(rectangle[2:]) + margin, (slide.width, slide.height)) - corner
    size = np.maximum(1, np.rint(extent * um_per_px / config.um_per_px).astype(int))
    left, top = corner.tolist()
    width, height = extent.tolist()
    return ScaledArea(slide.read_region(left, top, width, height, tuple(size.tolist())), corner, size / extent, config)


def pool_crops(crops: UInt8Array, config: RedCropConfig) -> UInt8Array:
    """Downsample `crops` to _POOLED_UM_PER_PX by averaging."""
    side = max(8, round(crops.shape[1] * config.um_per_px / _POOLED_UM_PER_PX))
    strip = crops.reshape(-1, *crops.shape[2:])
    return cv2.resize(strip, (side, len(crops) * side), interpolation=cv2.INTER_AREA).reshape(-1, side, side, 3)


def estimate_glass(small: UInt8Array) -> UInt8Array:
    """(n, 3) RGB of bare glass in pooled crops: the patch that is brightest in green."""
    patches = small.reshape(len(small), -1, 3)
    return patches[np.arange(len(small)), patches[..., 1].argmax(axis=1)]


def compute_densities(crops: UInt8Array, glass_rgb: UInt8Array) -> FloatArray:
    """Optical densities of uint8 crops, each against its own (n, 3) glass."""
    return _LOGARITHM[glass_rgb][:, None, None] - _LOGARITHM[crops]


def measure_cell_colours(small_densities: FloatArray) -> FloatArray:
    """(n, 3) densities of each central cell's well-filled part, from pooled crops."""
    centre = small_densities.shape[1] // 2
    inner = small_densities[:, centre - 4 : centre + 4, centre - 4 : centre + 4].reshape(-1, 64, 3)
    darker = np.argsort(inner[..., 1], axis=1, kind="stable")[:, 40:56]  # a parasite would be among the darkest
    return np.take_along_axis(inner, darker[..., None], axis=1).mean(axis=1)


def estimate_film_colour(colours: FloatArray) -> FloatArray:
    """The densities of an area's typical red cell, from its red cells' (n, 3) colours."""
    return np.median(colours, axis=0) if len(colours) else USUAL_RED_CELL


def normalize_crops(
    crops: UInt8Array, glass_rgb: UInt8Array, red_cell: FloatArray, config: RedCropConfig
) -> UInt8Array:
    """Normalise `crops` for stain and illumination.

    The first channel is green density as a multiple of the film's red cells'. The others are the red and blue
    densities that haemoglobin does not explain. `red_cell` is (3,) for all crops, or (n, 3).
    """
    red_cell = np.broadcast_to(red_cell, (len(crops), 3))
    green = np.maximum(red_cell[:, 1], 0.06)
    matrices = np.zeros((len(crops), 3, 3), np.float32)
    matrices[:, 0, 1] = 1 / green
    matrices[:, 1, 0] = matrices[:, 2, 2] = 1
    matrices[:, 1:, 1] = -red_cell[:, ::2] / green[:, None]
    matrices[:, 1:] /= (0.1 + 0.3 * green)[:, None, None]
    matrices *= config.red_cell_step
    offsets = matrices @ _LOGARITHM[glass_rgb][..., None] + np.array(config.glass_levels, np.float32)[:, None]
    affine = np.concatenate([-matrices, offsets], axis=2)
    result = np.empty_like(crops)
    for crop, matrix, target in zip(crops, affine, result, strict=True):
        cv2.convertScaleAbs(cv2.max(cv2.transform(cv2.LUT(crop, _LOGARITHM), matrix), (0, 0, 0, 0)), target)
    return result
