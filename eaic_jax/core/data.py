"""A data set, in memory or in batches."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax

from eaic_jax.core.batch import Batch, make_batch
from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.meshes import is_on_mesh, mesh_of
from eaic_jax.core.observations import Observations
from eaic_jax.core.origins import Origin

_REPEATABLE = (
    "Give from_batches a function that starts a fresh pass over the same rows each time, "
    "with no random augmentation and no rows dropped."
)


class Data:
    """Inputs x and responses y, with a row for each example.

    Args:
        x: An array, or a pytree of arrays, which the model receives in batches of rows. It isn't copied.
        y: Labels, counts or measurements. Further axes hold a sequence or several outputs.
        weights: One per row or per element of y. A position of weight 0 is neither checked nor summed.
        offset: Added to the model's output.
        trials: For the binomial family, where y then counts successes.
    """

    origin = Origin()

    def __init__(self, x: Any, y: Any, weights: Any = None, offset: Any = None, trials: Any = None) -> None:
        batch = make_batch(x, y, weights, offset, trials)
        self.in_memory: Batch | None = batch
        self.rows = batch.rows
        self.n = int((batch.weights > 0).sum())
        self.batch_count = 1
        self._note_placement(batch)
        self._refuse_empty()

    @staticmethod
    def from_batches(make_iterator: Callable[[], Iterable[Any]]) -> "Data":
        """Data that a loader yields as `(x, y)`, `(x, y, weights)` or `Data`, in batches of any lengths.

        The loader runs once now, and again for each pass. Every pass must yield the same rows, in any order.
        """
        return _Loaded(make_iterator)

    def batches(self) -> Generator[Batch, None, None]:
        """One pass."""
        assert self.in_memory is not None
        yield self.in_memory

    @functools.cached_property
    def observations(self) -> Observations:
        """The fingerprint of the latest whole pass."""
        return functools.reduce(Observations.including, self.batches(), Observations())

    def _note_placement(self, batch: Batch) -> None:
        self.mesh = mesh_of(batch.x)
        self.is_split = any(is_on_mesh(leaf) and not leaf.is_fully_replicated for leaf in jax.tree.leaves(batch.x))

    def _refuse_empty(self) -> None:
        if self.rows == 0:
            raise EAICError("The data set is empty. Give at least one row.")
        if self.n == 0:
            raise EAICError("Every weight is 0, so the data set is empty. Give some rows a positive weight.")

    def __repr__(self) -> str:
        place = "in memory" if self.in_memory else f"in {self.batch_count:,} batches"
        return f"Data({self.rows:,} rows, n={self.n:,}, {place})"


class _Pass:
    """What one pass of a loader has yielded."""

    def __init__(self) -> None:
        self.observations = Observations()
        self.rows = self.batch_count = 0
        self.shapes: list[Any] = []

    def add(self, batch: Batch) -> None:
        self.observations = self.observations.including(batch)
        self.rows += batch.rows
        self.batch_count += 1
        self.shapes.append(tuple(leaf.shape[1:] for leaf in jax.tree.leaves(batch.x)))

    def difference(self, later: "_Pass") -> str | None:
        first, now = self.observations, later.observations
        # Padding to each batch's longest row changes x after a shuffle, so only y can tell then.
        comparable = len({*self.shapes, *later.shapes}) == 1 or (self.shapes, first.order) == (later.shapes, now.order)
        inputs = "the values of x, or their pairing with y, differ" if first.inputs != now.inputs else None
        return first.difference(now) or (inputs if comparable else None)


class _Loaded(Data):
    def __init__(self, make_iterator: Callable[[], Iterable[Any]]) -> None:
        if not callable(make_iterator):
            problem = "is a one-shot iterator" if isinstance(make_iterator, Iterator) else "can't be called"
            raise EAICError(
                f"This {type(make_iterator).__name__} {problem}, and the data is read more than once. "
                "Pass a function that makes the iterator: Data.from_batches(lambda: iter(loader))."
            )
        self._make_iterator = make_iterator
        self._first = _Pass()
        for batch in self._read():
            self._first.add(batch)
            self._note_placement(batch)
        self.in_memory = None
        self.observations = self._first.observations
        self.rows, self.n, self.batch_count = self._first.rows, self.observations.n, self._first.batch_count
        self._refuse_empty()

    def _read(self) -> Iterator[Batch]:
        items = self._make_iterator()
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise EAICError(f"The loader returned a {type(items).__name__}. It must return or yield batches.")
        for number, item in enumerate(items):
            with concerning(f"Batch {number}"):
                if isinstance(item, Data) and item.in_memory:
                    batch = item.in_memory
                elif isinstance(item, tuple | list) and len(item) in (2, 3):
                    batch = make_batch(*item)
                else:
                    raise EAICError(f"got a {type(item).__name__}. Yield (x, y), (x, y, weights) or a Data.")
            if len(batch.live_rows()):
                # A loader may refill its buffers while this batch is still being worked on.
                yield batch._replace(x=jax.tree.map(lambda leaf: leaf if is_on_mesh(leaf) else leaf.copy(), batch.x))

    def batches(self) -> Generator[Batch, None, None]:
        seen = _Pass()
        for batch in self._read():
            seen.add(batch)
            if seen.observations.n > self.n:
                break
            yield batch
        if seen.rows == 0:
            raise EAICError(f"The loader is a one-shot iterator: its second pass was empty. {_REPEATABLE}")
        if difference := self._first.difference(seen):
            raise EAICError(f"The loader's passes differ: {difference}. {_REPEATABLE}")
        self.observations = seen.observations


def as_data(data: Any, name: str = "data") -> Data:
    if isinstance(data, Data):
        return data
    raise EAICError(
        f"{name} must be an eaic.Data, but is {'missing' if data is None else 'a ' + type(data).__name__}. "
        "Use eaic.Data(x, y) or eaic.Data.from_batches(make_iterator)."
    )
