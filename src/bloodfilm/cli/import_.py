"""bloodfilm import"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, FILE, print_text, white_option


@click.command("import", short_help="Bring back corrections from QuPath or CVAT.")
@click.argument("out", metavar="OUT", type=DIRECTORY)
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)
@white_option
@click.option("--not-white", multiple=True, metavar="CLASS", help="A class of your own that is no white cell.")
@click.option("--amend", default="", metavar="REASON", help="Open an amendment on each signed film that would change.")
def command(out: Path, files: tuple[Path, ...], white: tuple[str, ...], not_white: tuple[str, ...], amend: str) -> None:
    """Bring back what was changed in QuPath (GeoJSON) or CVAT (COCO) since the export.

    Each FILE may be plain, gzipped, or a ZIP archive. A later correction is never undone.
    """
    from bloodfilm.services.delivery.importing import import_corrections
    from bloodfilm.services.delivery.publishing import publish
    from bloodfilm.store.store import Store

    with Store(out) as store:
        summary = import_corrections(store, files, white, not_white, amend)
        for line in summary.format_lines():
            print_text(line)
        publish(store)
    for problem in summary.problems:
        print_text(problem, "yellow", error=True)
    if summary.problems:
        raise SystemExit(1)
