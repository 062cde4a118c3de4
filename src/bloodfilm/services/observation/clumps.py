"""Platelet clumps among the white-cell candidates. The detector boxes most clumps as white cells."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from bloodfilm.domain.objects import ObservedObjects
from bloodfilm.domain.observation import Detection
from bloodfilm.inference.model import Model
from bloodfilm.red_cells.classification import find_clump_rows
from bloodfilm.white_cells.observation import CellRegion, analyze_cells

_load_bundled_model = cache(Model.load)


def mark_clumps(
    model: Model, objects: ObservedObjects, regions: Sequence[CellRegion], detections: Sequence[Detection]
) -> None:
    """Set `clump` and a thumbnail, in place, for the `objects` whose region the clump head accepts.

    `detections` are those of `model` for `regions`. A head fits only its own classifier's embedding, so for a `model`
    without one the bundled model embeds the regions.
    """
    head = model.clump_head
    if head is None and regions and len(objects.records):
        bundled = _load_bundled_model(provider=model.provider)
        head = bundled.clump_head
        detections = [cell.detection for cell in analyze_cells(bundled, regions)]
    for region, detection in zip(regions, detections, strict=True):
        if head is not None and detection.embedding @ head[:-1] + head[-1] > 0:
            for row in find_clump_rows(objects.records, np.array([region.box]), model.card.red_cells.stain).tolist():
                objects.records["clump"][row] = objects.records["pictured"][row] = True
                objects.thumbnails[row] = detection.crop.jpeg
