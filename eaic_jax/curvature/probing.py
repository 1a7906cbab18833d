"""The hat trace of a model too large for its matrix, from random probes and conjugate gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.model import Forward
from eaic_jax.core.progress import progress
from eaic_jax.curvature import priors
from eaic_jax.curvature.jacobians import tensors_of, with_tensors
from eaic_jax.curvature.outputs import information_root
from eaic_jax.curvature.passes import Passes, Piece
from eaic_jax.curvature.spectra import Spectrum
from eaic_jax.likelihood import terms
from eaic_jax.likelihood.kernels import evaluate

_MOST_STEPS = 2000
_TOLERANCE = 2e-3
_MOST_VALUES = 2**25
_FLOOR = 1e-9
"""Of a tensor's largest curvature. Float32 products can't tell a weaker prior from none."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def _products(
    forward: Forward, family: Family, params: Any, state: Any, batch: Batch, dispersion: Any, vectors: Any, keys: Any
) -> list[jax.Array]:
    """G times each vector. With keys instead, random vectors whose covariance is G."""
    own, family = tensors_of(params), terms.at_dispersion(family, dispersion)
    output, pull = jax.vjp(lambda each: evaluate(forward, with_tensors(params, each), state, batch.x), own)
    eta, root = terms.predictor(family, output, batch), information_root(family, output, batch)

    def back(noise: jax.Array) -> list[jax.Array]:
        return [each.astype(float) for each in pull(root(noise).reshape(output.shape).astype(output.dtype))[0]]

    def product(vector: list[jax.Array]) -> list[jax.Array]:
        tangents = [each.astype(jnp.result_type(tensor)) for each, tensor in zip(vector, own, strict=True)]
        (moved,) = jax.linear_transpose(pull, output)((tangents,))
        return back(jax.linear_transpose(root, eta)(moved.reshape(eta.shape).astype(eta.dtype))[0])

    if keys is None:
        return jax.vmap(product)(vectors)
    return jax.vmap(lambda key: back(jax.random.rademacher(jax.random.key(key), eta.shape, eta.dtype)))(keys)


def _quadratic_forms(times: Callable[..., np.ndarray], nearly_solve: Callable[..., np.ndarray], z: np.ndarray) -> Any:
    """`z' A^-1 z` for each row of z, by preconditioned conjugate gradients. Each step adds a positive term."""

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a, b, dtype=np.float64)[:, None]

    def ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.divide(a, b, out=np.zeros_like(a), where=b > 0)

    residual, direction = z, nearly_solve(z)
    size = first = dot(residual, direction)
    sums = [np.zeros_like(size)]
    with progress("Solving", None):
        for step in range(1, _MOST_STEPS):
            moved = times(direction)
            length = ratio(size, dot(direction, moved))
            sums.append(sums[-1] + length * size)
            residual = residual - length.astype(z.dtype) * moved
            before, size = size, dot(residual, solved := nearly_solve(residual))
            # The terms fall about geometrically, so those of the last third outweigh all that are to come.
            recent = (sums[-1] - sums[max(step - max(step // 3, 4), 0)]).sum()
            if recent <= _TOLERANCE * sums[-1].sum() or size.sum() <= 1e-10 * first.sum():
                return sums[-1][:, 0]
            direction = solved + ratio(size, before).astype(z.dtype) * direction
    raise EAICError(f"The trace didn't settle in {_MOST_STEPS:,} steps, as the prior is nearly 0. Give a prior=.")


def probed_traces(passes: Passes, spectrum: Spectrum, prior: np.ndarray, probes: int) -> np.ndarray:
    """Independent estimates of the trace: `z' (G + prior)^-1 z`, where z has the covariance G."""
    model, free = passes.model, np.isfinite(prior)
    floors = _FLOOR * np.array([each.max() for each in spectrum.curvatures])
    added = np.where(free, np.maximum(prior, np.repeat(floors, [t.size for t in passes.tensors])), 0).astype(
        passes.dtype
    )
    inverses, _ = spectrum.inverses(np.maximum(priors.by_tensor(passes, prior), floors))
    group = min(max(_MOST_VALUES // passes.k, 1), probes)
    rows = passes.rows_for(group * passes.activations // 4 + 1)

    def summed(arguments: Callable[[Piece], tuple[Any, Any]]) -> np.ndarray:
        def work(piece: Piece) -> list[jax.Array]:
            given = model.params, model.state, piece.response._replace(x=piece.x), passes.dispersion
            return _products(model.forward, model.family, *given, *arguments(piece))

        parts = passes.total(work, passes.pieces(rows), "Multiplying")
        passes.require_finite(parts)
        return np.hstack([part.reshape(len(part), -1) for part in parts]) * free

    def times(vectors: np.ndarray) -> np.ndarray:
        placed = passes.place(passes.split(vectors))
        return summed(lambda _: (placed, None)) + added * vectors

    def nearly_solve(vectors: np.ndarray) -> np.ndarray:
        def one(vector: np.ndarray) -> np.ndarray:
            turned = spectrum.turned(passes.split(vector))
            return passes.joined(spectrum.turned_back(list(map(np.multiply, turned, inverses))))

        return np.stack(list(map(one, vectors))) * free

    def some(numbers: np.ndarray) -> np.ndarray:
        z = summed(lambda piece: (None, np.uint32(piece.number * probes) + numbers))
        return _quadratic_forms(times, nearly_solve, z)

    numbers = np.arange(probes, dtype=np.uint32)
    return np.concatenate([some(numbers[start : start + group]) for start in range(0, probes, group)])
