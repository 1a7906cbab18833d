"""`sweep`: a row for each threshold, for one model or many."""

from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.display import read_only
from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.model import Model
from eaic_jax.core.progress import progress
from eaic_jax.scoring.curve import Curve, Options
from eaic_jax.scoring.sweep_results import Sweep, Sweeps
from eaic_jax.scoring.thresholding import Importance
from eaic_jax.tensors.selection import Patterns


def _sweep(model: Model, data: Data, options: Options, prune: bool, test: Data | None) -> Sweep:
    curve = Curve(model, data, options, many_passes=prune)
    fit = curve.fit
    pruned = perplexity = safe = lowest = None
    held_out, unpruned_held_out = {}, {}
    if prune:
        loss, _, dispersions = curve.totals(curve.evaluator, fit)
        pruned = read_only(fit.log_likelihood(loss, dispersions))
        safe, lowest = curve.safe_point(pruned), curve.lowest_point(pruned)
        if fit.family.labels and fit.n > len(fit.rows):
            with np.errstate(over="ignore"):
                perplexity = read_only(np.exp(-pruned / fit.amount))
        if test is not None:
            with concerning("The test data"):
                evaluator = curve.evaluator.on(test, options.batch_size, measured=True)
                test_fit = evaluator.fit(fit.coupled_dispersion)
                columns = test_fit.held_out(*curve.totals(evaluator, test_fit, dispersions)[:2], dispersions)
            held_out = {name: read_only(np.array(values)) for name, values in columns.items()}
            unpruned_held_out = test_fit.held_out(test_fit.loss, test_fit.measure, fit.dispersion(fit.loss))
    return Sweep(
        n=fit.n,
        k=curve.k,
        sigma=curve.sigma,
        pruned_log_likelihood=pruned,
        zero_residual=fit.zero_residual,
        perplexity=perplexity,
        _points=curve.points,
        _values=curve.values,
        _empty=curve.points.k_eff == curve.points.rule.unpruned,
        _safe=safe,
        _lowest=lowest,
        _held_out=held_out,
        _unpruned_held_out=unpruned_held_out,
    )


@overload
def sweep(models: Model, data: Data, r: Any = None, **options: Any) -> Sweep: ...
@overload
def sweep(models: Mapping[str, Model], data: Data, r: Any = None, **options: Any) -> Sweeps: ...
def sweep(  # pyright: ignore[reportInconsistentOverload]
    models: Model | Mapping[str, Model],
    data: Data,
    r: Any = None,
    *,
    h: Any = None,
    prune: bool = True,
    test: Data | None = None,
    tolerance: float = 0.01,
    importance: Importance | None = None,
    sigma: str = "global",
    include: Patterns = None,
    exclude: Patterns = None,
    batch_size: int | None = None,
) -> Sweep | Sweeps:
    """EAIC over a grid of thresholds, and the likelihood that is left after pruning at each.

    Args:
        models: A Model, or a mapping from names to Models.
        data: The training data.
        r: The grid, in units of sigma. By default, about 32 values from 0 to the empty model.
        prune: False gives the paper's curve alone, in one pass over the data.
        test: Held-out data, for its loss and its accuracy or mean squared error at each threshold.
        tolerance: `safe` loses at most this share of the amount of data, or of the model's gain in
            log-likelihood over a constant if that is less.
        importance: `importance(model, data)`, a pytree like the parameters, to threshold in place of their
            magnitudes.

    The other arguments are as for `score`.
    """
    options = Options(r, h, sigma, include, exclude, importance, tolerance, batch_size)
    if test is not None:
        test = as_data(test, "test")
        if not prune:
            raise EAICError("test= scores the pruned models, so it needs prune=True. For the whole model, use compare.")
    if not isinstance(models, Mapping):
        return _sweep(models, data, options, prune, test)
    diverged = tuple(name for name, model in models.items() if getattr(model, "diverged", False))
    if len(diverged) == len(models):
        raise EAICError("There is no model to sweep: " + ("every one diverged." if models else "the mapping is empty."))
    sweeps = {}
    with progress("Sweeping", len(models) - len(diverged)) as advance:
        for name, model in models.items():
            if name not in diverged:
                with concerning(f"Model {name!r}"):
                    sweeps[name] = _sweep(model, data, options, prune, test)
                advance(1)
    return Sweeps(sweeps, diverged)
