"""Faults that affect only some fields of a film: patchy crenation and missing stain."""

import numpy as np
import pytest
from test_red_conclusions import build_detections, build_platelets, build_red_cells, list_alert_codes

from bloodfilm.red_cells import observation
from bloodfilm.red_cells.conclusion import conclude_red_cells
from bloodfilm.red_cells.quality import FilmFault
from bloodfilm.training.red_cells.recipe import CONFIG


def conclude_areas(*areas):
    """Each of `areas` is a list of record arrays."""
    parts = [np.concatenate(area) for area in areas]
    for index, records in enumerate(parts):
        records["area"] = index
    return conclude_red_cells(build_detections(*parts), config=CONFIG)[0]


def build_area(finding, count, platelet_count=20, unstained=False):
    parts = [build_red_cells(count, finding), build_red_cells(300 - count), build_platelets(platelet_count)]
    for records in parts:
        records["unstained"] = unstained
    return parts


def test_one_crenated_field_is_not_assessed():
    report = conclude_areas(*(build_area("echinocyte", count) for count in (250, 0, 0, 0, 0)))
    assert (report.assessed, report["echinocyte"].count) == (1200, 0)
    assert [(flag.level, flag.text) for flag in report.flags] == [("note", f"Poor film: {FilmFault.PATCHY_DRYING}")]


def test_echinocytes_in_every_field_are_graded():
    report = conclude_areas(*(build_area("echinocyte", count) for count in (100, 50, 50, 50, 50)))
    assert (report.assessed, report["echinocyte"].grade) == (1500, "moderate")


@pytest.mark.parametrize(("unstained", "expected"), [(False, (1600, "low")), (True, (0, "normal"))])
def test_unstained_fields_give_no_hypochromia_and_no_platelet_count(unstained, expected):
    pale_areas = [build_area("hypochromic", 200, 0, unstained) for _ in range(8)]
    report = conclude_areas(*pale_areas, *(build_area("normal", 0, 22) for _ in range(4)))
    assert (report["hypochromic"].count, report.platelets.level) == expected
    assert any(FilmFault.UNSTAINED in flag.text for flag in report.flags) == unstained


def test_wholly_unstained_film_has_no_platelet_level():
    report = conclude_areas(*(build_area("normal", 0, 0, unstained=True) for _ in range(4)))
    assert (report.platelets.per_1000_red, list_alert_codes(report)) == (None, set())


def test_area_is_unstained_if_its_red_cells_are_colourless(model):
    film_colours = np.array([[0.12, 0.13, 0.12], [0.04, 0.13, 0.06]], np.float32)
    records = observation.infer_records(model, np.full((2, 64, 64, 3), 200, np.uint8), film_colours)
    assert records["unstained"].tolist() == [True, False]


@pytest.mark.parametrize("finding", ["echinocyte", "target_cell"])
@pytest.mark.parametrize(("other_count", "expected"), [(0, (600, "")), (40, (900, "moderate"))])
def test_shape_is_graded_only_if_it_occurs_beyond_one_field(finding, other_count, expected):
    report = conclude_areas(*(build_area(finding, count) for count in (75, other_count, other_count)))
    assert (report.assessed, report[finding].grade) == expected
