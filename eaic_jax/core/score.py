"""A model's information criteria, and their formulas."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame

if TYPE_CHECKING:
    import pandas as pd

    from eaic_jax.core.observations import Observations

CRITERIA = ("aic", "aicc", "bic", "eaic")
TIE = 1e-6
"""Criteria this close are equal."""
ZERO_RESIDUAL = "zero residual"
ZERO_RESIDUAL_NOTE = "The model fits its data exactly, so its likelihood is unbounded and no criterion applies."


def akaike(k: Any, log_likelihood: Any) -> Any:
    """AIC, or EAIC when k is k_eff. In float64, where twice a large count is still exact."""
    return 2.0 * k - 2.0 * log_likelihood


@dataclasses.dataclass(frozen=True, repr=False)
class Score(Result):
    """How well a model fits its training data, and what that costs in parameters. Lower criteria are better."""

    n: int
    """Observed values of positive weight."""
    k: int
    """Parameters, plus each estimated dispersion."""
    df: float
    """The k that AIC, AICc and BIC charge for."""
    k_eff: int
    """Parameters above h, plus each estimated dispersion."""
    log_likelihood: float
    h: float | None
    """None where each tensor has its own."""
    sigma: float
    family: str
    discrete: bool
    dispersion: float | None
    flag: str | None
    """Why this model can't win a comparison."""
    observations: "Observations" = dataclasses.field(compare=False)
    pointwise: np.ndarray = dataclasses.field(compare=False)
    """The log-likelihood of each row that has an observation."""

    @property
    def aic(self) -> float:
        return akaike(self.df, self.log_likelihood)

    @property
    def aicc(self) -> float | None:
        """None unless n > df + 1."""
        spare = self.n - self.df - 1
        return self.aic + 2 * self.df * (self.df + 1) / spare if spare > 0 else None

    @property
    def bic(self) -> float:
        return self.df * math.log(self.n) - 2 * self.log_likelihood

    @property
    def eaic(self) -> float:
        return akaike(self.k_eff, self.log_likelihood)

    def _columns(self) -> dict[str, list[Any]]:
        return {name: [getattr(self, name)] for name in ("n", "k", "k_eff", "h", "log_likelihood", *CRITERIA)}

    def to_frame(self) -> "pd.DataFrame":
        more = {name: [getattr(self, name)] for name in ("df", "sigma", "dispersion", "flag")}
        return frame(self._columns() | more)

    def _tables(self) -> list[Table]:
        notes = [ZERO_RESIDUAL_NOTE] * (self.flag == ZERO_RESIDUAL)
        if self.aicc is None:
            notes.append("AICc is undefined, because n is not above k + 1.")
        if self.k_eff > self.n:
            notes.append("k_eff is above n, where EAIC says little about held-out loss.")
        return [Table(f"Score of a {self.family} model", self._columns(), notes)]
