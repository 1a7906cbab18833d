"""The one counter: tensors in, moments and counts out."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.progress import progress
from eaic_jax.counting.grid import Grid
from eaic_jax.counting.method import Method, Thresholds
from eaic_jax.counting.moments import Moments, joined
from eaic_jax.counting.planning import plan
from eaic_jax.counting.tally import Tally


class NotFinite(Exception):
    """Some tensors hold NaN or infinity. The caller knows their names."""

    def __init__(self, tensors: np.ndarray) -> None:
        self.tensors = tensors


class Census(NamedTuple):
    moments: Moments
    """Of each tensor."""
    tally: Tally
    columns: np.ndarray
    """The tally's column for each of the grid's values."""
    extra_columns: np.ndarray

    def k_eff(self, groups: np.ndarray) -> np.ndarray:
        """A row shaped like the grid for each group, where tensor i is in group `groups[i]`."""
        return self.tally.k_eff(groups)[:, self.columns]


@contextmanager
def _counting(arrays: Sequence[Any], thresholds: int) -> Iterator[list[Method]]:
    total = sum(array.size for array in arrays)
    with progress("Counting", 2 * total) as advance, np.errstate(invalid="ignore", under="ignore"):
        yield plan(arrays, thresholds, advance)


def _tally(methods: list[Method], grid: Grid, pools: np.ndarray, sigmas: np.ndarray) -> tuple[Tally, np.ndarray]:
    ascending, columns = np.unique(grid.values, return_inverse=True)
    thresholds = Thresholds(grid, ascending, pools, sigmas)
    blocks = (block for method in methods for block in method.count(thresholds))
    return Tally(len(pools), len(ascending), blocks), columns.ravel()


def take_census(arrays: Sequence[Any], grid: Grid, pools: np.ndarray, extra_r: Any = ()) -> Census:
    """Count every array over the grid, and at `extra_r`. Arrays with the same entry in `pools` share a sigma."""
    with _counting(arrays, grid.values.size + len(extra_r)) as methods:
        owners = np.concatenate([np.zeros(0, np.intp), *(method.tensors for method in methods)])
        moments = joined(method.moments() for method in methods).pooled(owners, len(arrays))
        if not np.isfinite(moments.spread).all():
            raise NotFinite(np.flatnonzero(~np.isfinite(moments.spread)))
        sigmas = moments.pooled(pools, pools.max() + 1).sigma
        values = np.append(grid.values, np.multiply(extra_r, 1 if grid.relative else sigmas[0]))
        tally, columns = _tally(methods, dataclasses.replace(grid, values=values), pools, sigmas)
    size = grid.values.size
    return Census(moments, tally, columns[:size].reshape(grid.values.shape), columns[size:])


def count_above(arrays: Sequence[Any], h: np.ndarray) -> np.ndarray:
    """A row shaped like h for each array. This saves the pass for sigma, so the values must be known to be finite."""
    with _counting(arrays, h.size) as methods:
        tally, columns = _tally(methods, Grid(h, False, False), np.zeros(len(arrays), np.intp), np.zeros(1))
    return tally.k_eff(np.arange(len(arrays)))[:, columns.reshape(h.shape)]
