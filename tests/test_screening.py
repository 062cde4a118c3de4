"""The shortcuts that spare a network: screening of red cells, of white-cell candidates, and of further views."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.domain.objects import OBJECT_DTYPE, ContentClass, DetectionOrigin
from bloodfilm.domain.red_cell_report import Finding
from bloodfilm.inference.card import RED_SCREENING
from bloodfilm.inference.model import Model
from bloodfilm.red_cells import crops, observation
from bloodfilm.red_cells.classification import find_red_cell_boxes
from bloodfilm.synthetic.red_cells import RedCellForm
from bloodfilm.white_cells.observation import classify_crops

UM_PER_PX = 0.2


@pytest.fixture(scope="module")
def unscreened_model(model):
    return Model(model.card, {name: data for name, data in model.files.items() if name != RED_SCREENING})


@pytest.fixture(scope="module")
def film():
    forms = dict.fromkeys((RedCellForm.SCHISTOCYTE, RedCellForm.TEARDROP, RedCellForm.INFECTED), 0.05)
    return synthetic.generate_film(
        (140, 120), UM_PER_PX, ["neutrophil"], spread=synthetic.CellDistribution(forms=forms)
    )


def test_model_with_own_red_networks_is_not_screened_by_the_bundled_one(model, unscreened_model):
    assert model.red_screening is not None
    assert unscreened_model.red_screening is None


def test_screening_keeps_parasites_and_abnormal_shapes(model, unscreened_model, film):
    screened, unscreened = (
        bloodfilm.analyze(film.pixels, um_per_px=UM_PER_PX, model=candidate).reports["image"].red
        for candidate in (model, unscreened_model)
    )
    assert screened.parasites.suspects == unscreened.parasites.suspects > 0
    screened_counts, unscreened_counts = (
        {row.finding: row.count for row in report.findings if row.finding in (Finding.SCHISTOCYTE, Finding.TEARDROP)}
        for report in (screened, unscreened)
    )
    assert screened_counts == unscreened_counts
    assert all(screened_counts.values())


def test_screening_keeps_the_probabilities_of_possible_parasites(model, unscreened_model, film):
    screened, unscreened = (
        bloodfilm.analyze(film.pixels, um_per_px=UM_PER_PX, model=candidate).objects["image"].parasite_probabilities
        for candidate in (model, unscreened_model)
    )
    assert screened.tolist() != unscreened.tolist()
    assert np.flatnonzero(screened > 0.5).tolist() == np.flatnonzero(unscreened > 0.5).tolist()
    is_possible = np.maximum(screened, unscreened) >= 0.5
    assert is_possible.any()
    assert logit(screened[is_possible]) == pytest.approx(logit(unscreened[is_possible]), abs=0.12)


def test_no_cell_is_screened_beside_a_possible_parasite_in_a_small_field(model, unscreened_model):
    spread = synthetic.CellDistribution(forms={RedCellForm.INFECTED: 0.1})
    pixels = synthetic.generate_film((60, 60), UM_PER_PX, [], spread=spread).pixels
    screened, unscreened = (
        bloodfilm.analyze(pixels, um_per_px=UM_PER_PX, model=candidate).objects["image"].parasite_probabilities
        for candidate in (model, unscreened_model)
    )
    assert screened.max() > 0.9
    assert screened.tolist() == unscreened.tolist()


@pytest.mark.parametrize("origin", list(DetectionOrigin))
def test_only_detected_red_cells_are_screened(model, unscreened_model, film, origin):
    area = crops.ScaledArea(film.pixels, np.zeros(2), np.ones(2), model.card.red_cells.crops)
    pixels = area.extract_crops(np.random.default_rng(0).uniform(0, 600, (40, 2)))
    screened, unscreened = (
        observation.infer_records(candidate, pixels, crops.USUAL_RED_CELL, origin).tobytes()
        for candidate in (model, unscreened_model)
    )
    assert (screened != unscreened) == (origin == DetectionOrigin.RED_CELL)


@pytest.mark.parametrize(
    ("red_probability", "density", "is_skipped"), [(0.95, 1.1, True), (0.95, 2.0, False), (0.8, 1.1, False)]
)
def test_only_sure_and_pale_red_cells_skip_the_classifier(model, red_probability, density, is_skipped):
    records = np.zeros(1, OBJECT_DTYPE)
    records["box"] = 0, 0, 40, 40
    records["density"] = density
    records["contents"][0, ContentClass.RED_CELL] = red_probability
    boxes = np.array([[0.2, 0, 40, 40], [50, 0, 90, 40]])
    assert find_red_cell_boxes(records, boxes, model.card.red_cells.stain).tolist() == [is_skipped, False]


@pytest.mark.parametrize(("thorough", "view_count"), [(False, 2), (True, 4)])
def test_two_views_that_agree_are_enough(model, thorough, view_count):
    uncertain_model = model.copy_with({}, calibration=replace(model.card.calibration, second_look=1.0))
    pixels = synthetic.generate_film((21.76, 21.76), model.card.um_per_px, ["neutrophil"]).pixels
    (output,) = classify_crops(uncertain_model, [pixels], thorough)
    assert len(output.views) == view_count
