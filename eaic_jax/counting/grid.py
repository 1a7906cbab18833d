"""The thresholds that a caller asked for."""

import dataclasses
from typing import Any

import numpy as np

from eaic_jax.core.errors import EAICError, one_of

DEFAULT_R = 0.1
MOST_THRESHOLDS = 2**22


@dataclasses.dataclass(frozen=True)
class Grid:
    values: np.ndarray
    """As given: any shape, in any order."""
    relative: bool
    """Whether the values are r, in units of sigma, rather than h."""
    per_tensor: bool
    """Whether each tensor has its own sigma."""

    def thresholds(self, sigma: Any, values: np.ndarray | None = None) -> np.ndarray:
        """h for each sigma and each value, with sigma's axes first."""
        values = self.values if values is None else values
        if not self.relative:
            return np.broadcast_to(values, np.shape(sigma) + values.shape)
        with np.errstate(over="ignore", under="ignore"):
            return np.asarray(np.multiply.outer(sigma, values))

    def ratios(self, sigma: float) -> np.ndarray:
        """The thresholds in units of sigma. NaN where h was given and sigma is 0."""
        with np.errstate(over="ignore"):
            return np.asarray(self.values / (1 if self.relative else sigma or np.nan))

    def single(self, verb: str) -> "Grid":
        if self.values.size != 1:
            raise EAICError(f"{verb} takes one threshold, but got {self.values.size}. For a grid, use sweep.")
        return dataclasses.replace(self, values=self.values.reshape(()))


def as_thresholds(name: str, given: Any) -> np.ndarray:
    try:
        values = np.asarray(given)
        if values.dtype.kind not in "iufV":
            raise TypeError
        values = values.astype(np.float64)
    except (TypeError, ValueError):
        raise EAICError(f"{name} must be a number or an array of numbers, but is {given!r}.") from None
    if not 0 < values.size <= MOST_THRESHOLDS:
        raise EAICError(f"{name} has {values.size:,} thresholds. Give from 1 to {MOST_THRESHOLDS:,}.")
    bad = ~(values >= 0) | (np.isinf(values) & (name == "r"))
    if bad.any():
        raise EAICError(
            f"{name} holds {values[bad].flat[0]}, but a threshold bounds a magnitude, "
            "so it must be a finite number that is not negative."
        )
    return np.abs(values, out=values)  # -0.0 has the sign bit set.


def make_grid(r: Any, h: Any, sigma: str = "global") -> Grid:
    per_tensor = one_of("sigma", sigma, ("global", "tensor")) == "tensor"
    if h is None:
        return Grid(as_thresholds("r", DEFAULT_R if r is None else r), True, per_tensor)
    if r is not None:
        raise EAICError("Both r and h were given. Give one: r is in units of sigma, and h = r * sigma.")
    if per_tensor:
        raise EAICError("sigma='tensor' scales r, and has no effect on h. Give r, or drop sigma=.")
    return Grid(as_thresholds("h", h), False, False)
