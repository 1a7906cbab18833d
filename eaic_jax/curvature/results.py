"""The results of `degrees_of_freedom` and `loo`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from eaic_jax.core.display import Result, Table, frame
from eaic_jax.likelihood.held_out import HeldOut

if TYPE_CHECKING:
    import pandas as pd

RELIABLE_LEVERAGE = 0.3
HIGH_LEVERAGE = "high leverage"
HIGH_LEVERAGE_NOTE = (
    f"High leverage: above {RELIABLE_LEVERAGE}, rows largely decide their own predictions, and leave-one-out tends to "
    "overstate the held-out loss, at times severalfold. To choose among such models, use cross_validate."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DegreesOfFreedom(Result):
    """How many parameters' worth of the data a model has fitted. An estimated dispersion is not included."""

    value: float
    standard_error: float
    """From the random probes alone, so 0 for the exact method."""
    k: int
    method: str
    prior: Mapping[str, float]
    """For each tensor, the strength of the L2 penalty that has the prior's curvature."""

    def _columns(self) -> dict[str, list[Any]]:
        return {name: [getattr(self, name)] for name in ("value", "standard_error", "k", "method")}

    def to_frame(self) -> "pd.DataFrame":
        return frame(self._columns())

    def _tables(self) -> list[Table]:
        return [Table("Degrees of freedom", self._columns())]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut(HeldOut):
    """An estimate of how well each row would be predicted by the model trained without it."""

    training_pointwise: Any
    """The log-likelihood of each row under the model as it is."""
    leverage: float
    """From 0 to 1: how far the rows that matter decide their own predictions."""
    exact: bool
    """Whether the Newton step is the refit itself, as it is for least squares with or without a ridge."""
    prior: Mapping[str, float]
    """For each tensor, the strength of the L2 penalty that has the prior's curvature."""

    @property
    def reliable(self) -> bool:
        return math.isfinite(self.log_likelihood) and (self.exact or self.leverage <= RELIABLE_LEVERAGE)

    def _columns(self) -> dict[str, list[Any]]:
        more = {"training_loss": -float(self.training_pointwise.sum()) / self.n, "leverage": self.leverage}
        return super()._columns() | {name: [value] for name, value in (more | {"reliable": self.reliable}).items()}

    def _tables(self) -> list[Table]:
        notes = [] if self.reliable else [HIGH_LEVERAGE_NOTE]
        if lost := int((self.pointwise == -math.inf).sum()):
            notes = [f"Rows with no valid prediction once left out: {lost:,}. One may be alone in fitting a parameter."]
        columns = self._columns() | {"reliable": ["yes" if self.reliable else "no"]}
        return [Table("Leave-one-out" if self.exact else "Approximate leave-one-out", columns, notes)]
