"""bloodfilm adapt"""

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
    white_option,
)


@click.command("adapt", short_help="Teach a model your lab's stain and classes.")
@click.argument("source", metavar="LABELS", type=EXISTING)
@create_output_option("MODEL", "The folder for the adapted model.")
@white_option
@model_option
@root_option
@scale_option
def command(
    source: Path, out: Path, white: tuple[str, ...], model: Path | None, root: Path | None, um_per_px: float | None
) -> None:
    """Teach a model your lab's stain and classes, in seconds, without PyTorch.

    LABELS is a reviewed analysis, a folder of class folders, or a sheet. A test split is left out.
    A model that MODEL already holds is replaced only if adapting helps.
    """
    from bloodfilm.adaptation.api import adapt_to_lab
    from bloodfilm.cli import labelled
    from bloodfilm.io.manifest import STORE_NAME
    from bloodfilm.io.progress import show_progress_bar

    examples = source if (source / STORE_NAME).is_file() else labelled.read_labels(source, root)
    with show_progress_bar("Reading") as show:
        adapted = adapt_to_lab(examples, out, model=model, white=white, um_per_px=um_per_px, progress=show)
    labelled.print_warnings(adapted.unread)
    print_text(adapted.summary, "bold" if adapted.helped else "yellow")
    if adapted.changes:
        rows = [(change.what, change.cells, change.before, change.after) for change in adapted.changes]
        show_table(("On cells that were held out", "Cells", "Before", "After"), rows)
    for advice in adapted.advice:
        print_text(advice)
    if not adapted.helped and (out / "card.json").exists():
        print_text(f"The model in {quote_path(out)} stays as it was.")
    elif not adapted.helped:  # so that a script's next step finds a model
        adapted.save(out)
        print_text(f"{quote_path(out)} now holds a copy of the unchanged model.")
    else:
        print_text(f"Next: bloodfilm analyze PATH -o OUT --model {quote_path(out)}")
    raise SystemExit(1 if adapted.unread else 0)
