"""The one kind of model that every verb takes."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from eaic_jax.core.errors import EAICError, one_of
from eaic_jax.core.family import Family, as_family
from eaic_jax.core.penalty import Penalty


class Stated(NamedTuple):
    """What a fit knows about itself that its arrays don't show. Neither size includes a dispersion."""

    k: int
    df: float
    flag: str | None


class Forward(ABC):
    """A model's function, without its arrays.

    Forwards compare by value, so that models of one architecture share compiled programs. Their fields are
    users' objects, which needn't be hashable.
    """

    kind: str
    always_counted: tuple[str, ...] = ()
    """Parameters that no threshold applies to, unless `include` asks for them."""
    is_linear: bool = False

    @abstractmethod
    def __call__(self, params: Any, state: Any, x: Any, key: jax.Array, train: bool) -> tuple[Any, Any]:
        """The output for a batch, and the state after it."""

    @abstractmethod
    def restore(self, params: Any, state: Any) -> Any:
        """The object that the adapter was given, holding these arrays."""

    def stated(self, state: Any) -> Stated | None:
        return None

    def running_outputs(self, params: Any, state: Any, x: Any, order: jax.Array) -> jax.Array:
        """For a linear model: a row of outputs with no slopes, and one more as each is put back in this order."""
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(type(self))

    def __eq__(self, other: object) -> bool:
        try:
            return self is other or (type(self) is type(other) and vars(self) == vars(other))
        except (TypeError, ValueError):  # A field holds arrays, which have no one truth value.
            return False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Parameters, a forward function and a likelihood family, as one immutable pytree.

    Make one with `from_nnx`, `from_linen` or `from_function`.
    """

    params: Any
    state: Any
    """Arrays that are not parameters, such as BatchNorm statistics."""
    forward: Forward = dataclasses.field(metadata={"static": True})
    family: Family = dataclasses.field(metadata={"static": True})
    penalty: Penalty | None = None
    """What `train` fitted it under."""
    diverged: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def has_float64_params(self) -> bool:
        """Whether every array of parameters is float64. Python floats follow the arrays."""
        dtypes = {leaf.dtype for leaf in jax.tree.leaves(self.params) if hasattr(leaf, "dtype")}
        return dtypes <= {np.dtype(np.float64)}

    @property
    def is_float64(self) -> bool:
        """Whether the forward runs with JAX's 64-bit types on."""
        return bool(jax.enable_x64.value) or self.has_float64_params

    def replace(self, **changes: Any) -> "Model":
        """A copy with other fields, such as `params=`."""
        for name in changes:
            one_of("The field", name, vars(self))
        if "family" in changes:
            changes["family"] = as_family(changes["family"])
        return dataclasses.replace(self, **changes)

    def predict(self, x: Any) -> Any:
        """The linear predictor or logits for a batch, in evaluation mode. A GLM's is a float64 NumPy array."""
        widened = self.forward.is_linear and not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((self, x)))
        with jax.default_matmul_precision("highest"), jax.enable_x64(widened or jax.enable_x64.value):
            output = self.forward(self.params, self.state, x, jax.random.key(0), False)[0]
            return np.asarray(output) if widened else output

    def to_nnx(self) -> Any:
        """A new NNX module with these parameters and statistics, in evaluation mode."""
        return self._restore("nnx")

    def to_variables(self) -> Any:
        """The Linen variables, for `module.apply`."""
        return self._restore("linen")

    def _restore(self, kind: str) -> Any:
        if self.forward.kind != kind:
            maker = "glm" if self.forward.is_linear else f"from_{self.forward.kind}"
            raise EAICError(f"This model came from {maker}, not from_{kind}. Its arrays are in .params.")
        return self.forward.restore(self.params, self.state)

    def __repr__(self) -> str:
        size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(self.params))
        parts = [self.forward.kind, f"{size:,} parameters", self.family.label]
        parts += [str(self.penalty)] * (self.penalty is not None) + ["diverged"] * self.diverged
        return f"Model({', '.join(parts)})"


def as_model(model: Any) -> Model:
    """Refuse anything that isn't a usable Model."""
    if not isinstance(model, Model):
        fix = "Wrap it with eaic.from_nnx, eaic.from_linen or eaic.from_function."
        fix = "For a path, give its .best." if hasattr(model, "strengths") else fix
        raise EAICError(
            f"Expected a Model, but got a {type(model).__name__}. "
            + ("Give its .model and its .data." if isinstance(getattr(model, "model", None), Model) else fix)
        )
    if model.diverged:
        raise EAICError("This model diverged in training. Train it again with a lower learning rate.")
    return model
