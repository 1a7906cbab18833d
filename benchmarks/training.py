"""`train` beside PyTorch loops: one epoch of MNIST with Adam, in batches of 128, from making the nets."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np

from benchmarks.harness import Job

LARGE, SMALL = (784, 256, 128, 64, 10), (64, 32, 10)


@cache
def mnist(path, inputs=784):
    """The training set. For 64 inputs, the middle 24 x 24 pixels are averaged in squares of 3."""
    with np.load(path) as file:
        x, y = file["x_train"].astype(np.float32) / 255, file["y_train"].astype(np.int64)
    if inputs == 64:
        x = x[:, 2:26, 2:26].reshape(-1, 8, 3, 8, 3).mean(axis=(2, 4))
    return x.reshape(len(x), inputs), y


def ours(path, widths, nets):
    import optax
    from flax import nnx

    from eaic_jax import Data, from_nnx, train
    from eaic_jax.experiments.networks import MLP

    def make(key):
        return from_nnx(MLP(widths, nnx.Rngs(key)), "categorical")

    def run():
        models = train(make, Data(x, y), optimizer=optax.adam(1e-3), seeds=range(nets), epochs=1, batch_size=128)
        return models.history["loss"].mean()

    x, y = mnist(path, widths[0])
    import pandas  # noqa: F401 - Loaded before the clock starts, like the other libraries.

    return run


def torch_net(widths):
    import torch

    layers = [layer for a, b in itertools.pairwise(widths) for layer in (torch.nn.Linear(a, b), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


def torch_train(x, y, widths, seed, epochs=1):
    """The net, and its mean loss in the last epoch."""
    import torch

    torch.manual_seed(seed)
    net = torch_net(widths).to(x.device)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True)
    for _ in range(epochs):
        losses = []
        for rows in torch.randperm(len(y), device=x.device).split(128):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return net, torch.stack(losses).mean().item()


def torch_data(path, inputs, device="cpu"):
    import torch

    return [torch.from_numpy(array).to(device) for array in mnist(path, inputs)]


def torch_loop(path, widths, nets, device):
    x, y = torch_data(path, widths[0], device)
    return lambda: np.mean([torch_train(x, y, widths, seed)[1] for seed in range(nets)])


def _on_one_core(path, widths, seed):
    import torch

    torch.set_num_threads(1)
    return torch_train(*torch_data(path, widths[0]), widths, seed)[1]


def torch_processes(path, widths, nets):
    """The workers start in the first call. Their memory isn't counted."""
    pool = ProcessPoolExecutor(min(os.cpu_count(), nets), multiprocessing.get_context("spawn"))

    def run():
        return np.mean(list(pool.map(partial(_on_one_core, path, widths), range(nets))))

    run.close = pool.shutdown
    return run


def jobs(on_gpu, path):
    def job(widths, nets, targets=()):
        peers = {"PyTorch loop": partial(torch_loop, path, widths, nets, "cuda" if on_gpu else "cpu")}
        if not on_gpu:
            peers["PyTorch, a process per core"] = partial(torch_processes, path, widths, nets)
        # The two libraries draw different random numbers, so only the mean loss can agree.
        name = f"`train`, {nets} nets {'-'.join(map(str, widths))}"
        return Job(name, partial(ours, path, widths, nets), peers, partial(np.isclose, rtol=0.05), dict(targets))

    return [job(LARGE, 8), job(SMALL, 64, {"PyTorch loop": 10}) if on_gpu else job(SMALL, 8)]
