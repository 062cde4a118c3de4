"""The report of a specimen's red cells, platelets and parasites. It is recomputed after each edit."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray
from bloodfilm.domain.assessment import FilmField
from bloodfilm.domain.counts import GradeRule
from bloodfilm.domain.objects import PARASITE_STATES, DetectionOrigin, ObjectDetections, Objects
from bloodfilm.domain.red_cell_report import (
    GRADABLE_FINDINGS,
    MIN_PLATELETS_TO_GRADE,
    OBJECT_FINDINGS,
    RED_CELL_FINDINGS,
    SHAPES,
    FilmRules,
    Finding,
    FindingRow,
    Grade,
    Parasites,
    ParasiteState,
    RedReport,
)
from bloodfilm.inference.parameters import RedCellConfig, RedShapeConfig, RedStainConfig
from bloodfilm.red_cells import classification
from bloodfilm.red_cells.counts import (
    NORMAL_MCV_FL,
    assign_grade,
    estimate_percent,
    estimate_platelets,
    get_gradable_percent,
    merge_grade_rules,
)
from bloodfilm.red_cells.decisions import ObjectDecision, ResolvedDecisions, resolve_decisions
from bloodfilm.red_cells.flags import list_flags
from bloodfilm.red_cells.nesting import find_nested_duplicates
from bloodfilm.red_cells.parasites import compute_parasite_probabilities, suggest_stages

READABLE = (*SHAPES, Finding.NORMAL)
ANISOCYTOSIS_DEVIATION = 0.15  # a diameter this far from the area's median counts towards anisocytosis
MIN_CELLS_TO_SIZE = 5  # readable cells in an area
_DEFAULT_FILM = FilmRules()
_DEFAULT_CONFIG = RedCellConfig()


def _build_objects(
    detections: ObjectDetections,
    counted: BoolArray,
    decided: ResolvedDecisions,
    film: FilmRules,
    config: RedCellConfig,
) -> Objects:
    findings, confidences = classification.classify_objects(detections, counted, config)
    retyped = np.zeros(len(detections), bool)
    retyped[list(decided.findings)] = True
    findings[list(decided.findings)] = [classification.CODES[finding] for finding in decided.findings.values()]
    confidences[retyped] = 1
    parasite_probabilities = compute_parasite_probabilities(detections, counted, config.stain)
    threshold = config.stain.suspect_probability if film.suspect_from is None else film.suspect_from
    states = np.where(parasite_probabilities >= threshold, PARASITE_STATES.index(ParasiteState.SUSPECTED), 0)
    states[list(decided.parasites)] = [PARASITE_STATES.index(state) for state in decided.parasites.values()]
    is_confirmed = states == PARASITE_STATES.index(ParasiteState.CONFIRMED)
    # A late stage fills its cell, so the detector often boxes it as a white cell. Without other suspects in the
    # film, such an object is more probably a lymphocyte.
    is_white_box = detections.records["origin"] == DetectionOrigin.WHITE_CELL
    suspect_count = ((states != 0) & ~is_white_box & (findings < len(RED_CELL_FINDINGS))).sum()
    is_infected = is_confirmed | ((suspect_count > config.stain.false_suspect_count) & (states != 0) & is_white_box)
    findings[is_infected & ~retyped & (findings >= len(RED_CELL_FINDINGS))] = classification.CODES[Finding.UNREADABLE]
    states[findings >= len(RED_CELL_FINDINGS)] = 0
    # A new photo can make a confirmed cell a duplicate detection; the confirmation must still count.
    is_confirmed &= states != 0
    counted = counted | is_confirmed
    # A parasite, and a fragment, often have a second box as a platelet.
    for is_candidate in (states != 0, findings == classification.CODES[Finding.SCHISTOCYTE]):
        counted &= ~find_nested_duplicates(detections, counted & is_candidate, is_confirmed)
    return Objects(detections, findings, confidences, parasite_probabilities, states, retyped, counted)


def compute_size_ratios(objects: Objects, config: RedShapeConfig) -> FloatArray:
    """Return each object's diameter over the median of its area; NaN unless it is a counted and measured red cell.

    Cells are compared within their area, since the image's scale is mostly estimated from these same cells. Outlines
    give the diameters, since the network's tend towards the mean. Analyses of release 0.4 have only the network's.
    """
    records = objects.detections.records
    diameters = np.sqrt(records["area_um2"].astype(np.float32))  # up to a constant factor
    if not diameters.any():
        diameters = records["diameter_um"] * (objects.confidences >= config.min_sizing_confidence)
    is_measured = objects.has_finding(*READABLE) & (diameters > 0)
    areas = classification.compute_area_indices(objects.detections)
    medians = classification.compute_area_quantiles(diameters, areas, is_measured, MIN_CELLS_TO_SIZE)
    return np.where(is_measured & objects.counted, diameters / medians, np.nan)


def _count_findings(findings: IntArray) -> Counter[Finding]:
    tally = np.bincount(findings, minlength=len(OBJECT_FINDINGS))
    return Counter(dict(zip(OBJECT_FINDINGS, tally.tolist(), strict=True)))


def _count_size_outliers(ratios: FloatArray, mcv: float | None) -> dict[Finding, tuple[int, int]]:
    """Return, by finding, the number of cells of an unusual size and the number of measured cells.

    `mcv`, in fL, gives the median cell its true size, assuming that the diameter follows the cube root of the volume.
    """
    ratios = ratios[np.isfinite(ratios)]
    masks = {Finding.ANISOCYTOSIS: np.abs(ratios - 1) > ANISOCYTOSIS_DEVIATION}
    if mcv:
        deviations = ratios * np.cbrt(mcv / NORMAL_MCV_FL) - 1
        masks[Finding.MICROCYTES] = deviations < -ANISOCYTOSIS_DEVIATION
        masks[Finding.MACROCYTES] = deviations > ANISOCYTOSIS_DEVIATION
    return {finding: (int(mask.sum()), len(mask)) for finding, mask in masks.items()}


def _build_rows(
    counts: Counter[Finding],
    decided: ResolvedDecisions,
    grades: Iterable[GradeRule],
    film: FilmRules,
    config: RedShapeConfig,
    size_outliers: dict[Finding, tuple[int, int]],
) -> Iterable[FindingRow]:
    rules = merge_grade_rules(grades)
    assessed = sum(counts[finding] for finding in READABLE)
    platelets = counts[Finding.PLATELET] + counts[Finding.GIANT_PLATELET]
    shares = {finding: (counts[finding], assessed) for finding in SHAPES if finding in config.labels}
    shares |= size_outliers
    shares[Finding.GIANT_PLATELET] = counts[Finding.GIANT_PLATELET], platelets
    for finding in GRADABLE_FINDINGS:
        if finding not in shares:
            continue
        count, total = shares[finding]
        percent = estimate_percent(count, total)
        if finding is Finding.GIANT_PLATELET:
            gradable = percent.value if percent and total >= MIN_PLATELETS_TO_GRADE else 0
        else:
            gradable = get_gradable_percent(percent, assessed if total >= film.fewest_red_cells else total, film)
        suggested = assign_grade(gradable, rules.get(finding, GradeRule(finding)))
        if suggested is Grade.FEW and total < film.red_cells_to_grade:  # "few" would claim that there are not more
            suggested = Grade.NONE
        grade = decided.grades.get(finding, suggested)
        yield FindingRow(finding, count, total, percent, grade, suggested, overruled=finding in decided.grades)


def _count_parasites(objects: Objects, red_cells: int, decided: ResolvedDecisions, config: RedStainConfig) -> Parasites:
    suspects, confirmed, rejected = (
        int((objects.has_parasite_state(state) & objects.counted).sum())
        for state in (ParasiteState.SUSPECTED, ParasiteState.CONFIRMED, ParasiteState.REJECTED)
    )
    confirmed += len(decided.marked_ids)
    examined = red_cells + len(decided.marked_ids)
    is_search_open = FilmField.PARASITE_SEARCH not in decided.film
    parasites = Parasites(
        examined, suspects, confirmed, rejected, None, is_search_open, suggested_stages=suggest_stages(objects, config)
    )
    if not confirmed:
        return parasites
    percent_text = decided.film.get(FilmField.PARASITAEMIA)
    return replace(
        parasites,
        parasitaemia_percent=estimate_percent(confirmed, examined),
        species=tuple(decided.film.get(FilmField.PARASITE_SPECIES, "").split()),
        stages=tuple(decided.film.get(FilmField.PARASITE_STAGES, "").split()),
        reviewed_percent=float(percent_text) if percent_text else None,
        marked_ids=tuple(decided.marked_ids),
    )


def conclude_red_cells(
    detections: ObjectDetections,
    counted: BoolArray | None = None,
    decisions: Iterable[ObjectDecision] = (),
    rbc: float | None = None,
    grades: Iterable[GradeRule] = (),
    film: FilmRules = _DEFAULT_FILM,
    config: RedCellConfig = _DEFAULT_CONFIG,
    mcv: float | None = None,
    plt: float | None = None,
) -> tuple[RedReport, Objects]:
    """Classify a specimen's objects, and count, grade and flag them.

    Args:
        detections: The objects of all its images.
        counted: (n,) False for an object that an overlapping image shows too. By default all count.
        decisions: The reviewer's edits, oldest first.
        rbc: The red count in 10^12/L, from the analyser or `estimate_red_count`.
        grades: The lab's own limits of grades.
        film: The lab's other settings.
        config: The parameters of the networks that observed the objects.
        mcv: The analyser's mean cell volume in fL.
        plt: The analyser's platelet count in 10^9/L.

    Example:
        report, objects = conclude_red_cells(ObjectDetections.from_images({"field": observed.records}), rbc=4.6)
        print(report["schistocyte"].grade, report.platelets.estimate)
    """
    decided = resolve_decisions(decisions, detections)
    objects = _build_objects(
        detections, np.ones(len(detections), bool) if counted is None else counted, decided, film, config
    )
    counts = _count_findings(objects.findings[objects.counted])
    stained_counts = _count_findings(objects.findings[objects.counted & ~detections.records["unstained"]])
    red_cells = sum(counts[finding] for finding in RED_CELL_FINDINGS)
    assessed = red_cells - counts[Finding.UNREADABLE]
    cells_needed = max(0, film.red_cells_to_grade - assessed)
    ratios = compute_size_ratios(objects, config.shapes)
    rows = tuple(_build_rows(counts, decided, grades, film, config.shapes, _count_size_outliers(ratios, mcv)))
    report = RedReport(
        red_cells,
        assessed,
        rows,
        estimate_platelets(stained_counts, rbc, plt, film, decided),
        _count_parasites(objects, red_cells, decided, config.stain),
        cells_needed,
        fields_needed=math.ceil(cells_needed * len(detections.keys) / assessed) if assessed else None,
        flags=(),
        small_cells=int((ratios - 1 < -ANISOCYTOSIS_DEVIATION).sum()),
        large_cells=int((ratios - 1 > ANISOCYTOSIS_DEVIATION).sum()),
    )
    return replace(report, flags=list_flags(report, objects, film, config)), objects
