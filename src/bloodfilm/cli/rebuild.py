"""bloodfilm rebuild"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, create_output_option, print_text


@click.command("rebuild", short_help="Train the bundled model again from public data.")
@click.argument("data", metavar="DATA", type=DIRECTORY)
@create_output_option("WORK", "The folder for caches (about 12 GB), checkpoints and the result.")
@click.option("--weights", type=DIRECTORY, help="Go on from the networks' .safetensors files in this folder.")
@click.option(
    "--effort", type=click.FloatRange(0, 100, min_open=True), default=1.0, help="Times the usual number of steps."
)
@click.option(
    "--qualify-only", is_flag=True, help="Train nothing: refit the bundled card's qualification and attribute table."
)
def command(data: Path, out: Path, weights: Path | None, effort: float, qualify_only: bool) -> None:
    """Train the bundled networks from the sets that `bloodfilm data get all` brings. Needs the train extra."""
    from bloodfilm.inference.model import Model
    from bloodfilm.training.bundled.qualifying import qualify_model
    from bloodfilm.training.bundled.recipe import Rebuild

    if qualify_only:
        qualify_model(Model.load(), data).save(out / "model")
    else:
        Rebuild(data, out, weights, effort, print_text).run()
    print_text(f"The model is in {out / 'model'}")
