"""The result of comparing a lab's films with its manual counts, and its CSV files."""

from collections.abc import Iterator
from dataclasses import dataclass

from bloodfilm.domain.counts import PERCENT
from bloodfilm.domain.vocabulary import format_label
from bloodfilm.io.output import OutputTransaction
from bloodfilm.reporting.tables import write_csv
from bloodfilm.validation.comparison import BLAST_ALERT, FlagComparison, ReviewStage, TypeComparison, ValidationFilm
from bloodfilm.validation.manual_counts import ManualCount
from bloodfilm.validation.statistics import IntervalEstimate


@dataclass(frozen=True)
class Discordance:
    """One way in which bloodfilm and the manual count differ on a film."""

    film: ValidationFilm
    stage: ReviewStage
    subject: str  # a type, or a flag's code
    text: str


@dataclass(frozen=True)
class Validation:
    films: list[ValidationFilm]
    stages: list[ReviewStage]  # without AFTER while no film has been reviewed
    types: list[TypeComparison]
    flags: list[FlagComparison]
    unmatched: list[ManualCount]  # rows that name no specimen of the analysis
    notes: list[str]  # what a reader must know about the films and the sheet

    @property
    def discordances(self) -> list[Discordance]:
        """Those about the blast alert come first."""
        discordances = [*self._iter_flag_discordances(), *self._iter_type_discordances()]
        return sorted(discordances, key=lambda discordance: discordance.subject != BLAST_ALERT)

    def _iter_flag_discordances(self) -> Iterator[Discordance]:
        for flag in self.flags:
            for films, outcome in ((flag.missed, "missed"), (flag.false_alarms, "raised by bloodfilm alone")):
                yield from (Discordance(film, flag.stage, flag.code, f"{flag.text}: {outcome}") for film in films)

    def _iter_type_discordances(self) -> Iterator[Discordance]:
        for compared in self.types:
            unit = "%" if compared.unit == PERCENT else " per 100"
            for pair in compared.pairs:
                if not pair.agrees:
                    text = (
                        f"{format_label(compared.cell_type)}: {pair.measured:.1f}{unit}, manual {pair.manual:.1f}{unit}"
                    )
                    yield Discordance(pair.film, compared.stage, compared.cell_type, text)


NAMES = ("types.csv", "flags.csv", "films.csv", "discordant.csv", "unmatched.csv")


def _with_limit_columns(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", "_lower_95", "_upper_95")]


_TYPES = [
    *("cell_type", "stage", "unit", "films"),
    *_with_limit_columns("slope", "intercept", "r", "bias"),
    *("agreement_lower", "agreement_upper", "films_agreeing"),
    *_with_limit_columns("percent_agreeing"),
    "note",
]
_FLAGS = [
    *("flag", "text", "stage", "true_positives", "false_negatives", "true_negatives", "false_positives"),
    *_with_limit_columns("sensitivity", "specificity"),
]
_FILMS = ["specimen", "cell_type", "stage", "manual", "bloodfilm", "manual_cells", "white_cells", "agrees"]


def write_validation_tables(validation: Validation, output: OutputTransaction) -> None:
    write_csv(output.stage_path("types.csv"), _TYPES, map(_build_type_row, validation.types))
    write_csv(output.stage_path("flags.csv"), _FLAGS, map(_build_flag_row, validation.flags))
    write_csv(output.stage_path("films.csv"), _FILMS, _iter_film_rows(validation))
    discordant = [
        (discordance.film.name, discordance.stage, discordance.subject, discordance.text)
        for discordance in validation.discordances
    ]
    write_csv(output.stage_path("discordant.csv"), ["specimen", "stage", "subject", "difference"], discordant)
    unmatched = [(count.row, count.specimen) for count in validation.unmatched]
    write_csv(output.stage_path("unmatched.csv"), ["row", "specimen"], unmatched)


def _to_fields(estimate: IntervalEstimate | None) -> list[float | None]:
    return [round(value, 4) for value in (estimate.value, estimate.low, estimate.high)] if estimate else [None] * 3


def _build_type_row(compared: TypeComparison) -> list:
    line = compared.regression
    spread = compared.differences
    return [
        *(compared.cell_type, compared.stage, compared.unit, len(compared.pairs)),
        *_to_fields(line.slope if line else None),
        *_to_fields(line.intercept if line else None),
        *_to_fields(compared.correlation),
        *_to_fields(spread.bias if spread else None),
        *((round(spread.lower_agreement, 4), round(spread.upper_agreement, 4)) if spread else (None, None)),
        compared.agreement.count,
        *_to_fields(compared.agreement.percent if spread else None),
        compared.shortfall,
    ]


def _build_flag_row(flag: FlagComparison) -> list:
    return [
        *(flag.code, flag.text, flag.stage),
        *(flag.sensitivity.count, len(flag.missed), flag.specificity.count, len(flag.false_alarms)),
        *_to_fields(flag.sensitivity.percent),
        *_to_fields(flag.specificity.percent),
    ]


def _iter_film_rows(validation: Validation) -> Iterator[tuple]:
    for compared in validation.types:
        for pair in compared.pairs:
            shares = round(pair.manual, 2), round(pair.measured, 2)
            cells = pair.film.manual.white_cells, pair.film.counts[compared.stage].white_cells
            yield pair.film.name, compared.cell_type, compared.stage, *shares, *cells, pair.agrees
