"""Where arrays lie."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@functools.cache
def host_device() -> Any:
    """The CPU, or the default device where JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def on_host(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Run with 64-bit types, and wait for the result, so that the arguments' buffers are free again."""
    with jax.enable_x64(True), jax.default_device(host_device()):
        return jax.tree.map(np.asarray, kernel(*arguments))


def devices_of(tree: Any) -> list[Any]:
    """The devices that hold a tree's JAX arrays, or else the one that JAX would put them on."""
    held = {d for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) for d in leaf.devices()}
    return list(held or jax.device_put(np.int8(0)).devices())
