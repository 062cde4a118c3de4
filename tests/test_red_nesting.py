"""An infected red cell with two boxes counts once."""

import numpy as np
import pytest
from test_red_conclusions import build_platelets, build_red_cells, get_object_id

from bloodfilm.domain.objects import ObjectDetections
from bloodfilm.red_cells.conclusion import conclude_red_cells

CELL_BOX, PARASITE_BOX, NEIGHBOUR_BOX = (0, 0, 140, 140), (40, 40, 130, 130), (100, 0, 240, 140)


def build_field(*parts):
    records = np.concatenate([records for records, _ in parts])
    records["box"] = [box for _, box in parts]
    return records


def build_suspects(*boxes):
    return [(build_red_cells(1, infected=0.99), box) for box in boxes]


def test_nested_suspect_is_not_counted_but_neighbour_and_other_image_are():
    first = build_field(*build_suspects(PARASITE_BOX, NEIGHBOUR_BOX, CELL_BOX))
    second = build_field(*build_suspects(PARASITE_BOX))
    report, objects = conclude_red_cells(ObjectDetections.from_images({"first": first, "second": second}))
    assert objects.counted.tolist() == [False, True, True, True]
    assert (report.parasites.suspects, report.parasites.examined) == (3, 3)


@pytest.mark.parametrize("confirmed_rows", [(0,), (1,), (0, 1)])
def test_platelet_marked_as_infected_inside_a_suspect_counts_once(confirmed_rows):
    field = build_field(*build_suspects(CELL_BOX), (build_platelets(1), PARASITE_BOX))
    detections = ObjectDetections.from_images({"field": field})
    decisions = [("parasite", get_object_id(detections, row), "confirmed") for row in confirmed_rows]
    parasites = conclude_red_cells(detections, decisions=decisions)[0].parasites
    assert (parasites.confirmed, parasites.suspects, parasites.examined) == (1, 0, 1)
