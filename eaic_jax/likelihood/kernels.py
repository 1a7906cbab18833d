"""The compiled steps of an evaluation.

The model and the family are separate programs, so that the family can run in float64 while the user's code
keeps its own types.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from eaic_jax.core.batch import Batch
from eaic_jax.core.family import Family
from eaic_jax.core.model import Forward
from eaic_jax.likelihood import terms

Edit = Callable[[Any, Any, jax.Array], Any]
"""(params, what all the variants share, one variant's setting) -> that variant's params."""

# At full precision, XLA's own GPU matrix kernels are no faster than cuBLAS, and take seconds each to tune.
_LIBRARY_PRODUCTS = {"xla_gpu_enable_triton_gemm": False}


def _for_first(count: jax.Array, function: Callable[[jax.Array], Any], inputs: jax.Array) -> Any:
    """`lax.map` over the first `count` inputs only. One program serves every count, with the same rounding."""
    if len(inputs) == 1:
        return jax.tree.map(lambda result: result[None], function(inputs[0]))
    shapes = jax.eval_shape(function, inputs[0])
    empty = jax.tree.map(lambda shape: jnp.zeros((len(inputs), *shape.shape), shape.dtype), shapes)

    def fill(i: jax.Array, results: Any) -> Any:
        return jax.tree.map(lambda stack, result: stack.at[i].set(result), results, function(inputs[i]))

    return lax.fori_loop(jnp.int32(0), count, fill, empty)


def evaluate(forward: Forward, params: Any, state: Any, x: Any, seed: Any = 0) -> Any:
    # Accelerators would otherwise multiply float32 with 10 bits of precision or fewer.
    with jax.default_matmul_precision("highest"):
        return forward(params, state, x, jax.random.key(seed), False)[0]


@functools.partial(jax.jit, static_argnums=0, compiler_options=_LIBRARY_PRODUCTS)
def output(forward: Forward, params: Any, state: Any, x: Any, seed: Any) -> Any:
    """The model's output in evaluation mode, as a stack of one."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], evaluate(forward, params, state, x, seed))


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=_LIBRARY_PRODUCTS)
def edited_outputs(
    forward: Forward, edit: Edit, params: Any, state: Any, x: Any, shared: Any, settings: jax.Array, count: Any
) -> jax.Array:
    """A stack of outputs, one for each variant of the parameters."""

    def variant(setting: jax.Array) -> jax.Array:
        # The barrier keeps the edit out of the model's own fusions, so that it rounds as `output` does.
        return evaluate(forward, lax.optimization_barrier(edit(params, shared, setting)), state, x)

    if forward.is_linear:  # One product with all the variants reads the design once.
        return jax.vmap(variant)(settings)
    return _for_first(count, variant, settings)


@functools.partial(jax.jit, static_argnums=0)
def nested_outputs(forward: Forward, params: Any, state: Any, x: Any, ranks: jax.Array, limits: jax.Array) -> jax.Array:
    """A linear model's outputs with the slopes whose ranks exceed each limit, from running sums."""
    order = jnp.argsort(-ranks, stable=True)
    return forward.running_outputs(params, state, x, order)[jnp.searchsorted(-ranks[order], -limits)]


class Sums(NamedTuple):
    row_loss: Any
    totals: Any
    """The loss, which is infinite if any prediction isn't valid, and the family's measure."""


def _by_row(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).sum(axis=1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def sums(family: Family, measured: bool, outputs: jax.Array, count: Any, batch: Batch) -> Sums:
    family = terms.at_dispersion(family, 0.0)  # Enough to tell which outputs are valid.

    def one(output: jax.Array) -> Sums:
        eta = terms.predictor(family, output, batch)
        finite = jnp.isfinite(eta).all(axis=-1) if family.vector_output else jnp.isfinite(eta)
        loss = lax.optimization_barrier(terms.losses(family, eta, batch))  # Or each use would compute it again.
        row_loss = _by_row(jnp.where(finite & jnp.isfinite(loss), loss, jnp.inf))
        measure = terms.measures(family, eta, batch).sum() if measured and family.metric else 0.0
        return Sums(row_loss, jnp.stack([row_loss.sum(), measure]))

    return _for_first(count, one, outputs)


@functools.partial(jax.jit, static_argnums=0)
def data_sums(family: Family, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """What no model changes.

    By row: the constant, the observations, those with a density, the weight x trials, and the precision. And each
    observation's precision, if the family needs them.
    """
    amount = batch.weights * (1 if batch.trials is None else batch.trials)
    precisions = terms.precisions(family, batch)
    observed = [
        jnp.where(batch.weights > 0, v, 0.0) for v in (1.0, terms.spread_out(family, batch), amount, precisions)
    ]
    by_row = jnp.stack([_by_row(values) for values in (terms.constants(family, batch), *observed)])
    return by_row, precisions.reshape(len(precisions), -1)[:, : None if family.has_remainder else 0]
