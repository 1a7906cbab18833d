"""Candidates in order of a criterion: the result of `compare`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from eaic_jax.core.display import Result, Table, frame
from eaic_jax.core.errors import EAICError
from eaic_jax.core.observations import Observations
from eaic_jax.core.score import CRITERIA, FLAG_NOTES, TIE, ZERO_RESIDUAL, Score, standard_error_of_sum
from eaic_jax.scoring.agreement import Agreement, kendall

if TYPE_CHECKING:
    import pandas as pd

LITTLE_SEPARATION = 2
DIVERGED = "diverged"


@dataclasses.dataclass(frozen=True)
class Candidate:
    name: str
    score: Score | None
    flag: str | None
    values: dict[str, Any]
    """Each criterion, and each held-out figure."""
    pointwise: dict[str, tuple[Observations | None, np.ndarray]]
    """For a criterion that sums over rows: their fingerprint, where it is known, and the terms."""

    def value(self, by: str) -> float | None:
        """None if it can't be ranked."""
        return None if self.flag in (DIVERGED, ZERO_RESIDUAL) else self.values.get(by)


def _ranked(candidates: Sequence[Candidate], by: str) -> list[tuple[int, Candidate]]:
    """Best first. Values within rounding share a rank, and the smaller model leads."""
    rising = sorted((c for c in candidates if c.value(by) is not None), key=lambda c: c.values[by])
    ranks, anchor = [], -math.inf
    for place, candidate in enumerate(rising, 1):
        tied = bool(ranks) and candidate.values[by] <= anchor + TIE
        ranks.append(ranks[-1] if tied else place)
        anchor = anchor if tied else candidate.values[by]
    sizes = ("k_eff", "k") if by == "eaic" else ("k", "k_eff")
    return sorted(zip(ranks, rising, strict=True), key=lambda e: (e[0], *(getattr(e[1].score, s) or 0 for s in sizes)))


def _standard_error(candidate: Candidate, best: Candidate, by: str) -> float | None:
    """Of the difference of two sums over the same rows in the same order."""
    if by not in candidate.pointwise or by not in best.pointwise:
        return None
    (rows, terms), (best_rows, best_terms) = candidate.pointwise[by], best.pointwise[by]
    if (rows and best_rows and not rows.pairs_with(best_rows)) or len(terms) != len(best_terms) or len(terms) < 2:
        return None
    return standard_error_of_sum(terms - best_terms) if np.isfinite([terms, best_terms]).all() else None


def _agreement(candidates: Sequence[Candidate], by: str) -> Agreement | None:
    ranked = _ranked([c for c in candidates if "test_loss" in c.values], by)
    if len(ranked) < 2:
        return None
    held_out = np.array([c.values["test_loss"] for _, c in ranked])
    return Agreement(*kendall(np.array([rank for rank, _ in ranked]), held_out), float(held_out[0] - held_out.min()))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Models in order of one criterion, best first. Lower is better for every criterion."""

    by: str
    best: str
    tied: tuple[str, ...]
    """Those that share the first rank, `best` included."""
    notes: tuple[str, ...]
    _scores: dict[str, Score]
    _agreement: dict[str, Agreement]
    _columns: dict[str, list[Any]]

    @property
    def scores(self) -> Mapping[str, Score]:
        return MappingProxyType(self._scores)

    @property
    def agreement(self) -> Mapping[str, Agreement]:
        """With `test=`: each criterion's rank correlation with held-out loss."""
        return MappingProxyType(self._agreement)

    def to_frame(self) -> "pd.DataFrame":
        """Indexed by name. Missing values are NaN."""
        columns = {
            name: values if name in ("name", "flag") else [math.nan if v is None else v for v in values]
            for name, values in self._columns.items()
        }
        return frame(columns, index="name")

    def _tables(self) -> list[Table]:
        if any(score.is_network for score in self._scores.values()):
            hidden = {"n", "df", "aicc", "bic", "fit_gained", "penalty_paid"}
        else:  # For GLMs, the split of each difference says more.
            hidden = {"n", "k_eff", "h", "aic", "aicc", "bic", "standard_error"}
            hidden |= {"df"} if self._columns["df"] == self._columns["k"] else set()
        hidden -= {self.by, *["k_eff", "h"] * (self.by == "eaic"), *["standard_error"] * (self.by == "loo")}
        shown = {name: values for name, values in self._columns.items() if name not in hidden}
        tables = [Table(f"Ranked by {self.by}, lower is better. Best of these: {self.best}", shown, self.notes)]
        if self.agreement:
            columns = dict(zip(Agreement._fields, zip(*self.agreement.values(), strict=True), strict=True))
            title = "Agreement with held-out loss: Kendall's tau, its 95% interval, and the pick's excess loss"
            tables.append(Table(title, {"criterion": list(self.agreement)} | columns))
        return tables


def _notes(by: str, ranked: list[tuple[int, Candidate]], columns: dict[str, list[Any]]) -> list[str]:
    notes, (_, best) = [], ranked[0]
    if len(ranked) > 1:
        rank, gap, error = (columns[name][1] for name in ("rank", "difference", "standard_error"))
        pair = f"{best.name!r} and {ranked[1][1].name!r}"
        if rank == 1:
            notes.append(f"{pair} tie; the smaller model is listed first.")
        elif by in CRITERIA and gap < LITTLE_SEPARATION:
            notes.append(f"{pair} are under {LITTLE_SEPARATION} apart, which is little separation.")
        elif error is not None and gap < 2 * error:
            notes.append(f"{pair} are under two standard errors apart.")
    finite = sum(math.isfinite(c.values[by]) for _, c in ranked)
    if all(by in c.pointwise for _, c in ranked) and None in columns["standard_error"][1:finite]:
        notes.append("Models scored on the same rows in another order can't be paired, so have no standard error.")
    if by in CRITERIA and any(
        c.score and c.score.is_network and (c.score.k_eff or 0) > (c.score.n or 0) for _, c in ranked
    ):
        notes.append("Some models have k_eff above n. There these criteria say little about held-out loss.")
    if len(ranked) < len(columns["name"]):
        notes.append(f"Models that diverged, fit exactly, or have no value of {by} have no rank.")
    return notes + [FLAG_NOTES[flag] for flag in dict.fromkeys(columns["flag"]) if flag in FLAG_NOTES]


def _split(ranked: list[tuple[int, Candidate]], by: str) -> dict[str, list[float]]:
    """What the best model gains in fit over each, and what it pays for that. Also Akaike's weights."""
    scores = [c.score for _, c in ranked if c.score]
    gaps = np.array([c.values[by] for _, c in ranked]) - ranked[0][1].values[by]
    gained = np.array([2 * (scores[0].log_likelihood - score.log_likelihood) for score in scores])
    columns = {"fit_gained": gained.tolist(), "penalty_paid": ((gained - gaps).round(9) + 0.0).tolist()}
    if not any(score.is_network for score in scores):  # For networks they are all 0 or 1.
        odds = np.exp(-np.where([rank == 1 for rank, _ in ranked], 0, gaps) / 2)
        columns["weight"] = (odds / odds.sum()).tolist()
    return columns


def rank(candidates: Sequence[Candidate], by: str, criteria: Sequence[str], notes: Sequence[str]) -> Comparison:
    ranked = _ranked(candidates, by)
    if not ranked:
        reasons = sorted(
            {c.flag if c.values.get(by, 0) is not None and c.flag else f"{by} is undefined" for c in candidates}
        )
        raise EAICError(f"No model can be ranked ({', '.join(reasons)}). Refit them, or choose another by=.")
    best = ranked[0][1]
    listed = [c for _, c in ranked] + [c for c in candidates if c.value(by) is None]
    unranked = [None] * (len(listed) - len(ranked))
    columns: dict[str, list[Any]] = {"name": [c.name for c in listed], "rank": [r for r, _ in ranked] + unranked}
    for field in ("n", "k", "df", "k_eff", "h", "log_likelihood"):
        columns[field] = [getattr(c.score, field, None) for c in listed]
    columns |= {name: [c.values.get(name) for c in listed] for name in criteria}
    columns["difference"] = [0.0 if r == 1 else c.values[by] - best.values[by] for r, c in ranked] + unranked
    if by in CRITERIA:
        columns |= {name: values + unranked for name, values in _split(ranked, by).items()}
    columns["standard_error"] = [_standard_error(c, best, by) for _, c in ranked] + unranked
    held_out = dict.fromkeys(name for c in listed for name in c.values if name not in criteria)
    columns |= {name: [c.values.get(name) for c in listed] for name in held_out}
    columns["flag"] = [c.flag for c in listed]
    agreement = {name: found for name in criteria if (found := _agreement(candidates, name))}
    return Comparison(
        by=by,
        best=best.name,
        tied=tuple(c.name for r, c in ranked if r == 1),
        _scores={c.name: c.score for c in listed if c.score},
        _agreement=agreement,
        notes=(*notes, *_notes(by, ranked, columns)),
        _columns=columns,
    )
