"""Fingerprints of data, which tell whether two likelihoods are about the same thing."""

import dataclasses
import functools

import jax
import numpy as np

from eaic_jax.core.batch import Batch

_WORD = 2**64


def _mix(words: np.ndarray) -> np.ndarray:
    """Scatter 64-bit words, so that their sum identifies them whatever their order."""
    words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    words ^= words >> np.uint64(29)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(32)
    return words


def _words(values: np.ndarray) -> np.ndarray:
    """Values at float32 precision, so that one data set is itself in any dtype."""
    with np.errstate(over="ignore"):
        return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)


def _paired(response: np.ndarray, values: np.ndarray) -> int:
    """A sum to which values of 1 add nothing: no weights and weights of 1 are the same data."""
    differs = values != 1
    return int(_mix(response[differs] ^ _words(values[differs])).sum())


@functools.lru_cache(16)
def _factors(width: int) -> np.ndarray:
    return _mix(np.arange(width, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)


def input_digest(batch: Batch) -> int:
    """A sum over the rows of x and the offset, to which their order makes no difference."""
    digest = np.zeros(batch.rows, np.uint64)
    for leaf in jax.tree.leaves((batch.x, batch.offset)):
        raw = np.ascontiguousarray(leaf).reshape(batch.rows, -1).view(np.uint8)
        raw = raw.view(np.uint32) if raw.shape[1] % 4 == 0 else raw
        digest = _mix(digest + np.einsum("ij,j->i", raw, _factors(raw.shape[1])))
    return int(digest[batch.live_rows()].sum())


@dataclasses.dataclass(frozen=True)
class Observations:
    """The observations of positive weight. Only `order` changes when rows are shuffled or cut into batches."""

    n: int = 0
    response: int = 0
    weights: int = 0
    trials: int = 0
    order: int = 0

    def including(self, batch: Batch) -> "Observations":
        live = batch.weights > 0
        response = _mix(_words(batch.y[live]))
        n = self.n + len(response)
        trials = 0 if batch.trials is None else _paired(response, batch.trials[live])
        return Observations(
            n,
            (self.response + int(response.sum())) % _WORD,
            (self.weights + _paired(response, batch.weights[live])) % _WORD,
            (self.trials + trials) % _WORD,
            (self.order + int(response @ np.arange(self.n + 1, n + 1, dtype=np.uint64))) % _WORD,
        )

    def difference(self, other: "Observations") -> str | None:
        """What differs, other than the order of the rows."""
        if self.n != other.n:
            return f"the number of observations differs (n = {self.n:,} and n = {other.n:,})"
        if self.response != other.response:
            return "the values of the response y differ"
        if self.weights != other.weights:
            return "the weights differ"
        return "the trials differ" if self.trials != other.trials else None
