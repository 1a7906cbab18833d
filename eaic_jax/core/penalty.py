"""What the trainer needs to know about a penalty."""

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax

if TYPE_CHECKING:
    import optax


@runtime_checkable
class Penalty(Protocol):
    """A term of the training objective. It is a pytree whose leaves are its strengths."""

    def value(self, params: Any) -> jax.Array:
        """The term's value."""
        ...

    def wrap(self, optimizer: "optax.GradientTransformation") -> "optax.GradientTransformationExtraArgs":
        """An optimizer that, given the gradient of a loss, minimizes that loss plus this term."""
        ...
