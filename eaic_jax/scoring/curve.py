"""One model's thresholds, with the definitions that `sweep` and `find_threshold` share."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.errors import EAICError, non_negative
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.score import TIE, akaike
from eaic_jax.counting.counts import count_tensors
from eaic_jax.counting.grid import make_grid
from eaic_jax.likelihood.baseline import baseline_loss
from eaic_jax.likelihood.evaluation import Evaluator, Totals, Variants
from eaic_jax.likelihood.fit import Fit
from eaic_jax.scoring.masks import make_variants
from eaic_jax.scoring.pruning import Row, Rule
from eaic_jax.scoring.scores import sizes
from eaic_jax.scoring.thresholding import Importance, default_grid, signed_importance
from eaic_jax.tensors.named import named_tensors
from eaic_jax.tensors.selection import Patterns


@dataclasses.dataclass(frozen=True)
class Options:
    r: Any
    h: Any
    sigma: str
    include: Patterns
    exclude: Patterns
    importance: Importance | None
    tolerance: float
    batch_size: int | None


@dataclasses.dataclass(frozen=True)
class Points:
    """A grid's thresholds and counts: all that a row needs, without the model or the data."""

    r: np.ndarray
    h: np.ndarray | None
    k_eff: np.ndarray
    log_likelihood: float
    unpruned_k_eff: int
    rule: Rule
    """With a column of thresholds for each point."""

    def _row(self, r: float, h: float | None, k_eff: int, pruned: float | None, rule: Rule, **more: Any) -> Row:
        pruned_eaic = None if pruned is None else akaike(k_eff, pruned)
        eaic = akaike(k_eff, self.log_likelihood)
        return Row(None if math.isnan(r) else r, h, k_eff, eaic, pruned, pruned_eaic, rule, **more)

    def row(self, point: int, pruned_log_likelihood: float | None, **held_out: float) -> Row:
        h = None if self.h is None else float(self.h[point])
        rule = self.rule._replace(thresholds=self.rule.thresholds[:, point].copy())
        return self._row(float(self.r[point]), h, int(self.k_eff[point]), pruned_log_likelihood, rule, **held_out)

    def unpruned_row(self, **held_out: float) -> Row:
        rule = self.rule._replace(thresholds=np.zeros(len(self.rule.positions)), importance=None)
        h = None if self.h is None else 0.0
        return self._row(0.0, h, self.unpruned_k_eff, self.log_likelihood, rule, **held_out)


class Curve:
    """Thresholds are nested, so those with equal k_eff share a mask. Masks are numbered by rising k_eff."""

    def __init__(self, model: Model, data: Data, options: Options, many_passes: bool) -> None:
        self.model, data = as_model(model), as_data(data)
        self.tolerance = non_negative("tolerance", options.tolerance)
        grid = make_grid(options.r, options.h, options.sigma)
        if grid.values.ndim > 1:
            raise EAICError(f"A sweep's grid has one axis, but this one has shape {grid.values.shape}. Flatten it.")
        grid = dataclasses.replace(grid, values=grid.values.reshape(-1))
        tensors = named_tensors(model, options.include, options.exclude)
        self._own, nonzero = options.importance is None, None
        if options.importance is not None:
            nonzero = int(count_tensors(tensors, make_grid(None, 0)).k_eff)
            tensors = signed_importance(options.importance, model, data, tensors)
        what = "parameters" if self._own else "importance"
        if options.r is None and options.h is None:
            grid = default_grid(tensors, grid.per_tensor, what)
        self._tensors, self.values = tensors, grid.values
        counts = count_tensors(tensors, dataclasses.replace(grid, values=np.append(grid.values, 0)), what)
        nonzero = int(counts.k_eff[-1]) if nonzero is None else nonzero
        self.k, self.sigma = sizes(model, counts.k, options.exclude).k + model.family.dispersions, counts.sigma

        self.evaluator = Evaluator(model, data, options.batch_size)
        if many_passes:
            self.evaluator.keep_chunks()
        self.fit: Fit = self.evaluator.fit()

        dispersions = model.family.dispersions
        shapes = [array.shape for array in tensors.arrays]
        importance = None if self._own else tensors.arrays
        rule = Rule(tensors.positions, shapes, counts.tensor_h[:, :-1], importance, dispersions + tensors.always)
        log_likelihood = float(self.fit.log_likelihood(self.fit.loss))
        h, k_eff = None if counts.h is None else counts.h[:-1], counts.k_eff[:-1] + dispersions
        self.points = Points(counts.r[:-1], h, k_eff, log_likelihood, nonzero + dispersions, rule)
        self.mask_k_eff, self._first_points, self.mask_of = np.unique(k_eff, return_index=True, return_inverse=True)
        self.removes_nothing = self.mask_k_eff - dispersions == nonzero

    @functools.cached_property
    def _variants(self) -> Variants:
        thresholds = self.points.rule.thresholds[:, self._first_points]
        variants = make_variants(self._tensors.positions, self._tensors.arrays, self._own, thresholds)
        shared = self.evaluator.placement.put(variants.shared)
        batch, arrays = self.evaluator.data.in_memory, self._tensors.arrays
        dense = self.model.forward.is_linear and batch is not None and isinstance(batch.x, np.ndarray)
        nested = dense and self._tensors.names == ["slopes"] and (arrays[0].ndim, arrays[0].dtype) == (1, np.float64)
        return variants._replace(shared=shared, ranks=next(iter(shared.values())) if nested else None)

    def variants(self, masks: Any) -> Variants:
        return self._variants._replace(settings=self._variants.settings[masks])

    def totals(self, evaluator: Evaluator, unpruned: Fit, dispersions: Any = None) -> Totals:
        """At every point, on the training data, or on other data at the training data's dispersions."""
        own = (unpruned.loss, unpruned.measure, unpruned.coupled_dispersion or 0.0)
        loss, measure, dispersion = (np.full(len(self.mask_k_eff), value) for value in own)
        masks = np.flatnonzero(~self.removes_nothing)
        given = None if dispersions is None else dispersions[self._first_points[masks]]
        loss[masks], measure[masks], dispersion[masks] = evaluator.losses(self.variants(masks), dispersions=given)
        if not self.model.family.coupled and dispersions is None:
            dispersion[:] = unpruned.dispersion(loss)
        return Totals(loss[self.mask_of], measure[self.mask_of], dispersion[self.mask_of])

    @functools.cached_property
    def safe_floor(self) -> float:
        """The least log-likelihood of a safe threshold."""
        log_likelihood = self.points.log_likelihood
        if log_likelihood == math.inf:
            return log_likelihood
        amount = self.fit.amount if self.model.family.discrete else self.fit.n
        gain = log_likelihood - float(self.fit.log_likelihood(baseline_loss(self.evaluator)))
        return log_likelihood - (self.tolerance * min(amount, gain) if self.tolerance else 0.0)

    def safe_point(self, log_likelihoods: np.ndarray) -> int | None:
        safe = np.flatnonzero(log_likelihoods >= self.safe_floor)
        return int(safe[np.argmax(self.values[safe])]) if len(safe) else None

    def lowest_point(self, log_likelihoods: np.ndarray) -> int:
        eaic = akaike(self.points.k_eff, log_likelihoods)
        lowest = np.flatnonzero(eaic <= eaic.min() + TIE)
        return int(lowest[np.argmin(self.values[lowest])])
