"""The result of `audit`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eaic_jax.auditing.findings import CAVEAT, audit_findings, leading, left_out
from eaic_jax.auditing.layers import Groups, grouped, layers
from eaic_jax.auditing.units import Units
from eaic_jax.auditing.views import SCREEN_ROWS, Report, View, share, spaced
from eaic_jax.core.display import Table, read_only, shortened
from eaic_jax.core.score import akaike
from eaic_jax.counting.counts import Counts, gaussian_share

CURVE = read_only(np.array([0, *(r * 10.0**power for power in range(-3, 1) for r in (1, 1.5, 2, 3, 5, 7))]))
"""The r at which an audit also counts, for exact zeros and for plots."""


class Steps(NamedTuple):
    """A row for each of several checkpoints, counted at the same h, from the first one's sigma."""

    names: tuple[str, ...]
    h: np.ndarray
    k: np.ndarray
    sigma: np.ndarray
    zeros: np.ndarray
    k_eff: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Audit(Report, Counts):
    """The fields of `Counts` for a checkpoint, and where in it the small weights lie.

    `to_frame` and `table` take by="tensor", "layer", "total" or "excluded", and "step" for several checkpoints.
    """

    source: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    depth: int | None
    curves: bool
    notes: tuple[str, ...]
    log_likelihood: float | None
    dispersions: int
    """Those that AIC and EAIC also count. Only a Model, or a file from `save`, is known to have one."""
    units: Units | None
    steps: Steps | None

    @property
    def zeros(self) -> int:
        return int(self._view("total")["zeros"][0])

    @property
    def aic(self) -> float | None:
        return None if self.log_likelihood is None else akaike(self.k + self.dispersions, self.log_likelihood)

    @property
    def eaic(self) -> np.ndarray | None:
        """Shaped like the grid."""
        known = self.log_likelihood
        return None if known is None else read_only(akaike(self.k_eff + self.dispersions, known))

    @functools.cached_property
    def findings(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return (*self.notes, *audit_findings(self._at, *map(self._at_point, ("total", "layer", "tensor"))))

    @property
    def _thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.r.ravel(), self._grid.thresholds(self.sigma).ravel()

    @property
    def _layers(self) -> Groups:
        return layers(self.names, self.depth)

    def _curves(self, groups: Groups) -> np.ndarray:
        """Each group's share at or below each r of CURVE."""
        above = self._census.tally.k_eff(groups.of_tensor)[:, self._census.extra_columns]
        return 1 - share(above, groups.total(self.tensor_k)[:, None])

    def _of(self, groups: Groups) -> View:
        census, (_, h) = self._census, self._thresholds
        moments = census.moments.pooled(groups.of_tensor, len(groups.names))
        spread = moments.spread + moments.size * (moments.mean - (moments.size * moments.mean).sum() / self.k) ** 2
        above = census.tally.k_eff(groups.of_tensor)
        k_eff = above[:, census.columns.ravel()]
        with np.errstate(over="ignore"):
            gaussian = gaussian_share(share(h, moments.sigma[:, None]))
        units = {name: groups.total(values) for name, values in self.units._asdict().items()} if self.units else {}
        return {
            "k": moments.size,
            "sigma": moments.sigma,
            "zeros": moments.size - above[:, census.extra_columns[0]],
            "variance_share": share(spread, spread.sum()),
            "k_eff": k_eff,
            "below_share": share(moments.size[:, None] - k_eff, moments.size[:, None]),
            "gaussian_share": gaussian,
        } | units

    def _total(self) -> View:
        view = self._of(grouped([""] * len(self.names)))
        del view["variance_share"]
        return view if self.eaic is None else view | {"aic": np.array([self.aic]), "eaic": self.eaic.reshape(1, -1)}

    def _tensors(self) -> View:
        groups = grouped(self.names)
        order = np.argsort(groups.of_tensor)
        shapes, dtypes = ["x".join(map(str, self.shapes[i])) for i in order], [self.dtypes[i] for i in order]
        return {"tensor": groups.names, "shape": shapes, "dtype": dtypes} | self._of(groups)

    def _steps(self, steps: Steps) -> View:
        k_eff = steps.k_eff.reshape(len(steps.names), -1)
        return {
            "step": list(steps.names),
            "k": steps.k,
            "sigma": steps.sigma,
            "zeros": steps.zeros,
            "r": np.broadcast_to(share(steps.h.ravel(), steps.sigma[0]), k_eff.shape),
            "h": np.broadcast_to(steps.h.ravel(), k_eff.shape),
            "k_eff": k_eff,
            "change": k_eff - k_eff[0],
            "below_share": 1 - k_eff / steps.k[:, None],
        }

    def _views(self) -> dict[str, Callable[[], View]]:
        return {
            "total": self._total,
            "layer": lambda: {"layer": (groups := self._layers).names} | self._of(groups),
            "tensor": self._tensors,
            "excluded": lambda: {"tensor": list(self._excluded), "reason": list(self._excluded.values())},
        } | ({"step": functools.partial(self._steps, self.steps)} if self.steps else {})

    def _fields(self) -> dict[str, Any]:
        known = {} if self.log_likelihood is None else {"log_likelihood": self.log_likelihood}
        return {"source": self.source, "excluded": self.excluded, "caveat": CAVEAT} | known

    @property
    def _title(self) -> str:
        return f"{shortened(self.source, 44)}: k = {self.k:,} in {len(self.names):,} tensors, sigma = {self.sigma:.6g}"

    def _tables(self) -> list[Table]:
        tables, most = [], SCREEN_ROWS // (2 if self.steps else 1)
        if self.steps:
            view = self._at_point("step")
            rows = spaced(len(view["k"]), most + 2)
            title = f"{len(view['k']):,} checkpoints at one h = {view['h'][0]:.4g}"
            title += ", from the first one's sigma" * self._grid.relative + ". The rest is about the last one alone."
            tables.append(
                Table(title, self._rows(view, rows, ("step", "k", "sigma", "k_eff", "change", "below_share")))
            )
        tables.append(Table(self._title, {}, [f"- {finding}" for finding in self.findings]))
        if self.k_eff.size > 1 or self.eaic is not None:
            tables.append(self._threshold_table("In total", ("k_eff", "below_share", "gaussian_share", "aic", "eaic")))
        view = self._at_point("layer")
        ranks = np.stack([leading(view, view[name], most) for name in ("below_share", "variance_share")], axis=1)
        rows = sorted(list(dict.fromkeys(ranks.ravel()))[:most])
        which = f": {len(rows)} of {len(view['k']):,}, the sparsest and those with most variance"
        title = f"By layer, at {self._at}" + which * (len(rows) < len(view["k"]))
        last = ("rows_below", "columns_below") if self.units else ("gaussian_share", "variance_share")
        columns = self._rows(view, rows, ("layer", "k", "k_eff", "below_share", *last))
        return [*tables, Table(title, columns, [*left_out(self._excluded), CAVEAT])]
