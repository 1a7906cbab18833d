"""Fitting a problem's coefficients: by maximum likelihood, or under an elastic net at one strength after another."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.adapters.linear import linear_model
from eaic_jax.core.errors import EAICError
from eaic_jax.core.model import Model, Stated
from eaic_jax.curvature.traces import hat_trace, pseudo_inverse
from eaic_jax.fitting.penalties import ElasticNet
from eaic_jax.glms.design import Design
from eaic_jax.glms.newton import Solver
from eaic_jax.glms.problems import Problem
from eaic_jax.glms.rank import Rank, find_rank, well_conditioned
from eaic_jax.glms.raw_penalty import OnRawSlopes

_CANONICAL = {"gaussian": "identity", "binomial": "logit", "poisson": "log", "gamma": "inverse"}


class Estimate(NamedTuple):
    model: Model
    coefficients: np.ndarray
    """For 1 and each of the design's columns, with a column for each class. NaN where they aren't fitted."""
    loss: float
    dispersion: float
    """Of a coupled family."""
    blind_spot: np.ndarray | None = None
    """See `Rank`. A penalty leaves none."""


def _design(problem: Problem) -> Design:
    assert problem.data.in_memory is not None
    design = Design(problem.family, problem.data.in_memory, len(problem.names), problem.intercept, problem.classes)
    if not problem.intercept and not design.varied.any():
        raise EAICError(f"{problem.label!r} has nothing to fit: no intercept, and no column that isn't all 0.")
    return design


def _free(design: Design, columns: np.ndarray, reference: bool) -> np.ndarray:
    """Only differences between classes matter, so the first may be a reference with no coefficients."""
    free = np.repeat(columns[:, None], design.shape[1], axis=1)
    if design.classes:
        free[: None if reference else 1, 0] = False
    return free


def _estimate(design: Design, solver: Solver, whole: np.ndarray, free: np.ndarray, stated: Stated) -> Estimate:
    raw, columns = design.raw(whole), np.flatnonzero(np.any(free[1:], axis=1))
    intercept: Any
    intercept, slopes = whole[0] + (design.center - design.shift) @ raw[1:], whole[1:][columns]
    if design.classes:
        reference = not free[1:, 0].any()
        intercept, slopes = intercept[1:] - intercept[0], slopes[:, reference:]
    else:
        intercept, slopes = intercept[0], slopes[:, 0]
    standardization = design.center, columns, design.scale[columns]
    model = linear_model(
        design.family, intercept if design.intercept else None, slopes, standardization, stated, design.classes
    )
    return Estimate(model, np.where(free.any(axis=1, keepdims=True), raw, np.nan), solver.point.loss, solver.dispersion)


def _standard_errors(problem: Problem, coefficients: np.ndarray, dispersion: float) -> np.ndarray:
    """From Fisher's information, with Pearson's estimate of a dispersion, as in R and statsmodels.

    They cost another pass, so they are made when first wanted. Until then no copy of the data is kept on the device.
    """
    design, fitted, free, back, _ = _basis(problem)
    solver = Solver(fitted, free, coefficients, dispersion)
    covariance = pseudo_inverse(solver.information(expected=not design.classes), negligible=1e-15)
    if design.family.dispersion_power:
        spare = design.batch.rows - free.sum()
        covariance *= fitted.pearson(solver.point.outputs) / spare if spare else np.nan
    to_raw, variances = design.raw(np.eye(design.shape[0]) if back is None else back), np.zeros(design.shape)
    classes = np.nonzero(free)[1]
    for label in np.unique(classes):
        rows, block = to_raw[:, free[:, label]], covariance[np.ix_(classes == label, classes == label)]
        variances[:, label] = ((rows @ block) * rows).sum(axis=1)
    return np.sqrt(np.abs(variances))


def _basis(problem: Problem) -> tuple[Design, Design, np.ndarray, np.ndarray | None, Rank]:
    design = _design(problem)
    rank = find_rank(design)
    fitted, columns, back = well_conditioned(design, rank)
    return design, fitted, _free(fitted, columns, True), back, rank


def maximum_likelihood(problem: Problem) -> tuple[Estimate, Callable[[], np.ndarray]]:
    design, fitted, free, back, rank = _basis(problem)
    solver, k = Solver.from_a_sample(fitted, free), int(free.sum())
    flag = solver.solve(np.zeros(k), np.zeros(k))
    whole, independent = solver.whole(solver.point.coefficients), _free(design, rank.independent, True)
    estimate = _estimate(design, solver, whole if back is None else back @ whole, independent, Stated(k, k, flag))
    estimate = estimate._replace(blind_spot=rank.blind_spot)
    return estimate, functools.partial(_standard_errors, problem, solver.point.coefficients, solver.dispersion)


class Penalized:
    """Minimizes `deviance / 2n + strength * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) / 2 * sum(b ** 2))`."""

    def __init__(self, problem: Problem, l1_ratio: float, standardize: bool) -> None:
        self._design = design = _design(problem)
        self._l1_ratio, self._standardize = l1_ratio, standardize
        self._k = int(_free(design, find_rank(design).independent, True).sum())
        # Every class has slopes, so that the penalty doesn't depend on which comes first.
        self._free = _free(design, np.append(design.intercept, design.varied), False)
        units = np.append(0, np.ones(design.width) if standardize else 1 / design.scale)
        self._units = np.broadcast_to(units[:, None], design.shape)[self._free]
        self._solver, self._ridge = Solver(design, self._free), np.zeros(len(self._units))
        self._hessian, family = np.zeros(0), design.family
        self._is_canonical = family.labels or _CANONICAL.get(family.name) == getattr(family, "link_name", "")

    def default_strengths(self, count: int) -> np.ndarray:
        """Falling geometrically, from where no slope is left to where the penalty hardly matters."""
        solver, penalized, rows = self._solver, self._units > 0, self._design.batch.rows
        if not penalized.any():
            raise EAICError("A path needs at least one column that varies, besides the intercept.")
        if self._design.intercept:
            solver.solve(1e150 * self._units, 0 * self._units)
            gradient = solver.point.gradient
        else:
            gradient = solver.evaluate(0 * self._units).gradient
        span = 1e-4 if rows > penalized.sum() else 1e-2
        top = np.abs(gradient[penalized] / self._units[penalized]).max() / rows * (1 + 1e-9)
        if self._l1_ratio > 0 and 0 < top < np.inf:
            return np.geomspace(top / self._l1_ratio, top * span, count)
        curvatures = np.diag(solver.hessian())[penalized] / self._units[penalized] ** 2 / rows + 1e-300
        return np.geomspace(1e3 * curvatures.max(), span / 10 * curvatures.min(), count)

    def _active(self) -> np.ndarray:
        return np.flatnonzero((self._solver.point.coefficients != 0) | (self._units * self._l1_ratio == 0))

    def fit(self, strength: float) -> Estimate:
        solver, total = self._solver, self._design.batch.rows * strength
        self._ridge = total * (1 - self._l1_ratio) * self._units**2
        flag = solver.solve(total * self._l1_ratio * self._units, self._ridge)
        active = self._active()
        # For the lasso the trace is a rank, which a recent Hessian gives as well as the current one.
        self._hessian = solver.hessian() if self._ridge.any() else solver.recent_hessian()
        information = self._hessian if self._is_canonical or not self._ridge.any() else solver.information(True)
        df = hat_trace(information[np.ix_(active, active)], self._ridge[active])
        whole = solver.whole(solver.point.coefficients)
        estimate = _estimate(self._design, solver, whole, self._free, Stated(self._k, float(df), flag))
        penalty = ElasticNet(strength, self._l1_ratio, include="slopes")
        penalty = penalty if self._standardize else OnRawSlopes(penalty, estimate.model.state["scale"])
        return estimate._replace(model=estimate.model.replace(penalty=penalty))

    def left_out_loss(self) -> float:
        """Of the latest fit, with its active set and total penalty held."""
        solver, active = self._solver, self._active()
        inverse = pseudo_inverse(self._hessian[np.ix_(active, active)] + np.diag(self._ridge[active]))
        places = np.flatnonzero(self._free)[active]
        return self._design.left_out_loss(solver.point.outputs, solver.dispersion, places, inverse, solver.dtype)
