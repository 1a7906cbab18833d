"""Effective degrees of freedom from a curvature matrix that fits in memory."""

import numpy as np


def pseudo_inverse(matrix: np.ndarray, negligible: float = 1e-11) -> np.ndarray:
    """Of a symmetric matrix. What counts as singular doesn't depend on the scale of each coordinate."""
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scales = np.outer(*[np.where(scale > 0, scale, 1)] * 2)
    try:
        if np.diag(np.linalg.cholesky(matrix / scales)).min(initial=1) ** 2 > 1e3 * negligible:
            return np.linalg.inv(matrix / scales) / scales
    except np.linalg.LinAlgError:
        pass
    return np.linalg.pinv(matrix / scales, rcond=negligible, hermitian=True) / scales


def hat_trace(curvature: np.ndarray, prior: np.ndarray) -> float:
    """The trace of `(curvature + diag(prior))^-1 curvature`. With no prior, that is the rank."""
    trace = float((pseudo_inverse(curvature + np.diag(prior)) * curvature).sum())
    return trace if prior.any() else round(trace)
