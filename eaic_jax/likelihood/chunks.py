"""Data cut into chunks of a few fixed sizes, which fit the model's activations in a budget."""

import functools
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch, join, layout, numbered
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, running_users_code
from eaic_jax.core.model import Model
from eaic_jax.core.placement import Placement
from eaic_jax.core.shapes import next_power_of_two
from eaic_jax.core.tracing import equations, intermediates, with_rows
from eaic_jax.likelihood import kernels
from eaic_jax.likelihood.checks import check_response
from eaic_jax.likelihood.terms import output_shape

_PROBE_ROWS = 251  # A prime that no layer is likely to have as a size.
_MOST_ROWS = 2**16
_CPU_VALUES = 2**20
_ACCELERATOR_VALUES = 2**26


def _shapes(x: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", x)


def _trace(model: Model, x: Any) -> Any:
    with running_users_code(f"The model, traced with a batch of x = {_shapes(x)},"):
        try:
            return kernels.output.trace(model.forward, model.params, model.state, x, np.int32(0))
        except ValueError as error:
            if "AxisType.Auto" not in str(error):
                raise
            raise EAICError(
                "The model names a mesh's axes as explicit ones, but here the compiler manages them. "
                "Drop out_sharding=, or use jax.lax.with_sharding_constraint."
            ) from error


def eta_shape(model: Model, batch: Batch, rows: int) -> tuple[int, ...]:
    """The shape of eta for that many rows like these. Refuses an output that doesn't match y."""
    like = with_rows(batch, rows)
    output = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), _trace(model, like.x).out_info)
    return output_shape(model.family, output, like)


@functools.lru_cache(64)
def _largest_per_row(jaxpr: Any) -> int:
    sizes = (math.prod(value.shape) for value in (*jaxpr.in_avals, *intermediates(jaxpr)))
    return max((size // _PROBE_ROWS for size in sizes if size and size % _PROBE_ROWS == 0), default=1)


@functools.lru_cache(64)
def _convolves(jaxpr: Any) -> bool:
    return any(equation.primitive.name == "conv_general_dilated" for equation in equations(jaxpr))


def in_models_precision(model: Model, x: Any) -> Any:
    """Inputs, or their stand-ins, for a model: in float64 if all its parameters are."""

    def widen(leaf: Any) -> Any:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return (
            leaf.update(dtype=np.float64)
            if isinstance(leaf, jax.ShapeDtypeStruct)
            else leaf.astype(np.float64, copy=False)
        )

    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size:
            held = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            if held.bits < 8 * leaf.itemsize and not held.min <= leaf.min() <= leaf.max() <= held.max:
                raise EAICError(f"x holds integers that JAX would wrap to {held.dtype}. Rescale them, or give floats.")
    return jax.tree.map(widen, x) if model.has_float64_params else x


class Chunk(NamedTuple):
    batch: Batch
    """Padded with rows of weight 0, and in float64 but for x."""
    first_row: int
    rows: int
    """Before the padding."""
    eta_shape: tuple[int, ...]

    def without_x(self) -> "Chunk":
        return self._replace(batch=self.batch._replace(x=None))


def _padded(batch: Batch, start: int, size: int) -> Batch:
    rows = min(size, batch.rows - start)
    index: Any = slice(start, start + size)
    # On a device, each new slice would compile, where one gather serves them all.
    if rows < size or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch.x)):
        index = np.arange(start, start + size)
        index[rows:] = start  # Real rows, because zeros can make a model divide by zero.
    x, *response = batch if batch.rows == size else batch.take(index)
    padded = Batch(x, *(None if array is None else array.astype(np.float64) for array in response))
    padded.weights[rows:] = 0
    return padded


class Chunker:
    def __init__(self, model: Model, data: Data, batch_size: int | None, placement: Placement) -> None:
        self._model, self._data, self._batch_size = model, data, batch_size
        self._running, self._shares, on_cpu = placement.running, placement.shares, placement.on_cpu
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(model.params))
        # Each chunk reads every weight, so a large model needs large chunks.
        self._budget = max(_CPU_VALUES if on_cpu else _ACCELERATOR_VALUES, size // 4)
        self._most: dict[Any, int] = {}
        self._plans: dict[Any, tuple[int, tuple[int, ...]]] = {}
        self._checked = False
        self._may_loop = None if on_cpu else True
        self.splits = not (data.in_memory and batch_size and batch_size >= data.rows)

    def _stand_in(self, batch: Batch) -> Batch:
        like = with_rows(batch, batch.rows)
        return like._replace(x=in_models_precision(self._model, like.x))

    def _jaxpr(self, batch: Batch) -> Any:
        """The model's program for some number of rows like these."""
        with self._running():
            return _trace(self._model, with_rows(self._stand_in(batch).x, self._batch_size or _PROBE_ROWS)).jaxpr

    def may_loop(self, batch: Batch) -> bool:
        """Whether the model keeps its speed in a compiled loop. XLA's fast CPU convolutions work only outside one."""
        if self._may_loop is None:
            self._may_loop = not _convolves(self._jaxpr(batch))
        return self._may_loop

    def largest_per_row(self, batch: Batch) -> int:
        """The size of a row's largest activation."""
        return _largest_per_row(self._jaxpr(batch))

    def _most_rows(self, batch: Batch) -> int:
        key = layout(batch)
        if key not in self._most:
            fitting = self._budget // self.largest_per_row(batch)
            self._most[key] = min(next_power_of_two(fitting + 1) // 2 or 1, _MOST_ROWS)
        return self._most[key]

    def _joined(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A loader's small batches, put together while their shapes agree and they fit in a chunk."""
        if self._batch_size or self._data.in_memory:
            yield from batches
            return
        for _, alike in itertools.groupby(batches, layout):
            held, rows, most = [], 0, 0
            for batch in alike:
                most = most or self._most_rows(batch)
                if held and rows + batch.rows > most:
                    yield join(held)
                    held, rows = [], 0
                held.append(batch)
                rows += batch.rows
            yield join(held)

    def _size(self, batch: Batch) -> int:
        if self._batch_size:
            return min(self._batch_size, batch.rows if self._data.in_memory else next_power_of_two(batch.rows))
        most = self._most_rows(batch)
        even = math.ceil(batch.rows / math.ceil(batch.rows / most))
        if self._data.in_memory and even == batch.rows > 2**12:
            return even  # Worth a program of its own.
        size = next_power_of_two(even)
        step = size // 8 if self._data.in_memory and size > 256 else size
        return math.ceil(even / step) * step

    def plan(self, batch: Batch) -> tuple[int, tuple[int, ...]]:
        """The rows in each of a batch's chunks, and the shape of eta for one."""
        key = layout(batch), batch.rows
        if key not in self._plans:
            size = self._size(batch)
            size += -size % self._shares if self.splits else 0  # So that a mesh can split the rows.
            with self._running():
                self._plans[key] = size, eta_shape(self._model, self._stand_in(batch), size)
        return self._plans[key]

    def __call__(self) -> Generator[Chunk, None, None]:
        with closing(self._data.batches()) as batches:
            for first_row, batch in numbered(self._joined(batches)):
                size, shape = self.plan(batch)
                if not self._checked:
                    check_response(self._model.family, batch, shape, first_row)
                    self._checked = batch is self._data.in_memory
                for start in range(0, batch.rows, size):
                    padded = _padded(batch, start, size)
                    if padded.weights.any():
                        with self._running():
                            padded = padded._replace(x=in_models_precision(self._model, padded.x))
                        yield Chunk(padded, first_row + start, min(size, batch.rows - start), shape)
