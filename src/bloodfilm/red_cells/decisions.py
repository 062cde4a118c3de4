"""Validation and resolution of a reviewer's edits to red cells, platelets, parasites and grades."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bloodfilm.domain.edits import Topic
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import ObjectDetections, parse_object_id
from bloodfilm.domain.red_cell_report import GRADABLE_FINDINGS, OBJECT_FINDINGS, Finding, Grade, ParasiteState

ObjectDecision = tuple[str, str, str]  # topic, target and value
WITHDRAWN = ""  # the value that restores the model's result
NO_GRADE = "none"
_VALUES = {
    Topic.OBJECT: OBJECT_FINDINGS,
    Topic.GRADE: (NO_GRADE, Grade.FEW, Grade.MODERATE, Grade.MANY),
    Topic.PARASITE: (ParasiteState.CONFIRMED, ParasiteState.REJECTED),
}


def _require_choice(text: str, choices: Iterable[str], description: str) -> None:
    if text not in choices:
        raise BloodfilmError(f"{text[:60]!r} is no {description}; choose from {', '.join(choices)}")


def _is_in_image(object_id: str, detections: ObjectDetections) -> bool:
    return (parsed := parse_object_id(object_id)) is not None and parsed[0] in detections.keys


def _find_enclosing_box(boxes: np.ndarray, box: Sequence[float]) -> int | None:
    """Return the index of the one of the (n, 4) `boxes` that contains the centre of `box` most centrally."""
    center = np.add(box[:2], box[2:]) / 2
    indices = np.flatnonzero(((boxes[:, :2] <= center) & (center <= boxes[:, 2:])).all(axis=1))
    distances = np.linalg.norm((boxes[indices, :2] + boxes[indices, 2:]) / 2 - center, axis=1)
    return int(indices[distances.argmin()]) if len(indices) else None


def find_enclosing_row(detections: ObjectDetections, key: str, box: Sequence[float]) -> int | None:
    """Return the row of the object in the image `key` that contains the centre of `box`."""
    rows = detections.get_image_rows(key)
    index = _find_enclosing_box(detections.boxes[rows], box)
    return None if index is None else rows.start + index


def validate_decision(
    decision: ObjectDecision, detections: ObjectDetections, custom_findings: Collection[str] = ()
) -> None:
    """Raise BloodfilmError if `decision` is invalid for a specimen with `detections`, in a lab with `custom_findings`.

    A parasite decision may name any box of an image, since a person can mark a cell that was not detected.
    """
    topic, target, value = decision
    _require_choice(topic, _VALUES, "topic of a decision")
    if value != WITHDRAWN:
        _require_choice(value, _VALUES[Topic(topic)], f"value for the topic {topic}")
    if topic == Topic.GRADE:
        _require_choice(target, (*GRADABLE_FINDINGS, *custom_findings), "finding that has a grade")
    elif detections.find_row(target) is None and not (topic == Topic.PARASITE and _is_in_image(target, detections)):
        raise BloodfilmError(f"this specimen has no object {target[:100]!r}")


@dataclass(frozen=True)
class ResolvedDecisions:
    findings: dict[int, Finding] = field(default_factory=dict)  # by row of the sightings
    parasites: dict[int, ParasiteState] = field(default_factory=dict)
    grades: dict[Finding, Grade] = field(default_factory=dict)
    film: dict[str, str] = field(default_factory=dict)  # by `FilmField`
    marked_ids: list[str] = field(default_factory=list)  # confirmed parasites in cells that were not detected


def _add_marked_cell(decided: ResolvedDecisions, object_id: str, detections: ObjectDetections) -> None:
    """Count a marked box once: as the object that a later analysis detected there, or else by itself."""
    key, box = parse_object_id(object_id) or ("", ())
    marked_boxes = [parsed[1] for parsed in map(parse_object_id, decided.marked_ids) if parsed and parsed[0] == key]
    if (row := find_enclosing_row(detections, key, box)) is not None:
        decided.parasites.setdefault(row, ParasiteState.CONFIRMED)
    elif _find_enclosing_box(np.reshape(marked_boxes, (-1, 4)), box) is None:
        decided.marked_ids.append(object_id)


def resolve_decisions(decisions: Iterable[ObjectDecision], detections: ObjectDetections) -> ResolvedDecisions:
    """Return the latest decision per target, ignoring other topics and objects of removed images."""
    decided = ResolvedDecisions()
    for (topic, target), value in {(topic, target): value for topic, target, value in decisions}.items():
        if value == WITHDRAWN or topic not in (*_VALUES, Topic.FILM):
            continue
        if topic == Topic.FILM:
            decided.film[target] = value
        elif topic == Topic.GRADE:
            if target in GRADABLE_FINDINGS:
                decided.grades[Finding(target)] = Grade.NONE if value == NO_GRADE else Grade(value)
        elif (row := detections.find_row(target)) is None:
            if value == ParasiteState.CONFIRMED and _is_in_image(target, detections):
                _add_marked_cell(decided, target, detections)
        elif topic == Topic.OBJECT:
            decided.findings[row] = Finding(value)
        else:
            decided.parasites[row] = ParasiteState(value)
    return decided
