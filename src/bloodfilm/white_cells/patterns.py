"""Flags for the patterns of a whole film that change what happens next. They suggest a review, never a diagnosis.

The limits here are usual haematological practice. They rest on counts that hold in any stain, so they still apply when
the classifier types small blasts as lymphocytes, or promonocytes as monocytes.
"""

from bloodfilm.domain.confidence_intervals import compute_confidence_limits
from bloodfilm.domain.counts import Flag, FlagCode, FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.domain.red_cell_report import PlateletLevel
from bloodfilm.white_cells.counts import Tally

# The lower 95% limit of the mononuclear cells' percentage must exceed these, or the percentage if they are uniform.
MAX_MONONUCLEAR_PERCENT = 55
MAX_MONONUCLEAR_PERCENT_IN_CHILD = 75  # lymphocytes normally outnumber neutrophils until about CHILD_YEARS
MAX_MONONUCLEAR_PERCENT_WITH_ABNORMAL_COUNT = 40
CHILD_YEARS = 8
MAX_MONOCYTE_PERCENT = 15  # likewise; monoblasts and promonocytes pass for monocytes
MIN_PATTERN_CELL_COUNT = 7  # fewer may all be mistyped
MIN_REASSURING_CELL_COUNT = 20  # fewer cannot offset an abnormal analyser count
# With this share of possible blasts, the percentage itself need only come this near to its limit.
MIN_SUSPECT_SHARE = 0.1
SUSPECT_MARGIN_PERCENT = 5
# Analyser counts, in 10^9/L.
HIGH_WBC = 30
EXTREME_WBC = 50
LOW_PLATELETS = 100
# The lymphocyte count in 10^9/L from which a neoplasm is likelier than a reaction, from each age in years.
NEOPLASM_COUNT_BY_AGE = {60: 4.5, 40: 7, 18: 20}
DEFAULT_AGE_YEARS = 40
NEOPLASM_MIN_PERCENT = 40  # of lymphocytes; below it, their count has only risen with the other types
# Without a white count: the lower limit of the lymphocytes' percentage, and the smudge cells per 100 white cells.
NEOPLASM_LYMPHOCYTE_PERCENT = 70
NEOPLASM_SMUDGE_RATE = 10


def _exceeds_percent(percent: float, cell_count: int, max_percent: float) -> bool:
    """Whether the lower 95% sampling limit of `percent` is above `max_percent`, with MIN_PATTERN_CELL_COUNT cells."""
    count = round(cell_count * percent / 100)
    return count >= MIN_PATTERN_CELL_COUNT and 100 * compute_confidence_limits(count, cell_count)[0] > max_percent


def has_mononuclear_excess(tally: Tally, max_percent: float = MAX_MONONUCLEAR_PERCENT) -> bool:
    """Whether the mononuclear cells exceed `max_percent` by more than sampling explains."""
    return _exceeds_percent(tally.mononuclear_percent, tally.white, max_percent)


def describe_low_platelets(details: Details, film_level: PlateletLevel) -> str:
    """Return the evidence for thrombocytopenia, or an empty string. The analyser's count overrides `film_level`."""
    if details.plt is not None:
        return f"platelets of {details.plt:.0f} × 10⁹/L" if details.plt < LOW_PLATELETS else ""
    return "few platelets" if film_level is PlateletLevel.LOW else ""


def suggests_marrow_failure(tally: Tally, low_platelets: str) -> bool:
    """Whether both platelets and granulocytes are scarce, as when blasts have replaced the marrow."""
    return bool(low_platelets) and has_mononuclear_excess(tally, MAX_MONONUCLEAR_PERCENT_WITH_ABNORMAL_COUNT)


def _describe_abnormal_population(tally: Tally, details: Details, wbc: float | None, low_platelets: str) -> str:
    """Return the reason for `abnormal_population`, or an empty string."""
    count_notes = []
    if wbc and wbc >= HIGH_WBC:
        count_notes.append(f"a white count of {wbc:.0f} × 10⁹/L")
    has_abnormal_analyser_count = bool(count_notes or (low_platelets and details.plt is not None))
    if low_platelets:
        count_notes.append(low_platelets)
    if tally.white < MIN_REASSURING_CELL_COUNT and has_abnormal_analyser_count:
        return f"{count_notes[0]}, with too few white cells on the film to rule out blasts"
    if not tally.white:
        return ""
    if count_notes:
        max_percent = MAX_MONONUCLEAR_PERCENT_WITH_ABNORMAL_COUNT
    elif details.age_years is not None and details.age_years < CHILD_YEARS:
        max_percent = MAX_MONONUCLEAR_PERCENT_IN_CHILD
    else:
        max_percent = MAX_MONONUCLEAR_PERCENT
    percent = tally.mononuclear_percent
    text = f"{percent:.0f}% of the white cells are mononuclear"
    if has_mononuclear_excess(tally, max_percent):
        return ", with ".join([text, *count_notes[:1]])
    if tally.is_uniform and percent > max_percent:
        return ", with ".join([f"{text} and alike in size", *count_notes[:1]])
    suspect_count = tally.count_candidates(["blast"])
    has_many_suspects = suspect_count >= max(MIN_PATTERN_CELL_COUNT, MIN_SUSPECT_SHARE * tally.white)
    if has_many_suspects and percent > max_percent - SUSPECT_MARGIN_PERCENT:
        return f"{text}, and {suspect_count} may be blasts"
    monocyte_percent = tally.compute_rate(["monocyte"]).value
    if _exceeds_percent(monocyte_percent, tally.white, MAX_MONOCYTE_PERCENT):
        return f"{monocyte_percent:.0f}% of the white cells look like monocytes"
    return count_notes[0] if wbc and wbc >= EXTREME_WBC else ""


def _describe_high_count(tally: Tally, names: tuple[str, ...], wbc: float, min_count: float) -> str:
    """Return the absolute count of the types `names` if it reaches `min_count`, or else an empty string."""
    percent = tally.compute_rate(names).value
    if percent < NEOPLASM_MIN_PERCENT or wbc * percent / 100 < min_count:
        return ""
    amount = f"{wbc * percent / 100:.1f}" if tally.supports_absolute_counts else f"estimated over {min_count:g}"
    return f"{amount} × 10⁹/L"


def _describe_lymphoid_neoplasm(tally: Tally, details: Details, wbc: float | None, includes_blasts: bool) -> str:
    """Return the reason for `possible_lymphoid_neoplasm`, or an empty string."""
    age_years = DEFAULT_AGE_YEARS if details.age_years is None else details.age_years
    min_count = next((count for age, count in NEOPLASM_COUNT_BY_AGE.items() if age_years >= age), None)
    if min_count is None or not tally.white:
        return ""
    if wbc:
        age_text = "" if details.age_years is None else f" at age {int(age_years)}"
        if amount := _describe_high_count(tally, ("lymphocyte",), wbc, min_count):
            return f"lymphocytes {amount}{age_text}"
        if includes_blasts and (amount := _describe_high_count(tally, ("lymphocyte", "blast"), wbc, min_count)):
            return f"lymphocytes and unconfirmed blasts, which may be lymphoma cells, {amount}{age_text}"
        return ""
    lymphocytes = tally.compute_rate(["lymphocyte"])
    if (
        lymphocytes.low > NEOPLASM_LYMPHOCYTE_PERCENT
        and tally.compute_rate(["smudge_cell"]).value >= NEOPLASM_SMUDGE_RATE
    ):
        return f"{lymphocytes.value:.0f}% lymphocytes, with many smudge cells"
    return ""


def list_pattern_flags(
    tally: Tally, details: Details, wbc: float | None, low_platelets: str, has_confirmed_blasts: bool
) -> list[Flag]:
    """Return the flags for an abnormal population and a lymphoid neoplasm.

    `wbc` is the white count in 10^9/L, corrected for erythroblasts. `low_platelets` is from `describe_low_platelets`.
    """
    flags = []
    if reason := _describe_abnormal_population(tally, details, wbc, low_platelets):
        flags.append(
            Flag(FlagLevel.ALERT, f"A haematologist must see this film: {reason}", FlagCode.ABNORMAL_POPULATION)
        )
    # The classifier takes large lymphoma cells for blasts. Low platelets favour an acute leukaemia.
    includes_blasts = not (has_confirmed_blasts or low_platelets)
    if reason := _describe_lymphoid_neoplasm(tally, details, wbc, includes_blasts):
        text = f"Possible lymphoid neoplasm: {reason}. Consider flow cytometry"
        flags.append(Flag(FlagLevel.ALERT, text, FlagCode.POSSIBLE_LYMPHOID_NEOPLASM))
    return flags
