"""How many of each tensor's values pass how many thresholds."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Block(NamedTuple):
    """`counts[i, j]` values of tensor `tensors[i]` exceed exactly the `passed[j]` smallest thresholds."""

    tensors: np.ndarray
    passed: np.ndarray
    counts: np.ndarray


def from_values(tensor: Any, values: np.ndarray, counts: np.ndarray | None, thresholds: np.ndarray) -> Block:
    """For a few values, or a histogram of distinct ones. The cost hardly depends on the thresholds."""
    magnitudes = np.abs(values.astype(np.float64)).ravel()
    if counts is None:
        magnitudes.sort()
    passed = np.searchsorted(thresholds, magnitudes)
    if len(passed) <= len(thresholds):
        counts = np.ones(len(passed), np.int8) if counts is None else counts
        return Block(np.array([tensor]), passed.astype(np.int32), counts[None])
    binned = np.bincount(passed, counts).astype(np.int64)
    return Block(np.array([tensor]), np.arange(len(binned), dtype=np.int32), binned[None])


def from_exceeding(tensors: np.ndarray, exceeding: np.ndarray) -> Block:
    """For counts above each threshold in turn."""
    return Block(tensors, np.arange(1, exceeding.shape[1] + 1), -np.diff(exceeding, append=0))


def merged(blocks: Iterable[Block]) -> list[Block]:
    """With neighbours that count the same cells added up."""
    kept: list[Block] = []
    for block in blocks:
        last = kept[-1] if kept else None
        if last and last.passed is block.passed and np.array_equal(last.tensors, block.tensors):
            kept[-1] = last._replace(counts=np.add(last.counts, block.counts, dtype=np.int64))
        else:
            kept.append(block)
    return kept


class Tally:
    """Counts for every tensor and threshold, kept sparse, since the full matrix can dwarf the model."""

    def __init__(self, tensors: int, thresholds: int, blocks: Iterable[Block]) -> None:
        self._shape = (tensors, thresholds + 1)
        self._blocks = merged(blocks)

    def k_eff(self, groups: np.ndarray) -> np.ndarray:
        """The counts above each threshold, with tensor i added to row `groups[i]`."""
        width = self._shape[1]
        histogram = np.zeros((groups.max() + 1, width), np.int64)
        for tensors, passed, counts in self._blocks:
            if len(histogram) == 1:
                np.add.at(histogram[0], passed, counts.sum(axis=0, dtype=np.int64))
            else:
                cells = groups[tensors, None] * width + passed
                np.add.at(histogram.reshape(-1), cells.ravel(), counts.ravel().astype(np.int64))
        return np.cumsum(histogram[:, :0:-1], axis=1)[:, ::-1]
