"""The export service: writes an analysis in another tool's format."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.annotations.labelled_images import (
    sanitize_name,
)
from bloodfilm.interchange.clinical import fhir, hl7
from bloodfilm.interchange.clinical.message import build_draft_message, build_signed_messages, needs_retraction
from bloodfilm.interchange.formats import FORMATS
from bloodfilm.io import manifest
from bloodfilm.io.output import OutputJob, OutputTransaction, open_transaction
from bloodfilm.services.conclusion.specimen import conclude_result
from bloodfilm.services.delivery.identifier_systems import resolve_systems
from bloodfilm.services.delivery.research_export import ResearchExporter, write_key
from bloodfilm.store import edits
from bloodfilm.store.shared_images import find_mix_ups
from bloodfilm.store.store import Store

_JOB_PREFIX = "export as "
_IMAGE_LIKE_FORMATS = ("masks", "yolo", "crops")  # a later run would take their files for input photos
_LEGACY_MARKER_PREFIX = ".bloodfilm-output-"  # followed by the format, in an export by release 0.3
_KEY_FORMAT = "key"
_MAX_NAMES_PER_NOTE = 5


@dataclass(frozen=True)
class ExportSummary:
    specimen_count: int
    notes: list[str]  # warnings for the user


def export(
    store: Store,
    format_name: str,
    directory: Path,
    specimen_ids: Iterable[str] | None = None,
    systems: fhir.IdentifierSystems = fhir.UNSET_SYSTEMS,
    search_captions: bool = True,
    keep_names: bool | None = None,
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> ExportSummary:
    """Write each specimen's result, replacing this analysis's earlier export in that format and directory.

    Args:
        store: The analysis. A signed specimen's result is its latest signed version.
        format_name: A key of `FORMATS`.
        directory: Created if missing. If a user's file or another analysis's would be replaced, nothing is written.
        specimen_ids: The specimens to export; by default all.
        systems: The identifier systems for FHIR; by default the delivery destination's, or else the lab's own.
        search_captions: If False, only the captions that the analysis found are erased.
        keep_names: Whether a research format has real names or pseudonyms. By default only pictures get pseudonyms.
        progress: Takes the completed and the total steps of the caption search, which is by far the longest part.
    """
    if format_name not in FORMATS:
        raise BloodfilmError(f"unknown format {format_name!r}; the formats are {', '.join(FORMATS)}")
    ids = [specimen.id for specimen in store.specimens.list_all()] if specimen_ids is None else specimen_ids
    ids = [store.specimens.get_active(specimen_id).id for specimen_id in dict.fromkeys(ids)]
    if not ids and format_name == "features":
        raise BloodfilmError("the analysis has no specimen")
    _check_directory(store, format_name, directory, ids)
    _check_key_separation(format_name, directory)
    with open_transaction(directory, OutputJob(_JOB_PREFIX + format_name, store.identity)) as output:
        if format_name == _KEY_FORMAT:
            write_key(store, ids, output)
            return ExportSummary(len(ids), [])
        if FORMATS[format_name].has_patient:
            return ExportSummary(len(ids), _write_messages(store, ids, format_name, systems, output))
        keep_names = not FORMATS[format_name].has_images if keep_names is None else keep_names
        exporter = ResearchExporter(store, ids, output, search_captions, keep_names, progress)
        notes = exporter.write(format_name)
    if exporter.renamings:
        notes.append(f"Ids stand in for names that hold a patient's details: {_join_names(exporter.renamings)}.")
    return ExportSummary(len(ids), notes)


def _check_key_separation(format_name: str, directory: Path) -> None:
    """Raise BloodfilmError if the key would end up in the directory of a research export."""
    research_kinds = {_JOB_PREFIX + name for name, entry in FORMATS.items() if not entry.has_patient}
    if format_name == _KEY_FORMAT:
        conflicting_kinds, directories = research_kinds, (directory, *directory.resolve().parents)
    elif not FORMATS[format_name].has_patient:
        conflicting_kinds, directories = {_JOB_PREFIX + _KEY_FORMAT}, (directory,)
    else:
        return
    for path in directories:
        entries = manifest.read_manifest(path).items()
        if any(entry.job.kind in conflicting_kinds and (path / name).exists() for name, entry in entries):
            raise BloodfilmError(f"{path} would hold both a research export and its key; choose another folder")


def _check_directory(store: Store, format_name: str, directory: Path, specimen_ids: list[str]) -> None:
    if not directory.exists():
        return
    if (directory / (_LEGACY_MARKER_PREFIX + format_name)).exists():
        raise BloodfilmError(
            f"{directory} holds an export by an earlier release, which may be stale or edited; "
            "delete it, or choose another folder"
        )
    jobs = {entry.job for entry in manifest.read_manifest(directory).values()}
    if any(job.kind.startswith(_JOB_PREFIX) and job.source != store.identity for job in jobs):
        raise BloodfilmError(f"{directory} holds an export of another analysis; choose another folder")
    if format_name in _IMAGE_LIKE_FORMATS:
        paths = (
            file.path
            for specimen_id in specimen_ids
            for file in store.files.list_for_specimen(specimen_id)
            if file.path
        )
        parents = map(Path, {os.path.dirname(path) for path in paths})
        ancestors = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
        if any(ancestor.exists() and directory.samefile(ancestor) for ancestor in ancestors):
            raise BloodfilmError(
                f"{directory} holds the analysed images, which an export could replace; choose another folder"
            )


def _join_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES_PER_NOTE
    return ", ".join(names[:_MAX_NAMES_PER_NOTE]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _write_messages(
    store: Store, specimen_ids: list[str], format_name: str, systems: fhir.IdentifierSystems, output: OutputTransaction
) -> list[str]:
    """Write each specimen's result and every retraction in its history, named so as to sort in delivery order."""
    is_fhir = format_name == "fhir"
    suffix = fhir.SUFFIX if is_fhir else hl7.SUFFIX
    encode = partial(fhir.encode_message, systems=resolve_systems(store, systems)) if is_fhir else hl7.encode_message
    edit_times = edits.get_last_edit_times(store.database)
    notes: dict[str, list[str]] = {}

    def add_note(text: str, specimen_name: str) -> None:
        notes.setdefault(text, []).append(specimen_name)

    for specimen_id in specimen_ids:
        specimen = store.specimens.get(specimen_id)
        signatures = store.signatures.list_by_specimen(specimen_id)
        if not signatures:
            report = conclude_result(store, specimen_id, with_groups=False).report
            message = build_draft_message(
                store.identity, specimen, report, edit_times.get(specimen_id, specimen.created)
            )
            add_note("Not signed, and marked as preliminary", specimen.name)
        elif signatures[-1].report:
            message = build_signed_messages(store.identity, specimen, signatures)[-1]
            if not specimen.sealed:
                add_note("Being amended, and exported as last signed", specimen.name)
        else:  # store format 1 kept no values of a lapsed signature, and a draft may not replace a final result
            add_note("Left out until signed again, as they changed after signing", specimen.name)
            continue
        stem = f"{sanitize_name(message.specimen_name)}-{specimen_id}"
        output.write(stem + suffix, encode(message))
        for count in range(2, len(signatures) + 1):
            if needs_retraction(*signatures[count - 2 : count]):
                retraction = build_signed_messages(store.identity, specimen, signatures[:count])[0]
                output.write(f"{stem}-retraction-{count - 1:03}{suffix}", encode(retraction))
                add_note("With a retraction, to be sent before the result", specimen.name)
        if find_mix_ups(store, specimen_id).specimens:  # a signed report's flags are frozen, and may predate this
            add_note("Sharing images with another specimen, so check whose film it is", specimen.name)
        if not message.details.patient_id and not message.details.accession:
            add_note("Without a patient ID or an accession", specimen.name)
    return [f"{text}: {_join_names(list(dict.fromkeys(names)))}." for text, names in notes.items()]
