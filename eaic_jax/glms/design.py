"""A design and its response on the device, and the passes over them that a fit needs."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from eaic_jax.adapters.linear import SparseRows
from eaic_jax.core.batch import Batch
from eaic_jax.core.devices import default_device, host_device
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.shapes import next_power_of_two
from eaic_jax.core.threads import in_threads
from eaic_jax.glms import kernels
from eaic_jax.glms.kernels import Chunk, Scaling

_BLOCK_ROWS = 256
_CHUNK_VALUES = 2**21
_SMALL = 2**16
"""Up to this many values, columns are padded too, so that the formulas for one table share their programs."""
_CONSTANT = 1e-13


class Design:
    """The solver's columns are 1, and each of x's about a typical value and in units of its standard deviation.

    Coefficients are a matrix with a row for each of those, and a column for each class or just one.
    """

    def __init__(self, family: Family, batch: Batch, width: int, intercept: bool, classes: int | None) -> None:
        self.family, self.batch, self.width, self.intercept, self.classes = family, batch, width, intercept, classes
        self.shape = (width + 1, classes or 1)
        self.is_sparse = isinstance(batch.x, SparseRows)
        device = default_device()
        self._device = host_device() if device.platform == "tpu" else device  # A TPU has no float64.
        small = not self.is_sparse and batch.rows * width <= _SMALL
        self._padding = max(next_power_of_two(width), 16) - width if small else 0
        self.chunks = self._chunked()
        self._standardize()

    @property
    def cost(self) -> int:
        """Rows x columns^2, which is about that of a Hessian."""
        return self.batch.rows * self.width**2

    def _chunked(self) -> list[Chunk]:
        rows, stored = self.batch.rows, jax.tree.leaves(self.batch.x)[0].shape[1]
        most = next_power_of_two(_CHUNK_VALUES // max(stored, 32, self.shape[1] ** 2) + 1)
        size = min(max(most, _BLOCK_ROWS), max(next_power_of_two(rows), _BLOCK_ROWS))
        # A wide design adds a large matrix for each block, so it needs longer ones.
        block = min(size, max(_BLOCK_ROWS, 2 * next_power_of_two(stored))) if self._device.platform == "cpu" else size

        def cut(start: int, array: np.ndarray, more: int = 0) -> np.ndarray:
            part = array[start : start + size]
            if len(part) < size or more:
                whole = np.zeros((size, *(n + more for n in part.shape[1:])), part.dtype)
                whole[tuple(map(slice, part.shape))] = part
                part = whole
            return part.reshape(size // block, block, *part.shape[1:])

        def place(start: int) -> Chunk:
            x = jax.tree.map(lambda array: cut(start, array, self._padding), self.batch.x)
            response = jax.tree.map(lambda a: cut(start, a).astype(np.float64, copy=False), self.batch._replace(x=None))
            with jax.enable_x64(True), jax.set_mesh(None):
                return jax.device_put(Chunk(x, response, -(-min(size, rows - start) // block)), self._device)

        return list(in_threads(place, range(0, rows, size)))

    def _each(self, work: Callable[..., Any], *more: Sequence[Any]) -> Any:
        def run(arguments: Any) -> Any:
            with jax.enable_x64(True), jax.set_mesh(None):
                return work(*arguments)

        return in_threads(run, zip(self.chunks, *more, strict=True))

    def _pad(self, array: np.ndarray, axes: int = 1) -> np.ndarray:
        return np.pad(array, [(0, self._padding)] * axes + [(0, 0)] * (array.ndim - axes)) if self._padding else array

    def _gram(self, dtype: Any, weights: Any, chunk: Chunk) -> np.ndarray:
        return np.asarray(kernels.gram(dtype, weights, self._scaling, chunk))[: self.shape[0], : self.shape[0]]

    def _typical(self) -> np.ndarray:
        """A value of each column that lies near its mean, so that sums of squares about it don't cancel."""
        x, sample = self.batch.x, slice(None, None, self.batch.rows // 128 + 1)
        if not self.is_sparse:
            return np.sort(x[sample], axis=0)[len(x[sample]) // 2]
        shift = np.zeros(self.width)
        full = np.bincount(x.columns.ravel(), x.values.ravel() != 0, self.width) == self.batch.rows
        shift[x.columns[0][x.values[0] != 0]] = x.values[0][x.values[0] != 0]
        return shift * full

    def _standardize(self) -> None:
        """One pass for each column's weighted mean and spread, and for `self.gram`, the mean products."""
        shift = self._typical()
        self._scaling = Scaling(self._pad(shift), self._pad(np.ones(self.width)))
        gram: Any = sum(self._each(lambda chunk: self._gram(np.float64, chunk.response.weights, chunk)))
        if not np.isfinite(gram).all():
            raise EAICError("A column or the weights are so large that their squares overflow. Rescale them.")
        self.total_weight, gram = float(gram[0, 0]), gram / gram[0, 0]
        mean, spread = shift + gram[0, 1:], np.sqrt(np.maximum(np.diag(gram)[1:] - gram[0, 1:] ** 2, 0))
        constant = spread <= _CONSTANT * np.abs(mean)
        self.varied = ~constant if self.intercept else ~constant | (mean != 0)
        self.center = mean * self.intercept
        self.scale = np.where(self.varied, np.where(constant, np.abs(mean), spread), 1)
        if not self.intercept:
            gram[1:] += np.outer(shift, gram[0])
            gram[:, 1:] += np.outer(gram[:, 0], shift)
        self.shift, self.factor = shift * self.intercept, self.varied / self.scale
        self.gram = gram * np.outer(*[np.append(1, self.factor)] * 2)
        self._scaling = Scaling(self._pad(self.shift), self._pad(self.factor))

    def thinned(self, step: int) -> "Design":
        """Every so many rows, with the same columns for the solver."""
        few = copy.copy(self)
        few.batch = self.batch.take(slice(None, None, step))
        few.total_weight, few.chunks = float(few.batch.weights.sum()), few._chunked()
        return few

    def raw(self, coefficients: np.ndarray) -> np.ndarray:
        """The same outputs, from coefficients of 1 and x itself."""
        slopes = coefficients[1:] * self.factor[:, None]
        return np.vstack([coefficients[0] - self.shift @ slopes, slopes])

    def from_raw_sums(self, sums: np.ndarray) -> np.ndarray:
        """The transpose of `raw`: products with the solver's columns, from those with 1 and x."""
        return np.vstack([sums[0], (sums[1:] - np.outer(self.shift, sums[0])) * self.factor[:, None]])

    def slope(self, coefficients: np.ndarray, dispersion: float) -> tuple[float, np.ndarray, list[Any]]:
        """The loss, its gradient, and each chunk's outputs."""
        raw = self._pad(self.raw(coefficients))

        def work(chunk: Chunk) -> Any:
            loss, gradient, outputs = kernels.slope(self.family, np.float64(dispersion), raw, chunk)
            return float(loss), np.asarray(gradient)[: self.shape[0]], outputs

        losses, gradients, outputs = zip(*self._each(work), strict=True)
        with np.errstate(invalid="ignore", over="ignore"):
            return sum(losses), self.from_raw_sums(np.sum(gradients, axis=0)), list(outputs)

    def gathered(self, outputs: list[Any]) -> np.ndarray:
        """A row for each row of the data."""
        return np.concatenate([np.asarray(part).reshape(-1, self.shape[1]) for part in outputs])[: self.batch.rows]

    @functools.cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations_with_replacement(range(self.shape[1]), 2))

    def hessian(self, outputs: list[Any], dispersion: float, expected: bool, dtype: Any = np.float64) -> np.ndarray:
        """Of the loss in the flattened coefficients, or its expectation."""

        def work(chunk: Chunk, output: Any) -> np.ndarray:
            weights = np.asarray(
                kernels.curvature(self.family, expected, np.float64(dispersion), output, chunk.response)
            )
            found = np.empty(self.shape * 2)
            for a, b in self._pairs:
                found[:, a, :, b] = found[:, b, :, a] = self._gram(dtype, weights[a, b], chunk)
            return found

        return np.reshape(sum(self._each(work, outputs)), (self.shape[0] * self.shape[1], -1))

    def pearson(self, outputs: list[Any]) -> float:
        return sum(self._each(lambda chunk, out: float(kernels.pearson(self.family, out, chunk.response)), outputs))

    def left_out_loss(
        self, outputs: list[Any], dispersion: float, places: np.ndarray, inverse: np.ndarray, dtype: Any
    ) -> float:
        """The sum of each row's loss under a fit without it, by a Newton step.

        `inverse` is that of the Hessian in the active coefficients, which have those `places` among them all.
        """
        (rows, classes), size, columns = np.divmod(places, self.shape[1]), self.shape[0] + self._padding, None
        used = np.unique(rows[rows > 0] - 1)
        if not (self.is_sparse or self._padding) and 2 * len(used) <= self.width:  # Few enough to repay picking out.
            size = 1 + self.width // (4 if 4 * len(used) <= self.width else 2)
            columns, rows = np.append(used, np.zeros(size - 1 - len(used), int)), np.searchsorted(used, rows)
        parts = {pair: np.zeros((size, size)) for pair in self._pairs}
        for (a, b), part in parts.items():
            part[np.ix_(rows[classes == a], rows[classes == b])] = inverse[np.ix_(classes == a, classes == b)]

        def work(chunk: Chunk, output: Any) -> float:
            reach = np.empty((self.shape[1], self.shape[1], *chunk.response.y.shape))
            for (a, b), part in parts.items():
                reach[a, b] = reach[b, a] = kernels.quadratic(dtype, part, columns, self._scaling, chunk)
            return float(kernels.left_out_loss(self.family, np.float64(dispersion), output, reach, chunk.response))

        total = sum(self._each(work, outputs))
        return total if np.isfinite(total) else np.inf
