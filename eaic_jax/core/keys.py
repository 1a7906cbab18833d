"""Random keys among a tree's arrays, which can be stored and sent only as plain integers."""

from typing import Any

import jax
import jax.numpy as jnp


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def from_plain(plain: Any, like: Any) -> Any:
    """The inverse of `as_plain`, for a leaf of like's kind."""
    return jax.random.wrap_key_data(plain, impl=jax.random.key_impl(like)) if is_key(like) else plain
