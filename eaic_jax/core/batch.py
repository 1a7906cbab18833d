"""Some rows of data, checked and in one form."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.meshes import is_on_mesh, mesh_of, on_mesh, to_host

_gather = jax.jit(lambda array, index: array[index])  # Outside jit, indexing is several launches.


def take_rows(tree: Any, index: Any) -> Any:
    def take(array: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array[index]
        with jax.set_mesh(mesh_of(array)):
            if isinstance(index, slice) and not is_on_mesh(array):
                return array[index]
            # A slice across shards would gather the whole array first.
            return _gather(array, np.arange(len(array))[index] if isinstance(index, slice) else index)

    return jax.tree.map(take, tree)


class Batch(NamedTuple):
    """Weights and trials have the shape of y. So has the offset, or one more axis for the classes."""

    x: Any
    y: Any
    weights: Any
    offset: Any = None
    trials: Any = None

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def take(self, index: Any) -> "Batch":
        return take_rows(self, index)

    def live_rows(self) -> np.ndarray:
        """The rows that hold an observation."""
        return np.flatnonzero((self.weights > 0).any(axis=tuple(range(1, self.y.ndim))))


def without_padding(batch: Batch) -> Batch:
    """With zeros for NaN in x where there is no observation, which would reach BatchNorm and the gradient."""
    if batch.weights.all():
        return batch

    def fill(leaf: Any) -> Any:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        live = batch.weights > 0
        live = live if leaf.shape[: live.ndim] == live.shape else live.reshape(batch.rows, -1).any(axis=1)
        xp = leaf.__array_namespace__()
        return xp.where(
            live[..., *[None] * (leaf.ndim - live.ndim)] | xp.isfinite(leaf), leaf, xp.zeros((), leaf.dtype)
        )

    return batch._replace(x=jax.tree.map(fill, batch.x))


def numbered(batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
    """Each batch with the number of its first row, for error messages."""
    first_row = 0
    for batch in batches:
        yield first_row, batch
        first_row += batch.rows


def layout(batch: Batch) -> Any:
    """Equal for batches that can be joined."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return jax.tree.map(lambda *arrays: arrays[0].__array_namespace__().concat(arrays), *batches)


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def spread(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    """Give weights, trials or an offset the shape of y, by repeating along trailing axes only.

    NumPy's own rule would pair a weight per row with the columns of a square y.
    """
    given = lead = array.shape
    while len(lead) > 1 and lead[-1] == 1:
        lead = lead[:-1]
    if lead == shape[: len(lead)]:
        padded = array.reshape(lead + (1,) * (len(shape) - len(lead)))
        return array.__array_namespace__().broadcast_to(padded, shape)
    if name == "offset" and len(given) > 1 and without_ones(given[:-1]) == without_ones(shape):
        return array.reshape(shape + given[-1:])
    raise EAICError(f"{name} has shape {given}, but y has shape {shape}. Give one per row or one per element.")


def refuse(bad: np.ndarray, name: str, values: np.ndarray, problem: str, first_row: int = 0) -> None:
    """Raise if any value is bad, naming the first."""
    if bad.any():
        place = np.unravel_index(np.argmax(bad), bad.shape)
        index = ", ".join(map(str, (place[0] + first_row, *place[1:])))
        raise EAICError(f"{name}[{index}] is {values[place]:.10g}, {problem}")


def _numbers(name: str, values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise EAICError(f"{name} has masked values. Fill them in, and give those positions weight 0.")
    values = to_host(values) if is_on_mesh(values) else values
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise EAICError(f"{name} is not a rectangular array ({error}). Pad it to one shape.") from error
    if array.dtype == object and all(isinstance(value, numbers.Real | np.bool_) for value in array.flat):
        array = array.astype(np.float64)  # A data frame of mixed columns.
    if array.dtype.kind not in "biufV" or array.dtype.names:  # bfloat16 is of kind V.
        raise EAICError(f"{name} holds {array.dtype} values. Encode text and categories as real numbers.")
    return array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.kind != "V" else array


def _is_plain_list(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and (np.isscalar(node[0]) or _is_plain_list(node[0]))


def _inputs(x: Any, rows: int) -> Any:
    def convert(path: Any, leaf: Any) -> Any:
        name = "x" + jax.tree_util.keystr(path)
        stays = isinstance(leaf, jax.Array) and any(d.platform != "cpu" for d in leaf.devices())
        array = on_mesh(leaf, mesh) if (mesh := mesh_of(leaf)) else leaf if stays else _numbers(name, leaf)
        if array.shape[:1] != (rows,):
            raise EAICError(
                f"{name} has shape {array.shape}, but y has {rows} rows. "
                "x and y must have the same length along their first axis."
            )
        return array

    if isinstance(x, list) and len(x) == rows and rows and getattr(x[0], "shape", (rows,))[:1] != (rows,):
        x = _numbers("x", x)  # A list of rows, not a pytree.
    x = jax.tree.map_with_path(convert, x, is_leaf=_is_plain_list)
    if not jax.tree.leaves(x):
        raise EAICError("x is empty. Give an array, or a pytree of arrays, with a row for each row of y.")
    return x


def make_batch(x: Any, y: Any, weights: Any = None, offset: Any = None, trials: Any = None) -> Batch:
    """Check everything that doesn't depend on the model. A position of weight zero may hold anything."""
    y = _numbers("y", y)
    if y.ndim == 0:
        raise EAICError("y is a single number. Give an array with a row for each example.")
    y = y.astype(np.float32) if y.dtype.kind == "V" else y.copy()

    def like_y(name: str, values: Any) -> Any:
        return None if values is None else spread(name, _numbers(name, values).astype(np.float64), y.shape)

    x = _inputs(x, len(y))
    weights = like_y("weights", 1.0 if weights is None else weights)
    offset, trials = like_y("offset", offset), like_y("trials", trials)
    refuse(~np.isfinite(weights) | (weights < 0), "weights", weights, "but weights must be finite, not negative.")
    live = weights > 0
    refuse(live & ~np.isfinite(y), "y", y, "which is not finite. Drop that row, or give it weight 0.")
    if offset is not None:
        counted = live if offset.ndim == y.ndim else live[..., None]
        refuse(counted & ~np.isfinite(offset), "offset", offset, "but offsets must be finite.")
    if trials is not None:
        whole = np.isfinite(trials) & (trials >= 1) & (trials == np.floor(trials))
        refuse(live & ~whole, "trials", trials, "but trials must be whole numbers of at least 1.")
    return Batch(x, y, weights, offset, trials)
