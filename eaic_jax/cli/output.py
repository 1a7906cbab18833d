"""Printing a result in the format that was asked for."""

import enum
import sys
from typing import Annotated, Any

import typer


class Format(enum.StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]


def show(result: Any, style: Format) -> None:
    """A result with a row for each model."""
    from eaic_jax.report import formats

    if style == Format.table:
        print(result)
        return
    columns = result.to_frame().reset_index().to_dict("list")
    parts = formats.csv_parts(columns) if style == Format.csv else formats.json_parts(formats.as_models(columns))
    sys.stdout.writelines(parts)
