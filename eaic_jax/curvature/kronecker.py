"""The compiled steps for a curvature that is diagonal, tensor by tensor, in a Kronecker product of two bases."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from eaic_jax.core.model import Forward
from eaic_jax.curvature.jacobians import Block, blocks

LONGEST_SIDE = 4096
"""A longer side, such as a vocabulary, keeps its own axes."""


class Sides(NamedTuple):
    """Something for a matrix's rows and for its columns. None where that side is left as it is."""

    left: Any
    right: Any


def turned(matrix: Any, basis: Sides) -> Any:
    matrix = matrix if basis.left is None else basis.left.T @ matrix
    return matrix if basis.right is None else matrix @ basis.right


def turned_back(matrix: Any, basis: Sides) -> Any:
    return turned(matrix, Sides(*(None if side is None else side.T for side in basis)))


def _rotated(block: Block, basis: Sides) -> Block:
    if block.inputs is None:
        return dataclasses.replace(block, signals=turned(block.signals, basis))
    inputs = turned(block.inputs, Sides(None, basis.left))
    return Block(inputs, turned(block.signals, Sides(None, basis.right)), block.layout)


def _gram(values: jax.Array) -> jax.Array | None:
    values = values.reshape(-1, values.shape[-1])
    return values.T @ values if 1 < values.shape[1] <= LONGEST_SIDE else None


row_blocks = jax.jit(blocks, static_argnums=0)


@jax.jit
def factors(found: Sequence[Block]) -> list[Sides]:
    """The sums of J J' and of J' J, over all directions but the last, which is the gradient."""

    def one(block: Block) -> Sides:
        inputs, signals = block.inputs, block.signals[:, :-1]
        if inputs is None:
            return Sides(_gram(signals.mT), _gram(signals))
        lengths = jnp.sqrt(jnp.square(inputs).sum(axis=1)), jnp.sqrt(jnp.square(signals).sum(axis=(1, 2)))
        return Sides(_gram(inputs * lengths[1][:, None]), _gram(signals * lengths[0][:, None, None]))

    return [one(block) for block in found]


def _summed(inputs: jax.Array | None, values: jax.Array) -> jax.Array:
    return values.sum(axis=0) if inputs is None else inputs.T @ values


def _weighed(block: Block, inverse: jax.Array) -> jax.Array:
    """What multiplies the products of a row's signals in `J diag(inverse) J'`."""
    return inverse if block.inputs is None else (jnp.square(block.inputs) @ inverse)[:, None]


@jax.jit
def rotate(found: Sequence[Block], bases: Sequence[Sides]) -> tuple[list[Block], list[tuple[jax.Array, jax.Array]]]:
    """The blocks in those bases, without the gradient's direction. And there, the curvature and the gradient."""
    rotated, sums = [], []
    for block in map(_rotated, found, bases):
        inputs, signals = block.inputs, block.signals[:, :-1]
        curvature = _summed(None if inputs is None else jnp.square(inputs), jnp.square(signals).sum(axis=1))
        rotated.append(Block(inputs, signals, block.layout))
        sums.append((curvature, _summed(inputs, block.signals[:, -1])))
    return rotated, sums


@functools.partial(jax.jit, static_argnums=2)
def discounted(rotated: Sequence[Block], inverses: Sequence[jax.Array], sampled: bool) -> list[jax.Array]:
    """The curvature with each row's Hessian H replaced by `H (I + V H)^-1`, where V is `J diag(inverse) J'`.

    `sampled` says that the directions are a random few of many.
    """
    rows, count = rotated[0].signals.shape[:2]
    flat = [block.signals.reshape(rows, count, -1) for block in rotated]
    weighed = ((block.signals * _weighed(block, inverse)) for block, inverse in zip(rotated, inverses, strict=True))
    reach = sum(each.reshape(signals.shape) @ signals.mT for each, signals in zip(weighed, flat, strict=True))
    identity = jnp.eye(count, dtype=flat[0].dtype)
    if sampled:  # Each stands for many directions. The entries off the diagonal tell how far those overlap.
        squares = jnp.square(reach)
        overlap = (squares * (1 - identity)).sum(axis=(1, 2)) * count / (count - 1)
        reach *= (overlap / jnp.maximum(squares.sum(axis=(1, 2)), 1e-30))[:, None, None]
    kept = jnp.linalg.inv(identity + reach) if count > 1 else 1 / (identity + reach)
    return [
        _summed(
            None if block.inputs is None else jnp.square(block.inputs),
            jnp.maximum(((kept @ signals) * signals).sum(axis=1), 0).reshape(rows, *block.signals.shape[2:]),
        )
        for block, signals in zip(rotated, flat, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def steps(
    forward: Forward, params: Any, state: Any, x: Any, gradient: jax.Array, bases: Any, inverses: Any
) -> jax.Array:
    """`V gradient` for each row. That is the derivative of `u' V u / 2`, which needs no Jacobian in all the outputs."""

    def half_square(directions: jax.Array) -> Any:
        rotated = map(_rotated, blocks(forward, params, state, x, directions[:, None]), bases)
        pairs = zip(rotated, inverses, strict=True)
        return sum((jnp.square(block.signals) * _weighed(block, inverse)).sum() for block, inverse in pairs) / 2

    return jax.grad(half_square)(gradient)
