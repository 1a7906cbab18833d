"""What the ways of counting wide types on the host share: sheets on threads, and the pass for sigma."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from eaic_jax.core.threads import in_threads
from eaic_jax.counting import moments
from eaic_jax.counting.limits import wide_type
from eaic_jax.counting.method import AHEAD, Method
from eaic_jax.counting.moments import Moments
from eaic_jax.counting.sheets import ROW, SHEET_BYTES, Sheet, sheets


class OnSheets(Method):
    """Tensors that widen to one type, packed into sheets: one pass for sigma, and one to count."""

    @abstractmethod
    def _row_sums(self, sheet: Sheet) -> np.ndarray:
        """The sum and the sum of squares of each row, in float64."""

    @property
    def _dtype(self) -> np.dtype:
        return wide_type(self.arrays[0].dtype)

    def _over(self, work: Callable[[Any], Any], jobs: Iterable[Any], ahead: int = AHEAD) -> Iterator[tuple[Sheet, Any]]:
        for sheet, result in in_threads(work, jobs, ahead=ahead):
            self.advance(sum(sheet.rows) * ROW)
            yield sheet, result

    def moments(self) -> Moments:
        def measure(sheet: Sheet) -> tuple[Sheet, np.ndarray]:
            with np.errstate(all="ignore"):
                return sheet, sheet.by_owner(self._row_sums(sheet), np.float64)

        sums = np.zeros((len(self.arrays), 2), np.longdouble)
        for sheet, part in self._over(measure, sheets(enumerate(self.arrays), self._dtype, SHEET_BYTES)):
            np.add.at(sums, sheet.owners, part)
        smallest = np.finfo(np.float32).tiny.item() ** 2 if self._dtype == np.float32 else np.finfo(float).tiny
        return moments.from_sums(self.arrays, sums, smallest)
