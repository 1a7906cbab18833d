"""The whole curvature matrix of a small model, in float64."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.devices import on_host
from eaic_jax.core.family import Family
from eaic_jax.core.model import Forward
from eaic_jax.curvature.jacobians import row_gradient
from eaic_jax.curvature.outputs import axes, information_root, left_out_step, row_derivatives
from eaic_jax.curvature.passes import Passes, Piece, Stepper
from eaic_jax.curvature.traces import pseudo_inverse
from eaic_jax.likelihood.terms import at_dispersion

MOST_PARAMETERS = 5000
MOST_OUTPUTS = 256


@functools.partial(jax.jit, static_argnums=(0, 4))
def _jacobians(forward: Forward, params: Any, state: Any, x: Any, width: int) -> jax.Array:
    def one(row: Any, axis: jax.Array) -> jax.Array:
        return jnp.concatenate([each.ravel() for each in row_gradient(forward, params, state, row, axis)], dtype=float)

    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(x, jnp.eye(width))


@functools.partial(jax.jit, static_argnums=(0, 4))
def _derivatives(family: Family, dispersion: Any, output: jax.Array, response: Batch, observed: bool) -> Any:
    family = at_dispersion(family, dispersion)
    gradient, hessian = row_derivatives(family, output, response)
    if observed:
        return gradient, hessian
    roots = jax.vmap(information_root(family, output, response), out_axes=1)(axes(output.shape)).reshape(hessian.shape)
    return gradient, roots.mT @ roots


_step = jax.jit(left_out_step)


def fits(passes: Passes) -> bool:
    return passes.k <= MOST_PARAMETERS and math.prod(passes.row_shape) <= MOST_OUTPUTS


def multiplications(passes: Passes) -> int:
    return passes.data.rows * math.prod(passes.row_shape) * passes.k**2


class Dense:
    """The loss's gradient and Gauss-Newton matrix, with Fisher's information or else with the observed Hessian."""

    def __init__(self, passes: Passes, observed: bool) -> None:
        self._passes, self._observed = passes, observed
        self.rows = passes.rows_for(math.prod(passes.row_shape) * (passes.k + passes.activations) // 2 + 1)
        self.gradient, self.matrix = passes.total(self._sums, passes.pieces(self.rows), "Finding curvature")
        passes.require_finite(passes.split(np.diag(self.matrix) + self.gradient))
        passes.require_curvature(bool(self.matrix.any()))

    def _parts(self, piece: Piece, output: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        passes, model = self._passes, self._passes.model
        gradient, hessian = passes.in_family(_derivatives, output, piece, self._observed)
        jacobians = _jacobians(model.forward, model.params, model.state, piece.x, gradient.shape[1])
        return np.asarray(jacobians).astype(np.float64, copy=False), gradient, hessian

    def _sums(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        jacobians, gradient, hessian = self._parts(piece, self._passes.output(piece))
        flat = jacobians.reshape(gradient.size, -1)
        with np.errstate(all="ignore"):
            return gradient.ravel() @ flat, flat.T @ (hessian @ jacobians).reshape(flat.shape)

    def inverse(self, prior: np.ndarray) -> np.ndarray:
        """Of the matrix plus the prior. An infinite prior holds its parameter still."""
        free, inverse = np.flatnonzero(np.isfinite(prior)), np.zeros_like(self.matrix)
        inverse[np.ix_(free, free)] = pseudo_inverse(self.matrix[np.ix_(free, free)] + np.diag(prior[free]))
        return inverse

    def stepper(self, prior: np.ndarray) -> Stepper:
        inverse = self.inverse(prior)

        def step(piece: Piece, output: np.ndarray) -> tuple[np.ndarray, float, float]:
            jacobians, gradient, hessian = self._parts(piece, output)
            reach = (jacobians.reshape(gradient.size, -1) @ inverse).reshape(jacobians.shape) @ jacobians.mT
            hat = reach @ hessian
            return on_host(_step, reach, gradient, hessian), (hat * hat.mT).sum(), np.einsum("nii->", hat)

        return step
