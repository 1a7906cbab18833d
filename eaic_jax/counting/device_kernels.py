"""Counting kernels shaped for a GPU or TPU: few large launches, no loops, and no 64-bit types of their own.

Each takes several tensors of one shape, to save launches, and gives a result for each window of each. XLA
fuses the slicing and widening into the reduction, so nothing is copied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eaic_jax.core.shapes import next_power_of_two, windows
from eaic_jax.counting.bits import add_ones, bin_of, magnitude_bits, sum_together, widen
from eaic_jax.counting.limits import Table

WINDOW = 2**28
"""Values per reduction, which keeps every index and count within int32."""
_ROW = 2**13
_SMALL = 2**15
_HISTOGRAM_CELLS = 2**20
_RUN_BITS = 7
# Tuning takes seconds, and its timings are spoiled when several kernels compile at once.
_jit = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


def _each_window(arrays: Sequence[jax.Array], kernel: Callable[[jax.Array], jax.Array]) -> jax.Array:
    if arrays[0].size <= _SMALL:  # One launch for them all.
        return jax.vmap(kernel)(jnp.stack([array.reshape(-1) for array in arrays]))[:, None]
    cuts = list(windows(arrays[0].shape, WINDOW))
    results = jnp.stack([kernel(array[cut].reshape(-1)) for array in arrays for cut in cuts])
    return results.reshape(len(arrays), len(cuts), -1)


def _add_pairs(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, Any]:
    """Add two numbers that are each held as a float and its rounding error (Knuth's two-sum)."""
    total = a[0] + b[0]
    from_b = total - a[0]
    return total, a[1] + b[1] + ((a[0] - (total - from_b)) + (b[0] - from_b))


def _window_sums(flat: jax.Array) -> jax.Array:
    x = widen(flat)
    x = jnp.pad(x, (0, -len(x) % _ROW)).reshape(-1, _ROW)
    bits = magnitude_bits(x)
    # Halves of the mantissa have exact products, so a fused multiply-add can't change them.
    half = jnp.finfo(x.dtype).nmant // 2 + 1
    high = lax.bitcast_convert_type(bits >> half << half, x.dtype)
    low = jnp.abs(x) - high
    zeros = jnp.zeros_like(x)
    terms = (x, zeros, *_add_pairs((high * high, low * low), (2 * high * low, zeros)), bits)
    start = tuple(np.zeros((), term.dtype) for term in terms)

    def add(a: Any, b: Any) -> Any:
        return (*_add_pairs(a[:2], b[:2]), *_add_pairs(a[2:4], b[2:4]), a[4] | b[4])

    *sums, any_bits = lax.reduce(lax.reduce(terms, start, add, (1,)), start, add, (0,))
    return jnp.stack([*sums, (any_bits != 0).astype(x.dtype)])


@_jit
def sums(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum and the sum of squares, each as two floats, and whether any value is not zero."""
    return _each_window(arrays, _window_sums)


@_jit
def exceeding(arrays: Sequence[jax.Array], limits: jax.Array) -> jax.Array:
    """How many values exceed each of a few limits."""

    def compare(flat: jax.Array) -> jax.Array:
        bits = magnitude_bits(flat)
        return jnp.stack(sum_together([(bits > limit).astype(jnp.int32) for limit in limits], (0,)))

    return _each_window(arrays, compare)


@functools.partial(_jit, static_argnames=("steps", "bins"))
def histogram(arrays: Sequence[jax.Array], table: Table, steps: int, bins: int) -> jax.Array:
    """How many values lie in each of a table's bins after the first.

    Atomic adds on one cell wait for each other, so runs of values take turns among copies of the histogram,
    and the first bin, which holds all of a pruned model's zeros, is dropped.
    """

    def scatter(flat: jax.Array) -> jax.Array:
        copies = max(min(_HISTOGRAM_CELLS // bins, next_power_of_two(len(flat)) >> _RUN_BITS + 2), 1)
        copy = (lax.iota(jnp.int32, len(flat)) >> _RUN_BITS) & (copies - 1)
        found = bin_of(magnitude_bits(flat), table, steps)
        cells = jnp.where(found == 0, -1, copy * bins + found - 1)
        counts = add_ones(jnp.zeros(copies * bins, jnp.int32), cells, "drop")
        return counts.reshape(copies, bins).sum(axis=0, dtype=jnp.int32)

    return _each_window(arrays, scatter)
