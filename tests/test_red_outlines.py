"""Outline measurements, on normalised crops of known shapes."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bloodfilm.inference.parameters import RedCropConfig
from bloodfilm.red_cells.outlines import measure_outlines

CROP = RedCropConfig()


def draw_crop(*ellipses):
    """Draw ellipses, each given as x offset, length and width in µm, and angle in degrees."""
    mask = np.zeros((8 * CROP.size_px,) * 2, np.uint8)
    scale = 8 / CROP.um_per_px
    for offset_um, length_um, width_um, angle in ellipses:
        center = (4 * CROP.size_px + offset_um * scale, 4 * CROP.size_px)
        cv2.ellipse(mask, (center, (length_um * scale, width_um * scale), angle), CROP.red_cell_step, -1)
    crop = np.tile(np.uint8(CROP.glass_levels), (1, CROP.size_px, CROP.size_px, 1))
    crop[0, ..., 0] += cv2.resize(mask, (CROP.size_px,) * 2, interpolation=cv2.INTER_AREA)
    return crop


@settings(max_examples=30)
@given(st.floats(7, 12), st.floats(3, 7), st.floats(0, 180))
def test_ellipse_is_measured_at_any_angle(length_um, width_um, angle):
    (measured,) = measure_outlines(draw_crop((0, length_um, width_um, angle)), np.full((1, 2), length_um), CROP)
    assert measured[0] == pytest.approx(np.pi * length_um * width_um / 4, rel=0.08)
    assert measured[1:3] == pytest.approx((length_um, width_um), rel=0.1)
    assert measured[3] > 0.9


def test_separate_neighbour_is_excluded():
    (measured,) = measure_outlines(draw_crop((0, 7, 7, 0), (8, 7, 7, 0)), np.full((1, 2), 7.5), CROP)
    assert measured[1] == pytest.approx(7, abs=0.4)


@pytest.mark.parametrize("ellipses", [[], [(0, 7, 7, 0), (6, 7, 7, 0)]])
def test_empty_crop_or_merged_cell_has_no_outline(ellipses):
    assert not measure_outlines(draw_crop(*ellipses), np.full((1, 2), 7.5), CROP).any()
