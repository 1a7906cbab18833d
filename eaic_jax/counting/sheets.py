"""Arrays of any shapes, laid out as sheets of one shape for the CPU kernels."""

import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.shapes import ALIGNMENT, aligned_empty, windows
from eaic_jax.counting.method import Piece
from eaic_jax.tensors.stored import Stored, as_stored

ROW = 256
BLOCK_ROWS = 64
SHEET_BYTES = 2**22
_staging = threading.local()


def _aligned_zeros() -> np.ndarray:
    sheet = aligned_empty((SHEET_BYTES,), np.dtype(np.uint8))
    sheet[:] = 0
    return sheet


_shared_zeros = functools.cache(_aligned_zeros)


def _staging_buffer(use: str) -> np.ndarray:
    """A sheet of this thread's own. Reusing it saves a page fault for every 4 kB."""
    if not hasattr(_staging, use):
        setattr(_staging, use, _aligned_zeros())
    return getattr(_staging, use)


@functools.cache
def _paddings(dtype: np.dtype) -> list[np.ndarray]:
    zeros = np.zeros(ROW, dtype)
    return [zeros[: -size % ROW] for size in range(ROW)]


class Sheet(NamedTuple):
    """Parts of arrays, each starting on a row of its own and padded with zeros, which no threshold counts."""

    dtype: np.dtype
    owners: list[int]
    parts: list[Any]
    rows: list[int]

    @property
    def blocks(self) -> np.int32:
        return np.int32(-(-sum(self.rows) // BLOCK_ROWS))

    def values(self) -> np.ndarray:
        """A view of the array itself if it fills the sheet, or else of this thread's buffer.

        The rest of the last block is zero, and rows after that hold anything.
        """
        first: Any = self.parts[0]
        whole = isinstance(first, np.ndarray) and first.nbytes == SHEET_BYTES
        if whole and first.dtype == self.dtype and first.flags.c_contiguous:
            return first.reshape(-1, ROW)
        buffer, used = _staging_buffer("values").view(self.dtype), sum(self.rows) * ROW
        if type(self.parts[0]) is Stored:  # Read straight into place.
            for part, rows, end in zip(self.parts, self.rows, np.cumsum(self.rows) * ROW, strict=True):
                place = buffer[end - rows * ROW : end]
                as_stored(part).read_into(0, place[: part.size])
                place[part.size :] = 0
        else:
            paddings = _paddings(self.dtype)
            padded = [array for part in self.parts for array in (part, paddings[part.size % ROW])]
            np.concatenate(padded, axis=None, out=buffer[:used], casting="unsafe")
        buffer[used : int(self.blocks) * BLOCK_ROWS * ROW] = 0
        return buffer.reshape(-1, ROW)

    def first_cells(self, bins: int) -> np.ndarray:
        """For each value, where its part's histogram starts if they lie end to end."""
        size = SHEET_BYTES // self.dtype.itemsize
        if len(self.parts) == 1:
            return _shared_zeros().view(np.uint16)[:size]
        cells = _staging_buffer("cells").view(np.uint16)[:size]
        by_row = self.by_row((np.arange(len(self.parts)) * bins).astype(np.uint16))[: self.blocks * BLOCK_ROWS]
        cells.reshape(-1, ROW)[: len(by_row)] = by_row[:, None]
        return cells

    def by_owner(self, per_row: np.ndarray, dtype: type) -> np.ndarray:
        """Add up a kernel's results, which have a column for each row, into a row for each part."""
        ends = np.cumsum(self.rows, dtype=np.intp)
        return np.add.reduceat(per_row[:, : ends[-1]], np.append(0, ends[:-1]), axis=1, dtype=dtype).T

    def by_row(self, per_owner: np.ndarray) -> np.ndarray:
        """The reverse: repeat each part's entry along the last axis, for each of its rows."""
        spread = np.zeros((*per_owner.shape[:-1], SHEET_BYTES // self.dtype.itemsize // ROW), per_owner.dtype)
        spread[..., : sum(self.rows)] = np.repeat(per_owner, self.rows, axis=-1)
        return spread


def cut(array: Any, size: int) -> Iterable[Any]:
    """Parts of at most `size` values, which any thread may read. Where the layout allows, whole ones are aligned."""
    if type(array) is Stored:
        return array.parts(size)
    if array.size <= size:
        return (array,)
    if not array.flags.c_contiguous:
        array = array.transpose(np.argsort(np.abs(array.strides))[::-1])
    if not array.flags.c_contiguous:
        return [array[window] for window in windows(array.shape, size)]
    flat = array.reshape(-1)
    head = -flat.ctypes.data % ALIGNMENT // flat.itemsize
    return [flat[start : start + size] for start in range(head, len(flat), size)] + [flat[:head]] * (head > 0)


def sheets(pieces: Iterable[Piece], dtype: np.dtype, most_parts: int) -> Iterator[Sheet]:
    size = SHEET_BYTES // dtype.itemsize
    owners, parts, rows, free = [], [], [], size // ROW
    for owner, array in pieces:
        for part in cut(array, size):
            needed = -(-part.size // ROW)
            if needed == size // ROW:
                yield Sheet(dtype, [owner], [part], [needed])
                continue
            if needed > free or len(parts) == most_parts:
                yield Sheet(dtype, owners, parts, rows)
                owners, parts, rows, free = [], [], [], size // ROW
            owners.append(owner)
            parts.append(part)
            rows.append(needed)
            free -= needed
    if parts:
        yield Sheet(dtype, owners, parts, rows)
