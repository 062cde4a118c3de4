"""The finding table is consistent, and one new row in it reaches every output."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import read_csv

import bloodfilm
from bloodfilm.app.api.catalog import build_catalog
from bloodfilm.domain.edits import Topic
from bloodfilm.domain.findings import FINDINGS, FindingKind, Lineage, list_choices
from bloodfilm.domain.vocabulary import SUBTYPES
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.exporting import export
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.review import editing
from bloodfilm.store.store import Store

NEW_ROW = """
[cabot_rings]
label = "Cabot rings"
lineage = "red_cell"
kind = "inclusion"
grades = {}
loinc = { grade = "7793-3" }
"""


def grade_and_export(output_directory):
    """Run in a subprocess on a copy of the package, because the table is read at import."""
    store = Store(output_directory)
    (specimen,) = store.specimens.list_all()
    before = conclude(store, specimen.id).report.red.not_assessed
    editing.record_decisions(store, specimen.id, Topic.GRADE, {"cabot_rings": "moderate"})
    after = conclude(store, specimen.id).report.red.not_assessed
    publish(store)
    for name in ("hl7", "fhir"):
        export(store, name, output_directory.with_name(name))
    catalog = build_catalog({"cell_type": []}, SUBTYPES)
    print(json.dumps([before, after, catalog.labels["cabot_rings"], catalog.grades]))


def read_texts(directory, pattern):
    return "".join(path.read_text(encoding="utf-8") for path in directory.rglob(pattern))


def test_new_inclusion_row_reaches_page_report_tables_hl7_and_fhir(out, tmp_path):
    package = shutil.copytree(Path(bloodfilm.__file__).parent, tmp_path / "site" / "bloodfilm")
    with (package / "domain" / "findings.toml").open("a", encoding="utf-8") as file:
        file.write(NEW_ROW)
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    stdout = subprocess.check_output([sys.executable, __file__, out], env=environment)
    not_assessed_before, not_assessed_after, page_label, page_grades = json.loads(stdout)
    assert set(not_assessed_before) - set(not_assessed_after) == {"cabot rings"}
    assert (page_label, page_grades) == ("Cabot rings", ["none", "few", "moderate", "many"])
    assert "Cabot rings: moderate" in read_texts(out / "specimens", "*.html")
    assert {row["finding"]: row["grade"] for row in read_csv(out / "findings.csv")}["cabot_rings"] == "moderate"
    (segment,) = (line for line in read_texts(tmp_path / "hl7", "*.hl7").splitlines() if "7793-3" in line)
    assert segment.split("|")[5].startswith("moderate")
    resources = (entry["resource"] for entry in json.loads(read_texts(tmp_path / "fhir", "[!.]*.json"))["entry"])
    (observation,) = (resource for resource in resources if "7793-3" in str(resource.get("code")))
    assert observation["valueCodeableConcept"]["coding"][0]["code"] == "moderate"


@pytest.mark.parametrize("lineage", Lineage)
def test_shortcuts_are_unique_within_a_gallery(lineage):
    shortcuts = [row.shortcuts[lineage] for row in list_choices(lineage)]
    assert len(set(shortcuts)) == len(shortcuts)


def test_subtypes_have_a_type_as_parent_and_grade_limits_ascend():
    for row in FINDINGS.values():
        assert (row.kind is FindingKind.SUBTYPE) == (bool(row.parent) and FINDINGS[row.parent].kind is FindingKind.TYPE)
        limits = [row.grades[grade] for grade in ("few", "moderate", "many") if grade in (row.grades or {})]
        assert limits == sorted((row.grades or {}).values())


if __name__ == "__main__":
    grade_and_export(Path(sys.argv[1]))
