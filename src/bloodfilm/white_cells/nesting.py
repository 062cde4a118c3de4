"""Detections that are part of another: the detector sometimes boxes a cell's lobe or rim as a further cell."""

from collections.abc import Sequence

import cv2
import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray
from bloodfilm.domain.observation import Detection

MIN_NESTED_SHARE = 0.9  # of an outline's area; those of two touching cells can share nearly as much


def _is_inside(outline: bytes | None, other_outline: bytes | None) -> bool:
    if not (outline and other_outline):
        return False
    hull, other_hull = (
        cv2.convexHull(geometry.unpack_outline(packed).cell.astype(np.float32)) for packed in (outline, other_outline)
    )
    return cv2.intersectConvexConvex(hull, other_hull)[0] > MIN_NESTED_SHARE * cv2.contourArea(hull)


def find_nested_detections(detections: Sequence[Detection], is_possible_blast: Sequence[bool]) -> BoolArray:
    """Return the mask of the `detections` whose outline lies within that of one with a larger box.

    A possible blast gives way only to another possible blast.
    """
    boxes = np.array([detection.corners for detection in detections], float).reshape(-1, 4)
    areas = geometry.compute_areas(boxes)
    is_nested = np.zeros(len(detections), bool)
    overlaps_larger = (geometry.compute_intersection_areas(boxes, boxes) > 0) & (areas[:, None] < areas)
    for row, other in np.argwhere(overlaps_larger).tolist():
        if is_possible_blast[other] or not is_possible_blast[row]:
            is_nested[row] |= _is_inside(detections[row].crop.outline, detections[other].crop.outline)
    return is_nested
