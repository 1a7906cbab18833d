"""The sums from one pass over the data, and the log-likelihoods that follow from them."""

import dataclasses
import functools
from typing import Any

import numpy as np

from eaic_jax.core.family import Family
from eaic_jax.likelihood.profiles import Remainder
from eaic_jax.likelihood.terms import best_dispersion, combine


@dataclasses.dataclass(frozen=True)
class Fit:
    """The methods take a loss, so they also serve variants of the model on the same data."""

    family: Family
    loss: float
    measure: float
    n: int
    constant: float
    amount: float
    """The sum of weight x trials."""
    rounding: float
    """The loss that rounding the outputs alone could cause."""
    rows: np.ndarray
    """The rows that hold an observation, to which the next three refer."""
    row_loss: np.ndarray
    row_constant: np.ndarray
    row_n: np.ndarray
    """The observations that have a density. Only the zeros of a Tweedie family don't."""
    remainder: Remainder | None
    coupled_dispersion: float | None

    @functools.cached_property
    def spread_out(self) -> float:
        return float(self.row_n.sum())

    @property
    def zero_residual(self) -> bool:
        return self.is_exact(self.loss)

    def is_exact(self, loss: float) -> bool:
        return bool(self.family.dispersion_power) and loss <= self.rounding

    def dispersion(self, loss: Any) -> Any:
        """A coupled family's is that of the model itself, since a loss doesn't tell it."""
        if self.family.coupled:
            return self.coupled_dispersion
        return self.remainder.dispersion(loss) if self.remainder else best_dispersion(self.family, loss, self.n)

    def log_likelihood(self, loss: Any, dispersion: Any = None) -> Any:
        """At the given dispersion, or else at the best."""
        loss = np.asarray(loss, np.float64)
        dispersion = self.dispersion(loss) if dispersion is None else dispersion
        with np.errstate(divide="ignore", invalid="ignore"):
            value = combine(self.family, self.constant, loss, self.spread_out, dispersion, np.log)
        value += self.remainder.total(dispersion) if self.remainder else 0
        # The formula is undefined at its limits: an exact fit, and no fit at all.
        return np.where(np.isnan(value), np.where(loss == 0, np.inf, -np.inf), value)[()]

    def loss_at(self, log_likelihood: Any) -> Any:
        """The inverse of `log_likelihood` at the best dispersion, for a family with no remainder."""
        if not self.family.dispersion_power:
            return self.constant - log_likelihood
        scale = self.family.dispersion_power * self.n
        return scale * np.exp(np.minimum((self.constant - log_likelihood) / scale - 1, 600))

    def pointwise(self, dispersion: float) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = combine(self.family, self.row_constant, self.row_loss, self.row_n, dispersion, np.log)
        return terms + self.remainder.by_row(dispersion, self.rows) if self.remainder and dispersion else terms

    def held_out(self, loss: Any, measure: Any, dispersion: Any) -> dict[str, Any]:
        """Minus the mean log-likelihood at the training dispersion, and the family's metric."""
        columns = {"test_loss": -self.log_likelihood(loss, dispersion) / self.n}
        if self.family.metric:
            columns[f"test_{self.family.metric}"] = np.where(np.isfinite(loss), measure / self.amount, np.nan)[()]
        return columns
