"""Faults of a film that prevent or distort the assessment of its red cells, and their remedies."""

from collections.abc import Iterator
from enum import StrEnum

import numpy as np

from bloodfilm.domain.geometry import compute_areas
from bloodfilm.domain.objects import ContentClass, Objects
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS, Finding
from bloodfilm.inference.parameters import RedCellConfig
from bloodfilm.red_cells.classification import compute_area_indices, compute_area_quantiles, find_artefact_patches

MIN_CELLS_TO_JUDGE = 100  # whole red cells
MIN_THICK_COVERAGE = 0.55
MIN_AFFECTED_SHARE = 0.05  # of the red cells, for a fault of some areas to be named


class FilmFault(StrEnum):
    """Each value gives the reviewer the cause and the remedy."""

    OVERLAP = (
        "most red cells are crowded and overlap (a thick area) or are blurred: "
        "photograph, in focus, where they barely touch"
    )
    ROULEAUX = (
        "most red cells are stacked (rouleaux) or indistinct, although bare glass lies between them: "
        "check the focus and photograph where they barely touch; if stacks persist there, grade rouleaux"
    )
    THIN_TAIL = "most red cells have lost their pallor, as in the thin tail: photograph further from the tail"
    DRYING = (
        "many red cells are crenated or pitted, usually by slow drying, water or old blood: "
        "spread fresh blood, dry it quickly and fix in water-free methanol; if they persist, they are echinocytes"
    )
    PATCHY_DRYING = "the red cells of some fields are crenated or ringed by slow drying, and were not assessed"
    UNSTAINED = (
        "some or all fields show no stain, so their pallor and platelets were not assessed and parasites cannot be "
        "seen: stain the film again, and photograph in colour"
    )
    DEPOSIT = "much deposit or dirt can pass for platelets and parasites: filter the stain, and stain a new film"


def _estimate_coverage(objects: Objects) -> float:
    """Return the median, over the areas, of the share of an area that the boxes of its red cells would cover."""
    is_red = objects.has_finding(*RED_CELL_FINDINGS)
    boxes = objects.detections.boxes[is_red]
    areas = compute_area_indices(objects.detections)[is_red]
    _, starts, counts = np.unique(areas, return_index=True, return_counts=True)
    extents = np.hstack([np.minimum.reduceat(boxes[:, :2], starts), np.maximum.reduceat(boxes[:, 2:], starts)])
    box_areas = compute_area_quantiles(compute_areas(boxes), areas, np.ones(len(boxes), bool))[starts]
    return float(np.median(counts * box_areas / np.maximum(compute_areas(extents.astype(float)), 1)))


def iter_film_faults(objects: Objects, config: RedCellConfig) -> Iterator[FilmFault]:
    """Yield the faults that the counted `objects` show, after the reviewer's edits."""
    records = objects.detections.records
    is_whole = objects.counted & ~records["cut"]
    red_count = (is_whole & objects.has_finding(*RED_CELL_FINDINGS)).sum()
    if red_count < MIN_CELLS_TO_JUDGE:
        return
    is_unreadable = is_whole & objects.has_finding(Finding.UNREADABLE)
    assessed_count = red_count - is_unreadable.sum()
    # A cell that the network found readable was set aside for its area: badly dried, unstained, or else the tail.
    is_set_aside = is_unreadable & records["shapes"].any(axis=1)
    is_set_aside &= records["shapes"].argmax(axis=1) != RED_CELL_FINDINGS.index(Finding.UNREADABLE)
    is_in_patch = is_set_aside & find_artefact_patches(records, compute_area_indices(objects.detections), config.shapes)
    tail_count = (is_set_aside & ~is_in_patch & ~records["unstained"]).sum()
    overlap_count = (is_unreadable & ~is_set_aside).sum()
    echinocyte_count = (is_whole & objects.has_finding(Finding.ECHINOCYTE)).sum()
    is_dirt = objects.has_finding(Finding.ARTEFACT) & (records["contents"].argmax(axis=1) == ContentClass.DIRT)
    if red_count - tail_count - overlap_count < config.shapes.min_readable_share * red_count:
        if tail_count > overlap_count:
            yield FilmFault.THIN_TAIL
        else:
            yield FilmFault.OVERLAP if _estimate_coverage(objects) >= MIN_THICK_COVERAGE else FilmFault.ROULEAUX
    if assessed_count >= MIN_CELLS_TO_JUDGE and echinocyte_count > config.shapes.max_echinocyte_share * assessed_count:
        yield FilmFault.DRYING
    elif is_in_patch.sum() > MIN_AFFECTED_SHARE * red_count:
        yield FilmFault.PATCHY_DRYING
    if (is_whole & records["unstained"]).sum() > MIN_AFFECTED_SHARE * red_count:
        yield FilmFault.UNSTAINED
    if (is_whole & is_dirt).sum() > config.stain.max_dirt_per_red_cell * red_count:
        yield FilmFault.DEPOSIT
