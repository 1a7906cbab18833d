"""The network that the demo and the paper's MNIST table train."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx


def _layer(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    def uniform(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(inputs**-0.5), inputs**-0.5)

    return nnx.Linear(inputs, outputs, kernel_init=uniform, bias_init=uniform, rngs=rngs)


class MLP(nnx.Module):
    """ReLU layers, with weights and biases uniform in +-1/sqrt(fan_in), as PyTorch starts them."""

    def __init__(self, widths: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([_layer(a, b, rngs) for a, b in itertools.pairwise(widths)])

    def __call__(self, x: jax.Array) -> jax.Array:
        *hidden, last = self.layers
        for layer in hidden:
            x = nnx.relu(layer(x))
        return last(x)
