"""The log-likelihood of rows that a model didn't see."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame
from eaic_jax.core.score import standard_error_of_sum

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HeldOut(Result):
    """How well each row is predicted by a model that didn't see it."""

    n: int
    pointwise: np.ndarray
    """The log-likelihood of each row that has an observation. Minus infinity where there is no valid prediction."""
    metrics: Mapping[str, float]
    """The family's accuracy or mean squared error."""

    @property
    def log_likelihood(self) -> float:
        return float(self.pointwise.sum())

    @property
    def standard_error(self) -> float | None:
        """Of the log-likelihood."""
        known = math.isfinite(self.log_likelihood) and len(self.pointwise) > 1
        return standard_error_of_sum(self.pointwise) if known else None

    @property
    def loss(self) -> float:
        """Minus the mean log-likelihood, as `test_loss` is."""
        return -self.log_likelihood / self.n

    def _columns(self) -> dict[str, list[Any]]:
        fields = {name: getattr(self, name) for name in ("n", "log_likelihood", "standard_error", "loss")}
        return {name: [value] for name, value in (fields | dict(self.metrics)).items()}

    def to_frame(self) -> "pd.DataFrame":
        return frame(self._columns())

    def _tables(self) -> list[Table]:
        return [Table("Held out", self._columns())]
