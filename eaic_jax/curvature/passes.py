"""Passes over the data for work that takes derivatives of a model."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from eaic_jax.core.batch import Batch, without_padding
from eaic_jax.core.data import Data
from eaic_jax.core.devices import on_host
from eaic_jax.core.errors import EAICError, running_users_code, some_of
from eaic_jax.core.family import Family
from eaic_jax.core.model import Model
from eaic_jax.core.progress import progress
from eaic_jax.core.shapes import next_power_of_two
from eaic_jax.core.threads import in_threads
from eaic_jax.curvature.gathering import on_one_device
from eaic_jax.curvature.jacobians import tensors_of, with_tensors
from eaic_jax.curvature.outputs import total_loss
from eaic_jax.likelihood import kernels
from eaic_jax.likelihood.chunks import Chunker, in_models_precision
from eaic_jax.likelihood.terms import at_dispersion
from eaic_jax.tensors.named import is_parameter, leaf_names

Done = TypeVar("Done")
MOST_ROW_VALUES = 2**28
_CPU_VALUES = 2**22
_ACCELERATOR_VALUES = 2**27


@functools.partial(jax.jit, static_argnums=0)
def _gradient(family: Family, dispersion: Any, output: jax.Array, response: Batch) -> jax.Array:
    gradient = jax.grad(lambda out: total_loss(at_dispersion(family, dispersion), out, response))(output)
    return gradient.reshape(len(output), -1)


class Piece(NamedTuple):
    """A chunk of the data, numbered from 0 in each pass."""

    number: int
    x: Any
    response: Batch
    eta_shape: tuple[int, ...]


Stepper = Callable[[Piece, np.ndarray], tuple[np.ndarray, float, float]]
"""From a piece and its outputs to how those move when each row is left out, and a weighted leverage and its weight."""


class Passes:
    """One model on its training data. Making one refuses whatever `score` would."""

    def __init__(self, model: Model, data: Data) -> None:
        evaluator = on_one_device(model, data)
        self.fit, self.model, self.data = evaluator.fit(), evaluator.model, (data := evaluator.data)
        self._placement = evaluator.placement
        self.dispersion = np.float64(self.fit.dispersion(self.fit.loss))
        self.dtype = np.dtype(np.float64 if model.is_float64 else np.float32)
        leaves = zip(leaf_names(model.params), jax.tree.leaves(model.params), strict=True)
        self.names = [name for name, leaf in leaves if is_parameter(leaf) and np.size(leaf)]
        self.tensors = [np.asarray(tensor).astype(self.dtype, copy=False) for tensor in tensors_of(self.model.params)]
        self.k = sum(tensor.size for tensor in self.tensors)
        with closing(data.batches()) as batches:
            self._first = next(batches)
        self._most_rows, shape = evaluator.chunks.plan(self._first)
        self._chunker = functools.cache(functools.partial(Chunker, self.model, data, placement=evaluator.placement))
        self.row_shape = shape[1:]
        """Of one row's outputs, in the first batch."""
        self.activations = evaluator.chunks.largest_per_row(self._first)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            self._placement.running(),
            jax.default_matmul_precision("highest"),
            running_users_code("The model's gradient"),
        ):
            yield

    def place(self, tree: Any) -> Any:
        return self._placement.put(tree)

    def joined(self, tensors: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([tensor.ravel() for tensor in tensors])

    def split(self, flat: Any) -> list[Any]:
        ends = itertools.accumulate(tensor.size for tensor in self.tensors)
        return [
            flat[..., end - t.size : end].reshape(flat.shape[:-1] + t.shape)
            for t, end in zip(self.tensors, ends, strict=True)
        ]

    def named(self, precisions: np.ndarray) -> Mapping[str, float]:
        """Each tensor's precision as the strength of an L2 penalty."""
        return dict(zip(self.names, (precisions / self.fit.n).tolist(), strict=True))

    def gradient(self, output: np.ndarray, piece: Piece) -> np.ndarray:
        """Of the loss in each row's outputs."""
        return self.in_family(_gradient, output, piece)

    def example(self) -> Any:
        """x for the first few rows."""
        with self.running():
            return in_models_precision(self.model, without_padding(self._first.take(slice(2))).x)

    def rows_for(self, values: int) -> int:
        """The rows in a chunk, for work that holds this many values for each."""
        if values > MOST_ROW_VALUES:
            raise EAICError(
                f"One row's derivatives would take {values:,} values, over the limit of {MOST_ROW_VALUES:,}. "
                "Use shorter rows, or cross_validate."
            )
        budget = max(_CPU_VALUES if self._placement.on_cpu else _ACCELERATOR_VALUES, self.k)
        most = min(next_power_of_two(budget // values + 1) // 2 or 1, self._most_rows)
        return math.ceil(self.data.rows / math.ceil(self.data.rows / most)) if self.data.in_memory else most

    def pieces(self, rows: int) -> Generator[Piece, None, None]:
        with closing(self._chunker(rows)()) as chunks:
            for number, chunk in enumerate(chunks):
                batch = without_padding(chunk.batch)
                yield Piece(number, batch.x, batch._replace(x=None), chunk.eta_shape)

    def map(self, work: Callable[[Piece], Done], pieces: Iterable[Piece], title: str) -> Iterator[Done]:
        def run(piece: Piece) -> tuple[Done, int]:
            with self.running():
                return jax.block_until_ready(work(piece)), piece.response.rows

        with progress(title, self.data.rows) as advance:
            for done, rows in in_threads(run, pieces, self._placement.threads):
                advance(rows)
                yield done

    def total(self, work: Callable[[Piece], Done], pieces: Iterable[Piece], title: str) -> Done:
        """The sum of some pytrees of arrays, in NumPy."""
        parts = self.map(work, pieces, title)
        total = jax.tree.map(np.array, next(parts))
        for part in parts:
            jax.tree.map(lambda into, more: np.add(into, more, out=into), total, part)
        return total

    def output(self, piece: Piece, params: Any = None) -> np.ndarray:
        model = self.model
        params = model.params if params is None else params
        with self.running():
            output = kernels.output(model.forward, params, model.state, piece.x, np.int32(0))
        return np.asarray(output).reshape(piece.eta_shape).astype(np.float64)

    def in_family(self, kernel: Callable[..., Any], output: np.ndarray, piece: Piece, *more: Any) -> Any:
        """`kernel(family, dispersion, output, response, ...)`, in float64."""
        with running_users_code(f"The {self.model.family.name} family"):
            return on_host(kernel, self.model.family, self.dispersion, output, piece.response, *more)

    def is_linear(self) -> bool:
        """Whether the outputs are linear in the parameters, going by two steps in a random direction."""
        if self.model.forward.is_linear:
            return True
        with closing(self.pieces(self._most_rows)) as pieces:
            piece, rng, own = next(pieces), np.random.default_rng(0), tensors_of(self.model.params)
        moves = [rng.standard_normal(t.shape, np.float32) * (np.abs(t).max() or 1) for t in self.tensors]

        def moved(times: int) -> np.ndarray:
            tensors = [(t + times * move).astype(o.dtype) for t, move, o in zip(self.tensors, moves, own, strict=True)]
            output = self.output(piece, self.place(with_tensors(self.model.params, tensors)))
            return output[piece.response.live_rows()]

        here, near, far = map(moved, range(3))
        with np.errstate(all="ignore"):
            return bool(np.abs(far - 2 * near + here).max() < 1e-5 * np.abs(far - here).max())

    def require_finite(self, by_tensor: Iterable[Any]) -> None:
        finite = (all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(each)) for each in by_tensor)
        if names := [name for name, good in zip(self.names, finite, strict=True) if not good]:
            raise EAICError(
                f"The curvature is NaN or infinite for {some_of(names)}. "
                "Look for a root or a log of 0 in the model, or for inputs so large that their squares overflow."
            )

    def require_curvature(self, found: bool) -> None:
        if not found and self.fit.loss > self.fit.rounding:
            raise EAICError(
                f"The {self.model.family.name} loss has no curvature in any parameter. Either it has no second "
                "derivative, as with an absolute error, or no gradient passes through the model. Use cross_validate."
            )
