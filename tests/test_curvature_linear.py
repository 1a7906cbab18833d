"""`loo` and `degrees_of_freedom` where the right answer is known: models that are linear in their parameters."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import eaic_jax as eaic
from eaic_jax.curvature import dense
from tests import nets
from tests.glms import PATHS, table

X = table("paths").iloc[:, :8].to_numpy()


@pytest.mark.parametrize("name", PATHS)
def test_reference_paths_as_glms_and_as_plain_functions(name):
    reference = PATHS[name]
    y, fits = table("paths")[reference["response"]].to_numpy(), reference["fits"]
    strengths = [fit["lambda"] for fit in fits]
    path = eaic.glm_path(
        X, y, reference["family"], l1_ratio=reference["l1_ratio"], strengths=strengths, standardize=False
    )
    for point, fit in enumerate(fits):
        params = {"w": np.array(fit["coefficients"], float), "b": np.float64(fit["intercept"])}
        unknown = eaic.from_function(nets.linear, params, reference["family"])
        known = unknown.replace(penalty=eaic.ElasticNet(fit["lambda"], reference["l1_ratio"], include="w"))
        ambiguous = fit["n_active"] == 1 and reference["l1_ratio"] < 1  # One slope can't tell L1 from L2.
        for model in (path[point].model, known, *[unknown] * (not ambiguous)):
            found, freedom = eaic.loo(model, eaic.Data(X, y)), eaic.degrees_of_freedom(model, eaic.Data(X, y))
            assert (freedom.value, freedom.standard_error) == (pytest.approx(fit["df"], abs=1e-6), 0)
            assert -2 * found.log_likelihood == pytest.approx(path.loo[point], abs=1e-5)
            assert found.exact == (name == "gaussian_ridge")
            if refits := fit.get("loo", {}).get("same_total_penalty"):
                value = refits.get("log_likelihood_full_data_variance", refits["log_likelihood"])
                assert found.log_likelihood == pytest.approx(value, abs=1e-6 if found.exact else 0.6)


def ridge(x, y, weights, total):
    z = np.column_stack([x, np.ones(len(x))])
    return np.linalg.solve(z.T * weights @ z + total * np.diag([1] * x.shape[1] + [0]), z.T * weights @ y)


@settings(max_examples=8)
@given(st.integers(0, 999), st.floats(0.01, 100), st.sampled_from([1e-4, 1, 1e5]))
def test_several_outputs_weights_and_padding_against_refits(seed, total, unit):
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(3, 1, (20, 4)), rng.uniform(0.5, 2, 20) * (np.arange(20) != 7)
    y = unit * (x @ rng.normal(size=(4, 2)) + rng.normal(size=(20, 2)))
    theta, live = ridge(x, y, weights, total), np.flatnonzero(weights)
    variance = weights @ ((y - x @ theta[:4] - theta[4]) ** 2).sum(axis=1) / 38
    refits = np.array([np.append(x[i], 1) @ ridge(x, y, weights * (np.arange(20) != i), total) for i in live])
    expected = stats.norm.logpdf(y[live], refits, np.sqrt(variance / weights[live, None])).sum(axis=1)
    x[7] = y[7] = np.nan
    found = eaic.loo(
        eaic.from_function(nets.linear, {"w": theta[:4], "b": theta[4]}, "gaussian"), eaic.Data(x, y, weights)
    )
    assert found.pointwise == pytest.approx(expected, rel=1e-6, abs=1e-6)
    assert found.standard_error == pytest.approx(np.std(expected, ddof=1) * np.sqrt(19), rel=1e-5)
    assert found.metrics["mse"] == pytest.approx(
        weights[live] @ ((y[live] - refits) ** 2).mean(1) / weights.sum(), rel=1e-6
    )
    assert (found.n, found.reliable, found.prior["w"]) == (38, True, pytest.approx(total / 38, rel=1e-5))


def test_a_multinomial_glm_against_refits():
    _, x, y = nets.teacher(90, (3, 3))
    fit = eaic.glm(x, y, "categorical", penalty=eaic.L2(0.05), standardize=False)
    rows, found = range(0, 90, 15), eaic.loo(fit.model, fit.data)
    for row in rows:
        weights = 1.0 * (np.arange(90) != row)
        refit = eaic.glm(x, y, "categorical", penalty=eaic.L2(0.05 * 90 / 89), standardize=False, weights=weights)
        gap = special.log_softmax(refit.model.predict(x.astype(float))[row])[y[row]] - found.training_pointwise[row]
        assert found.pointwise[row] - found.training_pointwise[row] == pytest.approx(gap, rel=0.03)
    assert eaic.degrees_of_freedom(fit.model, fit.data).value == pytest.approx(fit.score.df)


@pytest.mark.parametrize(("family", "link"), [("gamma", "log"), ("negative_binomial", None), ("tweedie", None)])
def test_other_families_agree_with_the_path(family, link):
    rng = np.random.default_rng(0)
    y = 1.0 + rng.negative_binomial(2, 1 / (1 + np.exp(X[:, 0] / X[:, 0].std())))
    options = {"link": link, "power": 1.5 if family == "tweedie" else None, "offset": rng.normal(0, 0.1, len(y))}
    path = eaic.glm_path(X, y, family, l1_ratio=0, strengths=[0.1], **options)
    assert -2 * eaic.loo(path[0].model, path[0].data).log_likelihood == pytest.approx(path.loo[0], abs=1e-6)
    assert eaic.degrees_of_freedom(path[0].model, path[0].data).value + 1 == pytest.approx(path.df[0], abs=1e-6)


def test_a_singular_design_and_a_row_that_is_alone():
    x, y = np.column_stack([X, X[:, 0], np.arange(80) == 3]), table("paths")["y_gaussian"].to_numpy()
    fit = eaic.glm(x, y)
    theta = np.linalg.lstsq(np.column_stack([x, np.ones(80)]), y)[0]
    for model in (fit.model, eaic.from_function(nets.linear, {"w": theta[:-1], "b": theta[-1]}, "gaussian")):
        assert eaic.degrees_of_freedom(model, fit.data).value == pytest.approx(10, abs=1e-6)
        found = eaic.loo(model, fit.data)
        assert np.flatnonzero(~np.isfinite(found.pointwise)).tolist() == [3]
        assert (found.log_likelihood, found.standard_error, found.reliable) == (-np.inf, None, False)
        assert "no valid prediction once left out: 1." in str(found)
    ranked = eaic.compare({"alone": fit, "sound": eaic.glm(X, y)}, by="loo")
    assert ranked.to_frame()["rank"].isna().to_dict() == {"sound": False, "alone": True}
    assert ranked.notes[0].startswith("Not ranked, though any may be the best: 'alone'.")
    for seed in range(4):
        both = np.column_stack([y, np.random.default_rng(seed).normal(size=80)])
        theta = np.linalg.lstsq(np.column_stack([x, np.ones(80)]), both)[0]
        model = eaic.from_function(nets.linear, {"w": theta[:-1], "b": theta[-1]}, "gaussian")
        assert np.flatnonzero(np.isinf(eaic.loo(model, eaic.Data(x, both)).pointwise)).tolist() == [3]
    with pytest.raises(eaic.EAICError, match="every model has a row with no valid prediction"):
        eaic.compare({"alone": fit}, by="loo")


def test_pruned_slopes_do_not_count_but_a_slope_that_is_fitted_at_zero_does():
    x, y = nets.regression()
    fit = eaic.glm(x, y)
    for h, kept in ((0.2, 3), (9, 0)):
        pruned, refit = eaic.prune(fit.model, h=h), eaic.glm(x[:, :kept], y)
        assert eaic.degrees_of_freedom(pruned, fit.data).value == pytest.approx(kept + 1, abs=0.01)
        assert eaic.degrees_of_freedom(pruned, fit.data, prior=eaic.L2(0, include="*")).value == kept + 1
        assert eaic.loo(pruned, fit.data).loss == pytest.approx(eaic.loo(refit.model, refit.data).loss, abs=1e-3)
    balanced = eaic.glm(np.array([[-1.0], [1], [-1], [1]]), np.array([1.0, 1, 3, 3]))
    assert eaic.degrees_of_freedom(balanced.model, balanced.data).value == 2


def test_a_loader_that_shuffles():
    x, y, rng = X / X.std(axis=0), table("paths")["y_poisson"].to_numpy(), np.random.default_rng(0)
    model = eaic.glm(x, y, "poisson").model
    loader = eaic.Data.from_batches(lambda: ((x[rows], y[rows]) for rows in np.split(rng.permutation(80), 4)))
    found, expected = (eaic.loo(model, data) for data in (loader, eaic.Data(x, y)))
    pairs = [
        np.stack([each.pointwise, each.training_pointwise])[:, np.argsort(each.pointwise)] for each in (found, expected)
    ]
    assert pairs[0] == pytest.approx(pairs[1])


def test_past_the_exact_limit(monkeypatch):
    x, y = nets.regression(400, slopes=np.linspace(-1, 1, 40))
    fit = eaic.glm(x, y, penalty=eaic.L2(0.5))
    exact = eaic.loo(fit.model, fit.data)
    monkeypatch.setattr(dense, "MOST_PARAMETERS", 40)
    with pytest.raises(eaic.EAICError, match=r"exact method takes up to 40 parameters.* has 41"):
        eaic.degrees_of_freedom(fit.model, fit.data, method="exact")
    freedom, found = eaic.degrees_of_freedom(fit.model, fit.data, probes=64), eaic.loo(fit.model, fit.data)
    assert (freedom.method, found.exact) == ("matrix-free", False)
    assert abs(freedom.value - (fit.score.df - 1)) < 3 * freedom.standard_error < 3
    gap = exact.log_likelihood - exact.training_pointwise.sum()
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=-0.05 * gap)


def test_a_transformed_response_is_compared_on_the_columns_scale():
    rows = table("paths").assign(y=lambda rows: np.exp(rows["y_gaussian"] / 10))
    fits = {formula: eaic.glm(formula, rows) for formula in ("y ~ x1", "log(y) ~ x1")}
    own = -2 * eaic.loo(fits["log(y) ~ x1"].model, fits["log(y) ~ x1"].data).log_likelihood
    found = eaic.compare(fits, by="loo").to_frame().loc["log(y) ~ x1", "loo"]
    assert found == pytest.approx(own + 2 * np.log(rows["y"]).sum())
