"""The loss of the best constant prediction, against which a model's gain is measured."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.devices import host_device
from eaic_jax.core.family import Family
from eaic_jax.likelihood import terms
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.likelihood.families import FAMILIES, Linked


@functools.partial(jax.jit, static_argnums=0)
def _loss_and_slope(family: Family, constant: jax.Array, batch: Batch) -> Any:
    def loss(constant: jax.Array) -> jax.Array:
        shape = batch.y.shape + (constant.shape[-1:] if family.vector_output else ())
        return terms.losses(family, terms.predictor(family, jnp.broadcast_to(constant, shape), batch), batch).sum()

    return jax.value_and_grad(loss)(constant)


def _joined(family: Family, batches: list[Batch]) -> Batch:
    """All the responses, with a column for each position on y's last axis. Short sequences get weights of 0."""
    by_column = not family.vector_output and batches[0].y.ndim > 1
    width = max(batch.y.shape[-1] for batch in batches)

    def flat(array: np.ndarray) -> np.ndarray:
        if by_column:
            return np.pad(array.reshape(-1, array.shape[-1]), ((0, 0), (0, width - array.shape[-1])))
        return array.reshape(-1, *array.shape[batches[0].y.ndim :])

    return jax.tree.map(lambda *arrays: np.concatenate([flat(a) for a in arrays], dtype=np.float64), *batches)


def _start(family: Family, batch: Batch, classes: tuple[int, ...]) -> np.ndarray:
    """The link of the mean response, less the mean offset: the answer itself in the simple cases."""
    if family.vector_output:
        return np.zeros(classes)

    def total(values: Any) -> np.ndarray:
        return (batch.weights * np.where(batch.weights > 0, values, 0)).sum(axis=0)

    with np.errstate(invalid="ignore"):
        mean = total(batch.y) / total(1 if batch.trials is None else batch.trials)
        shift = 0 if batch.offset is None else total(batch.offset) / total(1)
    return np.nan_to_num(np.asarray(family.link(jnp.asarray(mean))) - shift, nan=0, posinf=50, neginf=-50)


def baseline_loss(evaluator: Evaluator) -> float:
    """The least loss of a prediction that ignores x, with the same offset: a constant per output or class."""
    family = evaluator.model.family
    frequencies, batches, classes = None, [], ()
    for batch in evaluator.data.batches():
        classes = classes or evaluator.chunks.plan(batch)[1][-1:]
        if family == FAMILIES["categorical"] and batch.offset is None:  # Needs no logit per token and class.
            live = batch.weights > 0
            counts = np.bincount(batch.y[live].astype(np.intp), batch.weights[live], minlength=classes[0])
            frequencies = counts if frequencies is None else frequencies + counts
        else:
            batches.append(batch._replace(x=None))
    if frequencies is not None:
        seen = frequencies[frequencies > 0]
        return float(-seen @ np.log(seen / seen.sum()))

    batch = _joined(family, batches)
    with jax.enable_x64(True), jax.default_device(host_device()), jax.set_mesh(None):
        start = _start(family, batch, classes)

        def objective(constant: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = jax.device_get(_loss_and_slope(family, constant.reshape(start.shape), batch))
            return (float(loss), slope.ravel()) if np.isfinite(loss) else (np.inf, np.zeros(start.size))

        if family == FAMILIES["gaussian"] or (isinstance(family, Linked) and batch.offset is None):
            return objective(start)[0]
        from scipy.optimize import minimize

        best = min((start.ravel(), np.zeros(start.size)), key=lambda constant: objective(constant)[0])
        with np.errstate(invalid="ignore"):
            return float(minimize(objective, best, jac=True, method="L-BFGS-B", options={"ftol": 1e-13}).fun)
