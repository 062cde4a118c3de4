"""bloodfilm train"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bloodfilm.cli.common import (
    EXISTING,
    create_output_option,
    print_text,
    quote_path,
    root_option,
    scale_option,
    white_option,
)
from bloodfilm.training import methods

if TYPE_CHECKING:
    from bloodfilm.evaluation.labels.examples import Example


def add_training_options(command: Callable) -> Callable:
    """Add the options that `train` and `compare` share."""
    options = [
        click.argument("source", metavar="LABELS", type=EXISTING),
        click.option(
            "--preset",
            type=click.Choice(["cpu", "paper"]),
            default="cpu",
            show_default=True,
            help="cpu: minutes on two cores. paper: as published.",
        ),
        click.option("--backbone", metavar="NAME", help="Any backbone of timm's. Its weights are downloaded."),
        click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Fit the whole schedule into N steps."),
        click.option(
            "--set", "settings", multiple=True, metavar="NAME=VALUE", help="Change a setting, such as rate=1e-4."
        ),
        click.option(
            "--first-stage",
            type=EXISTING,
            metavar="LABELS",
            help="Labels for the first stage of plain, drfa-net or two-dcnn.",
        ),
        root_option,
        scale_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def parse_settings(options: dict[str, Any]) -> dict[str, str]:
    """What --set and --backbone change."""
    pairs = (setting.partition("=") for setting in options["settings"])
    settings = {name.strip(): value.strip() for name, _, value in pairs}
    return settings | ({"backbone": options["backbone"]} if options["backbone"] else {})


def read_first_stage(options: dict[str, Any]) -> list[Example] | None:
    from bloodfilm.cli import labelled
    from bloodfilm.evaluation.labels.reader import drop_test_split

    return (
        drop_test_split(labelled.read_labels(options["first_stage"], options["root"]))
        if options["first_stage"]
        else None
    )


@click.command("train")
@create_output_option("MODEL", "The folder for the model. A killed run goes on from its checkpoints there.")
@click.option("--method", type=click.Choice(methods.NAMES, case_sensitive=False), default="plain", show_default=True)
@white_option
@add_training_options
def command(source: Path, out: Path, method: str, white: tuple[str, ...], **options: Any) -> None:
    """Train a model on labelled crops. Needs the train extra. A test split is left out."""
    from bloodfilm.cli import labelled, scores
    from bloodfilm.evaluation.labels.examples import describe_uncounted_types, list_uncounted_types
    from bloodfilm.evaluation.labels.reader import drop_test_split
    from bloodfilm.evaluation.preparation import PredictionOptions
    from bloodfilm.evaluation.records import Scores
    from bloodfilm.training import runner
    from bloodfilm.training.job import TrainingJob, build_recipe

    first_examples = read_first_stage(options)
    recipe = build_recipe(method, options["preset"], parse_settings(options), bool(first_examples))
    examples = drop_test_split(labelled.read_labels(source, options["root"]))
    job = TrainingJob(method, recipe, examples, first_examples, options["max_steps"], white=white)
    uncounted_types = list_uncounted_types(examples, white)
    if model := runner.train_model(job, out, PredictionOptions(options["um_per_px"]), print_text):
        if "val" in model.card.results:
            print_text("\nOn the val cells", "bold")
            scores.show_scores(Scores.from_dict(model.card.results["val"]))
        for advice in describe_uncounted_types(uncounted_types):
            print_text(advice)
        print_text(f"\nNext: bloodfilm evaluate LABELS --model {quote_path(out)}")
