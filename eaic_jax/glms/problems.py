"""From a formula and a table, or from arrays, to data that is ready to fit, and the same for new rows."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.family import Family
from eaic_jax.glms import matrices
from eaic_jax.glms.formulas import Encoder, Formula, encode, evaluate, parse
from eaic_jax.glms.responses import Extras, check_extras, levels_of, make_data, total_offset, transform_of
from eaic_jax.glms.rows import NoRows, Rows, as_column, as_table, choose_rows
from eaic_jax.tables.cells import column_named, place_of, refuse_cells, tidy, with_levels


@dataclasses.dataclass(frozen=True)
class Problem:
    label: str
    family: Family
    data: Data
    names: list[str]
    """Of the design's columns."""
    intercept: bool
    levels: list[Any] | None
    dropped: int
    encoder: Encoder | None
    """None where the design was given as an array."""
    factors: Mapping[str, list[Any] | None]
    """The columns that are factors, with their levels if they are categorical."""
    extras: Extras
    """The name of each one's column, or True if its values were given."""

    @property
    def classes(self) -> int | None:
        return len(self.levels or ()) if self.family.labels else None

    def _new_rows(self, table: Any, extras: Extras, with_response: bool) -> tuple[Rows, Any, int]:
        if unknown := [name for name, value in extras.given().items() if value is True]:
            raise EAICError(f"The fit was given {unknown[0]}= as values, so new rows need their own.")
        if self.encoder is None:
            if isinstance(table, pd.DataFrame) and set(self.names) <= set(map(str, table.columns)):
                table = table.rename(columns=str)[self.names]
            rows, x, names, size = _array_rows(table, None, extras)
            if len(names) != len(self.names):
                raise EAICError(f"The fit has {len(self.names)} columns, but the new rows have {len(names)}.")
            return rows, x, size
        formula = self.encoder.formula
        names = [*formula.variables[formula.response_name] * with_response, *formula.features]
        wanted = [f"C(`{name}`)" if self.factors.get(name) else name for name in names]
        frame, _ = as_table(table, " ".join([*wanted, *(v for v in extras if isinstance(v, str))]))
        frame = frame.copy(deep=False)
        for name in dict.fromkeys(names):
            if levels := self.factors.get(name):
                frame.isetitem(place_of(frame, name), with_levels(column_named(frame, name), levels).array)
        rows = choose_rows(frame, dict.fromkeys(names), self.factors, extras)
        for name in set(formula.features) - set(self.factors):
            column = rows.columns[name]
            refuse_cells([column.dtype == "category"], column, "but the fit had numbers in that column.")
        return rows, self.encoder.design(rows.columns, rows.index), len(frame)

    def inputs_for(self, table: Any, exposure: Any, offset: Any) -> tuple[Any, Any, np.ndarray, int]:
        """The design and the offset for a table's complete rows, their positions, and the table's length."""
        given = Extras(exposure=exposure, offset=offset).given()
        check_extras(self.family, Extras(**given))
        try:
            rows, x, size = self._new_rows(table, self.extras._replace(weights=None, trials=None, **given), False)
        except NoRows as error:
            return np.zeros((0, len(self.names))), None, np.zeros(0, int), error.size
        return x, total_offset(rows.extras), rows.used, size

    def data_for(self, table: Any) -> Data:
        if self.encoder is None:
            raise EAICError("This fit came from arrays, so give other rows as eaic.Data(x, y).")
        rows, x, _ = self._new_rows(table, self.extras, True)
        return _formula_data(self.encoder.formula, self.family, rows, x, self.levels)


def _response(formula: Formula, rows: Rows) -> pd.Series:
    return evaluate(formula.response, rows.columns, formula.variables[formula.response_name], rows.index)


def _formula_data(formula: Formula, family: Family, rows: Rows, x: Any, levels: Any) -> Data:
    data = make_data(family, x, _response(formula, rows), levels, rows.extras)
    data.origin = dataclasses.replace(rows.origin, transform=transform_of(formula, family, rows.columns, data))
    return data


def _remembered(extras: Extras) -> Extras:
    return Extras(**{name: value if isinstance(value, str) else True for name, value in extras.given().items()})


def _classes(response: pd.Series, levels: Any, family: Family) -> int:
    if not family.labels:
        return 1
    cause = f"The response {response.name!r} has {len(levels):,} classes, from {levels[0]!r}. Merge them."
    matrices.check_size(len(response), 4 * len(levels), 16 * len(levels), cause)
    return len(levels)


def from_formulas(formulas: Mapping[str, Any], table: Any, family: Family, extras: Extras) -> dict[str, Problem]:
    """All on the same rows."""
    check_extras(family, extras)
    named = [value for value in extras if isinstance(value, str)]
    wanted = " ".join([*map(str, formulas.values()), *named])
    frame, notes = as_table(table, wanted, everything=bool(re.search(r"(?<![\w)])\.(?!\w)", wanted)))
    names = [tidy(name) for name in frame.columns]
    parsed = {label: parse(text, names, [n for n in names if n not in named]) for label, text in formulas.items()}
    read = dict.fromkeys(name for each in parsed.values() for used in each.variables.values() for name in used)
    factors = set().union(*(each.declared_factors for each in parsed.values()))
    factors -= {
        n
        for each in parsed.values()
        for used in each.variables.values()
        for n in used
        if n not in each.declared_factors
    }
    rows, problems = choose_rows(frame, read, factors, extras, notes), {}
    known = dict.fromkeys(factors) | {
        n: c.cat.categories.tolist() for n, c in rows.columns.items() if c.dtype == "category"
    }
    for label, formula in parsed.items():
        with concerning(f"Model {label!r}" * (len(parsed) > 1)):
            response = _response(formula, rows)
            levels = levels_of(family, response)
            encoder, x = encode(formula, rows.columns, rows.index, _classes(response, levels, family))
            data = _formula_data(formula, family, rows, x, levels)
        details = (formula.intercept, levels, rows.dropped, encoder, known, _remembered(extras))
        problems[label] = Problem(formula.text, family, data, encoder.names, *details)
    return problems


def _array_rows(x: Any, y: Any, extras: Extras) -> tuple[Rows, Any, list[str], int]:
    """The usable rows of a matrix, their design, the columns' names, and how many rows it has."""
    if named := [value for value in extras if isinstance(value, str)]:
        raise EAICError(f"With arrays there is no column {named[0]!r}. Give its values, or use a formula and a table.")
    is_sparse, labelled = scipy.sparse.issparse(x), isinstance(x, pd.DataFrame)
    try:
        matrix: Any = scipy.sparse.csr_array(x) if is_sparse else np.asarray(x)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        matrix = matrix if matrix.dtype.kind in "biuf" else matrix.astype(np.float64)
        size, width = matrix.shape
    except (ValueError, TypeError) as error:
        raise EAICError(f"Expected a formula, or a matrix of numbers ({error}). For factors, use a formula.") from error
    matrices.check_size(size, 0 if is_sparse else width, width, "Use fewer columns.")
    names = list(map(str, x.columns)) if labelled else [f"x{i}" for i in range(width)]
    design = matrices.sparse(matrix) if is_sparse else matrices.dense(matrix, size)
    index = x.index if labelled else pd.RangeIndex(size)
    sums = matrices.row_sums(design)
    table = pd.DataFrame({"x": sums} | ({} if y is None else {"y": as_column("y", y, index).array}), index)
    for row in np.flatnonzero(np.isinf(sums))[:1]:
        values = matrix[[row]].toarray()[0] if is_sparse else matrix[row]
        raise EAICError(f"{names[np.abs(values).argmax()]!r} is infinite in row {index[row]}.")
    rows = choose_rows(table, list(table), (), extras)
    if len(rows.used) < size:
        design = matrices.sparse(matrix[rows.used]) if is_sparse else matrices.dense(design[rows.used], len(rows.used))
    return rows, design, names, size


def from_arrays(x: Any, y: Any, family: Family, extras: Extras, intercept: bool) -> Problem:
    check_extras(family, extras)
    if y is None:
        raise EAICError("y is missing. Give glm(x, y) with arrays, or glm(formula, table).")
    rows, design, names, _ = _array_rows(x, y, extras)
    levels = levels_of(family, rows.columns["y"])
    matrices.check_size(0, 0, len(names) * _classes(rows.columns["y"], levels, family), "Use fewer columns or classes.")
    data = make_data(family, design, rows.columns["y"], levels, rows.extras)
    data.origin = rows.origin
    return Problem("y ~ x", family, data, names, intercept, levels, rows.dropped, None, {}, _remembered(extras))


def make_problem(formula: Any, table: Any, family: Family, extras: Extras, intercept: bool) -> Problem:
    if not isinstance(formula, str):
        return from_arrays(formula, table, family, extras, intercept)
    if not intercept:
        raise EAICError("intercept=False is for arrays. In a formula, write 'y ~ 0 + a'.")
    return from_formulas({formula: formula}, table, family, extras)[formula]
