"""bloodfilm export"""

import gc
from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, create_output_option, print_text
from bloodfilm.interchange.formats import FORMATS
from bloodfilm.io.progress import show_progress_bar

# An export holds many small objects and no cycles, and Python's default spends a third of its time looking for some.
_OBJECTS_PER_COLLECTION = 1_000_000
_FORMAT_HELP = "\b\nFormats:\n" + "\n".join(f"  {name:9} {entry.description}" for name, entry in FORMATS.items())


@click.command("export", epilog=_FORMAT_HELP)
@click.argument("source", metavar="OUT", type=DIRECTORY)
@click.option("--format", "name", type=click.Choice(list(FORMATS), case_sensitive=False), required=True)
@create_output_option("DIR", "The folder to write to.")
@click.option("--patient-id-system", metavar="URI", help="For FHIR: the system of your server's patient IDs.")
@click.option("--accession-system", metavar="URI", help="For FHIR: the system of your accessions.")
@click.option("--no-caption-search", is_flag=True, help="For photos that you know to have no text: keep their pixels.")
@click.option("--keep-names/--pseudonyms", default=None, help="Default: pseudonyms for coco, yolo and crops.")
def command(
    source: Path,
    name: str,
    out: Path,
    patient_id_system: str | None,
    accession_system: str | None,
    no_caption_search: bool,
    keep_names: bool | None,
) -> None:
    """Write an analysis, with its corrections, for another tool."""
    from bloodfilm.interchange.clinical.fhir import IdentifierSystems
    from bloodfilm.services.delivery import exporting
    from bloodfilm.store.store import Store

    systems = IdentifierSystems(patient_id_system or "", accession_system or "")
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    with Store(source) as store, show_progress_bar("Exporting") as progress:
        exported = exporting.export(store, name, out, None, systems, not no_caption_search, keep_names, progress)
    print_text(f"Written to {out}")
    for note in exported.notes:
        print_text(note, "yellow", error=True)
