"""Parsing and validation of one specimen's details (patient, accession, dates and blood counts)."""

import re
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, timedelta, timezone
from functools import partial
from typing import Any

from bloodfilm.domain.details import COUNT_FIELDS, FIELD_LABELS, Details, Sex
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import validate_name
from bloodfilm.io.tables import blood_counts, values
from bloodfilm.io.tables.blood_counts import normalize_token
from bloodfilm.io.tables.reader import is_missing

MAX_TEXT_LENGTH = 200
MAX_CLINICAL_DETAILS_LENGTH = 2000
_EARLIEST_TIME_ZONE = timezone(timedelta(hours=14))  # the lab's date may be ahead of this computer's
SPECIMEN_HEADINGS = (
    *("specimenid", "specimenname", "specimenno", "specimennumber", "sample", "sampleid", "samplename"),
    *("sampleno", "samplenumber", "film", "filmid", "slide", "slideid", "folder"),
)
_SEXES = {
    **dict.fromkeys(("f", "female", "w", "woman"), Sex.FEMALE),
    **dict.fromkeys(("m", "male", "man"), Sex.MALE),
    **dict.fromkeys(("u", "unknown", "notknown"), Sex.UNKNOWN),
    **dict.fromkeys(("o", "other", "x", "d", "diverse"), Sex.OTHER),
}
BOOLEAN_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "t", "1", "1.0", "x", "corrected"), True),
    **dict.fromkeys(("no", "n", "false", "f", "0", "0.0", "uncorrected"), False),
}


class DetailsError(BloodfilmError):
    """One field is invalid. If it only lacks a unit, `units` has the choices."""

    def __init__(self, field: str, reason: str, units: tuple[str, ...] = ()) -> None:
        super().__init__(field, reason, units)
        self.field = field
        self.reason = reason
        self.units = units

    def __str__(self) -> str:
        return f"{FIELD_LABELS[self.field]}: {self.reason}"


@contextmanager
def _attribute_errors(field: str) -> Generator[None]:
    try:
        yield
    except blood_counts.UnitRequiredError as error:
        raise DetailsError(field, str(error), blood_counts.UNIT_CHOICES[field]) from error
    except (ValueError, TypeError, BloodfilmError) as error:
        raise DetailsError(field, str(error)) from error


def parse_details(
    texts: Mapping[str, str],
    stored: Details | None = None,
    *,
    units: Mapping[str, str] | None = None,
    date_orders: frozenset[values.DateOrder] = values.ANY_ORDER,
) -> Details:
    """Validate and convert one specimen's details.

    Args:
        texts: Text by the name of a field of `Details`. Any may be absent or blank.
        stored: The details that a form was showing. An unchanged count needs no unit, and `wbc_without_unit` is kept
            unless `texts` has a white count or a blank `wbc_without_unit`.
        units: The unit of a bare count, by field.
        date_orders: The orders of day, month and year that a sheet's other dates allow.

    Raises:
        DetailsError: For the first invalid field.

    Example:
        >>> parse_details({"patient_id": "0042", "wbc": "7,5"}).wbc
        7.5
    """
    stored = stored or Details()
    parsers: dict[str, Callable[[str], object]] = {
        **dict.fromkeys(("patient_id", "accession"), _parse_identifier),
        **dict.fromkeys(("patient_name", "requester", "ward"), _parse_text),
        **{field: partial(_parse_count, field, (units or {}).get(field, ""), stored) for field in COUNT_FIELDS},
        "collected": partial(values.parse_iso_date, orders=date_orders),
        "birth_date": partial(values.parse_iso_date, orders=date_orders, birth=True),
        "sex": _parse_sex,
        "wbc_corrected": _parse_boolean,
        "clinical_details": partial(_parse_text, max_length=MAX_CLINICAL_DETAILS_LENGTH),
    }
    parsed: dict[str, Any] = {}
    for field, parse in parsers.items():
        text = texts.get(field, "").strip()
        if not is_blank(field, text):
            with _attribute_errors(field):
                parsed[field] = parse(text)
    if "wbc" not in parsed and texts.get("wbc_without_unit") != "":
        parsed["wbc_without_unit"] = stored.wbc_without_unit
    details = Details(**parsed)
    validate_details(details)
    return details


def is_blank(field: str, text: str) -> bool:
    """Return whether `text` stands for no value. Na, Nan and Null are also people's names."""
    if field == "patient_name" and text in ("Na", "Nan", "Null"):
        return False
    return is_missing(text) or blood_counts.is_masked(text)


def validate_details(details: Details) -> None:
    """Raise DetailsError for a count outside its range, a date in the future, or a birth after the collection."""
    for field in COUNT_FIELDS:
        if (count := getattr(details, field)) is not None:
            with _attribute_errors(field):
                blood_counts.check_count_range(field, count)
    for field in ("collected", "birth_date"):
        with _attribute_errors(field):
            day = getattr(details, field)[:10]
            if day and date.fromisoformat(day) > datetime.now(_EARLIEST_TIME_ZONE).date():
                raise ValueError(f"{day} is in the future")
    if details.collected and details.birth_date > details.collected[:10]:
        raise DetailsError("birth_date", f"{details.birth_date} is after the collection on {details.collected[:10]}")


def _parse_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    if len(text) > max_length:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {max_length:,}")
    return validate_name(text, max_length)


def _parse_identifier(text: str) -> str:
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text, re.IGNORECASE):
        raise ValueError(f"a spreadsheet has rounded it to {text!r}; format the column as text and type it again")
    return _parse_text(text)


def _parse_sex(text: str) -> Sex:
    if normalize_token(text) not in _SEXES:
        raise ValueError(f"{text[:40]!r} must be female, male, other or unknown")
    return _SEXES[normalize_token(text)]


def _parse_boolean(text: str) -> bool:
    if text.casefold() not in BOOLEAN_WORDS:
        raise ValueError(f"{text[:40]!r} must be yes or no")
    return BOOLEAN_WORDS[text.casefold()]


def _parse_count(field: str, unit: str, stored: Details, text: str) -> float:
    try:
        return blood_counts.parse_count(field, text, unit)
    except blood_counts.UnitRequiredError:
        if text.removesuffix(".0") == f"{getattr(stored, field) or 0:g}":
            return getattr(stored, field)
        raise
