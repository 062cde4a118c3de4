"""bloodfilm validate"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, FILE, create_output_option, print_text, show_table


@click.command("validate")
@click.argument("source", metavar="OUT", type=DIRECTORY)
@click.option(
    "--manual",
    "sheet",
    type=FILE,
    required=True,
    metavar="SHEET",
    help="A CSV or xlsx file with `specimen`, a percentage or count per type, and optionally `cells_counted`.",
)
@create_output_option("DIR", "The folder for the report and its tables.")
def command(source: Path, sheet: Path, out: Path) -> None:
    """Compare an analysis with your lab's manual counts."""
    from bloodfilm.store.store import Store
    from bloodfilm.validation import page
    from bloodfilm.validation.api import validate

    with Store(source) as store:
        validation = validate(store, sheet, out)
    show_table(page.SUMMARY_HEADER, page.iter_summary_rows(validation))
    for line in page.iter_alert_lines(validation):
        print_text(line)
    for note in validation.notes:
        print_text(note, "yellow", error=True)
    print_text(f"Written to {out / page.NAME}")
