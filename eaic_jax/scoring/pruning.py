"""`prune`, and the row of a sweep that says how to."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from eaic_jax.core.display import Result, Table, frame
from eaic_jax.core.errors import EAICError
from eaic_jax.core.meshes import is_on_mesh, to_host
from eaic_jax.core.model import Model, as_model
from eaic_jax.counting.counts import count_tensors
from eaic_jax.counting.grid import make_grid
from eaic_jax.counting.limits import limit_bits, wide_type
from eaic_jax.scoring.masks import keeps, make_variants, masked
from eaic_jax.tensors.named import named_tensors
from eaic_jax.tensors.selection import Patterns

if TYPE_CHECKING:
    import pandas as pd


class Rule(NamedTuple):
    """Which parameters a row removes."""

    positions: Sequence[int]
    """Of the leaves that it applies to. The rest have an entry for each."""
    shapes: list[tuple[int, ...]]
    thresholds: np.ndarray
    importance: list[Any] | None
    unpruned: int = 0
    """What counts toward k_eff besides: dispersions, and a GLM's intercept."""


@dataclasses.dataclass(frozen=True, repr=False)
class Row(Result):
    """One threshold of a sweep. It carries its rule, so `prune(model, row)` gives exactly its model."""

    r: float | None
    """None where h was given and sigma is 0."""
    h: float | None
    """None where each tensor has its own."""
    k_eff: int
    eaic: float
    pruned_log_likelihood: float | None
    pruned_eaic: float | None
    _rule: Rule = dataclasses.field(compare=False)
    test_loss: float | None = dataclasses.field(default=None, compare=False)
    test_accuracy: float | None = dataclasses.field(default=None, compare=False)
    test_mse: float | None = dataclasses.field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rule"}

    def to_frame(self) -> "pd.DataFrame":
        return frame({name: [value] for name, value in self.to_dict().items() if value is not None})

    def _tables(self) -> list[Table]:
        return [Table("Threshold", {name: [value] for name, value in self.to_dict().items()})]


_BLOCK = 2**16
_WORTH_A_PROGRAM = 2**22


@jax.jit
def _on_device(leaf: jax.Array, measure: Any, limits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A pruned leaf as a sweep evaluates it, and how many of its values are kept."""
    return masked([leaf], {0: measure}, limits)[0], keeps([leaf], {0: measure}, limits)[0].sum()


def _on_host(leaf: np.ndarray, measure: np.ndarray, limit: np.ndarray) -> tuple[np.ndarray, int]:
    """The same comparison of bits, in blocks that fit the cache, with nothing to compile."""
    left, kept = np.empty(leaf.shape, leaf.dtype), 0
    integers = np.dtype(f"i{leaf.itemsize}")
    values, results, measure = leaf.reshape(-1).view(integers), left.reshape(-1).view(integers), measure.reshape(-1)
    for start in range(0, leaf.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        keep = np.abs(measure[part].astype(wide_type(measure.dtype), copy=False)).view(limit.dtype) > limit
        np.multiply(values[part], keep, out=results[part])
        kept += np.count_nonzero(keep)
    return left, int(kept)


def _pruned_leaf(leaf: Any, measure: Any, h: np.ndarray) -> tuple[Any, int]:
    """Tensor by tensor, since one program for thousands of them would take minutes to compile."""
    if isinstance(leaf, jax.Array) and (is_on_mesh(leaf) or leaf.size >= _WORTH_A_PROGRAM):
        _, measures, limits, _ = make_variants(
            [0], [leaf if measure is None else measure], measure is None, h[None, None]
        )
        left, kept = _on_device(leaf, measures[0], limits[0])
        return left, int(kept)
    values = np.asarray(leaf)
    measure = values if measure is None else to_host(measure)
    left, kept = _on_host(values, measure, limit_bits(h, measure.dtype))
    if isinstance(leaf, jax.Array):
        return jax.device_put(left, leaf.sharding if leaf.committed else None), kept
    return float(left) if type(leaf) is float else left, kept


def _pruned(model: Model, rule: Rule) -> tuple[Model, int]:
    (leaves, structure), total = jax.tree.flatten(model.params), 0
    measures = rule.importance or [None] * len(rule.positions)
    with jax.enable_x64(True), jax.set_mesh(None):  # For float64 leaves, and for counts past 2^31.
        for position, measure, h in zip(rule.positions, measures, rule.thresholds, strict=True):
            leaves[position], kept = _pruned_leaf(leaves[position], measure, np.asarray(h))
            total += kept
    return model.replace(params=structure.unflatten(leaves)), total


def _by_row(model: Model, row: Row) -> Model:
    shapes = dict(enumerate(map(np.shape, jax.tree.leaves(model.params))))
    if [shapes.get(position) for position in row._rule.positions] == row._rule.shapes:
        pruned, kept = _pruned(model, row._rule)
        if kept + row._rule.unpruned == row.k_eff:
            return pruned
    raise EAICError("This row comes from a sweep of another model. Sweep this one, or prune it with h=row.h.")


def prune(
    model: Model,
    row: Row | None = None,
    *,
    r: Any = None,
    h: Any = None,
    sigma: str = "global",
    include: Patterns = None,
    exclude: Patterns = None,
) -> Model:
    """A new Model with every `abs(theta) <= h` set to zero.

    Args:
        row: From `sweep` or `find_threshold` on this model. The result has exactly its likelihood and k_eff.
        r: One threshold, in place of a row. `h`, `sigma`, `include` and `exclude` are as for `count`.
    """
    model = as_model(model)
    if isinstance(row, Row):
        if sigma != "global" or any(option is not None for option in (r, h, include, exclude)):
            raise EAICError("A row carries its own rule. Give prune either a row, or r= or h= with their options.")
        return _by_row(model, row)
    if row is not None or (r is None and h is None):
        raise EAICError(
            f"prune needs a row of a sweep, such as sweep.safe, or r= or h= by name, but got {type(row).__name__}."
        )
    tensors = named_tensors(model, include, exclude)
    counts = count_tensors(tensors, make_grid(r, h, sigma).single("prune"))
    return _pruned(model, Rule(tensors.positions, [array.shape for array in tensors.arrays], counts.tensor_h, None))[0]
