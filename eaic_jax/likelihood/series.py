"""Series behind the normalizing constants, in forms that don't cancel for large arguments."""

import math

import jax
import jax.numpy as jnp
from jax import lax

LOG_2PI = math.log(2 * math.pi)
_SHIFT = 12
_TERMS = 96


def stirling_error(x: jax.Array) -> jax.Array:
    """`log(x!)` less Stirling's approximation, for x > 0. It is elementary, so its derivatives are quick too."""
    small = jnp.minimum(x, _SHIFT)
    large = jnp.where(x < _SHIFT, small + _SHIFT, x)
    square = 1 / large**2
    series = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188)))) / large
    steps = math.prod((small + i) / (small + _SHIFT) for i in range(1, _SHIFT))
    back = (small + 0.5) * jnp.log1p(_SHIFT / small) - _SHIFT - jnp.log(steps)
    return series + jnp.where(x < _SHIFT, back, 0)


def saturated_poisson(y: jax.Array) -> jax.Array:
    """The log-probability of a count at a mean equal to it."""
    positive = jnp.where(y > 0, y, 1)
    return jnp.where(y > 0, -(LOG_2PI + jnp.log(positive)) / 2 - stirling_error(positive), 0)


def saturated_tweedie(precision: jax.Array, power: float) -> jax.Array:
    """`log(y f(y))` at a mean equal to y > 0, where `precision` is `y ** (2 - power) / dispersion`.

    y is a Poisson number j of gamma amounts, and this sums over j. Each term is a Poisson probability times a gamma
    density. Where thousands of terms matter they lie on a smooth bell, so a sample of them gives the sum to rounding.
    """
    shape, rate = (2 - power) / (power - 1), (precision / (2 - power))[..., None]
    peak = lax.stop_gradient(rate)
    stride = jnp.maximum(jnp.floor(jnp.sqrt(peak / (1 + shape)) / 2.5), 1)
    j = jnp.maximum(jnp.round(peak) - 0.45 * _TERMS // 1 * stride, 1) + stride * jnp.arange(_TERMS)
    excess = jnp.log(rate / j)
    terms = (1 + shape) * j * (excess - jnp.expm1(excess)) - stirling_error(j) - stirling_error(shape * j)
    return jax.nn.logsumexp(terms + jnp.log(stride), axis=-1) + math.log(shape) / 2 - LOG_2PI
