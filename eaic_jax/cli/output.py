"""Printing a result in the format that was asked for."""

import enum
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from eaic_jax.core.errors import EAICError


class Format(enum.StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
PlotOption = Annotated[Path | None, typer.Option(help="Also write a plot, as .png, .svg or .pdf.", metavar="FILE")]
_IMAGES = (".png", ".svg", ".pdf")


def check_outputs(sources: list[str], html: Path | None, plot: Path | None) -> None:
    """Before the work."""
    from eaic_jax.core.files import PAGES, as_report

    if html:
        as_report(html, PAGES, sources)
    if plot and as_report(plot, _IMAGES, sources).suffix.lower() not in _IMAGES:
        raise EAICError(f"--plot needs a name that ends in {' or '.join(_IMAGES)}, but got {plot}.")


def tell(notes: Iterable[str]) -> None:
    from eaic_jax.core.display import printable

    for note in notes:
        print(printable(note), file=sys.stderr)


def show(result: Any, style: Format, table: Any = None, fields: Any = None, more: Any = None) -> None:
    """A result whose table has a row for each model. JSON also gets `fields`, and for each model's name, `more`."""
    from eaic_jax.report import formats

    if style == Format.table:
        print(result)
        return
    table = (result.to_frame() if table is None else table).reset_index()
    if style == Format.csv:
        sys.stdout.writelines(formats.csv_parts(table.to_dict("list")))
        tell(getattr(result, "notes", ()))
    else:
        models = [row | (more or {}).get(row["name"], {}) for row in table.to_dict("records")]
        sys.stdout.writelines(formats.json_parts({"models": models} | (fields or {})))
