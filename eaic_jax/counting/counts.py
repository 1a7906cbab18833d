"""`count`, and its result."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame, read_only
from eaic_jax.core.errors import EAICError
from eaic_jax.counting.counter import Census, NotFinite, take_census
from eaic_jax.counting.grid import Grid, make_grid
from eaic_jax.tensors.named import Tensors, named_tensors, names_at
from eaic_jax.tensors.selection import Patterns

if TYPE_CHECKING:
    import pandas as pd

MOST_CELLS = 2**27
"""Tensors x thresholds in a per-tensor result."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Counts(Result):
    """How many parameters exceed each threshold. `r`, `h` and `k_eff` are shaped and ordered like the grid."""

    k: int
    sigma: float
    """The sample standard deviation of all the parameters pooled."""
    k_eff: np.ndarray
    _excluded: dict[str, str]
    _grid: Grid
    _census: Census
    _structure: Any
    _positions: Sequence[int]

    @property
    def h(self) -> np.ndarray | None:
        """None with sigma="tensor", where `tensor_h` has them."""
        return None if self._grid.per_tensor else read_only(self._grid.thresholds(self.sigma))

    @property
    def r(self) -> np.ndarray:
        """h in units of sigma. NaN where h was given and sigma is 0."""
        with np.errstate(over="ignore"):
            return read_only(self._grid.values / (1 if self._grid.relative else self.sigma or math.nan))

    @property
    def gaussian_share(self) -> np.ndarray:
        """The share of a centred Gaussian with this sigma that lies at or below each threshold."""
        return read_only(np.vectorize(math.erf, otypes=[float])(self.r / math.sqrt(2)))

    @property
    def excluded(self) -> Mapping[str, str]:
        """The reason for each leaf that wasn't counted."""
        return dict(self._excluded)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The tensors, in the order of the `tensor_` fields."""
        return tuple(names_at(self._structure, self._positions))

    @property
    def tensor_k(self) -> np.ndarray:
        return read_only(self._census.moments.size)

    @property
    def tensor_sigma(self) -> np.ndarray:
        return read_only(self._census.moments.sigma)

    @property
    def tensor_h(self) -> np.ndarray:
        """A row for each tensor."""
        if self._grid.per_tensor:
            return read_only(self._grid.thresholds(self.tensor_sigma))
        return np.broadcast_to(self._grid.thresholds(self.sigma), (len(self._positions), *self.k_eff.shape))

    @functools.cached_property
    def tensor_k_eff(self) -> np.ndarray:
        """A row for each tensor."""
        tensors = len(self._positions)
        if tensors * self.k_eff.size > MOST_CELLS:
            raise EAICError(
                f"{tensors:,} tensors x {self.k_eff.size:,} thresholds is over the limit of {MOST_CELLS:,} "
                "counts. Use a coarser grid, or include= fewer tensors."
            )
        return read_only(self._census.k_eff(np.arange(tensors)))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each tensor and threshold, indexed by the tensor's name."""
        k_eff, width = self.tensor_k_eff.ravel(), self.k_eff.size
        columns = {
            "tensor": np.repeat(np.array(self.names, object), width),
            "k": np.repeat(self.tensor_k, width),
            "sigma": np.repeat(self.tensor_sigma, width),
            "r": np.tile(self.r.ravel(), len(self.names)),
            "h": self.tensor_h.ravel(),
            "k_eff": k_eff,
        }
        return frame(columns, index="tensor")

    def _tables(self) -> list[Table]:
        columns = {
            "r": self.r.ravel(),
            "h": None if self.h is None else self.h.ravel(),
            "k_eff": self.k_eff.ravel(),
            "below_share": 1 - self.k_eff.ravel() / self.k,
            "gaussian_share": self.gaussian_share.ravel(),
        }
        notes = ["gaussian_share is what an untrained Gaussian of the same spread would have below h."]
        if self._excluded:
            notes.append(f"Left out: {len(self._excluded):,} other leaves, listed in .excluded.")
        sigma = "per tensor" if self._grid.per_tensor else f"= {self.sigma:.6g}"
        return [Table(f"k = {self.k:,} in {len(self._positions):,} tensors, sigma {sigma}", columns, notes)]


def count_tensors(tensors: Tensors, grid: Grid, what: str = "parameters") -> Counts:
    together = np.zeros(len(tensors.arrays), np.intp)
    try:
        census = take_census(tensors.arrays, grid, np.arange(len(together)) if grid.per_tensor else together)
    except NotFinite as error:
        names = tensors.names
        listed = ", ".join(repr(names[tensor]) for tensor in error.tensors[:5])
        more = f" and {len(error.tensors) - 5:,} more" if len(error.tensors) > 5 else ""
        raise EAICError(
            f"NaN or infinite {what} in {listed}{more}. "
            "If training diverged, lower the learning rate; to count the other tensors, use exclude=."
        ) from None
    whole = census.moments.pooled(together, 1)
    k, sigma, k_eff = int(whole.size[0]), float(whole.sigma[0]), read_only(census.k_eff(together)[0])
    return Counts(k, sigma, k_eff, tensors.excluded, grid, census, tensors.structure, tensors.positions)


def count(
    params: Any,
    r: Any = None,
    *,
    h: Any = None,
    sigma: str = "global",
    include: Patterns = None,
    exclude: Patterns = None,
) -> Counts:
    """Count the parameters with `abs(theta) > h`, exactly as a float64 comparison would.

    Args:
        params: A pytree of JAX or NumPy arrays, an NNX module, Linen variables, a TrainState or a Model.
        r: Thresholds in units of sigma: a number, or an array in any order. The default is 0.1.
        h: Thresholds given directly, in place of r.
        sigma: "global" pools all the parameters; "tensor" scales r by each tensor's own spread.
        include: Glob patterns over the names. Only parameters that match one are counted.
        exclude: Glob patterns. Parameters that match one are left out of k, sigma and k_eff.

    >>> count({"w": np.array([0.0, 0.5, -2.0])}, h=[0, 0.5]).k_eff
    array([2, 1])
    """
    grid = make_grid(r, h, sigma)
    return count_tensors(named_tensors(params, include, exclude), grid)
