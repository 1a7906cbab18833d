"""`score`: one model's criteria."""

from typing import Any

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.display import read_only
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.score import ZERO_RESIDUAL, Score
from eaic_jax.counting.counts import count_tensors
from eaic_jax.counting.grid import make_grid
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.tensors.named import named_tensors
from eaic_jax.tensors.selection import Patterns


def score(
    model: Model,
    data: Data,
    r: Any = None,
    *,
    h: Any = None,
    sigma: str = "global",
    include: Patterns = None,
    exclude: Patterns = None,
    batch_size: int | None = None,
) -> Score:
    """The log-likelihood of a model on its training data, with AIC, AICc, BIC and EAIC.

    Args:
        r: One threshold, in units of sigma. The default is 0.1. `h`, `sigma`, `include` and `exclude` are as
            for `count`.
        batch_size: Rows per forward pass. By default, as many as keep the activations within a budget.
    """
    model, data = as_model(model), as_data(data)
    grid = make_grid(r, h, sigma).single("score")
    counts = count_tensors(named_tensors(model, include, exclude), grid)
    fit = Evaluator(model, data, batch_size).fit()
    family, dispersion = model.family, fit.dispersion(fit.loss)
    return Score(
        n=fit.n,
        k=counts.k + family.dispersions,
        df=counts.k + family.dispersions,
        k_eff=int(counts.k_eff) + family.dispersions,
        log_likelihood=float(fit.log_likelihood(fit.loss)),
        h=None if counts.h is None else float(counts.h),
        sigma=counts.sigma,
        family=family.name,
        discrete=family.discrete,
        dispersion=dispersion if family.dispersions else None,
        flag=ZERO_RESIDUAL if fit.zero_residual else None,
        observations=data.observations,
        pointwise=read_only(fit.pointwise(dispersion)),
    )
