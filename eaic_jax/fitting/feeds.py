"""Running groups of members through an epoch of data, in memory or from a loader."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch, join, layout
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, whole_number
from eaic_jax.core.model import Model
from eaic_jax.core.threads import in_threads
from eaic_jax.core.tracing import with_rows
from eaic_jax.fitting.groups import Group
from eaic_jax.likelihood.chunks import Chunker, in_models_precision

DEFAULT_BATCH_SIZE = 128
_RUN = 16
_MOST_RUN_BYTES = 2**25


class Feed:
    """A loader's batches, as they come. One pass serves every group."""

    def __init__(self, data: Data, model: Model, place: Callable[[Any], Any], threads: int, looped: bool) -> None:
        """`looped` says whether one compiled call may take many steps."""
        self._data, self._model, self._place, self._threads, self._looped = data, model, place, threads, looped
        self._float64 = model.is_float64
        self.steps = data.batch_count

    @property
    def scale(self) -> float:
        """One factor for every batch, so that each observation weighs the same however batches differ."""
        return self.steps / self._data.n

    def _placed(self, batch: Batch) -> Batch:
        with jax.enable_x64(self._float64):
            return self._place(batch._replace(x=in_models_precision(self._model, batch.x)))

    @staticmethod
    def _live(batch: Batch) -> Batch:
        """Without rows of weight 0, or NaN at padded positions: either would reach BatchNorm and the gradient."""
        rows = batch.live_rows()
        batch = batch if len(rows) == batch.rows else batch.take(rows)
        if batch.weights.all():
            return batch

        def fill_padding(leaf: Any) -> Any:
            if leaf.shape[: batch.y.ndim] != batch.y.shape or not jnp.issubdtype(leaf.dtype, jnp.floating):
                return leaf
            xp, live = leaf.__array_namespace__(), (batch.weights > 0)[..., *[None] * (leaf.ndim - batch.y.ndim)]
            return xp.where(live | xp.isfinite(leaf), leaf, xp.zeros((), leaf.dtype))

        return batch._replace(x=jax.tree.map(fill_padding, batch.x))

    def example(self) -> Batch:
        """Stand-ins for the largest batch."""
        largest = max(self._data.batches(), key=lambda batch: sum(leaf.size for leaf in jax.tree.leaves(batch)))
        return with_rows(self._placed(largest.take(slice(1))), largest.rows)

    def _runs(self) -> Iterator[list[Batch]]:
        """Batches of one shape, singly or in runs of one length, so that each shape needs two programs at most."""
        batches = map(self._live, self._data.batches())
        for _, alike in itertools.groupby(batches, lambda batch: (layout(batch), batch.rows)):
            held = []
            for batch in alike:
                held.append(batch)
                small = batch.nbytes * _RUN <= _MOST_RUN_BYTES
                if len(held) == _RUN or not (small and self._looped):
                    yield held
                    held = []
            yield from ([batch] for batch in held)

    def epoch(self, groups: Sequence[Group], number: int, advance: Callable[[float], None]) -> Iterator[Any]:
        """Train each group for an epoch, and yield its members' loss at each step."""
        losses: list[list[Any]] = [[] for _ in groups]
        for batches in self._runs():
            placed = self._placed(join(batches))
            order = np.arange(placed.rows, dtype=np.int32).reshape(len(batches), -1)

            def run(group: Group, data: Batch = placed, order: np.ndarray = order) -> Any:
                return group.run([order] * len(group.names), order >= 0, data, self.scale)

            for seen, loss in zip(losses, in_threads(run, groups, self._threads), strict=True):
                seen.append(loss)
                advance(loss.size / self.steps)
        return (np.hstack(seen) for seen in losses)


class MemoryFeed(Feed):
    """Data on the device, reshuffled each epoch by each member's seed, so that an epoch is one compiled call."""

    def __init__(
        self, data: Data, model: Model, place: Callable[[Any], Any], threads: int, looped: bool, batch_size: int
    ) -> None:
        super().__init__(data, model, place, threads, looped)
        assert data.in_memory
        self._batch = self._placed(self._live(data.in_memory))
        self.steps = math.ceil(self._batch.rows / batch_size)
        self._size = math.ceil(self._batch.rows / self.steps)
        self._real = self._dealt(np.arange(self.steps * self._size) < self._batch.rows)

    def _dealt(self, rows: np.ndarray) -> np.ndarray:
        """Rows dealt out to the steps in turn. No batch is much smaller than the rest, and each has the same shape."""
        return np.ascontiguousarray(np.resize(rows, (self._size, self.steps)).T)

    def example(self) -> Batch:
        return with_rows(self._batch, self._size)

    def epoch(self, groups: Sequence[Group], number: int, advance: Callable[[float], None]) -> Iterator[Any]:
        @functools.cache
        def order(seed: int) -> np.ndarray:
            return self._dealt(np.random.default_rng([seed, number]).permutation(self._batch.rows).astype(np.int32))

        def run(group: Group) -> Any:
            if self._threads == 1:
                list(in_threads(order, set(group.seeds)))
            calls = [slice(None)] if self._looped else [slice(i, i + 1) for i in range(self.steps)]
            orders = [order(seed) for seed in group.seeds]
            return np.hstack([group.run([o[i] for o in orders], self._real[i], self._batch, self.scale) for i in calls])

        for group, losses in zip(groups, in_threads(run, groups, self._threads), strict=True):
            advance(len(group.names))
            yield losses


def make_feed(
    data: Data, model: Model, place: Callable[[Any], Any], on_cpu: bool, threads: int, batch_size: int | None
) -> Feed:
    looped = Chunker(model, data, 2, on_cpu).may_loop(next(data.batches()))
    if data.in_memory:
        size = DEFAULT_BATCH_SIZE if batch_size is None else whole_number("batch_size", batch_size)
        return MemoryFeed(data, model, place, threads, looped, size)
    if batch_size is not None:
        raise EAICError("A loader's batches are used as they come. Leave batch_size out, and set it in the loader.")
    return Feed(data, model, place, threads, looped)
