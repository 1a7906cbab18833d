"""A model's information criteria, and their formulas."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame
from eaic_jax.core.errors import finite, non_negative, whole_number

if TYPE_CHECKING:
    import pandas as pd

    from eaic_jax.core.observations import Observations
    from eaic_jax.core.origins import Origin

CRITERIA = ("aic", "aicc", "bic", "eaic")
TIE = 1e-6
"""Criteria this close are equal."""
ZERO_RESIDUAL = "zero residual"
SEPARATION = "separation"
NOT_CONVERGED = "not converged"
ZERO_RESIDUAL_NOTE = "The model fits its data exactly, so its likelihood is unbounded and no criterion applies."
FLAG_NOTES = {
    ZERO_RESIDUAL: ZERO_RESIDUAL_NOTE,
    SEPARATION: "Separation: some rows are predicted perfectly, as when a level has no events, so a coefficient has no "
    "finite estimate. log L is its limit, and the standard errors mean little. Merge levels, or use a penalty.",
    NOT_CONVERGED: "Not converged: log L may be below its maximum. The optimum may lie where a mean leaves its range, "
    "so try another link.",
}


def akaike(k: Any, log_likelihood: Any) -> Any:
    """AIC, or EAIC when k is k_eff. In float64, where twice a large count is still exact."""
    return 2.0 * k - 2.0 * log_likelihood


def standard_error_of_sum(terms: np.ndarray) -> float:
    """Of two or more independent terms."""
    return float(np.sqrt(len(terms) * np.var(terms, ddof=1)))


def _as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclasses.dataclass(frozen=True, repr=False)
class Score(Result):
    """How well a model fits its training data, and what that costs in parameters. Lower criteria are better."""

    n: int | None
    """Observed values of positive weight. This and others are None only where `from_values` wasn't told."""
    k: int | float
    """Parameters, plus each estimated dispersion. A GLM's are counted by the rank of its design."""
    df: float
    """The k that AIC, AICc and BIC charge for. It is less only for a penalized GLM."""
    k_eff: int | None
    """Parameters above h, plus each estimated dispersion."""
    log_likelihood: float
    h: float | None = None
    """None where each tensor has its own."""
    sigma: float | None = None
    family: str | None = None
    kind: str | None = None
    """What sort of number the likelihood is, such as a probability. Unlike kinds can't be compared."""
    dispersion: float | None = None
    flag: str | None = None
    """What went wrong in the fit. A model with zero residual can't win a comparison."""
    is_network: bool = False
    observations: "Observations | None" = dataclasses.field(default=None, compare=False)
    origin: "Origin | None" = dataclasses.field(default=None, compare=False)
    pointwise: np.ndarray | None = dataclasses.field(default=None, compare=False)
    """The log-likelihood of each row that has an observation."""

    @classmethod
    def from_values(cls, log_likelihood: float, k: float, n: int | None = None, k_eff: int | None = None) -> "Score":
        """The score of a fit made elsewhere.

        Args:
            log_likelihood: The maximum, summed over the data, with every constant.
            k: The estimated parameters, with any variance or dispersion. Effective degrees of freedom serve too.
            n: The number of observations, for AICc and BIC.
            k_eff: The parameters above a threshold, for EAIC.
        """
        value, size = finite("log_likelihood", log_likelihood), non_negative("k", k)
        size = int(size) if size.is_integer() else size
        n = None if n is None else whole_number("n", _as_int(n))
        k_eff = None if k_eff is None else whole_number("k_eff", _as_int(k_eff), 0)
        return cls(n, size, size, k_eff, value)

    @property
    def aic(self) -> float:
        return akaike(self.df, self.log_likelihood)

    @property
    def aicc(self) -> float | None:
        """None unless n > df + 1."""
        spare = (self.n or 0) - self.df - 1
        return self.aic + 2 * self.df * (self.df + 1) / spare if spare > 0 else None

    @property
    def bic(self) -> float | None:
        return None if self.n is None else self.df * math.log(self.n) - 2 * self.log_likelihood

    @property
    def eaic(self) -> float | None:
        return None if self.k_eff is None else akaike(self.k_eff, self.log_likelihood)

    def _columns(self) -> dict[str, list[Any]]:
        return {name: [getattr(self, name)] for name in ("n", "k", "k_eff", "h", "log_likelihood", *CRITERIA)}

    def to_frame(self) -> "pd.DataFrame":
        more = {name: [getattr(self, name)] for name in ("df", "sigma", "dispersion", "flag")}
        return frame(self._columns() | more)

    def _tables(self) -> list[Table]:
        notes = [FLAG_NOTES[self.flag]] if self.flag else []
        if self.n and self.aicc is None:
            notes.append("AICc is undefined, because n is not above k + 1.")
        if self.n and self.k_eff and self.k_eff > self.n:
            notes.append("k_eff is above n, where EAIC says little about held-out loss.")
        more = {"df": None if self.df == self.k else [self.df], "flag": [self.flag]}
        return [Table(f"Score of a {self.family or 'fitted'} model", self._columns() | more, notes)]
