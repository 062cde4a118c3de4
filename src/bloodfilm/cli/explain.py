"""bloodfilm explain"""

from pathlib import Path

import click

from bloodfilm.cli.common import FILE, model_option, print_text, scale_option


@click.command("explain", short_help="Say why one cell has its type.")
@click.argument("image", type=FILE)
@click.option(
    "-o",
    "--output",
    "out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="PICTURE",
    help="Also draw where the model looked.",
)
@model_option
@scale_option
def command(image: Path, out: Path | None, model: Path | None, um_per_px: float | None) -> None:
    """Say why the cell nearest the centre of IMAGE has its type, and show where the model looked."""
    from bloodfilm.explanation.api import explain
    from bloodfilm.explanation.result import check_figure_path

    if out:
        check_figure_path(out)
    explanation = explain(image, model=model, um_per_px=um_per_px)
    print_text(str(explanation))
    if out:
        explanation.save(out)
        print_text(f"Written to {out}")
