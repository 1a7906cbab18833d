"""Running groups of members through an epoch of data, in memory or from a loader."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from eaic_jax.core.batch import Batch, join, layout, without_padding
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, whole_number
from eaic_jax.core.model import Model
from eaic_jax.core.placement import Placement
from eaic_jax.core.threads import in_threads
from eaic_jax.core.tracing import with_rows
from eaic_jax.fitting.groups import Group, Plan
from eaic_jax.likelihood.chunks import Chunker, in_models_precision

DEFAULT_BATCH_SIZE = 128
_RUN = 16
_MOST_RUN_BYTES = 2**25


class Feed:
    """A loader's batches, as they come. One pass serves every group."""

    def __init__(self, data: Data, model: Model, placement: Placement, looped: bool) -> None:
        """`looped` says whether one compiled call may take many steps."""
        self._data, self._model, self._placement, self._looped = data, model, placement, looped
        self._threads = placement.threads if placement.on_cpu else placement.lanes
        self.steps = data.batch_count

    @property
    def scale(self) -> float:
        """One factor for every batch, so that each observation weighs the same however batches differ."""
        return self.steps / self._data.n

    def _placed(self, batch: Batch) -> Callable[[int], Batch]:
        """Gives each lane its own copy."""
        with self._placement.running():
            batch = batch._replace(x=in_models_precision(self._model, batch.x))
        place, lock = functools.cache(functools.partial(self._placement.put, batch)), threading.Lock()

        def on(lane: int) -> Batch:
            with lock:
                return place(lane)

        return on

    @staticmethod
    def _live(batch: Batch) -> Batch:
        """Without rows of weight 0, which would reach BatchNorm."""
        rows = batch.live_rows()
        return without_padding(batch if len(rows) == batch.rows else batch.take(rows))

    def example(self) -> Batch:
        """Stand-ins for the largest batch."""
        largest = max(self._data.batches(), key=lambda batch: sum(leaf.size for leaf in jax.tree.leaves(batch)))
        return with_rows(self._placed(largest.take(slice(1)))(0), largest.rows)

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
            order = np.arange(sum(batch.rows for batch in batches), dtype=np.int32).reshape(len(batches), -1)

            def run(group: Group, data: Any = placed, order: np.ndarray = order) -> Any:
                return group.run([(order, order >= 0, self.scale)] * len(group.names), data)

            for seen, loss in zip(losses, in_threads(run, groups, self._threads), strict=True):
                seen.append(loss)
                advance(loss.size / self.steps)
        self._placement.require_same(self._data)
        return (np.hstack(seen) for seen in losses)


class MemoryFeed(Feed):
    """Data on the device, reshuffled each epoch by each member's seed, so that an epoch is one compiled call."""

    def __init__(
        self,
        data: Data,
        model: Model,
        placement: Placement,
        looped: bool,
        batch_size: int,
        fold_of: np.ndarray | None,
    ) -> None:
        """`fold_of` has an entry for each row that holds an observation. A member never meets the rows of its fold."""
        super().__init__(data, model, placement, looped)
        assert data.in_memory
        live = self._live(data.in_memory)
        self._batch, self._observations = self._placed(live), (live.weights > 0).reshape(live.rows, -1).sum(axis=1)
        self._fold_of = np.full(live.rows, -1) if fold_of is None else fold_of
        most = live.rows - (0 if fold_of is None else np.bincount(fold_of).min())
        self.steps = math.ceil(most / batch_size)
        self._size = math.ceil(most / self.steps)

    def _dealt(self, rows: np.ndarray) -> np.ndarray:
        """Rows dealt out to the steps in turn. No batch is much smaller than the rest, and each has the same shape."""
        return np.ascontiguousarray(np.resize(rows, (self._size, self.steps)).T)

    def example(self) -> Batch:
        return with_rows(self._batch(0), self._size)

    def epoch(self, groups: Sequence[Group], number: int, advance: Callable[[float], None]) -> Iterator[Any]:
        @functools.cache
        def share(fold: int | None) -> tuple[np.ndarray, np.ndarray, float]:
            rows = np.flatnonzero(self._fold_of != fold).astype(np.int32)
            real = self._dealt(np.arange(self.steps * self._size) < len(rows))
            return rows, real, self.steps / int(self._observations[rows].sum())

        @functools.cache
        def plan(draw: tuple[int, int | None]) -> Plan:
            rows, real, scale = share(draw[1])
            return self._dealt(rows[np.random.default_rng([draw[0], number]).permutation(len(rows))]), real, scale

        def run(group: Group) -> Any:
            if self._threads == 1:
                list(in_threads(plan, set(group.draws)))
            calls = [slice(None)] if self._looped else [slice(i, i + 1) for i in range(self.steps)]
            plans = [plan(draw) for draw in group.draws]
            return np.hstack([group.run([(o[i], real[i], s) for o, real, s in plans], self._batch) for i in calls])

        for group, losses in zip(groups, in_threads(run, groups, self._threads), strict=True):
            advance(len(group.names))
            yield losses


def make_feed(
    data: Data, model: Model, placement: Placement, batch_size: int | None, fold_of: np.ndarray | None
) -> Feed:
    looped = Chunker(model, data, 2, placement).may_loop(next(data.batches()))
    if data.in_memory:
        size = DEFAULT_BATCH_SIZE if batch_size is None else whole_number("batch_size", batch_size)
        return MemoryFeed(data, model, placement, looped, size, fold_of)
    if batch_size is not None:
        raise EAICError("A loader's batches are used as they come. Leave batch_size out, and set it in the loader.")
    return Feed(data, model, placement, looped)
