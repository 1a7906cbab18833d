"""The study's data sets, and the grid of models that each is given."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
import sklearn.datasets
import statsmodels.datasets
from flax import nnx

import eaic_jax as eaic
from benchmarks.study.networks import CNN, MLP
from eaic_jax.experiments.demo import abalone
from eaic_jax.experiments.mnist import load_mnist

AXES = ("width", "depth", "l1", "l2", "dropout", "epochs")
_REGULARIZERS = [{}, *({"l2": s} for s in (1e-4, 1e-3, 1e-2)), *({"l1": s} for s in (1e-4, 1e-3))]
_REGULARIZERS += [{"dropout": rate} for rate in (0.2, 0.5)]


class Design(NamedTuple):
    kind: str
    width: int
    depth: int
    epochs: int
    l1: float = 0.0
    l2: float = 0.0
    dropout: float = 0.0

    @property
    def name(self):
        return "-".join(f"{field}_{value}" for field, value in self._asdict().items() if value)

    @property
    def penalty(self):
        return eaic.L1(self.l1) if self.l1 else eaic.L2(self.l2) if self.l2 else None


class Task(NamedTuple):
    name: str
    reported: bool
    """False for the tasks that the method was developed on."""
    load: Callable[[Any], tuple[eaic.Data, eaic.Data]]
    family: str
    outputs: int
    optimizer: optax.GradientTransformation
    batch_size: int
    lengths: tuple[int, int]
    images: bool = False
    activation: Callable = nnx.relu

    def designs(self):
        shapes = [("mlp", width, depth) for width in (32, 128) for depth in (1, 3)] + [("cnn", 12, 2)] * self.images
        grid = itertools.product(shapes, _REGULARIZERS, self.lengths)
        return [Design(*shape, epochs, **regularizer) for shape, regularizer, epochs in grid]

    def make(self, design, data, key):
        inputs, rngs = data.in_memory.x.shape[1], nnx.Rngs(key)
        if design.kind == "cnn":
            return eaic.from_nnx(CNN(inputs, design.width, self.outputs, rngs, design.dropout), self.family)
        widths = (inputs, *[design.width] * design.depth, self.outputs)
        return eaic.from_nnx(MLP(widths, rngs, design.dropout, self.activation), self.family)


def _split(x, y, n, standardize=True):
    order = np.random.default_rng(0).permutation(len(y))
    x, y = np.asarray(x, np.float32)[order], np.asarray(y)[order]
    if standardize:
        x = (x - x[:n].mean(axis=0)) / x[:n].std(axis=0)
    return eaic.Data(x[:n], y[:n]), eaic.Data(x[n:], y[n:])


def _mnist(train_rows, test_rows, path):
    """At 14 x 14 pixels. The two sizes share no row, whether for training or for testing."""

    def halved(batch, rows):
        return eaic.Data(batch.x[rows].reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196), batch.y[rows])

    data, test = load_mnist(path)
    return halved(data.in_memory, train_rows), halved((data if test_rows else test).in_memory, test_rows or slice(None))


def _friedman(_):
    x, y = sklearn.datasets.make_friedman1(10_600, noise=1.0, random_state=0)
    return _split(x, (y - y.mean()) / y.std(), 600)


def _waves(_):
    """Noisy, with correlated and skewed inputs, and a response that isn't centered."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(12_500, 4))
    x = np.exp(0.4 * (z @ rng.normal(size=(4, 12)) / 2 + 0.3 * rng.normal(size=(len(z), 12))))
    y = 5 + 2 * np.sin(z[:, 0]) + z[:, 1] * z[:, 2] + np.abs(z[:, 3]) + rng.standard_t(6, len(z))
    return _split(x, y, 2500)


def _counts(_):
    """Overdispersed, so that the Poisson family is wrong."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(11_500, 8))
    mean = np.exp(0.5 + 0.5 * x[:, 0] + np.sin(2 * x[:, 1]) / 2 + 0.4 * np.tanh(x[:, 2] * x[:, 3]))
    return _split(x, rng.poisson(mean * rng.gamma(4, 1 / 4, len(x))), 1500)


def _clusters(_):
    shape = {"n_features": 20, "n_informative": 8, "n_classes": 4, "flip_y": 0.05, "class_sep": 1.5}
    return _split(*sklearn.datasets.make_classification(11_000, **shape, random_state=0), 1000)


def _affairs(_):
    table = statsmodels.datasets.fair.load_pandas().data
    return _split(table.drop(columns="affairs"), table.affairs > 0, 1000)


def _digits(_):
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    return _split(x / 16, y, 600, standardize=False)


def _visits(_):
    table = statsmodels.datasets.randhie.load_pandas().data
    return _split(table.drop(columns="mdvis"), table.mdvis, 2000)


_SMALL_MNIST = functools.partial(_mnist, slice(500), slice(50_000, None))
_LARGE_MNIST = functools.partial(_mnist, slice(10_000, 14_000), None)
_SLOW, _QUICK, _SGD = optax.adam(1e-3), optax.adam(3e-3), optax.sgd(0.03, momentum=0.9)
TASKS = (
    Task("MNIST 500", False, _SMALL_MNIST, "categorical", 10, _QUICK, 64, (30, 200), images=True),
    Task("Friedman", False, _friedman, "gaussian", 1, _QUICK, 64, (40, 300)),
    Task("Clusters", False, _clusters, "categorical", 4, _SGD, 64, (20, 150), activation=nnx.gelu),
    Task("Affairs", False, _affairs, "binomial", 1, _SLOW, 64, (30, 200)),
    Task("Waves", False, _waves, "gaussian", 1, _SLOW, 64, (25, 150)),
    Task("Counts", False, _counts, "poisson", 1, _SLOW, 64, (20, 150)),
    Task("Abalone", True, lambda _: abalone(), "gaussian", 1, _QUICK, 128, (30, 200)),
    Task("MNIST 4,000", True, _LARGE_MNIST, "categorical", 10, _SLOW, 128, (15, 100), images=True),
    Task("Digits", True, _digits, "categorical", 10, _QUICK, 64, (30, 200), images=True),
    Task("Visits", True, _visits, "poisson", 1, _SLOW, 64, (20, 150)),
)
