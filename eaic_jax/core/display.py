"""Results that print as tables, in a terminal and in a notebook."""

import html
import math
import numbers
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Columns = Mapping[str, Any]
Member = TypeVar("Member")
MOST_ROWS = 60


class Table(NamedTuple):
    """What a result shows. Columns that are None, or hold nothing, are left out."""

    title: str
    columns: Columns
    notes: Sequence[str] = ()


def read_only(array: Any) -> np.ndarray:
    array = np.asarray(array)
    array.flags.writeable = False
    return array


def frame(columns: Columns, index: str | None = None) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame({name: values for name, values in columns.items() if values is not None})
    return table if index is None else table.set_index(index)


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it can't steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _missing(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _cells(name: str, values: Sequence[Any]) -> list[str]:
    """One column as text. Floats share a format, so that their digits line up."""
    floats = [abs(v) for v in values if isinstance(v, float) and math.isfinite(v)]
    largest = max(floats, default=0.0)
    if name.endswith("share"):
        style = ".1%"
    elif name in ("h", "r", "sigma") or 0 < largest < 0.01 or largest >= 1e13:
        style = ".4g"
    else:
        style = ",.2f" if largest >= 20 else ".4f"

    def cell(value: Any) -> str:
        if _missing(value):
            return ""
        if isinstance(value, float):
            return format(value, style)
        return f"{value:,}" if isinstance(value, numbers.Integral) else printable(str(value))

    return [cell(value) for value in values]


def _laid_out(columns: Columns) -> Iterator[tuple[list[str], bool]]:
    """Each column's header and cells, and whether it is text. A long table loses its middle."""
    half = MOST_ROWS // 2
    for name, values in columns.items():
        if values is None:
            continue
        cut = len(values) > MOST_ROWS
        values = [*values[:half], *values[-half:]] if cut else values
        values = [v.item() if isinstance(v, np.generic) else v for v in values]
        if not all(map(_missing, values)):
            cells = _cells(name, values)
            cells = [*cells[:half], "...", *cells[half:]] if cut else cells
            yield [printable(name), *cells], any(isinstance(v, str) for v in values)


def _as_text(table: Table) -> str:
    from rich.cells import cell_len

    padded = []
    for cells, is_text in _laid_out(table.columns):
        width = max(map(cell_len, cells))
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        column = [cell + gap if is_text else gap + cell for cell, gap in zip(cells, gaps, strict=True)]
        padded.append([column[0], "-" * width, *column[1:]])
    rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    notes = [textwrap.fill(printable(note), 100) for note in table.notes]
    return "\n".join([printable(table.title), *rows, *notes])


def _as_html(table: Table) -> str:
    rows = zip(*(cells for cells, _ in _laid_out(table.columns)), strict=True)
    lines = [f"<p><b>{html.escape(table.title)}</b></p><table>"]
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "".join([*lines, "</table>", *(f"<p>{html.escape(note)}</p>" for note in table.notes)])


class Result(ABC):
    """An immutable record that prints as tables and converts to a DataFrame."""

    @abstractmethod
    def _tables(self) -> list[Table]: ...

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame": ...

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, self._tables()))

    def _repr_html_(self) -> str:
        return "".join(map(_as_html, self._tables()))


class ResultMapping(Result, Mapping[str, Member]):
    """A result that is also a read-only mapping from names."""

    _members: Mapping[str, Member]

    def __getitem__(self, name: str) -> Member:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
