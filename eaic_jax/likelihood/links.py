"""Links between a mean and the linear predictor eta."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr, logit, ndtr, ndtri

Function = Callable[[jax.Array], jax.Array]


class Link(NamedTuple):
    """The logarithms are given directly, since they stay exact where the mean itself rounds to 0 or 1."""

    link: Function
    mean: Function
    log_mean: Function
    log_complement: Function = lambda eta: jnp.full_like(eta, jnp.nan)
    """log(1 - mean), for a probability."""


def _log_cloglog(eta: jax.Array) -> jax.Array:
    rate = jnp.exp(jnp.clip(eta, -30, 6))
    return jnp.where(eta < -30, eta, jnp.log(-jnp.expm1(-rate)))


LINKS = {
    "identity": Link(lambda mean: mean, lambda eta: eta, jnp.log, lambda eta: jnp.log1p(-eta)),
    "log": Link(jnp.log, jnp.exp, lambda eta: eta, lambda eta: jnp.log(-jnp.expm1(eta))),
    "inverse": Link(jnp.reciprocal, jnp.reciprocal, lambda eta: -jnp.log(eta)),
    "inverse_squared": Link(lambda mean: mean**-2, jax.lax.rsqrt, lambda eta: -jnp.log(eta) / 2),
    "logit": Link(logit, jax.nn.sigmoid, jax.nn.log_sigmoid, lambda eta: jax.nn.log_sigmoid(-eta)),
    "probit": Link(ndtri, ndtr, log_ndtr, lambda eta: log_ndtr(-eta)),
    "cloglog": Link(
        lambda mean: jnp.log(-jnp.log1p(-mean)),
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        _log_cloglog,
        lambda eta: -jnp.exp(jnp.minimum(eta, 80)),
    ),
}
