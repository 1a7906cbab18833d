"""`audit`: a checkpoint's counts, with no model code."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from eaic_jax.auditing.audit_results import CURVE, Audit, Steps
from eaic_jax.auditing.units import count_units, matrices
from eaic_jax.core.display import read_only
from eaic_jax.core.errors import concerning, finite, whole_number
from eaic_jax.core.files import is_location
from eaic_jax.core.progress import progress
from eaic_jax.counting.counter import count_above
from eaic_jax.counting.counts import Counts, check_cells, count_tensors
from eaic_jax.counting.grid import Grid, make_grid
from eaic_jax.tensors.checkpoints import Checkpoint
from eaic_jax.tensors.chosen import Tensors
from eaic_jax.tensors.selection import Patterns, natural_order
from eaic_jax.tensors.sources import checkpoints_of, choose, unstacked

Opener = Callable[[], tuple[Checkpoint, Tensors]]


def _openers(source: Any) -> list[Callable[[], Checkpoint]]:
    if not (isinstance(source, list | tuple) and source and all(map(is_location, source))):
        return checkpoints_of(source)
    paths = [os.fspath(each) for each in source]
    # A shell puts step_1000 before step_200.
    if paths == sorted(paths) and len({re.sub("[0-9]+", "", path) for path in paths}) == 1:
        paths.sort(key=natural_order)
    return [opener for path in paths for opener in checkpoints_of(path)]


def _steps(earlier: list[Opener], last: Tensors, label: str, grid: Grid, of_last: Counts) -> Steps:
    rows, h = [], grid.values
    with progress("Counting checkpoints", len(earlier) + 1) as advance:
        for opener in earlier:
            checkpoint, tensors = opener()
            with concerning(checkpoint.label):
                counts = count_tensors(tensors, Grid(h, False, False) if rows else grid, extra_r=[0])
            h = counts._grid.thresholds(counts.sigma)
            nonzero = counts._census.tally.k_eff(np.zeros(len(tensors.arrays), np.intp))[0, 0]
            rows.append((checkpoint.label, counts.k, counts.sigma, counts.k - nonzero, counts.k_eff))
            advance(1)
        above = count_above(last.arrays, np.append(0, h)).sum(axis=0)
    rows.append((label, of_last.k, of_last.sigma, of_last.k - above[0], above[1:].reshape(h.shape)))
    names, *columns = zip(*rows, strict=True)
    return Steps(names, read_only(h), *map(read_only, columns))


def audit(
    source: Any,
    r: Any = None,
    *,
    h: Any = None,
    include: Patterns = None,
    exclude: Patterns = None,
    depth: int | None = None,
    units: bool = False,
    log_likelihood: float | None = None,
    curves: bool = True,
) -> Audit:
    """Count a checkpoint's parameters in total, by layer and by tensor.

    Args:
        source: A checkpoint's file or folder, "hf://org/name", or anything that `count` takes. Given a list of
            paths, or the folder of a run, the result is about the last, and `.steps` has k_eff for them all.
        r: Thresholds in units of sigma. The default is 0.1. Or give `h`.
        include: Glob patterns. One that matches parameters narrows the count to those. One that matches only
            tensors which are left out by default adds them, and "*" takes every float tensor.
        exclude: Glob patterns for tensors to leave out.
        depth: How many components of a name make a layer. By default, up to the first number.
        units: Also count the rows and columns that lie wholly at or below h. This reads the tensors once more.
        log_likelihood: The model's, summed over its training data, for AIC and EAIC.
        curves: Also count over the fixed grid that `plot` and `write_html` show. Without it, a few thresholds take
            about half the time.
    """
    grid, known = make_grid(r, h), None if log_likelihood is None else finite("log_likelihood", log_likelihood)
    depth = None if depth is None else whole_number("depth", depth)

    def opened(opener: Callable[[], Checkpoint]) -> tuple[Checkpoint, Tensors]:
        checkpoint = unstacked(opener())
        return checkpoint, choose(checkpoint, include, exclude)

    *earlier, last = (functools.partial(opened, opener) for opener in _openers(source))
    for opener in earlier:  # To refuse a bad one before the counting. They aren't kept, since some are read whole.
        opener()
    checkpoint, tensors = last()
    check_cells(len(tensors.arrays), grid.values.size)
    shapes = {name: tuple(array.shape) for name, array in zip(tensors.names, tensors.arrays, strict=True)}
    as_matrices = matrices(shapes) if units else None
    with concerning(checkpoint.label):
        counts = count_tensors(tensors, grid, extra_r=CURVE if curves else CURVE[:1])
    return Audit(
        **vars(counts),
        source=checkpoint.label,
        shapes=tuple(shapes.values()),
        dtypes=tuple(array.dtype.name for array in tensors.arrays),
        depth=depth,
        curves=curves,
        notes=tuple(checkpoint.notes),
        log_likelihood=known,
        dispersions=checkpoint.record.get("dispersions", 0),
        units=count_units(tensors.arrays, as_matrices, grid.thresholds(counts.sigma).ravel()) if as_matrices else None,
        steps=_steps(earlier, tensors, checkpoint.label, grid, counts) if earlier else None,
    )
