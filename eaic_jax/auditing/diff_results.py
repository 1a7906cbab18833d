"""The result of `diff`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eaic_jax.auditing.findings import leading
from eaic_jax.auditing.layers import Groups, grouped, layers
from eaic_jax.auditing.views import SCREEN_ROWS, Report, View, share
from eaic_jax.core.display import Table, read_only, shortened
from eaic_jax.counting.grid import Grid

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diff(Report):
    """How the active weights, those above h, changed between two checkpoints.

    Counts are shaped like the grid, and cover the tensors that both have in the same shape.
    `to_frame` and `table` take by="tensor", "layer", "total", "unmatched" or "excluded".
    """

    first: str
    second: str
    sigma: float
    """Of all the first checkpoint's parameters. It sets h for both."""
    names: tuple[str, ...]
    """The matched tensors, as the first checkpoint names them."""
    only_first: tuple[str, ...]
    only_second: tuple[str, ...]
    reshaped: Mapping[str, tuple[Shape, Shape]]
    excluded: Mapping[str, str]
    """The reason for each tensor that was left out of either."""
    depth: int | None
    curves: bool
    notes: tuple[str, ...]
    _grid: Grid
    _sizes: np.ndarray
    _active: np.ndarray
    """For each tensor: in the first, in the second and in both, at each threshold and then at each r of the curve."""

    def _whole(self, name: str) -> np.ndarray:
        return read_only(self._view("total")[name].reshape(self._grid.values.shape))

    @property
    def k(self) -> int:
        return int(self._sizes.sum())

    @property
    def r(self) -> np.ndarray:
        return read_only(self._grid.ratios(self.sigma))

    @property
    def h(self) -> np.ndarray:
        return read_only(self._grid.thresholds(self.sigma))

    @property
    def k_eff_first(self) -> np.ndarray:
        return self._whole("k_eff_first")

    @property
    def k_eff_second(self) -> np.ndarray:
        return self._whole("k_eff_second")

    @property
    def change(self) -> np.ndarray:
        """The second's k_eff minus the first's, which is `revived - died`."""
        return self._whole("change")

    @property
    def died(self) -> np.ndarray:
        """Weights that are above h in the first alone."""
        return self._whole("died")

    @property
    def revived(self) -> np.ndarray:
        """Weights that are above h in the second alone."""
        return self._whole("revived")

    @property
    def overlap(self) -> np.ndarray:
        """Weights active in both, over those active in either. 1 where there are none."""
        return self._whole("overlap")

    @property
    def _thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.r.ravel(), self.h.ravel()

    @property
    def _layers(self) -> Groups:
        return layers(self.names, self.depth)

    def _of(self, groups: Groups, curve: bool = False) -> View:
        size = self._grid.values.size
        first, second, both = groups.total(self._active[..., size:] if curve else self._active[..., :size]).swapaxes(
            0, 1
        )
        return {
            "k": groups.total(self._sizes),
            "k_eff_first": first,
            "k_eff_second": second,
            "change": second - first,
            "died": first - both,
            "revived": second - both,
            "overlap": np.nan_to_num(share(both, first + second - both), nan=1),
        }

    def _curves(self, groups: Groups) -> np.ndarray:
        """Each group's share that died or revived, at each r of the curve."""
        view = self._of(groups, curve=True)
        return share(view["died"] + view["revived"], view["k"][:, None])

    def _unmatched(self) -> View:
        reasons = [(name, "only in the first") for name in self.only_first]
        reasons += [(name, "only in the second") for name in self.only_second]
        reasons += [(name, f"reshaped from {old} to {new}") for name, (old, new) in self.reshaped.items()]
        return {"tensor": [name for name, _ in reasons], "reason": [reason for _, reason in reasons]}

    def _views(self) -> dict[str, Callable[[], View]]:
        return {
            "total": lambda: self._of(grouped([""] * len(self.names))),
            "layer": lambda: {"layer": (groups := self._layers).names} | self._of(groups),
            "tensor": lambda: {"tensor": (groups := grouped(self.names)).names} | self._of(groups),
            "unmatched": self._unmatched,
            "excluded": lambda: {"tensor": list(self.excluded), "reason": list(self.excluded.values())},
        }

    def _fields(self) -> dict[str, Any]:
        fields = ("first", "second", "sigma", "only_first", "only_second", "reshaped", "excluded")
        return {name: getattr(self, name) for name in fields}

    @property
    def findings(self) -> tuple[str, ...]:
        total = {name: values[0] for name, values in self._at_point("total").items()}
        found = [
            *self.notes,
            f"At {self._at}, k_eff went from {total['k_eff_first']:,} to {total['k_eff_second']:,} "
            f"({total['change']:+,}).",
            f"{total['died']:,} weights died and {total['revived']:,} revived. "
            f"The active sets overlap by {np.floor(total['overlap'] * 1e4) / 1e4:.2%}.",
        ]
        lists = {
            "Only in the first": self.only_first,
            "Only in the second": self.only_second,
            "Reshaped": self.reshaped,
        }
        for what, names in lists.items():
            shown = ", ".join(shortened(name, 40) for name in list(names)[:2]) + ", ..." * (len(names) > 2)
            found += [f"{what}, so not compared ({len(names):,}): {shown}"] * bool(names)
        return tuple(found)

    @property
    def _title(self) -> str:
        return f"{shortened(self.first, 44)} -> {shortened(self.second, 44)}"

    def _tables(self) -> list[Table]:
        scope = f"k = {self.k:,} in {len(self.names):,} matched tensors. One h serves both"
        scope += f", from the first one's sigma = {self.sigma:.6g}." if self._grid.relative else "."
        tables = [Table(self._title, {}, [scope, *(f"- {finding}" for finding in self.findings)])]
        changes = ("change", "died", "revived", "overlap")
        if self._grid.values.size > 1:
            tables.append(self._threshold_table("In total", ("k_eff_first", "k_eff_second", *changes)))
        view = self._at_point("layer")
        rows = np.sort(leading(view, 1 - view["overlap"], SCREEN_ROWS))
        which = f": the {len(rows)} of {len(view['k']):,} that overlap least" * (len(rows) < len(view["k"]))
        notes = [f"Left out: {len(self.excluded):,} other tensors, such as buffers."] * bool(self.excluded)
        return [
            *tables,
            Table(f"By layer, at {self._at}{which}", self._rows(view, rows, ("layer", "k", *changes)), notes),
        ]
