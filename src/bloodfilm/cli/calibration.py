"""bloodfilm calibration"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text, show_table


@click.command("calibration")
@click.argument("out", type=DIRECTORY)
@click.option("--undo", "version", type=int, metavar="VERSION", help="Go back to the version before this one.")
def command(out: Path, version: int | None) -> None:
    """Show what the signed films of OUT have taught the model, or undo it."""
    from bloodfilm.services.delivery.publishing import publish
    from bloodfilm.services.review.calibration import list_calibrations, undo_calibration
    from bloodfilm.store.store import Store

    with Store(out) as store:
        if version is not None:
            undo_calibration(store, version)
            publish(store)
        summaries = list_calibrations(store)
    if not any(summary.status == "in use" for summary in summaries):
        print_text("Not calibrated to this lab. Each signed film teaches it.")
    for summary in summaries:
        heading = f"Calibration {summary.version}: {summary.status} ({summary.time[:10]}, {summary.model_name})"
        print_text(heading, "bold" if summary.can_undo else "dim")
        if summary.can_undo:
            print_text(summary.description)
        if summary.status == "in use":
            show_table(("On the signed films", "Without", "With"), summary.checks)
