"""Thresholds as integers, which compare exactly with the bits of a magnitude."""

from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.shapes import next_power_of_two


def wide_type(dtype: Any) -> np.dtype:
    """The type in which values of `dtype` are compared."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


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


def low_bits(dtype: np.dtype, buckets: int) -> int:
    return 8 * dtype.itemsize - buckets.bit_length()


def make_lookup(limits: np.ndarray) -> Lookup:
    """For limits in ascending order, which may repeat."""
    distinct, firsts = np.unique(limits, return_index=True)
    room = next_power_of_two(max(len(limits), 2**10))
    buckets = min(max(32 * room, 2**16), 2**23)
    shift = low_bits(limits.dtype, buckets)
    used, below, held = np.unique(distinct >> shift, return_index=True, return_counts=True)
    bases = np.append(below, len(distinct)).astype(limits.dtype) << shift
    entries = np.repeat(bases, np.diff(used, prepend=-1, append=buckets - 1))
    entries[used] += ~distinct[below] & ((1 << shift) - 1)
    padded = np.full(2 * room + 2, np.iinfo(limits.dtype).max, limits.dtype)
    padded[: len(distinct)] = distinct
    return Lookup(Table(entries, padded), int(held.max() - 1).bit_length(), np.append(firsts, len(limits)))
