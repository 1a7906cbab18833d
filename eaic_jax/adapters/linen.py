"""Flax Linen modules as Models."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.core
import jax
from flax import linen

from eaic_jax.adapters.calling import Call, as_call, surroundings
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family, as_family
from eaic_jax.core.model import Forward, Model
from eaic_jax.tensors.named import named_tensors


@dataclasses.dataclass(frozen=True, eq=False)
class _LinenForward(Forward):
    module: linen.Module
    call: Call
    surroundings: Any
    kind = "linen"

    def __call__(self, params: Any, state: Any, x: Any, key: jax.Array, train: bool) -> tuple[Any, Any]:
        rngs = {"params": jax.random.fold_in(key, 0), "dropout": key}  # Linen draws other streams from "params".
        output, after = self.module.apply(
            self.restore(params, state), rngs=rngs, method=lambda net: self.call(net, x, train), mutable=list(state)
        )
        return output, flax.core.unfreeze(after) if train else state

    def restore(self, params: Any, state: Any) -> Any:
        return {"params": params, **state}


def _is_sown(node: Any) -> bool:
    return type(node) is tuple


def from_linen(
    module: linen.Module, variables: Mapping[str, Any], family: str | Family, *, call: Call | None = None
) -> Model:
    """A Linen module and its variables as a Model.

    Args:
        module: The unbound module.
        variables: As from `module.init`. The "params" collection holds the parameters.
        family: A name such as "gaussian", "categorical" or "gamma", or a `Family`, as from `make_family`.
        call: `call(net, x, train)`, as for `from_nnx`. `net` is the module, bound to the variables.
    """
    if not isinstance(module, linen.Module):
        raise EAICError(
            f"from_linen needs a linen.Module, but got a {type(module).__name__}. See from_nnx and from_function."
        )
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise EAICError("variables has no 'params' collection. Give what module.init returns, or {'params': params}.")
    collections = flax.core.unfreeze(dict(variables))
    params = collections.pop("params")
    named_tensors(params)  # Refuses a module with no parameters.
    # What `init` sowed would grow with every call.
    state = {
        name: tree for name, tree in collections.items() if not any(map(_is_sown, jax.tree.leaves(tree, _is_sown)))
    }
    return Model(
        params,
        state,
        _LinenForward(module, as_call(call), surroundings((call, type(module).__call__))),
        as_family(family),
    )
