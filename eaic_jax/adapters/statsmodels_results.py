"""A statsmodels result as a Model and its Data, so that its likelihood and k are counted as any other's."""

from typing import Any

import numpy as np

from eaic_jax.adapters.linear import linear_model
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.model import Model, Stated
from eaic_jax.core.origins import Origin, rows_of
from eaic_jax.core.score import NOT_CONVERGED
from eaic_jax.likelihood.families import make_family

_OTHERWISE = "Give eaic.Score.from_values(log_likelihood, k, n) in its place."
_MODELS = {
    "OLS": ("gaussian", None),
    "WLS": ("gaussian", None),
    "Logit": ("binomial", "logit"),
    "Probit": ("binomial", "probit"),
    "Poisson": ("poisson", None),
    "NegativeBinomial": ("negative_binomial", None),
    "MNLogit": ("categorical", None),
}
_RENAMED = {
    "inversegaussian": "inverse_gaussian",
    "negativebinomial": "negative_binomial",
    "inversepower": "inverse",
    "inverse_power": "inverse",
    "inversesquared": "inverse_squared",
}
_RANK_TOLERANCE = 1e-9


def is_statsmodels(entry: Any) -> bool:
    return type(entry).__module__.startswith("statsmodels.")


def _family(result: Any) -> Family:
    kind = type(getattr(result, "model", result)).__name__
    if not hasattr(result, "params"):
        raise EAICError(f"This statsmodels {kind} has not been fitted. Give the result of .fit().")
    if hasattr(result, "constraints"):
        raise EAICError(f"A constrained statsmodels fit has fewer parameters than columns. {_OTHERWISE}")
    if "Regularized" in type(result).__name__ or "L1" in type(result).__name__ or hasattr(result, "regularized"):
        raise EAICError("A penalized statsmodels fit doesn't record its degrees of freedom. Use eaic.glm_path.")
    if kind in _MODELS and getattr(result.model, "loglike_method", "nb2") == "nb2":
        return make_family(*_MODELS[kind])
    if kind != "GLM":
        raise EAICError(f"This statsmodels {kind} is not a model that can be recounted. {_OTHERWISE}")
    theirs = result.model.family
    name, link = (_RENAMED.get(word, word) for word in (type(each).__name__.lower() for each in (theirs, theirs.link)))
    try:
        family = make_family(name, link, getattr(theirs, "var_power", None))
    except EAICError as error:
        raise EAICError(f"{error} {_OTHERWISE}") from None
    return family.with_dispersion(float(theirs.alpha)) if family.coupled else family  # It was given, not estimated.


def _data(source: Any, family: Family, x: np.ndarray) -> Data:
    def field(name: str, default: float) -> np.ndarray:
        return np.broadcast_to(default if getattr(source, name, None) is None else getattr(source, name), len(x))

    y, trials, repeats = np.asarray(source.endog, np.float64), None, field("freq_weights", 1)
    weights = field("weights" if type(source).__name__ == "WLS" else "var_weights", 1)
    if not family.discrete and (repeats != 1).any():
        raise EAICError(f"freq_weights change the number of observations of a {family.name} model. Repeat the rows.")
    if family.name == "binomial" and (field("n_trials", 1) != 1).any():
        trials = field("n_trials", 1)
    elif family.name == "binomial" and not np.isin(y, (0, 1)).all():  # Shares, weighted by their trials.
        trials, weights = weights, np.ones(len(y))
    if trials is not None and np.allclose(y := y * trials, y.round(), rtol=0, atol=1e-6):
        y = y.round()
    offset = field("offset", 0) + field("exposure", 0)  # It holds the logarithm of the exposure.
    data = Data(x, y, weights * repeats, offset if offset.any() else None, trials)
    if (table := getattr(source.data, "frame", None)) is not None and hasattr(table, "iloc") and table.index.is_unique:
        used = table.index.get_indexer(source.data.row_labels)[weights * repeats > 0]
        data.origin = Origin(rows=rows_of(table, used))
    return data


def from_statsmodels(result: Any) -> tuple[Model, Data]:
    family = _family(result)
    x = np.asarray(result.model.exog, np.float64)
    data, coefficients = _data(result.model, family, x), np.asarray(result.params, np.float64)[: x.shape[1]]
    weights = data.in_memory.weights if data.in_memory else np.ones(len(x))
    live = x[weights > 0]
    varied = np.flatnonzero(np.ptp(live, axis=0) > 0)
    has_intercept = bool(np.delete(live[0], varied).any())
    mean = np.average(x, axis=0, weights=weights)
    scale = np.sqrt(np.average((x - mean) ** 2, axis=0, weights=weights))[varied]
    center = mean * has_intercept
    standardized = (live - center)[:, varied] / scale / np.sqrt(len(live))
    rank = has_intercept + (int(np.linalg.matrix_rank(standardized, _RANK_TOLERANCE)) if len(varied) else 0)
    classes = coefficients.shape[1] + 1 if family.labels else None
    converged = getattr(result, "converged", getattr(result, "mle_retvals", {}).get("converged", True))
    k = rank * (classes - 1 if classes else 1)
    stated = Stated(k, k, None if converged else NOT_CONVERGED)
    intercept = center @ coefficients if has_intercept else None
    slopes = (coefficients[varied].T * scale).T
    return linear_model(family, intercept, slopes, (center, varied, scale), stated, classes), data
