"""The compiled passes over one chunk of a design. Derivatives come from the family's loss, by autodiff.

A chunk is a stack of blocks of rows. Looping over blocks that fit the cache reads each row from memory once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from eaic_jax.adapters.linear import SparseRows, product
from eaic_jax.core.batch import Batch
from eaic_jax.core.family import Family
from eaic_jax.curvature.outputs import at_the_mean, derivatives, left_out_step, total_loss
from eaic_jax.likelihood.terms import at_dispersion


class Chunk(NamedTuple):
    x: Any
    response: Batch
    blocks: Any
    """How many are filled."""


class Scaling(NamedTuple):
    """The solver's columns are 1 and `(x - shift) * factor`."""

    shift: Any
    factor: Any


def _over_blocks(chunk: Chunk, step: Callable[[Any, Callable[[Any], Any], Any], Any], start: Any) -> Any:
    """Fold `step(total, block_of, number)` over the filled blocks."""

    def body(number: Any, total: Any) -> Any:
        return step(total, functools.partial(jax.tree.map, lambda array: array[number]), number)

    return lax.fori_loop(0, chunk.blocks, body, start) if len(chunk.response.y) > 1 else body(0, start)


def _add_at(total: jax.Array, cells: jax.Array, values: jax.Array) -> jax.Array:
    return total.at[cells].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=0)
def slope(family: Family, dispersion: jax.Array, coefficients: jax.Array, chunk: Chunk) -> Any:
    """The loss, its gradient in the coefficients of 1 and x, and the outputs. They have a column for each class."""
    family, classes = at_dispersion(family, dispersion), coefficients.shape[1]
    intercept, slopes = (
        (coefficients[0], coefficients[1:]) if classes > 1 else (coefficients[0, 0], coefficients[1:, 0])
    )

    def add(total: Any, block_of: Any, number: Any) -> Any:
        x, (loss, first, rest, outputs) = block_of(chunk.x), total
        output = product(x, slopes) + intercept
        more, pull = jax.value_and_grad(lambda out: total_loss(family, out, block_of(chunk.response)))(output)
        if isinstance(x, SparseRows):
            rest = _add_at(rest, x.columns, jnp.einsum("rm,r...->rm...", x.values, pull))
        else:
            rest += (pull.T @ x).T
        return loss + more, first + pull.sum(axis=0), rest, outputs.at[number].set(output)

    start = (
        0.0,
        jnp.zeros_like(intercept),
        jnp.zeros_like(slopes),
        jnp.zeros(chunk.response.y.shape + intercept.shape),
    )
    loss, first, rest, outputs = _over_blocks(chunk, add, start)
    return loss, jnp.concatenate([first[None], rest]).reshape(coefficients.shape), outputs


@functools.partial(jax.jit, static_argnums=(0, 1))
def curvature(family: Family, expected: bool, dispersion: jax.Array, outputs: jax.Array, response: Batch) -> jax.Array:
    family = at_dispersion(family, dispersion)
    return derivatives(family, outputs, at_the_mean(family, outputs, response) if expected else response)[1]


@functools.partial(jax.jit, static_argnums=0)
def pearson(family: Family, outputs: jax.Array, response: Batch) -> jax.Array:
    """The sum of weight x squared residual / variance."""
    information = derivatives(family, outputs, at_the_mean(family, outputs, response))[1][0]
    return jnp.where(information > 0, derivatives(family, outputs, response)[0] ** 2 / information, 0).sum()


def _scaled(x: Any, scaling: Scaling, dtype: Any) -> Any:
    if not isinstance(x, SparseRows):
        return jnp.pad((x - scaling.shift) * scaling.factor, ((0, 0), (1, 0)), constant_values=1).astype(dtype)
    # Only a column with no zeros has a shift, so padding stays 0.
    values = jnp.where(x.values == 0, 0, (x.values - scaling.shift[x.columns]) * scaling.factor[x.columns])
    return SparseRows(jnp.pad(x.columns + 1, ((0, 0), (1, 0))), jnp.pad(values, ((0, 0), (1, 0)), constant_values=1))


def _pairs(z: SparseRows, size: int) -> tuple[jax.Array, jax.Array]:
    """For each pair of a row's entries, its cell in a square matrix and its product, halved on the diagonal."""
    columns, values, entries = z.columns.T, z.values.T, range(z.columns.shape[1])  # XLA vectorizes along the rows.
    cells = [columns[i] * size + columns[i:] for i in entries]
    products = [part for i in entries for part in (values[i : i + 1] ** 2 / 2, values[i] * values[i + 1 :])]
    return jnp.concatenate(cells), jnp.concatenate(products)


@functools.partial(jax.jit, static_argnums=0)
def gram(dtype: Any, weights: jax.Array, scaling: Scaling, chunk: Chunk) -> jax.Array:
    """The weighted products of the solver's columns. Each block's are taken in `dtype`, and added in float64."""
    size = len(scaling.shift) + 1

    def add(total: jax.Array, block_of: Any, _: Any) -> jax.Array:
        z, row_weights = _scaled(block_of(chunk.x), scaling, dtype), block_of(weights)[:, None]
        if isinstance(z, SparseRows):
            cells, products = _pairs(z, size)
            return _add_at(total, cells.ravel(), (products * row_weights.T).ravel())
        return total + jnp.matmul(z.T, z * row_weights.astype(dtype), precision="highest") / 2

    half = _over_blocks(chunk, add, jnp.zeros(size * size if isinstance(chunk.x, SparseRows) else (size, size)))
    return half.reshape(size, size) + half.reshape(size, size).T


@functools.partial(jax.jit, static_argnums=0)
def quadratic(dtype: Any, matrix: jax.Array, columns: Any, scaling: Scaling, chunk: Chunk) -> jax.Array:
    """`z' matrix z` for each row z of the solver's columns, or of 1 and those `columns` of a dense design."""
    scaling = scaling if columns is None else Scaling(scaling.shift[columns], scaling.factor[columns])
    both = matrix + matrix.T
    flat, half = both.ravel(), (both / 2).astype(dtype)

    def add(found: jax.Array, block_of: Any, number: Any) -> jax.Array:
        x = block_of(chunk.x)
        z = _scaled(x if columns is None else x.at[:, columns].get(mode="promise_in_bounds"), scaling, dtype)
        if isinstance(z, SparseRows):
            cells, products = _pairs(z, len(matrix))
            return found.at[number].set((flat[cells] * products).sum(axis=0))
        return found.at[number].set((jnp.matmul(z, half, precision="highest") * z).sum(axis=1).astype(found.dtype))

    return _over_blocks(chunk, add, jnp.zeros(chunk.response.y.shape))


@functools.partial(jax.jit, static_argnums=0)
def left_out_loss(family: Family, dispersion: jax.Array, outputs: jax.Array, reach: jax.Array, response: Batch) -> Any:
    """The loss of each row after one Newton step that leaves it out. `reach` is `z' Hessian^-1 z`, by class."""
    family = at_dispersion(family, dispersion)
    gradient, hessian = derivatives(family, outputs, response)
    reach, hessian = (jnp.moveaxis(each, (0, 1), (-2, -1)) for each in (reach, hessian))
    step = left_out_step(reach, jnp.moveaxis(gradient, 0, -1), hessian).reshape(outputs.shape)
    return total_loss(family, outputs + step, response)
