"""bloodfilm annotate"""

from pathlib import Path

import click

from bloodfilm.cli.common import (
    EXISTING,
    create_output_option,
    model_option,
    print_text,
    quote_path,
    root_option,
    scale_option,
    show_table,
)


@click.command("annotate", short_help="Label a data set where the model is good enough.")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=EXISTING)
@create_output_option("DIR", "The folder for the labels, the data card and the queue.")
@click.option(
    "--labels", "first", type=EXISTING, metavar="LABELS", help="Expert labels to learn from and qualify against."
)
@click.option(
    "--second", type=EXISTING, metavar="LABELS", help="A second reading of some of them: its agreement sets the bar."
)
@click.option(
    "--bar", type=click.FloatRange(0.5, 1), help="Accuracy to reach, with no second reading. Default: a person's."
)
@click.option(
    "--queue", type=click.IntRange(0, 5000), default=100, show_default=True, help="Cells to queue for review."
)
@click.option("--only", multiple=True, metavar="COLUMN", help="Label only this column, such as cell_type.")
@model_option
@root_option
@scale_option
def command(
    paths: tuple[Path, ...],
    out: Path,
    first: Path | None,
    second: Path | None,
    bar: float | None,
    queue: int,
    only: tuple[str, ...],
    model: Path | None,
    root: Path | None,
    um_per_px: float | None,
) -> None:
    """Label a data set of crops wherever the model is as good as a person, and queue the rest.

    Review the queue with `bloodfilm review DIR/review`, or type into DIR/labels.csv, then run this again: it keeps
    your answers and learns from them. On another lab's images it labels nothing until your answers qualify it.
    """
    from bloodfilm.annotation import review_queue, sheet
    from bloodfilm.annotation.api import annotate
    from bloodfilm.cli import labelled

    result = annotate(
        paths,
        out,
        labels=first,
        second=second,
        bar=bar,
        queue=queue,
        only=only,
        model=model,
        root=root,
        um_per_px=um_per_px,
        predictor=labelled.predict_with_progress,
    )
    header, *rows = result.table
    show_table(header, rows)
    print_text(f"Qualified against {result.basis}.")
    for caution in result.cautions:
        print_text(caution, "yellow")
    extrapolated = sum(row.extrapolated for row in result.rows)
    print_text(f"\n{len(result.rows)} cells in {out / sheet.FILE_NAME}, {extrapolated} of them extrapolated.")
    if result.questions:
        review = f"bloodfilm review {quote_path(out / review_queue.DIRECTORY_NAME)}"
        print_text(f"Next: {review} ({len(result.questions)} cells), then this again.")
    raise SystemExit(1 if result.unreadable else 0)
