"""Passes of a model, or of variants of it, over data."""

import functools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from eaic_jax.core.batch import Batch, take_rows
from eaic_jax.core.data import Data
from eaic_jax.core.devices import on_host
from eaic_jax.core.errors import running_users_code, whole_number
from eaic_jax.core.meshes import to_host
from eaic_jax.core.model import Model
from eaic_jax.core.placement import Placement
from eaic_jax.core.progress import progress
from eaic_jax.core.threads import in_threads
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


class _Placed:
    """A chunk, which goes to each lane's device when it is first needed there."""

    def __init__(self, chunk: Chunk, placement: Placement) -> None:
        self.chunk = chunk
        self.x = functools.cache(lambda lane: placement.put_rows(chunk.batch.x, lane))
        response = chunk.batch._replace(x=None)
        stays = _lacks_float64(placement)
        self.response = functools.cache(lambda lane: response if stays else placement.put_rows(response, lane, True))


def _lacks_float64(placement: Placement) -> bool:
    return placement.devices[0].platform == "tpu"


class Evaluator:
    """One model on one data set. Totals are kept in float64 and added in a fixed order, so they repeat."""

    def __init__(
        self,
        model: Model,
        data: Data,
        batch_size: int | None = None,
        measured: bool = False,
        placement: Placement | None = None,
    ) -> None:
        self.placement = placement = placement or Placement(model, data)
        self._most_stacked = 2**21 if placement.on_cpu else 2**24
        self._measured = measured
        self._kept: list[_Placed] | None = None
        self.data = data
        self._arrays = functools.cache(functools.partial(placement.put, (model.params, model.state)))
        self.model = model.replace(params=self._arrays(0)[0], state=self._arrays(0)[1])
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.chunks = Chunker(self.model, data, batch_size, placement)
        placement.require_same(data)

    def on(self, data: Data, batch_size: int | None, measured: bool = False) -> "Evaluator":
        """The same model on other data."""
        return Evaluator(self.model, data, batch_size, measured, None if data.mesh else self.placement)

    def _placed(self) -> Generator[_Placed, None, None]:
        if self._kept is not None:
            yield from self._kept
            return
        with closing(self.chunks()) as chunks:
            yield from (_Placed(chunk, self.placement) for chunk in chunks)
        if not self.data.in_memory:
            self.placement.require_same(self.data)

    def keep_chunks(self) -> None:
        """Hold a modest data set on the device, for the passes to come."""
        batch = self.data.in_memory
        if batch and batch.nbytes <= _MOST_KEPT_BYTES:
            self._kept = list(self._placed())

    def _output(self, x: Any, lane: int, seed: int = 0) -> jax.Array:
        with self.placement.running():
            return kernels.output(self.model.forward, *self._arrays(lane), x, np.int32(seed))

    def _in_float64(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """A kernel's result, on the host. A TPU has no float64, so there it also runs on the host."""
        with running_users_code(f"The {self.model.family.name} family"), self.placement.running(float64=True):
            if _lacks_float64(self.placement):
                return on_host(kernel, *jax.tree.map(to_host, arguments))
            found = kernel(*arguments)
            return jax.tree.map(to_host, found) if self.placement.shared else jax.device_get(found)

    def _sums(self, outputs: jax.Array, count: int, response: Batch) -> kernels.Sums:
        return kernels.sums(self.model.family, self._measured, outputs, np.int32(count), response)

    def _check(self, chunk: Chunk, output: jax.Array, row_loss: np.ndarray, first: bool) -> None:
        def eta_of(output: jax.Array, rows: np.ndarray) -> np.ndarray:
            # From an accelerator, fetch only those rows.
            with self.placement.running(float64=True):
                whole = np.asarray(output) if self.placement.on_cpu and not self.placement.mesh else output
                values = to_host(take_rows(whole.reshape(chunk.eta_shape), rows))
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
                return eta_of(self._output(self.placement.put_rows(x), 0, seed), rows)[live]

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
            lane = number % self.placement.lanes
            output, response = self._output(placed.x(lane), lane), placed.response(lane)
            (row_loss, totals), (fixed, precisions) = self._in_float64(
                lambda output, response: (self._sums(output, 1, response), kernels.data_sums(family, response)),
                output,
                response,
            )
            self._check(placed.chunk, output, row_loss[0], number == 0)
            live = np.flatnonzero(fixed[1])
            by_row = np.vstack([placed.chunk.first_row + live, row_loss[0, live], fixed[:, live]])
            places = np.nonzero(precisions)
            spread = np.stack([precisions[places], placed.chunk.first_row + places[0]])
            return placed.chunk.without_x(), output, totals[0], by_row, spread

        totals, parts, spreads, chunks, outputs, epsilon = np.zeros(2), [], [], [], [], 0.0
        with progress("Scoring", self.data.rows) as advance:
            for chunk, output, more, by_row, spread in in_threads(
                evaluate, enumerate(self._placed()), self.placement.threads
            ):
                totals += more
                parts.append(by_row)
                spreads.append(spread)
                if family.coupled:
                    chunks.append(chunk)
                    outputs.append(to_host(output))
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
                    calls = max(
                        math.ceil(len(alive) / stack), self.placement.threads * placed.chunk.rows // self.data.rows
                    )
                    yield from ((placed, some, stack) for some in np.array_split(alive, min(calls, len(alive))))

        shared = functools.cache(functools.partial(self.placement.put, (variants.shared, variants.ranks)))

        def evaluate(number_and_job: tuple[int, Any]) -> tuple[np.ndarray, Any, Chunk, Any]:
            number, (placed, some, stack) = number_and_job
            lane, forward = number % self.placement.lanes, self.model.forward
            given, settings = (*self._arrays(lane), placed.x(lane)), variants.settings[np.resize(some, stack)]
            with self.placement.running():
                if variants.ranks is None:
                    edit = shared(lane)[0], settings, np.int32(len(some))
                    outputs = kernels.edited_outputs(forward, variants.edit, *given, *edit)
                else:
                    outputs = kernels.nested_outputs(forward, *given, shared(lane)[1], settings[:, 0])
            given = outputs, placed.response(lane)
            sums = self._in_float64(lambda *both: self._sums(both[0], len(some), both[1]).totals, *given)[: len(some)]
            return some, sums, placed.chunk.without_x(), None if kept is None else to_host(outputs)

        # Whatever is under way when a variant is dropped was for nothing.
        ahead = self.placement.threads if np.isfinite(ceilings).any() else 0
        with progress("Sweeping", self.data.rows * len(totals)) as advance:
            numbered = enumerate(jobs() if len(totals) else ())
            for some, more, chunk, outputs in in_threads(evaluate, numbered, self.placement.threads, ahead):
                totals[some] += more
                for place, variant in enumerate(some) if kept else ():
                    kept[variant].append((chunk, outputs[place]))  # pyright: ignore[reportOptionalSubscript]
                advance(chunk.rows * len(some))
        return totals
