"""Tensors that are read a part at a time, so that none need fit in memory."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.shapes import windows

Fill = Callable[[int, np.ndarray], None]
"""Fills a flat array with the values from a position on, in C order."""
BLOCK = 2**20
"""Values that are read at a time."""
_MOST_STREAMS = 4


class Stored:
    """A shape, a dtype, and a way to read the values.

    A tensor that is `in_order`, such as a compressed one, is quick only if one thread reads it from front to back.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, fill: Fill, in_order: bool = False) -> None:
        self.shape, self.dtype, self.in_order, self._fill = shape, dtype, in_order, fill
        self.size, self.itemsize = math.prod(shape), dtype.itemsize

    def read(self, start: int, size: int) -> np.ndarray:
        values = np.empty(min(size, self.size - start), self.dtype)
        if values.size:
            self._fill(start, values)
        return values

    def read_into(self, start: int, out: np.ndarray) -> None:
        if out.dtype == self.dtype:
            self._fill(start, out)
        else:
            np.copyto(out, self.read(start, out.size), casting="unsafe")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(0, self.size).reshape(self.shape), dtype)

    def part(self, start: int, shape: tuple[int, ...]) -> "Stored":
        return Stored(shape, self.dtype, lambda at, out: self._fill(start + at, out), self.in_order)

    def parts(self, size: int) -> Iterator[Any]:
        """Flat parts that any thread may read."""
        for start in range(0, self.size, size):
            yield self.read(start, size) if self.in_order else self.part(start, (min(size, self.size - start),))

    def view(self, dtype: np.dtype) -> "Stored":
        return Stored(self.shape, dtype, lambda at, out: self._fill(at, out.view(self.dtype)), self.in_order)


class Streams:
    """Makes tensors from iterators over their values, and keeps its place in the last few that were read."""

    def __init__(self) -> None:
        self._open: OrderedDict[Any, tuple[Iterator[np.ndarray], int, np.ndarray]] = OrderedDict()

    def tensor(self, shape: tuple[int, ...], dtype: np.dtype, blocks: Callable[[], Iterator[np.ndarray]]) -> Stored:
        return Stored(shape, dtype, functools.partial(self._fill, blocks, math.prod(shape)), in_order=True)

    def _fill(self, blocks: Callable[[], Iterator[np.ndarray]], size: int, start: int, out: np.ndarray) -> None:
        place = self._open.pop(blocks, None)
        stream, offset, block = place if place and place[1] <= start else (blocks(), 0, np.empty(0))
        while out.size:
            while start >= offset + block.size:
                offset, block = offset + block.size, next(stream).reshape(-1)
            taken = block[start - offset :][: out.size]
            out[: taken.size] = taken
            start, out = start + taken.size, out[taken.size :]
        if start < size:
            self._open[blocks] = stream, offset, block
            if len(self._open) > _MOST_STREAMS:
                self._open.popitem(last=False)


def as_stored(array: Any) -> Stored:
    if type(array) is Stored:
        return array
    dtype = array.dtype.newbyteorder("=")
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        flat = array.reshape(-1)
        return Stored(array.shape, dtype, lambda at, out: np.copyto(out, flat[at : at + out.size]))
    return Streams().tensor(array.shape, dtype, lambda: (np.asarray(array)[w] for w in windows(array.shape, BLOCK)))


def combined(first: Any, second: Any, dtype: np.dtype, combine: Callable[[np.ndarray, np.ndarray], Any]) -> Stored:
    """An elementwise function of two tensors of one shape. `combine` leaves its result in its first argument."""
    a, b = as_stored(first), as_stored(second)

    def fill(start: int, out: np.ndarray) -> None:
        a.read_into(start, out)
        combine(out, b.read(start, out.size).astype(dtype, copy=False))

    return Stored(a.shape, dtype, fill, a.in_order or b.in_order)


def magnitude_codes(values: np.ndarray) -> np.ndarray:
    """Clear the signs in place, and view the floats as integers, which then order like them."""
    codes = values.view(f"u{values.itemsize}")
    codes &= np.iinfo(codes.dtype).max >> 1
    return codes


def named_dtype(name: str) -> np.dtype:
    """A NumPy dtype, or one of those that JAX adds."""
    if name.startswith(("bfloat", "float8", "float6", "float4", "int4", "uint4", "int2", "uint2")):
        import ml_dtypes  # noqa: F401  (Registers their names.)
    try:
        return np.dtype(name)
    except TypeError:
        raise EAICError(f"{name} is not a type of number that can be counted.") from None


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name and dtype.itemsize <= 8
