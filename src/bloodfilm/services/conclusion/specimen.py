"""Concluding one specimen: its draft, or its signed snapshot."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bloodfilm.domain.cells import IDS, SET_BY_REVIEWER, Cells, ClassifierOutputs, WhiteCells, list_attribute_names
from bloodfilm.domain.conclusion import Analysis, Conclusion, SpecimenAnnotations
from bloodfilm.domain.counts import Differential, Flag, FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import SEPARATE, FieldChange, Topic
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import Objects
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.priority import sort_flags
from bloodfilm.domain.red_cell_report import PlateletLevel, RedReport
from bloodfilm.domain.report import Report, Signature
from bloodfilm.domain.specimen import Specimen, Status
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.inference.parameters import RedCellConfig
from bloodfilm.red_cells.conclusion import conclude_red_cells as conclude_red
from bloodfilm.red_cells.counts import estimate_red_count
from bloodfilm.services.conclusion.assessment import apply_assessment, drop_lapsed_search
from bloodfilm.services.conclusion.images import PENDING_NOTE, ImageDuplicates, build_image_records
from bloodfilm.services.conclusion.white_cells import conclude_white_cells
from bloodfilm.store import objects, overlaps, snapshots
from bloodfilm.store.database import to_json
from bloodfilm.store.edits import LATEST
from bloodfilm.store.shared_images import MixUps, find_mix_ups
from bloodfilm.store.store import Store
from bloodfilm.white_cells.conclusion import compute_differential
from bloodfilm.white_cells.flags import format_count

MIX_UP_FLAG = Flag(FlagLevel.ALERT, "Some images are in another specimen too: check whose film this is", "mix_up")


def _count_white_cells(
    store: Store,
    specimen: Specimen,
    images: list[ImageRecord],
    cells: Cells,
    outputs: ClassifierOutputs,
    details: Details,
    platelet_level: PlateletLevel,
) -> Differential:
    is_counted = cells["duplicate_of"] == ""
    card = store.models.get_card(specimen.model)
    knows_blasts = "blast" in card.heads.get(TYPE_HEAD, ())
    counted_outputs = outputs.take(is_counted)
    film = WhiteCells(
        cells.take(is_counted),
        counted_outputs.types,
        counted_outputs.probabilities,
        counted_outputs.embeddings,
        knows_blasts,
    )
    unread_count = sum(bool(image.error) for image in images)
    counting = store.lab.get_counting()
    counting = replace(counting, classes=card.custom_classes | counting.classes)
    return compute_differential(specimen.name, film, details, counting, unread_count, card.calibration, platelet_level)


def _conclude_red_cells(
    store: Store,
    config: RedCellConfig,
    images: list[ImageRecord],
    duplicates: ImageDuplicates,
    decisions: list[FieldChange],
    details: Details,
) -> tuple[RedReport, Objects] | tuple[None, None]:
    image_ids = {image.key: image.id for image in images if image.id}
    detections = objects.load(store.database, image_ids)
    if not detections.keys:
        return None, None
    counting = store.lab.get_counting()
    decision_tuples = [(decision.topic.value, decision.target, decision.value) for decision in decisions]
    counted = duplicates.compute_counted_mask(detections, image_ids)
    return conclude_red(
        detections,
        counted,
        decision_tuples,
        details.rbc or estimate_red_count(details.hb, details.mcv),
        counting.grades,
        counting.film,
        config,
        details.mcv,
        details.plt,
    )


def _collect_flags(
    differential: Differential, red: RedReport | None, images: list[ImageRecord], is_mixed_up: bool
) -> list[Flag]:
    flags = [MIX_UP_FLAG] if is_mixed_up else []
    if pending_count := sum(image.note == PENDING_NOTE for image in images):
        flags.append(Flag(FlagLevel.ALERT, f"{format_count(pending_count, 'file')} not analysed yet", "files_waiting"))
    flags += [*differential.flags, *(red.flags if red else ())]
    return sort_flags(flags)


def _compute_cells_digest(counted: Cells) -> str:
    columns = [
        counted[name].tolist() for name in ("cell_id", "cell_type", "subtype", *list_attribute_names(counted.columns))
    ]
    rows = sorted(zip(*columns, counted["possible_blast"].tolist(), strict=True))
    return hashlib.sha256(to_json(rows).encode()).hexdigest()[:16]


def _compute_token(store: Store, specimen: Specimen, mix_up: MixUps, counted: Cells, calibration_version: int) -> str:
    """Return a digest of the state of every input of the report."""
    cell_types = set(counted["cell_type"].tolist())
    classes = {name: is_white for name, is_white in store.lab.get_counting().classes.items() if name in cell_types}
    state = (specimen.revision, store.lab.get_rules_revision(), bool(mix_up.specimens), classes, calibration_version)
    return hashlib.sha256(to_json(state).encode()).hexdigest()[:16]


def _list_partner_names(store: Store, mix_up: MixUps) -> tuple[str, ...]:
    return tuple(sorted(store.specimens.get(other_id).name for other_id in mix_up.specimens))


class _DraftCells(NamedTuple):
    """A draft's images and white cells, with the intermediate results that its report needs too."""

    images: list[ImageRecord]
    cells: Cells
    outputs: ClassifierOutputs
    duplicates: ImageDuplicates
    decisions: list[FieldChange]
    mix_up: MixUps
    calibration_version: int


def _compute_draft_cells(
    store: Store,
    specimen: Specimen,
    as_of: int = LATEST,
    image_ids: Collection[int] | None = None,
    with_groups: bool = True,
) -> _DraftCells:
    files = store.files.list_for_specimen(specimen.id)
    stored_images = store.images.list_by_specimen(specimen.id)
    stored_cells = store.images.load_cells(specimen.id, as_of)
    if image_ids is not None:
        excluded_files = {image.file for image in stored_images if image.id not in image_ids}
        stored_images = [image for image in stored_images if image.id in image_ids]
        excluded_files -= {image.file for image in stored_images}
        files = [file for file in files if file.id not in excluded_files]
        stored_cells = stored_cells.take(np.isin(stored_cells.images, list(image_ids)))
    mix_up = find_mix_ups(store, specimen.id)
    images = build_image_records(specimen.name, files, stored_images, mix_up)
    matches = overlaps.load_overlaps(store.database, [image.id for image in stored_images])
    duplicates = ImageDuplicates.from_images(matches, files, stored_images)
    decisions = drop_lapsed_search(store.edits.list_decisions(specimen.id, as_of), images)
    corrections = store.edits.list_corrections(specimen.id, as_of)
    separate = {change.target for change in decisions if change.topic is Topic.MATCH and change.value == SEPARATE}
    card = store.models.get_card(specimen.model)
    calibration = store.calibrations.find_by_specimen(specimen.id, specimen.model)
    calibration_version = calibration.version if calibration else 0
    calibrations = {specimen.model: lab} if calibration and (lab := calibration.fit.calibration) else {}
    cells, outputs = conclude_white_cells(
        stored_cells,
        images,
        store.models,
        duplicates,
        corrections,
        separate,
        card.calibration.blasts,
        calibrations,
        with_groups,
    )
    return _DraftCells(images, cells, outputs, duplicates, decisions, mix_up, calibration_version)


def _compute_draft(
    store: Store,
    specimen: Specimen,
    as_of: int = LATEST,
    image_ids: Collection[int] | None = None,
    with_groups: bool = True,
) -> Conclusion:
    """Conclude from the changes that were active at the edit id `as_of`, and from `image_ids` (by default all)."""
    draft = _compute_draft_cells(store, specimen, as_of, image_ids, with_groups)
    images, cells, outputs, duplicates, decisions, mix_up, calibration_version = draft
    details = store.edits.get_details(specimen.id)
    film_values = {change.topic: change.value for change in decisions if not change.target}
    card = store.models.get_card(specimen.model)
    counted = cells.counted
    red, typed_objects = _conclude_red_cells(store, card.red_cells, images, duplicates, decisions, details)
    platelet_level = red.platelets.alert_level if red else PlateletLevel.UNKNOWN
    differential = _count_white_cells(store, specimen, images, cells, outputs, details, platelet_level)
    report = Report(
        details=details,
        differential=differential,
        flags=_collect_flags(differential, red, images, bool(mix_up.specimens)),
        red=red,
        comment=film_values.get(Topic.COMMENT, ""),
        chosen=tuple(store.images.get_cell_file_ids(specimen.id, film_values.get(Topic.CHOSEN, "").split())),
        images=len(images),
        duplicates=len(cells) - len(counted),
        cells_digest=_compute_cells_digest(counted),
        calibration_version=calibration_version,
    )
    signatures = store.signatures.list_by_specimen(specimen.id) if as_of else []
    unsigned_status = Status.STARTED if store.specimens.is_started(specimen.id) else Status.WAITING
    return Conclusion(
        specimen=specimen,
        status=Status.CHANGED if signatures else unsigned_status,
        report=apply_assessment(report, cells, decisions, images, store.lab.get_counting()),
        signatures=signatures,
        images=images,
        cells=cells,
        outputs=outputs,
        objects=typed_objects,
        mixed_with=_list_partner_names(store, mix_up),
        token=_compute_token(store, specimen, mix_up, counted, calibration_version),
        amendment=store.signatures.get_amendment(specimen.id) if signatures else None,
    )


def overlay_cells(cells: Cells, signed_cells: Cells) -> Cells:
    """Return `cells` with the values of `signed_cells`, for each cell that has the same corrections in both."""
    signed_rows = {cell_id: row for row, cell_id in enumerate(signed_cells["cell_id"].tolist())}
    pairs = [
        (row, signed_row)
        for row, (cell_id, corrected) in enumerate(zip(cells["cell_id"], cells[SET_BY_REVIEWER], strict=True))
        if (signed_row := signed_rows.get(cell_id)) is not None
        and set(corrected.split()) == set(signed_cells[SET_BY_REVIEWER][signed_row].split())
        and all(cells[name][row] == signed_cells[name][signed_row] for name in corrected.split())
    ]
    rows, source_rows = np.array(pairs, int).reshape(-1, 2).T
    columns = dict(cells.columns)
    for name in signed_cells.columns.keys() - set(IDS):
        columns[name] = cells.get(name).copy()
        columns[name][rows] = signed_cells[name][source_rows]
    cell_ids = {"", *cells["cell_id"]}
    is_known = np.array([cell_id in cell_ids for cell_id in columns["duplicate_of"]], bool)
    columns["duplicate_of"] = np.where(is_known, columns["duplicate_of"], cells["duplicate_of"])
    return Cells.from_columns(columns, len(cells))


def _complete_migrated_snapshot(store: Store, specimen: Specimen, signature: Signature) -> Conclusion:
    """Format 2 stored no snapshot. The cells that it published take precedence over today's classification."""
    image_ids = snapshots.list_signed_image_ids(store.database, specimen.id)
    conclusion = _compute_draft(store, specimen, signature.last_edit, image_ids)
    if (published_cells := snapshots.load_migrated_cells(store.database, specimen.id, signature.version)) is not None:
        conclusion = replace(conclusion, cells=overlay_cells(conclusion.cells, published_cells))
    with suppress(BloodfilmError):  # a read-only store repeats this on each load
        snapshots.save_snapshot(store.database, conclusion, signature.version, None)
    return conclusion


def _load_signed(store: Store, specimen: Specimen) -> Conclusion | None:
    """Return the latest signed version under the specimen's current name, or None if there is none."""
    signatures = store.signatures.list_by_specimen(specimen.id)
    if not signatures or (report := signatures[-1].report) is None:
        return None
    state: snapshots.Snapshot | Conclusion
    if snapshot := snapshots.load_snapshot(store.database, specimen.id, signatures[-1].version):
        state = snapshot
        specimen = replace(specimen, model=snapshot.model, settings=snapshot.settings)
    else:
        state = _complete_migrated_snapshot(store, specimen, signatures[-1])
    return Conclusion(
        specimen=specimen,
        status=Status.SIGNED,
        report=report.with_name(specimen.name),
        signatures=signatures,
        images=[replace(image, specimen=specimen.name) for image in state.images],
        cells=Cells({**state.cells.columns, "specimen": np.full(len(state.cells), specimen.name, object)}),
        outputs=state.outputs,
        objects=state.objects,
        mixed_with=_list_partner_names(store, find_mix_ups(store, specimen.id)),
        token=store.signatures.get_token(specimen.id),
        amendment=store.signatures.get_amendment(specimen.id),
    )


def conclude(store: Store, specimen_id: str, edits: bool = True) -> Conclusion:
    """Return a specimen's working draft, or its signed version while it is sealed.

    Args:
        store: The store that contains the specimen.
        specimen_id: The specimen's id, not its name.
        edits: If False, return the model's output without any review. The details still apply.

    Example:
        conclude(store, store.specimens.all()[0].id).report.differential["neutrophil"].value
    """
    overlaps.match_images(store.database, store.images.list_ids(specimen_id))
    with store.database.transaction():
        specimen = store.specimens.get(specimen_id)
        signed = _load_signed(store, specimen) if edits and specimen.sealed else None
        return signed or _compute_draft(store, specimen, LATEST if edits else 0)


def conclude_result(store: Store, specimen_id: str, with_groups: bool = True) -> Conclusion:
    """Return a specimen's latest signed version, even while an amendment is open, or else its draft."""
    overlaps.match_images(store.database, store.images.list_ids(specimen_id))
    with store.database.transaction():
        specimen = store.specimens.get(specimen_id)
        return _load_signed(store, specimen) or _compute_draft(store, specimen, with_groups=with_groups)


def conclude_annotations(
    store: Store, specimen_id: str, with_objects: bool = False, with_groups: bool = False
) -> SpecimenAnnotations:
    """Return the cells of `conclude_result`. A draft's red cells and its groups are computed only on request."""
    overlaps.match_images(store.database, store.images.list_ids(specimen_id))
    with store.database.transaction():
        specimen = store.specimens.get(specimen_id)
        result = _load_signed(store, specimen)
        if result := result or (with_objects and _compute_draft(store, specimen, with_groups=with_groups)):
            signed_edit = result.signature.last_edit if result.signature else None
            content = (result.images, result.cells, result.outputs, result.objects, signed_edit)
            return SpecimenAnnotations(specimen_id, specimen.name, result.specimen.model, *content)
        draft = _compute_draft_cells(store, specimen, with_groups=with_groups)
    content = (draft.images, draft.cells, draft.outputs, None, None)
    return SpecimenAnnotations(specimen_id, specimen.name, specimen.model, *content)


def conclude_all(store: Store, specimen_ids: Iterable[str] | None = None) -> Analysis:
    """Return the results of these specimens, by default of all active ones, by name."""
    ids = [specimen.id for specimen in store.specimens.list_all()] if specimen_ids is None else specimen_ids
    conclusions = [conclude_result(store, specimen_id) for specimen_id in ids]
    return Analysis({conclusion.specimen.name: conclusion for conclusion in conclusions})
