"""`count`, and its result."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame, read_only
from eaic_jax.core.errors import EAICError, some_of
from eaic_jax.counting.counter import Census, NotFinite, take_census
from eaic_jax.counting.grid import Grid, make_grid
from eaic_jax.tensors.chosen import Tensors
from eaic_jax.tensors.selection import Patterns
from eaic_jax.tensors.sources import tensors_of

if TYPE_CHECKING:
    import pandas as pd

MOST_CELLS = 2**27
"""Tensors x thresholds in a per-tensor result."""


def check_cells(tensors: int, thresholds: int) -> None:
    if tensors * thresholds > MOST_CELLS:
        raise EAICError(
            f"{tensors:,} tensors x {thresholds:,} thresholds is over the limit of {MOST_CELLS:,} "
            "counts. Use a coarser grid, or include= fewer tensors."
        )


def gaussian_share(r: np.ndarray) -> np.ndarray:
    """The share of a centred Gaussian that lies within r sigma of zero."""
    return np.fromiter(map(math.erf, np.ravel(r / math.sqrt(2)).data), float, np.size(r)).reshape(np.shape(r))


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
    _make_names: Callable[[], list[str]]

    @property
    def h(self) -> np.ndarray | None:
        """None with sigma="tensor", where `tensor_h` has them."""
        return None if self._grid.per_tensor else read_only(self._grid.thresholds(self.sigma))

    @property
    def r(self) -> np.ndarray:
        """h in units of sigma. NaN where h was given and sigma is 0."""
        return read_only(self._grid.ratios(self.sigma))

    @property
    def gaussian_share(self) -> np.ndarray:
        """The share of a centred Gaussian with this sigma that lies at or below each threshold."""
        return read_only(gaussian_share(self.r))

    @property
    def excluded(self) -> Mapping[str, str]:
        """The reason for each leaf that wasn't counted."""
        return dict(self._excluded)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The tensors, in the order of the `tensor_` fields."""
        return tuple(self._make_names())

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
        return np.broadcast_to(self._grid.thresholds(self.sigma), (len(self.tensor_k), *self.k_eff.shape))

    @functools.cached_property
    def tensor_k_eff(self) -> np.ndarray:
        """A row for each tensor."""
        tensors = len(self.tensor_k)
        check_cells(tensors, self.k_eff.size)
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
        return [Table(f"k = {self.k:,} in {len(self.tensor_k):,} tensors, sigma {sigma}", columns, notes)]


def count_tensors(tensors: Tensors, grid: Grid, what: str = "parameters", extra_r: Any = ()) -> Counts:
    together = np.zeros(len(tensors.arrays), np.intp)
    try:
        pools = np.arange(len(together)) if grid.per_tensor else together
        census = take_census(tensors.arrays, grid, pools, extra_r)
    except NotFinite as error:
        names = tensors.names
        raise EAICError(
            f"NaN or infinite {what} in {some_of([names[tensor] for tensor in error.tensors])}. "
            "If training diverged, lower the learning rate; to count the other tensors, use exclude=."
        ) from None
    whole = census.moments.pooled(together, 1)
    k, sigma = int(whole.size[0]) + tensors.always, float(whole.sigma[0])
    k_eff = read_only(census.k_eff(together)[0] + tensors.always)
    return Counts(k, sigma, k_eff, tensors.excluded, grid, census, tensors.make_names)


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
        params: A pytree of JAX or NumPy arrays, an NNX module, Linen variables, a TrainState, a Model,
            or the path of a checkpoint.
        r: Thresholds in units of sigma: a number, or an array in any order. The default is 0.1.
        h: Thresholds given directly, in place of r.
        sigma: "global" pools all the parameters; "tensor" scales r by each tensor's own spread.
        include: Glob patterns over the names. Only parameters that match one are counted.
        exclude: Glob patterns. Parameters that match one are left out of k, sigma and k_eff.

    >>> count({"w": np.array([0.0, 0.5, -2.0])}, h=[0, 0.5]).k_eff
    array([2, 1])
    """
    grid = make_grid(r, h, sigma)
    return count_tensors(tensors_of(params, include, exclude), grid)
