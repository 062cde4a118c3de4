"""Signing, which seals a specimen, and amendments, which are the only way to change a sealed one."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError
from bloodfilm.domain.report import Signature
from bloodfilm.domain.specimen import Status
from bloodfilm.domain.vocabulary import validate_name
from bloodfilm.interchange.clinical.message import needs_retraction
from bloodfilm.services.conclusion.specimen import conclude, conclude_result
from bloodfilm.store.database import get_current_time
from bloodfilm.store.files import FileState
from bloodfilm.store.shared_images import touch_with_partners
from bloodfilm.store.snapshots import save_snapshot
from bloodfilm.store.store import Store
from bloodfilm.white_cells.blasts import find_undecided_blasts
from bloodfilm.white_cells.flags import format_count

MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class Obstacle:
    """A condition that blocks signing."""

    code: str
    text: str


def list_undecided_blasts(conclusion: Conclusion) -> list[str]:
    """Return the ids of the counted possible blasts that no person has typed."""
    cells = conclusion.cells.counted
    return cells["cell_id"][find_undecided_blasts(cells)].tolist()


def list_unviewed_cells(store: Store, conclusion: Conclusion) -> list[str]:
    """Return the ids of the counted cells of which no detection was displayed."""
    cells = conclusion.cells
    counted_ids = np.where(cells["duplicate_of"] == "", cells["cell_id"], cells["duplicate_of"])
    viewed_ids = store.edits.list_viewed_cells(conclusion.specimen.id)
    viewed_counted_ids = {
        counted for cell_id, counted in zip(cells["cell_id"], counted_ids, strict=True) if cell_id in viewed_ids
    }
    return [cell_id for cell_id in cells.counted["cell_id"] if cell_id not in viewed_counted_ids]


def list_obstacles(store: Store, conclusion: Conclusion) -> list[Obstacle]:
    """Return every condition that blocks signing `conclusion`."""
    if conclusion.signature:
        return []
    specimen_id = conclusion.specimen.id
    pending_count = sum(file.state is FileState.PENDING for file in store.files.list_for_specimen(specimen_id))
    missing_count = len(store.files.list_missing(specimen_id))
    undecided_count = len(list_undecided_blasts(conclusion))
    unviewed_count = len(list_unviewed_cells(store, conclusion))
    partners = ", ".join(conclusion.mixed_with)
    report = conclusion.report
    suspect_count = report.red.parasites.suspects if report.red else 0
    flag_count = sum(not review.decision for review in report.flag_reviews)
    is_identified = report.details.patient_id or report.details.patient_name or report.details.accession
    checks = (
        (not any(image.id for image in conclusion.images), "no_image", "the specimen has no analysed image"),
        (
            missing_count,
            "files_missing",
            f"{format_count(missing_count, 'photo')} never arrived, and must be added or dismissed",
        ),
        (pending_count, "files_waiting", f"{format_count(pending_count, 'file')} must be analysed first"),
        (partners, "shared_photo", f"a photo is also under {partners}; say which film it belongs to first"),
        (
            undecided_count,
            "undecided_blasts",
            f"{format_count(undecided_count, 'possible blast')} must be decided first",
        ),
        (unviewed_count, "unseen_cells", f"{format_count(unviewed_count, 'cell')} must be looked at first"),
        (
            suspect_count,
            "undecided_parasites",
            f"{format_count(suspect_count, 'parasite suspect')} must be confirmed or rejected first",
        ),
        (
            flag_count,
            "undecided_flags",
            f"{format_count(flag_count, 'urgent flag')} must be accepted or rejected first",
        ),
        (
            not (is_identified or report.purpose or conclusion.specimen.drawn),
            "no_patient",
            "enter a patient or an accession, or mark the film as for research or teaching",
        ),
    )
    return [Obstacle(code, text) for applies, code, text in checks if applies]


def load_signed_page(store: Store, conclusion: Conclusion, signature: Signature) -> str | None:
    """Return a signed version's HTML, rendering it on first use. Returns None if `signature` has no report."""
    specimen = conclusion.specimen
    page = store.signatures.load_page(specimen.id, signature.version)
    if page is None and signature.report:
        from bloodfilm.reporting.report import render_report

        signatures = conclusion.signatures[: signature.version]
        signed_conclusion = replace(
            conclusion, status=Status.SIGNED, report=signature.report, signatures=signatures, amendment=None
        )
        page = render_report(signed_conclusion, store.thumbnails, store.lab.get_profile().name)
        store.signatures.set_page(specimen.id, signature.version, page)
    return page


def _get_utc_offset_s(time: str) -> int:
    """Return the local time zone's offset at the ISO time `time`."""
    offset = datetime.fromisoformat(time).astimezone().utcoffset()
    return int(offset.total_seconds()) if offset else 0


def _enqueue_messages(store: Store, specimen_id: str, signatures: list[Signature]) -> None:
    """Queue the last of `signatures`. A film for research or teaching is sent only to correct a patient's result."""
    *earlier_signatures, signature = signatures
    was_reported = any(not (earlier.report and earlier.report.purpose) for earlier in earlier_signatures)
    if was_reported or not (signature.report and signature.report.purpose):
        has_retraction = was_reported and needs_retraction(earlier_signatures[-1], signature)
        store.deliveries.enqueue(specimen_id, signature.version, has_retraction)


def sign_specimen(store: Store, specimen_id: str, name: str, token: str) -> Signature:
    """Sign a specimen's report, store its snapshot, and seal it. A repeated call returns the same signature.

    Args:
        store: The store that contains the specimen.
        specimen_id: The specimen's id.
        name: The signer's name.
        token: The token of the conclusion that was displayed to the signer.

    Example:
        sign(store, specimen.id, "A. Reviewer", conclusion.token)
    """
    name = validate_name(name)
    with store.database.transaction(write=True):
        store.specimens.get_active(specimen_id)
        conclusion = conclude(store, specimen_id)
        if token != conclusion.token:
            raise BloodfilmError("the specimen has changed in another tab or run; look again, then sign")
        if conclusion.signature:
            if conclusion.signature.name != name:
                raise SealedSpecimenError(conclusion.specimen.name)
            return conclusion.signature
        if obstacles := list_obstacles(store, conclusion):
            raise BloodfilmError(obstacles[0].text)
        time = get_current_time()
        signature = Signature(
            version=len(conclusion.signatures) + 1,
            name=name,
            time=time,
            report=conclusion.report,
            reason=conclusion.amendment.reason if conclusion.amendment else "",
            last_edit=store.edits.get_latest_id(),
            utc_offsets=(_get_utc_offset_s(time), _get_utc_offset_s(conclusion.report.details.collected or time)),
        )
        store.signatures.add(specimen_id, signature, token)
        _enqueue_messages(store, specimen_id, [*conclusion.signatures, signature])
        save_snapshot(store.database, conclusion, signature.version, store.lab.get_counting())
        load_signed_page(store, replace(conclusion, signatures=[*conclusion.signatures, signature]), signature)
        return signature


def open_amendment(store: Store, specimen_id: str, reason: str, author: str = "") -> None:
    """Unseal a specimen. Its signed version stays the result until the next signature. No-op unless it is sealed."""
    if not (reason := " ".join(reason.split())) or len(reason) > MAX_REASON_LENGTH:
        raise BloodfilmError(f"an amendment needs a reason, of up to {MAX_REASON_LENGTH} characters")
    with store.database.transaction(write=True):
        if store.specimens.get_active(specimen_id).sealed:
            conclude_result(store, specimen_id)  # completes a migrated snapshot before its inputs can change
            store.signatures.open_amendment(specimen_id, reason, author)


def discard_amendment(store: Store, specimen_id: str, author: str = "") -> None:
    """Revert a specimen to its signed version, and seal it. No-op unless an amendment is open."""
    with store.database.transaction(write=True):
        specimen = store.specimens.get_active(specimen_id)
        if store.signatures.get_amendment(specimen_id) is None:
            return
        signed = conclude_result(store, specimen_id)
        if signed.signature is None:
            raise BloodfilmError(f"the signed version of {specimen.name} was not kept; review it and sign it again")
        excluded_states = (FileState.ELSEWHERE, FileState.REASSIGNED)
        file_ids = {file.id for file in store.files.list_for_specimen(specimen_id) if file.state not in excluded_states}
        if (
            not {image.file for image in signed.images if image.id}
            <= file_ids
            <= {image.file for image in signed.images}
        ):
            raise BloodfilmError(
                f"{specimen.name} has gained or lost photos since it was signed; undo that or split the new ones off, "
                "or else sign the amendment"
            )
        store.observations.restore_signed_images(specimen_id, signed.images)
        store.specimens.save(signed.specimen)
        store.files.dismiss_missing(specimen_id, store.files.list_missing(specimen_id))
        edit_id = store.edits.revert(specimen_id, signed.signature.last_edit, EditContext(author=author))
        store.signatures.discard_amendment(specimen_id, edit_id)
        touch_with_partners(store, specimen_id)
