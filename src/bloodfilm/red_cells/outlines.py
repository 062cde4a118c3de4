"""Outlining red cells by a threshold on their green density, and measuring the outlines."""

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.inference.parameters import RedCropConfig

MAX_OVERHANG_UM = 1.5  # an outline that extends further beyond its box includes a neighbour
MIN_AREA_PX = 16
_INNER_RADIUS_UM = 2.7
_RIM_SHARE = 0.14  # of the samples within that radius: even a fragment or a thin ring covers this many


def _threshold_crops(normalised: UInt8Array, config: RedCropConfig) -> UInt8Array:
    """Return (n, size_px, size_px) masks of the pixels above half the density of each central cell's rim."""
    size = config.size_px
    radius_px = round(_INNER_RADIUS_UM / config.um_per_px)
    inner = slice(max(0, size // 2 - radius_px), size // 2 + radius_px, 2)
    green = cv2.blur(cv2.extractChannel(normalised.reshape(-1, size, 3), 0), (3, 3)).reshape(-1, size, size)
    samples = np.sort(green[:, inner, inner].reshape(len(green), -1), axis=1)
    rims = samples[:, -round(_RIM_SHARE * samples.shape[1])].astype(np.float32)
    thresholds = ((rims + config.glass_levels[0]) / 2).astype(np.uint8)
    return (green > thresholds[:, None, None]).view(np.uint8)


def _measure_mask(mask: UInt8Array, reach_x_px: float, reach_y_px: float) -> tuple[float, float, float, float]:
    """Return the OUTLINE_FIELDS, in pixels, of the contour nearest the centre; zeros if it exceeds the reach."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return 0, 0, 0, 0
    center = len(mask) // 2
    # The centre of a crescent's box lies outside the crescent.
    contour = max(contours, key=lambda contour: cv2.pointPolygonTest(contour, (center, center), True))
    x, y, width, height = cv2.boundingRect(contour)
    exceeds_reach = (
        max(center - x, x + width - center) > reach_x_px or max(center - y, y + height - center) > reach_y_px
    )
    if exceeds_reach or (area := cv2.contourArea(contour)) < MIN_AREA_PX:
        return 0, 0, 0, 0
    short, long = sorted(cv2.minAreaRect(contour)[1])
    # A contour runs through the centres of the boundary pixels, half a pixel inside the edge.
    return area + cv2.arcLength(contour, True) / 2, long + 1, short + 1, area / cv2.contourArea(cv2.convexHull(contour))


def measure_outlines(normalised: UInt8Array, box_sizes_um: FloatArray, config: RedCropConfig) -> FloatArray:
    """Return the (n, 4) OUTLINE_FIELDS of the cells at the centres of n > 0 normalised crops.

    `box_sizes_um` holds the (n, 2) widths and heights of their boxes. A cell that cannot be separated from its
    neighbours gets zeros.
    """
    um_per_px = config.um_per_px
    reaches_px = np.minimum((box_sizes_um / 2 + MAX_OVERHANG_UM) / um_per_px, config.size_px // 2 - 1).tolist()
    masks = _threshold_crops(normalised, config)
    rows = [_measure_mask(masks[index], *reach) for index, reach in enumerate(reaches_px)]
    return np.array(rows) * (um_per_px**2, um_per_px, um_per_px, 1)
