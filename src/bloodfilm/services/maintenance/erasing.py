"""Erasing one patient from a workspace: the store's rows and free pages, the photos, the reports and the tables."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bloodfilm.domain.accounts import get_author
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import Topic
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.manifest import UPLOADS_DIRECTORY
from bloodfilm.services.analysis.runner import lock_output_directory
from bloodfilm.services.delivery.publishing import BACKUP_DIRECTORY, PAGES_DIRECTORY, lock_publishing, publish
from bloodfilm.services.delivery.sending import lock_delivery
from bloodfilm.services.maintenance.backup import lock_maintenance
from bloodfilm.services.review.calibration import update_calibrations
from bloodfilm.store import erasure
from bloodfilm.store.database import from_json, get_current_time
from bloodfilm.store.deliveries import DeliveryState
from bloodfilm.store.shared_images import find_mix_ups
from bloodfilm.store.store import Store

_UNFINISHED_KEY = "unfinished_erasure"
_LOG_KEY = "erasures"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".html", ".json", ".geojson", ".hl7", ".yaml", ".md")
_MIN_TERM_LENGTH = 4  # a shorter identifier, such as 12, occurs in any table


@dataclass(frozen=True)
class FilmToErase:
    id: str
    name: str
    patient_name: str
    patient_id: str
    accession: str


@dataclass(frozen=True)
class ErasurePlan:
    patient_id: str
    film_names: list[str]
    films: list[FilmToErase]
    refiled_films: list[FilmToErase]  # once under this patient ID, now another's; only their history changes
    deleted_paths: list[str]  # relative to the workspace
    external_directories: list[str]  # hold originals outside the workspace, which are not deleted
    undelivered_count: int


@dataclass(frozen=True)
class ErasureRecord:
    """Who erased, and when. It does not identify the patient."""

    time: str
    author: str
    film_count: int
    refiled_film_count: int


def list_erasures(store: Store) -> list[ErasureRecord]:
    """Return every erasure, oldest first."""
    return store.database.get_meta(_LOG_KEY, list[ErasureRecord]) or []


def _get_directory(store: Store) -> Path:
    if store.directory is None:
        raise BloodfilmError("this analysis has no folder; save it first")
    return store.directory


def _describe_film(store: Store, specimen_id: str) -> FilmToErase:
    details = store.edits.get_details(specimen_id)
    name = store.specimens.get(specimen_id).name
    return FilmToErase(specimen_id, name, details.patient_name, details.patient_id, details.accession)


def _has_patient_id(details: Details, patient_id: str) -> bool:
    return bool(details.list_matches(Details(patient_id=patient_id), ("patient_id",)))


def _find_film(store: Store, name: str, patient_id: str) -> str:
    """Return the id of the specimen called `name`, or else of the only removed one. It must have no other ID."""
    active = store.specimens.find_by_name(name.strip())
    films = (
        [active] if active else [film for film in store.specimens.list_all(removed=True) if film.name == name.strip()]
    )
    if len(films) != 1:
        raise BloodfilmError(f"several removed films are called {name!r}" if films else f"no film is called {name!r}")
    details = store.edits.get_details(films[0].id)
    if details.patient_id and not _has_patient_id(details, patient_id):
        raise BloodfilmError(f"{name} has the patient ID {details.patient_id}; give that ID, to erase all its films")
    return films[0].id


def _check_erasable(store: Store, specimen_ids: list[str], refiled_ids: list[str], patient_id: str) -> None:
    """Raise BloodfilmError while it is undecided whose a photo or a signed result is."""
    amended_ids = erasure.list_signed_image_holders(store.database, specimen_ids)
    for specimen_id in specimen_ids:
        name = store.specimens.get(specimen_id).name
        for other_id in find_mix_ups(store, specimen_id).specimens.difference(specimen_ids):
            other_name = store.specimens.get(other_id).name
            raise BloodfilmError(f"{name} shares a photo with {other_name}; say which film it belongs to first")
    for specimen_id in [*specimen_ids, *refiled_ids]:
        reports = [signature.report for signature in store.signatures.list_by_specimen(specimen_id)[-1:]]
        signed_id = reports[0].details.patient_id if reports and reports[0] else ""
        if signed_id and not _has_patient_id(store.edits.get_details(specimen_id), signed_id):
            amended_ids.append(specimen_id)
    for specimen_id in amended_ids:
        name = store.specimens.get(specimen_id).name
        raise BloodfilmError(f"{name} has an open amendment that changes whose it is; sign or discard that first")
    for specimen_id in refiled_ids:
        if any(entry.state is DeliveryState.PENDING for entry in store.deliveries.list_by_specimen(specimen_id)):
            raise BloodfilmError(
                f"{store.specimens.get(specimen_id).name} was once filed under {patient_id}, and its correction is "
                "not delivered yet; deliver it or give it up first"
            )


def _list_paths(store: Store, specimen_ids: list[str], refiled_ids: list[str]) -> set[Path]:
    """Return the specimens' photos and reports, except photos that a split or a merge gave to another specimen."""
    directory = _get_directory(store)
    paths = {Path(path) for path in erasure.list_copy_paths(store.database, specimen_ids) if path}
    for specimen_id in specimen_ids:
        paths |= {Path(file.path) for file in store.files.list_for_specimen(specimen_id) if file.path}
        paths |= {path for path in (directory / UPLOADS_DIRECTORY / specimen_id).rglob("*") if not path.is_dir()}
    for specimen_id in [*specimen_ids, *refiled_ids]:
        paths |= set((directory / PAGES_DIRECTORY).glob(f"{specimen_id}*.html"))
    return paths - set(map(Path, erasure.list_other_paths(store.database, specimen_ids)))


def plan_erasure(store: Store, patient_id: str = "", film_names: Collection[str] = ()) -> ErasurePlan:
    """Return what `erase_patient` would delete, without writing anything.

    Args:
        store: A store with an output directory.
        patient_id: Selects every specimen with this ID, removed ones too.
        film_names: Further specimens of the patient, which have no ID.
    """
    directory = _get_directory(store)
    patient_id = patient_id.strip()
    with store.database.transaction():
        candidate_ids = erasure.list_specimens_with_patient_id(store.database, patient_id)
        own_ids = [id_ for id_ in candidate_ids if _has_patient_id(store.edits.get_details(id_), patient_id)]
        named_ids = [_find_film(store, name, patient_id) for name in film_names]
        erased_ids = store.arrangements.add_merged_parts([*own_ids, *named_ids])
        refiled_ids = [specimen_id for specimen_id in candidate_ids if specimen_id not in erased_ids]
        if not erased_ids and not refiled_ids:
            raise BloodfilmError(f"no film has the patient ID {patient_id!r}")
        _check_erasable(store, erased_ids, refiled_ids, patient_id)
        paths = _list_paths(store, erased_ids, refiled_ids)
        return ErasurePlan(
            patient_id,
            list(film_names),
            [_describe_film(store, specimen_id) for specimen_id in erased_ids],
            [_describe_film(store, specimen_id) for specimen_id in refiled_ids],
            sorted(path.relative_to(directory).as_posix() for path in paths if path.is_relative_to(directory)),
            sorted({str(path.parent) for path in paths if not path.is_relative_to(directory)}),
            sum(delivery.specimen in erased_ids for delivery in store.deliveries.list_pending()),
        )


def _list_former_names(store: Store, film: FilmToErase) -> list[str]:
    sql = "SELECT value FROM changes WHERE specimen = ? AND topic = ? AND field = 'patient_name'"
    names = [from_json(value, str) for (value,) in store.database.query(sql, film.id, Topic.DETAILS)]
    return [name for name in names if name != film.patient_name]


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\s,.^]+", name)


def _compile_pattern(terms: Iterable[list[str]]) -> re.Pattern[str]:
    """Match any of `terms` as whole words, with any punctuation between them. No terms match nothing."""
    alternatives = {r"[\W_]{1,3}".join(map(re.escape, words)) for words in terms if words}
    return re.compile(rf"(?<![^\W_])(?:{'|'.join(sorted(alternatives)) or '(?!)'})(?![^\W_])", re.IGNORECASE)


def _find_files(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Return the files whose relative path matches `pattern`, and the text files with a line that does."""
    paths = []
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        is_match = bool(pattern.search(path.relative_to(directory).as_posix()))
        # The reports are rendered from the store, which is searched instead.
        if not is_match and path.suffix.lower() in _TEXT_SUFFIXES and path.parent != directory / PAGES_DIRECTORY:
            with path.open(encoding="utf-8", errors="replace") as file:
                is_match = any(map(pattern.search, file))
        paths += [path] * is_match
    return paths


def erase_patient(store: Store, plan: ErasurePlan) -> list[str]:
    """Erase the films of `plan`, which cannot be undone. Raises BloodfilmError if they are no longer the patient's.

    Returns:
        The films and files that still have the patient's name or ID, such as a lab's own sheet. They are not changed.
    """
    directory = _get_directory(store)
    names = [film.patient_name for film in plan.films]
    names += [name for film in plan.refiled_films for name in _list_former_names(store, film)]
    identifiers = {plan.patient_id, *(value for film in plan.films for value in (film.patient_id, film.accession))}
    identifiers = {identifier.casefold() for identifier in identifiers if identifier}
    name_words = [_split_words(name) for name in names]
    word_pattern = _compile_pattern([word] for words in [identifiers, *name_words] for word in words if len(word) > 1)
    full_terms = [*name_words, *(words[1:] + words[:1] for words in name_words), *([word] for word in identifiers)]
    pattern = _compile_pattern(words for words in full_terms if len("".join(words)) >= _MIN_TERM_LENGTH)
    with lock_maintenance(directory), lock_output_directory(store), lock_delivery(store):
        old_reports = [
            path.relative_to(directory).as_posix() for path in _find_files(directory / BACKUP_DIRECTORY, pattern)
        ]
        # A report that is being written would otherwise appear after the list of files to delete was made.
        with lock_publishing(directory), store.database.transaction(write=True):
            current_plan = plan_erasure(store, plan.patient_id, plan.film_names)
            if (current_plan.films, current_plan.refiled_films) != (plan.films, plan.refiled_films):
                raise BloodfilmError("the patient's films have changed; look at them again, then erase")
            _erase_rows(store, current_plan, identifiers, word_pattern)
            record = ErasureRecord(get_current_time(), get_author(), len(plan.films), len(plan.refiled_films))
            store.database.set_meta(_LOG_KEY, [*list_erasures(store), record])
            unfinished_paths = store.database.get_meta(_UNFINISHED_KEY, list[bytes]) or []
            paths = map(os.fsencode, [*current_plan.deleted_paths, *old_reports])
            store.database.set_meta(_UNFINISHED_KEY, [*unfinished_paths, *paths])
        _delete_files_and_free_pages(store)
    owner_ids = erasure.find_mentions(store.database, pattern)
    films = [
        f"the film {store.specimens.get(id_).name}" if id_ else "the store's settings or logs" for id_ in owner_ids
    ]
    return [*sorted(films), *(str(path) for path in _find_files(directory, pattern))]


def _erase_rows(store: Store, plan: ErasurePlan, identifiers: set[str], word_pattern: re.Pattern[str]) -> None:
    erasure.delete_specimens(store.database, [film.id for film in plan.films])
    for film in plan.refiled_films:
        erasure.redact_history(store, film.id, identifiers, word_pattern)
        signatures = store.signatures.list_by_specimen(film.id)
        for delivery in store.deliveries.list_by_specimen(film.id):  # a redacted message must never be released
            report = signatures[delivery.version - 1 - delivery.is_retraction].report
            if report and report.details.patient_id == erasure.ERASED:
                store.deliveries.skip(delivery.id)
    for result in store.analyser_results.list_all():
        patient_id = result.details.patient_id.casefold()
        if patient_id in identifiers or (not patient_id and result.details.accession.casefold() in identifiers):
            store.analyser_results.delete(result.id)


def _delete_files_and_free_pages(store: Store) -> None:
    """The part of an erasure that follows its transaction. Each step can be repeated."""
    directory = _get_directory(store)
    if (names := store.database.get_meta(_UNFINISHED_KEY, list[bytes])) is None:
        return
    for relative_path in (Path(os.fsdecode(name)) for name in names):
        (directory / relative_path).unlink(missing_ok=True)
        with suppress(OSError):  # the directory is not empty
            for parent in relative_path.parents[:-1]:
                (directory / parent).rmdir()
    store.database.set_meta(_UNFINISHED_KEY, [])
    with lock_publishing(directory):
        update_calibrations(store)  # first, so that films under review move to a version without the patient
        store.calibrations.erase_versions_with_deleted_films()
    store.database.execute("VACUUM")
    store.published.set_tables_state("", ())
    publish(store)
    store.database.execute("DELETE FROM meta WHERE key = ?", _UNFINISHED_KEY)


def finish_erasure(store: Store) -> bool:
    """Complete an erasure that a crash or an error interrupted. Returns whether there was one."""
    if store.database.get_meta(_UNFINISHED_KEY, list[bytes]) is None:
        return False
    with lock_maintenance(_get_directory(store)):
        _delete_files_and_free_pages(store)
    return True
