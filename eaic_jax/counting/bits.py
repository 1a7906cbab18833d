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

    The top bits of a magnitude pick a bucket. The bucket's entry is such that adding the low bits carries into
    the next bin exactly when they exceed its first limit. Any further limits in it are found by bisection.
    """

    entries: Any
    limits: Any


class Lookup(NamedTuple):
    table: Table
    steps: int
    """Bisection steps that the fullest bucket needs."""
    passed: np.ndarray
    """For each bin, how many of the thresholds its values exceed."""


def _low_bits(dtype: np.dtype, buckets: int) -> int:
    return 8 * dtype.itemsize - buckets.bit_length()


def make_lookup(limits: np.ndarray) -> Lookup:
    """For limits in ascending order, which may repeat."""
    distinct, firsts = np.unique(limits, return_index=True)
    room = next_power_of_two(max(len(limits), 2**10))
    buckets = min(max(32 * room, 2**16), 2**23)
    shift = _low_bits(limits.dtype, buckets)
    used, below, held = np.unique(distinct >> shift, return_index=True, return_counts=True)
    bases = np.append(below, len(distinct)).astype(limits.dtype) << shift
    entries = np.repeat(bases, np.diff(used, prepend=-1, append=buckets - 1))
    entries[used] += ~distinct[below] & ((1 << shift) - 1)
    padded = np.full(2 * room + 2, np.iinfo(limits.dtype).max, limits.dtype)
    padded[: len(distinct)] = distinct
    return Lookup(Table(entries, padded), int(held.max() - 1).bit_length(), np.append(firsts, len(limits)))


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`, without the cost of checking or wrapping the indices."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def bin_of(bits: jax.Array, table: Table, steps: int) -> jax.Array:
    """How many distinct limits lie below each magnitude."""
    shift = _low_bits(bits.dtype, len(table.entries))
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
