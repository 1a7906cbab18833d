"""Results that print as tables, in a terminal and in a notebook."""

import dataclasses
import html
import math
import numbers
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Columns = Mapping[str, Any]
Member = TypeVar("Member")
MOST_ROWS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """What a result shows. Columns that are None, or hold nothing, are left out."""

    title: str
    columns: Columns
    notes: Sequence[str] = ()
    whole: bool = False
    """Otherwise a long table loses its middle."""

    def __repr__(self) -> str:
        from rich.cells import cell_len

        padded = []
        for cells, is_text in laid_out(self):
            width = max(map(cell_len, cells))
            gaps = [" " * (width - cell_len(cell)) for cell in cells]
            column = [cell + gap if is_text else gap + cell for cell, gap in zip(cells, gaps, strict=True)]
            padded.append([column[0], "-" * width, *column[1:]])
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        notes = [
            textwrap.fill(printable(note), 100, subsequent_indent="  " * note.startswith("- "), break_on_hyphens=False)
            for note in self.notes
        ]
        return "\n".join([printable(self.title), *rows, *notes])

    def _repr_html_(self) -> str:
        lines = [f"<p><b>{html.escape(self.title)}</b></p><table>"]
        for number, row in enumerate(zip(*(cells for cells, _ in laid_out(self)), strict=True)):
            tag = "td" if number else "th"
            lines.append("<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>")
        return "".join([*lines, "</table>", *(f"<p>{html.escape(note)}</p>" for note in self.notes)])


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
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """Without its middle, if it is too long. The end of a name says more than its start."""
    return text if len(text) <= most else f"{text[: most // 3]}...{text[most // 3 + 3 - most :]}"


def _missing(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _cells(name: str, values: Sequence[Any]) -> list[str]:
    """One column as text. Floats share a format, so that their digits line up."""
    floats = [abs(v) for v in values if isinstance(v, float) and math.isfinite(v)]
    largest = max(floats, default=0.0)
    if name.endswith("share"):
        style = ".1%"
    elif name in ("estimate", "standard_error") and not 0.01 <= min(floats, default=1) <= largest < 1e6:
        style = ".5g"
    elif name in ("h", "r", "sigma", "strength", "p_value") or 0 < largest < 0.01 or largest >= 1e13:
        style = ".4g"
    else:
        style = ",.2f" if largest >= 20 or name in ("fit_gained", "penalty_paid") else ".4f"

    def cell(value: Any) -> str:
        if _missing(value):
            return ""
        if isinstance(value, float):
            return format(value, style)
        return f"{value:,}" if isinstance(value, numbers.Integral) else printable(str(value))

    return [cell(value) for value in values]


def laid_out(table: Table) -> Iterator[tuple[list[str], bool]]:
    """Each column's header and cells, and whether it is text."""
    half = MOST_ROWS // 2
    for name, values in table.columns.items():
        if values is None:
            continue
        cut = len(values) > MOST_ROWS and not table.whole
        values = [*values[:half], *values[-half:]] if cut else values
        values = [v.item() if isinstance(v, np.generic) else v for v in values]
        if not all(map(_missing, values)):
            cells = _cells(name, values)
            cells = [*cells[:half], "...", *cells[half:]] if cut else cells
            yield [printable(name), *cells], any(isinstance(v, str) for v in values)


class Result(ABC):
    """An immutable record that prints as tables and converts to a DataFrame."""

    @abstractmethod
    def _tables(self) -> list[Table]: ...

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame": ...

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._tables()))

    def _repr_html_(self) -> str:
        return "".join(map(Table._repr_html_, self._tables()))


class ResultMapping(Result, Mapping[str, Member]):
    """A result that is also a read-only mapping from names."""

    _members: Mapping[str, Member]

    def __getitem__(self, name: str) -> Member:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
