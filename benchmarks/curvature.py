"""`loo` and `degrees_of_freedom` on the paper's deep network with all of MNIST, beside the time to train it."""

import argparse
import resource
import time
from pathlib import Path

import optax
from flax import nnx

import eaic_jax as eaic
from eaic_jax.experiments.mnist import load_mnist
from eaic_jax.experiments.networks import MLP


def timed(name, run, describe):
    began = time.perf_counter()
    result = run()
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"| {name} | {seconds:.1f} s | {peak:.1f} GB | {describe(result)} |", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.curvature", description=__doc__)
    parser.add_argument("mnist", type=Path, help="Keras's mnist.npz")
    data, test = load_mnist(parser.parse_args().mnist)
    model = eaic.from_nnx(MLP((784, 256, 128, 64, 10), nnx.Rngs(0)), "categorical")

    def losses(model):
        return ", ".join(
            f"{name} loss {-eaic.score(model, rows).log_likelihood / rows.n:.4f}"
            for name, rows in (("training", data), ("test", test))
        )

    print("| Job | First call | The process's peak so far | Result |\n|---|---|---|---|")
    recipe = {"optimizer": optax.sgd(1e-3, momentum=0.9), "epochs": 50}
    model = timed("`train`", lambda: next(iter(eaic.train(model, data, **recipe).values())), losses)
    timed(
        "`loo`",
        lambda: eaic.loo(model, data),
        lambda r: f"loss {r.loss:.4f} +- {r.standard_error / r.n:.4f}, leverage {r.leverage:.2f}",
    )
    timed(
        "`degrees_of_freedom`",
        lambda: eaic.degrees_of_freedom(model, data),
        lambda r: f"{r.value:,.0f} +- {r.standard_error:,.0f}",
    )


if __name__ == "__main__":
    main()
