"""Recording a reviewer's film-level statements, and editing the lab's checklist."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from bloodfilm.domain.assessment import (
    MAX_EVIDENCE_CELLS,
    PARASITE_SPECIES,
    PARASITE_STAGES,
    SEARCH_COMPLETE,
    CustomFinding,
    FilmField,
    FlagDecision,
    Purpose,
)
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.edits import NO_CONTEXT, EditContext, FieldChange, Topic
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.domain.findings import FINDINGS, Lineage
from bloodfilm.domain.objects import format_object_id, parse_object_id
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.red_cell_report import ParasiteState, PlateletLevel
from bloodfilm.domain.vocabulary import DROPPED, TYPE_HEAD, normalize_name
from bloodfilm.red_cells.decisions import find_enclosing_row
from bloodfilm.services.conclusion.assessment import attach_basis, compute_basis, list_checklist
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review.editing import list_conflicting_retypes, record_edit
from bloodfilm.store.store import Store

MAX_LABEL_LENGTH = 60
MAX_CUSTOM_FINDINGS = 100
_MARKED_CELL_RADIUS_UM = 4
_SINGLE_CHOICES: dict[FilmField, Collection[str]] = {
    FilmField.PURPOSE: (Purpose.RESEARCH, Purpose.TEACHING),
    FilmField.PARASITE_SEARCH: (SEARCH_COMPLETE,),
    FilmField.PLATELET_LEVEL: (PlateletLevel.LOW, PlateletLevel.NORMAL, PlateletLevel.HIGH),
}
_MULTIPLE_CHOICES = {FilmField.PARASITE_SPECIES: PARASITE_SPECIES, FilmField.PARASITE_STAGES: PARASITE_STAGES}
_MAX_VALUES = {FilmField.PARASITAEMIA: 100, FilmField.PLATELET_ESTIMATE: 5000}


def _parse_film_value(field: FilmField, text: str) -> str:
    """Return the stored form of the non-empty `text`."""
    label = field.replace("_", " ")
    if max_value := _MAX_VALUES.get(field):
        # A comma is a decimal separator in a percentage; in a platelet count it could be either kind.
        try:
            number = float(text.removesuffix("%").replace(",", ".") if field is FilmField.PARASITAEMIA else text)
        except ValueError:
            number = math.nan
        if not 0 < number <= max_value:
            raise BloodfilmError(f"the {label} must be a number above 0, up to {max_value}, not {text[:60]!r}")
        return f"{number:g}"
    choices = _MULTIPLE_CHOICES.get(field) or _SINGLE_CHOICES[field]
    values = text.split() if field in _MULTIPLE_CHOICES else [text]
    if not set(values) <= set(choices):
        raise BloodfilmError(f"the {label} cannot be {text[:60]!r}; choose from {', '.join(choices)}")
    return " ".join(choice for choice in choices if choice in values)


def set_film_value(
    store: Store, specimen_id: str, field: FilmField, text: str, context: EditContext = NO_CONTEXT
) -> None:
    """Set one film-level value, or withdraw it if `text` is empty.

    Example:
        set_film_value(store, specimen.id, FilmField.PARASITE_SPECIES, "vivax")
    """
    with store.database.transaction(write=True):
        value = _parse_film_value(field, text.strip()) if text.strip() else ""
        if value and field is FilmField.PARASITE_SEARCH:
            value = attach_basis(value, compute_basis(conclude(store, specimen_id).images))
        record_edit(store, specimen_id, [FieldChange(Topic.FILM, field, value)], context)


def review_flag(
    store: Store,
    specimen_id: str,
    code: str,
    decision: FlagDecision,
    basis: str | None = None,
    context: EditContext = NO_CONTEXT,
) -> None:
    """Accept or reject the urgent flag `code`. `basis` is that of the `FlagReview` that was displayed, if any."""
    with store.database.transaction(write=True):
        if store.edits.find(context.idempotency_key):
            return
        reviews = {review.flag.code: review for review in conclude(store, specimen_id).report.flag_reviews}
        if code not in reviews:
            raise BloodfilmError(f"this film has no flag {code[:60]!r} to accept or reject")
        value: str = decision
        if decision is FlagDecision.REJECTED:
            if basis not in (None, reviews[code].basis):
                raise StaleEditError(f"not rejected: the flag has changed, and now says “{reviews[code].flag.text}”")
            value = attach_basis(decision, reviews[code].basis)
        record_edit(store, specimen_id, [FieldChange(Topic.FLAG, code, value)], context)


def _locate_item(conclusion: Conclusion, item_id: str) -> tuple[ImageRecord, Sequence[int]]:
    """Return the image and the box corners of a white cell, red cell or platelet."""
    if parsed := parse_object_id(item_id):
        key, (left, top, right, bottom) = parsed
        for image in conclusion.images:
            if image.id and image.key == key and left < right and top < bottom:
                return image, parsed[1]
    for cell in conclusion.cells.take(conclusion.cells["cell_id"] == item_id).records():
        return next(image for image in conclusion.images if image.image == cell.image), cell.corners
    raise BloodfilmError("that cell is not in this specimen; reload the page")


def set_evidence(
    store: Store,
    specimen_id: str,
    finding: str,
    item_ids: Sequence[str],
    is_pinned: bool = True,
    context: EditContext = NO_CONTEXT,
) -> None:
    """Pin white cells, red cells or platelets to a finding of the checklist, or unpin them."""
    with store.database.transaction(write=True):
        if store.edits.find(context.idempotency_key):
            return
        conclusion = conclude(store, specimen_id)
        entry = next((entry for entry in conclusion.report.checklist if entry.finding == finding), None)
        if entry is None:
            raise BloodfilmError(f"the checklist has no finding {finding[:60]!r}")
        if len({*entry.evidence, *item_ids} if is_pinned else item_ids) > MAX_EVIDENCE_CELLS:
            raise BloodfilmError(f"a finding can have up to {MAX_EVIDENCE_CELLS} pinned cells")
        value = "pinned" if is_pinned else ""
        changes = [
            FieldChange(Topic.EVIDENCE, item_id, value, _locate_item(conclusion, item_id)[0].file, finding)
            for item_id in item_ids
        ]
        record_edit(store, specimen_id, changes, context)


def _build_infection_changes(
    store: Store, conclusion: Conclusion, image: ImageRecord, corners: Sequence[int]
) -> list[FieldChange]:
    """Confirm the detected object nearest to the centre of `corners`, or else that box itself."""
    if conclusion.objects is None or image.key not in conclusion.objects.detections.keys:
        raise BloodfilmError("parasites can be counted only in photos of whole fields")
    detections = conclusion.objects.detections
    row = find_enclosing_row(detections, image.key, corners)
    box = corners if row is None else detections.boxes[row].tolist()
    changes = [FieldChange(Topic.PARASITE, format_object_id(image.key, box), ParasiteState.CONFIRMED, image.file)]
    return changes + list_conflicting_retypes(store, conclusion.specimen.id, changes)


def mark_white_cell_infected(store: Store, specimen_id: str, cell_id: str, context: EditContext = NO_CONTEXT) -> None:
    """Count a supposed white cell, such as a schizont, as an infected red cell, and drop it from the differential."""
    with store.database.transaction(write=True):
        if store.edits.find(context.idempotency_key):
            return
        conclusion = conclude(store, specimen_id)
        if parse_object_id(cell_id):
            raise BloodfilmError("that is no white cell")
        image, corners = _locate_item(conclusion, cell_id)
        drop = FieldChange(Topic.CELL, cell_id, DROPPED, image.file, TYPE_HEAD)
        record_edit(store, specimen_id, [*_build_infection_changes(store, conclusion, image, corners), drop], context)


def mark_point_infected(
    store: Store, specimen_id: str, image_id: int, point: tuple[float, float], context: EditContext = NO_CONTEXT
) -> None:
    """Confirm a parasite in the red cell at `point` of an image, whether or not that cell was detected."""
    with store.database.transaction(write=True):
        if store.edits.find(context.idempotency_key):
            return
        conclusion = conclude(store, specimen_id)
        image = next((image for image in conclusion.images if image_id and image.id == image_id), None)
        x, y = point
        if image is None or not (0 <= x < (image.width or 0) and 0 <= y < (image.height or 0)):
            raise BloodfilmError("that point is not in an image of this specimen")
        radius = max(1.0, min(_MARKED_CELL_RADIUS_UM / (image.um_per_px or 1), x, y))
        corners = [max(0, round(value)) for value in (x - radius, y - radius, x + radius, y + radius)]
        record_edit(store, specimen_id, _build_infection_changes(store, conclusion, image, corners), context)


def set_finding_hidden(store: Store, name: str, is_hidden: bool) -> None:
    """Take a finding off the lab's checklist, or put it back. The findings of the red-cell networks always stay."""
    with store.database.transaction(write=True):
        counting = store.lab.get_counting()
        config = counting.checklist
        if all(entry.finding != name for entry in list_checklist(config)) or not is_optional_finding(name):
            raise BloodfilmError(f"{name[:60]!r} is no optional finding of the checklist")
        hidden = {*config.hidden, name} if is_hidden else set(config.hidden) - {name}
        store.lab.set_counting(replace(counting, checklist=replace(config, hidden=tuple(sorted(hidden)))))


def is_optional_finding(name: str) -> bool:
    """Return whether a lab can hide the finding `name`: only a person grades it, or it is of the white cells."""
    row = FINDINGS.get(name)
    return row is None or row.lineage is Lineage.WHITE_CELL or not (row.grades or row.shortcuts)


def add_finding(store: Store, label: str, lineage: Lineage) -> str:
    """Add a finding to the lab's checklist, and return its name."""
    label = " ".join(label.split())
    if not (name := normalize_name(label)) or len(label) > MAX_LABEL_LENGTH or not label.isprintable():
        raise BloodfilmError(f"a finding needs a name of up to {MAX_LABEL_LENGTH} characters")
    name = f"lab_{name}"  # no later release's finding can take this name
    with store.database.transaction(write=True):
        counting = store.lab.get_counting()
        config = counting.checklist
        for entry in list_checklist(config):
            if entry.finding == name or entry.label.casefold() == label.casefold():
                raise BloodfilmError(f"the checklist has {entry.label} already")
        if len(config.custom) >= MAX_CUSTOM_FINDINGS:
            raise BloodfilmError(f"a lab can add up to {MAX_CUSTOM_FINDINGS} findings")
        custom = (*config.custom, CustomFinding(name, label, lineage))
        store.lab.set_counting(replace(counting, checklist=replace(config, custom=custom)))
    return name
