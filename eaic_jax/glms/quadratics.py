"""The exact minimum of a quadratic plus an L1 penalty, by active sets. From a warm start it takes a few solves."""

import contextlib

import numpy as np
from scipy.linalg import cho_solve

_DAMPING = (1e-15, 1e-12, 1e-9, 1e-6)


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Damping shortens a step along a flat direction, but doesn't move the point at which the steps end."""
    for damping in _DAMPING if len(vector) else ():
        damped = matrix.copy()
        np.fill_diagonal(damped, (1 + damping) * np.diag(matrix) + 1e-300)
        # NumPy's, since SciPy has its own pool of threads, and the two would fight over the cores.
        with contextlib.suppress(np.linalg.LinAlgError):
            return cho_solve((np.linalg.cholesky(damped).T, False), vector, check_finite=False)
    return np.zeros_like(vector)


def minimizing_step(hessian: np.ndarray, gradient: np.ndarray, start: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The d that minimizes `gradient d + d' hessian d / 2 + l1 abs(start + d)`. Its zeros are exact."""
    if not l1.any():
        return -_solve(hessian, gradient)
    point, settled = start.copy(), False
    for _ in range(10 * len(start) + 10):
        changed = np.flatnonzero(point != start)
        pull, signs = gradient + (point - start)[changed] @ hessian[changed], np.sign(point)
        active = (point != 0) | (l1 == 0)
        entering = settled & ~active & (np.abs(pull) > l1 * (1 + 1e-10))
        if settled and not entering.any():
            break
        signs[entering] = -np.sign(pull[entering])
        while True:
            moving, step = np.flatnonzero(active | entering), np.zeros_like(point)
            step[moving] = -_solve(hessian[np.ix_(moving, moving)], (pull + l1 * signs)[moving])
            if not (backward := entering & (step * signs <= 0)).any():
                break
            entering &= ~backward
        if settled and not entering.any():
            break
        crossing = np.flatnonzero((l1 > 0) & (point != 0) & ((point + step) * signs <= 0))
        shares = -point[crossing] / step[crossing]
        point += shares.min(initial=1) * step
        point[crossing[shares == shares.min(initial=1)]] = 0
        settled = not len(crossing)
    return point - start
