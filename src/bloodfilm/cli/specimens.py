"""bloodfilm specimens"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bloodfilm.cli.common import DIRECTORY, print_text, show_table
from bloodfilm.domain.errors import BloodfilmError

if TYPE_CHECKING:
    from bloodfilm.domain.conclusion import Conclusion
    from bloodfilm.store.store import Store

out_argument = click.argument("out", type=DIRECTORY)
amend_option = click.option("--amend", "reason", metavar="REASON", help="Open an amendment if the specimen is signed.")


def _get_specimen_id(store: Store, name: str) -> str:
    if (specimen := store.specimens.find_by_name(name)) is None:
        raise BloodfilmError(f"no specimen is called {name!r}; `bloodfilm specimens list` shows their names")
    return specimen.id


def _match_file_ids(conclusion: Conclusion, pattern: str) -> set[int]:
    """Return the files of the images named `pattern`, with or without directories, or else matching it as a glob."""
    names = [
        (image.file, name)
        for image in conclusion.images
        for full_name in (image.image, image.image.rpartition("#")[0])
        for name in (full_name, full_name.rpartition("/")[2])
    ]
    files = {file for file, name in names if name == pattern} or {
        file for file, name in names if fnmatchcase(name, pattern)
    }
    if not files:
        raise BloodfilmError(f"{conclusion.specimen.name} has no image {pattern!r}")
    return files


def _run_step(out: Path, run_action: Callable[[Store], str], amend_name: str = "", reason: str | None = None) -> None:
    """Run `run_action` and publish. With a `reason`, first open an amendment on the specimen called `amend_name`."""
    from bloodfilm.services.analysis.runner import lock_output_directory
    from bloodfilm.services.delivery.publishing import publish
    from bloodfilm.services.review.signing import open_amendment
    from bloodfilm.store.store import Store

    with Store(out) as store, lock_output_directory(store):
        with store.database.transaction(write=True):
            if reason is not None:
                open_amendment(store, _get_specimen_id(store, amend_name), reason)
            message = run_action(store)
        print_text(message)
        publish(store)


@click.group("specimens")
def command() -> None:
    """List, merge, split, rename, remove and amend specimens."""


@command.command("list")
@out_argument
def list_specimens(out: Path) -> None:
    """Show the specimens of OUT, and those that were removed."""
    from bloodfilm.services.delivery.publishing import list_summaries
    from bloodfilm.services.specimens import arranging
    from bloodfilm.store.store import Store

    with Store(out) as store:
        rows = [
            (entry.name, entry.status.value, entry.report.images, entry.details.patient_id, entry.details.accession)
            for entry in list_summaries(store)
        ]
        rows += [
            (entry.name, "removed", len(store.files.list_for_specimen(entry.id)), "", "")
            for entry in arranging.list_removed(store)
        ]
    show_table(("Specimen", "Status", "Images", "Patient", "Accession"), rows)


@command.command()
@out_argument
@click.argument("into")
@click.argument("others", nargs=-1, required=True)
@amend_option
def merge(out: Path, into: str, others: tuple[str, ...], reason: str | None) -> None:
    """Move the images of OTHERS, with their corrections, into the specimen INTO."""
    from bloodfilm.services.specimens import arranging

    _run_step(
        out,
        lambda store: arranging.merge_specimens(
            store, _get_specimen_id(store, into), [_get_specimen_id(store, name) for name in others]
        ),
        into,
        reason,
    )


@command.command()
@out_argument
@click.argument("specimen")
@click.argument("new_name")
@click.argument("images", nargs=-1, required=True)
@amend_option
def split(out: Path, specimen: str, new_name: str, images: tuple[str, ...], reason: str | None) -> None:
    """Move IMAGES of SPECIMEN into a new one. Name them as images.csv does, or by a pattern such as 'IMG_01*'."""
    from bloodfilm.services.conclusion.specimen import conclude
    from bloodfilm.services.specimens import arranging

    def run_action(store: Store) -> str:
        conclusion = conclude(store, _get_specimen_id(store, specimen))
        files = {file for pattern in images for file in _match_file_ids(conclusion, pattern)}
        return arranging.split_specimen(store, conclusion.specimen.id, files, new_name)

    _run_step(out, run_action, specimen, reason)


@command.command()
@out_argument
@click.argument("specimen")
@click.argument("new_name")
def rename(out: Path, specimen: str, new_name: str) -> None:
    """Give SPECIMEN a name that no longer follows its folder."""
    from bloodfilm.services.specimens import arranging

    _run_step(out, lambda store: arranging.rename_specimen(store, _get_specimen_id(store, specimen), new_name))


@command.command()
@out_argument
@click.argument("specimen")
@amend_option
def remove(out: Path, specimen: str, reason: str | None) -> None:
    """Take SPECIMEN out of the reports, tables and exports. The store keeps it."""
    from bloodfilm.services.specimens import arranging

    _run_step(out, lambda store: arranging.remove_specimen(store, _get_specimen_id(store, specimen)), specimen, reason)


@command.command()
@out_argument
@click.argument("specimen")
def restore(out: Path, specimen: str) -> None:
    """Bring a removed SPECIMEN back."""
    from bloodfilm.services.specimens import arranging

    def run_action(store: Store) -> str:
        if not (matches := [entry for entry in arranging.list_removed(store) if entry.name == specimen]):
            raise BloodfilmError(f"no removed specimen is called {specimen!r}")
        return arranging.restore_specimen(store, matches[-1].id)

    _run_step(out, run_action)


@command.command("place")
@out_argument
@click.argument("specimen")
@click.argument("images", nargs=-1, required=True)
def place_photos(out: Path, specimen: str, images: tuple[str, ...]) -> None:
    """Say that IMAGES, which are under another specimen too, belong to SPECIMEN."""
    from bloodfilm.services.conclusion.specimen import conclude
    from bloodfilm.services.specimens import arranging

    def run_action(store: Store) -> str:
        conclusion = conclude(store, specimen_id := _get_specimen_id(store, specimen))
        file_ids = sorted({file for pattern in images for file in _match_file_ids(conclusion, pattern)})
        return arranging.assign_photos(store, file_ids, specimen_id)

    _run_step(out, run_action)


@command.command()
@out_argument
@click.argument("specimen")
@click.option("--reason", metavar="TEXT", help="Why the signed report must change.")
@click.option("--discard", is_flag=True, help="Drop the open amendment, and go back to the signed report.")
def amend(out: Path, specimen: str, reason: str | None, discard: bool) -> None:
    """Open an amendment on a signed SPECIMEN. The signed report stays the result until the amendment is signed."""
    from bloodfilm.services.review import signing

    if discard == (reason is not None):
        raise click.UsageError("Give either --reason or --discard.")

    def run_action(store: Store) -> str:
        if not store.signatures.list_by_specimen(specimen_id := _get_specimen_id(store, specimen)):
            raise BloodfilmError(f"{specimen} has not been signed, so it can be changed without an amendment")
        if discard:
            signing.discard_amendment(store, specimen_id)
            return f"{specimen} is as it was signed"
        signing.open_amendment(store, specimen_id, reason or "")
        return f"An amendment is open on {specimen}"

    _run_step(out, run_action)


@command.command()
@out_argument
def undo(out: Path) -> None:
    """Take back the latest of these steps. Repeat it to go further back."""
    from bloodfilm.services.specimens import arranging

    _run_step(out, arranging.undo_arrangement)
