"""bloodfilm evaluate"""

from collections.abc import Callable
from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, EXISTING, model_option, print_text, root_option, scale_option


def add_degradation_options(command: Callable) -> Callable:
    """Add the options that degrade the images before they are scored."""
    options = [
        click.option(
            "--resolution", type=click.FloatRange(0.05, 1), default=1.0, help="Shrink each image to this share first."
        ),
        click.option(
            "--noise", type=click.FloatRange(0, 128), default=0.0, help="Add Gaussian noise of this many levels of 255."
        ),
        click.option(
            "--blur", type=click.FloatRange(0, 50), default=0.0, help="Blur with a Gaussian of this sigma, in pixels."
        ),
        click.option("--jpeg", type=click.IntRange(1, 100), help="Compress each image with this JPEG quality."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command("evaluate")
@click.argument("source", metavar="LABELS", type=EXISTING)
@model_option
@click.option("--split", metavar="NAME", help="The split to score, or `all`. Default: test if there is one, else all.")
@root_option
@scale_option
@click.option(
    "-o", "--output", "out", type=DIRECTORY, metavar="DIR", help="Also write scores, predictions and plots here."
)
@click.option(
    "--plots",
    "plot_format",
    type=click.Choice(["png", "svg", "pdf"], case_sensitive=False),
    default="png",
    show_default=True,
    help="The format of the plots.",
)
@add_degradation_options
def command(
    source: Path,
    model: Path | None,
    split: str | None,
    root: Path | None,
    um_per_px: float | None,
    out: Path | None,
    plot_format: str,
    resolution: float,
    noise: float,
    blur: float,
    jpeg: int | None,
) -> None:
    """Score a model against labelled crops.

    LABELS is a folder of class folders, a CSV with a `path` column, or a reviewed analysis.
    A YOLO folder scores the finder.
    """
    from bloodfilm.cli import labelled, scores
    from bloodfilm.evaluation.api import evaluate_with_predictor
    from bloodfilm.evaluation.preparation import Degradation, PredictionOptions
    from bloodfilm.evaluation.result import check_output_directory
    from bloodfilm.inference.model import Model

    if out:
        check_output_directory(out, plot_format)
    options = PredictionOptions(um_per_px, degradation=Degradation(blur, resolution, noise, jpeg))
    evaluation = evaluate_with_predictor(
        labelled.predict_with_progress, source, Model.load(model), options, split, root
    )
    scored = f"{evaluation.scores.cells} cells" if evaluation.predictions else "the fields"
    print_text(f"{evaluation.model_name} on {scored} of {source.name}, split {evaluation.split}", "bold")
    scores.show_scores(evaluation.scores)
    for warning in evaluation.warnings:
        print_text(warning, "yellow", error=True)
    if out:
        evaluation.save(out, plot_format)
        print_text(f"\nWritten to {out}")
    raise SystemExit(1 if evaluation.unreadable else 0)
