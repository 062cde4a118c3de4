"""Flags on a specimen's red cells, platelets and parasites."""

from collections.abc import Iterator

from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.counts import Flag, FlagLevel
from bloodfilm.domain.findings import FINDINGS
from bloodfilm.domain.objects import Objects
from bloodfilm.domain.red_cell_report import (
    FilmRules,
    Finding,
    FindingRow,
    Grade,
    PlateletLevel,
    RedReport,
)
from bloodfilm.inference.parameters import RedCellConfig, RedShapeConfig, RedStainConfig
from bloodfilm.red_cells.counts import get_gradable_percent
from bloodfilm.red_cells.parasites import are_parasites_likely
from bloodfilm.red_cells.quality import FilmFault, iter_film_faults

_FLAGGED_GRADES = (Grade.MODERATE, Grade.MANY)
# Shapes among which fragments suggest iron deficiency, thalassaemia, a membrane defect or bad drying instead.
# Spherocytes are not among them, since a microangiopathy has microspherocytes.
_COMPETING_SHAPES = (
    *(Finding.TARGET_CELL, Finding.TEARDROP, Finding.ELLIPTOCYTE, Finding.ECHINOCYTE, Finding.ACANTHOCYTE),
    *(Finding.SICKLE_CELL, Finding.HYPOCHROMIC),
)
MAX_COMPETITOR_RATIO = 1.5  # fragments are dominant unless a graded competing shape exceeds them by this factor
# The same for all competing shapes together, from this share of the assessed cells and by this factor.
MIN_POIKILOCYTE_SHARE = 0.05
MAX_POIKILOCYTE_RATIO = 2.0
BORDERLINE_FACTOR = 0.6  # on the urgent share of fragments, where the platelets are low
NORMAL_PLATELETS_FACTOR = 2.0  # on the same, where they are normal or high


def _format_share(row: FindingRow) -> str:
    return f" ({row.percent.value:.1f}%)" if row.percent and not row.overruled else ""


def _is_dominant(row: FindingRow, report: RedReport) -> bool:
    """Whether the fragments of `row` are outnumbered neither by a graded shape nor by a general poikilocytosis."""
    others = [other for other in report.findings if other.finding in _COMPETING_SHAPES]
    if any(other.grade and other.count > MAX_COMPETITOR_RATIO * row.count for other in others):
        return False
    other_count = sum(other.count for other in others)
    return other_count < MIN_POIKILOCYTE_SHARE * row.assessed or other_count <= MAX_POIKILOCYTE_RATIO * row.count


def _build_fragment_flag(row: FindingRow, report: RedReport, film: FilmRules) -> Flag | None:
    """Return the alert for the schistocytes of `row`, unless they are too few or one abnormal shape among many."""
    level = report.platelets.alert_level
    plt = report.platelets.analyser_count
    if plt is not None and level is not PlateletLevel.LOW and not report.platelets.is_clumped:  # fragments raise `plt`
        level = PlateletLevel.LOW if plt < film.low_platelets else PlateletLevel.NORMAL
    name = f"schistocytes{_format_share(row)}"
    has_low_platelets = level is PlateletLevel.LOW
    platelets = " with low platelets" if has_low_platelets else ""
    text = f"Urgent: {name}{platelets} may mean a thrombotic microangiopathy"
    urgent_flag = Flag(FlagLevel.ALERT, text, "possible_microangiopathy")
    if row.overruled:
        return urgent_flag if row.grade in _FLAGGED_GRADES else None
    is_dominant = _is_dominant(row, report)
    limit = film.urgent_schistocytes_percent
    percent = get_gradable_percent(row.percent, row.assessed, film)
    has_enough_platelets = level in (PlateletLevel.NORMAL, PlateletLevel.HIGH)
    if is_dominant and percent > limit * (NORMAL_PLATELETS_FACTOR if has_enough_platelets else 1):
        return urgent_flag
    is_near_limit = percent > 0 and 100 * row.count >= BORDERLINE_FACTOR * limit * row.assessed
    if (percent > limit and (is_dominant or has_low_platelets)) or (
        is_near_limit and is_dominant and has_low_platelets
    ):
        text = f"{name.capitalize()}{platelets}: look at the fragments, and check the platelet count"
        return Flag(FlagLevel.ALERT, text, "fragments_to_review")
    return None


def _build_sickle_flag(row: FindingRow, report: RedReport, config: RedShapeConfig) -> Flag | None:
    """Return the alert for sickle cells that reach no grade. It needs no minimum of assessed cells."""
    elliptocyte_count = sum(other.count for other in report.findings if other.finding is Finding.ELLIPTOCYTE)
    false_count = max(
        config.false_sickle_count,
        config.false_sickle_percent * row.assessed / 100,
        elliptocyte_count / config.max_elliptocytes_per_sickle_cell,
    )
    if row.overruled or row.grade in _FLAGGED_GRADES or row.count <= false_count:
        return None
    return Flag(FlagLevel.ALERT, f"Possible sickle cells: {row.count:,}{_format_share(row)}", "possible_sickle_cells")


def _build_finding_flag(row: FindingRow, report: RedReport, film: FilmRules, config: RedShapeConfig) -> Flag | None:
    if row.finding is Finding.SCHISTOCYTE and (flag := _build_fragment_flag(row, report, film)):
        return flag
    if row.finding is Finding.SICKLE_CELL and (flag := _build_sickle_flag(row, report, config)):
        return flag
    if row.grade not in _FLAGGED_GRADES:
        return None
    level = FlagLevel.ALERT if FINDINGS[row.finding].alert else FlagLevel.NOTE
    text = f"{row.finding.label}: {row.grade}{_format_share(row)}"
    if row.finding is Finding.ANISOCYTOSIS and not row.overruled:
        text += f", {report.small_cells:,} small and {report.large_cells:,} large cells against the film's own"
    return Flag(level, text, f"graded_{row.finding}")


def _build_quality_flag(faults: list[FilmFault]) -> Flag | None:
    """Return one flag for all `faults`. It is an alert if one distorts the counts; the others only exclude cells."""
    if not faults:
        return None
    level = FlagLevel.ALERT if FilmFault.DRYING in faults or FilmFault.DEPOSIT in faults else FlagLevel.NOTE
    return Flag(level, f"Poor film: {'. Also, '.join(faults)}", "poor_film")


def _list_other_flags(report: RedReport, objects: Objects, config: RedStainConfig) -> Iterator[Flag]:
    parasites = report.parasites
    platelets = report.platelets
    if parasites.confirmed:
        counts = f"{parasites.confirmed:,} of {parasites.examined:,}"
        text = f"Parasites confirmed in {counts} red cells ({parasites.parasitaemia_text})"
        yield Flag(FlagLevel.ALERT, text, "parasites_confirmed")
    if parasites.suspects:
        level = FlagLevel.ALERT if are_parasites_likely(objects, parasites.examined, config) else FlagLevel.NOTE
        text = f"Suspected parasites to confirm or reject: {parasites.suspects:,}"
        if level is FlagLevel.ALERT and parasites.suggested_stages:
            text += f" (some look like {', '.join(PARASITE_STAGES[name] for name in parasites.suggested_stages)})"
        yield Flag(level, text, "parasites_suspected")
    if platelets.clumps:
        yield Flag(
            FlagLevel.NOTE, f"Platelet clumps ({platelets.clumps}) void the platelet estimate", "platelet_clumps"
        )
    if platelets.is_low_unless_clumped:
        text = "Platelets look low, unless the clumps are real: look at the clumps, and grade them"
        yield Flag(FlagLevel.ALERT, text, "platelets_low")
    if platelets.level in (PlateletLevel.LOW, PlateletLevel.HIGH):
        level = FlagLevel.ALERT if platelets.level is PlateletLevel.LOW else FlagLevel.NOTE
        yield Flag(level, f"Platelets look {platelets.level}", f"platelets_{platelets.level}")


def list_flags(report: RedReport, objects: Objects, film: FilmRules, config: RedCellConfig) -> tuple[Flag, ...]:
    """Return the flags of `report`, alerts before notes."""
    faults = list(iter_film_faults(objects, config))
    rows = [
        row
        for row in report.findings
        if row.overruled or row.finding is not Finding.ECHINOCYTE or FilmFault.DRYING not in faults
    ]
    candidates = [
        *(_build_finding_flag(row, report, film, config.shapes) for row in rows),
        *_list_other_flags(report, objects, config.stain),
        _build_quality_flag(faults),
    ]
    flags = [flag for flag in candidates if flag]
    return tuple(sorted(flags, key=lambda flag: flag.level != FlagLevel.ALERT))
