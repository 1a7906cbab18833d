"""A column's cells as numbers or as a factor's levels, with one meaning for the usual spellings of each."""

import re
import unicodedata
from collections.abc import Sequence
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
_QUANTITY = re.compile(r"\d+|-?[\d.,]+ [^\W\d][\w/]{0,7}")
"""Digits alone, or a number with a unit. A few are labels, but many are likely to be measurements."""
_MOST_CODES = 12
_FEWEST_FOR_IDENTIFIERS = 20


def tidy(name: Any) -> str:
    """A name without stray spaces, and with its accents in one form."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def place_of(table: pd.DataFrame, name: str) -> int:
    wanted, labels = tidy(name), [tidy(label) for label in table.columns.tolist()]
    places = [place for place, label in enumerate(labels) if label == wanted]
    places = places or [place for place, label in enumerate(labels) if label.lower() == wanted.lower()]
    if len(places) > 1:
        raise EAICError(f"The table has {len(places)} columns named {name!r}. Rename all but one.")
    if not places:
        raise EAICError(f"The table has no column {name!r}. {nearest(name, map(tidy, table.columns))}")
    return places[0]


def column_named(table: pd.DataFrame, name: str) -> pd.Series:
    return table.iloc[:, place_of(table, name)].rename(name)


def refuse_cells(bad: Any, column: pd.Series, problem: str) -> None:
    """Raise if any cell is bad, naming the first."""
    if np.any(bad):
        place = int(np.argmax(bad))
        value = column.iloc[place]
        shown = f"{value:.10g}" if isinstance(value, int | float | np.number) else repr(value)
        shown = "missing" if shown == "nan" else shown
        raise EAICError(f"{column.name!r} is {shown} in row {column.index[place]}, {problem}")


def as_number(cell: Any, decimal: str) -> float | None:
    """None for text. A sign of currency, a percent sign and the grouping of thousands are understood."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float | np.number) or hasattr(cell, "as_integer_ratio") else None
    if cell.strip() in MISSING or cell.strip().lower() in _MISSING_NUMBER:
        return np.nan
    text = _DECORATION.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-").strip()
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


def with_levels(column: pd.Series, levels: Sequence[Any]) -> pd.Series:
    """A new column of a factor that was fitted, whose levels it may spell as text or as numbers."""
    codes, distinct = column.factorize()
    known = {_label(level): level for level in levels}

    def level(cell: Any) -> Any:
        label, number = _label(cell), as_number(cell, ".")
        if label not in known and number is not None:
            label = _label(number) if _label(number) in known else label
        return known.get(label, None if label in MISSING else cell)

    return pd.Series(np.array([*map(level, distinct), None], object)[codes], column.index, "category", column.name)


def _refuse_variants(factor: pd.Series) -> None:
    """Two spellings of one level would add a parameter without a word. Short codes may well differ by case."""
    spellings: dict[str, str] = {}
    for level in map(str, factor.value_counts().index):
        usual = spellings.setdefault(unicodedata.normalize("NFKC", level).casefold().rstrip("."), level)
        if usual != level and len(level) > 2:
            problem = f"but {usual!r} elsewhere. Spell them alike, or write C({factor.name}) if they are two levels."
            refuse_cells(factor == level, factor, problem)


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
    if cells and {str(cell).strip().lower() for cell in cells} <= {"true", "false", "", "na"}:
        truths = [{"true": 1.0, "false": 0.0}.get(str(cell).strip().lower(), np.nan) for cell in cells]
        return pd.Series(np.append(truths, np.nan)[codes], column.index, name=column.name)
    numbers = [as_number(cell, ".") for cell in cells]
    if as_factor:  # Codes keep the order of their numbers, unless two would merge, as 1.1 and 1.10 do.
        given = [number for cell, number in zip(cells, numbers, strict=True) if _label(cell) not in MISSING]
        if len(set(given)) < len(given) or not np.isfinite(np.array(given, float)).all():
            return _as_factor(column, codes, cells)
    elif cells and all(isinstance(cell, str) and _QUANTITY.fullmatch(cell) for cell in cells):
        if len(cells) > _MOST_CODES and not any(re.match(r"0\d", cell) for cell in cells):
            problem = f"a number stored as text. Make the column numbers, or write C({column.name}) for a factor."
            refuse_cells(codes >= 0, column, problem)
        return _as_factor(column, codes, cells)
    elif cells and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", str(cell)) for cell in cells):
        refuse_cells(codes >= 0, column, "where the comma may be decimal or may group thousands. Convert the column.")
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
    _refuse_variants(factor)
    return factor
