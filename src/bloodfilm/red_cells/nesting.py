"""Detection of an infected red cell that has two boxes: its own, and a smaller one around the parasite."""

import numpy as np

from bloodfilm.domain.arrays import BoolArray
from bloodfilm.domain.geometry import compute_areas, compute_centers
from bloodfilm.domain.objects import ObjectDetections


def find_nested_duplicates(detections: ObjectDetections, is_candidate: BoolArray, is_confirmed: BoolArray) -> BoolArray:
    """Return the mask of the `is_candidate` objects that show the same cell as another candidate of their image.

    Two boxes show one cell if the larger contains the centre of the smaller. The one that `is_confirmed` is kept, and
    otherwise the larger.
    """
    rows = np.flatnonzero(is_candidate)
    rows = rows[np.lexsort([compute_centers(detections.boxes[rows])[:, 0], detections.images[rows]])]
    boxes, images = detections.boxes[rows], detections.images[rows]
    centers, areas, half_sizes = compute_centers(boxes), compute_areas(boxes), (boxes[:, 2:] - boxes[:, :2]) / 2
    is_duplicate = np.zeros(len(detections), bool)
    for offset in range(1, len(rows)):  # a sweep along x, since a slide can have too many candidates for all pairs
        distances = np.abs(centers[offset:] - centers[:-offset])
        first = np.flatnonzero((images[offset:] == images[:-offset]) & (distances[:, 0] < half_sizes[:, 0].max()))
        if not len(first):
            break
        pairs = np.stack([first, first + offset])
        larger, smaller = np.where(areas[first] >= areas[first + offset], pairs, pairs[::-1])
        is_nested = (distances[first] < half_sizes[larger]).all(axis=1)
        keeps_smaller = is_confirmed[rows[smaller]] & ~is_confirmed[rows[larger]]
        is_duplicate[rows[np.where(keeps_smaller, larger, smaller)[is_nested]]] = True
    return is_duplicate
