"""Arrays of any shapes, laid out as sheets of one shape for the CPU kernels."""

import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from eaic_jax.counting.host_kernels import BLOCK_ROWS, ROW
from eaic_jax.counting.pieces import Piece, windows

SHEET_BYTES = 2**22
_ALIGNMENT = 64  # JAX copies an array that isn't aligned to this.
_staging = threading.local()


def _staging_buffer() -> np.ndarray:
    """This thread's own sheet. Reusing it saves a page fault for every 4 kB."""
    if not hasattr(_staging, "buffer"):
        raw = np.zeros(SHEET_BYTES + _ALIGNMENT, np.uint8)
        _staging.buffer = raw[-raw.ctypes.data % _ALIGNMENT :][:SHEET_BYTES]
    return _staging.buffer


class Sheet(NamedTuple):
    """Parts of arrays, each starting on a row of its own and padded with zeros, which no threshold counts."""

    dtype: np.dtype
    owners: list[int]
    parts: list[np.ndarray]
    rows: list[int]

    @property
    def blocks(self) -> np.int32:
        return np.int32(-(-sum(self.rows) // BLOCK_ROWS))

    def values(self) -> np.ndarray:
        """A view of the array itself if it fills the sheet, or else of this thread's buffer.

        The rest of the last block is zero, and rows after that hold anything.
        """
        first = self.parts[0]
        if first.nbytes == SHEET_BYTES and first.dtype == self.dtype and first.flags.c_contiguous:
            return first.reshape(-1, ROW)
        buffer = _staging_buffer().view(self.dtype)
        zeros = np.zeros(ROW, self.dtype)
        padded = []
        for part in self.parts:
            padded.append(part if part.dtype.kind != "V" else part.astype(self.dtype))
            if spare := -part.size % ROW:
                padded.append(zeros[:spare])
        used = sum(self.rows) * ROW
        np.concatenate(padded, axis=None, out=buffer[:used])
        buffer[used : int(self.blocks) * BLOCK_ROWS * ROW] = 0
        return buffer.reshape(-1, ROW)

    def by_owner(self, per_row: np.ndarray, dtype: type) -> np.ndarray:
        """Add up a kernel's results, which have a column for each row, into a row for each part."""
        ends = np.cumsum(self.rows)
        return np.add.reduceat(per_row[:, : ends[-1]], ends - self.rows, axis=1, dtype=dtype).T

    def by_row(self, per_owner: np.ndarray) -> np.ndarray:
        """The reverse: repeat each part's entry along the last axis, for each of its rows."""
        spread = np.zeros((*per_owner.shape[:-1], SHEET_BYTES // self.dtype.itemsize // ROW), per_owner.dtype)
        spread[..., : sum(self.rows)] = np.repeat(per_owner, self.rows, axis=-1)
        return spread


def _cut(array: np.ndarray, size: int) -> list[np.ndarray]:
    """Views of at most `size` values. Where the layout allows, the whole ones are aligned."""
    array = array.transpose(np.argsort(np.abs(array.strides))[::-1])
    if not array.flags.c_contiguous:
        return [array[window] for window in windows(array.shape, size)]
    flat = array.reshape(-1)
    head = -flat.ctypes.data % _ALIGNMENT // flat.itemsize
    return [flat[start : start + size] for start in range(head, len(flat), size)] + [flat[:head]] * (head > 0)


def sheets(pieces: Iterable[Piece], dtype: np.dtype, most_parts: int) -> Iterator[Sheet]:
    size = SHEET_BYTES // dtype.itemsize
    sheet, free = Sheet(dtype, [], [], []), size // ROW
    for owner, array in pieces:
        for part in [array] if array.size <= size else _cut(array, size):
            rows = -(-part.size // ROW)
            if part.size == size:
                yield Sheet(dtype, [owner], [part], [rows])
                continue
            if rows > free or len(sheet.parts) == most_parts:
                yield sheet
                sheet, free = Sheet(dtype, [], [], []), size // ROW
            sheet.owners.append(owner)
            sheet.parts.append(part)
            sheet.rows.append(rows)
            free -= rows
    if sheet.parts:
        yield sheet
