"""Counting kernels tuned for a CPU. Each takes a sheet of fixed shape, so it compiles once per dtype.

Scatters run in a loop over blocks that stay in the first-level cache, and zeros are sent to several spare
cells in turn, because repeated adds to one cell wait for each other.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from eaic_jax.counting.bits import Table, add_ones, bin_of, magnitude_bits, sum_together

ROW = 256
BLOCK_ROWS = 32
SPARE_CELLS = 16
CODES = 2**16
_LANE = 32  # XLA unrolls and vectorizes a float sum of this length; a longer one runs serially.


@jax.jit
def row_sums(sheet: jax.Array) -> jax.Array:
    """For each row, in float64: the sum, the sum of squares, and a number that is 0 only if every value is."""
    lanes = sheet.reshape(-1, _LANE)
    values, bits = lanes.astype(jnp.float64), magnitude_bits(lanes)
    start = (jnp.float64(0), jnp.float64(0), jnp.zeros((), bits.dtype))
    sums = lax.reduce((values, values * values, bits), start, lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] | b[2]), (1,))
    return jnp.stack(sum_together([s.astype(jnp.float64).reshape(len(sheet), -1) for s in sums], (1,)))


@jax.jit
def row_counts(sheet: jax.Array, limits: jax.Array) -> jax.Array:
    """For each row, how many values exceed each of its few limits."""
    bits = magnitude_bits(sheet)
    return jnp.stack(sum_together([(bits > limit[:, None]).astype(jnp.int32) for limit in limits], (1,)))


def _block(array: jax.Array, number: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, number * BLOCK_ROWS, BLOCK_ROWS, allow_negative_indices=False)


def _spare(cells: int) -> jax.Array:
    return cells + (lax.broadcasted_iota(jnp.int32, (BLOCK_ROWS, ROW), 1) & (SPARE_CELLS - 1))


@functools.partial(jax.jit, static_argnames=("steps", "cells"))
def bin_histogram(
    sheet: jax.Array, first_cells: jax.Array, blocks: jax.Array, table: Table, steps: int, cells: int
) -> jax.Array:
    """Histograms of the nonzero values over a table's bins. Each row's starts at its entry of `first_cells`."""

    def add(number: jax.Array, histogram: jax.Array) -> jax.Array:
        bits = magnitude_bits(_block(sheet, number))
        found = bin_of(bits, table, steps) + _block(first_cells, number)[:, None]
        return add_ones(histogram, jnp.where(bits == 0, _spare(cells), found))

    return lax.fori_loop(jnp.int32(0), blocks, add, jnp.zeros(cells + SPARE_CELLS, jnp.int32))


@jax.jit
def code_histogram(sheet: jax.Array, blocks: jax.Array) -> jax.Array:
    """How often each nonzero bit pattern of an 8-bit or 16-bit type occurs: the exact distribution."""

    def add(number: jax.Array, histogram: jax.Array) -> jax.Array:
        codes = _block(sheet, number).astype(jnp.int32)
        return add_ones(histogram, jnp.where(codes == 0, _spare(CODES), codes))

    return lax.fori_loop(jnp.int32(0), blocks, add, jnp.zeros(CODES + SPARE_CELLS, jnp.int32))
