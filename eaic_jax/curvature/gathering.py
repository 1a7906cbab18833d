"""Curvature is found on one device, so a sharded model is gathered for it."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError
from eaic_jax.core.meshes import local, mesh_of, on_mesh
from eaic_jax.core.model import Model
from eaic_jax.likelihood.evaluation import Evaluator

MOST_PARAMETERS = 2**29
_GATHERED_ROWS = 2**12


def on_one_device(model: Model, data: Data) -> Evaluator:
    """Sharded data comes a few rows at a time. Every process of a job gets the same, and does all the work."""
    if (size := sum(map(np.size, jax.tree.leaves(model.params)))) > MOST_PARAMETERS:
        raise EAICError(f"Curvature takes up to {MOST_PARAMETERS:,} parameters, but this model has {size:,}.")
    if mesh := mesh_of((model.params, model.state)):
        # The axes keep their names, which the forward may use.
        alone = Mesh(np.array(mesh.local_devices[:1]).reshape([1] * len(mesh.shape)), mesh.axis_names, mesh.axis_types)
        params, state = jax.tree.map(lambda leaf: on_mesh(local(leaf), alone), (model.params, model.state))
        model = model.replace(params=params, state=state)

    def batches() -> Iterator[Data]:
        for batch in data.batches():
            for start in range(0, batch.rows, _GATHERED_ROWS):
                if (some := batch.take(slice(start, start + _GATHERED_ROWS))).weights.any():
                    yield Data(jax.tree.map(local, some.x), *some[1:])

    return Evaluator(model, Data.from_batches(batches) if data.mesh else data)
