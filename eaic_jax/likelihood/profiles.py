"""What a whole data set contributes to a dispersion that has no closed form. These run on the host, in float64."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eaic_jax.core.devices import on_host
from eaic_jax.core.family import Family
from eaic_jax.core.shapes import next_power_of_two
from eaic_jax.core.threads import in_threads
from eaic_jax.likelihood import dispersions

_CELL = 1 / 32
_NODES = 8
_AT_ONCE = 2**12


def _padded(*arrays: np.ndarray) -> list[np.ndarray]:
    """With zeros, to one of a few lengths."""
    step = max(next_power_of_two(arrays[0].size) // 8, 256)
    return [np.pad(np.ravel(array).astype(np.float64), (0, -array.size % step)) for array in arrays]


def _condensed(precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few precisions, with counts such that any smooth function has the same sum over them as over all.

    In each narrow cell of log(precision), the function equals its interpolant at Chebyshev nodes, to rounding.
    """
    distinct, counts = np.unique(precisions, return_counts=True)
    if len(distinct) <= _AT_ONCE:
        return distinct, counts
    chebyshev, scaled = np.polynomial.chebyshev, np.log(distinct) / _CELL
    cells, firsts = np.unique(np.floor(scaled), return_index=True)
    sums = np.add.reduceat(chebyshev.chebvander(2 * (scaled % 1) - 1, _NODES - 1) * counts[:, None], firsts)
    nodes = chebyshev.chebpts1(_NODES)
    shares = np.linalg.solve(chebyshev.chebvander(nodes, _NODES - 1).T, sums.T).T
    return np.exp((cells[:, None] + (nodes + 1) / 2) * _CELL).ravel(), shares.ravel()


_remainders = jax.jit(dispersions.remainders, static_argnums=0)
_with_remainder = jax.jit(dispersions.with_remainder, static_argnums=0)


class Remainder:
    """The sum of a family's `remainder` over some observations, as a function of the dispersion."""

    def __init__(self, family: Family, precisions: np.ndarray, rows: np.ndarray) -> None:
        self._family, self._precisions, self._rows = family, precisions, rows
        self._condensed = _padded(*_condensed(precisions if len(precisions) else np.ones(1)))
        self._condensed[1] *= len(precisions) > 0

    def dispersion(self, loss: Any) -> Any:
        best = np.vectorize(lambda one: on_host(_with_remainder, self._family, one, *self._condensed), [float])
        return best(np.asarray(loss, np.float64))[()]

    def total(self, dispersion: Any) -> Any:
        def at(one: np.ndarray) -> float:
            return on_host(_remainders, self._family, *self._condensed, one).sum() if 0 < one < np.inf else 0.0

        return np.vectorize(at, [float])(np.asarray(dispersion, np.float64))[()]

    def by_row(self, dispersion: float, rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(self._precisions, return_inverse=True)

        def part(start: int) -> np.ndarray:
            some, size = distinct[start : start + _AT_ONCE], min(len(self._condensed[0]), _AT_ONCE)
            pieces = np.resize(some, (-(-len(some) // size), size))  # A length that has been compiled already.
            values = [on_host(_remainders, self._family, p, np.ones(size), np.float64(dispersion)) for p in pieces]
            return np.concatenate(values)[: len(some)]

        values = np.concatenate([[], *in_threads(part, range(0, len(distinct), _AT_ONCE))])
        return np.bincount(np.searchsorted(rows, self._rows), values[places], len(rows))


@functools.partial(jax.jit, static_argnums=0)
def _coupled_losses(family: Family, y: jax.Array, eta: jax.Array, weights: jax.Array, given: jax.Array) -> Any:
    dispersion = lax.cond(jnp.isnan(given), lambda: dispersions.coupled(family, y, eta, weights), lambda: given)
    return dispersion, jnp.where(weights > 0, weights * family.with_dispersion(dispersion).loss(y, eta), 0)


def coupled_losses(
    family: Family, y: np.ndarray, eta: np.ndarray, weights: np.ndarray, dispersion: float | None = None
) -> tuple[float, np.ndarray]:
    """The best dispersion, unless one is given, and each observation's loss at it."""
    given = np.float64(np.nan if dispersion is None else dispersion)
    found, losses = on_host(_coupled_losses, family, *_padded(y, eta, weights), given)
    return float(found), np.nan_to_num(losses[: y.size], nan=np.inf, posinf=np.inf).reshape(y.shape)


def saturated_loss(family: Family, y: np.ndarray, weights: np.ndarray, dispersion: float) -> float:
    """A coupled family's loss where each mean equals its response."""
    eta = on_host(family.link, np.maximum(y, 1e-100))
    return float(coupled_losses(family, y, eta, weights, dispersion)[1].sum())
