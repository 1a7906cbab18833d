"""Dealing a data set's rows into folds."""

import numbers
from typing import Any

import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.errors import EAICError, whole_number
from eaic_jax.core.family import Family


def make_folds(folds: Any, batch: Batch, family: Family, seed: int) -> np.ndarray:
    """Each row's fold, from 0, or -1 for a row with no observation."""
    live, found = batch.live_rows(), np.full(batch.rows, -1)
    if isinstance(folds, numbers.Number):
        if (count := whole_number("folds", folds, 2)) > len(live):
            raise EAICError(f"folds={folds} is more than the {len(live):,} rows that hold an observation.")
        rows = np.random.default_rng(whole_number("fold_seed", seed, 0)).permutation(live)
        if batch.y.size == batch.rows and (family.labels or (family.name == "binomial" and batch.trials is None)):
            rows = rows[np.argsort(batch.y.ravel()[rows], kind="stable")]  # Each fold gets its share of each class.
        found[rows] = np.arange(len(rows)) % count
        return found
    labels = np.asarray(folds)
    if labels.shape != (batch.rows,) or (labels[live] != labels[live]).any():
        raise EAICError(f"folds must be a number, or a label for each of the {batch.rows:,} rows with none missing.")
    found[live] = np.unique(labels[live].astype(str) if labels.dtype == object else labels[live], return_inverse=True)[
        1
    ]
    if not found.max():
        raise EAICError("folds gives every row the same label, which leaves nothing to train on.")
    return found
