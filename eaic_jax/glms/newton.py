"""Newton's method on a GLM's loss, with or without a penalty."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from eaic_jax.core.devices import on_host
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import FAMILIES, Family
from eaic_jax.core.score import NOT_CONVERGED, SEPARATION
from eaic_jax.glms import matrices
from eaic_jax.glms.design import Design
from eaic_jax.glms.quadratics import minimizing_step
from eaic_jax.likelihood.profiles import coupled_losses

_MOST_STEPS = 200
_MOST_HALVINGS = 60
_MOST_DISPERSIONS = 100
_RESTARTS = (1.0, 10.0)
_COSTLY = 10**6
"""From this `Design.cost`, a Hessian is reused while it works."""
_VERY_COSTLY = 10**8
"""From here it is taken in float32 if that is accurate enough, and a fit starts from that of a sample."""
_SAMPLE_STEP = 16
_SAMPLE_STEPS = 4
_STILL = 0.02
_WELL_CONDITIONED = 1e-3


class Point(NamedTuple):
    coefficients: np.ndarray
    """The free ones, flat."""
    loss: float
    gradient: np.ndarray
    outputs: list[Any]

    def objective(self, l1: np.ndarray, l2: np.ndarray) -> float:
        return self.loss + float(l1 @ np.abs(self.coefficients) + l2 @ self.coefficients**2 / 2)


def _is_above(matrix: np.ndarray, least: float) -> bool:
    """Whether the eigenvalues exceed `least`, in units of the diagonal."""
    try:
        return bool(np.isfinite(np.linalg.cholesky(matrix - np.diag(least * np.abs(np.diag(matrix)) - 1e-300))).all())
    except np.linalg.LinAlgError:
        return False


class Solver:
    """Each call of `solve` starts from the last one's point and Hessian."""

    def __init__(
        self, design: Design, free: np.ndarray, start: np.ndarray | None = None, dispersion: float = 0
    ) -> None:
        """`free` marks the coefficients that are fitted. The dispersion is that of a coupled family."""
        self.design, self.free, self.dispersion = design, free, dispersion
        batch, family = design.batch, design.family
        self._costly, self._very_costly = design.cost >= _COSTLY, design.cost >= _VERY_COSTLY
        self.dtype: Any = np.float32 if self._very_costly and not design.is_sparse else np.float64
        self._is_quadratic = family == FAMILIES["gaussian"]
        self._is_logarithmic = getattr(family, "link_name", "") in ("log", "logit") and not family.coupled
        self._hessian: np.ndarray | None = None
        self._hessian_is_at: Any = None
        # What rounding leaves of the loss of a perfect fit, with a wide margin.
        self._least_scale = 1e-14 * float(np.mean(batch.weights * np.asarray(self._units()))) + 1e-300
        self.point = self._start() if start is None else self.evaluate(start)

    def _units(self) -> Any:
        family = self.design.family
        return on_host(family.unit, self.design.batch.y) if family.dispersion_power else 1.0

    def whole(self, coefficients: np.ndarray) -> np.ndarray:
        matrix = np.zeros(self.design.shape)
        matrix[self.free] = coefficients
        return matrix

    def evaluate(self, coefficients: np.ndarray) -> Point:
        loss, gradient, outputs = self.design.slope(self.whole(coefficients), self.dispersion)
        valid = np.isfinite(loss) and np.isfinite(gradient).all()
        return Point(coefficients, loss if valid else np.inf, gradient[self.free], outputs)

    def _start(self) -> Point:
        """The best constant, or else least squares on the link of the responses, which is valid for more links."""
        design, batch, family = self.design, self.design.batch, self.design.family
        start, shares = np.zeros(design.shape), batch.weights / design.total_weight
        if family.labels:
            return self.evaluate(start[self.free])
        y, offset = batch.y / (1 if batch.trials is None else batch.trials), 0 if batch.offset is None else batch.offset
        mean = shares @ y
        mean += (0.5 - mean) / (batch.rows + 1) * (family.discrete and mean in (0, 1))  # Their links are infinite.
        level = np.nan_to_num(on_host(_link, family, np.float64(mean)), posinf=0, neginf=0)
        start[0] = level - np.sum(shares * offset)
        if design.intercept and np.isfinite((point := self.evaluate(start[self.free])).loss):
            return point
        x, columns = matrices.as_operator(batch.x, design.width), self.free[:, 0]
        for pull in (0.5, 0):
            eta = on_host(_link, family, mean + pull * (y - mean))
            target = (shares * (np.where(np.isfinite(eta), eta, level) - offset))[:, None]
            sums = design.from_raw_sums(np.vstack([target.sum(axis=0), x.T @ target]))[self.free]
            if np.isfinite((point := self.evaluate(np.linalg.lstsq(design.gram[columns][:, columns], sums)[0])).loss):
                return point
        raise EAICError(f"No start was found with valid {family.label} means. Check the link and any offset.")

    @classmethod
    def from_a_sample(cls, design: Design, free: np.ndarray) -> "Solver":
        """For an unpenalized fit. A few steps on some of the rows save about as many on all of them."""
        rows, nothing = design.batch.rows, np.zeros(free.sum())
        worthwhile = design.cost >= _VERY_COSTLY and rows >= 50 * _SAMPLE_STEP * len(nothing)
        if not worthwhile or design.family == FAMILIES["gaussian"] or not design.batch.y[::_SAMPLE_STEP].any():
            return cls(design, free)
        few = cls(design.thinned(_SAMPLE_STEP), free)
        few._costly, null_loss = False, few.point.loss * design.total_weight / few.design.total_weight
        few._descend(nothing, nothing, _SAMPLE_STEPS)
        solver = cls(design, free, few.point.coefficients)
        return solver if solver.point.loss < 1.1 * null_loss else cls(design, free)

    def recent_hessian(self) -> np.ndarray:
        """One that is within 2% of the current point's in every direction, where that saves much."""
        if self._very_costly and self._hessian is not None and self._hessian_is_at is not self.point.outputs:
            moves = self.design.gathered(self.point.outputs) - self.design.gathered(self._hessian_is_at)
            if self._is_logarithmic and np.abs(moves).max() < _STILL:
                return self._hessian
        return self.hessian()

    def information(self, expected: bool, dtype: Any = np.float64) -> np.ndarray:
        """The Hessian of the loss at the current point, or its expectation."""
        design, free = self.design, self.free.ravel()
        if self._is_quadratic:
            return (design.gram * design.total_weight)[np.ix_(free, free)]
        return design.hessian(self.point.outputs, self.dispersion, expected, dtype)[np.ix_(free, free)]

    def hessian(self) -> np.ndarray:
        """At the current point. Where the loss is not convex, Fisher's information stands in."""
        if self._hessian is None or not (self._is_quadratic or self._hessian_is_at is self.point.outputs):
            self._hessian, self._hessian_is_at = self.information(False, self.dtype), self.point.outputs
            if self.dtype == np.float32 and not _is_above(self._hessian, _WELL_CONDITIONED):
                self.dtype = np.float64
                self._hessian = self.information(False)
            if not self.design.family.labels and not _is_above(self._hessian, -1e-9):
                self._hessian = self.information(True)
        return self._hessian

    def _scale(self) -> float:
        """The change in the loss that is worth about 1 in log-likelihood."""
        design = self.design
        if design.family.dispersion_power:
            return max(2 * self.point.loss / design.batch.rows, self._least_scale)
        return min(design.total_weight / design.batch.rows, 1)

    def _advance(self, step: np.ndarray, gain: float, l1: np.ndarray, l2: np.ndarray) -> bool:
        """Move as far along the step as lowers the objective."""

        before = self.point.objective(l1, l2)
        # Near the end, the gain may be less than the rounding of the loss.
        slack = 1e-6 * self._scale() if gain < 1e-6 * self._scale() else 0
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = self.evaluate(self.point.coefficients + share * step)
            if trial.objective(l1, l2) <= before - 1e-4 * share * gain + slack + 1e-14 * abs(before):
                self.point = trial
                return True
        return False

    def _runs_away(self, step: np.ndarray) -> bool:
        """Whether a step that gains nothing still moves some outputs far, which only a limit at infinity allows."""
        now, later = (
            self.design.gathered(p.outputs) for p in (self.point, self.evaluate(self.point.coefficients + step))
        )
        return bool((np.abs(later - now) > 1e-3 * (1 + np.abs(now))).any())

    def _descend(self, l1: np.ndarray, l2: np.ndarray, most: int = _MOST_STEPS) -> str | None:
        previous, reusing = np.inf, self._costly
        for _ in range(most):
            point, scale = self.point, self._scale()
            fresh = not reusing or self._hessian is None or self._is_quadratic
            hessian = self.hessian() if fresh or self._hessian is None else self._hessian
            pull = point.gradient + l2 * point.coefficients
            step = minimizing_step(hessian + np.diag(l2) if l2.any() else hessian, pull, point.coefficients, l1)
            moved = point.coefficients + step
            gain = -float(pull @ step + l1 @ (np.abs(moved) - np.abs(point.coefficients)))
            rate = gain / previous if previous < np.inf else 1.0
            # A gain g leaves the coefficients within sqrt(g) standard errors, and the next would be rate * g.
            enough = (1e-12 if self._very_costly else 1e-15) * scale
            if gain < 1e-6 * scale and (gain * rate < enough or (fresh and gain < 1e-9 * scale)):
                flag = SEPARATION if rate > 0.01 and gain > 1e-13 * scale and self._runs_away(step) else None
                if not self._costly:  # Otherwise the step is too small to repay another pass.
                    self.point = min(self.evaluate(moved), point, key=lambda each: np.isinf(each.loss))
                    return flag
                change = hessian @ step
                loss = point.loss + float((point.gradient + change / 2) @ step)
                loss = max(loss, 0) if self.design.family.bounded else loss
                self.point = Point(moved, loss, point.gradient + change, point.outputs)
                return flag
            if not fresh and previous < np.inf and rate > 0.01:
                reusing = False
                continue
            if not self._advance(step, gain, l1, l2) and fresh:
                break
            previous, reusing = max(gain, 1e-300), self._costly and self.point is not point
        return NOT_CONVERGED

    def solve(self, l1: np.ndarray, l2: np.ndarray) -> str | None:
        """Minimize `loss + l1 abs(b) + l2 b^2 / 2`, and give a flag if there is no clean minimum."""
        flag = self._take_turns(l1, l2)
        if self.design.family.coupled and self.dispersion == 0:
            # In a small sample, a Poisson fit can bend to an outlier so that no dispersion seems to help.
            best = self.point, self.dispersion, flag
            for dispersion in _RESTARTS:
                self.dispersion, self._hessian = dispersion, None
                self.point = self._start()
                flag = self._take_turns(l1, l2)
                if self.point.objective(l1, l2) < best[0].objective(l1, l2) - 1e-7:
                    best = self.point, self.dispersion, flag
            self.point, self.dispersion, flag = best
        return flag

    def _take_turns(self, l1: np.ndarray, l2: np.ndarray) -> str | None:
        """A coupled dispersion and the coefficients are nearly orthogonal, so a few turns each are enough."""
        design, batch, flags = self.design, self.design.batch, []
        for _ in range(_MOST_DISPERSIONS):
            inside = self.point.coefficients
            flags.append(self._descend(l1, l2))
            if flags[-1] == NOT_CONVERGED:  # It may be at the edge of the valid means, where rounding could cross it.
                end = self.point.coefficients
                self.point = self.evaluate(end + 1e-9 * (inside - end) * (end != 0))
            if not design.family.coupled or flags[-1] == NOT_CONVERGED:
                return flags[-1]
            eta = design.gathered(self.point.outputs)[:, 0] + (0 if batch.offset is None else batch.offset)
            before, self.dispersion = self.dispersion, coupled_losses(design.family, batch.y, eta, batch.weights)[0]
            self.point = self.evaluate(self.point.coefficients)
            if abs(self.dispersion - before) <= 1e-7 * before:
                return SEPARATION if SEPARATION in flags else None
        return NOT_CONVERGED


@functools.partial(jax.jit, static_argnums=0)
def _link(family: Family, mean: jax.Array) -> jax.Array:
    return family.link(mean)
