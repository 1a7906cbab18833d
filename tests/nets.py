"""Small models and data sets that several test files use."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import eaic_jax as eaic


def linear(params, x):
    return x @ params["w"] + params["b"]


def identity(params, x):
    return x * params["w"]


def passing_through(family):
    """A model whose output is its input."""
    return eaic.from_function(identity, {"w": jnp.ones(())}, family)


def mlp(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def mlp_layers(widths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(0, a**-0.5, (a, b)).astype("f"), rng.normal(0, 0.1, b).astype("f"))
        for a, b in itertools.pairwise(widths)
    ]


def regression(n=200, seed=0, slopes=(2.0, -1.0, 0.5, 0, 0, 0)):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, len(slopes))).astype("f")
    return x, (x @ np.array(slopes) + 1 + rng.normal(0, 0.5, n)).astype("f")


def make_linear(key, columns=6):
    return eaic.from_function(linear, {"w": jax.random.normal(key, (columns,)) * 0.1, "b": jnp.zeros(())}, "gaussian")


def teacher(n=300, widths=(6, 16, 4), seed=0):
    """A classifier, and labels drawn from it."""
    rng, layers = np.random.default_rng(seed), mlp_layers(widths, seed)
    layers[-1] = (layers[-1][0] * 4, layers[-1][1])
    x = rng.normal(size=(n, widths[0])).astype("f")
    logits = np.asarray(mlp(layers, x))
    return layers, x, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


class Regularized(nnx.Module):
    def __init__(self, rngs, rate=0.3):
        self.hidden = nnx.Linear(6, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.out = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


class LinenRegularized(linen.Module):
    rate: float = 0.3

    @linen.compact
    def __call__(self, x, train=True):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9, name="norm")(linen.Dense(16, name="hidden")(x))
        return linen.Dense(4, name="out")(linen.Dropout(self.rate, deterministic=not train)(linen.relu(x)))


class Transformer(nnx.Module):
    """Attention under a padding mask, dropout under a `train` flag, and a head tied to the embedding."""

    def __init__(self, rngs, vocabulary=11, width=8):
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Embed(vocabulary, width, rngs=rngs)
        self.head.embedding = self.embed.embedding

    def __call__(self, tokens, mask, train):
        x = self.embed(tokens)
        x = x + self.attention(x, mask=mask[:, None, None, :])
        return self.head.attend(self.dropout(self.norm(x), deterministic=not train))


def transformer_model(net):
    return eaic.from_nnx(net, "categorical", call=lambda net, x, train: net(x["tokens"], x["mask"], train=train))


def sentences(count=23):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 11, rng.integers(2, 7)) for _ in range(count)]


def padded(some):
    """Each token's label is the next one in the vocabulary, and padding is labelled -100."""
    mask = np.arange(max(map(len, some))) < np.array([len(each) for each in some])[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(some)
    return {"tokens": tokens, "mask": mask}, np.where(mask, (tokens + 1) % 11, -100), mask


def sentence_loader(size=5):
    text = sentences()
    return eaic.Data.from_batches(lambda: (padded(text[i : i + size]) for i in range(0, len(text), size)))
