"""A table of fits made elsewhere, as Scores."""

import re

import numpy as np

from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.score import Score
from eaic_jax.tables.cells import column_named, refuse_cells, tidy, usable
from eaic_jax.tables.files import TableFile, read_table

_NUMBERS = ("log_likelihood", "k", "n", "k_eff")


def read_scores(file: TableFile) -> dict[str, Score]:
    """From the columns name, log_likelihood and k, and n and k_eff if they are there."""
    wanted = " ".join([*_NUMBERS, "log likelihood log-likelihood k eff"])
    table, _ = read_table(file, wanted)
    table = table.rename(columns=lambda name: re.sub(r"[ -]", "_", tidy(name).lower()))
    names, columns = column_named(table, "name"), {}
    refuse_cells(names.isna() | (names.map(tidy) == ""), names, "but every model needs a name.")
    refuse_cells(names.map(tidy).duplicated(), names, "which an earlier row has too. Give each model its own name.")
    for field in (*_NUMBERS[:2], *(field for field in _NUMBERS[2:] if field in table)):
        column = usable(column_named(table, field))
        refuse_cells(column.notna() & (column.dtype == "category"), column, "but it must be a number.")
        refuse_cells(column.isna() & (field in _NUMBERS[:2]), column, "but every model needs one.")
        columns[field] = [None if np.isnan(value) else value for value in column.astype(float).tolist()]
    if not len(names):
        raise EAICError(f"{file.path} has no rows below its header.")
    scores = {}
    for place, (row, name) in enumerate(names.items()):
        with concerning(f"Row {row}"):
            scores[tidy(name)] = Score.from_values(**{field: values[place] for field, values in columns.items()})
    return scores
