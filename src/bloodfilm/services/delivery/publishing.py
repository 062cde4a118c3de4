"""Writing the reports and tables of an output directory. Only changed specimens are concluded and written again."""

import hashlib
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock

from bloodfilm.domain.conclusion import Conclusion, Summary
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.version import __version__
from bloodfilm.io import output
from bloodfilm.io.manifest import STORE_NAME, OutputJob
from bloodfilm.reporting import tables
from bloodfilm.services.conclusion.specimen import conclude, conclude_result
from bloodfilm.services.review.calibration import update_calibrations
from bloodfilm.services.review.signing import load_signed_page
from bloodfilm.store.database import to_json
from bloodfilm.store.store import Store

REPORT_NAME = "report.html"
PAGES_DIRECTORY = "specimens"
BACKUP_DIRECTORY = "before-upgrade"
BATCH_SIZE = 50  # specimens; bounds the memory, and the work that a kill loses
_OUTPUT_FILES = (REPORT_NAME, *tables.TABLE_NAMES)
_log = logging.getLogger(__name__)


def get_page_name(specimen_id: str, version: int | None = None) -> str:
    """Return the relative path of a specimen's report, or of its signed `version`."""
    return f"{PAGES_DIRECTORY}/{specimen_id}" + (f"-v{version}.html" if version else ".html")


def _create_job(store: Store) -> OutputJob:
    return OutputJob("analysis", store.identity)


def _back_up_old_files(store: Store, output_directory: Path) -> None:
    """Format 1 had no manifest, so these files may contain a user's changes."""
    if not store.published.has_old_files():
        return
    pages = [path for path in (output_directory / PAGES_DIRECTORY).glob("*.html") if path.stem.isdecimal()]
    for path in [*(output_directory / name for name in _OUTPUT_FILES), *pages]:
        target = output_directory / BACKUP_DIRECTORY / path.relative_to(output_directory)
        if path.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    store.published.set_has_old_files(False)


def open_output(output_directory: Path) -> Store:
    """Open or create the store of an output directory. Raises before any work if a user's file would be replaced."""
    if not (output_directory / STORE_NAME).exists():
        output.check_writable(output_directory, OutputJob("analysis"), _OUTPUT_FILES)
    output_directory.mkdir(parents=True, exist_ok=True)
    store = Store(output_directory, create=True)
    _back_up_old_files(store, output_directory)
    output.check_writable(output_directory, _create_job(store), _OUTPUT_FILES)
    return store


def compute_stamps(store: Store, specimen_ids: Collection[str] | None = None) -> dict[str, str]:
    """Return a string for each active specimen, or each of `specimen_ids`, that changes with anything displayed."""
    with store.database.transaction():
        draft_stamp = f"{store.lab.get_rules_revision()} {store.lab.get_profile().name}"
        return store.specimens.get_stamps(f" {__version__} ", f" {__version__} {draft_stamp}", specimen_ids)


def _compute_ordered_stamps(store: Store) -> dict[str, str]:
    """Return the stamps of all active specimens, in natural order of name."""
    with store.database.transaction():
        stamps = compute_stamps(store)
        return {specimen_id: stamps[specimen_id] for specimen_id in store.specimens.list_active_ids()}


def load_summary(store: Store, specimen_id: str, stamp: str) -> Summary:
    """Return a specimen's working summary, from the cache if that has `stamp`."""
    summary = store.published.find_summary(specimen_id, stamp)
    return summary if summary and not summary.is_amending else conclude(store, specimen_id).summary


def list_summaries(store: Store, specimen_ids: Collection[str] | None = None) -> list[Summary]:
    """Return the working summaries of the active specimens, or of those in `specimen_ids`, in natural order."""
    stamps = _compute_ordered_stamps(store)
    selected_ids = stamps.keys() if specimen_ids is None else set(specimen_ids)
    return [load_summary(store, id_, stamp) for id_, stamp in stamps.items() if id_ in selected_ids]


def render_page(store: Store, conclusion: Conclusion, versions_directory: str | None = None) -> str:
    """Return a specimen's report as HTML, which is the stored page if `conclusion` is signed."""
    from bloodfilm.reporting.report import render_report

    stored_page = load_signed_page(store, conclusion, conclusion.signature) if conclusion.signature else None
    return stored_page or render_report(conclusion, store.thumbnails, store.lab.get_profile().name, versions_directory)


def _iter_pages(store: Store, conclusion: Conclusion, is_single: bool) -> Iterator[tuple[str, str]]:
    specimen_id = conclusion.specimen.id
    page = render_page(store, conclusion, ".")
    yield get_page_name(specimen_id), page
    for signature in conclusion.signatures:
        if signed := load_signed_page(store, conclusion, signature):
            yield get_page_name(specimen_id, signature.version), signed
    if is_single:
        yield REPORT_NAME, render_page(store, conclusion, PAGES_DIRECTORY) if conclusion.signatures else page


def _publish_specimens(store: Store, output_directory: Path, stamps: dict[str, str], is_single: bool) -> None:
    entries = []
    with output.open_transaction(output_directory, _create_job(store), is_complete=False) as files:
        for specimen_id, stamp in stamps.items():
            conclusion = conclude_result(store, specimen_id)
            for name, page in _iter_pages(store, conclusion, is_single):
                files.stage_path(name).write_text(page, encoding="utf-8")
            entries.append((conclusion.summary, stamp, tables.build_fragments(conclusion)))
    with store.database.transaction(write=True):
        for summary, stamp, fragments in entries:
            store.published.put(summary, stamp, fragments)


def _publish_tables(store: Store, output_directory: Path, stamps: dict[str, str], removed_ids: set[str]) -> None:
    from bloodfilm.reporting.report import render_index

    # One query for each specimen, since a long read would block the app's writes.
    ordered_summaries = [summary for entry in stamps.items() if (summary := store.published.find_summary(*entry))]
    with output.open_transaction(output_directory, _create_job(store), is_complete=False) as files:
        for name in tables.JOINED_TABLES:
            fragments = [store.published.load_rows(name, specimen_id) for specimen_id in stamps]
            tables.join_fragments(files.stage_path(name), [fragment for fragment in fragments if fragment])
        tables.append_unreached(files.stage_path(tables.IMAGES), store.files.get_unreachable_paths())
        tables.write_summary(files.stage_path(tables.SUMMARY), ordered_summaries)
        if len(ordered_summaries) != 1:
            files.stage_path(REPORT_NAME).write_text(
                render_index(ordered_summaries, store.lab.get_profile().name), encoding="utf-8"
            )
        for specimen_id in removed_ids:  # their signed versions stay
            files.remove(get_page_name(specimen_id))


def lock_publishing(output_directory: Path) -> BaseFileLock:
    """Return the lock that is held while publishing. Without it, an older state could be written last."""
    return FileLock(output_directory / ".publish.lock")


def publish(store: Store) -> None:
    """Bring the reports, and then the tables, of the store's folder up to date. It is quick if nothing has changed.

    Example:
        correct(store, specimen.id, changes)
        publish(store)
    """
    if (output_directory := store.directory) is None:
        raise BloodfilmError("this analysis has no folder; save it first")
    with lock_publishing(output_directory):
        _back_up_old_files(store, output_directory)
        update_calibrations(store)  # every change of a signed film is published, and the drafts below depend on it
        stamps = _compute_ordered_stamps(store)
        published = store.published.get_stamps()
        state = hashlib.sha256(to_json([stamps, store.files.get_unreachable_paths()]).encode()).hexdigest()
        is_outdated = state != store.published.get_tables_state() or not all(
            (output_directory / name).exists() for name in _OUTPUT_FILES
        )
        is_single = len(stamps) == 1
        pages = {path.stem for path in (output_directory / PAGES_DIRECTORY).glob("*.html")}
        stale = [
            specimen_id
            for specimen_id in stamps
            if stamps[specimen_id] != published.get(specimen_id)
            or specimen_id not in pages
            or (is_single and is_outdated)
        ]
        _log.info("Writing the reports of %d of %d specimens", len(stale), len(stamps))
        for start in range(0, len(stale), BATCH_SIZE):
            _publish_specimens(
                store,
                output_directory,
                {specimen_id: stamps[specimen_id] for specimen_id in stale[start : start + BATCH_SIZE]},
                is_single,
            )
        if is_outdated:
            removed_ids = published.keys() - stamps.keys()
            _publish_tables(store, output_directory, stamps, removed_ids)
            store.published.set_tables_state(state, removed_ids)
