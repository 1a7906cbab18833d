"""A table of models as JSON or CSV."""

import json
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def as_json(table: "pd.DataFrame") -> str:
    """`{"models": [...]}` at full precision. JSON has no NaN or infinity, so those are null."""

    def value(cell: Any) -> Any:
        return None if isinstance(cell, float) and not math.isfinite(cell) else cell

    records = table.reset_index().to_dict("records")
    return json.dumps({"models": [{key: value(cell) for key, cell in row.items()} for row in records]}, indent=2)


def as_csv(table: "pd.DataFrame") -> str:
    return table.to_csv(lineterminator="\n").rstrip("\n")
