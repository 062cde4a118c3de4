"""The film-level parasite decision, the suggested stages, and white-cell candidates that are no white cells."""

from dataclasses import replace

import numpy as np
import pytest
from test_red_conclusions import add_outlines, build_detections, build_platelets, build_red_cells, list_alert_codes

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.domain.objects import ContentClass, DetectionOrigin
from bloodfilm.inference.parameters import RedCellConfig, RedShapeConfig, RedStainConfig
from bloodfilm.red_cells.classification import find_non_white_boxes, reclassify_nuclei
from bloodfilm.red_cells.conclusion import conclude_red_cells
from bloodfilm.training.red_cells import recipe

STAIN = RedStainConfig(
    background_weight=1, suspect_margin_weight=1, non_white_probability=0.9, min_platelet_probability=0.8
)


def conclude(*parts):
    return conclude_red_cells(build_detections(*parts), config=RedCellConfig(stain=STAIN))[0]


@pytest.mark.parametrize(("background", "expected"), [(0.01, 5), (0.5, 0)])
def test_score_that_is_a_suspect_in_a_clean_field_is_none_in_a_dirty_one(background, expected):
    report = conclude(build_red_cells(5, infected=0.95), build_red_cells(200, infected=background))
    assert report.parasites.suspects == expected


def test_high_parasitaemia_is_no_background():
    report = conclude(build_red_cells(120, infected=0.97), build_red_cells(80, infected=0.01))
    assert report.parasites.suspects == 120


@pytest.mark.parametrize(("probability", "expected"), [(0.999, True), (0.8, False)])
def test_one_clear_parasite_raises_the_alert_and_one_marginal_suspect_does_not(probability, expected):
    report = conclude(build_red_cells(1, infected=probability), build_red_cells(500, infected=0.01))
    assert report.parasites.suspects == 1
    assert ("parasites_suspected" in list_alert_codes(report)) == expected


def test_stages_are_suggested_by_frequency_and_are_no_result():
    infected = build_red_cells(30, infected=0.99)
    infected["stages"] = np.repeat(np.eye(4), [8, 1, 0, 21], axis=0)
    report = conclude(infected, build_red_cells(500))
    assert (report.parasites.suggested_stages, report.parasites.stages) == (("gametocyte", "ring"), ())
    assert report.flags[0].text.endswith("30 (some look like gametocytes, rings)")


def test_only_a_sure_red_cell_or_platelet_leaves_the_white_cells():
    records = np.concatenate(
        [build_red_cells(2, infected=0.5), build_platelets(1), build_platelets(1, ContentClass.WHITE_CELL)]
    )
    records["contents"][1, [ContentClass.RED_CELL, ContentClass.WHITE_CELL]] = 0.3, 0.2
    records["origin"] = DetectionOrigin.WHITE_CELL
    detections = build_detections(records)
    boxes = detections.boxes + 0.4
    is_lymphoid = np.zeros(4, bool)
    assert find_non_white_boxes(detections.records, boxes, is_lymphoid, STAIN).tolist() == [True, False, True, False]
    assert not find_non_white_boxes(detections.records, boxes, ~is_lymphoid, STAIN).any()
    assert not find_non_white_boxes(detections.records, boxes, is_lymphoid, RedStainConfig()).any()


def test_bundled_card_has_the_parameters_of_the_recipe(model):
    assert model.card.red_cells == recipe.CONFIG


def test_analysis_drops_white_cell_candidates_by_the_limit_in_the_card(model):
    pixels = synthetic.generate_film((50, 50), 0.2, ["lymphocyte"]).pixels
    red_cells = model.card.red_cells
    strict = model.copy_with({}, red_cells=replace(red_cells, stain=replace(red_cells.stain, non_white_probability=0)))
    assert [len(bloodfilm.analyze(pixels, model=each).cells) for each in (model, strict)] == [1, 0]


def test_doubtful_platelet_is_not_counted():
    doubtful = build_platelets(7)
    doubtful["contents"][:, [ContentClass.PLATELET, ContentClass.DIRT]] = 0.7, 0.3
    assert conclude(build_red_cells(400), build_platelets(20), doubtful).platelets.count == 20


def test_small_and_large_cells_are_counted_from_their_outlines():
    parts = [
        add_outlines(build_red_cells(count), area, 7, 7, 0.98) for count, area in ((1000, 42), (60, 28), (140, 60))
    ]
    report = conclude(*parts)
    assert (report.small_cells, report.large_cells, report.anisocytosis.grade) == (60, 140, "moderate")


@pytest.mark.parametrize(("other_count", "expected"), [(10, "possible_microangiopathy"), (30, "fragments_to_review")])
def test_fragments_among_several_ungraded_shapes_are_not_urgent(other_count, expected):
    others = [build_red_cells(other_count, name) for name in ("teardrop", "elliptocyte", "echinocyte")]
    report = conclude(build_red_cells(15, "schistocyte"), build_red_cells(1000), *others)
    assert list_alert_codes(report) == {expected, "platelets_low"}


@pytest.mark.parametrize(("clear_count", "expected"), [(0, 0), (30, 90)])
def test_doubtful_cells_are_suspects_only_in_a_clearly_infected_film(clear_count, expected):
    parts = [build_red_cells(count, infected=score) for count, score in ((clear_count, 0.999), (60, 0.7), (200, 0.01))]
    config = RedCellConfig(stain=replace(STAIN, film_prior_weight=1))
    assert conclude_red_cells(build_detections(*parts), config=config)[0].parasites.suspects == expected


def test_sickle_shaped_object_that_is_no_clean_red_cell_is_not_counted():
    parts = [build_red_cells(count, "sickle_cell", infected=score) for count, score in ((3, 0.05), (8, 0.5))]
    config = RedCellConfig(RedShapeConfig(min_sickle_clean_probability=0.8))
    assert (
        conclude_red_cells(build_detections(*parts, build_red_cells(500)), config=config)[0]["sickle_cell"].count == 3
    )


@pytest.mark.parametrize(("origin", "expected"), [(DetectionOrigin.RED_CELL, 90), (DetectionOrigin.WHITE_CELL, 0)])
def test_white_cell_boxes_gain_nothing_from_a_clean_field(origin, expected):
    candidates = np.concatenate([build_red_cells(30, infected=0.85), build_red_cells(60, infected=0.6)])
    candidates["origin"] = origin
    detections = build_detections(candidates, build_red_cells(2000, infected=0.001))
    assert conclude_red_cells(detections, config=recipe.CONFIG)[0].parasites.suspects == expected


def test_candidate_leaves_the_white_cells_when_its_box_is_also_a_red_cells():
    detections = build_detections(build_red_cells(1))
    assert find_non_white_boxes(detections.records, detections.boxes, np.ones(1, bool), STAIN).all()


@pytest.mark.parametrize(
    ("content", "expected"), [(ContentClass.PLATELET, (1, 0)), (ContentClass.CLUMP, (0, 1))], ids=["giant", "clump"]
)
def test_white_cell_box_can_be_a_giant_platelet_or_a_clump(content, expected):
    candidate = build_platelets(1, content, diameter_um=8)
    candidate["origin"] = DetectionOrigin.WHITE_CELL
    candidate["contents"][:, [content, ContentClass.WHITE_CELL]] = 0.98, 0.02
    platelets = conclude_red_cells(build_detections(candidate), config=recipe.CONFIG)[0].platelets
    assert (platelets.giant, platelets.clumps) == expected


def test_dense_nucleus_is_no_parasite_and_stays_a_white_cell():
    records = build_red_cells(2, infected=0.99, density=[1.5, 3.5])
    records["origin"] = DetectionOrigin.WHITE_CELL
    reclassify_nuclei(records, recipe.CONFIG.stain)
    detections = build_detections(records)
    assert records["contents"].argmax(axis=1).tolist() == [ContentClass.INFECTED, ContentClass.WHITE_CELL]
    is_non_white = find_non_white_boxes(detections.records, detections.boxes, np.ones(2, bool), recipe.CONFIG.stain)
    assert is_non_white.tolist() == [True, False]


@pytest.mark.parametrize(("count", "probability", "expected"), [(3, 0.9, set()), (3, 0.999, {"parasites_suspected"})])
def test_small_film_needs_several_clear_suspects_for_the_alert(count, probability, expected):
    detections = build_detections(build_red_cells(count, infected=probability), build_red_cells(250, infected=0.01))
    report, _ = conclude_red_cells(detections, config=recipe.CONFIG)
    assert (report.parasites.suspects, list_alert_codes(report)) == (count, expected)


@pytest.mark.parametrize(("clear_count", "expected"), [(0, (0, 1)), (30, (31, 0))])
def test_giant_platelet_is_a_suspect_only_in_a_clearly_infected_film(clear_count, expected):
    giant = build_platelets(1, diameter_um=9)
    giant["origin"] = DetectionOrigin.WHITE_CELL
    parts = giant, build_platelets(20), build_red_cells(clear_count, infected=0.99), build_red_cells(500, infected=0.01)
    report, _ = conclude_red_cells(build_detections(*parts), config=recipe.CONFIG)
    assert (report.parasites.suspects, report.platelets.giant) == expected


def test_dense_nucleus_in_a_platelet_box_is_no_giant_platelet():
    candidates = build_platelets(2, diameter_um=8)
    candidates["density"] = 1.5, 3.5
    assert conclude_red_cells(build_detections(candidates), config=recipe.CONFIG)[0].platelets.count == 1
