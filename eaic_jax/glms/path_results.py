"""The result of `glm_path`."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from eaic_jax.core.display import Result, Table, frame
from eaic_jax.core.errors import EAICError, one_of
from eaic_jax.core.score import CRITERIA, FLAG_NOTES, TIE, ZERO_RESIDUAL
from eaic_jax.glms.estimates import Estimate
from eaic_jax.glms.fit_results import GLM, describe, labelled, make_fit
from eaic_jax.glms.problems import Problem

PATH_CRITERIA = (*CRITERIA, "loo")
_SHOWN = 15


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GLMPath(Result):
    """Penalized fits at several strengths. Each array has an entry for each, and `path[i]` is that whole fit."""

    by: str
    l1_ratio: float
    n: int
    strengths: np.ndarray
    nonzero: np.ndarray
    """Slopes."""
    df: np.ndarray
    """The trace of the hat matrix, plus any dispersion."""
    k_eff: np.ndarray
    log_likelihood: np.ndarray
    aic: np.ndarray
    aicc: np.ndarray
    """NaN where it is undefined."""
    bic: np.ndarray
    eaic: np.ndarray
    loo: np.ndarray
    """Minus twice the approximate leave-one-out log-likelihood."""
    flags: tuple[str | None, ...]
    _problem: Problem
    _estimates: list[Estimate]
    _r: Any

    def __len__(self) -> int:
        return len(self.strengths)

    def __getitem__(self, point: int) -> GLM:
        return make_fit(self._problem, self._estimates[point], float(self.strengths[point]), r=self._r)

    def _choice(self, by: str) -> int | None:
        """The strongest of those that tie for the lowest value."""
        values = np.where(np.array(self.flags) == ZERO_RESIDUAL, np.nan, getattr(self, by))
        if not np.isfinite(values).any():
            return None
        lowest = np.flatnonzero(values <= np.nanmin(values) + TIE)
        return int(lowest[np.argmax(self.strengths[lowest])])

    def chosen(self, by: str | None = None) -> int:
        """The position of the strength that a criterion chooses."""
        by = one_of("by", by or self.by, PATH_CRITERIA)
        if (point := self._choice(by)) is None:
            raise EAICError(f"{by} has no finite value at any strength, or the fit is exact. Choose another by=.")
        return point

    @property
    def strength(self) -> float:
        """The chosen one."""
        return float(self.strengths[self.chosen()])

    @functools.cached_property
    def best(self) -> GLM:
        return self[self.chosen()]

    @property
    def coefficients(self) -> pd.DataFrame:
        """A row for each strength, in the units of the design's columns."""
        rows = [labelled(self._problem, estimate.coefficients, True) for estimate in self._estimates]
        return pd.DataFrame(np.array(rows), pd.Index(self.strengths, name="strength"), rows[0].index)

    def _columns(self) -> dict[str, Any]:
        choices = {by: self._choice(by) for by in PATH_CRITERIA}
        picks = [", ".join(by for by, point in choices.items() if point == i) for i in range(len(self))]
        fields = {name: getattr(self, name) for name in ("nonzero", "df", "k_eff", "log_likelihood", *PATH_CRITERIA)}
        return {"strength": self.strengths} | fields | {"chosen_by": picks, "flag": list(self.flags)}

    def to_frame(self) -> pd.DataFrame:
        return frame(self._columns())

    @property
    def notes(self) -> tuple[str, ...]:
        point, notes = self._choice(self.by), list(self._problem.data.origin.notes)
        if point is not None:
            notes.append(f"{self.by} chooses {self.strength:.4g}, with {self.nonzero[point]:,} slopes that aren't 0.")
            if len(self) > 1 and self.strength == self.strengths.min() > 0:
                notes.append("That is the weakest strength here, so a weaker one, or no penalty, may do better.")
        return (*notes, *(FLAG_NOTES[flag] for flag in dict.fromkeys(self.flags) if flag))

    def _tables(self) -> list[Table]:
        columns = self._columns()
        picked = [i for i, picks in enumerate(columns["chosen_by"]) if picks]
        rows = np.union1d(np.linspace(0, len(self) - 1, _SHOWN).round(), picked).astype(int)
        penalty = {1.0: "lasso", 0.0: "ridge"}.get(self.l1_ratio, f"elastic net ({self.l1_ratio:g} L1)")
        some = f", {len(rows)} of {len(self)} strengths" * (len(rows) < len(self))
        shown = {name: [values[row] for row in rows] for name, values in columns.items() if name != "log_likelihood"}
        return [Table(f"{self._problem.label}: {describe(self._problem.family)}, {penalty}{some}", shown, self.notes)]
