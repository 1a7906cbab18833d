"""What `eaic audit` and `eaic diff` replace: safetensors and NumPy, a tensor at a time. Prints JSON."""

import json
import sys

import numpy as np
from safetensors import safe_open

BUFFERS = (".attn.bias", "running_mean", "running_var", "num_batches_tracked")
PART = 2**28  # A larger tensor is taken in parts, or it would not fit in memory.


def tensors(path):
    with safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            if name.endswith(BUFFERS):
                continue
            if file.get_slice(name).get_dtype() == "BF16":
                import ml_dtypes  # noqa: F401
            values = file.get_tensor(name).ravel()
            for start in range(0, values.size, PART):
                yield values[start : start + PART].astype(np.float32, copy=False)


def limits(path, r):
    size = total = squares = 0
    for values in tensors(path):
        size += values.size
        total += values.sum(dtype=np.float64)
        squares += np.einsum("i,i", values, values, dtype=np.float64)
    h = r * np.sqrt((squares - total**2 / size) / (size - 1))
    rounded = h.astype(np.float32)
    return np.where(rounded > h, np.nextafter(rounded, np.float32(0)), rounded)


def above(magnitudes, h):
    if len(h) == 1:
        return np.array([np.count_nonzero(magnitudes > h[0])])
    magnitudes.sort()
    return magnitudes.size - magnitudes.searchsorted(h, "right")


def audit(r, path):
    h = limits(path, r)
    return {"k_eff": sum(above(np.abs(values, out=values), h) for values in tensors(path))}


def diff(r, first, second):
    h, counts = limits(first, r), 0
    for a, b in zip(tensors(first), tensors(second), strict=True):
        a, b = np.abs(a, out=a), np.abs(b, out=b)
        counts += np.array([above(each, h) for each in (np.minimum(a, b), a, b)])
    return {"died": counts[1] - counts[0], "revived": counts[2] - counts[0]}


if __name__ == "__main__":
    verb, grid, *paths = sys.argv[1:]
    start, stop, count = grid.split(":")
    found = {"audit": audit, "diff": diff}[verb](np.geomspace(float(start), float(stop), int(count)), *paths)
    print(json.dumps({name: counts.tolist() for name, counts in found.items()}))
