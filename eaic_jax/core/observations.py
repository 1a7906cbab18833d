"""Fingerprints of data, which tell whether two likelihoods are about the same thing."""

import dataclasses

import jax
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.meshes import mesh_of, to_host
from eaic_jax.core.threads import in_threads

_WORD = 2**64
_SAMPLED_COLUMNS = 16
_CACHED_ROWS = 2**13


def _mix(words: np.ndarray) -> np.ndarray:
    """Scatter 64-bit words, so that their sum identifies them whatever their order."""
    words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    words ^= words >> np.uint64(29)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(32)
    return words


def fingerprint(words: np.ndarray) -> int:
    return int(_mix(words).sum() >> np.uint64(1))


def _words(values: np.ndarray) -> np.ndarray:
    """Values at float32 precision, so that one data set is itself in any dtype."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)


def _paired(response: np.ndarray, values: np.ndarray) -> int:
    """A sum to which values of 1 add nothing: no weights and weights of 1 are the same data."""
    differs = values != 1
    return int(_mix(response[differs] ^ _words(values[differs])).sum())


def _row_sums(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,j->i", _words(values), _mix(np.arange(values.shape[1], dtype=np.uint64)))


def _row_digests(batch: Batch, response: np.ndarray, sampled: bool) -> np.ndarray:
    """Of each observed row: its responses, with its inputs. A sample of those is quick enough for every pass."""
    counts = (batch.weights > 0).reshape(batch.rows, -1).sum(axis=1)
    live = counts > 0
    digest = np.add.reduceat(response, (np.cumsum(counts) - counts)[live])
    for leaf in jax.tree.leaves((batch.x, batch.offset)):
        with jax.set_mesh(mesh_of(leaf)):
            flat = leaf.reshape(batch.rows, -1)
            sample = to_host(flat[:, :: flat.shape[1] // _SAMPLED_COLUMNS | 1] if sampled else flat)
        blocks = np.array_split(sample, len(sample) // _CACHED_ROWS + 1)
        digest = _mix(digest + np.concatenate(list(in_threads(_row_sums, blocks)))[live])
    return digest


def _in_order(words: np.ndarray, before: int) -> int:
    return int(words @ np.arange(before + 1, before + len(words) + 1, dtype=np.uint64))


@dataclasses.dataclass(frozen=True)
class Observations:
    """The observations of positive weight. Only the two orders change when the rows are shuffled."""

    n: int = 0
    rows: int = 0
    response: int = 0
    weights: int = 0
    trials: int = 0
    inputs: int = 0
    order: int = 0
    input_order: int = 0

    def including(self, batch: Batch, sampled: bool = True) -> "Observations":
        live = batch.weights > 0
        response = _mix(_words(batch.y[live]))
        rows = _row_digests(batch, response, sampled)
        more = Observations(
            n=len(response),
            rows=len(rows),
            response=int(response.sum()),
            weights=_paired(response, batch.weights[live]),
            trials=0 if batch.trials is None else _paired(response, batch.trials[live]),
            inputs=int(rows.sum()),
            order=_in_order(response, self.n),
            input_order=_in_order(rows, self.rows),
        )
        return Observations(*((a + b) % _WORD for a, b in zip(vars(self).values(), vars(more).values(), strict=True)))

    def pairs_with(self, other: "Observations") -> bool:
        """Whether the rows come in one order. Equal inputs also reveal a shuffle among equal responses."""
        return self.order == other.order and (self.inputs != other.inputs or self.input_order == other.input_order)

    def difference(self, other: "Observations") -> str | None:
        """What differs, other than the order of the rows."""
        if self.n != other.n:
            return f"the number of observations differs (n = {self.n:,} and n = {other.n:,})"
        if self.response != other.response:
            return "the values of the response y differ"
        if self.weights != other.weights:
            return "the weights differ"
        return "the trials differ" if self.trials != other.trials else None
