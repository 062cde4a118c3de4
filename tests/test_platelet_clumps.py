"""Platelet clumps: the head on the white-cell classifier's embedding, and the rules that follow it."""

import numpy as np
import pytest
from test_red_conclusions import build_detections, build_platelets, build_red_cells

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.domain.objects import ContentClass, ObservedObjects
from bloodfilm.inference.card import CLUMP_HEAD
from bloodfilm.inference.model import Model
from bloodfilm.io.images.slide import Photo
from bloodfilm.red_cells.classification import find_clump_rows, find_non_white_boxes
from bloodfilm.services.observation import clumps
from bloodfilm.training.red_cells.clumps import fit_clump_head
from bloodfilm.training.red_cells.recipe import CONFIG
from bloodfilm.white_cells.observation import CellRegion


def copy_with_accepting_head(model):
    return model.copy_with({CLUMP_HEAD: np.eye(len(model.clump_head))[-1]})


def test_bundled_head_was_fitted_on_the_bundled_classifier(model):
    assert model.card.training["clump_head_classifier"] == model.card.sha256["describer.onnx"]


def test_fitted_head_applies_to_unscaled_embeddings():
    is_clump = np.arange(200) < 50
    embeddings = np.random.default_rng(0).normal(40, (0.01, 5), (200, 2)) + np.outer(is_clump, (0.2, 0))
    head = fit_clump_head(embeddings, is_clump)
    assert (embeddings @ head[:-1] + head[-1] > 0).tolist() == is_clump.tolist()


def test_accepted_box_is_a_clump_unless_it_is_cut_or_a_red_cell():
    records = build_detections(build_platelets(3, ContentClass.WHITE_CELL), build_red_cells(1)).records.copy()
    records["cut"][2] = True
    assert find_clump_rows(records, records["box"][1:] + 0.4, CONFIG.stain).tolist() == [1]


@pytest.mark.parametrize("is_lymphoid", [False, True])
def test_clump_leaves_the_white_cells_unless_it_may_be_a_blast(is_lymphoid):
    records = build_platelets(1, ContentClass.WHITE_CELL)
    records["clump"] = True
    mask = find_non_white_boxes(records, records["box"], np.array([is_lymphoid]), CONFIG.stain)
    assert mask.tolist() == [not is_lymphoid]


def test_analysis_reports_the_candidates_that_the_head_accepts(model):
    pixels = synthetic.generate_film((50, 50), 0.2, ["neutrophil"]).pixels
    results = [bloodfilm.analyze(pixels, model=each) for each in (model, copy_with_accepting_head(model))]
    clump_counts = [report.red.platelets.clumps for result in results for report in result.reports.values()]
    assert (clump_counts, [len(result.cells) for result in results]) == ([0, 1], [1, 0])


def test_model_without_a_head_uses_the_bundled_model(model, monkeypatch):
    monkeypatch.setattr(clumps, "_load_bundled_model", lambda provider: copy_with_accepting_head(model))
    headless = Model(model.card, {name: data for name, data in model.files.items() if name != CLUMP_HEAD})
    region = CellRegion(Photo(np.full((99, 99, 3), 200, np.uint8)), (20, 20, 80, 80), 0.2, True)
    objects = ObservedObjects(build_platelets(2))
    objects.records["box"][1] = region.box
    clumps.mark_clumps(headless, objects, [region], [None])
    assert objects.records["clump"].tolist() == objects.records["pictured"].tolist() == [False, True]
    assert list(objects.thumbnails) == [1]
