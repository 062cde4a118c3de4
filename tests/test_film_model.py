"""Fitting the film-level model, on films whose scores have known distributions."""

import numpy as np
import pandas as pd
import pytest

from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.inference.model import Model
from bloodfilm.training.bundled import film_model

CARD = Model.load().card
TYPES = CARD.heads[TYPE_HEAD]
NORMAL_MEANS = {"jhu": -7.0, "pbc": -5.0, "erlangen": -3.0}
SEPARATION = 6.0
SCORE_SCALE = 0.6


def make_logits(cell_type, score):
    """Return logits whose blast score is `score` after the card's calibration."""
    scaled = dict.fromkeys(TYPES, -30.0) | {"lymphocyte": 0.0, "blast": score}
    scaled["neutrophil"] = 30.0 if cell_type == "neutrophil" else -30.0
    logits = np.zeros(sum(map(len, CARD.heads.values())))
    logits[: len(TYPES)] = [scaled[name] - CARD.calibration.type_offsets.get(name, 0) for name in TYPES]
    return logits * CARD.calibration.temperatures[TYPE_HEAD]


@pytest.fixture(scope="module")
def films():
    rng = np.random.default_rng(0)
    rows = []
    for film, (dataset, mean) in enumerate([*NORMAL_MEANS.items()] * 2):
        for cell_type, offset, area_um2 in (("neutrophil", 0, 55), ("lymphocyte", 0, 62), ("blast", SEPARATION, 95)):
            for score in rng.logistic(mean + offset, SCORE_SCALE, 40):
                rows.append((dataset, film, cell_type, make_logits(cell_type, score), rng.normal(area_um2, 15)))
    table = pd.DataFrame(rows, columns=["dataset", "film", "cell_type", "logits", "nucleus_area_um2"])
    return table.assign(nc_ratio=0.7, weight=1.0, is_simulated=False)


def test_fit_recovers_score_distributions(films):
    calibration = film_model.fit_film_model(CARD, films).calibration
    mixture = calibration.mixture
    assert (mixture.normal_mean, mixture.blast_mean) == pytest.approx((-5, -5 + SEPARATION), abs=0.3)
    assert (mixture.blast_mean_slope, mixture.score_scale) == pytest.approx((1, SCORE_SCALE), abs=0.15)
    assert mixture.normal_mean_sd > np.std([*NORMAL_MEANS.values()]) > 4 * mixture.film_sd
    small, *_, large = calibration.blasts.log_odds_by_nucleus_area[1]
    assert small < 0 < large


def test_validation_fits_without_the_scored_lab(films, monkeypatch):
    fitted_labs = []

    def record_labs(card, training_films):
        fitted_labs.append(set(training_films.dataset))
        return card

    monkeypatch.setattr(film_model, "fit_film_model", record_labs)
    results = film_model.validate_film_model(CARD, films)
    assert fitted_labs == [set(NORMAL_MEANS) - {name} for name in results]
    assert {result["films with blasts that raise the alert"] for result in results.values()} == {"2 of 2"}
    assert results["jhu"]["films without blasts that raise the alert"] == "0 of 2"
