"""A differential count, as plain data. Signed reports keep it as JSON, so a new field needs a default."""

import math
from dataclasses import dataclass
from enum import StrEnum

from bloodfilm.domain.vocabulary import UNIDENTIFIED, format_label

PERCENT = "percent"
PER_100 = "per 100 white cells"
ABSOLUTE = "10^9/L"


class FlagLevel(StrEnum):
    """A flag's severity, in descending order."""

    BLAST = "blast"
    ALERT = "alert"
    NOTE = "note"


class FlagCode(StrEnum):
    """The codes of the flags that no rule governs. A rule's flag has the rule's own code."""

    BLASTS = "blasts"
    POSSIBLE_APL = "possible_apl"
    ABNORMAL_POPULATION = "abnormal_population"
    POSSIBLE_LYMPHOID_NEOPLASM = "possible_lymphoid_neoplasm"
    NO_BLAST_TYPE = "no_blast_type"
    CELLS_TO_CHECK = "cells_to_check"
    UNREAD_IMAGES = "unread_images"
    FEW_CELLS = "few_cells"
    UNDECIDED = "undecided"
    CHILD = "child"
    WHITE_COUNT_UNIT = "white_count_unit"


@dataclass(frozen=True)
class Flag:
    level: FlagLevel
    text: str  # for people; its wording may change
    code: str = ""  # for programs; stable across releases


class Interpretation(StrEnum):
    """A result against its reference interval. The values are HL7's interpretation codes."""

    NORMAL = "N"
    LOW = "L"
    HIGH = "H"
    INDETERMINATE = "IND"  # too few cells, or the 95% limits straddle an end of the interval


@dataclass(frozen=True)
class ReferenceInterval:
    """A reference interval. An end that is None is open."""

    low: float | None
    high: float | None
    unit: str  # ABSOLUTE if it is meant for the line's `absolute`; else the line's own unit

    def __str__(self) -> str:
        if self.high is None:
            return f"≥{self.low:g}"
        return f"{self.low or 0:g}–{self.high:g}" if self.high else "0"


@dataclass(frozen=True)
class GradeRule:
    """The percentages of red cells from which a finding gets each grade. A grade that is None is never given."""

    finding: str
    few: float | None = None
    moderate: float | None = None
    many: float | None = None


@dataclass(frozen=True)
class DifferentialLine:
    """One row of the differential."""

    cell_type: str
    count: int  # the cells that are reported as this type
    unit: str = ""  # PERCENT, PER_100, or none for cells outside the count
    value: float | None = None  # from `count` and `doubtful` together; None if only `doubtful` is above 0
    low: float | None = None  # 95% limits: exact for sampling, and wider while cells are uncertain
    high: float | None = None
    absolute: float | None = None  # in the unit of the white count
    part_of: str = ""  # set on a subtype, whose cells are also in this type's line
    doubtful: float = 0.0  # this type's part of the unidentified cells
    absolute_low: float | None = None  # 95% limits of `absolute`
    absolute_high: float | None = None
    reference: ReferenceInterval | None = None  # None if no rule gives one for this patient
    interpretation: Interpretation | None = None
    undecided_range: tuple[float, float] | None = None  # of `value`, once the unidentified cells are decided

    @property
    def _share_range(self) -> tuple[float, float] | None:
        min_value, max_value = self.undecided_range or (0, 0)
        return self.undecided_range if max_value - min_value >= 1 else None

    @property
    def value_text(self) -> str:
        """The share, or its range while undecided cells can move it by a point. Empty if no cell was seen."""
        suffix = "%" if self.unit == PERCENT else " /100"
        if share_range := self._share_range:
            return f"{math.floor(share_range[0])}–{math.ceil(share_range[1])}{suffix}"
        return f"{self.value:.1f}{suffix}" if self.count and self.value is not None else ""

    @property
    def absolute_text(self) -> str:
        """The absolute count without its unit, as a range whenever `value_text` is one. Empty if no cell was seen."""
        if not self.count or self.absolute is None or not self.value:
            return ""
        if not (share_range := self._share_range):
            return f"{self.absolute:.{2 if self.absolute < 100 else 0}f}"
        bounds = [share * self.absolute / self.value for share in share_range]
        digits = (bounds[1] < 1) + (bounds[1] < 10)
        return "–".join(dict.fromkeys(f"{bound:.{digits}f}" for bound in bounds))

    @property
    def limits_text(self) -> str:
        return "" if self.low is None else f"{self.low:.1f}–{self.high:.1f}"


@dataclass(frozen=True)
class Differential:
    """The count of one specimen. `differential["neutrophil"]` is that type's line."""

    specimen: str
    white_cells: int  # the denominator, `doubtful` included
    lines: list[DifferentialLine]
    flags: list[Flag]  # by descending severity
    possible_blasts: int  # marked cells that are not reported as blasts
    wbc: float | None = None  # corrected for erythroblasts
    blast_alert: bool = False  # the decision for the whole film
    cells_to_check: int = 0  # cells that may be blasts, and that no person has decided
    doubtful: int = 0  # unidentified cells that are apportioned among the white types

    def __getitem__(self, cell_type: str) -> DifferentialLine:
        return {line.cell_type: line for line in self.lines}[cell_type]

    @property
    def unidentified(self) -> int:
        return self[UNIDENTIFIED].count

    def __str__(self) -> str:
        lines = [
            f"  {format_label(line.cell_type):22}{line.count:7}{line.value_text:>11}  {line.limits_text}".rstrip()
            for line in self.lines
        ]
        flags = [f"  ! {flag.text}" for flag in self.flags]
        return "\n".join([f"{self.specimen}: {self.white_cells} white cells", *flags, *lines])


class Differentials(dict[str, Differential]):
    """Counts by specimen."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.values()))
