"""`saliency`: each weight scaled by the curvature of the loss along it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch, without_padding
from eaic_jax.core.data import Data, as_data
from eaic_jax.core.errors import EAICError, running_users_code, some_of, whole_number
from eaic_jax.core.family import Family
from eaic_jax.core.meshes import is_on_mesh
from eaic_jax.core.model import Forward, Model, as_model
from eaic_jax.core.progress import progress
from eaic_jax.curvature.gathering import on_one_device
from eaic_jax.curvature.outputs import random_root
from eaic_jax.likelihood.chunks import Chunker
from eaic_jax.likelihood.terms import at_dispersion
from eaic_jax.tensors.named import leaf_names


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _add_probe(
    forward: Forward, family: Family, sums: Any, params: Any, state: Any, batch: Batch, dispersion: Any, number: Any
) -> Any:
    """The rows' random signs are independent, so the square of their sum is, on average, the sum of their squares."""
    output, pull = jax.vjp(lambda theta: forward(theta, state, batch.x, jax.random.key(0), False)[0], params)
    (gradient,) = pull(random_root(at_dispersion(family, dispersion), output, batch, jax.random.key(number)))
    return jax.tree.map(lambda total, more: total + jnp.square(more.astype(total.dtype)), sums, gradient)


def saliency(model: Model, data: Data, *, probes: int = 512) -> Any:
    """`abs(theta) * sqrt(curvature)` for each parameter, as a pytree. Give it as `importance=` to `sweep`.

    The curvature is the diagonal of the Gauss-Newton matrix of the mean loss, so half the square of a saliency is what
    zeroing that weight alone would add to the loss at a minimum. Rescaling ReLU layers doesn't change it.

    Args:
        probes: At least this many backward passes, each over part of the data with random signs. A saliency's error
            is about `1 / sqrt(2 * probes)` of it, and the same arguments give the same result.
    """
    model, data, probes = as_model(model), as_data(data), whole_number("probes", probes)
    evaluator = on_one_device(model, data)
    data = evaluator.data
    dispersion, model = evaluator.fit().coupled_dispersion or 0.0, evaluator.model
    rows = min(max(data.rows // probes, 1), evaluator.chunks.plan(next(data.batches()))[0])
    chunker, count, passes = Chunker(model, data, rows, evaluator.placement), 0, 0
    with evaluator.placement.running(), progress("Finding curvature", max(probes, data.rows / rows)) as advance:
        sums = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.promote_types(leaf.dtype, "float32")), model.params)
        while count < probes:
            for chunk in chunker():
                arguments = (model.params, model.state, without_padding(chunk.batch), dispersion, np.uint32(count))
                with running_users_code("The model's gradient"):
                    sums = _add_probe(model.forward, model.family, sums, *arguments)
                count += 1
                advance(1)
            passes += 1
        scale = 1 / math.sqrt(passes * data.n)
        found = jax.tree.map(
            lambda theta, total: jnp.abs(theta).astype(total.dtype) * jnp.sqrt(total) * scale, model.params, sums
        )
        finite = [bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(found)]
    if not all(finite):
        names = [name for name, good in zip(leaf_names(found), finite, strict=True) if not good]
        raise EAICError(
            f"The curvature is NaN or infinite for {some_of(names)}. Look for a root or a log of 0 in the model."
        )
    # A sweep then puts them wherever the model lies.
    return jax.tree.map(lambda a: np.asarray(a) if a.dtype == np.float64 or is_on_mesh(a) else a, found)
