"""bloodfilm demo"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text


@click.command("demo")
@click.option("-o", "--output", "out", type=DIRECTORY, default="bloodfilm-demo", show_default=True, metavar="OUT")
def command(out: Path) -> None:
    """Draw a normal and an abnormal blood film, and analyze them. Needs no data."""
    from bloodfilm.app.demo import draw_films
    from bloodfilm.cli import summary
    from bloodfilm.io.progress import show_progress_bar
    from bloodfilm.services.analysis.runner import run_analysis
    from bloodfilm.services.delivery.publishing import list_summaries, open_output, publish

    with open_output(out) as store:
        if not all(specimen.drawn for specimen in store.specimens.list_all()):
            raise click.UsageError(f"{out} holds an analysis of real images; choose another folder")
        request = draw_films(out)
        with show_progress_bar("Reading") as update_progress:
            outcome = run_analysis(store, request, update_progress)
        publish(store)
        print_text(
            "These films are drawn, not real blood. They show what bloodfilm writes, and not its accuracy.", "yellow"
        )
        summary.print_summaries(list_summaries(store, outcome.specimens))
    summary.print_next_steps(out)
