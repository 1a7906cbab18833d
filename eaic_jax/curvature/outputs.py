"""The derivatives of each observation's loss in the model's outputs, by autodiff."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from eaic_jax.core.batch import Batch
from eaic_jax.core.family import Family
from eaic_jax.likelihood import terms
from eaic_jax.likelihood.families import Categorical, Linked

_LEAST_SPARE = 1e-8
"""Of 1 less a row's leverage."""


def total_loss(family: Family, output: jax.Array, response: Batch) -> jax.Array:
    return terms.losses(family, terms.predictor(family, output, response), response).sum()


def _linearized(family: Family, outputs: jax.Array, response: Batch) -> tuple[jax.Array, Callable[..., jax.Array]]:
    return jax.linearize(jax.grad(lambda out: total_loss(family, out, response)), outputs)


def derivatives(family: Family, outputs: jax.Array, response: Batch) -> tuple[jax.Array, jax.Array]:
    """Each observation's gradient and Hessian, with the classes first."""
    gradient, push = _linearized(family, outputs, response)
    if not family.vector_output:
        return gradient[None], push(jnp.ones_like(outputs))[None, None]
    hessian = jax.vmap(lambda axis: push(jnp.broadcast_to(axis, outputs.shape)))(jnp.eye(outputs.shape[-1]))
    return jnp.moveaxis(gradient, -1, 0), jnp.moveaxis(hessian, -1, 1)


def axes(shape: tuple[int, ...]) -> jax.Array:
    """For each output of a row, an array of this shape with 1 for that output in every row."""
    width = math.prod(shape[1:])
    return jnp.broadcast_to(jnp.eye(width).reshape(width, 1, *shape[1:]), (width, *shape))


def row_derivatives(family: Family, outputs: jax.Array, response: Batch) -> tuple[jax.Array, jax.Array]:
    """The gradient and Hessian in all the outputs of each row, with the rows first."""
    gradient, push = _linearized(family, outputs, response)
    hessian = jax.vmap(push, out_axes=1)(axes(outputs.shape))
    return gradient.reshape(len(outputs), -1), hessian.reshape(*hessian.shape[:2], -1)


def at_the_mean(family: Family, outputs: jax.Array, response: Batch) -> Batch:
    """The Hessian is linear in y, so for this response it is Fisher's information."""
    mean = family.mean(terms.predictor(family, outputs, response))
    return response._replace(y=mean if response.trials is None else mean * response.trials)


def information_root(family: Family, output: jax.Array, response: Batch) -> Callable[[jax.Array], jax.Array]:
    """A linear map R on arrays like eta, such that R R' is Fisher's information.

    A user's own family doesn't say what it expects of y, so there it is the Hessian without its negative part.
    """
    eta = terms.predictor(family, output, response)
    wide = output.reshape(eta.shape).astype(eta.dtype)
    if isinstance(family, Categorical):
        shares = family.mean(eta)
        scales = jnp.sqrt(shares * response.weights[..., None])
        return lambda noise: scales * noise - shares * (scales * noise).sum(axis=-1, keepdims=True)
    hessian = derivatives(
        family, wide, at_the_mean(family, wide, response) if isinstance(family, Linked) else response
    )[1]
    if not family.vector_output:
        scale = jnp.sqrt(jnp.maximum(hessian[0, 0], 0))
        return lambda noise: scale * noise
    values, vectors = jnp.linalg.eigh(jnp.moveaxis(hessian, (0, 1), (-2, -1)))
    columns = vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :]
    return lambda noise: (columns * noise[..., None, :]).sum(axis=-1)


def random_root(family: Family, output: jax.Array, response: Batch, key: jax.Array) -> jax.Array:
    """A random array like the output, whose covariance is Fisher's information.

    For a user's own family, which may have no second derivative, it is the outer product of the gradient.
    """
    eta, live = terms.predictor(family, output, response), response.weights > 0
    if isinstance(family, Categorical | Linked):
        root = information_root(family, output, response)(jax.random.rademacher(key, eta.shape, eta.dtype))
    else:
        signs = jax.random.rademacher(key, live.shape, eta.dtype) / jnp.sqrt(jnp.where(live, response.weights, 1))
        gradient = jax.grad(lambda out: total_loss(family, out, response))(output.reshape(eta.shape).astype(eta.dtype))
        root = gradient * (signs[..., None] if family.vector_output else signs)
    return root.reshape(output.shape).astype(output.dtype)


def left_out_step(reach: jax.Array, gradient: jax.Array, hessian: jax.Array) -> jax.Array:
    """How a row's outputs move in one Newton step that leaves it out: `(I - reach hessian)^-1 reach gradient`.

    `reach` is `J (curvature + prior)^-1 J'`. The outputs are on the last axes. It is NaN for a row that alone fits
    a coefficient, since no other row says what that would be.
    """
    system = jnp.eye(gradient.shape[-1]) - (reach[..., None] * hessian[..., None, :, :]).sum(axis=-2)
    pushed = (reach * gradient[..., None, :]).sum(axis=-1)
    if gradient.shape[-1] == 1:
        return jnp.where(system[..., 0] > _LEAST_SPARE, pushed / system[..., 0], jnp.nan)
    inverse = jnp.linalg.inv(system)
    sound = (jnp.linalg.det(system) > 0) & (jnp.abs(jnp.trace(inverse, axis1=-2, axis2=-1)) < 1 / _LEAST_SPARE)
    return jnp.where(sound[..., None], (inverse * pushed[..., None, :]).sum(axis=-1), jnp.nan)
