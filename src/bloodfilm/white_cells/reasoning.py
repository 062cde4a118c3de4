"""A naive Bayes model of a cell's type given its attributes, and the sentences that state its terms.

The model is one table of P(value | type) per attribute, with equal priors. It reads only the attribute values that are
displayed, so a corrected attribute changes its result. It never changes a cell's type or a count.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from bloodfilm.domain.descriptions import describe_attribute
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import ATTRIBUTES, MATURE, UNIDENTIFIED, format_label, parse_attribute_value
from bloodfilm.inference.model import read_bundled_card

CARD_KEY = "attribute_frequencies"  # in the card's `results`
PSEUDO_COUNT = 0.5
MIN_STATED_RATIO = 1.5  # an attribute with a smaller likelihood ratio is left out of the sentences
MAX_STATED_COUNT = 3  # attributes per sentence
MIN_DISAGREEMENT_RATIO = 5.0

FrequencyTable = dict[str, dict[str, dict[str, float]]]  # P(value | type), by type, attribute and value


def fit_frequencies(rows: Iterable[tuple[str, Mapping[str, str]]]) -> FrequencyTable:
    """Estimate the table from (type, attribute values) `rows`, with additive smoothing."""
    counts: dict[str, Counter[tuple[str, str]]] = {}
    for cell_type, attributes in rows:
        counts.setdefault(cell_type, Counter()).update(attributes.items())

    def normalize_counts(counter: Counter[tuple[str, str]], name: str) -> dict[str, float]:
        smoothed = {value: counter[name, value] + PSEUDO_COUNT for value in ATTRIBUTES[name]}
        return {value: round(count / sum(smoothed.values()), 5) for value, count in smoothed.items()}

    return {
        cell_type: {name: normalize_counts(counter, name) for name in ATTRIBUTES}
        for cell_type, counter in sorted(counts.items())
    }


def get_frequencies() -> FrequencyTable:
    """Return the bundled table. It applies to every model, since all share WBCAtt's vocabulary."""
    return read_bundled_card().results[CARD_KEY]


def _select_attributes(row: Mapping[str, Any]) -> dict[str, str]:
    return {name: row[name] for name, values in ATTRIBUTES.items() if row.get(name) in values}


def compute_log_likelihoods(row: Mapping[str, Any]) -> dict[str, float]:
    """Return log P(the attribute values in `row` | type) by type, or nothing if `row` has no such value."""
    if not (attributes := _select_attributes(row)):
        return {}
    return {
        cell_type: sum(math.log(table[name][value]) for name, value in attributes.items())
        for cell_type, table in get_frequencies().items()
    }


def predict_type(row: Mapping[str, Any], candidates: Collection[str] | None = None) -> str:
    """Return the type among `candidates` (default: all) that fits the attributes in `row` best, or an empty string."""
    scores = compute_log_likelihoods(row)
    names = [name for name in scores if candidates is None or name in candidates]
    return max(names, key=scores.__getitem__, default="")


def _format_frequency(frequency: float) -> str:
    return "under 1%" if frequency < 0.01 else "over 99%" if frequency > 0.99 else f"{frequency:.0%}"


def _format_type(name: str) -> str:
    return format_label(name).lower()


@dataclass(frozen=True)
class AttributeEvidence:
    """One attribute's term in the comparison of a cell's type with its alternative."""

    attribute: str
    value: str
    frequency: float  # P(value | type)
    alternative_frequency: float  # P(value | alternative)

    @property
    def ratio(self) -> float:
        """The likelihood ratio. Above 1, the value speaks for the type; below 1, for the alternative."""
        return self.frequency / self.alternative_frequency


@dataclass(frozen=True)
class TypeReasoning:
    """What a cell's attributes say about its type. `print` gives the sentences.

    Attributes:
        cell_type: The cell's type, or the best guess of an unidentified cell.
        runner_up: The classifier's likeliest other type.
        attributes: The values that the reasoning reads.
    """

    cell_type: str
    runner_up: str
    attributes: dict[str, str]

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> TypeReasoning:
        """Build the reasoning for a `row` with the columns of cells.csv."""
        cell_type = row["best_guess"] if row["cell_type"] == UNIDENTIFIED else row["cell_type"]
        runner_up = row["runner_up"] if cell_type == row["best_guess"] else row["best_guess"]
        return cls(cell_type, runner_up, _select_attributes(row))

    def with_attributes(self, **values: str) -> TypeReasoning:
        """Return the reasoning after correcting the attributes in `values`."""
        if unknown := values.keys() - ATTRIBUTES.keys():
            raise BloodfilmError(f"unknown attribute {min(unknown)!r}; expected one of: {', '.join(ATTRIBUTES)}")
        try:
            parsed = {name: parse_attribute_value(name, text) for name, text in values.items()}
        except ValueError as error:
            raise BloodfilmError(str(error)) from error
        return TypeReasoning(self.cell_type, self.runner_up, self.attributes | parsed)

    @property
    def log_likelihoods(self) -> dict[str, float]:
        """By type. Empty if the table lacks `cell_type`, or the cell has no attributes."""
        return compute_log_likelihoods(self.attributes) if self.cell_type in get_frequencies() else {}

    @property
    def suggestion(self) -> str:
        """The type that fits the attributes best; empty if there are no `log_likelihoods`."""
        return predict_type(self.attributes, self.log_likelihoods)

    @property
    def disagrees(self) -> bool:
        """Whether the attributes are at least MIN_DISAGREEMENT_RATIO times as likely in another type."""
        scores = self.log_likelihoods
        return bool(scores) and max(scores.values()) - scores[self.cell_type] >= math.log(MIN_DISAGREEMENT_RATIO)

    @property
    def alternative(self) -> str:
        """The type that `evidence` compares with: the runner-up or, if the table lacks it, the next best fit."""
        others = self.log_likelihoods.keys() - {self.cell_type}
        return self.runner_up if self.runner_up in others else predict_type(self.attributes, others)

    @property
    def evidence(self) -> list[AttributeEvidence]:
        """Every attribute's term, by descending `ratio`. The ratios multiply to that of the two likelihoods."""
        return self._compare_types(self.cell_type, self.alternative) if self.alternative else []

    def _compare_types(self, cell_type: str, other_type: str) -> list[AttributeEvidence]:
        first, second = (get_frequencies()[name] for name in (cell_type, other_type))
        terms = [
            AttributeEvidence(name, value, first[name][value], second[name][value])
            for name, value in self.attributes.items()
        ]
        return sorted(terms, key=lambda term: -term.ratio)

    def _describe_support(self, winner: str, loser: str) -> str:
        phrases = [
            f"{describe_attribute(term.attribute, term.value)} "
            f"(in {_format_frequency(term.frequency)} against {_format_frequency(term.alternative_frequency)})"
            for term in self._compare_types(winner, loser)
            if term.ratio >= MIN_STATED_RATIO
        ]
        if len(phrases) > MAX_STATED_COUNT:
            phrases[MAX_STATED_COUNT:] = [f"and {len(phrases) - MAX_STATED_COUNT} more"]
        return (
            f"For {_format_type(winner)} over {_format_type(loser)}: {', '.join(phrases) or 'no attribute stands out'}."
        )

    def _describe_verdict(self) -> str:
        name, suggestion = _format_type(self.cell_type), _format_type(self.suggestion)
        if self.disagrees:
            # Without the caveat, a reviewer might retype a true blast on the strength of extrapolated attributes.
            caveat = "" if self.cell_type in MATURE else " This is weak evidence: they were learnt on mature cells."
            return f"The attributes disagree: they fit {suggestion} better than {name}.{caveat}"
        if self.suggestion != self.cell_type:
            return f"The attributes fit {suggestion} slightly better than {name}."
        return f"The attributes fit {name} best."

    @property
    def sentences(self) -> list[str]:
        """The verdict, the runner-up, and the attributes for each side with their frequencies in the two types."""
        remark = "" if self.runner_up in get_frequencies() else ", which the attributes do not describe"
        runner_up = [f"Runner-up: {_format_type(self.runner_up)}{remark}."] if self.runner_up else []
        if not (alternative := self.alternative):
            return runner_up
        sentences = [self._describe_verdict(), *runner_up]
        sentences += [self._describe_support(*pair) for pair in permutations((self.cell_type, alternative))]
        if self.disagrees and self.suggestion != alternative:
            sentences.append(self._describe_support(self.suggestion, self.cell_type))
        return sentences

    def __str__(self) -> str:
        return "\n".join(self.sentences)
