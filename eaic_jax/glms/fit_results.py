"""The results of `glm`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from eaic_jax.core.data import Data
from eaic_jax.core.devices import on_host
from eaic_jax.core.display import Result, ResultMapping, Table
from eaic_jax.core.errors import EAICError, one_of, some_of
from eaic_jax.core.family import Family
from eaic_jax.core.fitted import Fitted
from eaic_jax.core.model import Model
from eaic_jax.core.score import Score
from eaic_jax.glms.estimates import Estimate
from eaic_jax.glms.matrices import as_operator
from eaic_jax.glms.problems import Problem
from eaic_jax.likelihood.profiles import saturated_loss
from eaic_jax.scoring.comparison import compare
from eaic_jax.scoring.scores import score

INTERCEPT = "Intercept"


@functools.partial(jax.jit, static_argnums=0)
def _mean(family: Family, eta: jax.Array) -> jax.Array:
    return family.mean(eta)


def labelled(problem: Problem, values: np.ndarray, penalized: bool) -> pd.Series:
    """Values for the coefficients, by term, or by class and term. A reference class has none."""
    names, values = [INTERCEPT] * problem.intercept + problem.names, values[not problem.intercept :]
    if not problem.classes:
        return pd.Series(values[:, 0], pd.Index(names, name="term"))
    first = int(not penalized)
    index = pd.MultiIndex.from_product([(problem.levels or [])[first:], names], names=["class", "term"])
    return pd.Series(values[:, first:].T.ravel(), index)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GLM(Result, Fitted):
    """A fitted generalized linear model. `model` and `data` serve `score`, `sweep` and `prune` as any others do."""

    model: Model
    data: Data
    score: Score
    strength: float | None
    """Of the penalty, if there is one."""
    _problem: Problem
    _estimate: Estimate
    _standard_errors: Callable[[], np.ndarray] | None

    @property
    def coefficients(self) -> pd.Series:
        """In the units of the design's columns. NaN for a column that the others determine."""
        return labelled(self._problem, self._estimate.coefficients, self.strength is not None).rename("estimate")

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        unknown = np.isnan(self._estimate.coefficients) | (self._standard_errors is None)
        return np.where(unknown, np.nan, self._standard_errors() if self._standard_errors else 0)

    @property
    def standard_errors(self) -> pd.Series:
        """NaN for a penalized fit, whose estimates are biased."""
        return labelled(self._problem, self._errors, self.strength is not None).rename("standard_error")

    @functools.cached_property
    def deviance(self) -> float:
        """Twice the loss over that of a model with a mean for each row, at a dispersion of 1."""
        family, batch, loss = self.model.family, self.data.in_memory, self._estimate.loss
        if family.coupled and batch:
            loss -= saturated_loss(family, batch.y, batch.weights, self._estimate.dispersion)
        return 2 * loss

    @property
    def dispersion(self) -> float | None:
        return self.score.dispersion

    @property
    def dropped(self) -> int:
        """Rows with a missing value."""
        return self._problem.dropped

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The response's levels in order, if it had any."""
        return None if self._problem.levels is None else tuple(self._problem.levels)

    def data_for(self, table: Any) -> Data:
        """Another table's rows as Data, for `test=`."""
        data = self._problem.data_for(table)
        if data.in_memory and (unseen := self._undetermined(data.in_memory.x)).any():
            raise EAICError(
                f"{unseen.sum():,} of these rows combine levels as no fitted row does, so have no prediction."
            )
        return data

    def _undetermined(self, x: Any) -> np.ndarray:
        """Rows whose prediction would depend on which of the aliased columns was dropped."""
        probe = self._estimate.blind_spot
        probe = np.zeros(len(self._estimate.coefficients)) if probe is None else probe
        return np.abs(as_operator(x, len(probe) - 1) @ probe[1:] + probe[0]) > 1e-5

    def predict(self, table: Any = None, kind: str = "mean", *, exposure: Any = None, offset: Any = None) -> np.ndarray:
        """The mean of the response for each row. A binomial's is a probability.

        It is NaN where a value is missing, or where the fitted rows don't determine it, as for an empty cell of an
        interaction.

        Args:
            table: New rows, as a table or a matrix like the one that was fitted. By default, the fitted rows.
            kind: "mean", or "link" for the linear predictor.
            exposure: By default, this and `offset` are the new table's columns of the same names.
        """
        one_of("kind", kind, ("mean", "link"))
        batch = self.data.in_memory
        if table is None and batch:
            if exposure is not None or offset is not None:
                raise EAICError("exposure= and offset= go with a table. Give the rows to predict as well.")
            x, shift, used, size = batch.x, batch.offset, slice(None), batch.rows
        else:
            x, shift, used, size = self._problem.inputs_for(table, exposure, offset)
        raw = np.nan_to_num(self._estimate.coefficients if self._problem.classes else self._estimate.coefficients[:, 0])
        eta = as_operator(x, len(raw) - 1) @ raw[1:] + raw[0] + (0 if shift is None else shift)
        eta[self._undetermined(x)] = np.nan
        found = np.full((size, *eta.shape[1:]), np.nan)
        found[used] = eta if kind == "link" else on_host(_mean, self.model.family, eta)
        return found

    def to_frame(self) -> pd.DataFrame:
        """The coefficients, with Wald's tests. Those use Student's t where a dispersion scales the errors."""
        from scipy.special import ndtr, stdtr

        table = pd.concat([self.coefficients, self.standard_errors], axis=1)
        statistic = table["estimate"] / table["standard_error"]
        spare = (self.score.n or 0) - self.score.k + 1
        tail = stdtr(spare, -statistic.abs()) if self.model.family.dispersion_power else ndtr(-statistic.abs())
        return table.assign(statistic=statistic, p_value=2 * tail)

    def _tables(self) -> list[Table]:
        table, (scored,), notes = self.to_frame(), self.score._tables(), list(self.data.origin.notes)
        if aliased := list(dict.fromkeys(table.loc[table["estimate"].isna()].index.get_level_values("term"))):
            notes.append(f"Determined by the other columns, so not fitted or counted: {some_of(aliased)}.")
        if self.classes and not self._problem.classes:
            notes.append(f"The model is for the probability of {self.classes[1]!r}, not {self.classes[0]!r}.")
        if transform := self.data.origin.transform:
            notes.append(
                f"log L is a density of {transform.expression}. compare corrects it to one of {transform.column}."
            )
        penalty = "" if self.strength is None else f", penalized at {self.strength:.4g}"
        columns = {name: values for name, values in scored.columns.items() if name not in ("k_eff", "h", "eaic")}
        return [
            Table(
                f"{self._problem.label}: {describe(self.model.family)}{penalty}", table.reset_index().to_dict("list")
            ),
            Table(
                "Fit", columns | {"deviance": [self.deviance], "dispersion": [self.dispersion]}, [*notes, *scored.notes]
            ),
        ]


def describe(family: Family) -> str:
    """With the link, even if it is the default, since other tools have other defaults."""
    link = getattr(family, "link_name", None)
    return family.label if link is None or " link)" in family.label else f"{family.label} ({link} link)"


def make_fit(problem: Problem, estimate: Estimate, strength: float | None, errors: Any = None, r: Any = None) -> GLM:
    return GLM(
        estimate.model, problem.data, score(estimate.model, problem.data, r), strength, problem, estimate, errors
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GLMs(ResultMapping[GLM]):
    """A read-only mapping from names to fits on the same rows. It shows as their comparison."""

    _members: Mapping[str, GLM]

    def to_frame(self) -> pd.DataFrame:
        return compare(self).to_frame()

    def _tables(self) -> list[Table]:
        return compare(self)._tables()
