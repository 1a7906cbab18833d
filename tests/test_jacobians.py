import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import eaic_jax as eaic
from eaic_jax.curvature.kronecker import row_blocks
from tests import nets


def zoo(p, x):
    """A tensor used in each way that the backward pass is searched for, and in some that it isn't."""
    h = jnp.tanh(x @ p["plain"] + p["bias"])
    h = jnp.einsum("hbk,nk->nhb", p["heads"], jnp.tanh(h @ p["transposed"].T)).reshape(len(x), -1)
    h = jnp.einsum("nab,cab->nc", jnp.sin(h).reshape(-1, 2, 3), p["merged"])
    h = jnp.tanh(h @ p["twice"]) @ p["twice"]
    h = jax.lax.scan(lambda h, _: (jnp.tanh(h @ p["looped"]), None), h, length=2)[0]
    return jax.nn.relu(h.reshape(-1, 2, 2) @ p["shared"]).reshape(len(x), -1) * p["scalar"]


class Convolutions(nnx.Module):
    def __init__(self, rngs):
        self.strided = nnx.Conv(2, 4, (3, 2), (2, 1), padding="VALID", rngs=rngs)
        self.dilated = nnx.Conv(4, 4, (2, 2), kernel_dilation=2, rngs=rngs)
        self.grouped = nnx.Conv(4, 4, (2, 2), feature_group_count=2, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 1, (3, 3), (2, 2), rngs=rngs)

    def __call__(self, x):
        for layer in (self.strided, self.dilated, self.grouped, self.up):
            x = jnp.tanh(layer(x))
        return x[:, :2, :2, 0]


def cases():
    rng = np.random.default_rng(0)
    shapes = {"plain": (6, 5), "bias": (5,), "transposed": (4, 5), "heads": (2, 3, 4), "merged": (4, 2, 3)}
    shapes |= {"twice": (4, 4), "looped": (4, 4), "shared": (2, 3), "scalar": (), "unused": (2, 2)}
    params = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    yield eaic.from_function(zoo, params, "gaussian"), nets.regression(3)[0], {"plain", "transposed", "heads", "merged"}
    yield eaic.from_nnx(Convolutions(nnx.Rngs(0)), "gaussian"), rng.normal(size=(3, 8, 5, 2)).astype("f"), set()
    yield nets.transformer_model(nets.Transformer(nnx.Rngs(0))), nets.padded(nets.sentences(3))[0], set()


@pytest.mark.parametrize("case", range(3))
def test_each_rows_gradient_in_every_tensor(case):
    model, x, factored = next(each for number, each in enumerate(cases()) if number == case)
    whole = jax.jit(jax.jacrev(lambda params: model.replace(params=params).predict(x).reshape(3, -1)))(model.params)
    directions = np.random.default_rng(1).normal(size=(3, 2, jax.tree.leaves(whole)[0].shape[1])).astype("f")
    with jax.default_matmul_precision("highest"):
        found = row_blocks(model.forward, model.params, model.state, x, directions)
    names = [name for name, _ in eaic.parameters(model)]
    assert {name for name, block in zip(names, found, strict=True) if block.inputs is not None} == factored
    for block, jacobian in zip(found, jax.tree.leaves(whole), strict=True):
        inputs, signals = jax.device_get((block.inputs, block.signals))
        matrices = signals if inputs is None else np.einsum("nm,ndk->ndmk", inputs, signals)
        expected = np.einsum("ndo,no...->nd...", directions, jacobian)
        for place in np.ndindex(3, 2):
            assert block.layout.to_tensor(matrices[place]) == pytest.approx(expected[place], rel=1e-3, abs=2e-5)
            assert block.layout.to_matrix(np.asarray(expected[place])) == pytest.approx(
                matrices[place], rel=1e-3, abs=2e-5
            )
