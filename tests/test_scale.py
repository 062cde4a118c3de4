"""The scale of a photo, alone and among its specimen's others."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm import Model
from bloodfilm.detection.scale import (
    BY_RED_CELLS,
    BY_SPECIMEN,
    BY_USER,
    BY_WHITE_CELL,
    compute_expected_scales,
    estimate_scale,
)
from bloodfilm.domain.observation import ImageKind, ImageRecord
from bloodfilm.domain.specimen import Settings
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.services.observation.images import observe_photos


def create_record(um_per_px, source=BY_RED_CELLS, width=800, height=600):
    return ImageRecord(um_per_px=um_per_px, scale_source=source, width=width, height=height, kind=ImageKind.FIELD)


@pytest.mark.parametrize(
    "odd",
    [create_record(0.6), create_record(0.07), create_record(None, BY_WHITE_CELL), create_record(None, "", 600, 800)],
)
def test_outlier_estimate_gets_common_scale(odd):
    assert compute_expected_scales([create_record(0.1), odd, create_record(0.1)]) == [None, pytest.approx(0.1), None]


@pytest.mark.parametrize("odd", [create_record(0.6, BY_USER), create_record(0.6, width=1000)])
def test_user_scale_and_other_camera_are_unchanged(odd):
    assert compute_expected_scales([create_record(0.1), odd, create_record(0.1)]) == [None] * 3


@given(st.lists(st.floats(0.096, 0.104), min_size=3), st.lists(st.floats(0.24, 0.26), min_size=3))
def test_two_objectives_keep_their_scales(high_power, low_power):
    assert not any(compute_expected_scales([create_record(scale) for scale in high_power + low_power]))


def test_expected_scale_requires_confirmation_by_cells(model, field):
    image = Photo(field.pixels)
    kept = estimate_scale(image, model.detector, expected_um_per_px=0.11)
    assert (kept.um_per_px, kept.source) == (0.11, BY_SPECIMEN)
    refused = estimate_scale(image, model.detector, expected_um_per_px=0.04)
    assert (refused.um_per_px, refused.source) == (pytest.approx(0.1, rel=0.1), BY_RED_CELLS)


def test_blank_photo_shows_no_blood_at_expected_scale(model):
    assert not estimate_scale(
        Photo(np.full((600, 800, 3), 220, np.uint8)), model.detector, expected_um_per_px=0.1
    ).shows_blood


def test_detector_thresholds_come_from_the_model_card(model, field):
    def count_red_cells(**fields):
        card = replace(model.card, detector=replace(model.card.detector, **fields))
        (observation,) = observe_photos(Model(card, model.files), [Scene("", Photo(field.pixels))], Settings())
        return observation.record.red_cells

    assert count_red_cells(min_scores=(0.3, 1.0, 0.35)) == 0 < count_red_cells()
