"""Design matrices in memory: dense and aligned, so that JAX reads them in place, or as sparse rows."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from eaic_jax.adapters.linear import SparseRows
from eaic_jax.core.errors import EAICError
from eaic_jax.core.shapes import aligned_empty
from eaic_jax.core.threads import in_threads

MOST_COEFFICIENTS = 2**13
"""Their curvature is a square matrix, of 512 MB at this size."""
_COPIED_AT_ONCE = 2**18


def check_size(rows: int, stored: int, coefficients: int, cause: str) -> None:
    """Refuse a design with `stored` numbers in each row, before any memory is taken."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36
    if coefficients > MOST_COEFFICIENTS:
        problem = f"has {coefficients:,} coefficients, over the limit of {MOST_COEFFICIENTS:,}"
    elif 8 * rows * stored > memory / 3:
        problem = f"needs {8 * rows * stored / 2**30:,.0f} GB, over a third of this machine's memory"
    else:
        return
    raise EAICError(f"The design is too large: it {problem}. {cause}")


def dense(source: np.ndarray | Sequence[np.ndarray], rows: int) -> np.ndarray:
    """A float64 copy of a matrix, or of a list of columns."""
    is_matrix = isinstance(source, np.ndarray)
    matrix = aligned_empty((rows, source.shape[1] if is_matrix else len(source)), np.dtype(np.float64))
    step = max(_COPIED_AT_ONCE // max(matrix.shape[1], 1), 1024)

    def copy(start: int) -> None:
        part = slice(start, start + step)
        matrix[part] = source[part] if is_matrix else np.array([column[part] for column in source], np.float64).T

    list(in_threads(copy, range(0, rows if matrix.size else 0, step)))
    return matrix


def sparse(matrix: Any) -> SparseRows:
    rows = scipy.sparse.csr_array(matrix)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    lengths = np.diff(rows.indptr)
    filled = np.arange(max(lengths.max(initial=0), 1)) < lengths[:, None]
    columns, values = (aligned_empty(filled.shape, np.dtype(dtype)) for dtype in (np.int32, np.float64))
    for array, entries in ((columns, rows.indices), (values, rows.data)):
        array[...] = 0
        array[filled] = entries
    return SparseRows(columns, values)


def row_sums(x: Any) -> np.ndarray:
    """A row's sum is missing or infinite if any of its values is."""
    with np.errstate(all="ignore"):
        return np.einsum("ij->i", x.values if isinstance(x, SparseRows) else x)


def first_row(x: Any, width: int) -> np.ndarray:
    return np.bincount(x.columns[0], x.values[0], width) if isinstance(x, SparseRows) else x[0].copy()


def as_operator(x: Any, width: int) -> Any:
    """Something that `@` multiplies."""
    if not isinstance(x, SparseRows):
        return x
    starts = np.arange(0, x.values.size + 1, x.values.shape[1])
    return scipy.sparse.csr_array((x.values.ravel(), x.columns.ravel(), starts), (len(x.values), width))


def with_columns(x: Any, width: int, more: np.ndarray) -> Any:
    if isinstance(x, SparseRows):
        return sparse(scipy.sparse.hstack([as_operator(x, width), scipy.sparse.csr_array(more)]))
    return dense([*x.T, *more.T], len(x))
