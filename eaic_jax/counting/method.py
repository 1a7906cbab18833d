"""What the counter asks of each way of counting."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from eaic_jax.counting.grid import Grid
from eaic_jax.counting.limits import Lookup, limit_bits, make_lookup
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.tally import Block

Piece = tuple[int, Any]
"""The number of a tensor, and some of its values."""
AHEAD = 32
"""Jobs in flight. Each may hold a few megabytes that were read from a file."""
FEW = 8
"""Up to this many thresholds, comparing with each beats a histogram."""


class Thresholds:
    """Ascending thresholds for each pool of tensors that share a sigma."""

    def __init__(self, grid: Grid, ascending: np.ndarray, pools: np.ndarray, sigmas: np.ndarray) -> None:
        self._grid, self._ascending, self._sigmas = grid, ascending, sigmas
        self.pools = pools
        self.size = len(ascending)
        self.shared = len(sigmas) == 1
        # Pieces arrive in order, so a short memory is enough.
        self.of_pool: Callable[[Any], np.ndarray] = functools.lru_cache(2)(self._of_pool)
        self._lookups = functools.lru_cache(16 if self.shared else 2)(self._lookup)
        self._lock = threading.Lock()

    def lookup(self, pool: int, dtype: np.dtype, device: Any) -> Lookup:
        """With its table on the device."""
        with self._lock:
            return self._lookups(pool, dtype, device)

    def _of_pool(self, pool: int) -> np.ndarray:
        return self._grid.thresholds(self._sigmas[pool], self._ascending)

    def _lookup(self, pool: int, dtype: np.dtype, device: Any) -> Lookup:
        import jax

        lookup = make_lookup(limit_bits(self.of_pool(pool), dtype))
        with jax.enable_x64(True), jax.set_mesh(None):
            return lookup._replace(table=jax.device_put(lookup.table, device))

    def few_limits(self, tensors: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """A column of limits for each tensor, padded to one of two lengths to bound the compilations."""
        values = np.resize(self._ascending, 2 if self.size <= 2 else FEW)
        return limit_bits(self._grid.thresholds(self._sigmas[self.pools[tensors]], values), dtype).T


class Method(ABC):
    """A way to count some pieces: first their moments, which set the thresholds, and then the counts."""

    def __init__(self, pieces: list[Piece], advance: Callable[[float], None]) -> None:
        self.tensors: Any = np.array([tensor for tensor, _ in pieces])
        self.arrays = [array for _, array in pieces]
        self.advance = advance
        """Takes the number of values read. Each is read twice in all."""

    @abstractmethod
    def moments(self) -> Moments:
        """An entry for each piece."""

    @abstractmethod
    def count(self, thresholds: Thresholds) -> Iterator[Block]: ...
