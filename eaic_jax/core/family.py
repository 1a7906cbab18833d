"""What the library needs to know about a likelihood."""

import copy
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.errors import EAICError, one_of


class Family:
    """A distribution of the response y, given the model's output eta.

    A subclass defines `log_density`, and a weight then multiplies it:

        class Cauchy(eaic.Family):
            def log_density(self, y, eta):
                return -jnp.log(jnp.pi * (1 + (y - eta) ** 2))

    Or it defines the two parts `loss` and `constant`, which also allows an estimated dispersion phi. With
    `a = dispersion_power` and a weight w, the log-density is then `constant - w loss / phi - a log(phi / w)`.
    """

    discrete: bool = False
    """Whether the likelihood is a probability rather than a density. The two can't be compared."""
    vector_output: bool = False
    """Whether eta has one more axis than y, such as logits, or a mean and a log-scale."""
    labels: bool = False
    """Whether y is a position on that axis."""
    bounded: bool = False
    """Whether `loss` is never negative, so that part of the data can rule a threshold out."""
    dispersion_power: float = 0.0
    """0 for no dispersion, 1/2 for a variance, 1 for a scale."""
    support: str = "finite numbers in its support"
    """The values that y may take, for error messages."""
    metric: str | None = None
    """What `measure` gives: "accuracy" or "mse"."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def label(self) -> str:
        """The name, with any options that aren't the default."""
        return self.name

    @property
    def coupled(self) -> bool:
        """Whether `loss` itself depends on an estimated dispersion, which `with_dispersion` sets."""
        return False

    @property
    def dispersions(self) -> int:
        """How many dispersions are estimated, and so count toward k and k_eff."""
        return int(self.dispersion_power > 0 or self.coupled)

    @property
    def has_remainder(self) -> bool:
        return type(self).remainder is not Family.remainder

    def log_density(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        """The log-density of each observation, with every constant, at weight and dispersion 1."""
        return self.constant(y) - self.loss(y, eta)

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        """The part of minus the log-density that depends on eta: half the unit deviance, if there is one."""
        return -self.log_density(y, eta)

    def constant(self, y: jax.Array) -> jax.Array:
        """The part of the log-density that doesn't depend on eta."""
        return jnp.zeros_like(y)

    def unit(self, y: jax.Array) -> jax.Array:
        """The scale of `loss` at y: a mean that is off by a small share e costs `unit * e ** 2 / 2`."""
        return y**2

    def remainder(self, precision: jax.Array) -> jax.Array:
        """What the form above leaves out of the log-density, as a function of `w * unit(y) / phi`."""
        return jnp.zeros_like(precision)

    def is_atom(self, y: Any) -> Any:
        """Which responses have a probability though the rest have a density. Only `loss / phi` counts for them."""
        return y != y

    def with_dispersion(self, dispersion: Any) -> "Family":
        """A coupled family at a known dispersion."""
        raise NotImplementedError

    def first_dispersion(self, y: jax.Array, eta: jax.Array, weights: jax.Array) -> jax.Array:
        """For a coupled family, a guess to start from. It is not positive if 0 is the best."""
        raise NotImplementedError

    def in_support(self, y: np.ndarray) -> np.ndarray:
        """Which of these finite responses are possible."""
        return np.ones(y.shape, bool)

    def mean(self, eta: jax.Array) -> jax.Array:
        """The expected response, or the class probabilities."""
        return eta

    def link(self, mean: jax.Array) -> jax.Array:
        """The inverse of `mean`."""
        return mean

    def measure(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        """Each observation's part in `metric`."""
        return (y - self.mean(eta)) ** 2

    def with_trials(self, trials: jax.Array | np.ndarray) -> "Family":
        """This family for responses that count successes out of `trials`."""
        raise EAICError(f"The {self.name} family has no trials. Drop trials=, or use family='binomial'.")


FAMILIES: dict[str, Family] = {}
"""By name. `likelihood.families` adds the built-in ones."""


def as_family(family: str | Family) -> Family:
    if isinstance(family, str):
        return FAMILIES[one_of("family", family.lower().replace("-", "_").replace(" ", "_"), FAMILIES)]
    if not isinstance(family, Family):
        raise EAICError(
            f"family={family!r} is not a family. Give one of {', '.join(map(repr, FAMILIES))}, "
            "or an instance of your own subclass of eaic.Family."
        )
    if type(family).log_density is Family.log_density and type(family).loss is Family.loss:
        raise EAICError(f"The {family.name} family has no likelihood. Define log_density(self, y, eta).")
    if not isinstance(family, Hashable):
        raise EAICError(f"The {family.name} family must be hashable. Use @dataclass(frozen=True).")
    return copy.copy(family)  # Compiled programs are kept by family, so a later change must not reach it.
