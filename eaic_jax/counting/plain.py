"""Counting with NumPy alone, for jobs that finish before a kernel could compile, or before JAX could load."""

import functools
from collections.abc import Iterator

import numpy as np

from eaic_jax.counting import moments, tally
from eaic_jax.counting.limits import limit_bits
from eaic_jax.counting.method import FEW, Method, Thresholds
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.packing import OnSheets
from eaic_jax.counting.sheets import ROW, SHEET_BYTES, Sheet, sheets
from eaic_jax.counting.tally import Block

SMALL = 2**15
"""Sorting this many values costs less than a kernel call with a table of its own."""
_CACHED = 2**17


class Direct(Method):
    """Small tensors, each taken whole."""

    def moments(self) -> Moments:
        return moments.stack(map(moments.careful, self.arrays))

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        for tensor, array in zip(self.tensors, self.arrays, strict=True):
            yield tally.from_values(tensor, np.asarray(array), None, thresholds.of_pool(thresholds.pools[tensor]))


def _blocks(values: np.ndarray, size: int) -> list[np.ndarray]:
    flat = values.reshape(-1)
    return [flat[start : start + size] for start in range(0, len(flat), size)]


def code_histogram(sheet: Sheet) -> np.ndarray:
    blocks = _blocks(sheet.values()[: sum(sheet.rows)], 4 * _CACHED)
    return np.sum([np.bincount(block, minlength=2**16) for block in blocks], axis=0)


def _exceeding(bits: np.ndarray, limits: np.ndarray) -> np.ndarray:
    if len(limits) <= FEW:
        return np.array([np.count_nonzero(bits > limit) for limit in limits])
    bits.sort()
    return len(bits) - bits.searchsorted(limits, "right")


class Sorted(OnSheets):
    """Sorts and searches blocks that fit the cache."""

    def _row_sums(self, sheet: Sheet) -> np.ndarray:
        blocks = _blocks(sheet.values()[: sum(sheet.rows)], _CACHED)
        rows = (block.astype(np.float64, copy=False).reshape(-1, ROW) for block in blocks)
        return np.concatenate([(np.einsum("ij->i", each), np.vecdot(each, each)) for each in rows], axis=1)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        limits_of = functools.lru_cache(2)(lambda pool: limit_bits(thresholds.of_pool(pool), self._dtype))
        passed = np.arange(1, thresholds.size + 1)  # One array for all, so that the tally adds a tensor's blocks up.

        def search(sheet: Sheet) -> tuple[Sheet, Block]:
            integer, counts = np.dtype(f"i{sheet.dtype.itemsize}"), []
            bits = sheet.values()[: sum(sheet.rows)].view(integer) & np.iinfo(integer).max
            for owner, part in zip(sheet.owners, np.split(bits, np.cumsum(sheet.rows[:-1], dtype=int)), strict=True):
                limits = limits_of(thresholds.pools[owner])
                counts.append(sum(_exceeding(block, limits) for block in _blocks(part, _CACHED)))
            return sheet, tally.from_exceeding(np.array(sheet.owners), np.array(counts))._replace(passed=passed)

        pieces = zip(self.tensors.tolist(), self.arrays, strict=True)
        return (block for _, block in self._over(search, sheets(pieces, self._dtype, SHEET_BYTES)))
