"""The built-in families. Each writes its density once, and everything else follows by differentiation."""

import dataclasses
import math
import re
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy

from eaic_jax.core.errors import EAICError, non_negative, one_of
from eaic_jax.core.family import FAMILIES, Family, as_family
from eaic_jax.likelihood.links import LINKS
from eaic_jax.likelihood.series import LOG_2PI, saturated_poisson, saturated_tweedie, stirling_error


def _is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.floor(y))


@dataclasses.dataclass(frozen=True)
class Linked(Family):
    """A family in which a link turns eta into the mean."""

    link_name: str = "log"
    links: ClassVar[tuple[str, ...]] = ("log", "identity", "inverse", "inverse_squared")
    bounded = True
    metric = "mse"

    @property
    def name(self) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", type(self).__name__).lower()

    @property
    def label(self) -> str:
        return self.name + f" ({self.link_name} link)" * (self.link_name != self.links[0])

    def mean(self, eta: jax.Array) -> jax.Array:
        return LINKS[self.link_name].mean(eta)

    def link(self, mean: jax.Array) -> jax.Array:
        return LINKS[self.link_name].link(mean)

    def _excess(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        """log(mean / y), in terms of which large values don't cancel. Where y is 0, log(mean)."""
        return LINKS[self.link_name].log_mean(eta) - jnp.log(jnp.where(y > 0, y, 1))


@dataclasses.dataclass(frozen=True)
class Gaussian(Linked):
    """The variance is estimated, and several outputs share it."""

    link_name: str = "identity"
    links = ("identity", "log", "inverse", "inverse_squared")
    dispersion_power = 0.5

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return (y - self.mean(eta)) ** 2 / 2

    def constant(self, y: jax.Array) -> jax.Array:
        return jnp.full_like(y, -LOG_2PI / 2)


@dataclasses.dataclass(frozen=True)
class Binomial(Linked):
    link_name: str = "logit"
    trials: Any = 1
    links = ("logit", "probit", "cloglog", "log", "identity")
    discrete = True
    support = "0 or 1, or with trials= a whole number of successes up to the trials"
    metric = "accuracy"

    def _saturated(self, y: jax.Array) -> jax.Array:
        return xlogy(y, y / self.trials) + xlogy(self.trials - y, 1 - y / self.trials)

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        link = LINKS[self.link_name]
        return self._saturated(y) - y * link.log_mean(eta) - (self.trials - y) * link.log_complement(eta)

    def constant(self, y: jax.Array) -> jax.Array:
        if isinstance(self.trials, int):
            return jnp.zeros_like(y)
        ways = gammaln(self.trials + 1.0) - gammaln(y + 1) - gammaln(self.trials - y + 1)
        return self._saturated(y) + jnp.where((y == 0) | (y == self.trials), 0, ways)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return _is_count(y) & (y <= self.trials)

    def measure(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return jnp.where(eta > self.link(jnp.asarray(0.5, eta.dtype)), y, self.trials - y)

    def with_trials(self, trials: jax.Array | np.ndarray) -> Family:
        return dataclasses.replace(self, trials=trials)


@dataclasses.dataclass(frozen=True)
class Categorical(Family):
    """eta has a logit for each class along its last axis, and y is the class."""

    discrete = vector_output = labels = bounded = True
    support = "whole-number labels from 0"
    metric = "accuracy"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        shifted = eta - jax.lax.stop_gradient(eta.max(axis=-1, keepdims=True))
        chosen = jnp.take_along_axis(shifted, y[..., None].astype(jnp.int32), axis=-1, mode="clip")
        loss = jnp.log(jnp.exp(shifted).sum(axis=-1)) - chosen[..., 0]
        return jnp.where((y >= 0) & (y < eta.shape[-1]), loss, jnp.nan)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return _is_count(y)

    def mean(self, eta: jax.Array) -> jax.Array:
        return jax.nn.softmax(eta)

    def measure(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return (jnp.argmax(eta, axis=-1) == y).astype(eta.dtype)


@dataclasses.dataclass(frozen=True)
class Poisson(Linked):
    discrete = True
    support = "whole numbers that are not negative (for rates, give the counts and offset=log(exposure))"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        excess = self._excess(y, eta)
        ratio = jnp.exp(excess)
        return jnp.where(y == 0, ratio, y * (_less_one(ratio, excess) - excess))

    def constant(self, y: jax.Array) -> jax.Array:
        return saturated_poisson(y)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return _is_count(y)


def _less_one(ratio: jax.Array, x: jax.Array) -> jax.Array:
    """`expm1(x)`, given `exp(x)`. XLA's own takes three times as long on a CPU."""
    near = jnp.clip(x, -0.1, 0.1)
    series = near * jnp.polyval(jnp.array([1 / math.factorial(i) for i in range(10, 0, -1)], x.dtype), near, unroll=10)
    return jnp.where(jnp.abs(x) < 0.1, series, ratio - 1)


@dataclasses.dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """The variance is `mean + dispersion * mean ** 2`.

    The loss is measured from the saturated Poisson, which no mixture of Poissons can beat, so it is never negative.
    """

    dispersion: Any = None
    bounded = False  # Until the dispersion is known, part of the data says nothing of the whole.

    @property
    def coupled(self) -> bool:
        return self.dispersion is None

    def with_dispersion(self, dispersion: Any) -> Family:
        return dataclasses.replace(self, dispersion=dispersion)

    def first_dispersion(self, y: jax.Array, eta: jax.Array, weights: jax.Array) -> jax.Array:
        """By moments. Its sign is that of the likelihood's slope at the Poisson limit."""
        mean = self.mean(eta)
        return (weights * ((y - mean) ** 2 - y)).sum() / (weights * mean**2).sum()

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        size, count = 1 / jnp.where(self.dispersion > 0, self.dispersion, 1), jnp.where(y > 0, y, 1)
        mean = jnp.exp(LINKS[self.link_name].log_mean(eta))
        deviance = y * jnp.log1p(size * (count - mean) / (mean * (count + size)))
        deviance += size * jnp.log1p((mean - y) / (y + size))
        saturated = jnp.log1p(y / size) / 2 + stirling_error(size) - stirling_error(y + size)
        return jnp.where(self.dispersion > 0, deviance + saturated, super().loss(y, eta))


@dataclasses.dataclass(frozen=True)
class Gamma(Linked):
    dispersion_power = 0.5
    support = "positive numbers (for amounts with exact zeros, use family='tweedie')"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        excess = self._excess(y, eta)
        return _less_one(jnp.exp(-excess), -excess) + excess

    def constant(self, y: jax.Array) -> jax.Array:
        return -LOG_2PI / 2 - jnp.log(y)

    def unit(self, y: jax.Array) -> jax.Array:
        return jnp.ones_like(y)

    def remainder(self, precision: jax.Array) -> jax.Array:
        return -stirling_error(precision)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return y > 0


@dataclasses.dataclass(frozen=True)
class InverseGaussian(Linked):
    dispersion_power = 0.5
    support = "positive numbers"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return jnp.expm1(-self._excess(y, eta)) ** 2 / (2 * y)

    def constant(self, y: jax.Array) -> jax.Array:
        return -(LOG_2PI + 3 * jnp.log(y)) / 2

    def unit(self, y: jax.Array) -> jax.Array:
        return 1 / y

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return y > 0


@dataclasses.dataclass(frozen=True)
class Tweedie(Linked):
    """A compound Poisson-gamma amount, with variance `dispersion * mean ** power` and a probability of exactly 0."""

    power: float = 1.5
    dispersion_power = 0.5
    support = "numbers that are not negative"

    @property
    def label(self) -> str:
        return f"{super().label} with power {self.power:g}"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        excess, low, high = self._excess(y, eta), self.power - 1, 2 - self.power
        some = jnp.expm1(-low * jnp.where(y > 0, excess, 0)) / low + jnp.expm1(high * excess) / high
        return jnp.where(y > 0, self.unit(y) * some, jnp.exp(high * excess) / high)

    def constant(self, y: jax.Array) -> jax.Array:
        return -self.power / 2 * jnp.log(jnp.where(y > 0, y, 1))

    def unit(self, y: jax.Array) -> jax.Array:
        return y ** (2 - self.power)

    def remainder(self, precision: jax.Array) -> jax.Array:
        return saturated_tweedie(precision, self.power) - jnp.log(precision) / 2

    def is_atom(self, y: Any) -> Any:
        return y == 0

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return y >= 0


_BUILT_IN = (Gaussian, Binomial, Categorical, Poisson, NegativeBinomial, Gamma, InverseGaussian, Tweedie)
FAMILIES.update({kind().name: kind() for kind in _BUILT_IN} | {"multinomial": Categorical()})


def make_family(name: str | Family, link: str | None = None, power: float | None = None) -> Family:
    """A built-in family with a link other than its default, or a Tweedie family with another power than 1.5."""
    family: Any = as_family(name)
    if link is not None and not (link == "logit" and isinstance(family, Categorical)):
        if not isinstance(family, Linked):
            raise EAICError(f"The {family.name} family has no choice of link. Leave link= out.")
        if one_of("link", link, LINKS) not in family.links:
            raise EAICError(f"The {family.name} family takes the links {', '.join(family.links)}, but not {link}.")
        family = dataclasses.replace(family, link_name=link)
    if power is None:
        return family
    if not isinstance(family, Tweedie):
        raise EAICError(f"power= is for the tweedie family, not {family.name}.")
    if not 1 < non_negative("power", power) < 2:
        raise EAICError(
            f"power must lie strictly between 1 and 2, but is {power}. "
            "For 0, 1, 2 and 3, use the gaussian, poisson, gamma and inverse_gaussian families."
        )
    return dataclasses.replace(family, power=float(power))
