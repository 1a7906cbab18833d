"""`loo`: how well each row would be predicted by the model trained without it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.data import Data, as_data
from eaic_jax.core.display import read_only
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.penalty import Penalty
from eaic_jax.core.score import ZERO_RESIDUAL_NOTE
from eaic_jax.curvature import dense, priors
from eaic_jax.curvature.dense import Dense
from eaic_jax.curvature.passes import Passes, Piece
from eaic_jax.curvature.results import LeaveOneOut
from eaic_jax.curvature.spectra import Spectrum
from eaic_jax.likelihood import terms
from eaic_jax.likelihood.families import Gaussian


@functools.partial(jax.jit, static_argnums=0)
def _by_row(family: Family, dispersion: Any, output: jax.Array, response: Batch) -> jax.Array:
    """Each row's log-likelihood, which is minus infinity where it isn't valid, and its measure."""
    values, eta = terms.pointwise(family, output, response, dispersion), terms.predictor(family, output, response)
    measures = terms.measures(family, eta, response) if family.metric else jnp.zeros_like(values)
    return jnp.stack([jnp.where(jnp.isfinite(values), values, -jnp.inf), measures]).reshape(2, len(eta), -1).sum(axis=2)


def loo(model: Model, data: Data, *, prior: Penalty | None = None) -> LeaveOneOut:
    """Approximate leave-one-out cross-validation, from the trained model alone. Nothing is trained again.

    Each row's outputs take the Newton step that removing the row would cause. A model that is linear in its
    parameters gets the exact step. A network gets Kronecker-factored curvature, for every tensor.

    Args:
        data: The data that the model was trained on. A row with several observations is left out whole.
        prior: A penalty whose curvature stands for all regularization. By default that is read off the trained
            weights, which also accounts for L1, dropout and early stopping.
    """
    passes = Passes(as_model(model), as_data(data))
    if passes.fit.zero_residual:
        raise EAICError(ZERO_RESIDUAL_NOTE)
    linear = dense.fits(passes) and passes.is_linear()
    whole, spectrum = functools.cache(lambda: Dense(passes, observed=True)), functools.cache(lambda: Spectrum(passes))
    found, precisions, at_optimum = priors.find(passes, prior, whole if linear else None, spectrum)
    curvature = whole() if linear else spectrum()
    step = curvature.stepper(found if linear else precisions)

    def left_out(piece: Piece) -> tuple[np.ndarray, float, float]:
        output = passes.output(piece)
        moves, leverage, weight = step(piece, output)
        # Both in one pass, since a loader may shuffle.
        by_row = np.vstack(
            [passes.in_family(_by_row, each, piece) for each in (output + moves.reshape(output.shape), output)]
        )
        return by_row[:, piece.response.live_rows()], leverage, weight

    parts, leverages, weights = zip(*passes.map(left_out, passes.pieces(curvature.rows), "Leaving out"), strict=True)
    (pointwise, measures, training, _), fit, metric = np.hstack(parts), passes.fit, model.family.metric
    return LeaveOneOut(
        n=fit.n,
        pointwise=read_only(pointwise),
        metrics={metric: float(measures.sum() / fit.amount)} if metric and np.isfinite(pointwise).all() else {},
        training_pointwise=read_only(training),
        leverage=float(np.clip(sum(leverages) / (sum(weights) or 1), 0, 1)),
        exact=at_optimum and model.family == Gaussian() and bool(np.isfinite(found).all()),
        prior=passes.named(precisions),
    )
