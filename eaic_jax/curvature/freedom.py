"""`degrees_of_freedom`: the trace of `(G + prior)^-1 G`, where G is the Gauss-Newton matrix."""

import functools
import math

import numpy as np

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.errors import EAICError, one_of, whole_number
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.penalty import Penalty
from eaic_jax.curvature import dense, priors
from eaic_jax.curvature.dense import Dense
from eaic_jax.curvature.passes import Passes
from eaic_jax.curvature.probing import probed_traces
from eaic_jax.curvature.results import DegreesOfFreedom
from eaic_jax.curvature.spectra import Spectrum
from eaic_jax.curvature.traces import hat_trace

_QUICK_MULTIPLICATIONS = 2e11
_SMALL_JOB = 1e9
"""Rows x parameters."""


def degrees_of_freedom(
    model: Model, data: Data, *, prior: Penalty | None = None, method: str | None = None, probes: int | None = None
) -> DegreesOfFreedom:
    """The effective number of parameters: how many directions the data has fixed, rather than the regularization.

    For a ridge GLM it is the trace of the hat matrix. Rescaling ReLU layers doesn't change it, and weights that are
    exactly zero don't count.

    Args:
        data: The data that the model was trained on.
        prior: As for `loo`.
        method: "exact", which holds G in memory, or "matrix-free". By default the first if it is quick.
        probes: The random vectors of the matrix-free method: by default 16, or 4 for a large job, where each is more
            precise. The same arguments give the same result.
    """
    method = method if method is None else one_of("method", method, ("exact", "matrix-free"))
    passes = Passes(as_model(model), as_data(data))
    usual = 16 if passes.data.rows * passes.k <= _SMALL_JOB else 4
    probes = usual if probes is None else whole_number("probes", probes, 2)
    if method == "exact" and not dense.fits(passes):
        raise EAICError(
            f"The exact method takes up to {dense.MOST_PARAMETERS:,} parameters and {dense.MOST_OUTPUTS} outputs a "
            f"row, but this model has {passes.k:,} and {math.prod(passes.row_shape):,}. Leave method= out."
        )
    linear = dense.fits(passes) and passes.is_linear()
    quick = linear or (dense.fits(passes) and dense.multiplications(passes) <= _QUICK_MULTIPLICATIONS)
    method = method or ("exact" if quick else "matrix-free")
    whole = functools.cache(lambda: Dense(passes, observed=False))
    spectrum = functools.cache(lambda: Spectrum(passes))
    found, precisions, _ = priors.find(passes, prior, whole if linear else None, spectrum)
    if method == "exact":
        free = np.flatnonzero(np.isfinite(found))
        value, error = float(hat_trace(whole().matrix[np.ix_(free, free)], found[free])), 0.0
    else:
        traces = probed_traces(passes, spectrum(), found, probes)
        value, error = float(traces.mean()), float(traces.std(ddof=1) / math.sqrt(probes))
    return DegreesOfFreedom(value, error, passes.k, method, passes.named(precisions))
