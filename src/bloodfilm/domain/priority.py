"""A film's priority, which follows from its flags, and the order of flags by clinical urgency."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from bloodfilm.domain.counts import Differential, Flag, FlagLevel


class Priority(StrEnum):
    """In descending order."""

    URGENT = "urgent"  # a finding that would be telephoned
    REVIEW = "review"  # any other alert
    ROUTINE = "routine"


# Alerts that would be telephoned, most urgent first. Every flag at `FlagLevel.BLAST` is urgent too.
URGENT_CODES = (
    "possible_apl",
    "possible_microangiopathy",
    "blasts",
    "parasites_confirmed",
    "schistocytes",  # in reports that release 0.4.0 signed
    "severe_neutropenia",
    "parasites_suspected",
    "graded_sickle_cell",
    "possible_sickle_cells",
)
# These precede the other alerts, so that a film that may be leukaemic never leads with a benign finding.
_LEADING_REVIEW_CODES = ("mix_up", "abnormal_population", "possible_lymphoid_neoplasm")
# So many possible blasts make a film one to review, even without the blast alert.
MIN_MARKED_SHARE = 0.4
MIN_MARKED_COUNT = 5
MIN_REPORTED_BLAST_COUNT = 2  # likewise for cells that the draft's differential lists as blasts
_RANKS = {code: rank for rank, code in enumerate((*URGENT_CODES, *_LEADING_REVIEW_CODES))}


def get_flag_priority(flag: Flag) -> Priority:
    """Return the priority that `flag` alone gives a film. A note is routine, whatever its code."""
    if flag.level is FlagLevel.NOTE:
        return Priority.ROUTINE
    return Priority.URGENT if flag.level is FlagLevel.BLAST or flag.code in URGENT_CODES else Priority.REVIEW


def rank_flag(flag: Flag) -> tuple[int, int]:
    """Return a sort key that is lowest for the most urgent flag."""
    priority = get_flag_priority(flag)
    code_rank = 0 if priority is Priority.ROUTINE else _RANKS.get(flag.code, len(_RANKS))
    return list(Priority).index(priority), code_rank


def rank_film(leading_flag: Flag | None) -> tuple[int, int]:
    """Return a sort key that is lowest for the most urgent film."""
    return rank_flag(leading_flag or Flag(FlagLevel.NOTE, ""))


def sort_flags(flags: Iterable[Flag]) -> list[Flag]:
    return sorted(flags, key=rank_flag)


def find_leading_flag(flags: Sequence[Flag], differential: Differential, has_red_cells: bool) -> Flag | None:
    """Return the flag that sets a film's priority, or None if the film is routine.

    Without an alert, a film is still not routine if nothing shows that it is normal.
    """
    if alerts := [flag for flag in flags if flag.level is not FlagLevel.NOTE]:
        return min(alerts, key=rank_flag)
    white_count, marked_count = differential.white_cells, differential.cells_to_check
    if marked_count >= max(MIN_MARKED_COUNT, MIN_MARKED_SHARE * white_count):
        return Flag(FlagLevel.ALERT, f"{marked_count} of {white_count} white cells may be blasts")
    blast_count = sum(line.count for line in differential.lines if line.cell_type == "blast")
    if blast_count >= MIN_REPORTED_BLAST_COUNT:
        return Flag(FlagLevel.ALERT, f"{blast_count} of {white_count} white cells look like blasts")
    return None if white_count or has_red_cells else Flag(FlagLevel.ALERT, "No cells were assessed")
