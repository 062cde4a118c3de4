"""The details sheet: a CSV or xlsx file with a row per specimen."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from bloodfilm.domain.details import COUNT_FIELDS, FIELD_LABELS, Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.tables import blood_counts, values
from bloodfilm.io.tables.blood_counts import get_unit_factor, normalize_token
from bloodfilm.io.tables.detail_fields import BOOLEAN_WORDS, SPECIMEN_HEADINGS, DetailsError, is_blank, parse_details
from bloodfilm.io.tables.reader import MAX_SPECIMEN_ROWS, Table, TableRow, apply_synonyms, read_table

_SYNONYMS = {
    "specimen": SPECIMEN_HEADINGS,
    "patient_id": ("patientid", "mrn", "patientno", "patientnumber", "hospitalnumber", "hospitalno", "pid"),
    "patient_name": ("patientname", "fullname", "name"),
    "surname": ("lastname", "familyname", "patientsurname", "patientlastname"),
    "given_name": ("firstname", "givenname", "forename", "firstnames", "givennames", "forenames", "patientfirstname"),
    "accession": ("accessionnumber", "accessionno", "accessionid", "labnumber", "labno"),
    "collected": ("collectedon", "collectiondate", "datecollected", "collecteddate", "collectedat", "collectiontime"),
    "collected_time": ("collectedat", "collectiontime", "timecollected", "collectedtime"),
    "birth_date": ("birthdate", "dateofbirth", "dob", "birth", "born", "birthday"),
    "sex": ("gender",),
    "wbc": ("wbccount", "whitecount", "whitecellcount", "wcc", "leukocytes", "leucocytes"),
    "wbc_corrected": ("wbccorrected", "correctedwbc", "correctedwbccount", "correctedfornrbc", "corrected"),
    "rbc": ("rbccount", "redcount", "redcellcount", "rcc", "erythrocytes"),
    "hb": ("hgb", "haemoglobin", "hemoglobin"),
    "mcv": ("meancellvolume", "meancorpuscularvolume"),
    "plt": ("platelets", "plateletcount", "pltcount", "plts", "thrombocytes"),
    "clinical_details": ("clinicaldetails", "clinicalinformation", "clinicalinfo", "clinicalhistory", "diagnosis"),
    "requester": ("requestedby", "requestor", "requestingdoctor", "clinician", "doctor", "physician"),
    "ward": ("wardname", "location"),
}
_COUNT_COLUMNS = {**{name: name for name in COUNT_FIELDS}, "wbc_corrected": "wbc"}  # the field of each column's unit
_BRACKET = re.compile(r"[(\[]")
_UNIT_SIGN = re.compile(r"[/\d%]|\bper\b", re.IGNORECASE)
_MAX_WBC_FOR_CORRECTED_ONE = 2  # above it, a corrected count of 1 would need over 100 NRBC per 100 white cells


@dataclass(frozen=True)
class UnitQuestion:
    """A column whose unit a person must give."""

    field: str
    heading: str
    value: str  # a value of the column that fits several units
    units: tuple[str, ...]


@dataclass(frozen=True)
class SheetRow:
    number: int
    key: str  # the specimen's name as typed, or else its accession
    details: Details  # only the accession, if there is an error
    error: str = ""  # matters only if the row matches a specimen
    unit_question: UnitQuestion | None = None


@dataclass(frozen=True)
class Sheet:
    rows: list[SheetRow] = field(default_factory=list)
    unread_columns: list[str] = field(default_factory=list)

    @classmethod
    def from_mapping(cls, details_by_name: Mapping[str, Details]) -> Sheet:
        return cls([SheetRow(number, *item) for number, item in enumerate(details_by_name.items(), 1)])


def read_sheet(path: Path, units: Mapping[str, str] | None = None) -> Sheet:
    """Read a details sheet. An invalid row gets an `error`, because a day list has rows that belong to no film.

    Args:
        path: A CSV or xlsx file with `specimen` or `accession`, and any of the fields of `Details`.
        units: By field, the unit of a column whose heading states none.

    Raises:
        BloodfilmError: If the file or its header cannot be read.
    """
    table = read_table(Path(path), ("specimen", "accession"), _get_column_names, MAX_SPECIMEN_ROWS)
    if not table.headings.keys() & (_SYNONYMS.keys() - {"specimen"}):
        raise BloodfilmError(f"{table.path} has none of the columns {', '.join(FIELD_LABELS)}")
    table = _merge_unit_row(table)
    parser = _RowParser(table, units or {})
    unread_columns = [heading for name, heading in table.headings.items() if name not in _SYNONYMS]
    return Sheet([parser.parse_row(row) for row in table.rows], unread_columns)


def _merge_unit_row(table: Table) -> Table:
    """Move the units from a second header row into the headings."""
    texts = table.rows[0].fields if table.rows else {}
    units = {
        column: text
        for column, count_field in _COUNT_COLUMNS.items()
        if get_unit_factor(count_field, text := texts.get(column, ""))
    }
    if not units or texts.get("specimen") or texts.get("accession"):
        return table
    headings = {
        column: f"{_split_heading(table.headings[column])[0].upper()} ({unit})" for column, unit in units.items()
    }
    return replace(table, headings=table.headings | headings, rows=table.rows[1:])


def _split_heading(heading: str) -> tuple[str, str]:
    """Return a heading's normalized name, and its unit or any other suffix in brackets."""
    heading = unicodedata.normalize("NFKC", heading)
    token = normalize_token(heading)
    for column, count_field in _COUNT_COLUMNS.items():
        for name in (column, *_SYNONYMS[column]):
            if token == name or (token.startswith(name) and get_unit_factor(count_field, token[len(name) :])):
                return name, token[len(name) :]
    bracket = _BRACKET.search(heading, 1)
    return (normalize_token(heading[: bracket.start()]), heading[bracket.start() :]) if bracket else (token, "")


def _get_column_names(headings: list[str]) -> list[str]:
    names = apply_synonyms([_split_heading(heading)[0] for heading in headings], _SYNONYMS)
    return [
        name if name in _SYNONYMS else heading and f"{heading} ({index})"
        for index, (name, heading) in enumerate(zip(names, headings, strict=True))
    ]


class _RowParser:
    """Parses rows with the conventions that the whole sheet shows: units, the order of dates, and name columns."""

    def __init__(self, table: Table, given_units: Mapping[str, str]) -> None:
        self._table = table
        self._date_orders = values.infer_date_orders(
            [*self._list_values("collected"), *self._list_values("birth_date")]
        )
        heading_units = {column: self._read_heading_unit(column) for column in _COUNT_COLUMNS}
        self._units = {
            column: unit or given_units.get(_COUNT_COLUMNS[column], "") for column, unit in heading_units.items()
        }
        self._corrected_texts = {text.casefold() for text in self._list_values("wbc_corrected")}
        self._has_corrected_counts = bool(heading_units["wbc_corrected"]) or any(
            text[0].isdigit() and text not in BOOLEAN_WORDS for text in self._corrected_texts
        )
        self._off_scale_values = {column: self._find_off_scale_value(column) for column in ("wbc", "plt")}

    def _list_values(self, column: str) -> list[str]:
        return [text for row in self._table.rows if not is_blank(column, text := row.fields.get(column, ""))]

    def _read_heading_unit(self, column: str) -> str:
        heading = self._table.headings.get(column, "")
        suffix = _split_heading(heading)[1]
        if get_unit_factor(_COUNT_COLUMNS[column], suffix):
            return suffix
        if _UNIT_SIGN.search(suffix) and column in COUNT_FIELDS:
            choices = " or ".join(blood_counts.UNIT_CHOICES[column])
            raise BloodfilmError(f"{self._table.path}: the unit of the column {heading!r} is not known; use {choices}")
        return ""

    def _find_off_scale_value(self, column: str) -> str:
        """Return a bare value above the standard unit's range. It shows that the column may be per microlitre."""
        if self._units[column]:
            return ""
        maximum = blood_counts.COUNT_SPECS[column].maximum
        return next((text for text in self._list_values(column) if _is_integer(text) and float(text) > maximum), "")

    def parse_row(self, row: TableRow) -> SheetRow:
        texts = dict(row.fields)
        key = texts.get("specimen") or texts.get("accession", "")
        headings = dict(self._table.headings)
        units = dict(self._units)
        try:
            if self._is_corrected_count(texts):
                texts |= {"wbc": texts["wbc_corrected"], "wbc_corrected": "yes"}
                units["wbc"] = units["wbc_corrected"] or units["wbc"]
                headings["wbc"] = headings["wbc_corrected"]
            texts["patient_name"] = self._join_name(texts)
            if texts.get("collected") and not is_blank("collected", texts.get("collected_time", "")):
                texts["collected"] += f" {texts['collected_time']}"
            for column, off_scale_value in self._off_scale_values.items():
                if off_scale_value and _is_integer(texts.get(column, "")) and not units[column]:
                    choices = blood_counts.UNIT_CHOICES[column]
                    raise DetailsError(column, f"{texts[column]!r} needs its unit ({' or '.join(choices)})", choices)
            return SheetRow(row.number, key, parse_details(texts, units=units, date_orders=self._date_orders))
        except DetailsError as error:
            heading = headings.get(error.field, FIELD_LABELS[error.field])
            question = UnitQuestion(error.field, heading, texts[error.field], error.units) if error.units else None
            details = Details(accession=texts.get("accession", ""))
            return SheetRow(row.number, key, details, f"{heading}: {error.reason}", question)

    def _is_corrected_count(self, texts: Mapping[str, str]) -> bool:
        """Labs fill `wbc_corrected` with yes or no, or with the corrected count. The text "1" can be either."""
        text = texts.get("wbc_corrected", "")
        if not text[:1].isdigit():
            return False
        if self._has_corrected_counts:
            return True
        if not self._corrected_texts <= {"1", "1.0"}:
            return False
        if is_blank("wbc", texts.get("wbc", "")):
            return "wbc" not in texts
        if not _split_heading(self._table.headings["wbc_corrected"])[0].startswith("correctedwbc"):
            return False
        wbc = parse_details({"wbc": texts["wbc"]}, units=self._units).wbc
        if wbc and not 1 <= wbc <= _MAX_WBC_FOR_CORRECTED_ONE:
            raise DetailsError("wbc_corrected", f"{text!r} could be a count or mean yes; write yes, or 1 10^9/L")
        return True

    def _join_name(self, texts: Mapping[str, str]) -> str:
        """Beside a column for one part of the name, a column headed `Name` holds the other part."""
        name, surname, given_name = (
            "" if is_blank("patient_name", text := texts.get(column, "")) else text
            for column in ("patient_name", "surname", "given_name")
        )
        name_words = set(re.split(r"[\s,]+", name.casefold()))
        contains_part = any(part and set(part.casefold().split()) <= name_words for part in (surname, given_name))
        if name and (contains_part or normalize_token(self._table.headings["patient_name"]) != "name"):
            return name
        parts = (surname, given_name) if surname and given_name else (surname, name, given_name)
        return ", ".join(filter(None, parts))


def _is_integer(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}(\.0)?", text))
