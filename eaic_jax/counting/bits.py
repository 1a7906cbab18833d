"""Exact comparison of magnitudes with thresholds, on their bits.

A float's magnitude orders like its bits with the sign cleared. Integers also compare exactly where XLA
would read a subnormal as zero. Types narrower than float32 are widened to it, which loses nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eaic_jax.core.devices import next_power_of_two

_ONE_INDEX = lax.ScatterDimensionNumbers((), (0,), (0,))


def wide_type(dtype: Any) -> np.dtype:
    """The type in which values of `dtype` are compared."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def widen(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.bfloat16:  # A conversion may flush its subnormals.
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16, jnp.float32)
    return x.astype(wide_type(x.dtype))


def magnitude_bits(x: jax.Array) -> jax.Array:
    x = widen(x)
    integer = np.dtype(f"i{x.dtype.itemsize}")
    return lax.bitcast_convert_type(x, integer) & integer.type(np.iinfo(integer).max)


def limit_bits(h: np.ndarray, dtype: Any) -> np.ndarray:
    """Limits such that `abs(x) > h` exactly when `magnitude_bits(x) > limit`: h, rounded down."""
    with np.errstate(over="ignore", under="ignore"):
        rounded = np.asarray(h).astype(wide_type(dtype))
    return rounded.view(f"i{rounded.itemsize}") - (rounded > h)


class Table(NamedTuple):
    """Finds how many limits lie below a magnitude, in about one lookup however many there are.

    The smallest limit, often 0 and far from the rest, is compared on its own. The span of the others is cut
    into equal buckets of bits. A bucket's entry is such that adding the magnitude carries into the next bin
    exactly when it exceeds the first limit in the bucket. Any further limits there are found by bisection.
    """

    entries: Any
    limits: Any
    bounds: Any
    """The smallest limit, the start and the span of the buckets, and the bits in a bucket."""


class Lookup(NamedTuple):
    table: Table
    steps: int
    """Bisection steps that the fullest bucket needs."""
    passed: np.ndarray
    """For each bin, how many of the thresholds its values exceed."""


def make_lookup(limits: np.ndarray) -> Lookup:
    """For limits in ascending order, which may repeat."""
    distinct, firsts = np.unique(limits, return_index=True)
    buckets = max(2**14, next_power_of_two(2 * len(limits)))
    rest = distinct[1:]
    start = int(distinct[min(1, len(rest))])
    span = int(distinct[-1]) + 1 - start
    shift = (span // buckets).bit_length()
    keys = (rest - start) >> shift
    held = np.bincount(keys, minlength=buckets)
    below = np.cumsum(held) - held
    entries = (below - np.arange(buckets)) << shift
    used = np.flatnonzero(held)
    low_bits = (1 << shift) - 1
    entries[used] += low_bits - ((rest[below[used]] - start) & low_bits)
    padded = np.full(buckets + 2, np.iinfo(limits.dtype).max, limits.dtype)
    padded[: len(rest)] = rest
    bounds = np.array([distinct[0], start, span, shift], limits.dtype)
    steps = max(int(held.max()) - 1, 0).bit_length()
    return Lookup(Table(entries.astype(limits.dtype), padded, bounds), steps, np.append(firsts, len(limits)))


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def bin_of(bits: jax.Array, table: Table, steps: int) -> jax.Array:
    """How many distinct limits lie below each magnitude."""
    smallest, start, span, shift = (table.bounds[i] for i in range(4))
    within = lax.clamp(jnp.zeros_like(span), bits - start, span)
    found = ((_take(table.entries, (within >> shift).astype(jnp.int32)) + within) >> shift).astype(jnp.int32)
    for step in reversed(range(steps)):
        found += (bits > _take(table.limits, found + (2**step - 1))).astype(jnp.int32) << step
    return found + (bits > smallest).astype(jnp.int32)


def add_ones(histogram: jax.Array, cells: jax.Array, mode: str = "promise_in_bounds") -> jax.Array:
    """`histogram.at[cells].add(1)`, without the cost of wrapping negative indices."""
    ones = jnp.ones(cells.size, histogram.dtype)
    return lax.scatter_add(histogram, cells.reshape(-1, 1), ones, _ONE_INDEX, mode=mode)


def sum_together(terms: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """Several sums in one read of their common input. XLA also vectorizes this form better on a CPU."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: [p + q for p, q in zip(a, b, strict=True)], axes)
