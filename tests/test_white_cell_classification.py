"""A cell's verdict among the other cells of its film."""

import numpy as np
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.inference.parameters import Calibration
from bloodfilm.white_cells.blasts import adjust_blast_probabilities
from bloodfilm.white_cells.classification import classify_cells
from bloodfilm.white_cells.probabilities import HeadProbabilities

TYPES = ("lymphocyte", "blast", "smudge_cell")
CALIBRATION = Calibration(possible_blast=0.06)


def build_adjusted_heads(probabilities, nucleus_um2, nc_ratio, film_um2=60):
    """The heads of a film whose first cell is this one, and whose others are twenty plain lymphocytes."""
    head = HeadProbabilities(TYPES, np.array([probabilities, *[(0.998, 0.001, 0.001)] * 20]), np.zeros(21))
    areas_um2 = np.array([nucleus_um2, *[film_um2] * 20], float)
    return adjust_blast_probabilities({"cell_type": head}, CALIBRATION, areas_um2, np.full(21, nc_ratio))


def is_marked(*cell, **film):
    return classify_cells(build_adjusted_heads(*cell, **film), CALIBRATION, np.full(21, "", object))["possible_blast"][
        0
    ]


def test_low_probability_cell_is_marked_if_larger_than_film_lymphocytes():
    suspect = (0.799, 0.2, 0.001)
    assert is_marked(suspect, 100, 0.68)
    assert not is_marked(suspect, 60, 0.66)
    assert not is_marked(suspect, 100, 0.66, film_um2=100)


def test_a_small_suspect_with_hardly_any_cytoplasm_stays_marked():
    assert is_marked((0.849, 0.15, 0.001), 60, 0.85)


@given(st.floats(10, 300) | st.just(np.nan), st.floats(0.1, 1) | st.just(np.nan), st.floats(0.5, 0.89))
def test_no_measurement_clears_a_likely_blast_or_moves_another_types_probability(nucleus_um2, nc_ratio, blast):
    probabilities = (0.9 - blast, blast, 0.1)
    assert is_marked(probabilities, nucleus_um2, nc_ratio)
    after = build_adjusted_heads(probabilities, nucleus_um2, nc_ratio)["cell_type"].probabilities[0]
    assert np.allclose([after.sum(), after[2]], [1, 0.1])


def test_plausibly_abnormal_cell_is_not_classified_as_mature():
    names = ("lymphocyte", "monocyte", "immature_granulocyte", "blast")
    probabilities = np.array([(0.97, 0, 0, 0.03), (0, 0.97, 0, 0.03), (0, 0.8, 0.2, 0), (0, 0.9, 0.1, 0)])
    columns = classify_cells(
        {"cell_type": HeadProbabilities(names, probabilities, np.zeros(4))}, CALIBRATION, np.full(4, "", object)
    )
    assert columns["reason"].tolist() == ["", "possible blast", "doubtful", ""]


def test_plausibly_mature_cell_is_not_classified_as_immature():
    head = HeadProbabilities(("neutrophil", "immature_granulocyte"), np.array([(0.3, 0.7), (0.1, 0.9)]), np.zeros(2))
    assert classify_cells({"cell_type": head}, CALIBRATION, np.full(2, "", object))["reason"].tolist() == [
        "doubtful",
        "",
    ]


@given(st.floats(0.001, 0.998))
def test_cell_marked_by_parent_model_is_never_classified_as_mature(blast):
    parent = HeadProbabilities(TYPES, np.array([(0.999 - blast, blast, 0.001)]), np.zeros(1))
    adapted = HeadProbabilities(TYPES, np.array([(0.998, 0.001, 0.001)]), np.zeros(1))
    no_fault = np.array([""], object)
    before = classify_cells({"cell_type": parent}, CALIBRATION, no_fault)
    after = classify_cells({"cell_type": adapted, "guard:cell_type": parent}, CALIBRATION, no_fault)
    assert (after["cell_type"] == "unidentified") == before["possible_blast"]
    assert after["possible_blast"] or blast < 0.3


def test_duplicate_photo_changes_no_classification(tmp_path, model):
    for name, types in (("a", ["lymphocyte", "blast"]), ("b", ["neutrophil"] * 3)):
        pixels = synthetic.generate_film((70, 60), types=types, seed=len(types)).pixels
        save_image(pixels, tmp_path / f"{name}.png")
    before = bloodfilm.analyze(tmp_path, model=model).cells
    save_image(pixels, tmp_path / "c.png")
    after = bloodfilm.analyze(tmp_path, model=model).cells.counted
    assert len(before) == 5
    assert sorted(after["blast_probability"]) == sorted(before["blast_probability"])
