"""bloodfilm compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bloodfilm.cli.common import create_output_option, print_text, show_table
from bloodfilm.cli.evaluate import add_degradation_options
from bloodfilm.cli.train import add_training_options, parse_settings, read_first_stage
from bloodfilm.training import methods

if TYPE_CHECKING:
    from bloodfilm.training.job import TrainingJob


def _build_jobs(names: list[str], options: dict[str, Any]) -> list[TrainingJob]:
    """A job per method, as yet without its examples. A setting applies to the methods that have it."""
    from bloodfilm.training.job import TrainingJob, build_recipe

    settings = parse_settings(options)
    first_examples = read_first_stage(options)
    known = {name: vars(methods.get_method_class(name).PRESETS[options["preset"]]) for name in names}
    for unknown in set(settings).difference(*known.values()):
        raise click.UsageError(f"there is no setting {unknown!r} in {', '.join(names)}")
    jobs = []
    for name in names:
        first_stage_examples = first_examples if methods.get_method_class(name).FIRST_STAGE else None
        method_settings = {setting: text for setting, text in settings.items() if setting in known[name]}
        recipe = build_recipe(name, options["preset"], method_settings, bool(first_stage_examples))
        jobs.append(TrainingJob(name, recipe, [], first_stage_examples, options["max_steps"]))
    return jobs


@click.command("compare", short_help="Train several methods and score them in one table.")
@create_output_option("DIR", "The folder for the models and the table. Finished models are not trained again.")
@click.option(
    "--method",
    "names",
    type=click.Choice(methods.NAMES + methods.BASELINES, False),
    multiple=True,
    required=True,
    help="Repeat for each.",
)
@click.option(
    "--folds", type=click.IntRange(2, 20), metavar="K", help="Cross-validate by group, in place of the test split."
)
@click.option("--ablations", is_flag=True, help="Also run each method with each of its ideas taken out.")
@add_degradation_options
@add_training_options
def command(
    source: Path, out: Path, names: tuple[str, ...], folds: int | None, ablations: bool, **options: Any
) -> None:
    """Train methods, and a plain control with the same data and time, and score them in one table.

    Needs the train extra. --resolution, --noise, --blur and --jpeg degrade the cells that are scored.
    """
    from bloodfilm.cli import labelled
    from bloodfilm.evaluation.preparation import Degradation, PredictionOptions
    from bloodfilm.training import comparison_runner
    from bloodfilm.training.comparison_result import check_comparison_directory

    check_comparison_directory(out)
    chosen = list(dict.fromkeys([comparison_runner.CONTROL, *names]))
    control, *jobs = _build_jobs([name for name in chosen if name in methods.NAMES], options)
    degradation = Degradation(options["blur"], options["resolution"], options["noise"], options["jpeg"])
    prediction_options = PredictionOptions(options["um_per_px"], degradation=degradation, centres={})
    bench = comparison_runner.ComparisonRunner(
        comparison_runner.make_folds(labelled.read_labels(source, options["root"]), folds),
        out,
        print_text,
        prediction_options,
    )
    baselines = [name for name in chosen if name in methods.BASELINES]
    comparison = comparison_runner.compare_methods(bench, control, jobs, baselines, ablations)
    comparison.save(out)
    header, *rows = comparison.to_table()
    print_text("\n% (95% limits)", "bold")
    show_table(header, rows)
    described = (entry.outcome.scores.attributes for entry in comparison.entries.values())
    if attributes := next(filter(None, described), None):
        print_text(
            f"Floors for attributes: {attributes.floors.commonest:.2%} by the commonest value, "
            f"{attributes.floors.commonest_per_type:.2%} by the commonest per type."
        )
