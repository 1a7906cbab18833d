"""Each row's own gradient in each tensor, as a matrix, and as two vectors where it is their outer product.

Nothing here knows about layers. The outer products are found in the traced backward pass, so they serve any
framework, and a tensor that is used in any other way gets its whole gradient.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from eaic_jax.core.model import Forward
from eaic_jax.likelihood.kernels import evaluate
from eaic_jax.tensors.named import is_parameter

_MOST_SLICES = 128


class Layout(NamedTuple):
    """How a tensor lies as a matrix."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    matrix: tuple[int, int]

    def to_matrix(self, tensor: Any) -> Any:
        return tensor.transpose(self.order).reshape(self.matrix)

    def to_tensor(self, matrix: Any) -> Any:
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        return matrix.reshape([self.shape[axis] for axis in self.order]).transpose(back)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """One tensor's gradients, for each row and each of some directions in that row's outputs."""

    inputs: jax.Array | None
    """(rows, m), if each gradient is the outer product of these and `signals`."""
    signals: jax.Array
    """(rows, directions, k) in that case, and otherwise the whole gradients, (rows, directions, m, k)."""
    layout: Layout = dataclasses.field(metadata={"static": True})


def tensors_of(params: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(params) if is_parameter(leaf) and jnp.size(leaf)]


def with_tensors(params: Any, tensors: Sequence[Any]) -> Any:
    given = iter(tensors)
    return jax.tree.map(lambda leaf: next(given) if is_parameter(leaf) and jnp.size(leaf) else leaf, params)


def row_gradient(forward: Forward, params: Any, state: Any, row: Any, direction: jax.Array) -> list[jax.Array]:
    """The gradient of one row's outputs along one direction."""
    x = jax.tree.map(lambda leaf: leaf[None], row)
    output, pull = jax.vjp(lambda each: evaluate(forward, with_tensors(params, each), state, x), tensors_of(params))
    return pull(direction.reshape(output.shape).astype(output.dtype))[0]


class _Ending(NamedTuple):
    """Some values of a backward pass, and how one gradient's inputs and signals follow from them."""

    values: Sequence[Any]
    finish: Callable[..., tuple[Any, Any]]
    layout: Layout


def _outer_product(maker: Any, shape: tuple[int, ...], order: list[int], varying: set[Any]) -> _Ending | None:
    (summed, _), (batched, _) = maker.params["dimension_numbers"]
    left, right = maker.invars
    if batched or left.aval.size * right.aval.size != math.prod(shape) or (left in varying) == (right in varying):
        return None
    made = sorted(range(len(order)), key=order.__getitem__)  # The tensor's axes, as the product had them.
    if left in varying:
        split = left.aval.ndim - len(summed)
        left, right, made = right, left, made[split:] + made[:split]
    layout = Layout(shape, tuple(made), (left.aval.size, right.aval.size))
    return _Ending((left, right), lambda inputs, signals: (inputs.ravel(), signals.ravel()), layout)


def _by_slices(maker: Any, image: jax.Array, window: jax.Array) -> jax.Array:
    """A convolution that has few positions, as a matrix product. Under vmap, XLA's own is 20 times slower."""
    options, (image_axes, window_axes, result_axes) = maker.params, maker.params["dimension_numbers"]
    image, window = image.transpose(image_axes), window.transpose(window_axes)
    pads = ((*ends, gap - 1) for ends, gap in zip(options["padding"], options["lhs_dilation"], strict=True))
    image = jax.lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), (0, 0, 0), *pads])
    positions = [maker.outvars[0].aval.shape[axis] for axis in result_axes[2:]]
    steps = list(zip(options["window_strides"], window.shape[2:], options["rhs_dilation"], strict=True))

    def patch(position: tuple[int, ...]) -> jax.Array:
        pairs = zip(position, steps, strict=True)
        cuts = (slice(i * stride, i * stride + (size - 1) * gap + 1, gap) for i, (stride, size, gap) in pairs)
        return image[:, :, *cuts].reshape(len(image), -1)

    result = jnp.stack(list(map(patch, np.ndindex(*positions)))) @ window.reshape(len(window), -1).T
    result = jnp.moveaxis(result.reshape(*positions, len(image), len(window)), (-2, -1), (0, 1))
    return result.transpose(np.argsort(result_axes))


def _ending(result: Any, makers: dict[Any, Any], varying: set[Any]) -> _Ending:
    shape, order = result.aval.shape, list(range(result.aval.ndim))
    whole = Layout(shape, tuple(order), (math.prod(shape[:-1]), math.prod(shape[-1:])))
    maker = makers.get(result) if isinstance(result, Var) and len(shape) > 1 else None
    while maker and maker.primitive.name in ("transpose", "convert_element_type") and isinstance(maker.invars[0], Var):
        order = [maker.params.get("permutation", range(len(order)))[axis] for axis in order]
        maker = makers.get(maker.invars[0])
    name = maker.primitive.name if maker and all(isinstance(each, Var) for each in maker.invars) else None
    if name == "dot_general" and (found := _outer_product(maker, shape, order, varying)):
        return found
    if maker and name == "conv_general_dilated":
        groups = maker.params["feature_group_count"] * maker.params["batch_group_count"]
        positions = math.prod(maker.outvars[0].aval.shape[axis] for axis in maker.params["dimension_numbers"][2][2:])
        if groups == 1 and positions <= _MOST_SLICES:
            return _Ending(
                maker.invars,
                lambda *both: (None, _by_slices(maker, *both).transpose(order).reshape(whole.matrix)),
                whole,
            )
    return _Ending((result,), lambda gradient: (None, gradient.reshape(whole.matrix)), whole)


def _stopped_short(traced: Any) -> tuple[Callable[..., Any], list[_Ending]]:
    """A backward pass, whose last argument is the direction, without the last product for each gradient."""
    jaxpr, makers = traced.jaxpr, {}
    varying = {jaxpr.invars[-1]}
    for equation in jaxpr.eqns:
        makers |= dict.fromkeys(equation.outvars, equation)
        if any(isinstance(each, Var) and each in varying for each in equation.invars):
            varying.update(equation.outvars)
    endings = [_ending(result, makers, varying) for result in jaxpr.outvars]
    values = [value for ending in endings for value in ending.values]
    shorter = jaxpr.replace(outvars=values, debug_info=jaxpr.debug_info._replace(result_paths=("",) * len(values)))
    return jaxpr_as_fun(ClosedJaxpr(shorter, traced.consts)), endings


def blocks(forward: Forward, params: Any, state: Any, x: Any, directions: jax.Array) -> list[Block]:
    """A Block for each tensor. `directions` is (rows, directions, outputs)."""
    example = jax.tree.map(lambda leaf: leaf[0], x), directions[0, 0]
    traced = jax.make_jaxpr(functools.partial(row_gradient, forward, params, state))(*example)
    backward, endings = _stopped_short(traced)

    def one(row: Any, direction: jax.Array) -> tuple[Any, ...]:
        values = (value.astype(directions.dtype) for value in backward(*jax.tree.leaves(row), direction))
        return tuple(zip(*(each.finish(*itertools.islice(values, len(each.values))) for each in endings), strict=True))

    inputs, signals = jax.vmap(jax.vmap(one, (None, 0), (None, 0)))(x, directions)
    return list(map(Block, inputs, signals, (ending.layout for ending in endings)))
