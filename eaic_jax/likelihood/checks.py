"""Refusing responses and models for which a likelihood would be a wrong number."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch, refuse, take_rows
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.meshes import to_host
from eaic_jax.likelihood.terms import given_trials

_PROBED_ROWS = 256


def check_response(family: Family, batch: Batch, eta_shape: tuple[int, ...], first_row: int) -> None:
    live = batch.weights > 0
    y = np.where(live, batch.y, np.float64(0))
    skip = "To skip a position, such as padding, give it weight 0."
    outside = live & ~np.asarray(given_trials(family, batch).in_support(y))
    refuse(outside, "y", y, f"but the {family.name} family needs {family.support}. {skip}", first_row)
    if family.labels:
        classes = eta_shape[-1]
        problem = f"out of range: the model has {classes} classes, so labels run from 0 to {classes - 1}. {skip}"
        refuse(y >= classes, "y", y, problem, first_row)


def check_inputs(batch: Batch, first_row: int) -> None:
    """Name a non-finite input. This reads all of x, so it runs only once something has gone wrong."""
    live = np.zeros(batch.rows, bool)
    live[batch.live_rows()] = True
    for path, leaf in jax.tree.leaves_with_path(batch.x):
        values = to_host(leaf)
        bad = ~np.isfinite(values) & live.reshape(-1, *[1] * (values.ndim - 1))
        problem = "so the model's output is NaN or infinite. Fill it in, or drop that row."
        refuse(bad, "x" + jax.tree_util.keystr(path), values, problem, first_row)


def refuse_output(family: Family, batch: Batch, eta: np.ndarray, row: int) -> NoReturn:
    """Say why a row, which is the whole of `batch`, has no finite likelihood."""
    check_inputs(batch, row)
    values = eta[batch.weights > 0]
    if not np.isfinite(values).all():
        raise EAICError(
            f"The model's output for row {row} is NaN or infinite, though its inputs are finite. "
            "Look for an overflow, a log of 0 or bad BatchNorm statistics; mask logits with a finite number."
        )
    raise EAICError(
        f"Row {row} has no finite {family.label} likelihood, with outputs from {values.min():.4g} to "
        f"{values.max():.4g}. The model must give the linear predictor, such as the log of a Poisson mean."
    )


def check_logits(eta: np.ndarray) -> None:
    """Refuse class probabilities in place of logits. `eta` has a row for each observation."""
    inside = (eta > 0) & (eta < 1) & (eta != eta[:, :1])
    if len(eta) >= 4 and inside.any() and (eta >= 0).all() and np.allclose(eta.sum(axis=1), 1, atol=0.01):
        raise EAICError("The model's outputs are probabilities, but logits are needed. Drop the final softmax.")


def probed_rows(batch: Batch) -> np.ndarray:
    rows = batch.live_rows()
    return rows[: min(max(len(rows) // 2, 1), _PROBED_ROWS)]


def check_evaluation_mode(
    run: Callable[[Any, int], np.ndarray], batch: Batch, rows: np.ndarray | None, before: np.ndarray
) -> None:
    """Refuse a model whose output depends on the random key, or on the rest of the batch.

    `run(x, seed)` gives some rows' outputs, and `before` is that for this batch at seed 0. `rows` lists them,
    unless the batch is all of the data.
    """

    def changes(x: Any, seed: int) -> bool:
        # A GPU's atomic sums round differently from run to run.
        noise = 1e-5 * np.ptp(before) + 4 * jnp.finfo(jnp.float32).eps * np.abs(before).max()
        return not (np.abs(run(x, seed) - before) <= noise).all()

    other_x = batch.x
    if rows is not None:
        index = np.full(batch.rows, rows[0])
        index[rows] = rows
        other_x = take_rows(batch.x, index)
    if not changes(other_x, 1):
        return
    fix = "Make the model honour the flag in call=lambda net, x, train: net(x, train=train)."
    if changes(batch.x, 1):
        raise EAICError(f"The model's output changes with the random key, so dropout or noise is still on. {fix}")
    raise EAICError(
        "A row's output changes with the other rows of its batch, as with BatchNorm in training mode. "
        f"{fix} If rows are meant to interact, give a batch_size that holds all of them; curvature can't be found then."
    )
