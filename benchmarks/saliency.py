"""How many weights are kept at equal loss, when pruning by magnitude and by saliency."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import eaic_jax as eaic
from benchmarks.study.networks import CNN
from eaic_jax.experiments.demo import abalone
from eaic_jax.experiments.mnist import load_mnist
from eaic_jax.experiments.networks import MLP

STEPS = 120


def safe(model, data, test, measure):
    """The safe row among thresholds that keep the same shares of the weights, whatever the measure."""
    values = np.concatenate([np.abs(np.ravel(array)) for _, array in eaic.parameters(measure)])
    h = np.quantile(values.astype(float), 1 - np.geomspace(0.02, 1, STEPS))
    row = eaic.find_threshold(model, data, h=h, importance=lambda *_: jax.tree.map(abs, measure))
    return row.k_eff, -eaic.score(eaic.prune(model, row), test).log_likelihood / test.n


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.saliency", description=__doc__)
    parser.add_argument("mnist", type=Path, help="Keras's mnist.npz")
    mnist = load_mnist(parser.parse_args().mnist)
    deep, small = (784, 256, 128, 64, 10), (9, 32, 32, 1)
    jobs = {
        "MNIST, 784-256-128-64-10": (lambda rngs: MLP(deep, rngs), mnist, None, 5),
        "The same, L2 of 0.0001": (lambda rngs: MLP(deep, rngs), mnist, eaic.L2(1e-4), 5),
        "The same, L1 of 0.00001": (lambda rngs: MLP(deep, rngs), mnist, eaic.L1(1e-5), 5),
        "MNIST, a CNN with BatchNorm": (lambda rngs: CNN(784, 16, 10, rngs), mnist, None, 2),
        "Abalone, 9-32-32-1": (lambda rngs: MLP(small, rngs), abalone(), None, 200),
    }
    print(
        "| Model | k | Kept by magnitude | Test loss | Kept by saliency | Test loss | Its time |\n" + "|---" * 7 + "|"
    )
    for name, (make, (data, test), penalty, epochs) in jobs.items():
        family = "gaussian" if "Abalone" in name else "categorical"
        optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, epochs * -(-data.rows // 128)))
        model = eaic.from_nnx(make(nnx.Rngs(0)), family)
        (model,) = eaic.train(model, data, optimizer=optimizer, penalties=[penalty], epochs=epochs).values()
        began = time.perf_counter()
        saliencies = eaic.saliency(model, data)
        seconds = time.perf_counter() - began
        cells = ["{:,} | {:.4f}".format(*safe(model, data, test, each)) for each in (model.params, saliencies)]
        print(f"| {name} | {eaic.count(model).k:,} | {' | '.join(cells)} | {seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
