"""Reading CSV, TSV, Parquet and xlsx files. The header is the row that has the names which the caller wants."""

import csv
import dataclasses
import io
import re
import tempfile
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eaic_jax.core.errors import EAICError, nearest, one_of, reading, some_of
from eaic_jax.core.files import Location
from eaic_jax.tables.cells import tidy
from eaic_jax.tables.decimals import with_numbers
from eaic_jax.tables.totals import total_rows

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of preference, since almost any bytes are valid in the last."""
_MOST_TITLE_ROWS = 50
_SPARE_CELLS = 2
_TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?")


@dataclasses.dataclass(frozen=True)
class TableFile:
    path: Location
    sep: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    encoding: str | None = None


def mentions(text: str, name: str) -> bool:
    return bool(name) and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _fit(cells: Sequence[Any], wanted: str) -> tuple[int, int]:
    """How well a row serves as the header: by the wanted names that it has, and then by its cells of text."""
    names = {tidy(cell) for cell in cells if isinstance(cell, str) and re.search(r"[^\W\d]", cell)}
    return sum(mentions(wanted.lower(), name.lower()) for name in names), len(names)


def _separator(line: str) -> str:
    """DuckDB's choice, from a header alone. In the rows, decimal commas would mislead it."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        (sample := Path(folder, "header.csv")).write_text(f"{line}\n", "utf-8")
        found = db.execute("select Delimiter from sniff_csv(?, all_varchar=true, strict_mode=false)", [str(sample)])
        return found.fetchall()[0][0]


def _parsed(text: str, sep: str, **options: Any) -> pd.DataFrame:
    settings: Any = {"header": None, "dtype": str, "na_filter": False, "skip_blank_lines": False, "index_col": False}
    return pd.read_csv(io.StringIO(text), sep=sep, skipinitialspace=sep != " ", **settings, **options)


def _refuse_short_rows(grid: pd.DataFrame, text: str, sep: str, path: Path) -> None:
    """A row that lacks a cell may have the rest in the wrong columns. A last column of notes may be left off."""
    filled = (grid.notna() & grid.ne("")).to_numpy()
    last = int(np.flatnonzero(filled[0])[-1])
    suspects = ~filled[:, last] & (filled.sum(axis=1) > 1)
    if suspects.any() and grid.iloc[1:, last][filled[1:, last]].str.match(r"[-+]?[\d.,]+\s*$").mean() > 0.5:
        lengths = np.array([len(row) for row in csv.reader(io.StringIO(text, newline=""), delimiter=sep)])
        if len(lengths) == len(grid) and (short := suspects & (lengths <= last))[:-1].any():
            raise EAICError(
                f"Row {grid.index[short.argmax()]} of {path} has fewer cells than the header. Add the empty ones."
            )


def _read_text(file: TableFile, path: Path, wanted: str) -> tuple[pd.DataFrame, str]:
    import charset_normalizer

    data = path.read_bytes()
    if file.encoding:
        text = data.decode(file.encoding).removeprefix("\ufeff")
    elif readings := charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=np.inf):
        text = str(min(readings, key=lambda each: _ENCODINGS.index(each.encoding)))
    else:
        raise EAICError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Give --encoding, or save it as CSV.")
    skip, wanted_words = file.skip_rows or 0, set(re.findall(r"\w+", wanted.lower()))
    lines = re.split(r"\r\n|\r|\n", text[: 2**22], maxsplit=skip + _MOST_TITLE_ROWS)[: skip + _MOST_TITLE_ROWS]
    words = {i: set(re.findall(r"\w+", unicodedata.normalize("NFC", line).lower())) for i, line in enumerate(lines)}
    hits = {i: len(words[i] & wanted_words) for i in range(skip, len(lines)) if words[i]}
    if not hits:
        raise EAICError(f"{path} has no rows{' after those skipped' * bool(skip)}.")
    headers = []
    for number in sorted(hits, key=lambda i: -hits[i])[:3] if file.skip_rows is None else list(hits)[:1]:
        sep = file.sep or _separator(lines[number])
        cells = _parsed(lines[number] + '"' * (lines[number].count('"') % 2), sep).iloc[0].tolist()
        headers.append((_fit(cells, wanted), -number, sep, len(cells)))
        if len(cells) > 1 and number == min(hits) and headers[-1][0][0] >= 2:
            break
    _, before, sep, width = max(headers)
    body = re.split(r"\r\n|\r|\n", text, maxsplit=-before)[-1] if before else text
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        grid = _parsed(body, sep, names=range(width + _SPARE_CELLS))
    grid = grid.set_axis(grid.index - before + 1)
    _refuse_short_rows(grid, body, sep, path)
    return grid, sep


def _read_workbook(file: TableFile, path: Path, wanted: str) -> pd.DataFrame:
    # Its warnings are about styles and other parts of a workbook that hold no data.
    with warnings.catch_warnings(action="ignore", category=UserWarning), pd.ExcelFile(path, engine="openpyxl") as book:
        names = list(map(str, book.sheet_names))
        grids, fits = {}, {}
        for name in names if file.sheet is None else [one_of("--sheet", file.sheet, names)]:
            grid: Any = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
            grid = grid.set_axis(grid.index + 1).iloc[file.skip_rows or 0 :]
            rows = [_fit(row, wanted) for row in grid.head(_MOST_TITLE_ROWS).to_numpy()]
            if used := [i for i, fit in enumerate(rows) if fit[1]]:
                header = max(used, key=rows.__getitem__) if file.skip_rows is None else used[0]
                grids[name], fits[name] = grid.iloc[header:], rows[header][0]
    best = [name for name in fits if fits[name] == max(fits.values())]
    if len(best) != 1:
        raise EAICError(f"Choose a sheet of {path} with --sheet: {some_of(best)}." if best else f"{path} has no rows.")
    return grids[best[0]]


def _below_header(grid: pd.DataFrame, path: Path, is_text: bool) -> tuple[pd.DataFrame, list[str]]:
    """The rows that hold data, under their names, and what to tell the user."""
    names, body, notes = [tidy(cell) for cell in grid.iloc[0]], grid.iloc[1:], []
    filled = (body.notna() & body.ne("")).to_numpy()
    width = max(place for place, name in enumerate(names) if name) + 1
    if is_text and (extra := filled[:, width:].any(axis=1)).any():
        raise EAICError(
            f"Row {body.index[extra.argmax()]} of {path} has more cells than the header, in row {grid.index[0]}. "
            "Quote any cell that holds the separator, or give --sep or --skip-rows."
        )
    # Exports that break into pages repeat the header.
    kept = filled.any(axis=1) & ~(body.iloc[:, :width] == grid.iloc[0, :width]).all(axis=1).to_numpy()
    while len(rows := np.flatnonzero(kept)) > 1 and width > 1:
        place = int(filled[rows[-1]].argmax())
        cell = body.iloc[rows[-1], place]
        is_note = filled[rows[-1]].sum() == 1 and place == 0
        if not (isinstance(cell, str) and (is_note or _TOTAL.fullmatch(cell.strip()))):
            break
        if (body.iloc[:, place] == cell).sum() > 1 or not re.search(r"[^\W\d]", cell):
            break
        kept[rows[-1]] = False
        notes.append(f"Row {body.index[rows[-1]]} ({cell[:40]!r}) is a total or a note, and was left out.")
    named = [place for place in range(width) if names[place]]
    return body.iloc[kept, named].set_axis([names[place] for place in named], axis=1), notes


def read_table(file: TableFile, wanted: str, everything: bool = False) -> tuple[pd.DataFrame, list[str]]:
    """A table, indexed by the file's row numbers, and what to tell the user.

    Only the columns that the text `wanted` mentions are turned into numbers, unless `everything` is.
    """
    path, sep, wanted = Path(file.path).expanduser(), None, unicodedata.normalize("NFC", wanted)
    if file.decimal is not None:
        one_of("--decimal", file.decimal, ".,")
    if file.sep is not None:
        file = dataclasses.replace(file, sep={"\\t": "\t", "tab": "\t"}.get(file.sep, file.sep))
        if len(file.sep or "") != 1:
            raise EAICError(f"--sep must be one character, or 'tab', but is {file.sep!r}.")
    with reading(path, "a table"):
        with path.open("rb") as opened:
            start = opened.read(4)
        if start == b"PAR1":
            table = pd.read_parquet(path)
            table = table.reset_index(drop=table.index.names == [None])
            return table.set_axis(table.index + 1), []
        if start == b"\xd0\xcf\x11\xe0":
            raise EAICError(f"{path} is an old .xls workbook, or has a password. Save it as a plain .xlsx or CSV.")
        is_text = start != b"PK\x03\x04"
        grid, sep = _read_text(file, path, wanted) if is_text else (_read_workbook(file, path, wanted), None)
        table, notes = _below_header(grid, path, is_text)
    if not _fit(table.columns.tolist(), wanted)[0]:
        first = re.search(r"[^\W\d]\w*", wanted)
        raise EAICError(
            f"{path} has none of the columns that were asked for. {nearest(first and first[0], table.columns)} "
            f"If row {grid.index[0]} is not its header, or is split wrongly, give --skip-rows or --sep."
        )
    # A column that is only ever a factor stays text, so that codes such as 1.1 and 1.10 stay apart.
    as_numbers = re.sub(r"\b(C|factor)\(\s*(`[^`]*`|[\w .]+)\s*[,)]", " ", wanted).lower()
    places = [i for i, name in enumerate(table.columns) if everything or mentions(as_numbers, name.lower())]
    text, table = table, with_numbers(table, places, file.decimal, sep)
    if len(totals := table.index[total_rows(table)]):
        notes.append(f"Rows that hold totals were left out: {some_of(totals.tolist())}.")
        table = with_numbers(text.drop(totals), places, file.decimal, sep)
    return table, notes
