"""The patient, sample and blood counts of a specimen, and comparisons between two such records."""

import re
import unicodedata
from dataclasses import dataclass, fields, replace
from datetime import date
from enum import StrEnum

_DAYS_PER_YEAR = 365.25
IDENTIFIER_FIELDS = ("patient_id", "patient_name", "accession", "birth_date")
COUNT_FIELDS = ("wbc", "rbc", "hb", "mcv", "plt")
FIELD_LABELS = {
    "patient_id": "Patient ID",
    "patient_name": "Patient name",
    "accession": "Accession",
    "collected": "Collection date",
    "birth_date": "Date of birth",
    "sex": "Sex",
    "wbc": "White count",
    "wbc_corrected": "Corrected for NRBC",
    "rbc": "Red count",
    "hb": "Haemoglobin",
    "mcv": "MCV",
    "plt": "Platelet count",
    "clinical_details": "Clinical details",
    "requester": "Requester",
    "ward": "Ward",
}


class Sex(StrEnum):
    UNKNOWN = ""
    FEMALE = "female"
    MALE = "male"
    OTHER = "other"


@dataclass(frozen=True)
class Details:
    """An unknown value is empty or None."""

    patient_id: str = ""
    patient_name: str = ""
    accession: str = ""
    collected: str = ""  # an ISO date, or date and time
    birth_date: str = ""  # an ISO date
    sex: Sex = Sex.UNKNOWN
    wbc: float | None = None  # the analyser's white count, in 10^9/L
    wbc_corrected: bool | None = None  # whether `wbc` already excludes erythroblasts
    rbc: float | None = None  # in 10^12/L
    hb: float | None = None  # in g/L
    mcv: float | None = None  # in fL
    plt: float | None = None  # in 10^9/L
    clinical_details: str = ""
    requester: str = ""
    ward: str = ""
    wbc_without_unit: float | None = None  # a migrated white count of unknown unit; `wbc` is None while it is set

    @property
    def age_years(self) -> float | None:
        """The age on the collection date, or today if that date is unknown."""
        if not self.birth_date:
            return None
        day = date.fromisoformat(self.collected[:10]) if self.collected else date.today()
        return (day - date.fromisoformat(self.birth_date)).days / _DAYS_PER_YEAR

    def get_known_values(self) -> dict[str, object]:
        """Return the non-empty fields by name."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) not in ("", None)}

    def merge(self, newer: Details) -> Details:
        """Return these details with each non-empty field of `newer` substituted."""
        known = newer.get_known_values()
        if newer.wbc is not None:
            known["wbc_without_unit"] = None
            if newer.wbc != self.wbc:
                known["wbc_corrected"] = newer.wbc_corrected
        return replace(self, **known)

    def compare_fields(self, other: Details, names: tuple[str, ...]) -> dict[str, bool]:
        """Return, for each of `names` that is set in both records, whether its values are equivalent."""
        values, other_values = self.get_known_values(), other.get_known_values()
        return {
            name: _are_equivalent(name, values[name], other_values[name])
            for name in names
            if name in values and name in other_values
        }

    def list_conflicts(self, other: Details, names: tuple[str, ...] = IDENTIFIER_FIELDS) -> list[str]:
        """Return those of `names` that are set in both records and differ."""
        return [name for name, is_equal in self.compare_fields(other, names).items() if not is_equal]

    def list_matches(self, other: Details, names: tuple[str, ...]) -> list[str]:
        """Return those of `names` that are set in both records and agree."""
        return [name for name, is_equal in self.compare_fields(other, names).items() if is_equal]


def _are_equivalent(name: str, first: object, second: object) -> bool:
    """Letter case and the word order of a name are ignored. A date equals any time on that date."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return first == second
    first, second = (unicodedata.normalize("NFKC", text).casefold() for text in (first, second))
    if name == "patient_name":
        return sorted(re.split(r"[\s,.^]+", first.strip(",.^"))) == sorted(re.split(r"[\s,.^]+", second.strip(",.^")))
    if name == "collected":
        length = min(len(first), len(second), len("2024-03-25T14:30"))
        return first[:length] == second[:length]
    return first == second
