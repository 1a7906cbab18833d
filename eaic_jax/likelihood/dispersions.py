"""Dispersions that have no closed form, found by Newton's method on their logarithm. All of this can be traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from eaic_jax.core.family import Family

_MOST_STEPS = 100
_TRIED = (0.1, 0.5, 2.5, 12.0)


def _minimum(function: Callable[[jax.Array], jax.Array], start: jax.Array, wanted: Any = True) -> jax.Array:
    """The positive argument of a minimum. Steps are bounded, and bisect once they would leave the bracket."""

    def slope(t: jax.Array) -> jax.Array:
        return jax.jvp(lambda t: function(jnp.exp(t)), (t,), (jnp.ones_like(t),))[1]

    def improve(state: Any) -> Any:
        count, t, low, high, _ = state
        first, second = jax.jvp(slope, (t,), (jnp.ones_like(t),))
        low, high = jnp.where(first < 0, t, low), jnp.where(first > 0, t, high)
        new = t - jnp.where(second > 0, jnp.clip(first / second, -2, 2), jnp.sign(first))
        new = jnp.where((low <= new) & (new <= high), new, jnp.where(jnp.isnan(first), t, (low + high) / 2))
        return count + 1, new, low, high, jnp.abs(new - t)

    t = jnp.log(start)
    # Convergence is quadratic, so the step after one this small would be lost in rounding.
    tolerance, far = jnp.finfo(t.dtype).eps ** 0.45, jnp.full_like(t, jnp.inf)
    state = (0, t, -far, far, jnp.where(wanted, far, 0))
    return jnp.exp(lax.while_loop(lambda state: (state[0] < _MOST_STEPS) & (state[4] > tolerance), improve, state)[1])


def remainders(family: Family, precisions: jax.Array, counts: jax.Array, dispersion: Any) -> jax.Array:
    """The family's remainder for observations of these precisions, `weight x unit(y)`, each `counts` times."""
    return counts * family.remainder(jnp.where(counts != 0, precisions / dispersion, 1))


def with_remainder(family: Family, loss: Any, precisions: jax.Array, counts: jax.Array) -> jax.Array:
    """The best dispersion for a total loss."""
    scale = family.dispersion_power * counts.sum()

    def cost(dispersion: jax.Array) -> jax.Array:
        return (
            loss / dispersion + scale * jnp.log(dispersion) - remainders(family, precisions, counts, dispersion).sum()
        )

    return _minimum(cost, loss / scale, (loss > 0) & jnp.isfinite(loss / scale))


def coupled(family: Family, y: jax.Array, eta: jax.Array, weights: jax.Array) -> jax.Array:
    """The dispersion at which the loss is least. It is 0 where the data is no more spread than that allows."""
    live = weights > 0
    y, eta = jnp.where(live, y, 1), jnp.where(live, lax.stop_gradient(eta), 1)
    start = family.first_dispersion(y, eta, weights)

    def cost(dispersion: jax.Array) -> jax.Array:
        return (weights * family.with_dispersion(dispersion).loss(y, eta)).sum()

    # In a small sample the cost may have two minima, one of them at 0.
    starts = jnp.append(jnp.maximum(start, 0), jnp.array(_TRIED, start.dtype))
    start = starts[jnp.argmin(jnp.nan_to_num(lax.map(cost, starts), nan=jnp.inf))]
    return jnp.where(start > 0, _minimum(cost, jnp.where(start > 0, start, 1), start > 0), 0)
