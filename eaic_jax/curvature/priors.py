"""The prior: the curvature that regularization adds to the loss's own, stated or read off the trained weights.

A prior is a precision for each parameter, on the scale of the summed loss, in one flat array. It is infinite for a
weight that is held at zero.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from eaic_jax.core.devices import on_host
from eaic_jax.core.errors import EAICError, running_users_code
from eaic_jax.core.penalty import Penalty
from eaic_jax.curvature import dense
from eaic_jax.curvature.dense import Dense
from eaic_jax.curvature.jacobians import with_tensors
from eaic_jax.curvature.passes import Passes
from eaic_jax.curvature.spectra import Spectrum

_LOG_RANGE = -25.0, 8.0
"""Of a matched prior, over the tensor's largest curvature."""
_BINS, _BINS_PER_E = 256, 8
_NEAR_OPTIMUM = 0.5
"""The log-likelihood that a Newton step may still gain."""


def _binned(curvature: np.ndarray, gradient: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Directions of nearly equal curvature, together, in units where the largest is 1."""
    top = float(curvature.max()) or 1.0
    s, g, t = (np.ravel(each).astype(np.float64) for each in (curvature / top, gradient / top, theta))
    bins = np.minimum(-_BINS_PER_E * np.log(s + 1e-300), _BINS - 1).astype(np.intp)
    counts, *sums = (np.bincount(bins, each, _BINS) for each in (None, s, g * g, g * t, t * t))
    return np.stack([sums[0] / np.maximum(counts, 1), *sums[1:]])


def _matched(spectrum: Spectrum) -> np.ndarray:
    """For each tensor, the ridge under which a Newton step would leave the training loss as it is.

    A weaker one would fit the data better than training did, and a stronger one worse. At the optimum of an L2
    penalty that is the penalty. Elsewhere it stands in for whatever held the fit back, without needing to know what.
    """
    s, gg, gt, tt = np.stack(list(map(_binned, spectrum.curvatures, spectrum.gradients, spectrum.thetas)), axis=1)
    low, high = (np.full((len(s), 1), end) for end in _LOG_RANGE)
    for _ in range(36):
        ridge = np.exp(middle := (low + high) / 2)
        # The step is d = -(g + ridge theta) / (s + ridge), and the loss changes by g d + s d^2 / 2.
        change = s / 2 * (gg + 2 * ridge * gt + ridge**2 * tt) / (s + ridge) ** 2 - (gg + ridge * gt) / (s + ridge)
        worse = change.sum(axis=1, keepdims=True) > 0
        low, high = np.where(worse, low, middle), np.where(worse, middle, high)
    return np.exp((low + high)[:, 0] / 2) * [each.max() for each in spectrum.curvatures]


def _with_zeros_held(passes: Passes, prior: np.ndarray) -> np.ndarray:
    return np.where(passes.joined(passes.tensors) == 0, np.inf, prior)


def by_tensor(passes: Passes, prior: np.ndarray) -> np.ndarray:
    """The mean over each tensor's free parameters."""
    return np.array(
        [np.mean(part[free]) if (free := np.isfinite(part)).any() else np.inf for part in passes.split(prior)]
    )


def _of_penalty(passes: Passes, penalty: Penalty | None) -> tuple[np.ndarray, np.ndarray] | None:
    """A penalty's prior and its gradient. None if its curvature ties parameters together."""
    if penalty is None:
        return np.zeros(passes.k), np.zeros(passes.k)
    theta = passes.joined(passes.tensors).astype(np.float64)
    signs = np.random.default_rng(0).uniform(1, 2, len(theta))

    def slopes(flat: Any) -> Any:
        return jax.grad(lambda at: passes.fit.n * penalty.value(with_tensors(passes.model.params, passes.split(at))))(
            flat
        )

    def measure() -> Any:
        gradient, push = jax.linearize(slopes, jnp.where(theta == 0, 1e-100, theta))
        return gradient, push(jnp.ones_like(gradient)), push(jnp.asarray(signs)) / signs

    with running_users_code("The penalty"):
        gradient, prior, again = on_host(jax.jit(measure))
    held = (theta == 0) & (np.abs(gradient) > 1e-50)
    if not np.allclose(prior[~held], again[~held], rtol=1e-6, atol=1e-9 * np.abs(gradient).max()):
        return None
    return np.where(held, np.inf, np.maximum(prior, 0)), gradient


def _given(passes: Passes, penalty: Any) -> np.ndarray | None:
    """The prior that the caller names. Or a GLM's own, if it is too large for a check that it is at its optimum."""
    if penalty is None and (dense.fits(passes) or not passes.model.forward.is_linear):
        return None
    penalty = passes.model.penalty if penalty is None else penalty
    if not isinstance(penalty, Penalty | None):
        raise EAICError(f"prior must be a penalty, such as eaic.L2(1e-3), but is {penalty!r}.")
    if not (found := _of_penalty(passes, penalty)):
        raise EAICError(f"The curvature of {penalty} isn't diagonal, so it can't be the prior. Leave prior= out.")
    return _with_zeros_held(passes, found[0])


def _elastic_net(theta: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The prior and the gradient of the elastic net that comes closest to balancing one tensor's gradient."""
    theta, gradient = theta.ravel().astype(np.float64), gradient.ravel()
    free = theta != 0
    slopes = np.stack([np.sign(theta), theta / (scale := np.abs(theta).max() or 1)], axis=1)
    if free.sum() == 1:  # One coefficient can't tell the two parts apart, but zeros beside it can.
        slopes[:, int(theta.size > 1)] = 0
    strengths = scipy.optimize.nnls(slopes, -gradient * free)[0]
    return np.where(free, strengths[1] / scale, np.inf), slopes @ strengths


def _at_optimum(passes: Passes, whole: Dense) -> np.ndarray | None:
    """A linear model's exact prior, if it is at the optimum of its own penalty or else of some elastic net."""
    model, scale = passes.model, passes.dispersion if passes.model.family.dispersion_power else 1
    candidates: list[Any] = [np.hstack(list(map(_elastic_net, passes.tensors, passes.split(whole.gradient))))]
    if (model.penalty is not None or model.forward.is_linear) and (own := _of_penalty(passes, model.penalty)):
        # A zero that the loss pulls at was pruned. One that it doesn't is a coefficient like any other.
        pulled = whole.gradient**2 > 1e-12 * scale * np.diag(whole.matrix)
        candidates.insert(0, (np.where(pulled, _with_zeros_held(passes, own[0]), own[0]), own[1]))
    for prior, slopes in candidates:
        unbalanced = whole.gradient + slopes
        if unbalanced @ whole.inverse(prior) @ unbalanced / 2 <= _NEAR_OPTIMUM * scale + passes.fit.rounding:
            return prior
    return None


def find(
    passes: Passes, penalty: Any, whole: Callable[[], Dense] | None, spectrum: Callable[[], Spectrum]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The prior, its value for each tensor, and whether the model is at its optimum. `whole` is for a linear model."""
    prior, at_optimum = _given(passes, penalty), False
    if prior is None and whole:
        at_optimum = (prior := _at_optimum(passes, whole())) is not None
    if prior is not None:
        return prior, by_tensor(passes, prior), at_optimum
    each = _matched(spectrum())
    return _with_zeros_held(passes, np.repeat(each, [tensor.size for tensor in passes.tensors])), each, False
