"""Arrays that lie on a mesh of devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from eaic_jax.core.processes import talking


def is_on_mesh(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and isinstance(leaf.sharding, NamedSharding)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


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
            return jax.random.wrap_key_data(put(jax.random.key_data(leaf), sharding), impl=jax.random.key_impl(leaf))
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
        data = to_host(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(jax.device_put(data), impl=jax.random.key_impl(leaf))
