"""Confidence limits of a counted share."""

import math
from functools import lru_cache

import numpy as np

_TAIL_PROBABILITY = 0.025
_NEWTON_STEPS = 5
_NODES, _WEIGHTS = np.polynomial.laguerre.laggauss(32)


def _solve_lower_log_odds(a: float, b: float) -> float:
    """Return the log odds of Beta(`a`, `b`)'s lower tail quantile. Importing SciPy's would add a third to a cold start.

    The log odds have a log-concave density, so Gauss-Laguerre quadrature gives its tail and Newton's method converges.
    """
    log_scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) - math.log(_TAIL_PROBABILITY)
    log_odds = math.log(a / b) - 2 * math.sqrt(1 / a + 1 / b)
    for _ in range(_NEWTON_STEPS):
        log_partition = np.logaddexp(0, log_odds)
        slope = a - (a + b) * math.exp(log_odds - log_partition)
        offsets = _NODES / slope
        log_ratios = (a + b) * (log_partition - np.logaddexp(0, log_odds - offsets)) - a * offsets
        tail_per_density = _WEIGHTS @ np.exp(log_ratios + _NODES) / slope
        log_density = log_scale + a * log_odds - (a + b) * log_partition
        log_odds -= tail_per_density * (log_density + math.log(tail_per_density))
    return log_odds


@lru_cache(4096)
def compute_confidence_limits(count: float, total: float) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) 95% limits of `count / total`.

    >>> [round(limit, 3) for limit in compute_confidence_limits(30, 100)]
    [0.212, 0.4]
    """
    low = _solve_lower_log_odds(count, total - count + 1) if count > 0 else -math.inf
    high = -_solve_lower_log_odds(total - count, count + 1) if count < total else math.inf
    return math.exp(-np.logaddexp(0, -low)), math.exp(-np.logaddexp(0, -high))
