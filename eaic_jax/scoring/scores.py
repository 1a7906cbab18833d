"""`score`: one model's criteria."""

from typing import Any

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.display import read_only
from eaic_jax.core.model import Model, Stated, as_model
from eaic_jax.core.score import ZERO_RESIDUAL, Score
from eaic_jax.counting.counts import count_tensors
from eaic_jax.counting.grid import make_grid
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.likelihood.fit import Fit
from eaic_jax.tensors.named import named_tensors
from eaic_jax.tensors.selection import Patterns


def sizes(model: Model, counted: int, exclude: Patterns) -> Stated:
    """A GLM states its own, unless the caller leaves some of its parameters out."""
    stated = model.forward.stated(model.state) or Stated(counted, counted, None)
    return stated if not exclude else Stated(counted, counted, stated.flag)


def _kind(fit: Fit) -> str:
    if fit.family.discrete:
        return "a probability"
    return "a density" if fit.spread_out == fit.n else "a density with a probability at zero"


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
    family, dispersion = model.family, float(fit.dispersion(fit.loss))
    stated = sizes(model, counts.k, exclude)
    return Score(
        n=fit.n,
        k=stated.k + family.dispersions,
        df=stated.df + family.dispersions,
        k_eff=int(counts.k_eff) + family.dispersions,
        log_likelihood=float(fit.log_likelihood(fit.loss, dispersion)),
        h=None if counts.h is None else float(counts.h),
        sigma=counts.sigma,
        family=family.name,
        kind=_kind(fit),
        dispersion=dispersion if family.dispersions else None,
        flag=ZERO_RESIDUAL if fit.zero_residual else stated.flag,
        is_network=not model.forward.is_linear,
        origin=data.origin,
        observations=data.observations,
        pointwise=read_only(fit.pointwise(dispersion)),
    )
