"""What makes each member of a run the one that a checkpoint holds."""

import functools
import hashlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.data import Data
from eaic_jax.core.errors import running_users_code
from eaic_jax.core.keys import as_plain
from eaic_jax.core.meshes import to_host
from eaic_jax.core.observations import Observations
from eaic_jax.core.placement import Placement
from eaic_jax.fitting import steps
from eaic_jax.fitting.members import Entry
from eaic_jax.fitting.steps import Member, Recipe

_PART_BYTES = 2**26


def digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()


def of_data(data: Data) -> list[str]:
    """Every value, and for data in memory their order. A shuffle may change a loader's padding, and so its x."""
    seen, shapes = Observations(), set()
    for batch in data.batches():
        shapes.add(tuple(leaf.shape[1:] for leaf in jax.tree.leaves(batch.x)))
        size = max(_PART_BYTES * batch.rows // batch.nbytes, 1)
        for start in range(0, batch.rows, size):
            if (part := batch.take(slice(start, start + size))).weights.any():
                seen = seen.including(part, sampled=False)
    found = [seen.n, seen.rows, seen.response, seen.weights, seen.trials, *[seen.inputs] * (len(shapes) == 1)]
    return list(map(str, found + [seen.input_order] * bool(data.in_memory)))


@functools.partial(jax.jit, static_argnums=0)
def _start(recipe: Recipe, member: Member) -> jax.Array:
    """One number that any change to a first array moves, however small that array, but that rounding hardly does."""

    def of_leaf(place: int, leaf: jax.Array) -> jax.Array:
        leaf = jnp.nan_to_num(as_plain(leaf).astype("f"), posinf=1, neginf=-1)
        top = jnp.abs(leaf).max(initial=1e-30)
        phases = sum(jax.lax.broadcasted_iota("f", leaf.shape, axis) * (axis + 1.25) for axis in range(leaf.ndim))
        along = (leaf / top * jnp.cos(phases % 7)).sum() / np.sqrt(max(leaf.size, 1))
        return jnp.sin(jnp.log(top) + place) + along

    return sum(map(of_leaf, range(10**9), jax.tree.leaves(steps.start(recipe, False, member))), jnp.zeros(()))


def of_members(
    entries: Mapping[str, Entry], keys: Mapping[str, tuple[Recipe, Any]], example: Batch, placement: Placement
) -> dict[str, dict[str, Any]]:
    # The program's text is stable only for one set of libraries and devices.
    versions = [f"{name} {version(name)}" for name in ("eaic-jax", "jax", "flax", "optax")]
    setting = ", ".join([*versions, placement.devices[0].platform, str(placement.mesh and dict(placement.mesh.shape))])
    programs, described = {}, {}
    with running_users_code("A training step"):
        for name, entry in entries.items():
            recipe, member = keys[name][0], entry.member()
            if keys[name] not in programs:
                shapes = steps.start.eval_shape(recipe, False, member)
                shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
                text = steps.step.lower(recipe, shapes, example, 1.0).as_text()
                programs[keys[name]] = {
                    "the shape of the model or the optimizer": [list(each.shape) for each in jax.tree.leaves(shapes)],
                    f"the model or the optimizer under {setting}": digest(text.encode()),
                }
            described[name] = {
                "the penalty": [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(entry.model.penalty)],
                **programs[keys[name]],
                "the first state of the model or the optimizer": float(to_host(_start(recipe, member))),
            }
    return described
