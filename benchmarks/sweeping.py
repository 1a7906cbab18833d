"""`sweep` and `find_threshold` beside a PyTorch loop over 32 thresholds, on a trained net and all of MNIST."""

from functools import partial

import numpy as np

from benchmarks.harness import Job, in_own_process
from benchmarks.training import LARGE, SMALL, mnist, torch_data, torch_net, torch_train

GRID = np.geomspace(0.01, 3, 32)


def _trained(path, widths, device):
    net, _ = torch_train(*torch_data(path, widths[0], device), widths, seed=0, epochs=5)
    return [parameter.detach().cpu().numpy() for parameter in net.parameters()]


def ours(path, widths, weights, pick):
    import jax
    from flax import nnx

    from eaic_jax import Data, find_threshold, from_nnx, sweep
    from eaic_jax.experiments.networks import MLP

    net = MLP(widths, nnx.Rngs(0))
    for layer, kernel, bias in zip(net.layers, weights[::2], weights[1::2], strict=True):
        layer.kernel[...], layer.bias[...] = kernel.T, bias
    x, y = mnist(path, widths[0])
    model, data = from_nnx(net, "categorical"), Data(jax.device_put(x), y)
    if pick:
        return lambda: find_threshold(model, data, GRID, pick=pick).k_eff
    return lambda: sweep(model, data, GRID).pruned_log_likelihood


def torch_loop(path, widths, weights, device):
    """Batches of 2,048 rows were the fastest on a CPU, and a single batch on a GPU."""
    import torch

    x, y = torch_data(path, widths[0], device)
    net, originals = torch_net(widths).to(device), [torch.from_numpy(array).to(device) for array in weights]
    batches = list(zip(*(t.split(2048 if device == "cpu" else len(y)) for t in (x, y)), strict=True))

    def at(h):
        for parameter, original in zip(net.parameters(), originals, strict=True):
            parameter.copy_(original * (original.abs() > h))
        losses = (torch.nn.functional.cross_entropy(net(a), b, reduction="none") for a, b in batches)
        return -sum(loss.sum(dtype=torch.float64) for loss in losses)

    @torch.no_grad()
    def run():
        flat = torch.cat([original.reshape(-1) for original in originals]).double()
        thresholds = GRID * flat.std().item()
        k_eff = torch.stack([(flat.abs() > h).sum() for h in thresholds]).cpu().numpy()
        whole, *curve = torch.stack([at(h) for h in (0, *thresholds)]).cpu().numpy()
        curve, classes = np.array(curve), y.bincount().cpu().numpy()
        allowed = 0.01 * min(len(y), whole - classes @ np.log(classes / len(y)))
        return {None: curve, "safe": k_eff[curve >= whole - allowed][-1], "lowest": k_eff[np.argmin(k_eff - curve)]}

    return run


def jobs(on_gpu, path):
    device = "cuda" if on_gpu else "cpu"
    for widths, picks in ((LARGE, (None, "safe", "lowest")), (SMALL, (None,))):
        weights = in_own_process(_trained, path, widths, device)
        peers = {"PyTorch loop": partial(torch_loop, path, widths, weights, device)}
        for pick in picks:
            name = f"`find_threshold`, {pick}" if pick else f"`sweep`, {'-'.join(map(str, widths))}"
            yield Job(name, partial(ours, path, widths, weights, pick), peers, partial(_agree, pick))


def _agree(pick, ours, theirs):
    return np.allclose(ours, theirs[pick], rtol=0 if pick else 1e-5, atol=0)
