"""Routes for referrals, second signatures and telephone calls."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import msgspec

from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Action, Event, Permission
from bloodfilm.domain.counts import Flag
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.services.staff import consultation

routes = Routes()


@dataclass(frozen=True)
class ReferralRow:
    event: Event  # an open referral or a first signature
    name: str
    patient_name: str
    patient_id: str
    flags: list[Flag]
    is_void: bool  # the report has changed since the first signature


@dataclass(frozen=True)
class SecondSignatureSettings:
    flag_codes: list[str]
    labels: dict[str, str]  # by code, of the flags that can be chosen


def _list_waiting_events(workspace: Workspace) -> list[Event]:
    referrals = workspace.store.events.list_unresolved(*consultation.REFERRAL_ACTIONS)
    first_signatures = workspace.store.events.list_unresolved(*consultation.FIRST_SIGNATURE_ACTIONS)
    return sorted(referrals + first_signatures, key=lambda event: event.id)


@routes.get
def count_referrals(workspace: Workspace) -> int:
    return len(_list_waiting_events(workspace))


@routes.get
def list_referrals(workspace: Workspace) -> list[ReferralRow]:
    """Return what waits for a haematologist, oldest first."""
    events = _list_waiting_events(workspace)
    summaries = {summary.id: summary for summary in workspace.iter_summaries([event.specimen_id for event in events])}
    rows = []
    for event in events:
        if summary := summaries.get(event.specimen_id):
            is_void = (
                event.action is Action.FIRST_SIGNED and event.reference != workspace.load_conclusion(summary.id).token
            )
            details = summary.report.details
            rows.append(
                ReferralRow(
                    event, summary.name, details.patient_name, details.patient_id, summary.report.flags, is_void
                )
            )
    return rows


@routes.post
def refer_specimen(workspace: Workspace, specimen: str, question: str) -> None:
    consultation.refer_specimen(workspace.store, specimen, question)


@routes.post
@require(Permission.CONSULT)
def answer_referral(workspace: Workspace, specimen: str, referral_id: int, answer: str) -> None:
    consultation.close_referral(workspace.store, specimen, referral_id, answer)


@routes.post
def withdraw_referral(workspace: Workspace, specimen: str, referral_id: int) -> None:
    consultation.close_referral(workspace.store, specimen, referral_id, None)


@routes.post
def record_call(
    workspace: Workspace,
    specimen: str,
    recipient: str,
    message: str,
    called_at: Annotated[datetime, msgspec.Meta(tz=True)],
) -> None:
    consultation.record_call(workspace.store, specimen, recipient, message, called_at.astimezone())


@routes.get
@require(Permission.ADMINISTER)
def get_second_signature_settings(workspace: Workspace) -> SecondSignatureSettings:
    flag_codes = consultation.get_second_signature_codes(workspace.store)
    return SecondSignatureSettings(flag_codes, consultation.list_alert_labels(workspace.store))


@routes.post
@require(Permission.ADMINISTER)
def set_second_signature_codes(workspace: Workspace, flag_codes: list[str], base: list[str]) -> None:
    """Replace the codes, unless they differ from `base`, which is what the form was opened with."""
    with workspace.store.database.transaction(write=True):
        settings = get_second_signature_settings(workspace)
        if settings.flag_codes != sorted(base):
            raise StaleEditError("not saved: these flags were changed elsewhere. Reload the page to see them.")
        if unknown_codes := set(flag_codes) - settings.labels.keys():
            raise BloodfilmError(f"there is no flag with the code {min(unknown_codes)[:60]!r}")
        consultation.set_second_signature_codes(workspace.store, flag_codes)
