"""Rows of totals and subtotals, which a spreadsheet puts among the data."""

import numpy as np
import pandas as pd

_LABEL = r"(?i)\b(?:sub-?)?totals?\b|\bsum(?:me|a)?\b|gesamt|\bsomme\b"


def _is_sum(row: np.ndarray, above: np.ndarray, fewest: int) -> bool:
    """In some column, since a total may hold the mean of another."""
    adds_up = np.isclose(row, np.nansum(above, axis=0), rtol=1e-3, atol=0) & ~(above < 0).any(axis=0)
    return bool((adds_up & ((above > 0).sum(axis=0) >= fewest)).any())


def total_rows(table: pd.DataFrame) -> np.ndarray:
    """Their positions. "Total" may also be a factor's level, so the numbers decide."""
    numbers = table.select_dtypes("number").to_numpy(np.float64)
    labelled = np.zeros(len(table), bool)
    for _, column in table.select_dtypes(exclude="number").items():
        codes, cells = column.factorize()
        labelled |= np.append(cells.astype(str).str.contains(_LABEL), False)[codes]
    rows = np.flatnonzero(labelled)
    starts = np.append(0, rows[:-1] + 1)[: len(rows)]
    if len(rows) and all(
        _is_sum(numbers[row], numbers[start:row], 1) or _is_sum(numbers[row], numbers[:row][~labelled[:row]], 2)
        for start, row in zip(starts, rows, strict=True)
    ):
        return rows
    return np.array([len(table) - 1] if len(table) and _is_sum(numbers[-1], numbers[:-1], 8) else [], int)
