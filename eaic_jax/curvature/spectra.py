"""A model's Gauss-Newton matrix in a form that scales: for each tensor, two bases and a curvature along each pair."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.family import Family
from eaic_jax.curvature import kronecker
from eaic_jax.curvature.jacobians import Block
from eaic_jax.curvature.kronecker import Sides
from eaic_jax.curvature.outputs import axes, information_root
from eaic_jax.curvature.passes import MOST_ROW_VALUES, Passes, Piece, Stepper
from eaic_jax.likelihood import terms

CLASS_DIRECTIONS = 4
MOST_DIRECTIONS = 16
_BASIS_ROWS = 8192
_MOST_KEPT_BYTES = 2**30
_MOST_ROUNDS = 4


def _leading(family: Family, eta: jax.Array, signs: jax.Array) -> jax.Array:
    """The classes that hold most of each row's information, and one random mix of the rest."""
    shares = family.mean(eta).reshape(len(eta), -1)
    chosen = jax.nn.one_hot(jax.lax.top_k(shares * (1 - shares) ** 2, len(signs) - 1)[1].T, shares.shape[1])
    chosen = chosen.reshape(-1, *eta.shape)
    return jnp.concatenate([chosen, signs[:1] * (1 - chosen.sum(axis=0))])


@functools.partial(jax.jit, static_argnums=(0, 5, 6))
def _directions(
    family: Family, dispersion: Any, output: jax.Array, response: Batch, signs: Any, count: int, sampled: bool
) -> jax.Array:
    """For each row, `count` directions whose outer products sum to its information, or nearly."""
    family = terms.at_dispersion(family, dispersion)
    if sampled:
        noise = signs / math.sqrt(count)
    elif output[0].size > count:
        noise = _leading(family, terms.predictor(family, output, response), signs)
    else:
        noise = axes(output.shape)
    roots = jax.vmap(information_root(family, output, response), out_axes=1)(noise)
    return roots.reshape(len(output), len(noise), -1)


def _eigenvectors(gram: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(gram / (np.abs(gram).max() or 1))[1]


class Spectrum:
    """Eigenvalue-corrected Kronecker factors. Lists have a matrix for each tensor, in its own bases."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self._kept, self._room = passes, dict[int, tuple[Piece, list[Block]]](), _MOST_KEPT_BYTES
        self._lock = threading.Lock()
        model, width = passes.model, math.prod(passes.row_shape)
        with passes.running():
            example = passes.example()
            like = jax.ShapeDtypeStruct((len(jax.tree.leaves(example)[0]), 1, width), passes.dtype)
            shapes = kronecker.row_blocks.eval_shape(model.forward, model.params, model.state, example, like)
        self.layouts = [block.layout for block in shapes]
        each = sum(math.prod(block.signals.shape[2:]) for block in shapes) + passes.activations + width
        self._by_class = model.family.labels and width == passes.row_shape[-1]
        self._count = CLASS_DIRECTIONS if self._by_class else max(min(MOST_DIRECTIONS, MOST_ROW_VALUES // each - 1), 2)
        self.rows = passes.rows_for(each * (min(self._count, width) + 1))
        self._bases()
        found = passes.total(lambda piece: self._rotate(piece)[1], passes.pieces(self.rows), "Finding curvature")
        passes.require_finite(found)
        if self._room < 0 and not passes.data.in_memory:  # A loader's next pass may have other rows in those chunks.
            self._kept.clear()
        self.curvatures, self.gradients = map(list, zip(*found, strict=True))
        passes.require_curvature(any(each.any() for each in self.curvatures))
        self.thetas = self.turned(passes.tensors)

    def _sampled(self, piece: Piece) -> bool:
        return not self._by_class and math.prod(piece.eta_shape[1:]) > self._count

    def _blocks(self, piece: Piece) -> list[Block]:
        passes, model = self._passes, self._passes.model
        signs = np.random.default_rng(piece.number).integers(2, size=(self._count, *piece.eta_shape), dtype=np.int8)
        output = passes.output(piece)
        roots = passes.in_family(_directions, output, piece, 2 * signs - 1, self._count, self._sampled(piece))
        directions = np.concatenate([roots, passes.gradient(output, piece)[:, None]], axis=1, dtype=passes.dtype)
        return kronecker.row_blocks(model.forward, model.params, model.state, piece.x, directions)

    def _bases(self) -> None:
        """From a sample of a large data set. The curvature along them comes from every row."""
        passes = self._passes
        stride = max(passes.data.rows // max(_BASIS_ROWS, 8 * self.rows), 1)
        sample = (piece for piece in passes.pieces(self.rows) if piece.number % stride == 0)
        grams = passes.total(lambda piece: kronecker.factors(self._blocks(piece)), sample, "Finding bases")
        passes.require_finite(grams)
        self.bases: list[Sides] = jax.tree.map(_eigenvectors, grams)
        self._placed = passes.place(self.bases)

    def _rotate(self, piece: Piece) -> tuple[list[Block], Any]:
        rotated, sums = kronecker.rotate(self._blocks(piece), self._placed)
        with self._lock:
            self._room -= sum(leaf.nbytes for leaf in jax.tree.leaves(rotated))
            if self._room >= 0:
                self._kept[piece.number] = piece._replace(x=None), rotated
        return rotated, sums

    def turned(self, tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
        triples = zip(tensors, self.layouts, self.bases, strict=True)
        return [kronecker.turned(layout.to_matrix(tensor), basis) for tensor, layout, basis in triples]

    def turned_back(self, matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
        triples = zip(matrices, self.layouts, self.bases, strict=True)
        return [layout.to_tensor(kronecker.turned_back(matrix, basis)) for matrix, layout, basis in triples]

    def inverses(self, priors: np.ndarray) -> tuple[list[np.ndarray], float]:
        """The inverse of the curvature that the other rows give, plus the prior. And the share of curvature left.

        Kronecker factors spread each row over all directions, as if rows never repeated one another or filled the
        space that they span. Discounting each row by its own leverage corrects both, and the two are solved together.
        """
        passes, curvatures = self._passes, self.curvatures

        def inverted() -> list[np.ndarray]:
            sums = (each + passes.dtype.type(prior) for each, prior in zip(curvatures, priors, strict=True))
            return [np.divide(1, each, out=np.zeros_like(each), where=each > 1e-35) for each in sums]

        def explained(spectrum: Sequence[np.ndarray]) -> float:
            return sum(float(np.vdot(each, inverse)) for each, inverse in zip(spectrum, inverses, strict=True))

        inverses = inverted()
        for _ in range(_MOST_ROUNDS):

            def work(piece: Piece, placed: Any = passes.place(inverses)) -> list[Any]:  # noqa: B008
                rotated = self._kept[piece.number][1] if piece.number in self._kept else self._rotate(piece)[0]
                return kronecker.discounted(rotated, placed, self._sampled(piece))

            pieces = passes.pieces(self.rows) if self._room < 0 else (self._kept[i][0] for i in sorted(self._kept))
            before, curvatures = curvatures, passes.total(work, pieces, "Discounting rows")
            passes.require_finite(curvatures)
            settled, inverses = explained(curvatures) >= 0.97 * explained(before), inverted()
            if settled:
                break
        return inverses, explained(curvatures) / (explained(self.curvatures) or 1)

    def stepper(self, priors: np.ndarray) -> Stepper:
        passes, model = self._passes, self._passes.model
        inverses, kept = self.inverses(priors)
        placed = passes.place(inverses)

        def step(piece: Piece, output: np.ndarray) -> tuple[np.ndarray, float, float]:
            given = piece.x, passes.gradient(output, piece).astype(passes.dtype), self._placed, placed
            return np.asarray(kronecker.steps(model.forward, model.params, model.state, *given)), 1 - kept, 1

        return step
