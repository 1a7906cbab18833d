"""How well one ordering of some models predicts another."""

import math
from typing import NamedTuple

import numpy as np

_Z = 1.959963984540054  # For 95%.


class Agreement(NamedTuple):
    """A criterion against held-out loss."""

    tau: float
    """Kendall's rank correlation (tau-b)."""
    low: float
    high: float
    regret: float
    """The held-out loss of the criterion's pick, less the best."""


def kendall(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """Kendall's tau-b with a 95% interval, or NaN if either side is constant.

    The interval holds every t within 1.96 standard errors of tau, taking the variance at t to be v (1 - t^2), as
    Wilson's interval does for a proportion. v is the variance under independence, or the jackknife's if that is
    larger. Unlike a bootstrap, it doesn't shrink to a point when a handful of models happen to agree.
    """
    signs_a, signs_b = (np.greater.outer(v, v).astype(float) - np.less.outer(v, v) for v in (a, b))
    by_model = np.stack([(signs_a * signs_b).sum(1), np.abs(signs_a).sum(1), np.abs(signs_b).sum(1)])
    total = by_model.sum(axis=1, keepdims=True)
    if not total[1:].all():
        return math.nan, math.nan, math.nan
    with np.errstate(invalid="ignore"):
        sums = np.hstack([total, total - 2 * by_model])
        taus = sums[0] / np.sqrt(sums[1] * sums[2])
    tau, m = float(taus[0]), len(a)
    variance = 2 * (2 * m + 5) / (9 * m * (m - 1))
    if abs(tau) < 1:
        variance = max(variance, (m - 1) * float(np.nan_to_num(taus[1:]).var()) / (1 - tau**2))
    scale = _Z**2 * variance
    half = math.sqrt(scale * (1 + scale - tau**2))
    return tau, max((tau - half) / (1 + scale), -1.0), min((tau + half) / (1 + scale), 1.0)
