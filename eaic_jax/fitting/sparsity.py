"""Exact zeros under any optimizer, for a penalty that sums the norms of groups.

A proximal step needs the optimizer's own step sizes, which Optax hides, and soft-thresholding after Adam
minimizes another objective. So the optimizer is given a subgradient of the true objective, and a group that
comes within a step of zero stays there for as long as zero is optimal: while the loss's gradient is no larger
than the strength. The fixed points are then exactly the objective's optimality conditions.

The test uses a running mean of the gradient, because a minibatch's noise would keep releasing the zeros.
With no axes, each value is its own group, and the penalty is L1.
"""

from typing import Any

import jax
import jax.numpy as jnp

MEMORY = 100
"""The number of steps that the running mean spans."""


def _dot(a: jax.Array, b: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return (a * b).sum(axis=axes, keepdims=True)


def norm(values: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Each group's norm, with a gradient of 0 at zero."""
    if not axes:
        return values * jnp.sign(values)
    squares = _dot(values, values, axes)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def follow(trend: jax.Array, gradient: jax.Array, steps: Any) -> jax.Array:
    return trend + (gradient - trend).astype(trend.dtype) / jnp.minimum(steps, MEMORY)


def subgradient(theta: jax.Array, trend: jax.Array, strength: Any, axes: tuple[int, ...]) -> jax.Array:
    """The penalty's gradient, or at zero the subgradient that cancels as much of the trend as it can."""
    if not axes:
        return jnp.where(theta == 0, -jnp.clip(trend, -strength, strength), strength * jnp.sign(theta))
    size, pull = norm(theta, axes), norm(trend, axes)
    cancelled = jnp.where(pull > strength, strength / jnp.where(pull > 0, pull, 1), 1)
    return jnp.where(size == 0, -trend * cancelled, strength * theta / jnp.where(size > 0, size, 1))


def stop_at_zero(
    theta: jax.Array, move: jax.Array, trend: jax.Array, strength: Any, axes: tuple[int, ...]
) -> jax.Array:
    """The move, or the one that lands on zero."""
    within_reach = norm(theta, axes) <= norm(move, axes)
    downhill = (norm(trend, axes) > strength) & (_dot(theta + move, trend, axes) < 0)
    return jnp.where(within_reach & ~downhill & (strength > 0), -theta, move)
