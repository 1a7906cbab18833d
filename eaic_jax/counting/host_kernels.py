"""Counting kernels tuned for a CPU. Each takes a sheet of fixed shape, so it compiles once per dtype.

They loop over the sheet's filled blocks, which stay in the cache and are too small for XLA to hand to other
threads. Zeros are sent to several spare cells in turn, because repeated adds to one cell wait for each other.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from eaic_jax.counting.bits import add_ones, bin_of, magnitude_bits, sum_together
from eaic_jax.counting.limits import Table
from eaic_jax.counting.sheets import BLOCK_ROWS, ROW

_SPARE_CELLS = 16
_SPARE_CODE = 0x7FF0  # NaN in both float16 and bfloat16.
_LANE = 32  # XLA unrolls and vectorizes a float sum of this length; a longer one runs serially.


def _block(array: jax.Array, number: jax.Array) -> jax.Array:
    """Reshape the array before the loop. Inside it, XLA would cost the whole array and split each step."""
    size = BLOCK_ROWS * ROW // math.prod(array.shape[1:])
    return lax.dynamic_slice_in_dim(array, number * size, size, allow_negative_indices=False)


def _over_blocks(blocks: jax.Array, step: Callable[[jax.Array, jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    return lax.fori_loop(jnp.int32(0), blocks, step, start)


@jax.jit
def row_sums(sheet: jax.Array, blocks: jax.Array) -> jax.Array:
    """The sum and the sum of squares of each row, in float64."""
    in_lanes = sheet.reshape(-1, _LANE)

    def add(number: jax.Array, found: jax.Array) -> jax.Array:
        lanes = _block(in_lanes, number).astype(jnp.float64)
        sums = [each.reshape(BLOCK_ROWS, -1) for each in sum_together([lanes, lanes * lanes], (1,))]
        return lax.dynamic_update_slice_in_dim(found, jnp.stack(sum_together(sums, (1,))), number * BLOCK_ROWS, 1)

    return _over_blocks(blocks, add, jnp.zeros((2, len(sheet)), jnp.float64))


@jax.jit
def row_counts(sheet: jax.Array, limits: jax.Array) -> jax.Array:
    """For each row, how many values exceed each of its few limits."""
    bits = magnitude_bits(sheet)
    return jnp.stack(sum_together([(bits > limit[:, None]).astype(jnp.int32) for limit in limits], (1,)))


@functools.partial(jax.jit, static_argnames=("steps", "cells"))
def bin_histogram(
    sheet: jax.Array, first_cells: jax.Array, blocks: jax.Array, table: Table, steps: int, cells: int
) -> jax.Array:
    """Histograms of the nonzero values over a table's bins. A value's starts at its entry of `first_cells`."""
    flat = sheet.reshape(-1)  # XLA would recover two indices from one by division, and not vectorize.

    def add(number: jax.Array, histogram: jax.Array) -> jax.Array:
        bits = magnitude_bits(_block(flat, number))
        spare = cells + (lax.iota(jnp.int32, len(bits)) & (_SPARE_CELLS - 1))
        found = bin_of(bits, table, steps) + _block(first_cells, number)
        return add_ones(histogram, jnp.where(bits == 0, spare, found))

    return _over_blocks(blocks, add, jnp.zeros(cells + _SPARE_CELLS, jnp.int32))


@jax.jit
def code_histogram(sheet: jax.Array, blocks: jax.Array) -> jax.Array:
    """How often each nonzero bit pattern of an 8-bit or 16-bit type occurs: the exact distribution.

    Indices of 16 bits are the fastest, so the spare cells are borrowed from the codes of NaN, and a real NaN
    among them is moved to the code below.
    """
    flat = sheet.reshape(-1)

    def add(number: jax.Array, histogram: jax.Array) -> jax.Array:
        codes = _block(flat, number).astype(jnp.uint16)
        lane = lax.iota(jnp.uint16, len(codes)) & (_SPARE_CELLS - 1)
        codes = jnp.where((codes & (2**16 - _SPARE_CELLS)) == _SPARE_CODE, _SPARE_CODE - 1, codes)
        return add_ones(histogram, jnp.where(codes == 0, _SPARE_CODE + lane, codes))

    histogram = _over_blocks(blocks, add, jnp.zeros(2**16, jnp.int32))
    return histogram.at[_SPARE_CODE : _SPARE_CODE + _SPARE_CELLS].set(0)


@jax.jit
def dense_code_histogram(codes: jax.Array, ones: jax.Array) -> jax.Array:
    """The same for values with few zeros, read in place as indices. Making `ones` here would double the time."""
    return add_ones(jnp.zeros(2**16, jnp.int32), codes, ones=ones)
