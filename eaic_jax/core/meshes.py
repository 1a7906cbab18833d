"""Arrays that lie on a mesh of devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from eaic_jax.core.keys import as_plain, from_plain, is_key
from eaic_jax.core.processes import spans_processes, talking


def is_on_mesh(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and isinstance(leaf.sharding, NamedSharding)


def are_shared(arrays: Sequence[Any]) -> bool:
    """Whether other processes hold some of them."""
    return jax.process_count() > 1 and any(is_on_mesh(array) and spans_processes(array.sharding) for array in arrays)


def mesh_of(tree: Any) -> Mesh | None:
    """That of a tree's largest spread of arrays, with axes that the compiler manages."""
    meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(tree) if is_on_mesh(leaf)]
    if not meshes:
        return None
    mesh = max(meshes, key=lambda mesh: mesh.size)
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def to_host(array: Any) -> np.ndarray:
    """All of an array, which every process must ask for if they share it."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)
    with talking():
        return np.asarray(jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec())))  # pyright: ignore


def put(leaf: Any, sharding: Any) -> jax.Array:
    """`device_put`, without its check that every process gives the same values, which would send them all."""
    if is_key(leaf) and not sharding.is_fully_addressable:
        with jax.set_mesh(None):
            return from_plain(put(as_plain(leaf), sharding), leaf)
    if sharding.is_fully_addressable or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
        return jax.device_put(leaf, sharding)
    values = np.asarray(leaf)
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def on_mesh(leaf: Any, mesh: Mesh) -> jax.Array:
    """Split as it is if it lies on such a mesh, which copies nothing, and otherwise replicated."""
    alike = is_on_mesh(leaf) and leaf.sharding.mesh.shape == mesh.shape
    return put(leaf, NamedSharding(mesh, leaf.sharding.spec if alike else PartitionSpec()))


def local(leaf: Any) -> Any:
    """An array that is tied to no device: in NumPy, unless it holds random keys."""
    if not is_key(leaf):
        return to_host(leaf)
    with jax.set_mesh(None):
        return from_plain(jax.device_put(to_host(as_plain(leaf))), leaf)
