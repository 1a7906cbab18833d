"""Means and variances, accurate enough that h = r * sigma gives a float64 count.

Kernels give plain sums in one pass. Where those can't be trusted, because the mean dwarfs the spread or the
squares leave the range of their type, the tensor is measured again on the host. Totals are kept in NumPy's
extended precision, so that a sigma which is a round number comes out as one.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.shapes import windows
from eaic_jax.tensors.stored import Stored

_EXTENDED = np.longdouble
_WORST_CANCELLATION = 64
_BLOCK = 2**16


class Moments(NamedTuple):
    """Arrays with an entry for each of several sets of values."""

    size: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    """The sum of squared deviations from the mean."""

    @property
    def sigma(self) -> np.ndarray:
        with np.errstate(over="ignore", under="ignore"):
            return np.sqrt(self.spread / np.maximum(self.size - 1, 1)).astype(np.float64)

    def pooled(self, pools: np.ndarray, count: int) -> "Moments":
        """The moments of unions, where set i belongs to union `pools[i]`."""

        def total(values: np.ndarray) -> np.ndarray:
            sums = np.zeros(count, values.dtype)
            np.add.at(sums, pools, values)
            return sums

        size = total(self.size)
        mean = total(self.size * self.mean) / np.maximum(size, 1)
        mean += total(self.size * (self.mean - mean[pools])) / np.maximum(size, 1)
        return Moments(size, mean, total(self.spread + self.size * (self.mean - mean[pools]) ** 2))


def stack(sets: Iterable[tuple[Any, Any, Any]]) -> Moments:
    size, mean, spread = zip(*sets, strict=True)
    return Moments(np.array(size, np.int64), np.array(mean, _EXTENDED), np.array(spread, _EXTENDED))


def joined(parts: Iterable[Moments]) -> Moments:
    nothing = Moments(np.zeros(0, np.int64), *np.zeros((2, 0), _EXTENDED))
    return Moments(*map(np.concatenate, zip(nothing, *parts, strict=True)))


def of_histogram(values: np.ndarray, counts: np.ndarray) -> tuple[Any, Any, Any]:
    """One set's moments by two passes, in the values' precision, where each occurs `counts` times."""
    size, factors = counts.sum(dtype=np.int64), counts.astype(values.dtype)
    mean = values[0] + ((values - values[0]) * factors).sum() / size  # Exact for a constant tensor.
    return size, mean, ((values - mean) ** 2 * factors).sum()


def _of_block(block: Any) -> tuple[Any, Any, Any]:
    return of_histogram(np.asarray(block).astype(_EXTENDED).ravel(), np.ones(block.size, np.int8))


def _fetched(array: Any) -> Iterator[np.ndarray]:
    """On the host, a few megabytes at a time."""
    most = 64 * _BLOCK
    parts = array.parts(most) if type(array) is Stored else (array[window] for window in windows(array.shape, most))
    return map(np.asarray, parts)


def careful(array: Any) -> tuple[Any, Any, Any]:
    """The moments of any array, however badly scaled, a block at a time."""
    if array.size <= _BLOCK:
        return _of_block(array)
    blocks = stack(_of_block(part[window]) for part in _fetched(array) for window in windows(part.shape, _BLOCK))
    size, mean, spread = blocks.pooled(np.zeros(len(blocks.size), int), 1)
    return size[0], mean[0], spread[0]


def from_sums(arrays: list[Any], sums: np.ndarray, smallest_square: float, all_zero: Any = None) -> Moments:
    """Each array's moments from its row of `sums`: of the values, and of their squares.

    Squares under `smallest_square` may have been lost. `all_zero` marks the arrays where none were.
    """
    size = np.array([array.size for array in arrays], np.int64)
    total, squares = sums.T
    mean = total / size
    spread = squares - total * mean
    trusted = np.isfinite(spread) & (spread * _WORST_CANCELLATION > squares)
    trusted &= squares > size * _EXTENDED(smallest_square) * 2**50
    for i in np.flatnonzero(~trusted):
        if squares[i] != 0 or (
            any(part.any() for part in _fetched(arrays[i])) if all_zero is None else not all_zero[i]
        ):
            _, mean[i], spread[i] = careful(arrays[i])
    return Moments(size, mean, spread)
