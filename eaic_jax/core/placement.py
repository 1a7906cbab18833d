"""Where a model's work runs.

If any array lies on a mesh, each job is one program across that mesh, and rows are split along the axes that no
parameter uses. Otherwise jobs are dealt out to lanes, each a device with its own copy of the model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from eaic_jax.core import meshes
from eaic_jax.core.data import Data
from eaic_jax.core.devices import default_device
from eaic_jax.core.errors import EAICError
from eaic_jax.core.model import Model
from eaic_jax.core.processes import require_agreement, spans_processes, talking
from eaic_jax.core.threads import cores

_DIFFERENT_DATA = (
    "The processes were given different data, or rows in a different order. Give each the same arrays, or "
    "join their parts into one with jax.make_array_from_process_local_data."
)


def _lanes(arrays: list[jax.Array]) -> list[Any]:
    """Arrays that were put on a device stay there. Any others may be copied to the rest of its kind."""
    if len(held := {device for array in arrays if array.committed for device in array.devices()}) > 1:
        raise EAICError(
            "The model's arrays lie on different devices. Put them on one, or on a mesh with NamedSharding."
        )
    if held:
        return list(held)
    first = next(iter(arrays[0].devices())) if arrays else default_device()
    return [first, *(device for device in jax.local_devices(backend=first.platform) if device != first)]


class Placement:
    def __init__(self, model: Model, data: Data) -> None:
        arrays = [leaf for leaf in jax.tree.leaves((model.params, model.state)) if isinstance(leaf, jax.Array)]
        self.mesh, self.float64 = meshes.mesh_of(arrays) or data.mesh, model.is_float64
        self.devices = _lanes(arrays) if self.mesh is None else list(self.mesh.local_devices)
        self.on_cpu = self.devices[0].platform == "cpu"
        self.lanes = len(self.devices) if self.mesh is None else 1
        # Programs that span devices can deadlock if two threads launch them in different orders.
        self.threads = 1 if self.mesh else max(cores(), self.lanes) if self.on_cpu else 2 * self.lanes
        used = jax.tree.leaves([tuple(array.sharding.spec) for array in arrays if meshes.is_on_mesh(array)])  # pyright: ignore
        self.free_axes = tuple(name for name in self.mesh.axis_names if name not in used) if self.mesh else ()
        self.shares = math.prod(self.mesh.shape[name] for name in self.free_axes) if self.mesh else 1
        """Into how many parts the free axes split rows, or members."""
        self.shared = self.mesh is not None and spans_processes(self.sharding())
        """Whether other processes take part."""

    def sharding(self, *spec: Any) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def split(self, *rest: Any) -> NamedSharding:
        """With the first axis over the free ones."""
        return self.sharding(self.free_axes or None, *rest)

    @contextmanager
    def running(self, float64: bool = False) -> Iterator[None]:
        """JAX's settings for the model's own code, whatever mesh the caller has set."""
        with jax.enable_x64(self.float64 or float64), jax.set_mesh(self.mesh):
            if not self.shared:
                yield
                return
            with talking():
                yield

    def put(self, tree: Any, lane: int = 0, float64: bool = False) -> Any:
        with self.running(float64):
            if (mesh := self.mesh) is None:
                return jax.device_put(tree, self.devices[lane])
            return jax.tree.map(lambda leaf: meshes.on_mesh(leaf, mesh), tree)

    def placed(self, model: Model) -> Model:
        params, state = self.put((model.params, model.state))
        return model.replace(params=params, state=state)

    def put_rows(self, tree: Any, lane: int = 0, float64: bool = False) -> Any:
        if self.mesh is None or len(jax.tree.leaves(tree)[0]) % self.shares:
            return self.put(tree, lane, float64)
        with self.running(float64):
            return jax.tree.map(lambda leaf: meshes.put(leaf, self.split()), tree)

    def require_same(self, data: Data) -> None:
        """In every process, going by its latest pass."""
        if self.shared:
            require_agreement((data.observations, data.batch_count), _DIFFERENT_DATA)
