"""Which of a design's columns add to its rank. Of columns that depend on each other, the later ones are aliased."""

from typing import NamedTuple

import numpy as np

from eaic_jax.glms import matrices
from eaic_jax.glms.design import Design

_SUSPECT = 1e-7
"""A squared residual below this is too near the rounding of the products to be judged by them."""
_ALIASED = 1e-9
_VALUES_AT_ONCE = 2**23


class Rank(NamedTuple):
    clear: np.ndarray
    """Which of the solver's columns are plainly independent of those before."""
    faint: list[int]
    """Those that are independent, but barely, such as the cube of a year."""
    directions: np.ndarray
    """For each of those, the coefficients of its residual, scaled to 1."""
    residuals: np.ndarray
    blind_spot: np.ndarray
    """Coefficients of 1 and x whose product is 0 for any row that the data can speak for, and almost no other."""

    @property
    def independent(self) -> np.ndarray:
        return self.clear | np.isin(np.arange(len(self.clear)), self.faint)


def _clear(gram: np.ndarray) -> np.ndarray:
    """By a Cholesky factorization of a correlation matrix that passes over small pivots."""
    try:
        if np.diag(np.linalg.cholesky(gram)).min(initial=1) ** 2 > _SUSPECT:
            return np.ones(len(gram), bool)
    except np.linalg.LinAlgError:
        pass
    factor, kept, count = np.zeros_like(gram), np.zeros(len(gram), bool), 0
    for column in range(len(gram)):
        rest = gram[column, column:] - factor[:count, column] @ factor[:count, column:]
        if rest[0] > _SUSPECT:
            factor[count, column:], kept[column], count = rest / np.sqrt(rest[0]), True, count + 1
    return kept


def find_rank(design: Design) -> Rank:
    """Suspects are judged by their residuals on the other columns, taken from the data itself."""
    candidates, sizes = np.append(design.intercept, design.varied), np.sqrt(np.diag(design.gram))
    clear, rows = candidates.copy(), design.batch.rows
    clear[candidates] = _clear(design.gram[np.ix_(candidates, candidates)] / np.outer(*[sizes[candidates]] * 2))
    suspects = np.flatnonzero(candidates & ~clear) if clear.sum() < rows else np.zeros(0, int)
    faint, directions, residuals = [], np.zeros((len(clear), 0)), np.zeros((rows, 0))
    x, shares = matrices.as_operator(design.batch.x, design.width), design.batch.weights[:, None] / design.total_weight
    # The rounding of the columns themselves, which is large beside a small spread.
    rounding = 1e-14 * (sizes + np.append(0, np.abs(design.shift) * design.factor))
    mixing = np.random.default_rng(0).uniform(1, 2, (len(clear), 1))
    constant = mixing[1:] * (~design.varied / np.where(design.center, np.abs(design.center), 1))[:, None]
    blind_spot = np.vstack([-design.center @ constant, constant])
    at_once = max(_VALUES_AT_ONCE // rows, 1)
    for start in range(0, len(suspects), at_once):
        some = suspects[start : start + at_once]
        combinations = np.eye(len(clear))[:, some] / sizes[some]
        products, values = design.gram @ combinations, np.zeros(0)
        for _ in range(3):  # Each round removes what the rounding of the last one left.
            combinations[clear] -= np.linalg.solve(design.gram[np.ix_(clear, clear)], products[clear])
            raw = design.raw(combinations)
            values = x @ raw[1:] + raw[0]
            weighted = shares * values
            products = design.from_raw_sums(np.vstack([weighted.sum(axis=0), x.T @ weighted]))
            if ((weighted * values).sum(axis=0) <= _ALIASED**2).all():
                break
        for column, direction, residual in zip(some, combinations.T, values.T, strict=True):
            overlap = residuals.T @ (shares[:, 0] * residual)
            direction, residual = direction - directions @ overlap, residual - residuals @ overlap
            size = np.sqrt(shares[:, 0] @ residual**2)
            if size > _ALIASED + rounding @ np.abs(direction):
                faint.append(int(column))
                directions = np.column_stack([directions, direction / size])
                residuals = np.column_stack([residuals, residual / size])
            else:
                blind_spot += mixing[column] * design.raw(direction[:, None])
    return Rank(clear, faint, directions, residuals, blind_spot[:, 0])


def well_conditioned(design: Design, rank: Rank) -> tuple[Design, np.ndarray, np.ndarray | None]:
    """A design with the same span, in which residuals stand for the faint columns.

    Also which of its columns to fit, and the matrix that turns its coefficients into the first design's.
    """
    if not rank.faint:
        return design, rank.clear, None
    batch = design.batch._replace(x=matrices.with_columns(design.batch.x, design.width, rank.residuals))
    wider = Design(design.family, batch, design.width + len(rank.faint), design.intercept, design.classes)
    raw, size = wider.raw(np.eye(wider.shape[0])), design.shape[0]
    back = rank.directions @ raw[size:]
    back[1:] += raw[1:size] * design.scale[:, None]
    back[0] += raw[0] + design.shift @ raw[1:size]
    return wider, np.append(rank.clear, [True] * len(rank.faint)), back
