"""The built-in families, each with its canonical link."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logit, xlogy

from eaic_jax.core.family import FAMILIES, Family


def _is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.floor(y))


@dataclasses.dataclass(frozen=True)
class Gaussian(Family):
    """eta is the mean. The variance is estimated, and several outputs share it."""

    bounded = True
    dispersion_power = 0.5
    metric = "mse"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return (y - eta) ** 2 / 2

    def constant(self, y: jax.Array) -> jax.Array:
        return jnp.full_like(y, -math.log(2 * math.pi) / 2)


@dataclasses.dataclass(frozen=True)
class Binomial(Family):
    """eta is the log-odds of a success."""

    trials: Any = 1
    discrete = bounded = True
    support = "0 or 1, or with trials= a whole number of successes up to the trials"
    metric = "accuracy"

    def _saturated(self, y: jax.Array) -> jax.Array:
        return xlogy(y, y / self.trials) + xlogy(self.trials - y, 1 - y / self.trials)

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return self._saturated(y) + y * jax.nn.softplus(-eta) + (self.trials - y) * jax.nn.softplus(eta)

    def constant(self, y: jax.Array) -> jax.Array:
        ways = gammaln(self.trials + 1.0) - gammaln(y + 1) - gammaln(self.trials - y + 1)
        return self._saturated(y) + jnp.where((y == 0) | (y == self.trials), 0, ways)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return _is_count(y) & (y <= self.trials)

    def mean(self, eta: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(eta)

    def link(self, mean: jax.Array) -> jax.Array:
        return logit(mean)

    def measure(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        return jnp.where(eta > 0, y, self.trials - y)

    def with_trials(self, trials: jax.Array | np.ndarray) -> Family:
        return Binomial(trials)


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
class Poisson(Family):
    """eta is the log of the mean."""

    discrete = bounded = True
    support = "whole numbers that are not negative (for rates, give the counts and offset=log(exposure))"
    metric = "mse"

    def loss(self, y: jax.Array, eta: jax.Array) -> jax.Array:
        # In terms of log(mean / y), so that large counts don't cancel.
        excess = eta - jnp.log(jnp.maximum(y, 1))
        return jnp.where(y == 0, jnp.exp(excess), y * (jnp.expm1(excess) - excess))

    def constant(self, y: jax.Array) -> jax.Array:
        # y log y - y - log y!, whose terms cancel for large y. There Stirling's series is exact to rounding.
        large = jnp.maximum(y, 1)
        series = 1 / (12 * large) - 1 / (360 * large**3) + 1 / (1260 * large**5)
        return jnp.where(y < 50, xlogy(y, y) - y - gammaln(y + 1), -jnp.log(2 * math.pi * large) / 2 - series)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return _is_count(y)

    def mean(self, eta: jax.Array) -> jax.Array:
        return jnp.exp(eta)

    def link(self, mean: jax.Array) -> jax.Array:
        return jnp.log(mean)


FAMILIES.update({family.name: family for family in (Gaussian(), Binomial(), Categorical(), Poisson())})
