"""A sheet of manual counts, as labs type it."""

import contextlib
import io

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.tables.sheet import read_sheet
from bloodfilm.validation.manual_counts import read_manual_counts

CLEAN = """specimen,neutrophil,lymphocyte,monocyte,eosinophil,basophil,blast,erythroblast,cells_counted
p1,60.5,30,6,2.5,1,0,0,200
p2,20,35,5,0,0,40,3,100
"""
ROWS = CLEAN[CLEAN.index("\n") :]
VARIANTS = {
    "plurals": "Specimen,Neutrophils,Lymphocytes,Monocytes,Eosinophils,Basophils,Blasts,NRBCs,Cells counted" + ROWS,
    "analyser": "Sample ID,Neut %,Lymph %,Mono %,Eos %,Baso %,Blast %,NRBC/100 WBC,Total cells" + ROWS,
    "brackets": "Sample,NE (%),LY (%),MO (%),EO (%),BA (%),% Blasts,NRBC per 100 WBC,n" + ROWS,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Manual counts, March\n\n" + CLEAN,
    "counts": CLEAN.replace("60.5,30,6,2.5,1", "121,60,12,5,2"),
    "counts alone": CLEAN.replace("60.5,30,6,2.5,1", "121,60,12,5,2")
    .replace(",cells_counted", "")
    .replace(",200\n", "\n")
    .replace(",100\n", "\n"),
    "total row": CLEAN + "Total,80.5,65,11,2.5,1,40,3,300\n",
    "signs": CLEAN.replace("60.5,30,6,2.5,1", "60.5%,30%,6 %,2.5%,1%"),
    "blanks for none": CLEAN.replace(",0,0,", ",,-,"),
    "fractions": CLEAN.replace("60.5,30,6,2.5,1", "0.605,0.3,0.06,0.025,0.01"),
    "absolute counts too": CLEAN.replace("\n", ",4.5\n").replace("counted,4.5", "counted,Neut abs"),
}


def parse_sheet(text, tmp_path):
    (tmp_path / "manual.csv").write_text(text, encoding="utf-8")
    return read_manual_counts(tmp_path / "manual.csv")


def assert_clean(sheet):
    first, second = sheet.counts
    assert (first.specimen, first.white_cells, second.white_cells) == ("p1", 200, 100)
    assert list(first.shares.values()) == pytest.approx([60.5, 30, 6, 2.5, 1, 0, 0])
    assert second.cells == {"neutrophil": 20, "lymphocyte": 35, "monocyte": 5, "blast": 40, "erythroblast": 3}


@pytest.mark.parametrize("name", VARIANTS)
def test_sheet_variant_equals_clean_sheet(name, tmp_path):
    assert_clean(parse_sheet(VARIANTS[name], tmp_path))


def test_a_workbook_with_cells_formatted_as_percentages(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(VARIANTS["plurals"].splitlines()[0].split(","))
    workbook.active.append(["p1", 0.605, 0.3, 0.06, 0.025, 0.01, 0, 0, 200])
    workbook.active.append(["p2", 0.2, 0.35, 0.05, 0, 0, 0.4, 3, 100])
    for row in workbook.active["B2:G3"]:
        for cell in row:
            cell.number_format = "0.0%"
    workbook.save(tmp_path / "manual.xlsx")
    assert_clean(read_manual_counts(tmp_path / "manual.xlsx"))


@pytest.mark.parametrize("text", ["Segs,Bands\np1,50,10", "Neut,Bands\np1,50,10", "Neut,Bands\np1,60,10"])
def test_bands_are_neutrophils_once(text, tmp_path):
    (count,) = parse_sheet("specimen," + text.replace("\n", ",Lymphs\n") + ",40", tmp_path).counts
    assert (count.shares["neutrophil"], count.shares["band"], sum(count.cells.values())) == (60, 10, 100)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("35,5", "many,5", "row 3: lymphocyte"),
        ("35,5", "-35,5", "row 3: lymphocyte"),
        ("60.5", "90.5", "row 2: its percentages add up to 130"),
        ("p2", "p1", "row 3: row 2 has another count"),
        ("p2", "", "row 3: .* names no specimen"),
        (",200", ",0", "row 2: cells_counted"),
    ],
)
def test_invalid_row_error_names_row(old, new, cause, tmp_path):
    with pytest.raises(BloodfilmError, match=cause):
        parse_sheet(CLEAN.replace(old, new), tmp_path)


@pytest.mark.parametrize("separator", [",", ".", "\u00a0"])
def test_thousands(separator, tmp_path):
    text = "specimen;neut;lymph;cells\np1;60,5;39,5;2_000\np2;1_210;790;2_000\n".replace("_", separator)
    assert [(count.white_cells, count.shares["neutrophil"]) for count in parse_sheet(text, tmp_path).counts] == [
        (2000, 60.5)
    ] * 2


def test_blank_in_incomplete_row_is_missing_value(tmp_path):
    assert "neutrophil" not in parse_sheet(CLEAN.replace("60.5", ""), tmp_path).counts[0].shares


def test_ambiguous_counts_or_percentages_raise_error(tmp_path):
    with pytest.raises(BloodfilmError, match="counts or percentages"):
        parse_sheet("specimen,neutrophils,lymphocytes,cells_counted\np1,50,30,200\n", tmp_path)


PIECES = st.sampled_from([*',;"\n%-.09e\0\t#', "inf", "1e999", "nan", "Bands", "Myelo", "specimen", "9" * 400, "²"])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 4), PIECES), min_size=1, max_size=4), st.booleans())
def test_corrupt_sheet_parses_or_raises_error(tmp_path_factory, damage, is_manual):
    details = "specimen,patient_id,collected,birth_date,wbc,rbc\np1,7,2024-03-25 10:30,3 Apr 1980,7.5,4.2\n"
    text = CLEAN if is_manual else details
    for offset, length, piece in damage:
        text = text[: offset % len(text)] + piece + text[offset % len(text) + length :]
    (path := tmp_path_factory.getbasetemp() / "damaged.csv").write_text(text, encoding="utf-8")
    with contextlib.suppress(BloodfilmError):
        if is_manual:
            assert all(sum(count.cells.values()) > 0 for count in read_manual_counts(path).counts)
        else:
            assert all(row.error or row.details.wbc != 0 for row in read_sheet(path).rows)


@given(st.integers(0, 5000), st.binary(min_size=1, max_size=4))
def test_corrupt_workbook_parses_or_raises_error(tmp_path_factory, offset, damage):
    workbook = openpyxl.Workbook()
    workbook.active.append(["specimen", "Neut %"])
    workbook.active.append(["p1", 60])
    workbook.save(content := io.BytesIO())
    content.seek(offset % content.tell())
    content.write(damage)
    (path := tmp_path_factory.getbasetemp() / "damaged.xlsx").write_bytes(content.getvalue())
    with contextlib.suppress(BloodfilmError):
        assert read_manual_counts(path).counts[0].shares == {"neutrophil": 60}
