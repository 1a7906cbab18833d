"""Counting large tensors of 8 or 16 bits, where one histogram of the bits gives sigma and every count."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from eaic_jax.core.threads import in_threads
from eaic_jax.counting import moments, tally
from eaic_jax.counting.method import AHEAD, Method, Piece, Thresholds
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.sheets import Sheet, sheets
from eaic_jax.counting.tally import Block

MOST_KEPT = 2**23
"""Distinct codes that are remembered between sigma and the counts. Tensors past that are read again."""

Histogram = tuple[np.ndarray, np.ndarray]
"""The codes or values that occur, and how often."""


def _merged(histograms: Iterator[Histogram]) -> Histogram:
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


class Coded(Method):
    """`kernel` gives how often each code occurs in a sheet. Its entry for zero is ignored."""

    def __init__(
        self, pieces: list[Piece], advance: Callable[[float], None], kernel: Callable[[Sheet], np.ndarray]
    ) -> None:
        super().__init__(pieces, advance)
        self._kernel = kernel
        self._kept: list[Histogram] = []

    def _of_sheet(self, sheet: Sheet) -> tuple[int, Histogram]:
        counts = self._kernel(sheet)
        codes = np.flatnonzero(counts[1:] != 0) + 1
        return sheet.owners[0], (codes.astype(sheet.dtype), counts[codes])

    def _histograms(self, numbers: Iterable[int]) -> Iterator[Histogram]:
        views = ((n, self.arrays[n].view(np.dtype(f"u{self.arrays[n].itemsize}"))) for n in numbers)
        jobs = (sheet for piece in views for sheet in sheets([piece], piece[1].dtype, most_parts=2))
        for number, parts in itertools.groupby(in_threads(self._of_sheet, jobs, ahead=AHEAD), lambda done: done[0]):
            array = self.arrays[number]
            codes, counts = _merged(histogram for _, histogram in parts)
            if zeros := array.size - counts.sum(dtype=np.int64):
                codes, counts = np.append(codes, np.zeros(1, codes.dtype)), np.append(counts, zeros)
            self.advance(2 * array.size)
            yield codes.view(array.dtype), counts

    def moments(self) -> Moments:
        found, seen = [], 0
        for values, counts in self._histograms(range(len(self.arrays))):
            found.append(moments.of_histogram(values.astype(np.float64), counts))
            if (seen := seen + len(values)) <= MOST_KEPT:
                self._kept.append((values, counts))
        return moments.stack(found)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        histograms = itertools.chain(self._kept, self._histograms(range(len(self._kept), len(self.arrays))))
        for tensor, (values, counts) in zip(self.tensors, histograms, strict=True):
            yield tally.from_values(tensor, values, counts, thresholds.of_pool(thresholds.pools[tensor]))
