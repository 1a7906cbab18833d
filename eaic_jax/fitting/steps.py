"""The compiled training steps, for one member of a population or a stack of them."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from eaic_jax.core.batch import Batch
from eaic_jax.core.family import Family
from eaic_jax.core.model import Forward
from eaic_jax.core.penalty import Penalty
from eaic_jax.likelihood import terms

_DROPOUT_STREAM = 0x5EED
Shardings = tuple[Any, ...] | None
"""One for each of a Member's leaves, if it lies on a mesh."""


def _identity(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """An optimizer's settings, so that each fresh `optax.adam(1e-3)` finds the program compiled for the last.

    Only Optax's own closures are opened: a user's might read a global that has changed.
    """
    if isinstance(value, types.FunctionType) and value.__globals__.get("__name__", "").startswith("optax."):
        with contextlib.suppress(ValueError):  # A cell may be unset.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            if value not in within:
                return value.__code__, _identity((cells, value.__defaults__), (*within, value))
    if isinstance(value, tuple | list):
        return tuple(_identity(each, within) for each in value)
    return (type(value), value) if isinstance(value, int | float | str | None) else id(value)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything about a member that is compiled in."""

    forward: Forward
    family: Family
    optimizer: optax.GradientTransformation = dataclasses.field(compare=False)
    rows: Any = None
    """How a batch is split over a mesh, if it is."""
    settings: Any = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "settings", _identity(self.optimizer))

    def wrapped(self, penalty: Penalty | None) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(self.optimizer) if penalty is None else penalty.wrap(self.optimizer)


class Member(NamedTuple):
    params: Any
    state: Any
    penalty: Any
    seed: Any
    steps: Any
    optimizer_state: Any = None


def batch_loss(recipe: Recipe, params: Any, state: Any, batch: Batch, key: jax.Array, scale: Any) -> tuple[Any, Any]:
    """An unbiased estimate of deviance / 2n, where `scale` is the number of steps in an epoch over n."""
    output, state = recipe.forward(params, state, batch.x, key, True)
    batch = batch._replace(y=batch.y.astype(batch.weights.dtype))
    return terms.losses(recipe.family, terms.predictor(recipe.family, output, batch), batch).sum() * scale, state


@functools.partial(jax.jit, static_argnums=0)
def step(recipe: Recipe, member: Member, batch: Batch, scale: Any) -> tuple[Member, jax.Array]:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(member.seed), _DROPOUT_STREAM), member.steps)
    loss_at = functools.partial(batch_loss, recipe, state=member.state, batch=batch, key=key, scale=scale)
    (loss, state), gradient = jax.value_and_grad(loss_at, has_aux=True)(member.params)
    moves, optimizer_state = recipe.wrapped(member.penalty).update(
        gradient, member.optimizer_state, member.params, value=loss, grad=gradient, value_fn=lambda p: loss_at(p)[0]
    )
    after = Member(
        optax.apply_updates(member.params, moves), state, member.penalty, member.seed, member.steps + 1, optimizer_state
    )
    return jax.tree.map(lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype), after, member), loss


def _each(stacked: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(function) if stacked else function


def _held(member: Member, shardings: Shardings) -> Member:
    leaves, structure = jax.tree.flatten(member)
    return member if shardings is None else structure.unflatten(lax.with_sharding_constraint(leaves, list(shardings)))


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def start(recipe: Recipe, stacked: bool, member: Member, shardings: Shardings = None) -> Member:
    def one(member: Member) -> Member:
        return member._replace(optimizer_state=recipe.wrapped(member.penalty).init(member.params))

    return _held(_each(stacked, one)(member), shardings)


@functools.partial(jax.jit, static_argnums=(0, 1, 7))
def run(
    recipe: Recipe,
    stacked: bool,
    member: Member,
    order: jax.Array,
    real: jax.Array,
    data: Batch,
    scale: Any,
    shardings: Shardings,
) -> tuple[Member, jax.Array]:
    """A step for each row of `order`, which lists rows of the data. Only the `real` ones count in the loss."""

    def advance(scale: Any, member: Member, rows: tuple[jax.Array, jax.Array]) -> tuple[Member, jax.Array]:
        index, counted = rows
        batch = jax.tree.map(lambda a: a.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), data)
        batch = batch if recipe.rows is None else lax.with_sharding_constraint(batch, recipe.rows)
        counted = jnp.expand_dims(counted, tuple(range(1, batch.weights.ndim)))
        return step(recipe, member, batch._replace(weights=jnp.where(counted, batch.weights, 0)), scale)

    def one(member: Member, order: jax.Array, real: jax.Array, scale: Any) -> tuple[Member, jax.Array]:
        if len(order) > 1:
            return lax.scan(functools.partial(advance, scale), member, (order, real))
        member, loss = advance(scale, member, (order[0], real[0]))
        return member, loss[None]

    member, losses = _each(stacked, one)(member, order, real, scale)
    return _held(member, shardings), losses
