"""A GLM as a Model."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.model import Forward, Model, Stated
from eaic_jax.core.score import NOT_CONVERGED, SEPARATION

_FLAGS = (None, SEPARATION, NOT_CONVERGED)


class SparseRows(NamedTuple):
    """A design with a few entries in each row, as factors give. A row is padded with values of 0."""

    columns: Any
    values: Any


def product(x: Any, slopes: jax.Array) -> jax.Array:
    """A design, dense or sparse, times a vector or a matrix."""
    if not isinstance(x, SparseRows):
        return x @ slopes
    picked = slopes.at[x.columns].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return (x.values.reshape(x.values.shape + (1,) * (slopes.ndim - 1)) * picked).sum(axis=x.values.ndim - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class _LinearForward(Forward):
    """The parameters are those of the standardized columns. x is the design as it is, without an intercept."""

    classes: int | None
    kind = "glm"
    always_counted = ("intercept",)
    is_linear = True

    def _with_reference(self, values: jax.Array) -> jax.Array:
        """Where the first class has no coefficients of its own, they are 0."""
        if self.classes is None or values.shape[-1] == self.classes:
            return values
        return jnp.concatenate([jnp.zeros((*values.shape[:-1], 1), values.dtype), values], axis=-1)

    def __call__(self, params: Any, state: Any, x: Any, key: jax.Array, train: bool) -> tuple[Any, Any]:
        center = state["center"]
        if not isinstance(x, SparseRows) and jnp.shape(x)[1:] != center.shape:
            raise EAICError(
                f"This GLM takes a design of {len(center)} columns, but x has shape {jnp.shape(x)}. "
                "Use fit.data, or fit.data_for(table) for other rows."
            )
        slopes = self._with_reference((params["slopes"].T / state["scale"]).T)
        slopes = jnp.zeros(center.shape + slopes.shape[1:], slopes.dtype).at[state["columns"]].set(slopes)
        intercept = self._with_reference(params["intercept"]) if "intercept" in params else 0
        return product(x, slopes) + (intercept - center @ slopes), state

    def running_outputs(self, params: Any, state: Any, x: Any, order: jax.Array) -> jax.Array:
        def add(eta: jax.Array, term: Any) -> Any:
            values, center, slope = term
            return (eta + (values - center) * slope,) * 2

        columns, empty = state["columns"][order], jnp.full(len(x), params.get("intercept", 0), x.dtype)
        terms = x.T[columns], state["center"][columns], (params["slopes"] / state["scale"])[order]
        return jnp.concatenate([empty[None], jax.lax.scan(add, empty, terms)[1]])

    def restore(self, params: Any, state: Any) -> Any:
        return params

    def stated(self, state: Any) -> Stated:
        return Stated(int(state["k"]), np.asarray(state["df"]).item(), _FLAGS[int(state["flag"])])


def linear_model(
    family: Family,
    intercept: np.ndarray | None,
    slopes: np.ndarray,
    standardization: tuple[np.ndarray, np.ndarray, np.ndarray],
    stated: Stated,
    classes: int | None,
) -> Model:
    """`standardization` is every column's center, the columns that have slopes, and the scales of those."""
    params = {"slopes": slopes} | ({} if intercept is None else {"intercept": np.asarray(intercept)})
    state = dict(zip(("center", "columns", "scale"), standardization, strict=True))
    state |= {"k": np.array(stated.k), "df": np.array(stated.df), "flag": np.array(_FLAGS.index(stated.flag))}
    return Model(params, state, _LinearForward(classes), family)
