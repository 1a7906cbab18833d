"""Objects that say which of their leaves are parameters, wherever they lie in a tree."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.model import Model
from eaic_jax.tensors.chosen import KNOWN_COLLECTIONS, STATE

TIED = "tied to another parameter"


def is_nnx(node: Any, kind: str) -> bool:
    nnx = sys.modules.get("flax.nnx")  # An NNX object can only exist once that is imported.
    return nnx is not None and isinstance(node, getattr(nnx, kind))


def is_linen_variables(node: Any) -> bool:
    """A "params" collection, beside others and perhaps a step number."""
    if not isinstance(node, Mapping) or not isinstance(node.get("params"), Mapping):
        return False
    known = any(name in node for name in KNOWN_COLLECTIONS)
    return known or all(isinstance(value, Mapping | int | str) for value in node.values())


def _is_train_state(node: Any) -> bool:
    return isinstance(node, Model) or (hasattr(node, "opt_state") and hasattr(node, "params"))


def split(source: Any) -> tuple[Any, Any]:
    """The tree that holds the parameters, and what lies beside it. This keeps their names short."""
    if isinstance(source, Model):
        return source.params, None
    if is_nnx(source, "Module"):
        nnx = sys.modules["flax.nnx"]
        return nnx.state(source, nnx.Param, ...)
    if is_linen_variables(source):
        return source["params"], {name: tree for name, tree in source.items() if name != "params"}
    if _is_train_state(source):
        inner, beside = split(source.params)
        return inner, {"params": beside, "opt_state": source.opt_state}
    return source, None


_ARRAYS = {np.ndarray, float}


def _is_holder(node: Any) -> bool:
    if type(node) in _ARRAYS:
        return False
    if isinstance(node, jax.Array):
        _ARRAYS.add(type(node))  # That check is slow, and a tree may have thousands of leaves.
        return False
    return is_nnx(node, "Variable") or is_nnx(node, "Module") or is_linen_variables(node) or _is_train_state(node)


def reasons(tree: Any, seen: set[int] | None = None) -> list[str | None]:
    """For each leaf, why it isn't a parameter according to the object that holds it, or None."""
    seen, found = set() if seen is None else seen, []
    for node in jax.tree.leaves(tree, _is_holder):
        if type(node) in _ARRAYS or not _is_holder(node):
            found.append(None)
        elif is_nnx(node, "Variable"):
            reason = STATE if not is_nnx(node, "Param") else TIED if id(node) in seen else None
            seen.add(id(node))
            found += [reason] * len(jax.tree.leaves(node))
        elif jax.tree_util.all_leaves([node]):
            raise EAICError(f"A {type(node).__name__} in this tree is not a pytree. Pass it, or its parameters, alone.")
        elif is_nnx(node, "Module"):
            for leaf in jax.tree.leaves(node, lambda leaf: is_nnx(leaf, "Variable")):
                found += reasons(leaf, seen) if is_nnx(leaf, "Variable") else [STATE]
        else:
            for (key,), child in jax.tree.leaves_with_path(node, lambda child, node=node: child is not node):
                wanted = jax.tree_util.keystr((key,), simple=True) == "params"
                found += reasons(child, seen) if wanted else [STATE] * len(jax.tree.leaves(child))
    return found
