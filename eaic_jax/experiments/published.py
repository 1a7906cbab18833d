"""One of the paper's tables, beside ours."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from eaic_jax.core.display import Result, Table, frame

if TYPE_CHECKING:
    import pandas as pd

Rows = Mapping[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, repr=False)
class Reproduction(Result):
    title: str
    ours: Rows
    published: Rows
    """It may lack some of our fields."""
    notes: Sequence[str]

    @property
    def _fields(self) -> list[str]:
        return list(next(iter(self.ours.values())))

    def to_frame(self) -> "pd.DataFrame":
        columns: dict[str, Any] = {"name": list(self.ours)}
        for field in self._fields:
            columns[field] = [row[field] for row in self.ours.values()]
            if all(field in row for row in self.published.values()):
                columns[f"published_{field}"] = [self.published[name][field] for name in self.ours]
        return frame(columns, index="name")

    def _tables(self) -> list[Table]:
        rows = [row for name, ours in self.ours.items() for row in (ours, self.published[name])]
        columns = {"name": [name for name in self.ours for _ in range(2)], "source": ["ours", "paper"] * len(self.ours)}
        return [
            Table(self.title, columns | {field: [row.get(field) for row in rows] for field in self._fields}, self.notes)
        ]
