"""Fitting the film-level model by patient, and validating it with each lab left out.

`films` is always a table from `simulated_labs.observe_val_films`. Every lab has the same weight in a fit.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.parameters import BlastConfig, Curve, MixtureConfig
from bloodfilm.white_cells.blasts import (
    BlastEvidence,
    compute_blast_scores,
    estimate_lymphocyte_nucleus_um2,
    find_undecided_blasts,
)
from bloodfilm.white_cells.lab_calibration import OutputCorrection
from bloodfilm.white_cells.lab_fitting import LabelledCells, draft_film
from bloodfilm.white_cells.probabilities import compute_head

NORMAL_TYPES = ("lymphocyte", "monocyte")
MIN_CLASS_SIZE = 8  # cells, for a film to give that class's mean score
FILM_SIZE = 100
NORMAL_FILM = {"neutrophil": 62, "lymphocyte": 31, "monocyte": 7}
FALSE_ALERT_RATE = 0.09  # of these films, where most false alerts are leukaemic cells that JHU labels as mature
KNOTS = {
    "nucleus_area": (0.8, 1.2, 1.6),
    "nc_ratio": (0.55, 0.7, 0.85),
}  # areas are relative to the film's normal cells
BLOOD_DATASETS = ("jhu", "pbc", "raabin")  # cells spread differently in marrow
_FLAT = ((0.0, 1.0), (0.0, 0.0))
# Turns off the hand-set rules, which cards without a fitted model rely on.
_WITHOUT_RULES = {
    "discount_by_nucleus_area": _FLAT,
    **dict.fromkeys(("false_per_excess_reactive", "false_per_excess_mononuclear"), 0.0),
    "alert_deviations": 0.0,
}


def _add_scores(card: ModelCard, films: pd.DataFrame) -> pd.DataFrame:
    """Return the blasts and the cells of NORMAL_TYPES, with the columns `score` and `is_blast`."""
    cells = films[films.cell_type.isin([*NORMAL_TYPES, "blast"])]
    scores = compute_blast_scores(compute_head(card, TYPE_HEAD, np.stack(cells.logits)))
    return cells.assign(score=scores, is_blast=cells.cell_type == "blast")


def _average_over_labs(values: pd.Series) -> float:
    return float(values.groupby("dataset").mean().mean())


def _compute_predictive_sd(means: pd.Series) -> float:
    """Return the SD of the mean score of a film from a new lab, allowing for how few labs gave `means`."""
    lab_count = means.index.get_level_values("dataset").nunique()
    variance = _average_over_labs((means - _average_over_labs(means)) ** 2)
    return float(np.sqrt(variance * (lab_count + 1) / max(1, lab_count - 1)))


def _compute_within_lab_sd(means: pd.Series) -> float:
    """Return the SD between one lab's patients, as published."""
    return float(np.sqrt(means.xs(False, level="is_simulated").groupby("dataset").var().mean()))


def fit_mixture(card: ModelCard, films: pd.DataFrame, prevalence: MixtureConfig) -> MixtureConfig:
    """Return `prevalence` with its score distributions fitted by moments. Leukaemia sets cannot give the rest."""
    cells = _add_scores(card, films)
    groups = cells.groupby(["is_blast", "dataset", "is_simulated", "film"]).score
    medians = groups.median()[groups.size() >= MIN_CLASS_SIZE]
    normal, blast = (medians.xs(is_blast, level="is_blast") for is_blast in (False, True))
    normal_mean = _average_over_labs(normal)
    pairs = pd.concat({"normal": normal, "blast": blast}, axis=1).dropna()
    slope = float(np.polyfit(pairs.normal, pairs.blast, 1)[0])
    blast_residuals = blast - slope * (normal.reindex(blast.index) - normal_mean).fillna(0)
    blast_mean = _average_over_labs(blast_residuals)
    cells = cells.assign(residual=cells.score - groups.transform("median"))[groups.transform("size") >= MIN_CLASS_SIZE]
    cells = cells.set_index("dataset")
    fitted = {
        "normal_mean": normal_mean,
        "normal_mean_sd": _compute_predictive_sd(normal),
        "film_sd": _compute_within_lab_sd(normal),
        "blast_mean": blast_mean,
        "blast_mean_sd": _compute_predictive_sd(blast_residuals),
        "blast_film_sd": _compute_within_lab_sd(blast),
        "blast_mean_slope": slope,
        # A logistic distribution's median absolute deviation is its scale times ln 3.
        "score_scale": cells.residual.abs().groupby("dataset").median().mean() / np.log(3),
        # Half of the outliers score above the blasts' mean.
        "outlier_rate": 2 * _average_over_labs(cells.score[~cells.is_blast] > blast_mean),
    }
    return replace(prevalence, **{name: round(float(value), 3) for name, value in fitted.items()})


def fit_size_curves(card: ModelCard, films: pd.DataFrame) -> dict[str, Curve]:
    """Return the log odds that each measurement adds to a score, by logistic regression on blood films."""
    films = films[films.dataset.isin(BLOOD_DATASETS)]
    types = compute_head(card, TYPE_HEAD, np.stack(films.logits))
    films = films.assign(top_label=types.top_labels, score=compute_blast_scores(types))
    references = {
        name: estimate_lymphocyte_nucleus_um2(film.nucleus_area_um2.to_numpy(), film.top_label.to_numpy())
        for name, film in films.groupby("film")
    }
    films = films.assign(nucleus_area=films.nucleus_area_um2 / films.film.map(references))
    cells = films[films.cell_type.isin([*NORMAL_TYPES, "blast"])].dropna()
    if not (is_blast := cells.cell_type == "blast").any():
        return {f"log_odds_by_{name}": _FLAT for name in KNOTS}
    basis = [np.interp(cells[name], knots, values) for name, knots in KNOTS.items() for values in np.eye(len(knots))]
    score_weight, *weights = LogisticRegression().fit(np.column_stack([cells.score, *basis]), is_blast).coef_[0]
    curves = (np.reshape(weights, (len(KNOTS), -1)) / score_weight).round(2).tolist()
    return {f"log_odds_by_{name}": (KNOTS[name], tuple(curve)) for name, curve in zip(KNOTS, curves, strict=True)}


def _to_labelled_cells(film: pd.DataFrame) -> LabelledCells:
    return LabelledCells(
        logits=np.stack(film.logits),
        embeddings=np.zeros((len(film), 0)),
        nucleus_areas_um2=film.nucleus_area_um2.to_numpy(),
        nc_ratios=film.nc_ratio.to_numpy(),
        film_ids=film.film.to_numpy(),
        labels=film.cell_type.to_numpy(object),
        faults=np.full(len(film), "", object),
    )


def _iter_normal_films(films: pd.DataFrame) -> Iterator[LabelledCells]:
    """Yield the mature cells, in normal proportions, of each film that has enough lymphocytes."""
    rng = np.random.default_rng(0)
    for _, film in films.groupby("film"):
        pools = {name: np.flatnonzero(film.cell_type == name) for name in NORMAL_FILM}
        if len(pools["lymphocyte"]) >= MIN_CLASS_SIZE and len(pools["neutrophil"]):
            rows = [np.resize(rng.permutation(rows), NORMAL_FILM[name]) for name, rows in pools.items() if len(rows)]
            yield _to_labelled_cells(film).take(np.concatenate(rows))


def _iter_blast_films(films: pd.DataFrame) -> Iterator[LabelledCells]:
    """Yield the cells, in the patient's proportions, of each film that has enough blasts."""
    rng = np.random.default_rng(0)
    for _, film in films.groupby("film"):
        if (film.cell_type == "blast").sum() >= MIN_CLASS_SIZE:
            rows = rng.choice(len(film), FILM_SIZE, p=film.weight / film.weight.sum())
            yield _to_labelled_cells(film).take(rows)


def _copy_card(card: ModelCard, mixture: MixtureConfig | None, blasts: BlastConfig) -> ModelCard:
    return replace(card, calibration=replace(card.calibration, mixture=mixture, blasts=blasts))


def _fit_alert(card: ModelCard, films: pd.DataFrame) -> BlastConfig:
    """Fit the suspects' expected weight in blood without blasts, and the margin that gives FALSE_ALERT_RATE."""
    config = card.calibration.blasts
    weights, counts = [], []
    for film in _iter_normal_films(films[films.dataset.isin(BLOOD_DATASETS)]):
        cells, _ = draft_film(card, film, OutputCorrection())
        evidence = BlastEvidence.from_cells(cells, config)
        weight = evidence.compute_weight(find_undecided_blasts(cells))
        weights.append(max(0.0, weight - config.false_per_reactive * evidence.reactive_count))
        counts.append(int(evidence.is_mononuclear.sum()))
    rate = sum(weights) / sum(counts)
    margin = float(np.quantile(weights - rate * np.array(counts), 1 - FALSE_ALERT_RATE))
    return replace(config, false_per_mononuclear=round(rate, 3), min_alert_weight=round(max(0.0, margin), 2))


def fit_film_model(card: ModelCard, films: pd.DataFrame) -> ModelCard:
    """Return `card` with a fitted mixture, size terms and blast alert."""
    mixture = fit_mixture(card, films, card.calibration.mixture or MixtureConfig())
    blasts = replace(card.calibration.blasts, **fit_size_curves(card, films), **_WITHOUT_RULES)
    card = _copy_card(card, mixture, blasts)
    return _copy_card(card, mixture, _fit_alert(card, films))


def _score_films(card: ModelCard, films: pd.DataFrame) -> dict[str, str]:
    false_alerts = [draft_film(card, film, OutputCorrection())[1] for film in _iter_normal_films(films)]
    alerts, errors = [], []
    for film in _iter_blast_films(films):
        cells, has_alert = draft_film(card, film, OutputCorrection())
        alerts.append(has_alert)
        errors.append(100 * abs(np.mean(cells["best_guess"] == "blast") - np.mean(film.labels == "blast")))
    return {
        "films without blasts that raise the alert": f"{sum(false_alerts)} of {len(false_alerts)}",
        "films with blasts that raise the alert": f"{sum(alerts)} of {len(alerts)}",
        "mean error of the blast share, in points": f"{np.mean(errors):.1f}" if errors else "",
    }


def validate_film_model(card: ModelCard, films: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Return each lab's results under the film-level model that is fitted to the other labs."""
    return {
        str(dataset): _score_films(fit_film_model(card, films[films.dataset != dataset]), held_out)
        for dataset, held_out in films.groupby("dataset")
    }
