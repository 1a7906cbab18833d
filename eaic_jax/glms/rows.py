"""The rows of a table that a GLM can use: those with a positive weight, and a value in every column that it reads."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from eaic_jax.core.errors import EAICError
from eaic_jax.core.files import is_location
from eaic_jax.core.origins import Origin, rows_of
from eaic_jax.glms.responses import Extras
from eaic_jax.tables.cells import column_named, refuse_cells, usable
from eaic_jax.tables.files import TableFile, read_table


class NoRows(EAICError):
    def __init__(self, message: str, size: int = 0) -> None:
        super().__init__(message)
        self.size = size


@dataclasses.dataclass(frozen=True)
class Rows:
    columns: dict[str, pd.Series]
    extras: dict[str, pd.Series]
    index: pd.Index
    used: np.ndarray
    """Their positions in the table."""
    dropped: int
    """For missing values."""
    origin: Origin


def as_table(table: Any, wanted: str, everything: bool = False) -> tuple[pd.DataFrame, list[str]]:
    if is_location(table) or isinstance(table, TableFile):
        return read_table(table if isinstance(table, TableFile) else TableFile(table), wanted, everything)
    try:
        if isinstance(table, Mapping) or getattr(getattr(table, "dtype", None), "names", None):
            return pd.DataFrame(table), []
    except (ValueError, TypeError) as error:
        raise EAICError(f"These columns don't make a table: {error}") from error
    frame = table.to_pandas() if hasattr(table, "to_pandas") else table
    if not isinstance(frame, pd.DataFrame):
        raise EAICError(f"A formula needs a DataFrame, a mapping of columns or a file, not a {type(table).__name__}.")
    return frame, []


def as_column(name: str, values: Any, index: pd.Index) -> pd.Series:
    """Values given beside a table: one for each row, or one for all."""
    relabelled = isinstance(values, pd.Series) and len(values) == len(index) and not values.index.equals(index)
    if relabelled and values.index.is_unique and index.isin(values.index).all():
        raise EAICError(f"{name} has the table's rows in another order. Reindex it, or give its .to_numpy().")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    array: Any = values.array if isinstance(values, pd.Series) else np.asarray(values)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.shape not in ((), index.shape):
        raise EAICError(f"{name} has shape {array.shape}, but there are {len(index):,} rows. Give one value for each.")
    return pd.Series(array if array.shape else array.item(), index, name=name)


def _extra(table: pd.DataFrame, name: str, given: Any) -> pd.Series:
    column = usable(column_named(table, given) if isinstance(given, str) else as_column(name, given, table.index))
    refuse_cells(column.notna() & (column.dtype == "category"), column, f"but the {name} must be numbers.")
    return column.astype(np.float64)


def _finished(column: pd.Series, as_factor: bool) -> pd.Series:
    if column.dtype == "category":
        seen = np.bincount(column.cat.codes, minlength=len(column.cat.categories)).all()  # Quicker than removing none.
        return column if seen else column.cat.remove_unused_categories()
    refuse_cells(np.isinf(column.to_numpy()), column, "which is not a finite number.")
    if as_factor:  # So that levels are named 1 and 2, whether or not the column had gaps.
        return column.astype(np.int64) if column.dtype.kind == "f" and (column % 1 == 0).all() else column
    # Booleans would add as "or", and other integers would overflow in a power.
    return column if column.dtype == np.float64 else column.astype(np.int64 if column.dtype == bool else np.float64)


def choose_rows(
    table: pd.DataFrame, names: Collection[str], factors: Collection[str], extras: Extras, notes: Collection[str] = ()
) -> Rows:
    given = {name: _extra(table, name, value) for name, value in extras.given().items()}
    live = np.ones(len(table), bool)
    for name in given.keys() & {"weights", "trials"}:
        refuse_cells(given[name] < 0, given[name], f"but {name} can't be negative.")
        live &= given[name].to_numpy() != 0

    def part(column: pd.Series, rows: np.ndarray) -> pd.Series:
        return column if rows.all() else column[rows]

    # A row of weight 0 may hold anything.
    columns = {name: usable(part(column_named(table, name), live), name in factors) for name in names}
    given = {name: part(column, live) for name, column in given.items()}
    gaps = {column.name: column.isna().to_numpy() for column in (*columns.values(), *given.values())}
    gaps = {name: missing for name, missing in gaps.items() if missing.any()}
    complete = ~np.any([np.zeros(live.sum(), bool), *gaps.values()], axis=0)
    used, dropped, notes = np.flatnonzero(live)[complete], int((~complete).sum()), list(notes)
    causes = ", ".join(f"{name} ({missing.sum():,})" for name, missing in gaps.items())
    if not len(used):
        why = f"every row misses a value in {causes}" if gaps else "every weight is 0" if len(table) else "it is empty"
        raise NoRows(f"No rows are left in the table: {why}.", len(table))
    notes += [f"{dropped:,} of {len(table):,} rows were dropped, for missing values in {causes}."] * bool(dropped)
    notes += [f"{(~live).sum():,} rows with a weight or trials of 0 are not counted."] * (not live.all())
    return Rows(
        {name: _finished(part(column, complete), name in factors) for name, column in columns.items()},
        {name: _finished(part(column, complete), False) for name, column in given.items()},
        table.index if len(used) == len(table) else table.index[used],
        used,
        dropped,
        Origin(tuple(notes), rows_of(table, used)),
    )
