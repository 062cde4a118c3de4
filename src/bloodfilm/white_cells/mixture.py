"""A Bayesian mixture model of one film's mononuclear cells, with the lab's score offset as a latent variable.

A cell's score is the classifier's log odds of a blast against the other mononuclear types. Between labs the scores keep
their order but shift by several logits, so no fixed threshold suits every lab. This model integrates over a grid of the
mean score of normal cells, the mean score of the patient's blasts, and the fraction of blasts. The prior of that
fraction depends on how many granulocytes remain, which holds in any stain.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from bloodfilm.domain.arrays import FloatArray
from bloodfilm.inference.parameters import MixtureConfig

_SCORE_STEP = 0.25
_SCORES = np.arange(-10, 8.01, _SCORE_STEP)
# The grid's axes are (normal mean, blast mean, blast fraction).
_NORMAL_MEANS = np.arange(-8, 0.01, 0.5)[:, None, None]
_BLAST_MEANS = np.arange(-3, 5.01, 0.75)[None, :, None]
_BLAST_FRACTIONS = np.array([0, 0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.5, 0.65, 0.78, 0.87, 0.93, 0.97, 0.99])
_MONONUCLEAR_SHARES = np.linspace(0.0125, 0.9875, 40)
_MIN_CELLS_PER_FILM = 3  # of one class, for a film to inform that class's mean


def _compute_fraction_prior(mononuclear_count: float, granulocyte_count: float, config: MixtureConfig) -> FloatArray:
    """Return the unnormalised probability of each of `_BLAST_FRACTIONS`, given only these two counts."""
    fractions, shares = _BLAST_FRACTIONS[:, None], _MONONUCLEAR_SHARES
    non_blast_shares = 1 - shares * fractions
    deviations = (shares * (1 - fractions) / non_blast_shares - config.usual_share) / config.usual_share_sd
    usual_density = np.exp(-0.5 * deviations**2) / (np.sqrt(2 * np.pi) * config.usual_share_sd)
    density = (1 - config.lymphocytosis_prior) * usual_density + config.lymphocytosis_prior
    # The blasts' share of all white cells is uniform; `shares / non_blast_shares` is the Jacobian to this grid.
    with_blasts = config.blast_film_prior * np.gradient(_BLAST_FRACTIONS)[:, None] * shares / non_blast_shares
    prior = density * np.where(fractions > 0, with_blasts, 1 - config.blast_film_prior)
    log_likelihood = mononuclear_count * np.log(shares) + granulocyte_count * np.log1p(-shares)
    return prior @ np.exp(log_likelihood - log_likelihood.max())


def _compute_density(means: FloatArray, scale: float) -> FloatArray:
    """A logistic density over `_SCORES`. Its tails keep the likelihood ratio monotonic and bounded."""
    return np.cosh((_SCORES - means[..., None]) / (2 * scale)) ** -2


@lru_cache(16)
def _compute_score_grids(score_scale: float, outlier_rate: float) -> tuple[FloatArray, FloatArray]:
    """Return the log density of each score at each grid point, and its probability of being a blast's."""
    blast_density = _compute_density(_BLAST_MEANS, score_scale)
    normal_density = (1 - outlier_rate) * _compute_density(_NORMAL_MEANS, score_scale) + outlier_rate * blast_density
    blast_part = _BLAST_FRACTIONS[:, None] * blast_density
    density = blast_part + (1 - _BLAST_FRACTIONS[:, None]) * normal_density
    return np.log(density), blast_part / density


def estimate_blast_probabilities(
    scores: FloatArray, weights: FloatArray, granulocyte_count: float, config: MixtureConfig
) -> FloatArray:
    """Return each cell's posterior probability of being a blast, given that it is mononuclear.

    Args:
        scores: (cells,) log odds of a blast against the other mononuclear types.
        weights: (cells,) each cell's probability of being mononuclear; 0 for a cell that must not count.
        granulocyte_count: The film's expected number of other white cells.
        config: The priors.
    """
    bins = np.round((np.clip(scores, _SCORES[0], _SCORES[-1]) - _SCORES[0]) / _SCORE_STEP).astype(int)
    counts = np.bincount(bins, weights, len(_SCORES))
    log_density, blast_probabilities = _compute_score_grids(config.score_scale, config.outlier_rate)
    # A film's cells share a stain and a patient, so they are worth fewer independent observations.
    log_posterior = log_density @ counts / (1 + counts.sum() / config.max_effective_cells)
    log_posterior += np.log(_compute_fraction_prior(counts.sum(), granulocyte_count, config))
    offsets = _NORMAL_MEANS - config.normal_mean
    blast_deviations = _BLAST_MEANS - config.blast_mean - config.blast_mean_slope * offsets
    log_posterior -= 0.5 * ((offsets / config.normal_mean_sd) ** 2 + (blast_deviations / config.blast_mean_sd) ** 2)
    log_posterior = np.where(config.min_separation <= _BLAST_MEANS - _NORMAL_MEANS, log_posterior, -np.inf)
    posterior = np.exp(log_posterior - log_posterior.max())
    return np.interp(scores, _SCORES, np.tensordot(posterior / posterior.sum(), blast_probabilities, 3))


def _update_mean(
    mean: float, sd: float, film_sd: float, scores: np.ndarray, film_ids: np.ndarray
) -> tuple[float, float]:
    """Return the predictive mean and SD of the next film's mean score. `sd` includes the between-film `film_sd`."""
    films = [scores[film_ids == film_id] for film_id in np.unique(film_ids)]
    medians = [float(np.median(film)) for film in films if len(film) >= _MIN_CELLS_PER_FILM]
    prior_weight = film_sd**2 / max(sd**2 - film_sd**2, 1e-6)  # in films
    total_weight = prior_weight + len(medians)
    return (prior_weight * mean + sum(medians)) / total_weight, film_sd * float(np.sqrt(1 + 1 / total_weight))


def fit_lab_mixture(
    config: MixtureConfig, scores: np.ndarray, is_blast: np.ndarray, film_ids: np.ndarray
) -> MixtureConfig:
    """Return `config` with its priors updated by one lab's reviewed mononuclear cells. Each film counts once.

    Args:
        config: The model's uncalibrated priors.
        scores: (cells,) as for `estimate_blast_probabilities`.
        is_blast: (cells,) the reviewed labels.
        film_ids: (cells,) each cell's film.
    """
    normal_mean, normal_sd = _update_mean(
        config.normal_mean, config.normal_mean_sd, config.film_sd, scores[~is_blast], film_ids[~is_blast]
    )
    expected_blast_mean = config.blast_mean + config.blast_mean_slope * (normal_mean - config.normal_mean)
    blast_mean, blast_sd = _update_mean(
        expected_blast_mean, config.blast_mean_sd, config.blast_film_sd, scores[is_blast], film_ids[is_blast]
    )
    return replace(
        config, normal_mean=normal_mean, normal_mean_sd=normal_sd, blast_mean=blast_mean, blast_mean_sd=blast_sd
    )
