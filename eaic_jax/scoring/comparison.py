"""`compare`: score some models on the same observations, and rank them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.errors import EAICError, concerning, one_of
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.progress import progress
from eaic_jax.core.score import CRITERIA, Score
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.scoring.ranking import Candidate, Comparison, rank
from eaic_jax.scoring.scores import score
from eaic_jax.tensors.selection import Patterns

Criterion = Callable[[Model, Data], Any]
_COLUMNS = ("name", "rank", "n", "k", "k_eff", "h", "log_likelihood", "difference", "standard_error", "flag")


def _from_score(name: str, scored: Score) -> Candidate:
    terms = (scored.observations, -2 * scored.pointwise)
    values = {criterion: getattr(scored, criterion) for criterion in CRITERIA}
    return Candidate(name, scored, scored.flag, values, dict.fromkeys(CRITERIA, terms))


def _add_criterion(candidate: Candidate, name: str, result: Any) -> None:
    terms = np.asarray(result)
    if terms.dtype.kind not in "biufV" or terms.ndim > 1 or np.isnan(total := float(terms.sum(dtype=np.float64))):
        raise EAICError(f"criterion {name!r} gave {result!r}. It must give a number, or one for each row, and no NaN.")
    candidate.values[name] = total
    if terms.ndim:
        candidate.pointwise[name] = (None, terms.astype(np.float64))


def _add_held_out(candidate: Candidate, model: Model, test: Data, batch_size: int | None) -> None:
    with concerning("the test data"):
        fit = Evaluator(model, test, batch_size, measured=True).fit()
    dispersion = candidate.score.dispersion if candidate.score and model.family.dispersions else 1.0
    candidate.values.update({k: float(v) for k, v in fit.held_out(fit.loss, fit.measure, dispersion).items()})
    candidate.pointwise["test_loss"] = (test.observations, -fit.pointwise(dispersion or 0.0) / fit.n)


def _refuse_unlike(names: tuple[str, str], first: Score, other: Score) -> None:
    difference = first.observations.difference(other.observations)
    if not difference and first.discrete != other.discrete:
        difference = f"one has a probability and the other a density ({first.family} and {other.family})"
    if difference:
        raise EAICError(
            f"{names[0]!r} and {names[1]!r} can't be compared: {difference}. Criteria compare models of the "
            "same observations, with the same response, weights and kind of likelihood."
        )


def compare(
    models: Mapping[str, Model | Score],
    data: Data | None = None,
    *,
    by: str = "eaic",
    test: Data | None = None,
    criteria: Mapping[str, Criterion] | None = None,
    r: Any = None,
    h: Any = None,
    sigma: str = "global",
    include: Patterns = None,
    exclude: Patterns = None,
    batch_size: int | None = None,
) -> Comparison:
    """Rank models of the same observations.

    Args:
        models: A mapping from names to Models or Scores.
        data: The training data. Scores don't need it.
        by: "aic", "aicc", "bic", "eaic", "test_loss", or the name of one of `criteria`.
        test: Held-out data. Adds its loss, and each criterion's rank correlation with that loss.
        criteria: More columns. `f(model, data)` gives a number, where lower is better, or a term for each row,
            which also yields a standard error.

    The other arguments are as for `score`.
    """
    if not isinstance(models, Mapping) or not models:
        raise EAICError("compare needs a mapping from names to Models or Scores, such as {'small': model, ...}.")
    criteria = dict(criteria or {})
    for name, criterion in criteria.items():
        if not callable(criterion) or name in _COLUMNS + CRITERIA or str(name).startswith("test_"):
            raise EAICError(
                f"criteria[{name!r}] must be a function of (model, data), under a name no other column has."
            )
    test = None if test is None else as_data(test, "test")
    one_of("by", by, [*CRITERIA, *criteria, *["test_loss"] * (test is not None)])
    if any(isinstance(entry, Score) for entry in models.values()) and (criteria or test):
        raise EAICError("test= and criteria= run the models, so they need Models, not Scores.")
    options = {"h": h, "sigma": sigma, "include": include, "exclude": exclude, "batch_size": batch_size}
    scored = functools.partial(score, r=r, **options)

    def candidate(name: str, entry: Any) -> Candidate:
        if isinstance(entry, Score):
            if r is not None or h is not None:
                raise EAICError("a Score keeps the threshold that it was made with. Give r= or h= to score instead.")
            return _from_score(name, entry)
        if getattr(entry, "diverged", False):
            return Candidate(name, None, "diverged", {}, {})
        model, training = as_model(entry), as_data(data)
        found = _from_score(name, scored(model, training))
        for label, criterion in criteria.items():
            _add_criterion(found, label, criterion(model, training))
        if test is not None:
            _add_held_out(found, model, test, batch_size)
        return found

    candidates: list[Candidate] = []
    with progress("Comparing", len(models)) as advance:
        for name, entry in models.items():
            with concerning(f"Model {name!r}"):
                candidates.append(candidate(name, entry))
            if latest := candidates[-1].score:
                first, first_score = next((c.name, c.score) for c in candidates if c.score)
                _refuse_unlike((first, name), first_score, latest)
            advance(1)
    return rank(candidates, by, [*CRITERIA, *criteria])
