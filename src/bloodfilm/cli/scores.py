"""An evaluation on the terminal."""

from bloodfilm.cli.common import print_text, show_table
from bloodfilm.domain.vocabulary import format_label
from bloodfilm.evaluation.metrics import Score, format_score
from bloodfilm.evaluation.records import AttributeScores, ClassScores, Scores


def _list_score_rows(record: object, prefix: str = "") -> list[tuple[str, str, int | str]]:
    """A row for each field of a record that is a score."""
    fields = vars(record).items() if record else ()
    return [
        (format_label(prefix + name), format_score(score), score.n)
        for name, score in fields
        if isinstance(score, Score)
    ]


def _show_classes(classes: dict[str, ClassScores]) -> None:
    rows = [
        (
            format_label(name),
            scores.recall.n,
            format_score(scores.precision),
            format_score(scores.recall),
            scores.auc or "",
        )
        for name, scores in classes.items()
        if scores.recall
    ]
    print_text("")
    show_table(("Type", "Cells", "Precision", "Recall", "AUC"), rows)


def _show_attributes(attributes: AttributeScores) -> None:
    rows = [
        (format_label(name), format_score(attribute.accuracy), f"{100 * attribute.macro_f1:.1f}")
        for name, attribute in attributes.each.items()
    ]
    print_text("")
    show_table(("Attribute", "Accuracy", "Macro-F1"), rows)


def show_scores(scores: Scores) -> None:
    rows = _list_score_rows(scores.type, "type_") + _list_score_rows(scores.safety)
    rows += _list_score_rows(scores.attributes, "attribute_") + _list_score_rows(scores)
    if scores.attributes:
        floors = vars(scores.attributes.floors).items()
        rows += [(format_label(f"floor: {name}"), f"{100 * accuracy:.2f}", "") for name, accuracy in floors]
    show_table(("Score", "% (95% limits)", "n"), rows)
    if scores.type and scores.type.classes:
        _show_classes(scores.type.classes)
    if scores.attributes:
        _show_attributes(scores.attributes)
