"""The film-level mixture model, and the flags for the pattern of a whole film."""

from collections import Counter
from dataclasses import astuple, replace

import numpy as np
import pytest

from bloodfilm.domain.cells import Cells, WhiteCells
from bloodfilm.domain.details import Details
from bloodfilm.domain.red_cell_report import PlateletLevel
from bloodfilm.domain.vocabulary import WHITE
from bloodfilm.inference.model import Model
from bloodfilm.white_cells.blasts import BlastEvidence, apply_mixture, decide_blast_alert
from bloodfilm.white_cells.conclusion import compute_differential, compute_manual_differential
from bloodfilm.white_cells.counts import Tally
from bloodfilm.white_cells.flags import list_blast_flags
from bloodfilm.white_cells.mixture import estimate_blast_probabilities, fit_lab_mixture
from bloodfilm.white_cells.patterns import list_pattern_flags
from bloodfilm.white_cells.probabilities import HeadProbabilities
from bloodfilm.white_cells.rules import CountingConfig

CALIBRATION = Model.load().card.calibration
CONFIG = CALIBRATION.mixture
NORMAL = {"neutrophil": 120, "lymphocyte": 60, "monocyte": 14, "eosinophil": 6}
MONONUCLEAR = {"neutrophil": 20, "lymphocyte": 170, "monocyte": 10}
BORDERLINE = {"neutrophil": 90, "lymphocyte": 100, "monocyte": 10}


def draw_scores(mean, count, seed=0):
    return np.random.default_rng(seed).logistic(mean, 0.6, count)


def estimate(scores, granulocyte_count, config=CONFIG):
    return estimate_blast_probabilities(scores, np.ones(len(scores)), granulocyte_count, config)


def list_codes(counts, age_years=None, **details):
    if age_years is not None:
        details |= {"collected": "2020-06-01", "birth_date": f"{2020 - age_years}-01-01"}
    return [flag.code for flag in compute_manual_differential("", counts, Details(**details), CountingConfig()).flags]


@pytest.mark.parametrize("lab_offset", [-7, -5, -3, -2.5])
def test_normal_film_has_no_blasts_at_any_lab_offset(lab_offset):
    assert estimate(draw_scores(lab_offset, 38), 62).sum() < 2


def test_low_scoring_population_is_blasts_only_without_granulocytes():
    assert estimate(draw_scores(-1, 95), 5).mean() > 0.8
    assert estimate(draw_scores(-2, 38), 62).mean() < 0.1


def test_lymphocytosis_with_clear_scores_has_no_blasts():
    assert estimate(draw_scores(-6, 95), 5).sum() < 1


@pytest.mark.parametrize(
    ("nucleus_um2", "neutrophil_count", "has_blasts"),
    [(30, 5, True), (60, 5, False), (np.nan, 5, False), (30, 150, False)],
)
def test_shrunken_cells_with_low_scores_are_blasts_only_without_granulocytes(nucleus_um2, neutrophil_count, has_blasts):
    blast = 1 / (1 + np.exp(-draw_scores(-4, 90)))
    rows = np.vstack([np.column_stack([0 * blast, 1 - blast, blast]), [(1 - 2e-6, 1e-6, 1e-6)] * neutrophil_count])
    types = HeadProbabilities(("neutrophil", "lymphocyte", "blast"), rows, np.zeros(len(rows)))
    adjusted = apply_mixture(types, types, CONFIG, np.ones(len(rows), bool), np.full(len(rows), nucleus_um2))
    assert np.mean(adjusted.top_labels[:90] == "blast") == pytest.approx(float(has_blasts), abs=0.1)


@pytest.mark.parametrize(("mean", "monocyte_count", "has_blasts"), [(-2, 50, True), (-6, 50, False), (-2, 10, False)])
def test_excess_of_doubtful_monocytes_is_blasts(mean, monocyte_count, has_blasts):
    blast = 1 / (1 + np.exp(-np.r_[draw_scores(mean, monocyte_count), draw_scores(-4, 10)]))
    is_monocyte = np.arange(len(blast)) < monocyte_count
    rows = np.column_stack([0 * blast, (1 - blast) * is_monocyte, (1 - blast) * ~is_monocyte, blast])
    rows = np.vstack([rows, [(1 - 3e-6, 1e-6, 1e-6, 1e-6)] * (100 - len(rows))])
    types = HeadProbabilities(("neutrophil", "monocyte", "lymphocyte", "blast"), rows, np.zeros(100))
    adjusted = apply_mixture(types, types, CONFIG, np.ones(100, bool), np.full(100, 70.0))
    assert np.mean(adjusted.top_labels[:monocyte_count] == "blast") == pytest.approx(float(has_blasts), abs=0.2)


def test_two_populations_are_separated():
    probabilities = estimate(np.r_[draw_scores(-6, 30), draw_scores(0, 30)], 40)
    assert probabilities[:30].mean() < 0.1
    assert probabilities[30:].mean() > 0.9


@pytest.mark.parametrize("seed", range(10))
def test_probability_rises_with_score_in_any_film(seed):
    rng = np.random.default_rng(seed)
    scores = np.sort(rng.normal(rng.uniform(-9, 6), rng.uniform(0.1, 8), rng.integers(1, 3000)))
    probabilities = estimate(scores, rng.integers(0, 3000))
    assert (probabilities >= 0).all() and (probabilities <= 1).all()
    assert (np.diff(probabilities) > -1e-3).all()


def test_lab_fit_clears_a_lymphocytosis_where_patients_blasts_score_alike():
    config = replace(CONFIG, blast_mean_sd=1.3, blast_film_sd=1.0)
    scores = np.r_[draw_scores(-1.5, 100), draw_scores(3, 100)]
    fitted = fit_lab_mixture(config, scores, np.arange(200) >= 100, np.arange(200) % 5)
    assert estimate(draw_scores(-1.5, 95), 5, fitted).mean() < 0.1 < estimate(draw_scores(-1.5, 95), 5, config).mean()


def test_lab_fit_moves_and_narrows_the_priors():
    scores = np.r_[draw_scores(-1.5, 100), draw_scores(3, 100)]
    fitted = fit_lab_mixture(CONFIG, scores, np.arange(200) >= 100, np.arange(200) % 5)
    assert fitted.normal_mean == pytest.approx(-1.5, abs=0.4)
    assert fitted.normal_mean_sd < CONFIG.normal_mean_sd
    assert estimate(draw_scores(-1.5, 95), 5, fitted).mean() < 0.5 < estimate(draw_scores(-1.5, 95), 5).mean()
    unchanged = fit_lab_mixture(CONFIG, scores[:0], np.zeros(0, bool), np.zeros(0))
    assert np.hstack([*map(np.ravel, astuple(unchanged))]) == pytest.approx(
        np.hstack([*map(np.ravel, astuple(CONFIG))])
    )


@pytest.mark.parametrize(
    ("counts", "details", "expected"),
    [
        (NORMAL, {}, False),
        (MONONUCLEAR, {}, True),
        ({"monocyte": 170, "neutrophil": 30}, {}, True),
        ({"monocyte": 56, "lymphocyte": 24, "neutrophil": 120}, {}, True),
        ({"lymphocyte": 4}, {}, False),
        ({"monocyte": 2}, {}, False),
        ({"lymphocyte": 140, "neutrophil": 60}, {"age_years": 3}, False),
        (MONONUCLEAR, {"age_years": 3}, True),
        (BORDERLINE, {}, False),
        (BORDERLINE, {"plt": 30}, True),
        (BORDERLINE, {"wbc": 40}, True),
        (NORMAL, {"wbc": 120}, True),
    ],
)
def test_abnormal_population(counts, details, expected):
    assert ("abnormal_population" in list_codes(counts, **details)) == expected


@pytest.mark.parametrize(
    ("counts", "details", "expected"),
    [
        (MONONUCLEAR, {"age_years": 72, "wbc": 8}, True),
        (MONONUCLEAR, {"age_years": 22, "wbc": 12}, False),
        (MONONUCLEAR, {"age_years": 4, "wbc": 30}, False),
        (MONONUCLEAR, {"wbc": 30}, True),
        (MONONUCLEAR, {}, False),
        (MONONUCLEAR | {"smudge_cell": 40}, {}, True),
        (NORMAL, {"age_years": 72, "wbc": 8}, False),
        (NORMAL, {"age_years": 72, "wbc": 20}, False),
    ],
)
def test_possible_lymphoid_neoplasm(counts, details, expected):
    assert ("possible_lymphoid_neoplasm" in list_codes(counts, **details)) == expected


@pytest.mark.parametrize(
    ("neutrophil_count", "suspect_count", "expected"), [(46, 12, True), (46, 6, False), (60, 12, False)]
)
def test_borderline_population_is_abnormal_with_many_possible_blasts(neutrophil_count, suspect_count, expected):
    reported = Counter(neutrophil=neutrophil_count, lymphocyte=100 - neutrophil_count - suspect_count)
    tally = Tally(reported, WHITE, suspect_count, {"lymphocyte": suspect_count}, {"blast": suspect_count})
    assert bool(list_pattern_flags(tally, Details(), None, "", False)) == expected


def count_draft(rows, platelet_level=PlateletLevel.UNKNOWN, **details):
    film = WhiteCells(Cells.from_rows(rows), (), np.zeros((len(rows), 0)), np.zeros((len(rows), 0)))
    return compute_differential("", film, Details(**details), CountingConfig(), 0, CALIBRATION, platelet_level)


@pytest.mark.parametrize(
    ("neutrophil_count", "suspect_count", "platelet_level", "plt", "expected"),
    [
        (42, 4, PlateletLevel.LOW, None, ["blasts", "abnormal_population"]),
        (42, 4, PlateletLevel.UNKNOWN, 40, ["blasts", "abnormal_population"]),
        (42, 0, PlateletLevel.LOW, None, ["abnormal_population"]),
        (42, 4, PlateletLevel.NORMAL, None, []),
        (42, 4, PlateletLevel.LOW, 250, []),
        (62, 4, PlateletLevel.LOW, None, []),
    ],
)
def test_few_suspects_raise_the_alert_when_platelets_and_granulocytes_are_scarce(
    neutrophil_count, suspect_count, platelet_level, plt, expected
):
    suspect = {"cell_type": "unidentified", "best_guess": "lymphocyte", "reason": "possible_blast"}
    rows = [suspect | {"possible_blast": True, "blast_probability": 0.1}] * suspect_count
    rows += [{"cell_type": "neutrophil"}] * neutrophil_count
    rows += [{"cell_type": "lymphocyte"}] * (100 - len(rows))
    codes = [flag.code for flag in count_draft(rows, platelet_level, plt=plt).flags]
    assert [code for code in codes if code in ("blasts", "abnormal_population")] == expected


@pytest.mark.parametrize(
    ("is_reviewed", "plt", "expected"), [(False, None, True), (True, None, False), (False, 30, False)]
)
def test_unconfirmed_blasts_may_be_lymphoma_cells_unless_platelets_are_low(is_reviewed, plt, expected):
    blast = {"cell_type": "blast", "possible_blast": True, "blast_probability": 0.7, "reviewed": is_reviewed}
    differential = count_draft([blast] * 90 + [{"cell_type": "neutrophil"}] * 10, wbc=40, plt=plt)
    assert differential.flags[0].code == "blasts"
    assert any(flag.code == "possible_lymphoid_neoplasm" for flag in differential.flags) == expected


def test_reactive_lymphocytes_do_not_lead_an_abnormal_film():
    codes = list_codes(MONONUCLEAR | {"reactive": 60})
    assert codes.index("abnormal_population") < codes.index("reactive_lymphocytes")


@pytest.mark.parametrize(
    ("promyelocyte_count", "myeloblast_count", "set_by_reviewer", "expected"),
    [(30, 10, "", True), (10, 30, "", False), (3, 0, "", False), (1, 30, "cell_type subtype", True)],
)
def test_possible_apl(promyelocyte_count, myeloblast_count, set_by_reviewer, expected):
    blast = {"cell_type": "blast", "possible_blast": True, "blast_probability": 0.99}
    promyelocyte = {"subtype": "abnormal_promyelocyte", "set_by_reviewer": set_by_reviewer}
    rows = [blast | promyelocyte | {"reviewed": bool(set_by_reviewer)}] * promyelocyte_count
    rows += [blast | {"subtype": "myeloblast"}] * myeloblast_count + [{"cell_type": "neutrophil"}] * 100
    cells = Cells.from_rows(rows)
    decision = decide_blast_alert(cells, BlastEvidence.from_cells(cells, CALIBRATION.blasts))
    codes = [flag.code for flag in list_blast_flags(decision)]
    assert codes == (["possible_apl", "blasts"] if expected else ["blasts"])


@pytest.mark.parametrize(
    ("lymphocyte_count", "max_area_um2", "expected"), [(60, 70, True), (60, 110, False), (50, 70, False)]
)
def test_borderline_population_is_abnormal_if_its_nuclei_are_uniform(lymphocyte_count, max_area_um2, expected):
    areas = np.linspace(55, max_area_um2, lymphocyte_count)
    rows = [{"cell_type": "lymphocyte", "nucleus_area_um2": area} for area in areas]
    rows += [{"cell_type": "neutrophil", "nucleus_area_um2": 30}] * (100 - lymphocyte_count)
    texts = [flag.text for flag in count_draft(rows).flags if flag.code == "abnormal_population"]
    text = "A haematologist must see this film: 60% of the white cells are mononuclear and alike in size"
    assert texts == [text] * expected


@pytest.mark.parametrize(
    ("counts", "details", "expected"),
    [
        ({"lymphocyte": 3, "neutrophil": 1}, {"wbc": 21, "plt": 22}, True),
        ({"lymphocyte": 3, "neutrophil": 1}, {"wbc": 35}, True),
        ({}, {"plt": 22}, True),
        ({"lymphocyte": 3, "neutrophil": 1}, {"wbc": 7, "plt": 250}, False),
        ({}, {"wbc": 7}, False),
        (NORMAL, {"plt": 22}, False),
    ],
)
def test_too_few_cells_cannot_offset_an_abnormal_analyser_count(counts, details, expected):
    assert ("abnormal_population" in list_codes(counts, **details)) == expected
