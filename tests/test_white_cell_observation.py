"""From the describer's outputs to outlines, lobes and what is reported of a cell."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain import geometry
from bloodfilm.domain.cells import Reason
from bloodfilm.domain.geometry import pack_outline
from bloodfilm.domain.observation import CellCrop, Detection
from bloodfilm.domain.vocabulary import MATURE, TYPES
from bloodfilm.inference.parameters import Calibration
from bloodfilm.interchange.annotations.masks import paint_outline
from bloodfilm.white_cells import morphology
from bloodfilm.white_cells.classification import accept_detection, classify_cells, classify_without_context
from bloodfilm.white_cells.nesting import find_nested_detections
from bloodfilm.white_cells.probabilities import HeadProbabilities


def draw_disc(x, y, radius):
    return (radius - np.hypot(*(np.indices((128, 128)) + 0.5 - np.array([y, x])[:, None, None]))).astype(np.float32)


def test_measurements_of_known_shapes():
    traced = morphology.trace_cell(
        np.stack([draw_disc(64, 64, 40), np.maximum(draw_disc(46, 64, 14), draw_disc(82, 64, 14))]), 128
    )
    measured = morphology.measure(traced, 0.2)
    assert measured["diameter_um"] == pytest.approx(16, abs=0.2)
    assert measured["nucleus_area_um2"] == pytest.approx(2 * math.pi * 2.8**2, rel=0.02)
    assert measured["circularity"] > 0.96
    assert not {"diameter_um", "cell_area_um2", "nucleus_area_um2"} & morphology.measure(traced, None).keys()


@given(st.floats(20, 45), st.floats(55, 75), st.sampled_from([0.5, 1.0, 3.0]))
def test_an_outline_with_a_ring_nucleus_survives_storage_and_drawing(radius, x, zoom):
    logits = np.stack([draw_disc(x, 64, radius), np.minimum(draw_disc(x, 64, radius - 4), -draw_disc(x, 64, 6))])
    traced = morphology.trace_cell(logits, 128)
    side = int(128 * zoom)
    labels = np.zeros((side, side), np.uint8)
    paint_outline(labels, geometry.unpack_outline(geometry.pack_outline((0, 0, zoom), traced.cell, traced.nucleus)))
    expected = sum(cv2.resize(plane, (side, side)) > 0 for plane in logits)
    assert (labels == expected).mean() > 0.975
    rim_px = ((labels > 0).sum() - (expected > 0).sum()) / (2 * math.pi * radius * zoom)
    assert abs(rim_px) < max(0.35, 0.32 * zoom)  # about a third of a pixel of the coarser grid
    assert labels[side // 2, int(x * zoom)] == 1


def count_mask_lobes(nucleus, chromatin=None):
    """`chromatin` is what is painted dark: by default all of the nucleus."""
    pixels = np.full((128, 128, 3), 190, np.uint8)
    pixels[nucleus if chromatin is None else chromatin] = 40
    return morphology.count_lobes(pixels, (draw_disc(64, 64, 50) > 0).view(np.uint8), nucleus.view(np.uint8))


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_lobes_that_touch_are_counted(count):
    assert count_mask_lobes(np.any([draw_disc(32 + 21 * lobe, 64, 11) > 0 for lobe in range(count)], axis=0)) == count


def test_cleft_separates_lobes_but_small_holes_do_not():
    nucleus = (draw_disc(54, 64, 16) > 0) | (draw_disc(74, 64, 16) > 0)
    rows, columns = np.indices(nucleus.shape)
    assert count_mask_lobes(nucleus) == 1
    assert count_mask_lobes(nucleus, nucleus & (columns // 2 != 32)) == 2
    assert count_mask_lobes(nucleus, nucleus & ~((rows % 7 < 2) & (columns % 7 < 2))) == 1


def test_a_band_is_one_lobe():
    band = (draw_disc(64, 64, 32) > 0) & (draw_disc(64, 64, 17) < 0)
    band[75:] = False
    assert count_mask_lobes(band) == 1


def classify_weights(weights, unfamiliarity=0.0):
    heads = {
        "cell_type": HeadProbabilities(TYPES, np.array([weights]) / sum(weights), np.array([unfamiliarity])),
        "granularity": HeadProbabilities(("no", "yes"), np.array([[0.2, 0.8]]), np.zeros(1)),
    }
    columns = classify_cells(heads, Calibration(), np.array([Reason.NONE.value], object))
    return {name: column[0] for name, column in columns.items()}


@given(st.lists(st.floats(1e-4, 1).map(lambda value: value**4), min_size=11, max_size=11), st.floats(0, 1))
def test_a_possible_blast_is_never_reported_as_mature_or_left_out_of_the_rows(weights, unfamiliarity):
    row = classify_weights(weights, unfamiliarity)
    blast = weights[TYPES.index("blast")] / sum(weights)
    threshold = min(0.5, Calibration().possible_blast * Calibration().blasts.marking_factors.get(row["best_guess"], 1))
    assert row["possible_blast"] == (blast >= threshold or row["best_guess"] == "blast")
    assert not (row["possible_blast"] and row["cell_type"] in (*MATURE, "platelet", "artefact"))
    assert (row["cell_type"] == "unidentified") == bool(row["reason"])


@pytest.mark.parametrize(
    ("name", "granularity", "extrapolated"),
    [("monocyte", "yes", False), ("blast", "yes", True), ("platelet", "", False)],
)
def test_attributes_outside_the_mature_types(name, granularity, extrapolated):
    row = classify_weights([1000 if other == name else 1 for other in TYPES])
    assert (row["cell_type"], row["granularity"], row["extrapolated"]) == (name, granularity, extrapolated)


@pytest.mark.parametrize(
    ("weights", "detector_score", "expected"),
    [
        ({"artefact": 9000}, 0.8, None),
        ({"artefact": 60}, 0.9, "unidentified"),
        ({"artefact": 9000, "blast": 2000}, 0.3, None),
        ({"artefact": 5000, "blast": 4000}, 0.7, "unidentified"),
        ({"artefact": 4000, "blast": 5000}, 0.3, "blast"),
        ({"lymphocyte": 9000, "blast": 2000}, 0.3, "unidentified"),
        ({"platelet": 9000}, 0.9, None),
        ({"monocyte": 50, "lymphocyte": 50}, 0.4, None),
        ({"monocyte": 9000}, 0.4, "monocyte"),
    ],
)
def test_detection_acceptance(model, weights, detector_score, expected):
    card = replace(model.card, heads={"cell_type": list(TYPES)}, calibration=Calibration())
    logits = np.log([weights.get(name, 1) for name in TYPES])
    detection = Detection((0, 0, 9, 9), Reason.NONE, 1.0, {}, logits, np.zeros(1), CellCrop(b"", (0, 0, 9), None))
    kept = accept_detection(
        card, detection, next(classify_without_context(card, [detection]).records()), detector_score
    )
    assert (kept and classify_without_context(card, [kept])["cell_type"][0]) == expected


def create_square_detection(left, top, side):
    corners = np.array([(0, 0), (side, 0), (side, side), (0, side)])
    crop = CellCrop(b"", (left, top, side), pack_outline((left, top, 1), corners, []))
    return Detection((left, top, side, side), Reason.NONE, 1, {}, np.zeros(1), np.zeros(1), crop)


@pytest.mark.parametrize(
    ("left", "is_possible_blast", "is_nested"),
    [
        (60, (False, False), True),
        (60, (True, True), True),
        (60, (True, False), True),
        (60, (False, True), False),
        (70, (False, False), False),
    ],
)
def test_lobe_inside_a_cell_is_no_further_cell(left, is_possible_blast, is_nested):
    detections = [create_square_detection(0, 0, 100), create_square_detection(left, 20, 42)]
    assert find_nested_detections(detections, is_possible_blast).tolist() == [False, is_nested]
