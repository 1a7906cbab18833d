"""Results as JSON or CSV."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from eaic_jax.core.display import Columns, printable

_ROWS_AT_ONCE = 2**14


def _json(value: Any) -> str:
    """JSON has no NaN or infinity, so those are null. Text is kept to ASCII, so it can't steer a terminal."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(name)}: {_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, np.ndarray):  # A checkpoint may have millions of these numbers.
        return orjson.dumps(np.ascontiguousarray(value), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    value = value.item() if isinstance(value, np.generic) else value
    return "null" if isinstance(value, float) and not math.isfinite(value) else json.dumps(value)


def json_parts(fields: Mapping[str, Any]) -> Iterator[str]:
    """At full precision, with a line for each field, or for each item of a list."""
    for place, (name, value) in enumerate(fields.items()):
        yield f"{',' if place else '{'}\n  {json.dumps(name)}: "
        if isinstance(value, list) and value:
            yield from (f"{',' if number else '['}\n    {_json(item)}" for number, item in enumerate(value))
            yield "\n  ]"
        else:
            yield _json(value)
    yield "\n}\n"


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe marks it as text."""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return None if isinstance(value, float) and math.isnan(value) else value


def _cells(values: Any) -> Iterable[Any]:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf" and values.size and not np.isinf(values).any():
        return _json(values)[1:-1].replace("null", "").split(",")
    return map(_cell, values.tolist() if isinstance(values, np.ndarray) else values)


def csv_parts(columns: Columns) -> Iterator[str]:
    rows = len(next(iter(columns.values())))
    for start in range(0, max(rows, 1), _ROWS_AT_ONCE):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows([map(_cell, columns)] * (start == 0))
        writer.writerows(zip(*(_cells(v[start : start + _ROWS_AT_ONCE]) for v in columns.values()), strict=True))
        yield text.getvalue()
