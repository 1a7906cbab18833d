"""Exact comparison of magnitudes with thresholds, on their bits.

A float's magnitude orders like its bits with the sign cleared. Integers also compare exactly where XLA
would read a subnormal as zero. Types narrower than float32 are widened to it, which loses nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eaic_jax.counting.limits import Table, low_bits, wide_type

_ONE_INDEX = lax.ScatterDimensionNumbers((), (0,), (0,))


def widen(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.bfloat16:  # A conversion may flush its subnormals.
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16, jnp.float32)
    return x.astype(wide_type(x.dtype))


def magnitude_bits(x: jax.Array) -> jax.Array:
    x = widen(x)
    integer = np.dtype(f"i{x.dtype.itemsize}")
    return lax.bitcast_convert_type(x, integer) & integer.type(np.iinfo(integer).max)


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`, without the cost of checking or wrapping the indices."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def bin_of(bits: jax.Array, table: Table, steps: int) -> jax.Array:
    """How many distinct limits lie below each magnitude."""
    shift = low_bits(bits.dtype, len(table.entries))
    entry = take(table.entries, (bits >> shift).astype(jnp.int32))
    found = ((entry + (bits & ((1 << shift) - 1))) >> shift).astype(jnp.int32)
    for step in reversed(range(steps)):
        found += (bits > take(table.limits, found + (2**step - 1))).astype(jnp.int32) << step
    return found


def add_ones(histogram: jax.Array, cells: jax.Array, mode: str = "promise_in_bounds", ones: Any = None) -> jax.Array:
    """`histogram.at[cells].add(1)`, without the cost of wrapping negative indices."""
    ones = jnp.ones(cells.size, histogram.dtype) if ones is None else ones
    return lax.scatter_add(histogram, cells.reshape(-1, 1), ones, _ONE_INDEX, mode=mode)


def sum_together(terms: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """Several sums in one read of their common input. XLA also vectorizes this form better on a CPU."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: [p + q for p, q in zip(a, b, strict=True)], axes)
