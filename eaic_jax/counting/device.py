"""Counting arrays on the accelerators that hold them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from eaic_jax.core.shapes import next_power_of_two
from eaic_jax.core.threads import in_threads
from eaic_jax.counting import device_kernels, moments, tally
from eaic_jax.counting.limits import wide_type
from eaic_jax.counting.method import FEW, Method, Piece, Thresholds
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.tally import Block

WORTH_A_PROGRAM = 2**18
"""Shapes with fewer values than this in all are fetched and counted on the host."""
_ALWAYS_WORTH_A_PROGRAM = 2**24
_MANY = 12  # Fetching this many tensors takes longer than a launch, however small they are.
_MOST_SHAPES = 16
_MOST_PER_CALL = 32


def worth_compiling(pieces: list[Piece], thresholds: int) -> tuple[list[Piece], list[Piece]]:
    """Split off the pieces that are better fetched, since each shape costs two compilations."""
    by_shape = defaultdict(list)
    for piece in pieces:
        by_shape[piece[1].shape, piece[1].dtype].append(piece)
    totals = {kind: math.prod(kind[0]) * len(alike) for kind, alike in by_shape.items()}
    stay, go = [], []
    for rank, kind in enumerate(sorted(totals, key=totals.__getitem__, reverse=True)):
        least = WORTH_A_PROGRAM if rank < _MOST_SHAPES else _ALWAYS_WORTH_A_PROGRAM
        many = rank < _MOST_SHAPES and len(by_shape[kind]) >= _MANY and math.prod(kind[0]) > thresholds
        (stay if many or totals[kind] >= least else go).extend(by_shape[kind])
    for _, array in go:
        array.copy_to_host_async()
    return stay, [(tensor, np.asarray(array)) for tensor, array in go]


class OnDevice(Method):
    def _calls(self, pools: np.ndarray) -> Iterator[list[int]]:
        """Pieces that one launch can take together."""
        groups = defaultdict(list)
        for number, array in enumerate(self.arrays):
            groups[pools[number], array.shape, array.dtype, array.device].append(number)
        for group in groups.values():
            for start in range(0, len(group), _MOST_PER_CALL):
                yield group[start : start + _MOST_PER_CALL]

    def _launch(self, pools: np.ndarray, kernel: Callable[[list[int], list[Any]], Any]) -> Iterator[Any]:
        """Each call's pieces and result. Threads keep the devices busy, and compile side by side."""

        def launch(call: list[int]) -> tuple[list[int], Any]:
            arrays = [self.arrays[number] for number in call]
            with jax.enable_x64(arrays[0].dtype == np.float64), jax.set_mesh(None):
                return call, kernel(call, arrays)

        for call, result in in_threads(launch, self._calls(pools)):
            self.advance(len(call) * self.arrays[call[0]].size)
            yield call, result

    def moments(self) -> Moments:
        sums = np.zeros((len(self.arrays), 3), np.longdouble)
        for call, parts in self._launch(
            np.zeros(len(self.arrays)), lambda _, arrays: np.asarray(device_kernels.sums(arrays))
        ):
            sums[call] = np.add.reduceat(parts.astype(np.longdouble).sum(axis=1), [0, 2, 4], axis=1)
        return moments.from_sums(self.arrays, sums[:, :2], float(np.finfo(np.float32).tiny), sums[:, 2] == 0)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        pools = thresholds.pools[self.tensors]

        def compare(call: list[int], arrays: list[Any]) -> Block:
            limits = thresholds.few_limits(self.tensors[call[:1]], arrays[0].dtype)
            counts = np.asarray(device_kernels.exceeding(arrays, limits[:, 0])).sum(axis=1, dtype=np.int64)
            return tally.from_exceeding(self.tensors[call], counts[:, : thresholds.size])

        def histogram(call: list[int], arrays: list[Any]) -> Block:
            table, steps, passed = thresholds.lookup(pools[call[0]], wide_type(arrays[0].dtype), arrays[0].device)
            parts = np.asarray(device_kernels.histogram(arrays, table, steps, next_power_of_two(thresholds.size)))
            counts = parts[:, 0] if parts.shape[1] == 1 else parts.sum(axis=1, dtype=np.int64)
            return Block(self.tensors[call], passed[1:], counts[:, : len(passed) - 1])

        return (block for _, block in self._launch(pools, compare if thresholds.size <= FEW else histogram))
