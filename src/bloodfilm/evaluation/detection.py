"""Average precision of the detector's boxes against labelled boxes."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bloodfilm.detection import maps, tiles
from bloodfilm.detection.maps import DetectedBoxes
from bloodfilm.detection.scale import estimate_scale
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray
from bloodfilm.evaluation import metrics
from bloodfilm.evaluation.labels.fields import LabelledField
from bloodfilm.evaluation.records import Scores
from bloodfilm.inference.model import Model
from bloodfilm.io.images import photo

MIN_IOU = 0.5


@dataclass(frozen=True)
class _BoxMatches:
    """The boxes of one kind in one field."""

    hits: BoolArray
    scores: FloatArray
    labelled: int


def detect_candidates(model: Model, field: LabelledField) -> DetectedBoxes:
    """Every candidate box of a field, with no scale given."""
    image = photo.read_photo(field.path)
    scale = estimate_scale(image, model.detector)
    detections = tiles.compute_view(
        image, model.detector, scale, tiles.Tile(0, 0, image.width, image.height)
    ).candidates
    return tiles.clip_to_slide(image, detections, scale.um_per_px)


def _match_boxes(detections: DetectedBoxes, ground_truth: DetectedBoxes, kind: int) -> _BoxMatches:
    """Greedy matching in order of score: each box takes the unmatched labelled box with the highest IoU."""
    detections = detections.take(detections.kinds == kind)
    labelled = ground_truth.boxes[ground_truth.kinds == kind]
    overlaps = geometry.compute_iou(detections.boxes, labelled)
    hits = np.zeros(len(detections.boxes), bool)
    for row in np.argsort(-detections.scores) if len(labelled) else ():
        if overlaps[row].max() >= MIN_IOU:
            hits[row] = True
            overlaps[:, overlaps[row].argmax()] = 0
    return _BoxMatches(hits, detections.scores, len(labelled))


def compute_average_precision(hits: BoolArray, scores: FloatArray, labelled: int) -> float:
    """The area under the envelope of the precision-recall curve."""
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1][hits].sum() / labelled) if labelled else float("nan")


def _compute_pooled_precision(fields: list[_BoxMatches], rows: IntArray) -> float:
    chosen = [fields[row] for row in rows]
    return compute_average_precision(
        np.concatenate([field.hits for field in chosen]),
        np.concatenate([field.scores for field in chosen]),
        sum(field.labelled for field in chosen),
    )


def evaluate_detections(fields: list[LabelledField], detections: list[DetectedBoxes]) -> Scores:
    """Average precision at an IoU of 0.5, per kind and as their mean, with limits over images."""
    ungrouped = [""] * len(fields)
    statistics = {}
    for kind in (maps.WHITE, maps.RED, maps.PLATELET):
        matches = [
            _match_boxes(field_detections, field.truth, kind)
            for field_detections, field in zip(detections, fields, strict=True)
        ]
        if any(field.labelled for field in matches):
            statistics[kind] = partial(_compute_pooled_precision, matches)
    by_kind = {kind: metrics.estimate_by_bootstrap(statistic, ungrouped) for kind, statistic in statistics.items()}
    return Scores(
        map50=metrics.estimate_by_bootstrap(
            lambda rows: np.nanmean([statistic(rows) for statistic in statistics.values()]), ungrouped
        ),
        ap50_white_cell=by_kind.get(maps.WHITE),
        ap50_red_cell=by_kind.get(maps.RED),
        ap50_platelet=by_kind.get(maps.PLATELET),
    )
