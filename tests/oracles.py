"""Independent float64 computations, written from the definitions with NumPy and SciPy alone."""

import os
import subprocess
import sys

import jax
import numpy as np
from scipy import special


def pooled(tree):
    return np.concatenate([np.asarray(leaf).astype(np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def k_eff(tree, h):
    magnitudes = np.sort(np.abs(pooled(tree)))
    return len(magnitudes) - magnitudes.searchsorted(np.asarray(h, np.float64), "right")


def sigma(tree):
    values = pooled(tree)
    return values.std(ddof=1) if len(values) > 1 else 0.0


def pruned(tree, h):
    return jax.tree.map(lambda a: np.where(np.abs(np.asarray(a, np.float64)) > h, np.asarray(a), 0), tree)


def mlp(layers, x):
    for kernel, bias in layers:
        output = np.asarray(x, np.float64) @ np.asarray(kernel, np.float64) + np.asarray(bias, np.float64)
        x = np.maximum(output, 0)
    return output


def categorical(logits, y):
    return np.take_along_axis(special.log_softmax(np.asarray(logits, np.float64), -1), y[..., None], -1)[..., 0]


def gaussian(mean, y):
    """The log-likelihood at the best variance."""
    return -y.size / 2 * (np.log(2 * np.pi * np.mean((y - mean) ** 2)) + 1)


def run_python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
