"""Rows and columns of a weight that lie wholly at or below h. Only those could be removed from the network."""

import math
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.progress import progress
from eaic_jax.core.shapes import spans, windows
from eaic_jax.core.threads import in_threads
from eaic_jax.counting.counter import count_above
from eaic_jax.tensors.roles import Shapes, incoming_axes
from eaic_jax.tensors.selection import components
from eaic_jax.tensors.stored import BLOCK, as_stored, magnitude_codes

MOST_UNITS = 2**26
"""Rows plus columns of one tensor."""
_HELD_AT_ONCE = 2**22


class Units(NamedTuple):
    """An entry for each tensor. A vector has no rows or columns."""

    rows: np.ndarray
    rows_below: np.ndarray
    columns: np.ndarray
    columns_below: np.ndarray


def _as_matrix(name: str, shapes: Shapes) -> tuple[int, int, int, int]:
    """The tensor's shape as (before, rows, columns, after). A convolution's window lies before or after."""
    shape, parts = shapes[name], components(name)
    if (sum(size > 1 for size in shape) < 2 and len(shape) != 2) or 0 in shape or parts[-1] in ("bias", "scale"):
        return 1, 0, 0, 1
    if parts[-1] not in ("kernel", "w") or len(shape) == 2:
        return 1, shape[0], shape[1], math.prod(shape[2:])
    split = incoming_axes(name, shapes)[-1] + 1
    first = 0 if parts[-2:-1] == ["out"] and len(shape) == 3 else split - 1  # Attention's heads are inputs too.
    return math.prod(shape[:first]), math.prod(shape[first:split]), math.prod(shape[split:]), 1


def _largest(tensor: Any, matrix: tuple[int, int, int, int]) -> list[np.ndarray]:
    """The largest magnitude in each row, and in each column."""
    stored = as_stored(tensor)
    found = [np.zeros(size, f"u{stored.itemsize}") for size in matrix[1:3]]

    def jobs() -> Any:
        start = 0
        for window in windows(matrix, BLOCK):
            covered = spans(matrix, window)
            part = stored.part(start, tuple(map(len, covered)))
            start += part.size
            yield [slice(span.start, span.stop) for span in covered], np.asarray(part) if part.in_order else part

    def reduce(job: Any) -> Any:
        codes = magnitude_codes(np.array(job[1]))
        return job[0][1:3], (codes.max(axis=(0, 2, 3)), codes.max(axis=(0, 1, 3)))

    for cuts, maxima in in_threads(reduce, jobs()) if stored.size and matrix[1] else ():
        for largest, cut, new in zip(found, cuts, maxima, strict=True):
            np.maximum(largest[cut], new, out=largest[cut])
    return [codes.view(stored.dtype) for codes in found]


def matrices(shapes: Shapes) -> list[tuple[int, int, int, int]]:
    found = [_as_matrix(name, shapes) for name in shapes]
    for name, (_, rows, columns, _) in zip(shapes, found, strict=True):
        if rows + columns > MOST_UNITS:
            raise EAICError(f"{name!r} has over {MOST_UNITS:,} rows and columns, the limit for units. Exclude it.")
    return found


def count_units(arrays: list[Any], shapes: list[tuple[int, int, int, int]], h: np.ndarray) -> Units:
    above, held, waiting = [], [], 0
    with progress("Finding units", sum(array.size for array in arrays)) as advance:
        for number, (array, matrix) in enumerate(zip(arrays, shapes, strict=True)):
            held += _largest(array, matrix)
            waiting += matrix[1] + matrix[2]
            if waiting > _HELD_AT_ONCE or number == len(arrays) - 1:
                above.append(count_above(held, h))
                held, waiting = [], 0
            advance(array.size)
    sizes = np.array(shapes)[:, 1:3]
    below = sizes[:, :, None] - np.concatenate(above).reshape(len(arrays), 2, -1)
    return Units(sizes[:, 0], below[:, 0], sizes[:, 1], below[:, 1])
