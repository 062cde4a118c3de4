"""The differential count of one specimen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bloodfilm.domain.cells import WhiteCells
from bloodfilm.domain.counts import PER_100, PERCENT, Differential, DifferentialLine, Flag, FlagCode, FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.domain.red_cell_report import PlateletLevel
from bloodfilm.domain.vocabulary import DROPPED, NOT_COUNTED, PARENTS, PER_100_WHITE, SUBTYPES, TYPES, UNIDENTIFIED
from bloodfilm.inference.parameters import Calibration
from bloodfilm.white_cells import flags
from bloodfilm.white_cells.blasts import BlastDecision, BlastEvidence, decide_blast_alert
from bloodfilm.white_cells.counts import Tally, compute_tally, list_white_types
from bloodfilm.white_cells.patterns import describe_low_platelets, list_pattern_flags, suggests_marrow_failure
from bloodfilm.white_cells.rules import CountingConfig

MAX_WBC = 1500  # in 10^9/L; a larger value must be in another unit
_DEFAULT_CALIBRATION = Calibration()


def compute_differential(
    specimen: str,
    film: WhiteCells,
    details: Details,
    counting: CountingConfig,
    unread_count: int = 0,
    calibration: Calibration = _DEFAULT_CALIBRATION,
    platelet_level: PlateletLevel = PlateletLevel.UNKNOWN,
) -> Differential:
    """Compute the differential, flags and blast alert of one film.

    Args:
        specimen: Its name.
        film: Its cells, each once, with a person's corrections applied.
        details: The white count gives absolute counts, and the age decides which intervals apply.
        counting: The lab's rules and classes.
        unread_count: The number of its images that could not be read.
        calibration: The parameters of the model that classified the cells.
        platelet_level: As estimated from the film.

    Example:
        compute_differential("p1", film, Details(wbc=7.4), CountingConfig())["neutrophil"].absolute
    """
    evidence = BlastEvidence.from_cells(film.cells, calibration.blasts)
    tally = compute_tally(film, evidence.probabilities, counting.classes, calibration.white_cells)
    low_platelets = describe_low_platelets(details, platelet_level)
    blasts = decide_blast_alert(film.cells, evidence, suggests_marrow_failure(tally, low_platelets))
    input_flags = []
    if not film.has_blast_type:
        text = "This model has no blast type: it files any blast as something else"
        input_flags.append(Flag(FlagLevel.BLAST, text, FlagCode.NO_BLAST_TYPE))
    if unread_count:
        input_flags.append(
            Flag(
                FlagLevel.ALERT,
                f"{flags.format_count(unread_count, 'image')} could not be read",
                FlagCode.UNREAD_IMAGES,
            )
        )
    return _build_differential(specimen, tally, details, counting, low_platelets, blasts, input_flags)


def compute_manual_differential(
    specimen: str, counts: Mapping[str, int], details: Details, counting: CountingConfig
) -> Differential:
    """Compute the differential and flags of a manual count, by the same rules.

    Args:
        specimen: Its name.
        counts: Cells by type or subtype, each cell once: bands are added to any that are given as neutrophils.
        details: As for `compute_differential`.
        counting: As for `compute_differential`.

    Example:
        compute_manual_differential("p1", {"neutrophil": 60, "lymphocyte": 40}, Details(), CountingConfig())
    """
    reported = Counter(counts)
    for name in counts.keys() & PARENTS.keys():
        reported[PARENTS[name]] += counts[name]
    blasts = BlastDecision(alert=reported["blast"] > 0, confirmed_count=reported["blast"])
    tally = Tally(reported, list_white_types(reported, counting.classes))
    low_platelets = describe_low_platelets(details, PlateletLevel.UNKNOWN)
    return _build_differential(specimen, tally, details, counting, low_platelets, blasts)


def _build_differential(
    specimen: str,
    tally: Tally,
    details: Details,
    counting: CountingConfig,
    low_platelets: str,
    blasts: BlastDecision,
    input_flags: Sequence[Flag] = (),
) -> Differential:
    if details.wbc and details.wbc > MAX_WBC:
        details = replace(details, wbc=None, wbc_without_unit=details.wbc)
    wbc = details.wbc
    if wbc and tally.white and details.wbc_corrected is False:
        wbc *= tally.white / (tally.white + tally.reported["erythroblast"])
    rules = counting.active_rules
    rule_results = flags.evaluate_rules(tally, rules, wbc, details.age_years)
    raised_flags = [
        *input_flags,
        *flags.list_blast_flags(blasts),
        *list_pattern_flags(tally, details, wbc, low_platelets, blasts.confirmed_count > 0),
        *flags.list_rule_flags(rule_results),
        *flags.list_limitation_notes(tally, rules, details),
    ]
    raised_flags.sort(key=lambda flag: list(FlagLevel).index(flag.level))
    names = [*tally.white_types, *PER_100_WHITE]
    if counting.split_bands:
        names[1:1] = SUBTYPES["neutrophil"]
    lines = [*(_build_line(name, tally, wbc, rule_results) for name in names), *_list_uncounted_lines(tally)]
    return Differential(
        specimen,
        tally.white,
        lines,
        raised_flags,
        blasts.possible_count,
        wbc,
        doubtful=tally.doubtful,
        blast_alert=blasts.alert,
        cells_to_check=blasts.undecided_count,
    )


def _build_line(
    name: str, tally: Tally, wbc: float | None, rule_results: Sequence[flags.RuleResult]
) -> DifferentialLine:
    unit = PER_100 if name in PER_100_WHITE else PERCENT
    line = DifferentialLine(name, tally.reported[name], unit, part_of=PARENTS.get(name, ""))
    if not tally.white:
        return line
    rate = tally.compute_rate([name])
    line = replace(line, value=rate.value, low=rate.low, high=rate.high, doubtful=tally.get_apportioned_count(name))
    if candidate_count := tally.count_candidates([name]):
        max_value = max(rate.value, 100 * (line.count + candidate_count) / tally.white)
        line = replace(line, undecided_range=(100 * line.count / tally.white, max_value))
    if line.doubtful and not line.count:  # only unidentified cells suggest this type
        line = replace(line, value=None)
    elif wbc and unit == PERCENT and tally.supports_absolute_counts:
        absolute = rate.scale(wbc / 100)
        line = replace(line, absolute=absolute.value, absolute_low=absolute.low, absolute_high=absolute.high)
    if name == "smudge_cell":  # their rule is about the film, and is no reference interval
        return line
    interval, interpretation = flags.get_reference_interval(rule_results, name, unit)
    return replace(line, reference=interval, interpretation=interpretation)


def _list_uncounted_lines(tally: Tally) -> list[DifferentialLine]:
    """Return the line of unidentified cells, and one for each present class that is in no share."""
    custom_types = sorted(tally.reported.keys() - {*TYPES, *PARENTS, *tally.white_types, UNIDENTIFIED, DROPPED})
    names = [UNIDENTIFIED, *(name for name in (*custom_types, *NOT_COUNTED, DROPPED) if tally.reported[name])]
    return [DifferentialLine(name, tally.reported[name]) for name in names]
