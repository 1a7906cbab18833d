"""Plain functions as Models."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from eaic_jax.adapters.calling import keywords, mode_flags
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.model import Forward, Model
from eaic_jax.likelihood.families import as_family
from eaic_jax.tensors.named import is_linen_variables, is_parameter, named_tensors


@dataclasses.dataclass(frozen=True, eq=False)
class _FunctionForward(Forward):
    """Leaves that aren't parameters are kept apart, arrays in the state and the rest here, by position."""

    apply: Callable[..., Any]
    structure: Any
    constants: dict[int, Any]
    kind = "function"

    def __call__(self, params: Any, state: Any, x: Any, key: jax.Array, train: bool) -> tuple[Any, Any]:
        extra = keywords(self.apply, mode_flags(train) | {"key": key, "rng": key})
        return self.apply(self.restore(params, state), x, **extra), state

    def restore(self, params: Any, state: Any) -> Any:
        others, leaves = self.constants | state, iter(jax.tree.leaves(params))
        return self.structure.unflatten(
            others[position] if position in others else next(leaves) for position in range(self.structure.num_leaves)
        )


def from_function(apply: Callable[..., Any], params: Any, family: str | Family) -> Model:
    """A function and its parameters as a Model.

    Args:
        apply: `apply(params, x)`, which gives the linear predictor or the logits. If it names a `train` flag
            or a `key`, it gets those too, for dropout.
        params: A pytree, whose floating-point leaves are the parameters. If all of them are float64, the model
            runs in float64.
        family: "gaussian", "binomial", "categorical", "poisson", or a `Family`.
    """
    if not callable(apply):
        raise EAICError(f"apply must be a function of (params, x), but is a {type(apply).__name__}.")
    named_tensors(params)  # Refuses a tree with no parameters.
    with_paths, structure = jax.tree.flatten_with_path(params)
    only_collection = is_linen_variables(params)
    kept, state, constants = [None] * len(with_paths), {}, {}
    for position, (path, leaf) in enumerate(with_paths):
        if is_parameter(leaf) and (not only_collection or path[0].key == "params"):
            kept[position] = leaf
        else:
            (state if isinstance(leaf, jax.Array | np.ndarray) else constants)[position] = leaf
    return Model(structure.unflatten(kept), state, _FunctionForward(apply, structure, constants), as_family(family))
