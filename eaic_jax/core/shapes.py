"""Arithmetic on sizes and shapes."""

import math
from collections.abc import Iterator

import numpy as np

ALIGNMENT = 64
"""JAX copies an array that isn't aligned to this many bytes."""


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def spans(shape: tuple[int, ...], window: tuple[slice, ...]) -> list[range]:
    """The positions that a window covers along every axis."""
    return [range(size)[window[axis] if axis < len(window) else slice(None)] for axis, size in enumerate(shape)]


def windows(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut an array along its leading axes into parts of at most `most` values."""
    inner = math.prod(shape[1:])
    if math.prod(shape) <= most:
        yield ()
    elif inner <= most:
        for start in range(0, shape[0], most // inner):
            yield (slice(start, min(start + most // inner, shape[0])),)
    else:
        for row in range(shape[0]):
            for window in windows(shape[1:], most):
                yield (slice(row, row + 1), *window)
