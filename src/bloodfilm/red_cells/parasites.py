"""The parasite search at film level: each cell's probability of infection, the alert and the suggested stages."""

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray
from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.objects import ContentClass, DetectionOrigin, ObjectDetections, Objects
from bloodfilm.domain.red_cell_report import ParasiteState
from bloodfilm.inference.parameters import RedStainConfig
from bloodfilm.red_cells.classification import GIANT_UM, compute_area_indices, compute_area_quantiles

BACKGROUND_QUANTILE = 0.9
MIN_BACKGROUND_CELLS = 20
_EPSILON = 1e-6


def _compute_log_odds(probability: FloatArray | float, complement: FloatArray | float) -> FloatArray:
    """`complement` is separate, since a stored float16 near 1 has lost the digits that 1 - `probability` needs."""
    return np.log(np.add(probability, _EPSILON) / np.add(complement, _EPSILON))


def _get_false_suspect_limit(red_cell_count: int, config: RedStainConfig) -> float:
    return max(config.false_suspect_count, config.false_suspects_per_1000 * red_cell_count / 1000)


def compute_parasite_probabilities(
    detections: ObjectDetections, counted: BoolArray, config: RedStainConfig
) -> FloatArray:
    """Return each object's probability of infection, corrected for its area and its film.

    Deposit, water artefact and a camera's sharpening raise the scores of many cells of an area, whereas parasites give
    a few cells a far higher score. So the log odds are lowered by an upper quantile of those of the area's other cells.
    If the film still has more suspects than an uninfected one, its doubtful cells are probably infected too, so the log
    odds then rise with the number of suspects. In such a film, what resembles a giant platelet may be a gametocyte.

    A leukaemia has hundreds of small nucleated cells, of which a few resemble schizonts. So an object that the detector
    boxed as a white cell gains nothing from a clean area, and is no evidence that the film is infected.
    """
    contents = detections.records["contents"].astype(np.float32)
    infected = contents[:, ContentClass.INFECTED]
    if not config.background_weight:
        return infected
    log_odds = _compute_log_odds(infected, contents.sum(axis=1) - infected)
    is_red = contents[:, ContentClass.RED_CELL] + infected > 0.5
    is_background = is_red & (infected < config.suspect_probability)
    backgrounds = compute_area_quantiles(
        log_odds, compute_area_indices(detections), is_background, MIN_BACKGROUND_CELLS, BACKGROUND_QUANTILE
    )
    if is_background.sum() >= MIN_BACKGROUND_CELLS:  # small images share their film's background
        backgrounds[np.isnan(backgrounds)] = np.quantile(log_odds[is_background], BACKGROUND_QUANTILE)
    shifts = config.background_weight * np.nan_to_num(backgrounds - config.usual_background_log_odds)
    shifts = -np.clip(shifts, *config.background_shift_range)
    is_white_box = detections.records["origin"] == DetectionOrigin.WHITE_CELL
    shifts[is_white_box] = np.minimum(shifts[is_white_box], 0)
    threshold = _compute_log_odds(config.suspect_probability, 1 - config.suspect_probability)
    suspect_count = (counted & ~is_white_box & (log_odds + shifts >= threshold)).sum()
    excess_ratio = suspect_count / max(1, _get_false_suspect_limit(int((counted & is_red).sum()), config))
    if excess_ratio > 1:
        shifts = np.maximum(
            shifts, np.minimum(shifts + config.film_prior_weight * (excess_ratio - 1), config.max_film_shift)
        )
        infected = infected + contents[:, ContentClass.PLATELET] * (detections.records["diameter_um"] >= GIANT_UM)
        log_odds = _compute_log_odds(infected, np.maximum(contents.sum(axis=1) - infected, 0))
    return (1 / (1 + np.exp(-log_odds - shifts))).astype(np.float32)


def are_parasites_likely(objects: Objects, red_cell_count: int, config: RedStainConfig) -> bool:
    """Whether the undecided suspects outweigh those that an uninfected film of `red_cell_count` cells gives.

    A suspect weighs 1 up to the card's threshold, and more with each unit of log odds above it.
    """
    probabilities = objects.parasite_probabilities[
        objects.counted & objects.has_parasite_state(ParasiteState.SUSPECTED)
    ]
    threshold = config.suspect_probability
    margins = np.maximum(
        _compute_log_odds(probabilities, 1 - probabilities) - _compute_log_odds(threshold, 1 - threshold), 0
    )
    weight = np.minimum(1 + config.suspect_margin_weight * margins, config.max_suspect_weight).sum()
    return bool(weight > max(config.min_alert_weight, _get_false_suspect_limit(red_cell_count, config)))


def suggest_stages(objects: Objects, config: RedStainConfig) -> tuple[str, ...]:
    """Return the keys of PARASITE_STAGES that the suspected and confirmed cells show, most frequent first."""
    is_infected = objects.counted & objects.has_parasite_state(ParasiteState.SUSPECTED, ParasiteState.CONFIRMED)
    counts = (objects.detections.records["stages"][is_infected] >= config.min_stage_probability).sum(axis=0)
    is_shown = (counts > 0) & (counts >= config.min_stage_share * is_infected.sum())
    names = list(PARASITE_STAGES)
    return tuple(names[index] for index in np.argsort(-counts, kind="stable") if is_shown[index])
