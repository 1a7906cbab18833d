"""Setting the parameters at or below a threshold to zero, with the counter's exact comparison."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.meshes import to_host
from eaic_jax.counting.bits import magnitude_bits
from eaic_jax.counting.limits import limit_bits
from eaic_jax.likelihood.evaluation import Variants

Measures = dict[int, Any]
"""For each pruned leaf's position, what is compared with its limit. None stands for the leaf itself."""


def keeps(leaves: Sequence[Any], measures: Measures, limits: jax.Array) -> dict[int, jax.Array]:
    masks = {}
    for column, position in enumerate(sorted(measures)):
        measure = leaves[position] if measures[position] is None else measures[position]
        masks[position] = (measure if measure.dtype == jnp.int32 else magnitude_bits(measure)) > limits[column]
    return masks


def masked(params: Any, measures: Measures, limits: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(params)
    for position, keep in keeps(leaves, measures, limits).items():
        leaves[position] = jnp.where(keep, leaves[position], jnp.zeros_like(leaves[position]))
    return structure.unflatten(leaves)


def make_variants(positions: Sequence[int], arrays: Sequence[Any], own: bool, thresholds: np.ndarray) -> Variants:
    """A variant for each column of `thresholds`, which has a row for each array.

    The arrays are the leaves at those positions if `own`, and otherwise their importances.
    """
    measures, limits = {}, []
    for position, array, row in zip(positions, arrays, thresholds, strict=True):
        if array.dtype == np.float64:
            # The model may run without 64-bit types, so compare ranks among the thresholds instead.
            ascending = np.sort(row)
            measures[position] = np.asarray(np.searchsorted(ascending, np.abs(to_host(array))), np.int32)
            limits.append(np.searchsorted(ascending, row))
        else:
            measures[position] = None if own else array
            limits.append(limit_bits(row, array.dtype))
    return Variants(masked, measures, np.array(limits, np.int32).T)
