import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression, enet_path

import eaic_jax as eaic
from eaic_jax.glms import formulas, newton
from eaic_jax.glms.quadratics import minimizing_step
from tests.glms import FOLDER, PATHS, table

X = table("paths").iloc[:, :8].to_numpy()


@pytest.mark.parametrize("shortcuts", [False, True])
@pytest.mark.parametrize("name", PATHS)
def test_reference_paths(name, shortcuts, monkeypatch):
    if shortcuts:
        monkeypatch.setattr(newton, "_COSTLY", 0)
        monkeypatch.setattr(newton, "_VERY_COSTLY", 0)
    reference, rows = PATHS[name], table("paths")
    fits, formula = reference["fits"][::-1], f"{reference['response']} ~ {' + '.join(reference['features'])}"
    options = {"l1_ratio": reference["l1_ratio"], "strengths": [fit["lambda"] for fit in fits], "standardize": False}
    path, within = eaic.glm_path(formula, rows, reference["family"], **options), 1e-3 if shortcuts else 1e-8
    expected = np.array([[fit["intercept"], *fit["coefficients"]] for fit in fits])
    assert path.coefficients.to_numpy() == pytest.approx(expected, abs=min(within, 1e-5))
    assert path.nonzero.tolist() == [fit["n_active"] for fit in fits]
    for ours, theirs in (("df", "k"), *((field, field) for field in ("log_likelihood", "aic", "aicc", "bic"))):
        assert getattr(path, ours) == pytest.approx([fit[theirs] for fit in fits], rel=0, abs=within)
    for point, fit in enumerate(fits):
        if exact := fit.get("loo", {}).get("same_total_penalty"):
            # The step is exact for a Gaussian ridge. Otherwise it misses changes of the active set.
            value = exact.get("log_likelihood_full_data_variance", exact["log_likelihood"])
            assert -path.loo[point] / 2 == pytest.approx(value, abs=within if name == "gaussian_ridge" else 0.6)
    one = path[2]
    assert one.score == eaic.score(one.model, one.data)
    assert (one.score.aic, one.score.eaic, one.deviance) == pytest.approx(
        (path.aic[2], path.eaic[2], fits[2]["deviance"])
    )
    assert path.strength == path.strengths[np.argmin(path.aicc)]


@pytest.mark.parametrize("l1_ratio", [1, 0.3])
def test_standardizing_is_the_default(l1_ratio):
    x, y = X * np.geomspace(1e-3, 1e3, 8) + 50, table("paths")["y_gaussian"].to_numpy()
    path = eaic.glm_path(x, y, l1_ratio=l1_ratio)
    slopes = enet_path((x - x.mean(0)) / x.std(0), y - y.mean(), l1_ratio=l1_ratio, alphas=path.strengths, tol=1e-14)[1]
    assert path.coefficients.to_numpy()[:, 1:] * x.std(0) == pytest.approx(slopes.T, abs=1e-6)
    assert (len(path), path.nonzero[0], path.nonzero[1] > 0, path.nonzero[-1]) == (100, 0, True, 8)
    single = eaic.glm(x, y, penalty=eaic.ElasticNet(path.strength, l1_ratio))
    assert single.coefficients.tolist() == pytest.approx(path.best.coefficients.tolist())
    assert single.standard_errors.isna().all()


def test_more_columns_than_rows_and_a_copied_column():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 120))
    x[:, 1] = x[:, 0]
    y = 3 * x[:, 0] - 2 * x[:, 5] + rng.normal(size=40)
    path = eaic.glm_path(x, y)
    z = (x - x.mean(0)) / x.std(0)
    for point in (10, 50, 99):  # The conditions for a minimum.
        fit = path[point]
        slopes, pull = fit.model.params["slopes"], z.T @ (y - fit.predict()) / 40 / path.strengths[point]
        assert np.abs(pull).max() < 1 + 1e-6
        assert pull[slopes != 0] == pytest.approx(np.sign(slopes[slopes != 0]), abs=1e-6)
        assert path.df[point] == np.linalg.matrix_rank(z[:, slopes != 0]) + 2
    assert (path.by, path.best.score.k) == ("aicc", 41)
    assert path.nonzero[path.chosen()] < 15


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize("sparse", [False, True])
def test_a_multinomial_ridge_and_its_leave_one_out(sparse, monkeypatch):
    monkeypatch.setattr(formulas, "_output", lambda *_: "sparse" if sparse else "pandas")
    rows = table("multinomial")[:120]
    x, y = pd.get_dummies(rows[["x1", "x2", "g"]], drop_first=True).to_numpy(float), rows["y"].to_numpy()
    path = eaic.glm_path("y ~ x1 + x2 + g", rows, "multinomial", l1_ratio=0, strengths=[0.05], standardize=False)
    other = LogisticRegression(C=1 / (0.05 * 120), solver="newton-cg", tol=1e-10)
    assert path.best.predict() == pytest.approx(other.fit(x, y).predict_proba(x), abs=1e-7)
    refits = (other.fit(np.delete(x, i, 0), np.delete(y, i)).predict_log_proba(x[[i]])[0] for i in range(120))
    exact = sum(logs[list(other.classes_).index(label)] for logs, label in zip(refits, y, strict=True))
    assert -path.loo[0] / 2 == pytest.approx(exact, abs=0.25)
    assert exact < path.log_likelihood[0] - 5
    # The Newton step itself, taken for each row in turn.
    z, means, labels = np.column_stack([np.ones(120), x]), path.best.predict(), pd.factorize(y, sort=True)[0]
    parts = [np.kron(np.outer(row, row), np.diag(p) - np.outer(p, p)) for row, p in zip(z, means, strict=True)]
    hessian, stepped = sum(parts) + np.diag(np.repeat([0, 6, 6, 6, 6], 4)), 0
    for row, p, label, part in zip(z, means, labels, parts, strict=True):
        step = np.linalg.pinv(hessian - part, 1e-10) @ np.kron(row, p - np.eye(4)[label])
        stepped += special.log_softmax(np.log(p) + row @ step.reshape(5, 4))[label]
    assert -path.loo[0] / 2 == pytest.approx(stepped, rel=1e-9)


@pytest.mark.parametrize(
    ("family", "name", "y"), [("negative_binomial", "counts", "y_over"), ("gamma", "positive", "y")]
)
def test_a_path_ends_at_the_plain_fit(family, name, y):
    arguments = f"{y} ~ x1 + g", table(name), family
    path, plain = (
        eaic.glm_path(*arguments, l1_ratio=0.5, strengths=[0.1, 0], weights="w"),
        eaic.glm(*arguments, weights="w"),
    )
    assert (path.aic[1], path.aic[0]) == pytest.approx((plain.score.aic, path[0].score.aic), rel=1e-10)
    assert path.df[0] < path.df[1] == plain.score.k
    assert (path.loo > -2 * path.log_likelihood).all()


@given(st.integers(0, 9999), st.integers(1, 12), st.integers(1, 20))
def test_the_quadratic_step_is_a_minimum(seed, size, rows):
    rng = np.random.default_rng(seed)
    x, start = rng.normal(size=(rows, size)), rng.normal(size=size) * (rng.random(size) < 0.5)
    hessian, gradient, l1 = x.T @ x, x.T @ rng.normal(size=rows), rng.random(size) + 0.01
    step = minimizing_step(hessian, gradient, start, l1)
    pull, point = gradient + hessian @ step, start + step
    assert np.abs(np.where(point == 0, np.maximum(np.abs(pull) - l1, 0), pull + l1 * np.sign(point))).max() < 1e-7


def test_the_plot_the_command_and_refusals(command, tmp_path):
    formula = "y_poisson ~ x1 + x2 + x3 + x8"
    path = eaic.glm_path(formula, table("paths"), "poisson", by="bic")
    assert path.strength == path.strengths[np.argmin(path.bic)]
    assert {line.get_label() for line in eaic.plot(path).axes[0].lines} >= {"aic", "aicc", "bic", "eaic", "loo"}
    options = [
        "--formula",
        formula,
        "--family",
        "poisson",
        "--l1-ratio",
        1,
        "--by",
        "bic",
        "--plot",
        tmp_path / "a.pdf",
    ]
    found = json.loads(command("glm", FOLDER / "paths.csv", *options, "--format", "json")[1])
    assert (found["strength"], [row["loo"] for row in found["models"]]) == (path.strength, path.loo.tolist())
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    for bad, message in (
        ({"l1_ratio": 2}, "share"),
        ({"strengths": [-1]}, "negative"),
        ({"strengths": 10**9}, "10,000"),
    ):
        with pytest.raises(eaic.EAICError, match=message):
            eaic.glm_path(formula, table("paths"), **bad)
    with pytest.raises(eaic.EAICError, match="at least one column"):
        eaic.glm_path("y_poisson ~ 1", table("paths"))


def test_the_papers_abalone_table(command):
    reference = json.loads((FOLDER.parent / "abalone_paper.json").read_text())
    converged = reference["glmnet_default"] | reference["converged"]
    models = json.loads(command("reproduce", "abalone", "--format", "json")[1])["models"]
    assert [model["name"] for model in models] == ["LASSO", "Ridge", "Linear"]
    for model in models:
        exact = converged[model["name"].lower()]
        assert (model["aic"], model["eaic"], model["test_mse"]) == pytest.approx(
            (exact["aic_as_printed"], exact["eaic_as_defined"], exact["test_mse"]), rel=1e-8
        )
        assert abs(model["aic"] - model["published_aic"]) < 0.5
        assert abs(model["test_mse"] - model["published_test_mse"]) < 0.01
    assert "15,077.19" in command("reproduce", "abalone")[1]
