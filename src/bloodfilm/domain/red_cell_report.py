"""The JSON-encodable report of a film's red cells, platelets and parasites."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from bloodfilm.domain.assessment import PARASITE_SPECIES, PARASITE_STAGES
from bloodfilm.domain.counts import Flag
from bloodfilm.domain.findings import FINDINGS, FindingKind, Lineage, list_names

MALARIA_DISCLAIMER = "A thin film cannot exclude malaria."
MIN_PLATELETS_TO_GRADE = 20
MAX_FIELDS_TO_SUGGEST = 200


class ObjectKind(StrEnum):
    RED_CELL = auto()
    PLATELET = auto()


class Finding(StrEnum):
    """Every name in the finding table. The members that code refers to are spelled out for type checkers."""

    SCHISTOCYTE = auto()
    SPHEROCYTE = auto()
    TARGET_CELL = auto()
    TEARDROP = auto()
    ELLIPTOCYTE = auto()
    ECHINOCYTE = auto()
    ACANTHOCYTE = auto()
    STOMATOCYTE = auto()
    SICKLE_CELL = auto()
    HYPOCHROMIC = auto()
    NORMAL = auto()
    UNREADABLE = auto()
    PLATELET = auto()
    GIANT_PLATELET = auto()
    PLATELET_CLUMP = auto()
    ARTEFACT = auto()
    ANISOCYTOSIS = auto()
    MICROCYTES = auto()
    MACROCYTES = auto()

    _ignore_ = "table_name"
    for table_name in FINDINGS:
        if table_name.upper() not in vars():
            vars()[table_name.upper()] = table_name

    @property
    def label(self) -> str:
        return FINDINGS[self].label

    @property
    def lineage(self) -> Lineage:
        return FINDINGS[self].lineage


RED_CELL_FINDINGS = tuple(map(Finding, list_names(lineage=Lineage.RED_CELL, kind=FindingKind.SHAPE)))
SHAPES = tuple(finding for finding in RED_CELL_FINDINGS if FINDINGS[finding].is_gradable)
PLATELET_FINDINGS = (Finding.PLATELET, *map(Finding, list_names(lineage=Lineage.PLATELET, kind=FindingKind.SHAPE)))
OBJECT_FINDINGS = (*RED_CELL_FINDINGS, *PLATELET_FINDINGS, Finding.ARTEFACT)
GRADABLE_FINDINGS = tuple(map(Finding, list_names(is_gradable=True)))


class Grade(StrEnum):
    NONE = ""  # too little to report, or too few cells to tell
    FEW = auto()
    MODERATE = auto()
    MANY = auto()


class PlateletLevel(StrEnum):
    UNKNOWN = ""  # too few red cells, clumps, or a missing red count
    LOW = auto()
    NORMAL = auto()
    HIGH = auto()


class PlateletComparison(StrEnum):
    UNKNOWN = ""
    AGREES = auto()
    LOWER = auto()
    HIGHER = auto()


class ParasiteState(StrEnum):
    """A red cell's state in the parasite search."""

    NOT_SUSPECTED = ""
    SUSPECTED = auto()
    CONFIRMED = auto()
    REJECTED = auto()


@dataclass(frozen=True)
class FilmRules:
    """The `[film]` table of a rules file; red_cells/grades.toml explains each setting."""

    red_cells_to_grade: int = 1000
    fewest_red_cells: int = 300
    urgent_schistocytes_percent: float = 1.0
    low_platelets: float = 150
    high_platelets: float = 450
    low_platelets_per_1000: float = 30
    high_platelets_per_1000: float = 100
    suspect_from: float | None = None  # None follows the model's card


@dataclass(frozen=True)
class Estimate:
    """A value with its exact 95% limits, which cover sampling only."""

    value: float
    low: float
    high: float


def format_percent(percent: float) -> str:
    """Format with two decimals, or with as many as keep a positive `percent` above zero.

    >>> format_percent(1.234), format_percent(0.004), format_percent(0)
    ('1.23', '0.004', '0.00')
    """
    decimals = max(2, -math.floor(math.log10(percent))) if percent > 0 else 2
    return f"{percent:.{decimals}f}"


@dataclass(frozen=True)
class FindingRow:
    finding: Finding
    count: int
    assessed: int  # readable red cells; for giant platelets, platelets
    percent: Estimate | None  # None where nothing was counted
    grade: Grade  # as reported
    suggested: Grade  # by the rules
    overruled: bool = False  # a person set the grade


@dataclass(frozen=True)
class Platelets:
    count: int  # outside clumps
    per_1000_red: Estimate | None
    estimate: Estimate | None  # in 10^9/L; None without `rbc` or `hb`, with clumps, or from too few red cells
    level: PlateletLevel
    giant: int
    clumps: int  # 0 if a person graded the clumps as none
    has_graded_clumps: bool = False  # a person graded them as present
    is_overruled: bool = False  # a person set `level`, or `reviewed_estimate`
    reviewed_estimate: float | None = None  # in 10^9/L; it replaces `estimate`, which is then None
    analyser_count: float | None = None  # in 10^9/L
    comparison: PlateletComparison = PlateletComparison.UNKNOWN  # of the film with `analyser_count`
    needs_red_count: bool = False  # `level` is unknown: it is normal at a normal red count, but low in anaemia
    is_low_unless_clumped: bool = False  # the single platelets are few, and no person has confirmed a clump

    @property
    def alert_level(self) -> PlateletLevel:
        """The level that flags use. An unconfirmed clump may be deposit, so it must not suppress an alert."""
        return PlateletLevel.LOW if self.is_low_unless_clumped else self.level

    @property
    def is_clumped(self) -> bool:
        return self.clumps > 0 or self.has_graded_clumps

    @property
    def comparison_text(self) -> str:
        if not self.comparison:
            return ""
        relation = "agrees with" if self.comparison is PlateletComparison.AGREES else f"{self.comparison} than"
        return f"{relation} the analyser's {self.analyser_count:g}"


@dataclass(frozen=True)
class Parasites:
    """No value of this record means that a film is negative."""

    examined: int  # red cells
    suspects: int  # undecided
    confirmed: int
    rejected: int
    parasitaemia_percent: Estimate | None  # from confirmed cells
    is_search_open: bool = False  # until a person says that it is complete; False in reports of release 0.4
    species: tuple[str, ...] = ()  # keys of PARASITE_SPECIES
    stages: tuple[str, ...] = ()  # keys of PARASITE_STAGES
    reviewed_percent: float | None = None  # a person's own parasitaemia
    marked_ids: tuple[str, ...] = ()  # object ids of the confirmed cells that were never detected
    suggested_stages: tuple[str, ...] = ()  # keys of PARASITE_STAGES; for the reviewer, and not a result

    @property
    def is_lower_bound(self) -> bool:
        """Whether `parasitaemia_percent` may still rise."""
        return self.suspects > 0 or self.is_search_open

    @property
    def parasitaemia_text(self) -> str:
        if self.reviewed_percent is not None:
            return f"{self.reviewed_percent:g}%"
        if self.parasitaemia_percent is None:
            return ""
        return f"{'at least ' * self.is_lower_bound}{format_percent(self.parasitaemia_percent.value)}%"

    @property
    def species_text(self) -> str:
        return " and ".join(PARASITE_SPECIES[name] for name in self.species)

    @property
    def stages_text(self) -> str:
        return ", ".join(PARASITE_STAGES[name] for name in self.stages)

    @property
    def suspected(self) -> int:
        """The number of undecided and confirmed cells."""
        return self.suspects + self.confirmed


@dataclass(frozen=True)
class RedReport:
    """One specimen's red cells, platelets and parasites. `report["schistocyte"]` is that finding's row."""

    red_cells: int  # readable or not
    assessed: int  # the readable ones
    findings: tuple[FindingRow, ...]  # the measured findings, in table order
    platelets: Platelets
    parasites: Parasites
    cells_needed: int  # further readable red cells, before every finding can be graded
    fields_needed: int | None  # the same in fields like those so far; None where none had a readable cell
    flags: tuple[Flag, ...]
    not_assessed: tuple[str, ...] = ()  # labels; reports list them so that silence is not read as absence
    # The parts of the anisocytosis count that are narrower and wider than the median cell of their field.
    small_cells: int = 0
    large_cells: int = 0

    def __getitem__(self, finding: str) -> FindingRow:
        return {row.finding.value: row for row in self.findings}[finding]

    @property
    def anisocytosis(self) -> FindingRow:
        """Its count is of the cells far from their field's median size."""
        return self[Finding.ANISOCYTOSIS]

    def has_too_few_cells(self, row: FindingRow) -> bool:
        """Whether `row` lacks a grade because of too few cells, so that it must not be reported as absent."""
        if row.grade or row.overruled:
            return False
        if row.finding.lineage is Lineage.PLATELET:
            return row.assessed < MIN_PLATELETS_TO_GRADE
        return self.cells_needed > 0 or not row.assessed

    @property
    def graded(self) -> list[FindingRow]:
        return [row for row in self.findings if row.grade]

    @property
    def red_cell_text(self) -> str:
        """The red cells in a line, for a terminal or a message."""
        parts = [f"{self.assessed:,} of {self.red_cells:,} assessed"]
        rows = [row for row in self.graded if row.finding.lineage is Lineage.RED_CELL]
        parts += [f"{row.finding.label.lower()} {row.grade}" for row in rows]
        if self.cells_needed:
            parts.append(f"too few to grade in full: {self.shortfall_text}")
        return "; ".join(parts if len(parts) > 1 else [*parts, "no finding reaches a grade"])

    @property
    def shortfall_text(self) -> str:
        if self.fields_needed is None:
            return f"{self.cells_needed:,} readable red cells are needed"
        if self.fields_needed > MAX_FIELDS_TO_SUGGEST:
            return f"{self.cells_needed:,} more readable red cells are needed, from an area where they barely touch"
        return f"about {self.fields_needed:,} more {'field is' if self.fields_needed == 1 else 'fields are'} needed"

    @property
    def platelet_text(self) -> str:
        platelets = self.platelets
        if platelets.per_1000_red is None and not platelets.is_overruled:
            return f"{platelets.count:,} seen, with no red cells to compare"
        parts = [f"{ratio.value:.0f} per 1,000 red cells"] if (ratio := platelets.per_1000_red) else []
        if estimate := platelets.estimate:
            parts.append(f"about {estimate.value:.0f} × 10^9/L ({estimate.low:.0f}–{estimate.high:.0f})")
        if platelets.reviewed_estimate:
            parts.append(f"about {platelets.reviewed_estimate:g} × 10^9/L")
        if platelets.is_overruled:
            parts.append(f"{platelets.level} (set by the reviewer)" + "; clumps seen" * platelets.is_clumped)
        elif platelets.is_clumped:
            parts.append("clumps void any estimate")
        elif platelets.needs_red_count:
            parts.append("normal unless the patient is anaemic (no red count or haemoglobin given)")
        else:
            parts.append(platelets.level or "too few cells to judge")
        if platelets.comparison:
            parts.append(platelets.comparison_text)
        if platelets.giant:
            is_too_few = self.has_too_few_cells(self[Finding.GIANT_PLATELET])
            parts.append(
                f"{platelets.giant} giant" + (f" of {platelets.count}, too few to grade" if is_too_few else "")
            )
        return "; ".join(parts)

    @property
    def parasite_text(self) -> str:
        parasites = self.parasites
        parts = []
        if share := parasites.parasitaemia_percent:
            if parasites.species or parasites.stages:
                stages = f" ({parasites.stages_text})" if parasites.stages else ""
                parts.append((parasites.species_text or "species not given") + stages)
            basis = f"{format_percent(share.low)}–{format_percent(share.high)}"
            if parasites.reviewed_percent is not None:
                basis = f"set by the reviewer; the count gave {format_percent(share.value)}%"
            parts.append(f"{parasites.confirmed:,} confirmed, parasitaemia {parasites.parasitaemia_text} ({basis})")
        if parasites.suspects:
            parts.append(f"{parasites.suspects:,} suspected, to be confirmed or rejected")
        if parasites.rejected:
            parts.append(f"{parasites.rejected:,} rejected")
        text = "; ".join([f"{parasites.examined:,} red cells searched", *(parts or ["no suspect"])])
        return f"{text}." if parasites.confirmed else f"{text}. {MALARIA_DISCLAIMER}"

    def __str__(self) -> str:
        lines = {"Red cells": self.red_cell_text, "Platelets": self.platelet_text, "Parasites": self.parasite_text}
        return "\n".join(f"  {name}: {text}" for name, text in lines.items())
