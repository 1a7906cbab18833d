"""The derivatives of each observation's loss in the model's outputs, by autodiff."""

import jax
import jax.numpy as jnp

from eaic_jax.core.batch import Batch
from eaic_jax.core.family import Family
from eaic_jax.likelihood import terms
from eaic_jax.likelihood.families import Categorical, Linked


def total_loss(family: Family, output: jax.Array, response: Batch) -> jax.Array:
    return terms.losses(family, terms.predictor(family, output, response), response).sum()


def derivatives(family: Family, outputs: jax.Array, response: Batch) -> tuple[jax.Array, jax.Array]:
    """Each observation's gradient and Hessian, with the classes first."""
    gradient, push = jax.linearize(jax.grad(lambda out: total_loss(family, out, response)), outputs)
    if not family.labels:
        return gradient[None], push(jnp.ones_like(outputs))[None, None]
    hessian = jax.vmap(lambda axis: push(jnp.broadcast_to(axis, outputs.shape)))(jnp.eye(outputs.shape[-1]))
    return jnp.moveaxis(gradient, -1, 0), jnp.moveaxis(hessian, -1, 1)


def at_the_mean(family: Family, outputs: jax.Array, response: Batch) -> Batch:
    """The Hessian is linear in y, so for this response it is Fisher's information."""
    mean = family.mean(terms.predictor(family, outputs, response))
    return response._replace(y=mean if response.trials is None else mean * response.trials)


def random_root(family: Family, output: jax.Array, response: Batch, key: jax.Array) -> jax.Array:
    """A random array like the output, whose covariance is Fisher's information.

    A user's own family doesn't say what it expects of y, so there it is the outer product of the gradient.
    """
    eta, live = terms.predictor(family, output, response), response.weights > 0
    wide = output.reshape(eta.shape).astype(eta.dtype)
    if isinstance(family, Categorical):
        shares = family.mean(eta)
        root = jnp.sqrt(shares * response.weights[..., None]) * jax.random.rademacher(key, eta.shape, eta.dtype)
        root -= shares * root.sum(axis=-1, keepdims=True)
    elif isinstance(family, Linked):
        information = derivatives(family, wide, at_the_mean(family, wide, response))[1][0, 0]
        root = jnp.sqrt(jnp.maximum(information, 0)) * jax.random.rademacher(key, eta.shape, eta.dtype)
    else:
        signs = jax.random.rademacher(key, live.shape, eta.dtype) / jnp.sqrt(jnp.where(live, response.weights, 1))
        gradient = jax.grad(lambda out: total_loss(family, out, response))(wide)
        root = gradient * (signs[..., None] if family.vector_output else signs)
    return root.reshape(output.shape).astype(output.dtype)
