"""The result of comparing methods: their scores, paired tests between them, and the table of both."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from bloodfilm.evaluation import metrics, scoring
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.metrics import PairedTest, Score, format_score
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.evaluation.records import Scores
from bloodfilm.io.output import OutputJob, check_writable, open_transaction
from bloodfilm.reporting.tables import write_csv

_OUTPUT = OutputJob("comparison")
_TABLE = "comparison.csv"
_SCORES = "scores.json"
_SCORE_COLUMNS: dict[str, Callable[[Scores], Score | None]] = {
    "Type accuracy": lambda scores: scores.type.accuracy if scores.type else None,
    "Type macro-F1": lambda scores: scores.type.macro_f1 if scores.type else None,
    "With subtypes": lambda scores: scores.type.accuracy_with_subtypes if scores.type else None,
    "Attribute accuracy": lambda scores: scores.attributes.mean_accuracy if scores.attributes else None,
    "Attribute macro-F1": lambda scores: scores.attributes.macro_f1 if scores.attributes else None,
}


class Significance(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    UNDECIDED = "not shown to differ"


def classify_significance(test: PairedTest) -> Significance:
    if test.p_value >= metrics.SIGNIFICANCE:
        return Significance.UNDECIDED
    return Significance.BETTER if test.difference.value > 0 else Significance.WORSE


@dataclass(frozen=True)
class MethodResult:
    """How one method did on the held-out cells."""

    scores: Scores
    typed: list[Example]  # the cells that have a type
    type_is_right: list[bool]  # for each of those; with the subtype, where there is one
    cells: list[Prediction] = field(default_factory=list)
    seconds: float | None = None  # of training, per fold


def build_method_result(cells: list[Prediction], candidates: scoring.Candidates | None, seconds: float) -> MethodResult:
    typed = list(filter(scoring.has_known_type, cells))
    is_correct = list(map(scoring.is_correct_with_subtype, typed))
    return MethodResult(
        scoring.score_predictions(cells, candidates), [cell.example for cell in typed], is_correct, cells, seconds
    )


def compare_results(first: MethodResult, second: MethodResult) -> PairedTest | None:
    """On the attributes if both have them, and else on the type. None if they have nothing in common."""
    if first.scores.attributes and second.scores.attributes:
        heads = [head for head in first.scores.attributes.each if head in second.scores.attributes.each]
        return scoring.compare_attributes(first.cells, second.cells, heads)
    second_is_right = dict(zip((example.name for example in second.typed), second.type_is_right, strict=True))
    rows = [row for row, example in enumerate(first.typed) if example.name in second_is_right]
    if not rows:
        return None
    return metrics.run_paired_test(
        [first.type_is_right[row] for row in rows],
        [second_is_right[first.typed[row].name] for row in rows],
        [first.typed[row].group for row in rows],
    )


@dataclass(frozen=True)
class ComparisonEntry:
    name: str
    outcome: MethodResult
    reference: str = ""  # the entry that it is tested against: its control, or an ablation's full method
    is_ablation: bool = False


def check_comparison_directory(directory: Path) -> None:
    """Raise if a comparison could not be saved in `directory`."""
    check_writable(directory, _OUTPUT, [_TABLE, _SCORES])


class MethodComparison:
    def __init__(self, entries: dict[str, ComparisonEntry]) -> None:
        self.entries = entries
        self.tests = {
            name: test
            for name, entry in entries.items()
            if entry.reference and (test := compare_results(entry.outcome, entries[entry.reference].outcome))
        }

    def _build_row(self, entry: ComparisonEntry) -> dict[str, str]:
        scores = {title: format_score(get_score(entry.outcome.scores)) for title, get_score in _SCORE_COLUMNS.items()}
        test = self.tests.get(entry.name)
        significance = classify_significance(test) if test else ""
        return {
            "Method": entry.name,
            **scores,
            "Against the control": "" if entry.is_ablation else significance,
            "Against the full method": significance if entry.is_ablation else "",
            "Difference": metrics.format_difference(test.difference) if test else "",
            "p": f"{test.p_value:.2g}" if test else "",
            "Seconds": "" if entry.outcome.seconds is None else f"{entry.outcome.seconds:.0f}",
        }

    def to_table(self) -> list[list[str]]:
        """A header and a row per entry, without the columns that would be empty."""
        rows = list(map(self._build_row, self.entries.values()))
        header = [title for title in rows[0] if title == "Against the control" or any(row[title] for row in rows)]
        return [header, *([row[title] for title in header] for row in rows)]

    def _serialize_entry(self, entry: ComparisonEntry) -> dict:
        test = self.tests.get(entry.name)
        against = {"against": {"reference": entry.reference, **asdict(test)}} if test else {}
        return entry.outcome.scores.to_dict() | against

    def save(self, directory: Path) -> None:
        header, *rows = self.to_table()
        with open_transaction(directory, _OUTPUT) as output:
            write_csv(output.stage_path(_TABLE), header, rows)
            with output.open_text(_SCORES) as file:
                json.dump({name: self._serialize_entry(entry) for name, entry in self.entries.items()}, file, indent=1)
