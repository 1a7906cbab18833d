"""Flax NNX modules as Models."""

import dataclasses
import itertools
from typing import Any

import jax
from flax import nnx

from eaic_jax.adapters.calling import Call, as_call, surroundings
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family, as_family
from eaic_jax.core.keys import is_key
from eaic_jax.core.model import Forward, Model
from eaic_jax.tensors.named import named_tensors


@dataclasses.dataclass(frozen=True, eq=False)
class _NnxForward(Forward):
    """Builds a fresh module for each call, so the user's own is never touched and ties survive."""

    graph: Any
    structures: tuple[Any, Any, Any]
    """Of the parameters, the random streams and the other variables. The Model holds them as plain dicts."""
    call: Call
    surroundings: Any
    kind = "nnx"

    def _module(self, params: Any, state: Any, train: bool) -> Any:
        parts = zip(self.structures, (params, state["rngs"], state["variables"]), strict=True)
        net = nnx.merge(self.graph, *(structure.unflatten(jax.tree.leaves(tree)) for structure, tree in parts))
        net.train() if train else net.eval()
        return net

    def __call__(self, params: Any, state: Any, x: Any, key: jax.Array, train: bool) -> tuple[Any, Any]:
        streams = itertools.count()

        def reseed(leaf: Any) -> Any:
            if not is_key(leaf):
                return leaf
            fresh = jax.random.fold_in(key, next(streams))
            return jax.random.split(fresh, leaf.shape) if leaf.shape else fresh

        net = self._module(params, state | {"rngs": jax.tree.map(reseed, state["rngs"])}, train)
        output = self.call(net, x, train)
        if not train:
            return output, state
        # Picked out by path, since a module may have sown new variables.
        after = dict(jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(net))))
        return output, state | {"variables": jax.tree.map_with_path(lambda path, _: after[path], state["variables"])}

    def restore(self, params: Any, state: Any) -> Any:
        return self._module(*jax.tree.map(jax.numpy.asarray, (params, state)), train=False)


def from_nnx(net: nnx.Module, family: str | Family, *, call: Call | None = None) -> Model:
    """A snapshot of an NNX module as a Model. The module itself is never changed.

    Args:
        net: Its `nnx.Param`s are the parameters, and tied ones count once.
        family: A name such as "gaussian", "categorical" or "gamma", or a `Family`, as from `make_family`.
        call: `call(net, x, train)`, which gives the linear predictor or the logits. By default that is `net(x)`,
            with a `train`, `training`, `is_training`, `deterministic` or `use_running_average` flag if it has one.
    """
    if not isinstance(net, nnx.Module):
        raise EAICError(
            f"from_nnx needs an nnx.Module, but got a {type(net).__name__}. See from_linen and from_function."
        )
    graph, *states = nnx.split(net, nnx.Param, nnx.RngState, ...)
    params, rngs, variables = map(nnx.to_pure_dict, states)
    named_tensors(params or net)  # Refuses a module with no parameters.
    forward = _NnxForward(
        graph, tuple(map(jax.tree.structure, states)), as_call(call), surroundings((call, type(net).__call__))
    )
    return Model(params, {"rngs": rngs, "variables": variables}, forward, as_family(family))
