"""Pytrees and Flax objects as lists of named tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.model import Model
from eaic_jax.tensors import holders
from eaic_jax.tensors.chosen import NOT_FLOAT, NOT_SELECTED, STATE, Leaves
from eaic_jax.tensors.selection import Patterns, select


def _name(path: Sequence[Any]) -> str:
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # Flax's box around an array.
        path = path[:-1]
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".") or "params"


def leaf_names(tree: Any) -> list[str]:
    """Dotted names, in the order of `jax.tree.leaves`."""
    return [_name(path) for path, _ in jax.tree.leaves_with_path(tree)]


@functools.cache
def _is_float_type(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize <= 8


def is_parameter(leaf: Any) -> bool:
    """Whether a leaf holds real floats. Integers, booleans and random keys are never parameters."""
    dtype = getattr(leaf, "dtype", None)
    return _is_float_type(dtype) if isinstance(dtype, np.dtype) else isinstance(leaf, float)


def _not_floats(name: str, leaf: Any) -> str:
    """The reason to pass over a leaf. An array that may hold parameters is refused instead."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | complex):
        dtype = getattr(leaf, "dtype", np.dtype(complex))
        if jnp.issubdtype(dtype, jnp.inexact) or getattr(dtype, "kind", None) in ("O", "V"):
            raise EAICError(f"{name!r} holds {dtype} values. Parameters must be real floats of 64 bits or fewer.")
    elif hasattr(leaf, "shape"):
        raise EAICError(f"{name!r} is a {type(leaf).__name__}. Convert it to a NumPy or JAX array.")
    return NOT_FLOAT


def names_at(structure: Any, positions: Sequence[int]) -> list[str]:
    names = leaf_names(structure.unflatten(range(structure.num_leaves)))
    return [names[position] for position in positions]


def named_tensors(source: Any, include: Patterns = None, exclude: Patterns = None) -> Leaves:
    tree, beside = holders.split(source)
    leaves, structure = jax.tree.flatten(tree)
    reasons = [None] * len(leaves) if isinstance(source, Model) else holders.reasons(tree)
    positions = [position for position, leaf in enumerate(leaves) if not reasons[position] and is_parameter(leaf)]
    excluded = dict.fromkeys(leaf_names(beside), STATE)
    if len(positions) < len(leaves):
        for name, leaf, reason in zip(leaf_names(tree), leaves, reasons, strict=True):
            if reason or not is_parameter(leaf):
                excluded[name] = reason or _not_floats(name, leaf)
    if not any(getattr(leaves[position], "size", 1) for position in positions):
        raise EAICError(
            f"This {type(source).__name__} is empty: it has no floating-point parameters. "
            "Give a pytree of float arrays, an NNX module, Linen variables or a Model."
        )
    if include is not None or exclude is not None:
        names = names_at(structure, positions)
        chosen = select(names, include, exclude)
        excluded |= {name: NOT_SELECTED for name, kept in zip(names, chosen, strict=True) if not kept}
        positions = [position for position, kept in zip(positions, chosen, strict=True) if kept]
        if not any(getattr(leaves[position], "size", 1) for position in positions):
            raise EAICError(f"include={include!r} and exclude={exclude!r} leave no parameters. Widen them.")
    always = 0
    if include is None and isinstance(source, Model) and source.forward.always_counted:
        named = dict(zip(names_at(structure, positions), positions, strict=True))
        fixed = {name: named.pop(name) for name in source.forward.always_counted if name in named}
        positions, always = list(named.values()), sum(np.size(leaves[position]) for position in fixed.values())
        excluded |= dict.fromkeys(fixed, "counted at every threshold, and left out of sigma")
    arrays = [np.asarray(a) if isinstance(a := leaves[position], float) else a for position in positions]
    make_names = functools.partial(names_at, structure, positions)
    return Leaves(arrays, make_names, excluded, positions, structure, always=always)
