"""Counting arrays on the accelerators that hold them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from eaic_jax.core.devices import next_power_of_two
from eaic_jax.counting import device_kernels, moments, tally
from eaic_jax.counting.bits import wide_type
from eaic_jax.counting.method import FEW, Method, Thresholds
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.pieces import Piece
from eaic_jax.counting.tally import Block

WORTH_A_PROGRAM = 2**18
"""Shapes with fewer values than this in all are fetched and counted on the host."""
_ALWAYS_WORTH_A_PROGRAM = 2**24
_MOST_SHAPES = 16
_MOST_PER_CALL = 32


def worth_compiling(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    """Split off the pieces that are better fetched, since each shape costs two compilations."""
    totals: dict[Any, int] = defaultdict(int)
    for _, array in pieces:
        totals[array.shape, array.dtype] += array.size
    kept = {
        kind
        for rank, kind in enumerate(sorted(totals, key=totals.__getitem__, reverse=True))
        if totals[kind] >= (WORTH_A_PROGRAM if rank < _MOST_SHAPES else _ALWAYS_WORTH_A_PROGRAM)
    }
    stay, go = [], []
    for piece in pieces:
        (stay if (piece[1].shape, piece[1].dtype) in kept else go).append(piece)
    return stay, [
        (tensor, array) for (tensor, _), array in zip(go, jax.device_get([a for _, a in go]), strict=True)
    ]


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
        """Each call's pieces and results. Launches run well ahead of the waiting."""
        calls = self._calls(pools)
        while ahead := list(itertools.islice(calls, 64)):
            results = []
            for call in ahead:
                arrays = [self.arrays[number] for number in call]
                with jax.enable_x64(arrays[0].dtype == np.float64):
                    results.append(kernel(call, arrays))
            for call, result in zip(ahead, jax.device_get(results), strict=True):
                self.advance(len(call) * self.arrays[call[0]].size)
                yield call, result

    def moments(self) -> Moments:
        sums = np.zeros((len(self.arrays), 3), np.longdouble)
        for call, parts in self._launch(
            np.zeros(len(self.arrays)), lambda _, arrays: device_kernels.sums(arrays)
        ):
            sums[call] = np.add.reduceat(parts.astype(np.longdouble).sum(axis=1), [0, 2, 4], axis=1)
        return moments.from_sums(self.arrays, sums[:, :2], float(np.finfo(np.float32).tiny), sums[:, 2] == 0)

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        pools = thresholds.pools[self.tensors]
        passed = {}

        def compare(call: list[int], arrays: list[Any]) -> Any:
            limits = thresholds.few_limits(self.tensors[call[:1]], arrays[0].dtype)
            return device_kernels.exceeding(arrays, limits[:, 0])

        def histogram(call: list[int], arrays: list[Any]) -> Any:
            dtype, device = wide_type(arrays[0].dtype), arrays[0].device
            table, steps, passed[call[0]] = thresholds.lookup(pools[call[0]], dtype, device)
            return device_kernels.histogram(arrays, table, steps, next_power_of_two(thresholds.size))

        for call, parts in self._launch(pools, compare if thresholds.size <= FEW else histogram):
            counts = parts.sum(axis=1, dtype=np.int64)
            if thresholds.size <= FEW:
                yield tally.from_exceeding(self.tensors[call], counts[:, : thresholds.size])
            else:
                after_first = passed.pop(call[0])[1:]
                yield Block(self.tensors[call], after_first, counts[:, : len(after_first)])
