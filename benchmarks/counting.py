"""`count` beside NumPy and PyTorch."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np

from benchmarks.harness import ONE_READ, Job

GRID = np.geomspace(1e-3, 3, 256)
DENSE_GRID = np.geomspace(1e-3, 3, 100_000)
BLOCK = 2**17


def transformer(size, width, dtype, seed=0):
    """A GPT's tensors, with an embedding that brings the total to exactly `size`."""
    layer = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer += [(3 * width,), (width,), (4 * width,), (width,), (width,), (width,)]
    shapes = layer * int(0.7 * size / (12 * width**2))
    rows, rest = divmod(size - sum(np.prod(shape) for shape in shapes), width)
    return filled([*shapes, (rows, width), (rest,)], dtype, seed, width)


def filled(shapes, dtype, seed, width=None):
    arrays = [np.empty(shape, dtype) for shape in shapes]

    def fill(number, block):
        values = np.random.default_rng(number + (seed << 32)).standard_normal(len(block), np.float32)
        # The shortest vectors stand for normalization scales, which lie near 1.
        block[:] = values * np.float32(0.02 * (1 + number % 3)) + (len(block) == width)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, itertools.count(), _blocks(arrays)))
    return arrays


def small_tensors():
    rng = np.random.default_rng(0)
    return [rng.standard_normal((4 + i // 40, 8 + i % 40), np.float32) for i in range(2000)]


def small_jax_tensors():
    import jax

    return jax.device_put(small_tensors())


def ours(make, r):
    import jax

    from eaic_jax import count

    tree = jax.block_until_ready({f"tensor{i}": jax.device_put(array) for i, array in enumerate(make())})
    return lambda: count(tree, r).k_eff


def one_read(make, _):
    """The memory's bandwidth, as far as a sum can show it."""
    import jax

    arrays = jax.block_until_ready(jax.device_put(make()))
    sums = jax.jit(lambda arrays: [array.sum() for array in arrays])
    return lambda: jax.block_until_ready(sums(arrays)) and sum(array.nbytes for array in arrays)


def _rounded_down(h):
    rounded = h.astype(np.float32)
    return np.where(rounded > h, np.nextafter(rounded, np.float32(0)), rounded)


def numpy_sort(make, r):
    arrays = make()

    def run():
        flat = np.concatenate([np.asarray(array) for array in arrays], axis=None)
        h = _rounded_down(r * flat.std(ddof=1, dtype=np.float64))
        np.abs(flat, out=flat).sort()
        return len(flat) - flat.searchsorted(h, "right")

    return run


def numpy_by_tensor(make, r):
    """Unlike `numpy_sort`, this has each tensor's counts, as `count` does."""
    tensors = make()

    def run():
        arrays = [np.asarray(tensor).ravel() for tensor in tensors]
        h = _rounded_down(r * np.concatenate(arrays).std(ddof=1, dtype=np.float64))
        return np.sum([len(a) - np.sort(np.abs(a)).searchsorted(h, "right") for a in arrays], axis=0)

    return run


def _blocks(arrays):
    return [a.reshape(-1)[start : start + BLOCK] for a in arrays for start in range(0, a.size, BLOCK)]


def numpy_threads(make, r):
    arrays, pool = make(), ThreadPoolExecutor(os.cpu_count())

    def sums(block):
        wide = block.astype(np.float64)
        return np.array([len(wide), wide.sum(), np.einsum("i,i", wide, wide)])

    def above(block, h):
        magnitudes = np.abs(block)
        magnitudes.sort()
        return len(block) - magnitudes.searchsorted(h, "right")

    def run():
        blocks = _blocks(arrays)
        size, total, squares = sum(pool.map(sums, blocks))
        return sum(
            pool.map(partial(above, h=_rounded_down(r * np.sqrt((squares - total**2 / size) / (size - 1)))), blocks)
        )

    return run


def numpy_bincount(make, r):
    arrays, threads = make(), os.cpu_count()
    pool = ThreadPoolExecutor(threads)

    def histogram(blocks):
        return sum(np.bincount(block.view(np.uint16), minlength=2**16) for block in blocks)

    def run():
        blocks = _blocks(arrays)
        counts = sum(pool.map(histogram, [blocks[i::threads] for i in range(threads)]))
        codes = np.flatnonzero(counts)
        values, counts = codes.astype(np.uint16).view(ml_dtypes.bfloat16).astype(np.float64), counts[codes]
        h = r * np.sqrt(np.cov(values, fweights=counts))
        return np.cumsum(np.bincount(h.searchsorted(np.abs(values)), counts, len(r) + 1)[:0:-1])[::-1]

    return run


def _torch_tensors(make, device):
    import torch

    def convert(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return torch, [convert(array).to(device) for array in make()]


def paper_recipe(make, r, device):
    """Its float32 sigma may put a few values on the other side of h."""
    torch, tensors = _torch_tensors(make, device)

    def run():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        return int((flat.abs() > r * flat.std()).sum())

    return run


def torch_histogram(make, r, device):
    """The fastest exact method that we found in PyTorch: bucketize and histc beat bincount and sort."""
    torch, tensors = _torch_tensors(make, device)

    def run():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).float()
        squares = torch.linalg.vector_norm(flat, dtype=torch.float64).item() ** 2
        sigma = np.sqrt((squares - flat.sum(dtype=torch.float64).item() ** 2 / len(flat)) / (len(flat) - 1))
        bins = torch.bucketize(flat.abs_(), torch.from_numpy(_rounded_down(r * sigma)).to(device), out_int32=True)
        return np.cumsum(torch.histc(bins, len(r) + 1, 0, len(r) + 1).cpu().numpy()[:0:-1])[::-1]

    return run


def _nearly(a, b):
    return np.allclose(a, b, rtol=1e-6, atol=0)


def jobs(on_gpu):
    def job(name, make, r, agree=np.array_equal, targets=(), **peers):
        peers = {peer.replace("_", " "): partial(function, make, r) for peer, function in peers.items()}
        return Job(f"`count`, {name}", partial(ours, make, r), peers, agree, dict(targets))

    power, width = (30, 2048) if on_gpu else (26, 768)
    single, half = (partial(transformer, 2**power, width, dtype) for dtype in (np.float32, ml_dtypes.bfloat16))
    recipe = partial(paper_recipe, device="cuda" if on_gpu else "cpu")
    sorts = {"NumPy_sort": numpy_sort, "NumPy_on_threads": numpy_threads}
    targets = {"PyTorch histogram": 2, ONE_READ: 1 / 3} if on_gpu else {}
    by_tensor = {} if on_gpu else {"NumPy_by_tensor": numpy_by_tensor}
    if on_gpu:
        sorts = halves = small = {"PyTorch_histogram": partial(torch_histogram, device="cuda")}
    else:
        halves, small = {"NumPy_bincount_on_threads": numpy_bincount}, {"NumPy_sort": numpy_sort}
    return [
        job(f"2^{power} float32, 256 thresholds", single, GRID, targets=targets, **sorts, One_read=one_read),
        job(f"2^{power} bfloat16, 256 thresholds", half, GRID, **halves),
        job(f"2^{power} float32, r = 0.1", single, 0.1, _nearly, PyTorch_recipe=recipe),
        job(f"2^{power} float32, 100,000 thresholds", single, DENSE_GRID, **small),
        job(
            "2,000 small tensors, 256 thresholds",
            small_tensors if on_gpu else small_jax_tensors,
            GRID,
            **small,
            **by_tensor,
        ),
    ]
