"""A column's cells as numbers or as a factor's levels, with one meaning for the usual spellings of each."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from eaic_jax.core.errors import EAICError, nearest

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?", "."}
_MISSING_NUMBER = {"na", "n/a", "n.a.", "nan", "null", "none", "missing", "-", "--", "\u2013", "\u2014"}
"""In lower case. A factor may have these as levels."""
_DECORATION = re.compile(r"[$\u20ac\u00a3\u00a5]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_NUMBERS = {
    mark: re.compile(rf"[+-]?(([1-9]\d\d?|[1-9])(\{other}\d{{3}})+|\d+|(?=\{mark}\d))(\{mark}\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_FEWEST_FOR_IDENTIFIERS = 20


def tidy(name: Any) -> str:
    """A name without stray spaces, and with its accents in one form."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def column_named(table: pd.DataFrame, name: str) -> pd.Series:
    wanted = tidy(name)
    places = [place for place, label in enumerate(table.columns.tolist()) if tidy(label) == wanted]
    if len(places) > 1:
        raise EAICError(f"The table has {len(places)} columns named {name!r}. Rename all but one.")
    if not places:
        raise EAICError(f"The table has no column {name!r}. {nearest(name, map(tidy, table.columns))}")
    return table.iloc[:, places[0]].rename(name)


def refuse_cells(bad: Any, column: pd.Series, problem: str) -> None:
    """Raise if any cell is bad, naming the first."""
    if np.any(bad):
        place = int(np.argmax(bad))
        value = column.iloc[place]
        shown = f"{value:.10g}" if isinstance(value, int | float | np.number) else repr(value)
        raise EAICError(f"{column.name!r} is {shown} in row {column.index[place]}, {problem}")


def as_number(cell: Any, decimal: str) -> float | None:
    """None for text. A sign of currency, a percent sign and the grouping of thousands are understood."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float | np.number) or hasattr(cell, "as_integer_ratio") else None
    if cell.strip() in MISSING or cell.strip().lower() in _MISSING_NUMBER:
        return np.nan
    text = _DECORATION.sub("", cell).replace("\u2212", "-").strip()
    text = f"-{text[1:-1].strip()}" if text.startswith("(") and text.endswith(")") else text
    digits = text.removesuffix("%").rstrip()
    if not _NUMBERS[decimal].fullmatch(digits):
        return float(text) if re.fullmatch(r"(?i)[+-]?inf(inity)?", text) else None
    plain = digits.replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(plain) if digits == text else float(plain) / 100


def _label(cell: Any) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else tidy(cell)


def _as_factor(column: pd.Series, codes: np.ndarray, cells: list[Any]) -> pd.Series:
    labels = [None if (label := _label(cell)) in MISSING else label for cell in cells]
    levels = sorted(set(labels) - {None}, key=str)
    places = {level: place for place, level in enumerate(levels)}
    recoded = np.array([*(places.get(label, -1) for label in labels), -1])[codes]
    return pd.Series(pd.Categorical.from_codes(recoded, pd.Index(levels, object)), column.index, name=column.name)


def usable(column: pd.Series, as_factor: bool = False) -> pd.Series:
    """A column as numbers, with NaN where they are missing, or as a categorical."""
    dtype: Any = column.dtype
    if isinstance(dtype, pd.CategoricalDtype) or (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
        return column
    if dtype.kind in "biuf":
        return pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index, name=column.name)
    if dtype.kind in "Mmc" and not as_factor:
        raise EAICError(f"{column.name!r} holds {dtype} values. Convert it to numbers, or write C({column.name}).")
    codes, distinct = column.factorize()
    cells, counts = list(distinct), np.bincount(codes + 1, minlength=len(distinct) + 1)[1:]
    # Whole numbers that are stored as text, such as postcodes, are labels.
    if as_factor or (all(isinstance(c, str) and c.isdigit() for c in cells) and 2 * len(cells) <= len(column)):
        return _as_factor(column, codes, cells)
    numbers = [as_number(cell, ".") for cell in cells]
    text = np.array([number is None for number in numbers], bool)
    values = np.array([*numbers, None], float)
    commas = np.array([is_text and as_number(c, ",") is not None for c, is_text in zip(cells, text, strict=True)], bool)
    if counts[~np.isnan(values[:-1]) | commas].sum() >= max(counts[text & ~commas].sum(), 1):
        fix = "Read the table with decimal=','" if 2 * commas.sum() > len(cells) else "Correct or empty that cell"
        problem = f"but the column holds numbers. {fix}, or write C({column.name}) to make it a factor."
        refuse_cells(np.append(text, False)[codes], column, problem)
        return pd.Series(values[codes], column.index, name=column.name)
    factor = _as_factor(column, codes, cells)
    if len(cells) > max(0.9 * counts.sum(), _FEWEST_FOR_IDENTIFIERS):
        refuse_cells(
            factor.notna(),
            factor,
            f"and has {len(cells):,} different texts in {len(column):,} rows, so as a factor it would have a level for "
            "almost every row. Leave it out, or convert it to numbers.",
        )
    return factor
