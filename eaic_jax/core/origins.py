"""Where a data set's rows and response came from, as far as a fair comparison needs to know."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.core.observations import Observations, fingerprint

_SAMPLED_COLUMNS = 8


class Transform(NamedTuple):
    """A response that is a monotone function of a column, such as log(y)."""

    expression: str
    column: str
    observations: Observations
    """Of the column itself."""
    log_slopes: np.ndarray
    """For each row, what turns the response's log-density into the column's."""


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    notes: tuple[str, ...] = ()
    rows: tuple[int, int] | None = None
    """Fingerprints of the rows' labels and of their cells, if they are only part of a table."""
    transform: Transform | None = None

    def has_other_rows(self, other: "Origin") -> bool:
        """Counts or labels alone can agree by chance. A shuffle changes the labels, and a new column the cells."""
        return bool(self.rows and other.rows and self.rows[0] != other.rows[0] and self.rows[1] != other.rows[1])


def rows_of(table: Any, used: np.ndarray) -> tuple[int, int] | None:
    """For `Origin.rows`, given a DataFrame and the positions of the rows that were used."""
    import pandas as pd
    from pandas import util

    if len(used) == len(table) and table.index.equals(pd.RangeIndex(len(table))):
        return None
    part = table.iloc[:, :_SAMPLED_COLUMNS].select_dtypes(["number", "bool", "category", "string"]).iloc[used]
    hashed = (part.index, part if part.shape[1] else part.index)
    labels, cells = (util.hash_pandas_object(each, index=False).to_numpy() for each in hashed)  # pyright: ignore
    return fingerprint(labels), fingerprint(cells)
