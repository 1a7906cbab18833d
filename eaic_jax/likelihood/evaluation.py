"""Passes of a model, or of variants of it, over data."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from eaic_jax.core.batch import Batch, take_rows
from eaic_jax.core.data import Data
from eaic_jax.core.devices import devices_of, host_device
from eaic_jax.core.errors import running_users_code, whole_number
from eaic_jax.core.model import Model
from eaic_jax.core.progress import progress
from eaic_jax.core.threads import cores, in_threads
from eaic_jax.likelihood import checks, kernels
from eaic_jax.likelihood.chunks import Chunk, Chunker
from eaic_jax.likelihood.fit import Fit
from eaic_jax.likelihood.profiles import Remainder, coupled_losses

MOST_VARIANTS_PER_CALL = 16
_MOST_KEPT_BYTES = 2**29
_ROUNDING_32 = 2 * float(np.finfo(np.float32).eps)
_ROUNDING_64 = 1e-13  # A fitted GLM's coefficients carry more than their own last bit.


class Variants(NamedTuple):
    """Variant i has the parameters `edit(params, shared, settings[i])`."""

    edit: kernels.Edit
    shared: Any
    settings: np.ndarray
    ranks: Any = None
    """For a linear model of a dense design, if variant i keeps just the slopes whose ranks exceed `settings[i, 0]`."""


class Totals(NamedTuple):
    """An entry for each variant."""

    loss: np.ndarray
    measure: np.ndarray
    dispersion: np.ndarray
    """Of a coupled family. Otherwise the loss tells it."""


class _Placed(NamedTuple):
    chunk: Chunk
    x: Any
    response: Batch


class Evaluator:
    """One model on one data set. Totals are kept in float64 and added in a fixed order, so they repeat."""

    def __init__(self, model: Model, data: Data, batch_size: int | None = None, measured: bool = False) -> None:
        devices = devices_of((model.params, model.state))
        self._device = devices[0] if len(devices) == 1 else None
        self.on_cpu = on_cpu = devices[0].platform == "cpu"
        # Programs that span devices can deadlock if two threads launch them in different orders.
        self.threads = 1 if self._device is None else cores() if on_cpu else 2
        self._float64_device = host_device() if devices[0].platform == "tpu" else None
        self._float64 = model.is_float64
        self._most_stacked = 2**21 if on_cpu else 2**24
        self._measured = measured
        self._kept: list[_Placed] | None = None
        self.data = data
        self.model = model.replace(params=self.place(model.params), state=self.place(model.state))
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.chunks = Chunker(self.model, data, batch_size, on_cpu)

    def place(self, tree: Any) -> Any:
        with jax.enable_x64(self._float64):
            return jax.device_put(tree, self._device) if self._device else tree

    def _placed(self) -> Generator[_Placed, None, None]:
        if self._kept is not None:
            yield from self._kept
            return
        with closing(self.chunks()) as chunks:
            for chunk in chunks:
                response = chunk.batch._replace(x=None)
                if self._device:
                    with jax.enable_x64(True):
                        response = jax.device_put(response, self._float64_device or self._device)
                yield _Placed(chunk, self.place(chunk.batch.x), response)

    def keep_chunks(self) -> None:
        """Hold a modest data set on the device, for the passes to come."""
        batch = self.data.in_memory
        if batch and batch.nbytes <= _MOST_KEPT_BYTES:
            self._kept = list(self._placed())

    def _output(self, x: Any, seed: int = 0) -> jax.Array:
        with jax.enable_x64(self._float64):
            return kernels.output(self.model.forward, self.model.params, self.model.state, x, np.int32(seed))

    def _sums(self, outputs: jax.Array, count: int, placed: _Placed) -> kernels.Sums:
        if self._float64_device:  # A TPU has no float64.
            outputs = jax.device_put(outputs, self._float64_device)
        with jax.enable_x64(True), running_users_code(f"The {self.model.family.name} family"):
            return kernels.sums(self.model.family, self._measured, outputs, np.int32(count), placed.response)

    def _check(self, chunk: Chunk, output: jax.Array, row_loss: np.ndarray, first: bool) -> None:
        def eta_of(output: jax.Array, rows: np.ndarray) -> np.ndarray:
            # From an accelerator, fetch only those rows.
            with jax.enable_x64(True):
                whole = np.asarray(output) if self.on_cpu else output
                values = np.asarray(take_rows(whole.reshape(chunk.eta_shape), rows))
            return values.astype(np.promote_types(values.dtype, np.float32), copy=False)

        family, batch = self.model.family, chunk.batch
        if np.isinf(row_loss).any():
            row = int(np.argmax(row_loss))
            eta = eta_of(output, np.array([row]))
            checks.refuse_output(family, batch.take(slice(row, row + 1)), eta, chunk.first_row + row)
        if first:
            rows = checks.probed_rows(batch)
            live = batch.weights[rows] > 0
            eta = eta_of(output, rows)[live]
            if family.labels:
                checks.check_logits(eta[:256])

            def run(x: Any, seed: int) -> np.ndarray:
                return eta_of(self._output(self.place(x), seed), rows)[live]

            checks.check_evaluation_mode(run, batch, rows if self.chunks.splits else None, eta)

    def _coupled(self, chunks: list[Chunk], outputs: list[np.ndarray], dispersion: float | None) -> Any:
        """The dispersion, and the loss of each observation. It takes the outputs for all the data at once."""
        parts = []
        for chunk, output in zip(chunks, outputs, strict=True):
            batch = chunk.batch
            eta = output.reshape(batch.y.shape).astype(np.float64) + (0 if batch.offset is None else batch.offset)
            parts.append(np.stack([batch.y, eta, batch.weights])[:, batch.weights > 0])
        y, eta, weights = np.hstack(parts)
        return coupled_losses(self.model.family, y, eta, weights, dispersion)

    def fit(self, dispersion: float | None = None) -> Fit:
        """One pass of the model as it is. Refuses outputs that aren't finite, or not repeatable.

        A coupled family's loss is at `dispersion`, if that is given.
        """
        family = self.model.family

        def evaluate(job: tuple[int, _Placed]) -> Any:
            number, placed = job
            output = self._output(placed.x)
            sums = self._sums(output, 1, placed)
            with jax.enable_x64(True):
                (row_loss, totals), (fixed, precisions) = jax.device_get(
                    (sums, kernels.data_sums(family, placed.response))
                )
            self._check(placed.chunk, output, row_loss[0], number == 0)
            live = np.flatnonzero(fixed[1])
            by_row = np.vstack([placed.chunk.first_row + live, row_loss[0, live], fixed[:, live]])
            places = np.nonzero(precisions)
            spread = np.stack([precisions[places], placed.chunk.first_row + places[0]])
            return placed.chunk.without_x(), output, totals[0], by_row, spread

        totals, parts, spreads, chunks, outputs, epsilon = np.zeros(2), [], [], [], [], 0.0
        with progress("Scoring", self.data.rows) as advance:
            for chunk, output, more, by_row, spread in in_threads(evaluate, enumerate(self._placed()), self.threads):
                totals += more
                parts.append(by_row)
                spreads.append(spread)
                if family.coupled:
                    chunks.append(chunk)
                    outputs.append(np.asarray(output))
                epsilon = _ROUNDING_64 if output.dtype == np.float64 else _ROUNDING_32
                advance(chunk.rows)
        rows, row_loss, constant, n, spread_out, amount, precision = np.hstack(parts)
        if family.coupled:
            dispersion, losses = self._coupled(chunks, outputs, dispersion)
            totals[0], row_loss = losses.sum(), np.add.reduceat(losses, (np.cumsum(n) - n).astype(np.intp))
        precisions, owners = np.hstack(spreads)
        return Fit(
            family=family,
            loss=float(totals[0]),
            measure=float(totals[1]),
            n=int(n.sum()),
            constant=float(constant.sum()),
            amount=float(amount.sum()),
            rounding=float(precision.sum()) * epsilon**2 / 2,
            rows=rows.astype(np.intp),
            row_loss=row_loss,
            row_constant=constant,
            row_n=spread_out,
            remainder=Remainder(family, precisions, owners) if family.has_remainder else None,
            coupled_dispersion=dispersion,
        )

    def losses(self, variants: Variants, ceilings: np.ndarray | float = np.inf, dispersions: Any = None) -> Totals:
        """Each variant's loss and measure, in one pass.

        A variant is dropped as soon as its partial loss exceeds its ceiling, and that partial loss is returned.
        A coupled family's losses are at `dispersions`, if those are given.
        """
        count = len(variants.settings)
        found = np.full(count, np.nan) if dispersions is None else np.array(dispersions, np.float64)
        if not self.model.family.coupled:
            loss, measure = self._pass(variants, ceilings, None).T
            return Totals(loss, measure, found)
        totals, most = np.zeros((count, 2)), max(_MOST_KEPT_BYTES // (8 * self.data.n), 1)
        for start in range(0, count, most):  # Their outputs must be held, so only so many go in a pass.
            some = variants._replace(settings=variants.settings[start : start + most])
            kept: list[list[Any]] = [[] for _ in some.settings]
            totals[start : start + most] = self._pass(some, np.inf, kept)
            for i, pairs in enumerate(kept, start):
                chunks, outputs = map(list, zip(*pairs, strict=True))
                found[i], losses = self._coupled(chunks, outputs, found[i])
                totals[i, 0] = losses.sum()
        return Totals(totals[:, 0], totals[:, 1], found)

    def _pass(self, variants: Variants, ceilings: np.ndarray | float, kept: list[list[Any]] | None) -> np.ndarray:
        """Adds each variant's chunks and outputs to its list in `kept`, if there is one."""
        totals = np.zeros((len(variants.settings), 2))

        def jobs() -> Iterator[tuple[_Placed, np.ndarray, int]]:
            with closing(self._placed()) as chunks:
                for placed in chunks:
                    alive = np.flatnonzero(totals[:, 0] <= ceilings)
                    if not len(alive):
                        return
                    stack = min(self._most_stacked // math.prod(placed.chunk.eta_shape) or 1, MOST_VARIANTS_PER_CALL)
                    stack = stack if self.chunks.may_loop(placed.chunk.batch) else 1
                    stack = stack if variants.ranks is None else len(variants.ranks) + 1
                    calls = max(math.ceil(len(alive) / stack), self.threads * placed.chunk.rows // self.data.rows)
                    yield from ((placed, some, stack) for some in np.array_split(alive, min(calls, len(alive))))

        def evaluate(job: tuple[_Placed, np.ndarray, int]) -> tuple[np.ndarray, Any, Chunk, Any]:
            placed, some, stack = job
            model, settings = self.model, variants.settings[np.resize(some, stack)]
            with jax.enable_x64(self._float64):
                if variants.ranks is None:
                    edit = (variants.edit, model.params, model.state, placed.x, variants.shared)
                    outputs = kernels.edited_outputs(model.forward, *edit, settings, np.int32(len(some)))
                else:
                    nested = (model.params, model.state, placed.x, variants.ranks, settings[:, 0])
                    outputs = kernels.nested_outputs(model.forward, *nested)
            sums = np.asarray(self._sums(outputs, len(some), placed).totals)[: len(some)]
            return some, sums, placed.chunk.without_x(), None if kept is None else np.asarray(outputs)

        # Whatever is under way when a variant is dropped was for nothing.
        ahead = self.threads if np.isfinite(ceilings).any() else 0
        with progress("Sweeping", self.data.rows * len(totals)) as advance:
            for some, more, chunk, outputs in in_threads(evaluate, jobs() if len(totals) else (), self.threads, ahead):
                totals[some] += more
                for place, variant in enumerate(some) if kept else ():
                    kept[variant].append((chunk, outputs[place]))  # pyright: ignore[reportOptionalSubscript]
                advance(chunk.rows * len(some))
        return totals
