"""DATA_CARD.md: who gave a data set's labels, and how far the model's can be trusted."""

from bloodfilm.annotation import sheet
from bloodfilm.annotation.annotator import MIN_SAMPLE_COUNT, Annotator, CellAnnotation
from bloodfilm.annotation.label_store import Labeller
from bloodfilm.annotation.sheet import LabelRow
from bloodfilm.domain.version import __version__
from bloodfilm.domain.vocabulary import format_label

FILE_NAME = "DATA_CARD.md"


def list_warnings(annotator: Annotator, annotations: list[CellAnnotation]) -> list[str]:
    """Say why labels are blank for want of a qualification, and what to do. Empty if none is."""
    if not (unqualified_count := sum(bool(annotation.unqualified_heads) for annotation in annotations)):
        return []
    warnings = [
        f"A qualification was measured on images unlike these ({trial.basis}): {outlier_count} of these "
        f"{len(annotations)} differ from them in light, stain or detail, so it is not used."
        for trial, outlier_count in annotator.rejected
    ]
    return [
        *warnings,
        f"The model is not qualified for some or all labels of {unqualified_count} of these {len(annotations)} cells, "
        f"and leaves those blank. To qualify it, answer the queue, which holds a random sample of them, and run this "
        f"again. Each column needs at least {MIN_SAMPLE_COUNT} answers, and 100 are better.",
    ]


def build_summary_table(annotator: Annotator, heads: list[str], rows: list[LabelRow]) -> list[list[str]]:
    """A table, with its header, of labels and qualification per head."""
    table = [["Label", "Person", "Model", "Blank", "Bar, %", "Qualified at, %"]]
    for head in heads:
        by_person = sum(bool(row.written.by_person.get(head)) for row in rows)
        by_model = sum(head in row.written.by_model for row in rows)
        counts = (by_person, by_model, len(rows) - by_person - by_model)
        qualification = annotator.get_qualification(head)
        reached = (
            f"{100 * qualification.accuracy:.1f} on {qualification.coverage:.0%} of {qualification.cells}"
            if qualification and qualification.accuracy
            else ""
        )
        table.append(
            [
                format_label(head),
                *map(str, counts),
                f"{100 * qualification.bar:.1f}" if qualification else "",
                reached or "not qualified",
            ]
        )
    return table


def format_basis(annotator: Annotator) -> str:
    return "; for the rest, ".join(trial.basis for trial in annotator.trials) or "nothing yet"


def render_data_card(annotator: Annotator, rows: list[LabelRow], table: list[list[str]], warnings: list[str]) -> str:
    header, *body = table
    lines = "\n".join(f"| {' | '.join(fields)} |" for fields in (header, ["---"] * len(header), *body))
    boxed = "".join(f"> **{warning}**\n\n" for warning in warnings)
    return f"""# Data card

{boxed}`{sheet.FILE_NAME}` describes {len(rows)} cells in WBCAtt's layout. A `_source` column marks each label as a
`{Labeller.PERSON}`'s or the `{Labeller.MODEL}`'s. A model's labels are model-labelled: no person has checked them.

- Made by bloodfilm {__version__} with the model {annotator.model.card.name} ({annotator.model.identity}).
- Qualified against: {format_basis(annotator)}.
- A label is accepted above a confidence at which held-out answers reached the bar. Otherwise it is blank.
  Blanks are the hard cases, so the accepted labels are not a fair sample of the set.
- The model labels only images that look like the qualifying ones, and gives only values that it got right there.
- {sum(row.extrapolated for row in rows)} cells are marked `extrapolated`: their type is not among those that the
  attributes were qualified on, so the model leaves their attributes blank.
- `{sheet.PROBABILITIES_FILE_NAME}` has the model's probabilities for every cell. No qualification covers them.
- The images keep their own credit and terms.

{lines}
"""
