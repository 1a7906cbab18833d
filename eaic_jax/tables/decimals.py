"""A file's columns of text as numbers, by the decimal mark that its cells show."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from eaic_jax.tables.cells import MISSING, as_number, refuse_cells

_SAMPLED_ROWS = 1000


def _evidence(column: pd.Series) -> tuple[dict[str, int], np.ndarray]:
    """How many cells are numbers under one mark alone, and which are different numbers under each."""
    codes, cells = column.factorize()
    point, comma = (np.array([as_number(cell, mark) for cell in cells], float) for mark in ".,")
    is_code = any(str(cell)[:1] == "0" and str(cell)[1:2].isdigit() for cell in cells)  # Such as the month 01.2020.
    if is_code or 2 * np.isfinite(np.fmax(point, comma)).sum() < len(cells):
        return {".": 0, ",": 0}, np.zeros(len(column), bool)
    alone = {
        ".": int((np.isfinite(point) & np.isnan(comma)).sum()),
        ",": int((np.isnan(point) & np.isfinite(comma)).sum()),
    }
    return alone, np.append(np.abs(point - comma) > 0, False)[codes]


def _plain(column: pd.Series, mark: str) -> pd.Series | None:
    """The quick way, for a column of bare numbers."""
    if column.dtype == object or (mark == "," and column.str.contains(".", regex=False).any()):
        return None
    text = column.str.replace(",", ".", regex=False) if mark == "," else column
    try:
        return text.mask(text.isin(list(MISSING))).astype("float64[pyarrow]").astype(np.float64)
    except ValueError:
        return None


def _converted(column: pd.Series, mark: str) -> pd.Series:
    """Cells that aren't numbers stay as they are, for `usable` to judge."""
    if (plain := _plain(column, mark)) is not None:
        return plain
    codes, cells = column.factorize()
    numbers: list[Any] = [as_number(cell, mark) for cell in cells]
    if None not in numbers:
        return pd.Series(np.append(numbers, np.nan)[codes], column.index, name=column.name)
    kept = [cell if number is None or np.isnan(number) else number for cell, number in zip(cells, numbers, strict=True)]
    return column if kept == list(cells) else pd.Series(np.array([*kept, None], object)[codes], column.index)


def with_numbers(
    table: pd.DataFrame, places: Sequence[int], decimal: str | None, separator: str | None
) -> pd.DataFrame:
    """The table with those columns converted. A column's own cells decide its mark, and then the other columns'."""

    @functools.cache
    def sampled(place: int) -> dict[str, int]:
        return _evidence(table.iloc[:: len(table) // _SAMPLED_ROWS + 1, place])[0]

    def mark_of(place: int) -> str:
        column = table.iloc[:, place]
        for votes in ([sampled(place)], map(sampled, range(table.shape[1]))):
            if lead := sum(vote["."] - vote[","] for vote in votes):
                return "." if lead > 0 else ","
        # Where commas part the cells, a point is decimal. So is a comma only if every number has one.
        grouped = column.astype(str).str.contains(",", regex=False) if separator == "," else None
        if grouped is not None and not (grouped | column.isin(list(MISSING))).all():
            return "."
        votes, unclear = _evidence(column)
        if votes["."] == votes[","]:
            refuse_cells(unclear, column, "where the mark may be decimal or may group thousands. Give --decimal . or ,")
        return "." if votes["."] >= votes[","] else ","

    converted = table.copy(deep=False)
    for place in places:
        converted.isetitem(place, _converted(table.iloc[:, place], decimal or mark_of(place)).array)
    return converted
