"""Counting arrays in host memory, or read from files, with compiled kernels."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from eaic_jax.core.devices import host_device, on_host
from eaic_jax.core.shapes import next_power_of_two
from eaic_jax.counting import host_kernels, plain, tally
from eaic_jax.counting.limits import Lookup
from eaic_jax.counting.method import AHEAD, FEW, Piece, Thresholds
from eaic_jax.counting.packing import OnSheets
from eaic_jax.counting.sheets import Sheet, sheets
from eaic_jax.counting.tally import Block

_CELLS = 2**16


@functools.cache
def _ones(size: int) -> jax.Array:
    return jax.device_put(np.ones(size, np.int32), host_device())


def code_histogram(sheet: Sheet) -> np.ndarray:
    values = sheet.values()
    if sheet.rows[0] == len(values) and values.itemsize == 2 and np.count_nonzero(values[::97, 0] == 0) < 8:
        return on_host(host_kernels.dense_code_histogram, values, _ones(values.size))
    return on_host(host_kernels.code_histogram, values, sheet.blocks)


class Packed(OnSheets):
    def _row_sums(self, sheet: Sheet) -> np.ndarray:
        return on_host(host_kernels.row_sums, sheet.values(), sheet.blocks)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        pieces = list(zip(self.tensors.tolist(), self.arrays, strict=True))
        if thresholds.size <= FEW:
            yield from self._compare(pieces, thresholds)
        elif thresholds.shared and thresholds.size < _CELLS // 32:
            yield from self._bin(pieces, thresholds, _CELLS // (thresholds.size + 1))
        else:  # Tensors can't share a sheet's table or its histogram.
            yield from plain.Direct([p for p in pieces if p[1].size <= plain.SMALL], self.advance).count(thresholds)
            yield from self._bin([p for p in pieces if p[1].size > plain.SMALL], thresholds, 1)

    def _compare(self, pieces: list[Piece], thresholds: Thresholds) -> Iterator[Block]:
        def compare(sheet: Sheet) -> tuple[Sheet, np.ndarray]:
            limits = sheet.by_row(thresholds.few_limits(np.array(sheet.owners), sheet.dtype))
            return sheet, sheet.by_owner(on_host(host_kernels.row_counts, sheet.values(), limits), np.int64)

        for sheet, exceeding in self._over(compare, sheets(pieces, self._dtype, _CELLS)):
            yield tally.from_exceeding(np.array(sheet.owners), exceeding[:, : thresholds.size])

    def _bin(self, pieces: list[Piece], thresholds: Thresholds, most_parts: int) -> Iterator[Block]:
        cells = max(_CELLS, next_power_of_two(thresholds.size + 1))

        def histogram(job: tuple[Sheet, Lookup]) -> tuple[Sheet, Block]:
            sheet, (table, steps, passed) = job
            parts, bins = len(sheet.parts), len(passed)
            arguments = (sheet.values(), sheet.first_cells(bins), sheet.blocks, table, steps, cells)
            counts = on_host(host_kernels.bin_histogram, *arguments)
            return sheet, Block(np.array(sheet.owners), passed, counts[: parts * bins].reshape(parts, bins).copy())

        jobs = (
            (sheet, thresholds.lookup(thresholds.pools[sheet.owners[0]], sheet.dtype, host_device()))
            for sheet in sheets(pieces, self._dtype, most_parts)
        )
        # Jobs hold their tables, which are large where each tensor has its own.
        return (block for _, block in self._over(histogram, jobs, AHEAD if thresholds.shared else 0))
