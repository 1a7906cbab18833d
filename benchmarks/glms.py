"""`glm` and `glm_path` beside glum and statsmodels. Every contender fits and then gives its log-likelihood."""

from functools import partial

import numpy as np

from benchmarks.harness import Job

CLAIMS = "claims ~ region + brand + age + car_age + power + fuel + area + bonus + density"


def numeric(rows, columns, share=1.0, family="poisson"):
    """Columns that each correlate with the one before, of which a share have an effect."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    x[:, 1:] += 0.5 * x[:, :-1]
    eta = 0.3 + x @ (rng.normal(0, 0.07, columns) * (rng.random(columns) < share))
    return x, rng.poisson(np.exp(eta)).astype(float) if family == "poisson" else eta + rng.normal(size=rows)


def numeric_table(rows, columns):
    import pandas as pd

    x, y = numeric(rows, columns)
    table = pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)])
    return "y ~ " + " + ".join(table), table.assign(y=y, years=1.0)


def claims(rows):
    """Shaped like a motor portfolio: seven factors of text with 112 levels, two numbers, and an exposure."""
    import pandas as pd

    rng, table, eta = np.random.default_rng(0), {}, np.full(rows, -2.3 if rows > 1000 else 0.5)
    levels = {"region": 22, "brand": 11, "age": 40, "car_age": 19, "power": 12, "fuel": 2, "area": 6}
    for name, count in levels.items():
        count = count if rows > 1000 else min(count, 3)
        codes = rng.choice(count, rows, p=rng.dirichlet(np.full(count, 5.0)))
        table[name] = np.array([f"{name}{i:02}" for i in range(count)], object)[codes]
        eta += rng.normal(0, 0.15, count)[codes]
    table |= {
        "bonus": rng.uniform(50, 150, rows),
        "density": rng.normal(6, 2, rows),
        "years": rng.uniform(0.1, 1, rows),
    }
    table["claims"] = rng.poisson(table["years"] * np.exp(eta + 0.01 * (table["bonus"] - 100)))
    return CLAIMS, pd.DataFrame(table)


def _poisson(y, mean, constant):
    return y @ np.log(mean) - mean.sum() - constant


def _factorials(y):
    from scipy.special import gammaln

    return gammaln(y + 1).sum()


def ours(make):
    from eaic_jax import glm

    first, second = make()
    options = {"exposure": "years"} if isinstance(first, str) else {}
    return lambda: glm(first, second, "poisson", **options).score.log_likelihood


def with_glum(make):
    from glum import GeneralizedLinearRegressor

    first, second = make()

    def fit():
        # Its own aic() drops the offset.
        if not isinstance(first, str):
            model = GeneralizedLinearRegressor(family="poisson", alpha=0).fit(first, second)
            return _poisson(second, model.predict(first), _factorials(second))
        y, offset = second[first.split()[0]].to_numpy(), np.log(second["years"].to_numpy())
        model = GeneralizedLinearRegressor(family="poisson", alpha=0, formula=first, drop_first=True)
        return _poisson(y, model.fit(second, offset=offset).predict(second, offset=offset), _factorials(y))

    return fit


def with_statsmodels(make):
    import statsmodels.api as sm

    first, second = make()
    if isinstance(first, str):
        return lambda: (
            sm.GLM.from_formula(first, second, family=sm.families.Poisson(), exposure=second["years"]).fit().llf
        )
    return lambda: sm.GLM(second, sm.add_constant(first), sm.families.Poisson()).fit().llf


def _strengths(x, y):
    return np.abs((x - x.mean(axis=0)).T @ (y - y.mean())).max() / len(y) * np.geomspace(1, 1e-4, 100)


def our_path(make):
    from eaic_jax import glm_path

    x, y = make()
    strengths = _strengths(x, y)
    return lambda: glm_path(x, y, "poisson", strengths=strengths, standardize=False).log_likelihood


def glum_path(make):
    from glum import GeneralizedLinearRegressor

    x, y = make()
    strengths = list(_strengths(x, y))

    def fit():
        model = GeneralizedLinearRegressor(family="poisson", l1_ratio=1, alpha=strengths, alpha_search=True).fit(x, y)
        means, constant = np.exp(model.coef_path_ @ x.T + model.intercept_path_[:, None]), _factorials(y)
        return np.array([_poisson(y, mean, constant) for mean in means])

    return fit


def our_sweep(make, prune):
    import eaic_jax as eaic

    fit = eaic.glm(*make(), "poisson")
    h = np.sort(np.abs(fit.model.params["slopes"]))
    if prune:
        return lambda: eaic.sweep(fit.model, fit.data, h=h).log_likelihood
    return lambda: eaic.score(fit.model, fit.data).log_likelihood


def jobs(_):
    def agree(ours, theirs):
        return np.allclose(ours, theirs, rtol=1e-6)

    fits = {
        "Poisson, 10^6 x 50, arrays": partial(numeric, 10**6, 50),
        "Poisson, 10^6 x 50, a formula": partial(numeric_table, 10**6, 50),
        "Poisson, 600,000 claims, 108 coefficients": partial(claims, 600_000),
        "Poisson, 200 claims": partial(claims, 200),
    }
    for name, make in fits.items():
        peers = {"glum": partial(with_glum, make), "statsmodels": partial(with_statsmodels, make)}
        yield Job(f"`glm`, {name}", partial(ours, make), peers, agree)
    for rows, columns in ((10**5, 100), (5000, 20)):
        make = partial(numeric, rows, columns, 0.3)
        name = f"`glm_path`, Poisson lasso, {rows:,} x {columns}"
        yield Job(name, partial(our_path, make), {"glum": partial(glum_path, make)}, agree)
    make = partial(numeric, 10**6, 50)
    one_pass = {"our `score`, one pass": partial(our_sweep, make, False)}
    yield Job("`sweep`, all 50 thresholds of the 10^6 x 50 fit", partial(our_sweep, make, True), one_pass, agree)
