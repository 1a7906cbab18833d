"""What the results of `audit` and `diff` share: several tables, each with rows of tensors, layers or checkpoints."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame, shortened
from eaic_jax.core.errors import EAICError, one_of

if TYPE_CHECKING:
    import pandas as pd

View = dict[str, Any]
"""Columns with an entry for each row. An entry of a 2-D array has a value for each threshold."""
USUAL_R = 0.1
SCREEN_ROWS = 12
SCREEN_THRESHOLDS = 6


def is_by_threshold(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 2


def share(part: Any, whole: Any) -> np.ndarray:
    """NaN where the whole is nothing."""
    return np.asarray(part / np.where(whole == 0, np.nan, whole), np.float64)


def spaced(count: int, most: int) -> np.ndarray:
    """At most so many positions, evenly spread, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


class Report(Result):
    @property
    @abstractmethod
    def _thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        """r and h, flat."""

    @abstractmethod
    def _views(self) -> dict[str, Callable[[], View]]: ...

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def findings(self) -> tuple[str, ...]: ...

    @property
    def _point(self) -> int:
        """The threshold that findings and short tables are about."""
        return int(np.argmin(np.abs(np.log((np.nan_to_num(self._thresholds[0]) + 1e-9) / USUAL_R))))

    @property
    def _at(self) -> str:
        r, h = (values[self._point] for values in self._thresholds)
        return f"r = {r:.3g} (h = {h:.4g})" if np.isfinite(r) else f"h = {h:.4g}"

    @functools.cached_property
    def _made(self) -> dict[str, View]:
        return {}

    def _view(self, by: str) -> View:
        views = self._views()
        if by == "step" and by not in views:
            raise EAICError("A table by step needs an audit of several checkpoints. Give a list, or a run's folder.")
        if one_of("by", by, views) not in self._made:
            self._made[by] = views[by]()
        return self._made[by]

    def _at_point(self, by: str) -> View:
        return {name: v[:, self._point] if is_by_threshold(v) else v for name, v in self._view(by).items()}

    def _long(self, by: str) -> View:
        """A row for each of the view's rows and each threshold."""
        view, (r, h) = self._view(by), self._thresholds
        wide = {name: values.ravel() for name, values in view.items() if is_by_threshold(values)}
        if not wide:
            return dict(view)
        plain = {
            name: np.repeat(np.array(values, object) if isinstance(values, list) else values, len(r))
            for name, values in view.items()
            if name not in wide
        }
        rows = len(view["k"])
        return plain | {"r": np.tile(r, rows), "h": np.tile(h, rows)} | wide

    def _threshold_table(self, title: str, names: Sequence[str]) -> Table:
        view = self._long("total")
        rows = np.union1d(spaced(len(view["r"]), SCREEN_THRESHOLDS), [self._point])
        more = f" ({len(rows)} of {len(view['r']):,} thresholds)" * (len(rows) < len(view["r"]))
        return Table(title + more, {name: view[name][rows] for name in ("r", "h", *names) if name in view})

    @staticmethod
    def _rows(view: View, rows: Any, names: Sequence[str]) -> View:
        """Some of a view's cells, narrow enough for a terminal."""
        picked = {name: [view[name][row] for row in rows] for name in names if name in view}
        return picked | {names[0]: [shortened(label, 36) for label in picked[names[0]]]}

    def table(self, by: str) -> Table:
        """Every row of one view, to print."""
        columns = self._long(by)
        empty = not len(next(iter(columns.values())))
        return Table("Left out" if by == "excluded" else f"By {by}", columns, ["There are none."] * empty, whole=True)

    def to_frame(self, by: str = "tensor") -> "pd.DataFrame":
        """A row for each threshold and each tensor, or each of what `by` names."""
        columns = self._long(by)
        return frame(columns, index=None if by == "total" else next(iter(columns)))

    def _document(self) -> dict[str, Any]:
        """What JSON holds. A field that varies with the threshold is a flat array like `h`."""

        def records(view: View) -> list[dict[str, Any]]:
            names = ["name", *list(view)[1:]]
            return [dict(zip(names, row, strict=True)) for row in zip(*view.values(), strict=True)]

        r, h = self._thresholds
        whole = {name: values[0] for name, values in self._view("total").items()}
        lists = {f"{by}s": records(self._view(by)) for by in ("step", "layer", "tensor") if by in self._views()}
        return self._fields() | {"r": r, "h": h} | whole | {"findings": list(self.findings)} | lists
