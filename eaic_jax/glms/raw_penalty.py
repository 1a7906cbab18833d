"""The penalty of a GLM that was fitted with `standardize=False`."""

import dataclasses
from typing import Any

import jax
import optax

from eaic_jax.core.penalty import Penalty


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OnRawSlopes:
    """A penalty on the slopes of the columns as given. A Model holds those of the standardized columns."""

    penalty: Penalty
    scale: Any

    def _times(self, params: Any, power: int) -> Any:
        return params | {"slopes": (params["slopes"].T * self.scale**power).T}

    def value(self, params: Any) -> jax.Array:
        return self.penalty.value(self._times(params, -1))

    def wrap(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        inner = self.penalty.wrap(optimizer)

        def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
            moves, state = inner.update(self._times(updates, 1), state, self._times(params, -1))
            return self._times(moves, 1), state

        return optax.GradientTransformationExtraArgs(inner.init, update)

    def __repr__(self) -> str:
        return f"{self.penalty} on the raw slopes"
