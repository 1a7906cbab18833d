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
    with jax.enable_x64(True), jax.default_device(host_device()), jax.set_mesh(None):
        return jax.tree.map(np.asarray, kernel(*arguments))


def default_device() -> Any:
    """Where JAX would put a new array, were no mesh set."""
    with jax.set_mesh(None):
        return next(iter(jax.device_put(np.int8(0)).devices()))
