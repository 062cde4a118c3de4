"""Comparing details between specimens: conflicting identifiers, and a patient's other films."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from bloodfilm.domain.details import COUNT_FIELDS, FIELD_LABELS, IDENTIFIER_FIELDS, Details
from bloodfilm.store.shared_images import load_details
from bloodfilm.store.store import Store

PERSON_FIELDS = ("patient_id", "patient_name", "birth_date", "sex")
PROTECTED_FIELDS = (*IDENTIFIER_FIELDS, "sex", "collected")  # no sheet or option replaces these
DISTINCTIVE_FIELDS = ("patient_id", "patient_name", "accession")  # a birth date is often a shared placeholder
MAX_REPORTED_CONFLICTS = 3


@dataclass(frozen=True)
class OtherFilm:
    specimen_id: str
    date: str  # of collection, or else of creation
    conflicts: list[str]  # the labels of the fields in which its patient differs


class DetailsIndex:
    """The details of specimens, indexed by accession and by patient ID."""

    def __init__(self, store: Store, specimen_ids: Collection[str] | None = None) -> None:
        """Index `specimen_ids`, or else all specimens."""
        self._store = store
        self.details: dict[str, Details] = {}  # by specimen id, in order of creation
        self._specimen_ids: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for specimen_id, details in load_details(store, specimen_ids).items():
            self.set_details(specimen_id, details)

    @classmethod
    def load_related(cls, store: Store, details: Details) -> DetailsIndex:
        """Index only the specimens that may have the accession or the patient ID of `details`."""
        matches = [
            store.edits.find_specimens_with_identifier(field, value)
            for field in ("accession", "patient_id")
            if (value := getattr(details, field))
        ]
        return cls(store, set().union(*matches))

    def set_details(self, specimen_id: str, details: Details) -> None:
        self.details[specimen_id] = details
        for field in ("accession", "patient_id"):
            if value := getattr(details, field):
                self._specimen_ids[field, value.casefold()][specimen_id] = None

    def find_specimens(self, field: str, value: str) -> list[str]:
        return list(self._specimen_ids.get((field, value.casefold()), ()))

    def find_conflicts(self, specimen_id: str, details: Details) -> list[str]:
        conflicts: dict[str, str] = {}  # by the difference, so that a patient's many films give one sentence
        for field in ("accession", "patient_id"):
            for other_id in reversed(self.find_specimens(field, value := getattr(details, field))):
                other = self.details[other_id]
                if other_id != specimen_id and (differing := details.list_conflicts(other, PERSON_FIELDS)):
                    name = self._store.specimens.get(other_id).name
                    difference = describe_differences(other, details, differing)
                    conflicts.setdefault(
                        difference, f"{FIELD_LABELS[field]} {value} is also on {name}, with {difference}"
                    )
        return list(conflicts.values())[:MAX_REPORTED_CONFLICTS]


def describe_differences(stored: Details, incoming: Details, fields: Iterable[str]) -> str:
    """Return text such as `Patient ID 17 (not 18)`."""
    return " and ".join(
        f"{FIELD_LABELS[field]} {getattr(stored, field)} (not {getattr(incoming, field)})" for field in fields
    )


def is_other_sample(stored: Details, incoming: Details) -> bool:
    """Return whether two records differ in a value, or both identify a sample and have no value in common."""
    evidence_fields = (*DISTINCTIVE_FIELDS, *COUNT_FIELDS)
    if stored.list_conflicts(incoming, (*PROTECTED_FIELDS, *COUNT_FIELDS)):
        return True
    has_evidence = all(
        details.get_known_values().keys() & {*evidence_fields, "wbc_without_unit"} for details in (stored, incoming)
    )
    return has_evidence and not stored.list_matches(incoming, evidence_fields)


def find_conflicts(store: Store, specimen_id: str, details: Details) -> list[str]:
    """Return a sentence for each other specimen that has the accession or patient ID of `details` for another person.

    Args:
        store: The specimens to compare with.
        specimen_id: The specimen that `details` are for, or "" for a new one.
        details: The stored or proposed details.
    """
    return DetailsIndex.load_related(store, details).find_conflicts(specimen_id, details)


def list_other_films(store: Store, specimen_id: str) -> list[OtherFilm]:
    """Return every other specimen with the same patient ID, newest first, including those whose details conflict."""
    details = store.edits.get_details(specimen_id)
    if not details.patient_id:
        return []
    index = DetailsIndex.load_related(store, details)
    films = [
        OtherFilm(
            other_id,
            index.details[other_id].collected or store.specimens.get(other_id).created,
            [FIELD_LABELS[field] for field in details.list_conflicts(index.details[other_id], PERSON_FIELDS)],
        )
        for other_id in reversed(index.find_specimens("patient_id", details.patient_id))
        if other_id != specimen_id
    ]
    return sorted(films, key=lambda film: film.date, reverse=True)
