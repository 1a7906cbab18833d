"""The one counter: tensors in, moments and counts out."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.progress import progress
from eaic_jax.counting import device, host
from eaic_jax.counting.grid import Grid
from eaic_jax.counting.method import Thresholds
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.pieces import locate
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

    def k_eff(self, groups: np.ndarray) -> np.ndarray:
        """A row shaped like the grid for each group, where tensor i is in group `groups[i]`."""
        return self.tally.k_eff(groups)[:, self.columns]


def take_census(arrays: Sequence[Any], grid: Grid, pools: np.ndarray) -> Census:
    """Count every array over the grid. Arrays with the same entry in `pools` share a sigma."""
    on_host, on_devices = locate(arrays)
    on_devices, fetched = device.worth_compiling(on_devices, grid.values.size)
    total = sum(array.size for _, array in itertools.chain(on_host, fetched, on_devices))
    with progress("Counting", 2 * total) as advance, np.errstate(invalid="ignore", under="ignore"):
        methods = host.methods(on_host + fetched, advance)
        methods += [device.OnDevice(on_devices, advance)] if on_devices else []
        pieces = Moments(*map(np.concatenate, zip(*(method.moments() for method in methods), strict=True)))
        moments = pieces.pooled(np.concatenate([method.tensors for method in methods]), len(arrays))
        if not np.isfinite(moments.spread).all():
            raise NotFinite(np.flatnonzero(~np.isfinite(moments.spread)))
        ascending, columns = np.unique(grid.values, return_inverse=True)
        thresholds = Thresholds(grid, ascending, pools, moments.pooled(pools, pools.max() + 1).sigma)
        blocks = (block for method in methods for block in method.count(thresholds))
        return Census(moments, Tally(len(arrays), len(ascending), blocks), columns.reshape(grid.values.shape))
