"""The paper's MNIST table, trained here by the recipe that gives its parameter counts."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
from flax import nnx

from eaic_jax.adapters.nnx import from_nnx
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError
from eaic_jax.experiments.networks import MLP
from eaic_jax.experiments.published import Reproduction
from eaic_jax.fitting.penalties import L2
from eaic_jax.fitting.training import train
from eaic_jax.scoring.comparison import compare

_KEYS = ("x_train", "y_train", "x_test", "y_test")
_WANTED = f"Give MNIST as Keras stores it: an .npz file with {', '.join(_KEYS)}."


class Values(NamedTuple):
    test_accuracy: float
    """In percent."""
    aic: float
    eaic: float
    k: int
    k_eff: float


PUBLISHED = {
    "SNN": Values(95.17, 222926.91, 204022.91, 101770, 92318),
    "DNN": Values(97.04, 493637.43, 453629.43, 242762, 222758),
    "DNN-Reg": Values(96.99, 494638.56, 451640.56, 242762, 221263),
}
_SHALLOW, _DEEP = (784, 128, 10), (784, 256, 128, 64, 10)


def _beside_the_paper(ours: dict[str, Values], seeds: int, epochs: int) -> Reproduction:
    gaps = np.abs(np.subtract(list(ours.values()), published := list(PUBLISHED.values())))
    points, share = gaps[:, 0].max(), (gaps / published)[:, 1:].max()
    notes = [f"Largest gaps: {points:.2f} points of accuracy, and {share:.2%} in the other columns."]
    if min(ours.values(), key=lambda v: v.eaic) == min(ours.values(), key=lambda v: v.test_accuracy):
        notes.append("The lowest EAIC belongs to the least accurate network: here EAIC picks the wrong model.")
    title = f"MNIST after {epochs} epochs, at r = 0.1: the mean of {seeds} seeds, beside Eom (2025)"
    ours_rows, published_rows = ({name: row._asdict() for name, row in rows.items()} for rows in (ours, PUBLISHED))
    return Reproduction(title, ours_rows, published_rows, notes)


def _images(path: Path, name: str, x: np.ndarray) -> np.ndarray:
    """Pixels from 0 to 1, whether they were stored so or from 0 to 255."""
    if x.dtype.kind not in "iuf" or x.ndim < 2 or not len(x) or x[0].size != 784 or not 0 <= x.min() <= x.max() <= 255:
        raise EAICError(f"{name} in {path} is {x.dtype}{list(x.shape)}, not 28 x 28 pixels from 0 to 255. {_WANTED}")
    return x.reshape(len(x), 784).astype(np.float32) / np.float32(255 if x.max() > 1 else 1)


def load_mnist(path: Path) -> tuple[Data, Data]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            x_train, y_train, x_test, y_test = (arrays[key] for key in _KEYS)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise EAICError(f"Can't read {path}: {error}. {_WANTED}") from error
    return Data(_images(path, "x_train", x_train), y_train), Data(_images(path, "x_test", x_test), y_test)


def reproduce_mnist(path: Path, seeds: int, epochs: int) -> Reproduction:
    """Each figure is a mean over seeds, since one run's accuracy varies by about 0.1 points."""
    data, test = load_mnist(path)
    recipes = ((_SHALLOW, {"SNN": None}), (_DEEP, {"DNN": None, "DNN-Reg": L2(1e-3, include="*")}))
    models = {}
    for widths, penalties in recipes:
        models |= train(
            lambda key, widths=widths: from_nnx(MLP(widths, nnx.Rngs(key)), "categorical"),
            data,
            optimizer=optax.sgd(1e-3, momentum=0.9),
            penalties=penalties,
            seeds=range(seeds),
            epochs=epochs,
            batch_size=128,
        )
    table = compare(models, data, by="eaic", test=test).to_frame()
    table["test_accuracy"] *= 100
    ours = {}
    for name in PUBLISHED:
        runs = table.loc[[f"{name}, seed {seed}" for seed in range(seeds)]]
        means = {field: np.mean(runs[field].to_numpy()).item() for field in Values._fields}
        ours[name] = Values(**means)._replace(k=int(means["k"]))
    return _beside_the_paper(ours, seeds, epochs)
