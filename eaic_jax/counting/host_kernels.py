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
_SPARE_CELLS = 16
_SPARE_CODE = 0x7FF0  # NaN in both float16 and bfloat16.
_LANE = 32  # XLA unrolls and vectorizes a float sum of this length; a longer one runs serially.


@jax.jit
def row_sums(sheet: jax.Array) -> jax.Array:
    """The sum and the sum of squares of each row, in float64."""
    lanes = sheet.reshape(-1, _LANE).astype(jnp.float64)
    sums = sum_together([lanes, lanes * lanes], (1,))
    return jnp.stack(sum_together([each.reshape(len(sheet), -1) for each in sums], (1,)))


@jax.jit
def row_counts(sheet: jax.Array, limits: jax.Array) -> jax.Array:
    """For each row, how many values exceed each of its few limits."""
    bits = magnitude_bits(sheet)
    return jnp.stack(sum_together([(bits > limit[:, None]).astype(jnp.int32) for limit in limits], (1,)))


def _block(array: jax.Array, number: jax.Array) -> jax.Array:
    size = BLOCK_ROWS * ROW
    # Flat, because XLA recovers two indices from one by division, which stops it from vectorizing.
    return lax.dynamic_slice_in_dim(array.reshape(-1), number * size, size, allow_negative_indices=False)


@functools.partial(jax.jit, static_argnames=("steps", "cells"))
def bin_histogram(
    sheet: jax.Array, first_cells: jax.Array, blocks: jax.Array, table: Table, steps: int, cells: int
) -> jax.Array:
    """Histograms of the nonzero values over a table's bins. Each row's starts at its entry of `first_cells`."""
    first_cells = jnp.repeat(first_cells, ROW)

    def add(number: jax.Array, histogram: jax.Array) -> jax.Array:
        bits = magnitude_bits(_block(sheet, number))
        spare = cells + (lax.iota(jnp.int32, len(bits)) & (_SPARE_CELLS - 1))
        found = bin_of(bits, table, steps) + _block(first_cells, number)
        return add_ones(histogram, jnp.where(bits == 0, spare, found))

    return lax.fori_loop(jnp.int32(0), blocks, add, jnp.zeros(cells + _SPARE_CELLS, jnp.int32))


@jax.jit
def code_histogram(sheet: jax.Array, blocks: jax.Array) -> jax.Array:
    """How often each nonzero bit pattern of an 8-bit or 16-bit type occurs: the exact distribution.

    Indices of 16 bits are the fastest, so the spare cells are borrowed from the codes of NaN, and a real NaN
    among them is moved to the code below.
    """

    def add(number: jax.Array, histogram: jax.Array) -> jax.Array:
        codes = _block(sheet, number).astype(jnp.uint16)
        lane = lax.iota(jnp.uint16, len(codes)) & (_SPARE_CELLS - 1)
        codes = jnp.where((codes & (2**16 - _SPARE_CELLS)) == _SPARE_CODE, _SPARE_CODE - 1, codes)
        return add_ones(histogram, jnp.where(codes == 0, _SPARE_CODE + lane, codes))

    histogram = lax.fori_loop(jnp.int32(0), blocks, add, jnp.zeros(2**16, jnp.int32))
    return histogram.at[_SPARE_CODE : _SPARE_CODE + _SPARE_CELLS].set(0)
