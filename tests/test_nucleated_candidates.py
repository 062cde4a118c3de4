"""The colour test that recovers white cells which the detector scores low."""

import cv2
import numpy as np
import pytest

from bloodfilm.detection import maps, tiles
from bloodfilm.detection.scale import DetectorView
from bloodfilm.inference.parameters import DetectorConfig

UM_PER_PX = 0.4
WEAK_SCORE = 0.12
PINK, BLUE, PURPLE = (215, 150, 170), (120, 130, 190), (120, 20, 170)


def get_candidate_score(red_cell_colour, colour, radius_px, config):
    pixels = np.full((40, 200, 3), 235, np.uint8)
    discs = [(20, radius_px, colour), *((x, 9, red_cell_colour) for x in (60, 100, 140, 180))]
    for x, radius, disc_colour in discs:
        cv2.circle(pixels, (x, 20), radius, disc_colour, -1)
    boxes = np.array([(x - radius, 20 - radius, x + radius, 20 + radius) for x, radius, _ in discs], float)
    detected = maps.DetectedBoxes(boxes, np.array([maps.WHITE, *[maps.RED] * 4]), np.array([WEAK_SCORE, *[0.9] * 4]))
    view = DetectorView((0, 0, 200, 40), pixels, np.zeros(0), config)
    return tiles.promote_nucleated(detected, view, UM_PER_PX).scores[0]


@pytest.mark.parametrize("red_cell_colour", [PINK, BLUE])
def test_only_a_purple_candidate_of_a_nucleus_size_is_promoted(red_cell_colour):
    config = DetectorConfig(nucleated_score=0.5)
    assert get_candidate_score(red_cell_colour, PURPLE, 8, config) == 0.5
    assert get_candidate_score(red_cell_colour, PURPLE, 4, config) == WEAK_SCORE
    assert get_candidate_score(red_cell_colour, red_cell_colour, 8, config) == WEAK_SCORE


def test_earlier_card_promotes_nothing():
    assert get_candidate_score(PINK, PURPLE, 8, DetectorConfig()) == WEAK_SCORE
