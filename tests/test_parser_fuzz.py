"""Seeded mutation tests: a parser returns a valid result or raises its documented error."""

import random
import re
import zipfile
from contextlib import suppress

import pytest

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.annotations.annotation_import import read_annotations
from bloodfilm.io.tables import blood_counts, values
from bloodfilm.io.tables.detail_fields import validate_details
from bloodfilm.io.tables.sheet import read_sheet
from bloodfilm.services.maintenance import backup
from bloodfilm.store.store import Store
from bloodfilm.white_cells.rules import DEFAULT_RULES, CountingConfig, apply_rules_text

ITERATION_COUNT = 300
TOKENS = [
    *"09.,;:/^*+-eE%() \t\n\"'\x00\u00a0µ²⁹٣①½",
    *("nan", "inf", "1e999", "9" * 30, "10^99", "/uL", "0000", "24:00", "+99:99", "29 Feb", "PM", "true", "[]", "{}"),
]
SHEET = """Specimen;Patient ID;Name;DOB;Sex;Collected;Collection time;WBC (10^9/L);Corrected WBC;Hb g/dL;PLT
1;0048213;Example;25.03.1961;F;2024-01-08;08:10;45,2;44,1;8,1;34
2;0051877;Sample;3 Nov 1950;M;2024-01-08;8:30 AM;7,5;7,5;12,9;190 K/uL
"""


def iterate_mutations(*texts, count=ITERATION_COUNT):
    generator = random.Random(0)
    for _ in range(count):
        text = generator.choice(texts)
        for _ in range(generator.randint(1, 3)):
            start = generator.randint(0, len(text))
            text = text[:start] + generator.choice(TOKENS) + text[start + generator.choice([0, 1, 3]) :]
        yield text


@pytest.mark.parametrize("field", blood_counts.COUNT_SPECS)
def test_mutated_count_is_in_range_or_refused(field):
    spec = blood_counts.COUNT_SPECS[field]
    counts = []
    for text in iterate_mutations("7.5", "85", "7,500 /µL", "212 10^3/uL", "13.4 g/dL", "4.5 x10¹²/L", "88 fL H"):
        with suppress(ValueError):
            counts.append(blood_counts.parse_count(field, text))
    assert counts and all(spec.minimum <= count <= spec.maximum for count in counts)


@pytest.mark.parametrize("unit", ["10^3/?L", "10*3/\ufffdL", "/L"])
def test_platelet_count_with_a_garbled_unit_is_refused(unit):
    with pytest.raises(ValueError, match="check the unit"):
        blood_counts.parse_count("plt", "250", unit)


@pytest.mark.parametrize("is_birth", [False, True])
def test_mutated_date_is_iso_or_refused(is_birth):
    dates = []
    for text in iterate_mutations("2024-03-25T14:30:00+01:00", "25.03.24", "3/25/2024 2:30 PM", "Mon, 25th Mar 2024"):
        orders = values.infer_date_orders([text])
        with suppress(ValueError):
            dates.append(values.parse_iso_date(text, orders, birth=is_birth))
    assert dates and all(re.match(r"(18|19|20|21)\d\d-\d\d-\d\d(T|$)", date) for date in dates)


def test_mutated_sheet_gives_valid_details_or_errors(tmp_path):
    path = tmp_path / "sheet.csv"
    rows = []
    for text in iterate_mutations(SHEET, count=ITERATION_COUNT // 3):
        path.write_text(text, encoding="utf-8")
        with suppress(BloodfilmError):
            rows += read_sheet(path).rows
    for row in rows:
        validate_details(row.details)
    assert {bool(row.error) for row in rows} == {False, True}


def test_row_limit_is_lower_for_a_wide_sheet(tmp_path, monkeypatch):
    monkeypatch.setattr("bloodfilm.io.tables.sheet.MAX_SPECIMEN_ROWS", 100)
    (path := tmp_path / "sheet.csv").write_text("specimen,wbc" + ",note" * 498 + "\na" * 11)
    with pytest.raises(BloodfilmError, match="limit of 10 rows for 500 columns"):
        read_sheet(path)


def test_mutated_rules_keep_severe_neutropenia_or_are_refused():
    tables = re.findall(r"^\[.*?\n\n", re.sub(r"#.*", "", DEFAULT_RULES.read_text()) + "\n\n", re.MULTILINE | re.DOTALL)
    configs = []
    for text in iterate_mutations(*(table for table in tables if "severe_neutropenia" not in table)):
        with suppress(BloodfilmError):
            configs.append(apply_rules_text(CountingConfig(), text))
    assert configs and all("severe_neutropenia" in {rule.code for rule in config.active_rules} for config in configs)


def test_rule_with_blank_text_is_refused():
    with pytest.raises(BloodfilmError, match="text must not be empty"):
        apply_rules_text(CountingConfig(), 'flag = [{text = " ", count = "monocyte", above = 9}]')


def test_mutated_backup_has_the_same_manifest_or_is_refused(tmp_path):
    (tmp_path / "out").mkdir()
    with Store(tmp_path / "out", create=True) as store:
        expected = backup.create_backup(store, path := tmp_path / "lab.zip")
    content = path.read_bytes()
    generator = random.Random(0)
    for _ in range(ITERATION_COUNT):
        mutated = bytearray(content)
        for _ in range(generator.randint(1, 2)):  # in the first local header or the central directory
            mutated[generator.randrange(-160, 70)] = generator.choice([0, 1, 8, 12, 14, 93, 255])
        path.write_bytes(mutated)
        with suppress(BloodfilmError):
            assert backup.verify_backup(path) == expected


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_mutated_import_archive_is_read_or_refused(tmp_path, compression):
    with zipfile.ZipFile(path := tmp_path / "import.zip", "w", compression) as archive:
        archive.writestr("a.json", '{"features": []}')
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + b"\xff" + content[index + 1 :])
        with suppress(BloodfilmError):
            assert read_annotations(path) == [[]]
