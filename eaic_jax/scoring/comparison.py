"""`compare`: score some models on the same observations, and rank them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eaic_jax.adapters.statsmodels_results import from_statsmodels, is_statsmodels
from eaic_jax.core.data import Data, as_data
from eaic_jax.core.errors import EAICError, concerning, one_of, some_of
from eaic_jax.core.fitted import Fitted
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.progress import progress
from eaic_jax.core.score import CRITERIA, ZERO_RESIDUAL, Score
from eaic_jax.curvature.left_out import loo
from eaic_jax.curvature.results import HIGH_LEVERAGE_NOTE
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.scoring.fairness import on_columns_scale, refuse_unlike, to_correct
from eaic_jax.scoring.ranking import DIVERGED, Candidate, Comparison, rank
from eaic_jax.scoring.scores import score
from eaic_jax.tensors.selection import Patterns

Criterion = Callable[[Model, Data], Any]
_COLUMNS = ("name", "rank", "n", "k", "df", "k_eff", "h", "log_likelihood", "difference", "standard_error", "flag")
_COLUMNS += ("fit_gained", "penalty_paid", "weight", "loo", "leverage")


def _with_score(candidate: Candidate, scored: Score) -> Candidate:
    values = {criterion: getattr(scored, criterion) for criterion in CRITERIA}
    terms = {} if scored.pointwise is None else dict.fromkeys(CRITERIA, (scored.observations, -2 * scored.pointwise))
    return Candidate(candidate.name, scored, scored.flag, candidate.values | values, candidate.pointwise | terms)


def _corrected(candidate: Candidate, scored: Score, test: Data | None) -> Candidate:
    """On the scale of the response's column. A squared error has no such correction, so it is dropped."""
    candidate = _with_score(candidate, on_columns_scale(scored))
    if test and (transform := test.origin.transform):
        terms = candidate.pointwise["test_loss"][1] - transform.log_slopes / test.n
        candidate.pointwise["test_loss"] = (transform.observations, terms)
        candidate.values.update(test_loss=float(terms.sum()), test_mse=None)
    return candidate


def _add_criterion(candidate: Candidate, name: str, result: Any) -> None:
    terms = np.asarray(result)
    if terms.dtype.kind not in "biufV" or terms.ndim > 1 or np.isnan(total := float(terms.sum(dtype=np.float64))):
        raise EAICError(f"criterion {name!r} gave {result!r}. It must give a number, or one for each row, and no NaN.")
    candidate.values[name] = total
    if terms.ndim:
        candidate.pointwise[name] = (None, terms.astype(np.float64))


def _add_held_out(candidate: Candidate, model: Model, test: Data, batch_size: int | None) -> None:
    dispersion = candidate.score.dispersion if candidate.score and model.family.dispersions else 1.0
    with concerning("the test data"):
        fit = Evaluator(model, test, batch_size, measured=True).fit(dispersion)
    candidate.values.update({k: float(v) for k, v in fit.held_out(fit.loss, fit.measure, dispersion).items()})
    candidate.pointwise["test_loss"] = (test.observations, -fit.pointwise(dispersion or 0.0) / fit.n)


def _add_left_out(candidates: Mapping[str, Candidate], trained: Mapping[str, tuple[Model, Data]]) -> list[str]:
    """Adds "loo" and "leverage" to every candidate or, if that fails, to none. Returns the notes."""
    found = {}
    with progress("Leaving rows out", len(trained)) as advance:
        for name, (model, data) in trained.items():
            if candidates[name].flag != ZERO_RESIDUAL:
                with concerning(f"Model {name!r}"):
                    found[name] = loo(model, data), data.observations
            advance(1)
    valid = {name: result for name, (result, _) in found.items() if np.isfinite(result.log_likelihood)}
    if found and not valid:
        raise EAICError("every model has a row with no valid prediction once it is left out. Choose another by=.")
    for name, result in valid.items():
        candidate, terms = candidates[name], -2 * result.pointwise
        if candidate.score and trained[name][1].origin.transform:  # With any correction that its own terms have.
            terms = terms + 2 * (result.training_pointwise - candidate.score.pointwise)
        candidate.values.update(loo=float(terms.sum()), leverage=result.leverage)
        candidate.pointwise["loo"] = (found[name][1], terms)
    notes = []
    if doubtful := sum(not result.reliable for result in valid.values()):
        notes.append(f"{HIGH_LEVERAGE_NOTE} Here that is {doubtful:,} of {len(valid):,}.")
    if invalid := [name for name in found if name not in valid]:
        notes.append(
            f"Not ranked, though any may be the best: {some_of(invalid)}. Each has a row with no valid prediction once "
            "it is left out, as when that row alone fits a parameter. Use cross_validate, or another by=."
        )
    return notes


def compare(
    models: Mapping[str, Any],
    data: Data | None = None,
    *,
    by: str | None = None,
    test: Any = None,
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
        models: A mapping from names to Models, GLM fits, statsmodels results or Scores.
        data: The training data. Only Models need it.
        by: "aic", "aicc", "bic", "eaic", "loo", "test_loss", or the name of one of `criteria`. The default is "loo"
            if there is a network among the models, and otherwise "aic".
        test: Held-out Data, or a table for GLM fits. Adds its loss, and each criterion's rank correlation with that.
        criteria: More columns. `f(model, data)` gives a number, where lower is better, or a term for each row,
            which also yields a standard error.

    The other arguments are as for `score`.
    """
    if not isinstance(models, Mapping) or not models:
        raise EAICError("compare needs a mapping from names to Models, fits or Scores, such as {'small': model, ...}.")
    criteria = dict(criteria or {})
    for name, criterion in criteria.items():
        if not callable(criterion) or name in _COLUMNS + CRITERIA or str(name).startswith("test_"):
            raise EAICError(
                f"criteria[{name!r}] must be a function of (model, data), under a name no other column has."
            )
    one_of("by", by or "aic", [*CRITERIA, "loo", *criteria, *["test_loss"] * (test is not None)])
    any_scores = any(isinstance(entry, Score) for entry in models.values())
    if any_scores and (criteria or test is not None or by == "loo"):
        raise EAICError("test=, criteria= and by='loo' run the models, so they need Models, not Scores.")
    options = {"h": h, "sigma": sigma, "include": include, "exclude": exclude, "batch_size": batch_size}
    usual = r is None and sigma == "global" and all(option is None for option in (h, include, exclude))
    tests: dict[str, Data] = {}
    trained: dict[str, tuple[Model, Data]] = {}

    def candidate(name: str, entry: Any) -> Candidate:
        found = Candidate(name, None, None, {}, {})
        if isinstance(entry, Score):
            if r is not None or h is not None:
                raise EAICError("a Score keeps the threshold that it was made with. Give r= or h= to score instead.")
            return _with_score(found, entry)
        if getattr(entry, "diverged", False):
            return Candidate(name, None, DIVERGED, {}, {})
        if isinstance(entry, Fitted):
            model, training = entry.model, entry.data
        else:
            model, training = from_statsmodels(entry) if is_statsmodels(entry) else (as_model(entry), as_data(data))
        trained[name] = model, training
        known = isinstance(entry, Fitted) and usual
        found = _with_score(found, entry.score if known else score(model, training, r, **options))
        for label, criterion in criteria.items():
            _add_criterion(found, label, criterion(model, training))
        if test is not None:
            own = isinstance(entry, Fitted) and not isinstance(test, Data)
            tests[name] = entry.data_for(test) if own else as_data(test, "test")
            if len({(each.n, each.origin.rows) for each in tests.values()}) > 1:
                raise EAICError("missing values leave it on other test rows than the rest. Drop those rows first.")
            _add_held_out(found, model, tests[name], batch_size)
        return found

    candidates: dict[str, Candidate] = {}
    scores: dict[str, Score] = {}
    firsts: dict[Any, tuple[str, Score]] = {}
    with progress("Comparing", len(models)) as advance:
        for name, entry in models.items():
            with concerning(f"Model {name!r}"):
                candidates[name] = candidate(name, entry)
            if latest := candidates[name].score:
                refuse_unlike(firsts, name, latest)
                scores[name] = latest
            advance(1)
    notes = list(dict.fromkeys(note for each in scores.values() if each.origin for note in each.origin.notes))
    for name in to_correct(scores):
        candidates[name] = _corrected(candidates[name], scores[name], tests.get(name))
        expression, column, *_ = scores[name].origin.transform  # pyright: ignore
        notes.append(
            f"{name!r} models {expression}, so its log L is corrected by the Jacobian to a density of {column}."
        )
    if len(scores) > 1 and any(each.observations is None for each in scores.values()):
        notes.append("Given values can't be checked: they must be for the same observations, with every constant.")
    default = by is None and any(each.is_network for each in scores.values())
    if by == "loo" or default:
        try:
            if any_scores:
                raise EAICError("it needs Models, not Scores.")
            notes += _add_left_out(candidates, trained)
            by = "loo"
        except EAICError as error:
            if not default:
                raise
            by = "eaic"
            notes.append(f"Ranked by EAIC, which chooses networks poorly, since leave-one-out can't be used: {error}")
    return rank(list(candidates.values()), by or "aic", [*CRITERIA, *["loo"] * (by == "loo"), *criteria], notes)
