"""L1, L2, elastic net and group lasso, as terms of the objective and as wrappers for any Optax optimizer."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer

from eaic_jax.core.errors import EAICError, non_negative
from eaic_jax.fitting import sparsity
from eaic_jax.tensors.named import leaf_names
from eaic_jax.tensors.roles import Shapes, are_weights, incoming_axes
from eaic_jax.tensors.selection import Patterns, as_patterns, select


class PenalizedState(NamedTuple):
    inner: Any
    steps: jax.Array
    trends: dict[int, jax.Array]
    """The running mean of the smooth gradient, by leaf, where the penalty has a kink."""


@dataclasses.dataclass(frozen=True, repr=False)
class _Penalty:
    """`sparse * sum of group norms + smooth / 2 * sum of squares`, over the covered parameters."""

    strength: Any
    _: dataclasses.KW_ONLY
    include: Patterns = None
    exclude: Patterns = None

    def __init_subclass__(cls) -> None:
        # Strengths are leaves, so that new values don't recompile.
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        for name, value in self._numbers().items():
            if not isinstance(value, Tracer):
                object.__setattr__(self, name, non_negative(f"{type(self).__name__}'s {name}", value))
        for name in ("include", "exclude"):
            object.__setattr__(self, name, as_patterns(name, getattr(self, name)))

    def _numbers(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("include", "exclude")}

    def _flatten(self) -> tuple[Any, Any]:
        return (self._numbers(),), (self.include, self.exclude)

    @classmethod
    def _unflatten(cls, patterns: Any, numbers: Any) -> Self:
        penalty = object.__new__(cls)
        vars(penalty).update(numbers[0], include=patterns[0], exclude=patterns[1])
        return penalty

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, float):
                return f"{value:.6g}"
            return repr(value[0] if isinstance(value, tuple) and len(value) == 1 else value)

        options = [f"{name}={show(v)}" for name, v in vars(self).items() if name != "strength" and v is not None]
        return f"{type(self).__name__}({', '.join([show(self.strength), *options])})"

    def _parts(self) -> tuple[Any, Any]:
        """The strengths of the sparse part and of the smooth part. None for one that it lacks."""
        raise NotImplementedError

    def _group_axes(self, name: str, shapes: Shapes) -> tuple[int, ...]:
        return ()

    def _covered(self, params: Any) -> Iterator[tuple[int, str, tuple[int, ...]]]:
        names = leaf_names(params)
        shapes = dict(zip(names, map(jnp.shape, jax.tree.leaves(params)), strict=True))
        weights = dict(zip(shapes, are_weights(shapes), strict=True))
        chosen = select(names, self.include, self.exclude, [weights[name] for name in names])
        if not any(chosen):
            raise EAICError(
                f"{type(self).__name__} covers none of {', '.join(names[:8])}: by default it takes kernels and "
                "embeddings only. Name the parameters with include=, or give include='*' for all."
            )
        return ((i, name, self._group_axes(name, shapes)) for i, name in enumerate(names) if chosen[i])

    def covers(self, params: Any) -> list[str]:
        """The names of the parameters that are penalized."""
        return [name for _, name, _ in self._covered(params)]

    def value(self, params: Any) -> jax.Array:
        """The penalty's term in the objective."""
        sparse, smooth = self._parts()
        leaves, total = jax.tree.leaves(params), jnp.zeros(())
        for position, _, axes in self._covered(params):
            theta = jnp.asarray(leaves[position], float)
            total += 0 if sparse is None else sparse * sparsity.norm(theta, axes).sum()
            total += 0 if smooth is None else smooth / 2 * jnp.square(theta).sum()
        return total

    def wrap(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """An optimizer that minimizes loss + penalty, given the gradient of the loss alone.

        It must be the last link of a chain, since a later one would disturb the exact zeros.
        """
        inner = optax.with_extra_args_support(optimizer)
        sparse, smooth = self._parts()

        def init(params: Any) -> PenalizedState:
            leaves = jax.tree.leaves(params)
            trends = {i: jnp.zeros(jnp.shape(leaves[i])) for i, _, _ in self._covered(params) if sparse is not None}
            return PenalizedState(inner.init(params), jnp.zeros((), jnp.int32), trends)

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, PenalizedState]:
            if params is None:
                raise EAICError("A penalized optimizer needs the parameters: call update(grads, state, params).")
            gradients, structure = jax.tree.flatten(updates)
            thetas, covered = jax.tree.leaves(params), list(self._covered(params))
            steps, trends = optax.safe_increment(state.steps), {}
            for i, _, axes in covered:
                gradient = gradients[i] if smooth is None else gradients[i] + smooth * thetas[i]
                if sparse is not None:
                    trends[i] = sparsity.follow(state.trends[i], gradient, steps)
                    gradient += sparsity.subgradient(thetas[i], trends[i], sparse, axes)
                gradients[i] = gradient.astype(gradients[i].dtype)
            penalized = structure.unflatten(gradients)
            extra = self._shifted(extra, params, updates, penalized)
            moves, inner_state = inner.update(penalized, state.inner, params, **extra)
            moves, structure = jax.tree.flatten(moves)
            if sparse is not None:
                for i, _, axes in covered:
                    moves[i] = sparsity.stop_at_zero(thetas[i], moves[i], trends[i], sparse, axes)
            return structure.unflatten(moves), PenalizedState(inner_state, jnp.asarray(steps), trends)

        return optax.GradientTransformationExtraArgs(init, update)

    def _shifted(self, extra: dict[str, Any], params: Any, plain: Any, penalized: Any) -> dict[str, Any]:
        """What line searches and plateau schedules are told must include the penalty too."""

        def objective(trial: Any) -> jax.Array:
            # A search would stall at a kink, so it sees the sparse part's tangent, which matches its gradient.
            moves, slopes = (jax.tree.leaves(optax.tree.sub(*pair)) for pair in ((trial, params), (penalized, plain)))
            smooth = self._parts()[1]
            curvature = 0 if smooth is None else smooth / 2
            change = sum(((slopes[i] + curvature * moves[i]) * moves[i]).sum() for i, _, _ in self._covered(params))
            return extra["value_fn"](trial) + self.value(params) + change

        shifted = {"grad": penalized, "value_fn": objective}
        if "value" in extra:
            shifted["value"] = extra["value"] + self.value(params)
        return {name: shifted.get(name, given) for name, given in extra.items()}


class L1(_Penalty):
    """`strength * sum(abs(theta))`, which gives exact zeros.

    Like every penalty, it covers kernels and embeddings but not biases or normalization scales, unless
    `include=` and `exclude=` say otherwise.
    """

    def _parts(self) -> tuple[Any, Any]:
        return self.strength, None


class L2(_Penalty):
    """`strength / 2 * sum(theta ** 2)`. Unlike AdamW's decay, this is part of the objective."""

    def _parts(self) -> tuple[Any, Any]:
        return None, self.strength


@dataclasses.dataclass(frozen=True, repr=False)
class ElasticNet(_Penalty):
    """`L1(strength * l1_ratio)` plus `L2(strength * (1 - l1_ratio))`."""

    l1_ratio: Any = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.l1_ratio, float) and self.l1_ratio > 1:
            raise EAICError(f"l1_ratio is a share, from 0 to 1, but is {self.l1_ratio}.")

    def _parts(self) -> tuple[Any, Any]:
        return self.strength * self.l1_ratio, self.strength * (1 - self.l1_ratio)


class GroupLasso(_Penalty):
    """`strength` times the sum, over units, of the Euclidean norm of a unit's incoming weights."""

    def _parts(self) -> tuple[Any, Any]:
        return self.strength, None

    def _group_axes(self, name: str, shapes: Shapes) -> tuple[int, ...]:
        return incoming_axes(name, shapes)
