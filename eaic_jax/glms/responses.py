"""A GLM's response, weights, offset and trials, checked against its family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eaic_jax.core.batch import Batch
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, some_of
from eaic_jax.core.family import Family
from eaic_jax.core.observations import Observations
from eaic_jax.core.origins import Transform
from eaic_jax.glms.formulas import Columns, Formula, evaluate
from eaic_jax.tables.cells import refuse_cells

_NUDGE = 1e-20


class Extras(NamedTuple):
    """Each is None, the name of a column, or values."""

    weights: Any = None
    exposure: Any = None
    offset: Any = None
    trials: Any = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def check_extras(family: Family, extras: Extras) -> None:
    if family.vector_output and not family.labels:
        raise EAICError(f"A GLM has one linear predictor, but the {family.name} family needs several. Use train.")
    if family.labels and (extras.exposure is not None or extras.offset is not None):
        raise EAICError("One offset for all the classes would change nothing. Leave out exposure and offset.")
    link = getattr(family, "link_name", "log")
    if extras.exposure is not None and link not in ("log", "cloglog"):
        raise EAICError(f"An exposure multiplies the mean, which needs the log link, not {link}. Or give an offset.")
    if extras.trials is not None:
        family.with_trials(np.ones(1))


def total_offset(extras: Mapping[str, pd.Series]) -> np.ndarray | None:
    if "exposure" in extras:
        refuse_cells(extras["exposure"] <= 0, extras["exposure"], "but an exposure must be positive. Drop that row.")
    parts = [
        change(extras[name].to_numpy())
        for name, change in (("exposure", np.log), ("offset", np.array))
        if name in extras
    ]
    return np.sum(parts, axis=0) if parts else None


def levels_of(family: Family, response: pd.Series) -> list[Any] | None:
    """The classes in order, where the response names them. A binomial's second is the success."""
    is_factor = response.dtype.kind not in "biuf"
    if not (family.labels or is_factor):
        return None
    if not is_factor:
        refuse_cells(response % 1 != 0, response, f"but the {family.name} family needs labels or whole numbers.")
    levels = response.astype("category").cat.remove_unused_categories().cat.categories.tolist()
    if not family.labels and (family.name != "binomial" or len(levels) != 2):
        wanted = "two levels or numbers" if family.name == "binomial" else "numbers"
        problem = f"but the {family.name} family needs {wanted}. It has {some_of(levels)}: try family='multinomial'."
        refuse_cells([True], response, problem)
    if len(levels) < 2:
        refuse_cells([True], response, "as in every other row. The response needs at least two classes.")
    return levels


def make_data(family: Family, x: Any, response: pd.Series, levels: Any, extras: Mapping[str, pd.Series]) -> Data:
    if levels is None:
        y = response.to_numpy(np.float64)
    else:
        y = pd.Index(levels).get_indexer(pd.Index(response))
        refuse_cells(y < 0, response, "a class that the fit has not seen.")
    refuse_cells(~np.isfinite(y), response, "which is not a finite number.")
    weights, trials = (extras[name].to_numpy() if name in extras else None for name in ("weights", "trials"))
    if trials is not None:
        refuse_cells((trials < 0) | (trials % 1 != 0), extras["trials"], "but trials must be whole numbers from 0.")
    inside = (family if trials is None else family.with_trials(trials)).in_support(y)
    support = family.support.replace("offset=log(exposure)", "the exposure")
    refuse_cells(~np.asarray(inside), response, f"but the {family.name} family needs {support}.")
    return Data(x, y, weights, total_offset(extras), trials)


def transform_of(formula: Formula, family: Family, columns: Columns, data: Data) -> Transform | None:
    """If the response is a smooth monotone function of one column. A complex step gives its slope exactly."""
    names, batch = set(formula.variables[formula.response_name]), data.in_memory
    if family.discrete or len(names) != 1 or formula.response_name in names or batch is None:
        return None
    column = columns[name := names.pop()]
    if column.dtype.kind not in "iuf" or np.any(family.is_atom(batch.y)):
        return None
    nudge = _NUDGE * np.where(column == 0, 1, np.abs(column))
    try:
        stepped, longer = (
            evaluate(formula.response, {name: column + 1j * step}, [name], column.index).to_numpy(complex)
            for step in (nudge, 4 * nudge)
        )
    except EAICError:
        return None
    slopes, order = np.imag(stepped) / nudge, np.argsort(column.to_numpy())
    # Where the slope is infinite, as for the square root of 0, it seems to depend on the step.
    monotone = (
        np.allclose(np.imag(longer) / (4 * nudge), slopes, 1e-9, 0)
        and (slopes * slopes[0] > 0).all()
        and (np.diff(batch.y[order]) * slopes[0] >= 0).all()
    )
    # A function of the whole column, such as scale(y), would cancel the step.
    alone = evaluate(formula.response, {name: column.iloc[:1]}, [name], column.index[:1]).to_numpy(float)
    if not (monotone and np.allclose(np.real(stepped), batch.y) and np.allclose(alone, batch.y[0], 1e-12, 0)):
        return None
    original = Batch(batch.x, column.to_numpy(), batch.weights, batch.offset)
    return Transform(formula.response_name, name, Observations().including(original), np.log(np.abs(slopes)))
