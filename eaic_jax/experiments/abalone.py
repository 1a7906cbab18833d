"""The paper's Abalone table, fitted here on its split.

Abalone is by Nash, Sellers, Talbot, Cawthorn and Ford (UCI Machine Learning Repository, doi:10.24432/C55C7W),
under CC BY 4.0.
"""

import importlib.resources

import numpy as np
import pandas as pd

from eaic_jax.core.score import akaike
from eaic_jax.counting.counts import count
from eaic_jax.experiments.published import Reproduction
from eaic_jax.fitting.penalties import L1, L2
from eaic_jax.glms.fits import glm

PUBLISHED = {
    "LASSO": {"aic": 15084.89, "eaic": 15076.89, "test_mse": 5.7690},
    "Ridge": {"aic": 14956.28, "eaic": 14952.28, "test_mse": 5.6247},
    "Linear": {"aic": 14825.98, "eaic": 14823.98, "test_mse": 5.3125},
}
_STRENGTH = 0.1
_FILES = importlib.resources.files(__name__.rpartition(".")[0])


def read_abalone() -> pd.DataFrame:
    with _FILES.joinpath("abalone.csv").open("rb") as file:
        return pd.read_csv(file)


def reproduce_abalone() -> Reproduction:
    table = read_abalone().drop(columns="sex")
    y = table.pop("rings").to_numpy(np.float64)
    x = ((table - table.mean()) / table.std()).to_numpy()
    held_out = np.isin(np.arange(len(y)), np.array(_FILES.joinpath("abalone_test_rows.txt").read_text().split(), int))
    # The paper used glmnet, which divides a ridge strength by the response's standard deviation.
    penalties = {"LASSO": L1(_STRENGTH), "Ridge": L2(_STRENGTH / y[~held_out].std()), "Linear": None}
    ours = {}
    for name, penalty in penalties.items():
        fit = glm(x[~held_out], y[~held_out], penalty=penalty)
        coefficients, log_likelihood = fit.coefficients.to_numpy(), fit.score.log_likelihood
        k, k_eff = int(np.count_nonzero(coefficients)), int(count(coefficients).k_eff)
        ours[name] = {
            "aic": akaike(k, log_likelihood),
            "eaic": akaike(k_eff, log_likelihood),
            "test_mse": float(np.mean((fit.predict(x[held_out]) - y[held_out]) ** 2)),
            "k": k,
            "k_eff": k_eff,
        }
    zeros = x.shape[1] + 1 - ours["LASSO"]["k"]
    notes = [
        "The paper's convention: k is the non-zero coefficients, the variance is not counted, and the intercept is "
        "pooled with the slopes for sigma and h. Its fits stopped early, which moves AIC by up to 0.31.",
        f"The paper's lasso EAIC is an error. It takes the {zeros} zero coefficients off twice: once in k, and again "
        f"as values below h. The same slip on our fit gives {ours['LASSO']['eaic'] - 2 * zeros:,.2f}.",
    ]
    return Reproduction(
        f"Abalone, {(~held_out).sum():,} training rows, at r = 0.1, beside Eom (2025)", ours, PUBLISHED, notes
    )
