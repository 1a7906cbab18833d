"""The result of `cross_validate`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import ResultMapping, Table, frame
from eaic_jax.core.errors import EAICError
from eaic_jax.core.score import standard_error_of_sum
from eaic_jax.fitting.population import Population
from eaic_jax.likelihood.held_out import HeldOut

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(ResultMapping[HeldOut]):
    """A read-only mapping from the names that `train` would give to their held-out results, best first."""

    _members: Mapping[str, HeldOut]
    folds: np.ndarray
    """Each row's, from 0, or -1 for a row with no observation."""
    models: Population
    """Named as in "L1(0.001), seed 0, fold 2", for the fold that they didn't see."""

    @property
    def best(self) -> str:
        name = next(iter(self))
        if not math.isfinite(self[name].loss):
            raise EAICError("Every model diverged in some fold. Train with a lower learning rate.")
        return name

    def _columns(self) -> dict[str, list[Any]]:
        results, first = list(self.values()), next(iter(self.values()))
        sound = [each if math.isfinite(each.loss) else None for each in results]
        return {
            "name": list(self),
            "log_likelihood": [each.log_likelihood for each in results],
            "loss": [each.loss for each in results],
            "difference": [each.loss - first.loss if each else math.inf for each in sound],
            "standard_error": [
                each and standard_error_of_sum(each.pointwise - first.pointwise) / each.n for each in sound
            ],
            **{name: [each.metrics.get(name) for each in results] for name in first.metrics},
            "flag": [None if each else "diverged" for each in sound],
        }

    def to_frame(self) -> "pd.DataFrame":
        """Indexed by name. `difference` is in the loss, from the best, and `standard_error` is that difference's."""
        return frame(self._columns(), index="name")

    def _tables(self) -> list[Table]:
        note = "A standard error is that of the difference, over rows. It doesn't cover the variation between runs."
        return [Table(f"{self.folds.max() + 1}-fold cross-validation, lower loss is better", self._columns(), [note])]
