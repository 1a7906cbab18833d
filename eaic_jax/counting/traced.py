"""Counting inside users' own jit, vmap and scan."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from eaic_jax.core.errors import EAICError
from eaic_jax.counting.bits import add_ones, magnitude_bits
from eaic_jax.counting.grid import as_thresholds
from eaic_jax.counting.limits import limit_bits, wide_type
from eaic_jax.counting.method import FEW
from eaic_jax.tensors.named import named_tensors
from eaic_jax.tensors.selection import Patterns


def _limits(h: Any, dtype: np.dtype) -> jax.Array:
    if isinstance(h, np.ndarray):
        return jnp.asarray(limit_bits(h, dtype))
    rounded = h.astype(dtype)
    rounded_up = jnp.abs(rounded).astype(h.dtype) > jnp.abs(h) if h.dtype.itemsize > dtype.itemsize else False
    bits = magnitude_bits(rounded)
    return jnp.where(h < 0, -1, bits - jnp.asarray(rounded_up, bits.dtype))


def _exceeding(bits: jax.Array, limits: jax.Array, integer: np.dtype) -> jax.Array:
    if len(limits) <= FEW:
        return jnp.stack([jnp.sum(bits > limit, dtype=integer) for limit in limits])
    order = jnp.argsort(limits)
    histogram = add_ones(jnp.zeros(len(limits) + 1, integer), jnp.searchsorted(limits[order], bits.ravel()))
    return jnp.zeros(len(limits), integer).at[order].set(jnp.cumsum(histogram[:0:-1])[::-1])


def k_eff(params: Any, h: Any, *, include: Patterns = None, exclude: Patterns = None) -> jax.Array:
    """The number of parameters with `abs(theta) > h`, shaped like h, in JAX's default integer type.

    A traced call can't raise on values: NaN parameters count as large, and a negative h counts everything.
    Convert the result to a float before doubling it, since int32 wraps.
    """
    tensors = named_tensors(params, include, exclude)
    arrays = tensors.arrays
    integer = jax.dtypes.canonicalize_dtype(np.int64)
    size = sum(array.size for array in arrays)
    if size > np.iinfo(integer).max:
        raise EAICError(f"{size:,} parameters can overflow {integer}. Use eaic.count, or enable jax_enable_x64.")
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(h))
    h = jnp.asarray(h) if traced else as_thresholds("h", h)
    total = jnp.full(h.size, tensors.always, integer)
    for array in arrays:
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise EAICError(
                "JAX would round these float64 parameters to float32, which changes the count. "
                "Use eaic.count, convert them yourself, or enable jax_enable_x64."
            )
        bits = magnitude_bits(jnp.asarray(array))
        total += _exceeding(bits, _limits(h, wide_type(array.dtype)).ravel(), integer)
    return total.reshape(h.shape)


def sigma(params: Any, *, include: Patterns = None, exclude: Patterns = None) -> jax.Array:
    """The sample standard deviation of all the parameters, in JAX's default float type.

    In float32, `r * sigma` may fall on the other side of a few parameters than it does in `eaic.count`.
    """
    arrays = [jnp.asarray(array, float) for array in named_tensors(params, include, exclude).arrays]
    size = float(sum(array.size for array in arrays))
    mean = sum(array.sum() for array in arrays) / max(size, 1)
    return jnp.sqrt(sum(jnp.square(array - mean).sum() for array in arrays) / max(size - 1, 1))
