"""Referrals, second signatures and telephone calls. Each is an event of the film's history."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from bloodfilm.domain.accounts import Account, Action, Event, Role
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.counts import Flag, FlagLevel
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.domain.priority import URGENT_CODES
from bloodfilm.domain.vocabulary import format_label, validate_name
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import signing
from bloodfilm.store.store import Store

MAX_TEXT_LENGTH = 2000
MAX_CLOCK_SKEW = timedelta(minutes=5)
REFERRAL_ACTIONS = (Action.REFERRED, Action.ANSWERED, Action.REFERRAL_WITHDRAWN)
FIRST_SIGNATURE_ACTIONS = (Action.FIRST_SIGNED, Action.SIGNED, Action.AMENDMENT_DISCARDED)
_FLAG_CODES_KEY = "second_signature_flag_codes"
# The alerts that none of the lab's count rules governs.
_ALERT_LABELS = {
    "blasts": "Blasts",
    "possible_apl": "Possible APL",
    "abnormal_population": "Abnormal population",
    "possible_lymphoid_neoplasm": "Possible lymphoid neoplasm",
    "possible_microangiopathy": "Possible microangiopathy",
    "schistocytes": "Schistocytes",
    "graded_sickle_cell": "Sickle cells",
    "parasites_confirmed": "Parasites, confirmed",
    "parasites_suspected": "Parasites, suspected",
    "platelets_low": "Platelets look low",
    "fragments_to_review": "Fragments to review",
    "poor_film": "Poor film",
}


@dataclass(frozen=True)
class Consultation:
    referral_events: list[Event]  # the latest referral, unless it was withdrawn, and its answer if it has one
    calls: list[Event]
    flags_to_countersign: list[Flag]
    first_signature: Event | None


def _validate_text(text: str, label: str) -> str:
    if not (text := text.strip()) or len(text) > MAX_TEXT_LENGTH:
        raise BloodfilmError(f"the {label} must have 1 to {MAX_TEXT_LENGTH:,} characters")
    return text


def _find_unresolved(store: Store, specimen_id: str, actions: tuple[Action, ...]) -> Event | None:
    """Return the latest event of `actions` if it is of the first one, which the others resolve."""
    events = store.events.list_by_specimen(specimen_id, *actions)
    return events[-1] if events and events[-1].action is actions[0] else None


def find_open_referral(store: Store, specimen_id: str) -> Event | None:
    return _find_unresolved(store, specimen_id, REFERRAL_ACTIONS)


def check_not_referred(store: Store, specimen_id: str) -> None:
    """Raise BloodfilmError if removing the specimen would drop an unanswered question from the list."""
    if find_open_referral(store, specimen_id):
        name = store.specimens.get(specimen_id).name
        raise BloodfilmError(f"{name} is referred to a haematologist; withdraw the referral first")


def refer_specimen(store: Store, specimen_id: str, question: str) -> None:
    question = _validate_text(question, "question")
    with store.database.transaction(write=True):
        store.specimens.get_active(specimen_id)
        if (referral := find_open_referral(store, specimen_id)) is None:
            store.events.add(specimen_id, Action.REFERRED, question)
        elif referral.detail != question:
            raise BloodfilmError(f"{referral.author} has referred this film already")


def close_referral(store: Store, specimen_id: str, referral_id: int, answer: str | None) -> None:
    """Answer the referral with the event id `referral_id`, or withdraw it if `answer` is None."""
    with store.database.transaction(write=True):
        referral = find_open_referral(store, specimen_id)
        if referral is None or referral.id != referral_id:
            raise StaleEditError("that referral has just been answered or withdrawn")
        if answer is None:
            store.events.add(specimen_id, Action.REFERRAL_WITHDRAWN)
        else:
            store.events.add(specimen_id, Action.ANSWERED, _validate_text(answer, "answer"))


def record_call(store: Store, specimen_id: str, recipient: str, message: str, called_at: datetime) -> None:
    """Record a telephone call. `called_at` has a time zone. A repeated request records nothing."""
    if called_at > datetime.now(UTC) + MAX_CLOCK_SKEW:
        raise BloodfilmError("the time of the call is in the future")
    detail = f"{validate_name(recipient)}: {_validate_text(message, 'message')}"
    reference = called_at.isoformat(timespec="seconds")
    with store.database.transaction(write=True):
        calls = store.events.list_by_specimen(store.specimens.get_active(specimen_id).id, Action.TELEPHONED)
        if not any((call.detail, call.reference) == (detail, reference) for call in calls):
            store.events.add(specimen_id, Action.TELEPHONED, detail, reference=reference)


def list_alert_labels(store: Store) -> dict[str, str]:
    """Return the label of each flag that can be chosen for a second signature, by code."""
    codes = [*_ALERT_LABELS, *URGENT_CODES, *get_second_signature_codes(store)]
    for rule in store.lab.get_counting().active_rules:
        sides = [is_high for is_high, limit in ((True, rule.above), (False, rule.below)) if limit is not None]
        if rule.enabled and rule.level is not FlagLevel.NOTE:
            codes += map(rule.get_flag_code, sides)
    return {code: _ALERT_LABELS.get(code) or format_label(code) for code in codes}


def get_second_signature_codes(store: Store) -> list[str]:
    return store.database.get_meta(_FLAG_CODES_KEY, list[str]) or []


def set_second_signature_codes(store: Store, flag_codes: Iterable[str]) -> None:
    store.database.set_meta(_FLAG_CODES_KEY, sorted(set(flag_codes)))


def list_flags_to_countersign(store: Store, conclusion: Conclusion) -> list[Flag]:
    """Return the flags that need a second signature. The signed version's count too: amending may retract them."""
    if conclusion.signature:
        return []
    reports = [signature.report for signature in conclusion.signatures[-1:] if signature.report] + [conclusion.report]
    flag_codes = get_second_signature_codes(store)
    flags = [flag for report in reports for flag in (*report.flags, *report.rejected_flags)]  # a rejection needs it too
    return list({flag.code: flag for flag in flags if flag.code in flag_codes}.values())


def find_first_signature(store: Store, conclusion: Conclusion) -> Event | None:
    """Return the first signature that awaits a second one. Any change to the report voids it."""
    event = _find_unresolved(store, conclusion.specimen.id, FIRST_SIGNATURE_ACTIONS)
    return event if event and event.reference == conclusion.token else None


def load_consultation(store: Store, conclusion: Conclusion) -> Consultation:
    specimen_id = conclusion.specimen.id
    events = store.events.list_by_specimen(specimen_id, *REFERRAL_ACTIONS)
    event_count = {Action.REFERRED: 1, Action.ANSWERED: 2}.get(events[-1].action, 0) if events else 0
    flags = list_flags_to_countersign(store, conclusion)
    return Consultation(
        referral_events=events[len(events) - event_count :],
        calls=store.events.list_by_specimen(specimen_id, Action.TELEPHONED),
        flags_to_countersign=flags,
        first_signature=find_first_signature(store, conclusion) if flags else None,
    )


def sign_as(store: Store, specimen_id: str, account: Account, token: str) -> None:
    """Sign as `account`. A report that needs two signatures is sealed by the second, and carries both names."""
    with store.database.transaction(write=True):
        conclusion = conclude(store, store.specimens.get_active(specimen_id).id)
        name = account.name
        if token == conclusion.token and conclusion.signature and name in conclusion.signature.signers:
            return  # a repeated request
        if token == conclusion.token and list_flags_to_countersign(store, conclusion):
            first = find_first_signature(store, conclusion)
            if first is None:
                if obstacles := signing.list_obstacles(store, conclusion):
                    raise BloodfilmError(obstacles[0].text)
                store.events.add(specimen_id, Action.FIRST_SIGNED, author=name, reference=token)
                return
            if first.author == name:
                raise BloodfilmError("you have signed already; the second signature must be another person's")
            roles = [other.role for other in store.accounts.list_all() if other.name in (first.author, name)]
            if Role.HAEMATOLOGIST not in roles:
                raise BloodfilmError("one of the two signatures must be a haematologist's")
            name = f"{first.author} and {name}"
        signing.sign_specimen(store, specimen_id, name, token)
