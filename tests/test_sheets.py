"""Sheets as labs save them, and the details sheet."""

import csv
import zipfile
from datetime import date, datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain.details import Details, Sex
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import validate_name
from bloodfilm.io.tables import reader, values
from bloodfilm.io.tables.blood_counts import parse_count
from bloodfilm.io.tables.detail_fields import DetailsError, parse_details
from bloodfilm.io.tables.sheet import read_sheet

CLEAN = """specimen,patient_id,patient_name,accession,collected,birth_date,sex,wbc,wbc_corrected,rbc
007,00123,Zoë Example,A1,2024-03-25,1980-04-03,female,7.5,yes,4.25
p2,00456,,A2,2024-03-04,,male,12,,
"""
EXPECTED = {
    "007": Details("00123", "Zoë Example", "A1", "2024-03-25", "1980-04-03", Sex.FEMALE, 7.5, True, 4.25),
    "p2": Details("00456", "", "A2", "2024-03-04", "", Sex.MALE, 12.0),
}
HEADINGS = (
    "Sample ID,Patient ID,PatientName,Accession No.,Collection date,DOB,Gender,WBC (×10⁹/L),WBC corrected?,RBC M/uL"
)


def replace_dates(text, *spellings):
    for old, new in zip(("2024-03-25", "2024-03-04", "1980-04-03"), spellings, strict=True):
        text = text.replace(old, new)
    return text


VARIANTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "headings": lambda text: HEADINGS + text[text.index("\n") :],
    "title": lambda text: "Specimen,March\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,,\n\n"),
    "twice": lambda text: text + text,
    "protected zeros": lambda text: text.replace("00123", '="00123"').replace("00456", "'00456"),
    "words": lambda text: text.replace("female", "F").replace("yes", "TRUE").replace("12,,", "12,n/a,-"),
    "day first": lambda text: replace_dates(text, "25/03/2024", "04/03/2024", "3/4/1980"),
    "month first": lambda text: replace_dates(text, "3/25/2024", "3/4/2024", "04/03/80"),
    "full stops": lambda text: replace_dates(text, "25.03.2024", "4.3.24", "03.04.1980"),
    "month names": lambda text: replace_dates(text, "25-Mar-24", '"March 4th, 2024"', "3 April 1980"),
}


def read_details(path):
    rows = read_sheet(path).rows
    for row in rows:
        if row.error:
            raise BloodfilmError(f"row {row.number}: {row.error}")
    return {row.key: row.details for row in rows}


def read_csv_text(text, tmp_path):
    (tmp_path / "d.csv").write_bytes(text.encode())
    return read_details(tmp_path / "d.csv")


def write_workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("name", VARIANTS)
def test_sheet_variants_parse_equally(name, tmp_path):
    assert read_csv_text(VARIANTS[name](CLEAN), tmp_path) == EXPECTED


def test_workbook_preserves_dates_and_zero_padding(tmp_path):
    rows = [
        ["Films of March"],
        [],
        HEADINGS.split(","),
        ["007", 123, "Zoë Example", "A1", date(2024, 3, 25), datetime(1980, 4, 3), "F", 7.5, True, 4.25],
        ["p2", "00456", None, "A2", date(2024, 3, 4), None, "M", 12],
    ]
    book = write_workbook(tmp_path / "d.xlsx", [["Notes"]], rows)
    book.worksheets[-1]["B4"].number_format = "00000"
    book.save(tmp_path / "d.xlsx")
    assert read_details(tmp_path / "d.xlsx") == EXPECTED
    write_workbook(tmp_path / "d.xlsx", rows, rows)
    with pytest.raises(BloodfilmError, match="both have"):
        read_details(tmp_path / "d.xlsx")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2024-03-04", "04/03/2024", "row 3: collected: '04/03/2024' is ambiguous.*4 March 2024 or 3 April 2024"),
        ("1980-04-03", "3 Apr 20", "row 2: birth_date: .* is ambiguous"),
        ("2024-03-04", "2024-02-30", "row 3: collected: .* is not a date"),
        ("1980-04-03", "2024-04-03", "row 2: birth_date: 2024-04-03 is after the collection"),
        ("7.5", "7500", "row 2: wbc: '7500' needs its unit"),
        ("7.5", "nan1", "row 2: wbc: .* is not a number"),
        ("7.5", "7,5", "row 2: it has 11 fields"),
        ("4.25", "425", "row 2: rbc"),
        (",wbc,", ",WBC (/µL),", r"row 2: WBC \(/µL\): 0.0075 10\^9/L is outside the range"),
        (",wbc,", ",WBC (mg/dL),", "the unit of the column 'WBC .mg/dL.' is not known"),
        ("2024-03-04", "2162-03-04", "row 3: collected: 2162-03-04 is in the future"),
        ("00456", "1.23457E+11", "row 3: patient_id: a spreadsheet has rounded"),
        ("female", "1", "row 2: sex"),
        ("Zoë", '"Zoë', "row 2: a quotation mark"),
        ("specimen,patient_id,patient_name,accession", "a,b,c,d", "no header"),
    ],
)
def test_invalid_sheet_error_names_row_and_cause(old, new, cause, tmp_path):
    with pytest.raises(BloodfilmError, match=cause):
        read_csv_text(CLEAN.replace(old, new), tmp_path)


def test_unbalanced_quotes_across_rows_raise_error(tmp_path):
    with pytest.raises(BloodfilmError, match="row 2: a quotation mark"):
        read_csv_text('specimen,wbc,notes\na,1,"thick\nb,2,\nc,3,5"\n', tmp_path)
    assert list(read_csv_text('specimen,wbc,notes\na,1,"thick,\nold, pale, torn"\nb,2,\n', tmp_path)) == ["a", "b"]


def test_a_workbook_is_refused_if_damaged_or_too_large_unpacked(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "d.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2 << 20))
    with pytest.raises(BloodfilmError, match="not a readable workbook"):
        read_details(tmp_path / "d.xlsx")
    monkeypatch.setattr(reader, "MAX_MEGABYTES", 1)
    with pytest.raises(BloodfilmError, match="limit of 1 MB"):
        read_details(tmp_path / "d.xlsx")


def test_form_values_are_parsed():
    assert parse_details({}) == Details()
    assert parse_details({"collected": "3/25/2024 2:30 PM"}).collected == "2024-03-25T14:30:00"
    assert parse_details({"collected": "2024-03-25T14:30+01:00"}).collected == "2024-03-25T14:30:00+01:00"
    assert parse_details({"wbc": "7.5 x10^9/L", "patient_name": "Na"}) == Details(patient_name="Na", wbc=7.5)


@pytest.mark.parametrize("name", ["山田\u3000太郎", "A.\u00a0Example", "علی\u200cپور", "O'Example <b>"])
def test_any_persons_name_is_accepted(name):
    assert validate_name(f" {name}\n") == name


@pytest.mark.parametrize("name", ["", "\u3000\u200c", "a\0b", "a\x1b[0m", "a" * 101])
def test_invalid_name_raises_error(name):
    with pytest.raises(BloodfilmError, match="a name"):
        validate_name(name)


@given(st.dates(date(1900, 1, 1), date(2099, 1, 1)), st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d"]))
def test_date_round_trips_or_is_ambiguous(day, spelling):
    if "/" in spelling and day.month != day.day <= 12:
        with pytest.raises(ValueError, match="ambiguous"):
            values.parse_iso_date(day.strftime(spelling))
    else:
        assert values.parse_iso_date(day.strftime(spelling)) == day.isoformat()


@given(st.lists(st.text('ab,;" é', min_size=1).map(lambda text: f"x{text}x"), max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "text"], *enumerate(texts)])
    assert [row.fields["text"] for row in reader.read_table(path, "id", list).rows] == texts


def test_a_sheet_of_too_many_specimens_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("specimen,wbc\n" + "p1,7\n" * (reader.MAX_SPECIMEN_ROWS + 1))
    with pytest.raises(BloodfilmError, match="over the limit of 100,000 rows"):
        read_details(tmp_path / "a.csv")


def test_truncated_workbook_raises_error(tmp_path):
    openpyxl.Workbook().save(path := tmp_path / "a.xlsx")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(BloodfilmError, match="not a readable workbook"):
        read_details(path)


@pytest.mark.parametrize(
    ("headings", "cells", "expected"),
    [
        ("WBC (per µL)", "800", Details(wbc=0.8)),
        ("WBC cells/mm3", "7,400", Details(wbc=7.4)),
        ("wbc_per_ul", "12 500", Details(wbc=12.5)),
        ("WBC(10^2/uL);RBC(10^4/uL);PLT(10^4/uL)", "74;450;25.1", Details(wbc=7.4, rbc=4.5, plt=251)),
        ("WBC (10^9/L)", "250", Details(wbc=250)),
        ("WBC [G/L];RBC [T/L];Hb [g/L]", "7,4;4,5;135", Details(wbc=7.4, rbc=4.5, hb=135)),
        ("WBC;Hb;MCV;PLT", "250.3;135;88;0", Details(wbc=250.3, hb=135, mcv=88, plt=0)),
        ("WBC;HGB (g/dL);Platelets (/µL)", "800/uL;13.5;250.000", Details(wbc=0.8, hb=135, plt=250)),
        ("WBC;RBC;PLT", "----;****;612 H", Details(plt=612)),
        ("WBC;Corrected WBC", "17.4;16,1", Details(wbc=16.1, wbc_corrected=True)),
        ("WBC;Corrected WBC", "1.2;1", Details(wbc=1, wbc_corrected=True)),
        ("Corrected WBC", "1", Details(wbc=1, wbc_corrected=True)),
        ("WBC (corrected) /uL", "900", Details(wbc=0.9, wbc_corrected=True)),
        ("wbc;wbc_corrected", "1.2;1", Details(wbc=1.2, wbc_corrected=True)),
        ("Surname;First name", "Stone;Bob", Details(patient_name="Stone, Bob")),
        ("Name;First name", "Stone;Bob", Details(patient_name="Stone, Bob")),
        ("Name;Surname", "Bob Stone;Stone", Details(patient_name="Bob Stone")),
        ("Birth", "2020/01/02", Details(birth_date="2020-01-02")),
        ("Collection date;Collection time", "25.03.2024;9:30", Details(collected="2024-03-25T09:30:00")),
        (
            "Clinical details;Requested by;Ward",
            "fever;Dr A;4B",
            Details(clinical_details="fever", requester="Dr A", ward="4B"),
        ),
    ],
)
def test_columns_are_read_in_their_stated_units(headings, cells, expected, tmp_path):
    assert read_csv_text(f"specimen;{headings}\np1;{cells}\n", tmp_path) == {"p1": expected}


@pytest.mark.parametrize(
    ("field", "cells", "unit", "expected"),
    [
        ("wbc", ["800"], "/µL", 0.8),
        ("wbc", ["800"], "10^9/L", 800),
        ("wbc", ["90", "7400"], "/µL", 0.09),
        ("hb", ["13.5"], "g/dL", 135),
        ("plt", ["900", "250000"], "/µL", 0.9),
    ],
)
def test_ambiguous_count_requires_unit(field, cells, unit, expected, tmp_path):
    path = tmp_path / "d.csv"
    path.write_text(f"specimen,{field}\n" + "".join(f"p{index},{cell}\n" for index, cell in enumerate(cells)))
    row = read_sheet(path).rows[0]
    assert row.details == Details()
    assert unit in row.unit_question.units
    assert getattr(read_sheet(path, {field: unit}).rows[0].details, field) == expected


@given(st.integers(10, 999_999), st.sampled_from(["{}/uL", "{:,} /µL", "{} cells/mm3", "{} per mcL", "{} 10^6/L"]))
def test_count_per_microlitre_is_converted(count, template):
    assert parse_count("wbc", template.format(count)) == pytest.approx(count / 1000)


def test_units_are_read_from_a_second_header_row(tmp_path):
    assert read_csv_text("specimen,WBC,Hb\n,/µL,[g/dL]\np1,90,13.5\n", tmp_path) == {"p1": Details(wbc=0.09, hb=135)}


def test_form_errors_use_screen_labels():
    with pytest.raises(DetailsError, match=r"^White count: '800' needs its unit") as raised:
        parse_details({"wbc": "800"})
    assert (raised.value.field, raised.value.units) == ("wbc", ("10^9/L", "/µL"))
    with pytest.raises(DetailsError, match=r"^Collection date: 2162-01-05 is in the future"):
        parse_details({"collected": "2162-01-05"})


def test_form_keeps_stored_counts():
    assert parse_details({"wbc": "250"}, Details(wbc=250.0)) == Details(wbc=250)
    stored = Details(wbc_without_unit=7400)
    assert parse_details({"ward": "4B"}, stored) == Details(ward="4B", wbc_without_unit=7400)
    assert parse_details({"wbc": "7400 /µL"}, stored) == Details(wbc=7.4) == stored.merge(Details(wbc=7.4))
