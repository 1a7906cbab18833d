"""Plain functions as Models."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from eaic_jax.adapters.calling import keywords, mode_flags, surroundings
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family, as_family
from eaic_jax.core.model import Forward, Model
from eaic_jax.tensors import holders
from eaic_jax.tensors.chosen import KNOWN_COLLECTIONS
from eaic_jax.tensors.named import is_parameter, named_tensors


@dataclasses.dataclass(frozen=True, eq=False)
class _FunctionForward(Forward):
    """Leaves that aren't parameters are kept apart, arrays in the state and the rest here, by position."""

    apply: Callable[..., Any]
    structure: Any
    constants: dict[int, Any]
    surroundings: Any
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
        family: A name such as "gaussian", "categorical" or "gamma", or a `Family`, as from `make_family`.
    """
    if not callable(apply):
        raise EAICError(f"apply must be a function of (params, x), but is a {type(apply).__name__}.")
    named_tensors(params)  # Refuses a tree with no parameters.
    leaves, structure = jax.tree.flatten(params)
    reasons = holders.reasons(params)
    if holders.TIED in reasons:
        raise EAICError("params holds tied NNX parameters, which a pytree would untie. Use from_nnx.")
    beside = holders.split(params)[1] if holders.is_linen_variables(params) else {}
    for name, tree in beside.items():
        if name not in KNOWN_COLLECTIONS and any(map(is_parameter, jax.tree.leaves(tree))):
            raise EAICError(
                f"{name!r} lies beside 'params', so it may be state or more parameters. "
                "For Linen variables use from_linen; otherwise rename the key 'params'."
            )
    kept, state, constants = [None] * len(leaves), {}, {}
    for position, leaf in enumerate(leaves):
        if is_parameter(leaf) and not reasons[position]:
            kept[position] = leaf
        else:
            (state if isinstance(leaf, jax.Array | np.ndarray) else constants)[position] = leaf
    return Model(
        structure.unflatten(kept),
        state,
        _FunctionForward(apply, structure, constants, surroundings(apply)),
        as_family(family),
    )
