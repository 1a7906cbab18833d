"""What a sweep thresholds, and the grid that it uses when given none."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError
from eaic_jax.core.meshes import is_on_mesh, put
from eaic_jax.core.model import Model
from eaic_jax.counting.counts import count_tensors
from eaic_jax.counting.grid import DEFAULT_R, Grid
from eaic_jax.tensors.chosen import Leaves
from eaic_jax.tensors.named import is_parameter

Importance = Callable[[Model, Data], Any]
DEFAULT_POINTS = 30
_CANDIDATES = np.array([0, *(float(f"{r:.3g}") for r in np.logspace(-8, 6, 14 * 64 + 1))])


def signed_importance(importance: Importance, model: Model, data: Data, tensors: Leaves) -> Leaves:
    """A user's measure of the chosen tensors, with the parameters' signs, and 0 where they are already 0.

    The signs only affect sigma. With them, an importance of `abs(theta)` gives the ordinary sweep for any r.
    """
    if not callable(importance):
        raise EAICError(f"importance must be a function of (model, data), but is a {type(importance).__name__}.")
    leaves, structure = jax.tree.flatten(importance(model, data))
    if structure != tensors.structure:
        raise EAICError("importance must return a pytree like model.params. Build it with jax.tree.map.")
    signed = []
    for name, position, theta in zip(tensors.names, tensors.positions, tensors.arrays, strict=True):
        value = leaves[position] if is_parameter(leaves[position]) else np.asarray(leaves[position], np.float64)
        if np.shape(value) != theta.shape:
            raise EAICError(f"The importance of {name!r} has shape {np.shape(value)}, but needs {theta.shape}.")
        value = put(value, theta.sharding) if is_on_mesh(theta) else value
        xp: Any = jnp if isinstance(value, jax.Array) else np
        if xp.any(value < 0):
            raise EAICError(f"The importance of {name!r} is negative in places. Return its absolute value.")
        signed.append(xp.where(xp.asarray(theta == 0), value - value, xp.where(xp.asarray(theta < 0), -value, value)))
    return dataclasses.replace(tensors, arrays=signed)


def default_grid(tensors: Leaves, per_tensor: bool, what: str) -> Grid:
    """Values of r from 0 to the empty model, the paper's 0.1 among them, in even steps of what they remove.

    Three quarters of the steps follow the share removed. The rest follow its logarithm, to resolve the few
    large weights that a very sparse model may be able to do with.
    """
    k_eff = count_tensors(tensors, Grid(_CANDIDATES, True, per_tensor), what).k_eff - tensors.always
    most = max(int(k_eff[0]), 1)
    removed = 0.75 * (1 - k_eff / most) + 0.25 * (1 - np.log1p(k_eff) / np.log1p(most))
    chosen = _CANDIDATES[np.searchsorted(removed, np.linspace(0, 1, DEFAULT_POINTS + 1) * removed[-1])]
    return Grid(np.union1d(chosen, [0, DEFAULT_R]), True, per_tensor)
