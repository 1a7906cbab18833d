"""The results of `sweep`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, ResultMapping, Table, frame, read_only
from eaic_jax.core.score import ZERO_RESIDUAL_NOTE, akaike
from eaic_jax.scoring.curve import Points
from eaic_jax.scoring.pruning import Row

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep(Result):
    """A row for each threshold, in the grid's order. With prune=False, all that needs pruning is None."""

    n: int
    k: int
    sigma: float
    pruned_log_likelihood: np.ndarray | None
    zero_residual: bool
    perplexity: np.ndarray | None
    """After pruning, for a categorical model of sequences."""
    _points: Points
    _values: np.ndarray
    _empty: np.ndarray
    _safe: int | None
    _lowest: int | None
    _held_out: dict[str, np.ndarray]
    _unpruned_held_out: dict[str, float]

    @property
    def r(self) -> np.ndarray:
        return self._points.r

    @property
    def h(self) -> np.ndarray | None:
        return self._points.h

    @property
    def k_eff(self) -> np.ndarray:
        return read_only(self._points.k_eff)

    @property
    def log_likelihood(self) -> float:
        """Of the model as it is."""
        return self._points.log_likelihood

    @property
    def eaic(self) -> np.ndarray:
        """The paper's curve, which keeps the unpruned likelihood and so can only fall."""
        return read_only(akaike(self.k_eff, self.log_likelihood))

    @property
    def pruned_eaic(self) -> np.ndarray | None:
        pruned = self.pruned_log_likelihood
        return None if pruned is None else read_only(akaike(self.k_eff, pruned))

    @property
    def test_loss(self) -> np.ndarray | None:
        return self._held_out.get("test_loss")

    @property
    def test_accuracy(self) -> np.ndarray | None:
        return self._held_out.get("test_accuracy")

    @property
    def test_mse(self) -> np.ndarray | None:
        return self._held_out.get("test_mse")

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, point: int) -> Row:
        point = range(len(self))[point]
        pruned = None if self.pruned_log_likelihood is None else float(self.pruned_log_likelihood[point])
        return self._points.row(point, pruned, **{name: float(v[point]) for name, v in self._held_out.items()})

    @property
    def safe(self) -> Row | None:
        """The recommendation: the largest threshold within the tolerance, or h = 0 if there is none."""
        if self._safe is not None:
            return self[self._safe]
        held_out = {name: float(value) for name, value in self._unpruned_held_out.items()}
        return None if self._lowest is None else self._points.unpruned_row(**held_out)

    @property
    def lowest(self) -> Row | None:
        """The threshold with the lowest pruned EAIC. It often prunes far too much."""
        return None if self._lowest is None else self[self._lowest]

    @property
    def lowest_is_empty(self) -> bool:
        return self._lowest is not None and bool(self._empty[self._lowest])

    @property
    def lowest_at_edge(self) -> bool:
        """Whether `lowest` is the model at the grid's smallest or largest threshold."""
        return self._lowest is not None and self.k_eff[self._lowest] in (self.k_eff.min(), self.k_eff.max())

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [ZERO_RESIDUAL_NOTE] * self.zero_residual
        if self._lowest is None:
            return (*notes, "With the likelihood fixed, EAIC can only fall as h grows: it has no best threshold.")
        if self._safe is None:
            notes.append("No threshold on this grid is within the tolerance, so safe prunes nothing.")
        elif self._values[self._safe] == self._values.max() and not self._empty[self._safe]:
            notes.append("safe is the grid's largest threshold, so a larger one may be safe too.")
        if self.lowest_is_empty:
            notes.append("lowest is the empty model: the charge for parameters swamps the likelihood. Don't use it.")
        if self.lowest_at_edge:
            notes.append("lowest lies at the edge of the grid, so the curve has no minimum inside it.")
        return tuple(notes)

    def _columns(self) -> dict[str, Any]:
        names = ("r", "h", "k_eff", "eaic", "pruned_log_likelihood", "perplexity", "pruned_eaic")
        columns = {name: getattr(self, name) for name in names} | self._held_out
        if self._lowest is not None:
            picks = (("safe", self._safe), ("lowest", self._lowest))
            columns["pick"] = [", ".join(name for name, at in picks if at == point) for point in range(len(self))]
        return columns

    def to_frame(self) -> "pd.DataFrame":
        return frame(self._columns())

    def _describe(self, row: Row) -> str:
        threshold = f"r = {row.r:.4g}" if row.h is None else f"h = {row.h:.4g}"
        change = (row.pruned_log_likelihood or 0.0) - self.log_likelihood
        return f"{threshold} keeps {row.k_eff:,} of {self.k:,} parameters and changes log L by {change:+,.2f}."

    def _tables(self) -> list[Table]:
        picks = []
        if self.safe and self.lowest:
            picks = [f"safe (recommended): {self._describe(self.safe)}", f"lowest: {self._describe(self.lowest)}"]
        title = f"Sweep: n = {self.n:,}, k = {self.k:,}, sigma = {self.sigma:.4g}, log L = {self.log_likelihood:,.2f}"
        return [Table(title, self._columns(), [*picks, *self.notes])]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweeps(ResultMapping[Sweep]):
    """A read-only mapping from each model's name to its sweep."""

    _members: Mapping[str, Sweep]
    diverged: tuple[str, ...]
    """Models that were left out."""

    def to_frame(self) -> "pd.DataFrame":
        """A row for each model and threshold, indexed by the model's name."""
        import pandas as pd

        return pd.concat({name: sweep.to_frame() for name, sweep in self.items()}, names=["name"]).droplevel(1)

    def _tables(self) -> list[Table]:
        sweeps = list(self.values())
        columns: dict[str, Any] = {"name": list(self), "k": [sweep.k for sweep in sweeps]}
        columns["log_likelihood"] = [sweep.log_likelihood for sweep in sweeps]
        for pick in ("safe", "lowest"):
            rows = [getattr(sweep, pick) for sweep in sweeps]
            for field in ("h", "k_eff", "test_loss" if rows[0] and rows[0].test_loss else "pruned_eaic"):
                columns[f"{pick}_{field}"] = [getattr(row, field, None) for row in rows]
        columns["note"] = [
            "zero residual" * s.zero_residual
            or "lowest is empty" * s.lowest_is_empty
            or "lowest at edge" * s.lowest_at_edge
            for s in sweeps
        ]
        notes = ["safe is the recommended threshold."] if sweeps[0].safe else list(sweeps[0].notes[-1:])
        if self.diverged:
            notes.append(f"Left out, because they diverged: {'; '.join(map(str, self.diverged))}.")
        return [Table(f"Sweeps of {len(self):,} models", columns, notes)]
