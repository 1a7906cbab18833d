"""Counting arrays in host memory."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from eaic_jax.core.devices import cores, host_device, in_threads, next_power_of_two
from eaic_jax.counting import host_kernels, moments, tally
from eaic_jax.counting.bits import Lookup, wide_type
from eaic_jax.counting.method import FEW, Method, Thresholds
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.pieces import Piece
from eaic_jax.counting.sheets import Sheet, sheets
from eaic_jax.counting.tally import Block

SMALL = 2**15
"""Sorting this many values costs less than a kernel call with a table of its own."""
LARGE_NARROW = 2**17
"""From this size, a 16-bit tensor repays a histogram of its own."""
_CELLS = 2**16
_AHEAD = max(32, 2 * cores())


def _run(kernel: Any, *arguments: Any) -> np.ndarray:
    # Waiting for the result here frees the thread's buffers for the next sheet.
    with jax.enable_x64(True), jax.default_device(host_device()):
        return np.asarray(kernel(*arguments))


@functools.cache
def _ones(size: int) -> jax.Array:
    return jax.device_put(np.ones(size, np.int32), host_device())


def _merged(histograms: Iterator[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The sum of sparse histograms of codes."""
    codes, counts = next(histograms)
    dense = None
    for more_codes, more_counts in histograms:
        dense = np.bincount(codes, counts, 2**16) if dense is None else dense
        dense[more_codes] += more_counts
    if dense is None:
        return codes, counts
    codes = np.flatnonzero(dense != 0).astype(codes.dtype)
    return codes, dense[codes].astype(np.int64)


class Direct(Method):
    """A handful of small tensors, which NumPy counts before a kernel could compile."""

    def moments(self) -> Moments:
        return moments.stack(map(moments.careful, self.arrays))

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        for tensor, array in zip(self.tensors, self.arrays, strict=True):
            yield tally.from_values(tensor, array, None, thresholds.of_pool(thresholds.pools[tensor]))


class Coded(Method):
    """Large tensors of 8 or 16 bits. One histogram of the bits gives sigma and every count."""

    def _sheets(self) -> Iterator[Sheet]:
        for number, array in enumerate(self.arrays):
            codes = array.view(f"u{array.itemsize}")
            yield from sheets([(number, codes)], codes.dtype, most_parts=2)

    @staticmethod
    def _histogram(sheet: Sheet) -> tuple[int, np.ndarray, np.ndarray]:
        """The codes other than zero that occur, and how often."""
        values = sheet.values()
        if sheet.rows[0] == len(values) and values.itemsize == 2 and np.count_nonzero(values[::97, 0] == 0) < 8:
            counts = _run(host_kernels.dense_code_histogram, values, _ones(values.size))
        else:
            counts = _run(host_kernels.code_histogram, values, sheet.blocks)
        codes = np.flatnonzero(counts[1:] != 0) + 1
        return sheet.owners[0], codes.astype(values.dtype), counts[codes]

    def moments(self) -> Moments:
        self._histograms, found = [], []
        for number, parts in itertools.groupby(
            in_threads(self._histogram, self._sheets(), ahead=_AHEAD), lambda done: done[0]
        ):
            array = self.arrays[number]
            codes, counts = _merged(part[1:] for part in parts)
            if zeros := array.size - counts.sum(dtype=np.int64):
                codes, counts = np.append(codes, np.zeros(1, codes.dtype)), np.append(counts, zeros)
            values = codes.view(array.dtype)
            self._histograms.append((values, counts))
            found.append(moments.of_histogram(values.astype(np.float64), counts))
            self.advance(2 * array.size)
        return moments.stack(found)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        for tensor, (values, counts) in zip(self.tensors, self._histograms, strict=True):
            yield tally.from_values(tensor, values, counts, thresholds.of_pool(thresholds.pools[tensor]))


class Packed(Method):
    """Tensors that widen to one type, packed into sheets: one pass for sigma, and one to count."""

    @property
    def _dtype(self) -> np.dtype:
        return wide_type(self.arrays[0].dtype)

    def _over(
        self, work: Callable[[Any], Any], jobs: Iterable[Any], ahead: int = _AHEAD
    ) -> Iterator[tuple[Sheet, Any]]:
        for sheet, result in in_threads(work, jobs, ahead=ahead):
            self.advance(sum(sheet.rows) * host_kernels.ROW)
            yield sheet, result

    def moments(self) -> Moments:
        def measure(sheet: Sheet) -> tuple[Sheet, np.ndarray]:
            with np.errstate(all="ignore"):
                return sheet, sheet.by_owner(_run(host_kernels.row_sums, sheet.values(), sheet.blocks), np.float64)

        sums = np.zeros((len(self.arrays), 2), np.longdouble)
        for sheet, part in self._over(measure, sheets(enumerate(self.arrays), self._dtype, _CELLS)):
            np.add.at(sums, sheet.owners, part)
        smallest = np.finfo(np.float32).tiny.item() ** 2 if self._dtype == np.float32 else np.finfo(float).tiny
        return moments.from_sums(self.arrays, sums, smallest)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        pieces = list(zip(self.tensors.tolist(), self.arrays, strict=True))
        if thresholds.size <= FEW:
            yield from self._compare(pieces, thresholds)
        elif thresholds.shared and thresholds.size < _CELLS // 32:
            yield from self._bin(pieces, thresholds, _CELLS // (thresholds.size + 1))
        else:  # Tensors can't share a sheet's table or its histogram.
            yield from Direct([p for p in pieces if p[1].size <= SMALL], self.advance).count(thresholds)
            yield from self._bin([p for p in pieces if p[1].size > SMALL], thresholds, 1)

    def _compare(self, pieces: list[Piece], thresholds: Thresholds) -> Iterator[Block]:
        def compare(sheet: Sheet) -> tuple[Sheet, np.ndarray]:
            limits = sheet.by_row(thresholds.few_limits(np.array(sheet.owners), sheet.dtype))
            return sheet, sheet.by_owner(_run(host_kernels.row_counts, sheet.values(), limits), np.int64)

        for sheet, exceeding in self._over(compare, sheets(pieces, self._dtype, _CELLS)):
            yield tally.from_exceeding(np.array(sheet.owners), exceeding[:, : thresholds.size])

    def _bin(self, pieces: list[Piece], thresholds: Thresholds, most_parts: int) -> Iterator[Block]:
        cells = max(_CELLS, next_power_of_two(thresholds.size + 1))

        def histogram(job: tuple[Sheet, Lookup]) -> tuple[Sheet, Block]:
            sheet, (table, steps, passed) = job
            parts, bins = len(sheet.parts), len(passed)
            arguments = (sheet.values(), sheet.first_cells(bins), sheet.blocks, table, steps, cells)
            counts = _run(host_kernels.bin_histogram, *arguments)
            return sheet, Block(np.array(sheet.owners), passed, counts[: parts * bins].reshape(parts, bins).copy())

        jobs = (
            (sheet, thresholds.lookup(thresholds.pools[sheet.owners[0]], sheet.dtype, host_device()))
            for sheet in sheets(pieces, self._dtype, most_parts)
        )
        # Jobs hold their tables, which are large where each tensor has its own.
        return (block for _, block in self._over(histogram, jobs, _AHEAD if thresholds.shared else 0))


def methods(pieces: list[Piece], advance: Callable[[float], None]) -> list[Method]:
    if 0 < len(pieces) <= 32 and sum(array.size for _, array in pieces) <= SMALL:
        return [Direct(pieces, advance)]
    coded, single, double = [], [], []
    for piece in pieces:
        array = piece[1]
        if array.itemsize < 4 and array.size >= LARGE_NARROW and array.dtype.isnative:
            coded.append(piece)
        else:
            (double if array.itemsize == 8 else single).append(piece)
    return [kind(held, advance) for kind, held in ((Coded, coded), (Packed, single), (Packed, double)) if held]
