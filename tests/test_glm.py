import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import eaic_jax as eaic
from eaic_jax.adapters.linear import SparseRows
from eaic_jax.glms import design, formulas, newton
from tests import oracles
from tests.glms import CASES, fit_case, table

F, L = sm.families, sm.families.links


@pytest.mark.parametrize("name", CASES)
def test_reference_cases(name):
    fit, case = fit_case(name), CASES[name]
    expected, tags = case["expected"], case.get("tags", [])
    assert (fit.score.n, fit.score.k, fit.score.df) == (expected["n"], expected["k"], expected["k"])
    for field in ("log_likelihood", "aic", "aicc", "bic"):
        assert getattr(fit.score, field) == (expected[field] and pytest.approx(expected[field], rel=0, abs=1e-7))
    assert fit.deviance == pytest.approx(expected["deviance"], rel=1e-7)
    assert fit.dispersion == (case.get("dispersion") and pytest.approx(case["dispersion"], rel=1e-6))
    assert fit.score.flag == ("separation" if "separation" in tags else None)
    assert eaic.score(fit.model, fit.data) == fit.score
    assert fit.score.pointwise.sum() == pytest.approx(expected["log_likelihood"], rel=0, abs=1e-7)
    assert fit.coefficients.notna().sum() == expected["k"] - fit.model.family.dispersions
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("gaussian_basic", F.Gaussian()),
        ("gaussian_no_intercept", F.Gaussian()),
        ("gaussian_log_link_offset", F.Gaussian(L.Log())),
        ("gamma_log_weights", F.Gamma(L.Log())),
        ("binomial_probit_fractional_weights", F.Binomial(L.Probit())),
        ("poisson_exposure", F.Poisson()),
        ("negative_binomial_exposure_weights", F.NegativeBinomial(alpha=0.450210828842662)),
        ("tweedie_weights", F.Tweedie(var_power=1.5)),
    ],
)
def test_coefficients_errors_and_predictions_match_statsmodels(name, family):
    fit, case, rows = fit_case(name), CASES[name], table(CASES[name]["data"])
    theirs = {"var_weights": case.get("weights"), "exposure": case.get("exposure"), "offset": case.get("offset")}
    theirs = {key: rows[column] for key, column in theirs.items() if column}
    other = smf.glm(case["formula"].replace("log(", "np.log("), rows, family=family, **theirs).fit(tol=1e-13)
    order, their_order = np.argsort(fit.coefficients.to_numpy()), np.argsort(other.params.to_numpy())
    assert fit.coefficients.to_numpy()[order] == pytest.approx(other.params.to_numpy()[their_order], abs=1e-6)
    assert fit.standard_errors.to_numpy()[order] == pytest.approx(other.bse.to_numpy()[their_order], rel=1e-5)
    assert fit.predict() == pytest.approx(other.fittedvalues.to_numpy(), rel=1e-5, abs=1e-7)
    assert fit.predict(rows.iloc[[7, 3]]) == pytest.approx(fit.predict()[[7, 3]], rel=1e-12)


def test_wald_tests_and_a_multinomials_errors():
    rows = table("gaussian")
    assert eaic.glm("y ~ x1 + z", rows).to_frame()["p_value"].tolist() == pytest.approx(
        smf.ols("y ~ x1 + z", rows).fit().pvalues.tolist()
    )
    rows = table("multinomial")
    fit = eaic.glm("y ~ x1 + x2", rows, "multinomial")
    other = sm.MNLogit(rows["y"], sm.add_constant(rows[["x1", "x2"]])).fit(disp=0)
    assert fit.classes == ("east", "north", "south", "west")
    for ours, theirs in (("estimate", other.params), ("standard_error", other.bse), ("p_value", other.pvalues)):
        assert fit.to_frame()[ours].tolist() == pytest.approx(theirs.T.to_numpy().ravel().tolist(), rel=1e-6)
    assert fit.predict(rows[:5]) == pytest.approx(other.predict()[:5])


@pytest.mark.parametrize(
    ("dataset", "family"), [("longley", "gaussian"), ("randhie", "poisson"), ("scotland", "gamma")]
)
def test_real_data(dataset, family):
    data = getattr(sm.datasets, dataset).load_pandas()
    theirs = {"gaussian": F.Gaussian(), "poisson": F.Poisson(), "gamma": F.Gamma(L.Log())}[family]
    fit, other = (
        eaic.glm(data.exog, data.endog, family),
        sm.GLM(data.endog, sm.add_constant(data.exog), theirs).fit(tol=1e-12),
    )
    assert fit.coefficients.tolist() == pytest.approx(other.params.tolist(), rel=1e-6)
    assert fit.standard_errors.tolist() == pytest.approx(other.bse.tolist(), rel=1e-5)
    assert fit.predict(data.exog.iloc[:3, ::-1]) == pytest.approx(other.fittedvalues[:3].to_numpy())


@pytest.mark.parametrize(("family", "link"), [("poisson", "identity"), ("gamma", "identity"), ("binomial", "log")])
def test_links_that_bound_the_predictor(family, link):
    rng = np.random.default_rng(0)
    x = rng.random(300)
    y = {"poisson": rng.poisson(2 + 3 * x), "gamma": rng.gamma(2, 1 + x), "binomial": rng.random(300) < 0.2 * np.exp(x)}
    theirs = {"poisson": F.Poisson(L.Identity()), "gamma": F.Gamma(L.Identity()), "binomial": F.Binomial(L.Log())}
    with warnings.catch_warnings(action="ignore"):
        other = sm.GLM(y[family] * 1.0, sm.add_constant(x), theirs[family]).fit(tol=1e-13)
    assert eaic.glm(x, y[family], family, link=link).coefficients.tolist() == pytest.approx(other.params, rel=1e-6)


@settings(max_examples=25)
@given(st.integers(0, 999), st.floats(-9, 9), st.floats(-1e4, 1e4), st.sampled_from(["gaussian", "poisson"]))
def test_units_order_and_redundant_columns_change_nothing(seed, power, shift, family):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 3))
    y, order = rng.poisson(np.exp(1 + x[:, 0] / 2)), rng.permutation(60)
    changed = (x + shift) * 10**power
    changed = np.column_stack([changed, changed[:, 0] - 3 * changed[:, 2], np.full(60, 0.1)])
    plain, other = eaic.glm(x, y, family), eaic.glm(changed[order], y[order], family)
    assert (other.score.k, other.score.k_eff, other.score.flag) == (plain.score.k, plain.score.k_eff, None)
    assert other.score.aic == pytest.approx(plain.score.aic, rel=0, abs=1e-7)
    assert other.coefficients.isna().tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_raw_cubic_in_the_year_keeps_its_rank(family):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"year": rng.integers(1990, 2024, 200), "y": rng.poisson(9, 200)})
    raw = eaic.glm("y ~ year + I(year^2) + I(year**3) + I((year - 7)**3)", rows, family)
    centred = eaic.glm("y ~ t + I(t**2) + I(t**3)", rows.assign(t=rows["year"] - 2007), family)
    assert raw.score.k == centred.score.k
    assert raw.score.log_likelihood == pytest.approx(centred.score.log_likelihood, rel=0, abs=1e-6)
    assert raw.to_frame().iloc[3].tolist() == pytest.approx(centred.to_frame().iloc[3].tolist(), rel=1e-5)


@pytest.mark.parametrize(
    "name", ["poisson_exposure", "gaussian_rank_deficient", "multinomial_weights", "tweedie_weights"]
)
def test_sparse_rows_and_many_chunks_give_the_same_fit(name, monkeypatch):
    plain, case = fit_case(name), CASES[name]
    rows = pd.concat([table(case["data"])] * 5, ignore_index=True)
    monkeypatch.setattr(formulas, "_output", lambda *_: "sparse")
    monkeypatch.setattr(design, "_CHUNK_VALUES", 2**13)
    fit = eaic.glm(
        case["formula"], rows, **{key: case[key] for key in ("family", "weights", "exposure") if key in case}
    )
    assert isinstance(fit.data.in_memory.x, SparseRows)
    assert fit.score.log_likelihood == pytest.approx(5 * case["expected"]["log_likelihood"], rel=1e-11)
    assert fit.coefficients.tolist() == pytest.approx(plain.coefficients.tolist(), abs=1e-7, nan_ok=True)
    assert fit.predict(rows[:4]) == pytest.approx(plain.predict()[:4], abs=1e-6)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
def test_a_large_fit_with_its_shortcuts(form):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(70_001, 40)) * (rng.random((70_001, 40)) < 0.2)
    y = rng.poisson(np.exp(x @ rng.normal(0, 0.2, 40)))
    assert len(x) * 40**2 > newton._VERY_COSTLY
    fit, other = eaic.glm(form(x), y, "poisson"), sm.GLM(y, sm.add_constant(x), F.Poisson()).fit(method="newton")
    assert fit.score.log_likelihood == pytest.approx(other.llf, rel=0, abs=1e-7)
    assert fit.coefficients.tolist() == pytest.approx(other.params, abs=1e-7)
    assert fit.standard_errors.tolist() == pytest.approx(other.bse, rel=1e-6)


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "logit"), ("binomial", "probit"), ("binomial", "cloglog"), ("multinomial", None)]
    + [(name, "log") for name in ("poisson", "negative_binomial", "tweedie")],
)
def test_separation_is_flagged_and_reaches_its_limit(family, link, costly, monkeypatch):
    if costly:
        monkeypatch.setattr(newton, "_COSTLY", 0)
        monkeypatch.setattr(newton, "_VERY_COSTLY", 0)
    rows = table("binary")
    fit = eaic.glm("y_sep ~ x1 + g", rows, family, link=link)
    rest = eaic.glm("y_sep ~ x1 + g", rows[rows["g"] != "c"], family, link=link)
    assert (fit.score.flag, rest.score.flag) == ("separation", None)
    assert fit.score.log_likelihood == pytest.approx(rest.score.log_likelihood, rel=0, abs=1e-6)
    assert "separation" in repr(fit)
    if family in ("binomial", "multinomial"):
        complete = eaic.glm("I(x1 > 0) ~ x1", rows, family, link=link)
        assert (complete.score.flag, complete.score.log_likelihood) == ("separation", pytest.approx(0, abs=1e-6))


def test_flags_show_in_the_table():
    x = np.arange(12.0)
    assert eaic.glm(x, 1e3 + 0.1 * x).score.flag == eaic.glm(x, np.exp(x / 3), "gamma").score.flag == "zero residual"
    assert eaic.glm(x, 0 * x, "poisson").score.flag == "separation"
    rows = {"x": x, "y": [0, 0, 0, 0, 0, 0, 0, 1, 4, 9, 15, 30]}
    stuck = eaic.glm("y ~ x", rows, "poisson", link="identity")  # Its best mean at x = 0 is 0.
    ranking = eaic.compare({"stuck": stuck, "fine": eaic.glm("y ~ x", rows, "poisson")})
    assert ranking.to_frame().loc["stuck", "flag"] == "not converged"
    assert "not converged" in repr(ranking).splitlines()[4]


def test_the_threshold_is_on_standardized_slopes():
    rows = table("paths")
    x, y = rows.iloc[:, :8].to_numpy(), rows["y_gaussian"].to_numpy()
    standardized = np.linalg.lstsq(sm.add_constant((x - x.mean(0)) / x.std(0)), y)[0]
    for shift in (0, 100, -y.mean()):
        fit = eaic.glm(x * np.arange(1, 9), y + shift)
        counts = eaic.count(fit.model, r=[0.1, 0.5, 99])
        assert (counts.k, counts.sigma) == (9, pytest.approx(standardized[1:].std(ddof=1)))
        assert counts.k_eff.tolist() == (oracles.k_eff([standardized[1:]], counts.h) + 1).tolist()
        assert fit.score.k_eff == counts.k_eff[0] + 1
    pooled = eaic.count(eaic.glm(x, y).model, include="*")
    assert pooled.k_eff == oracles.k_eff([standardized], 0.1 * standardized.std(ddof=1))


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negative_binomial", "gamma"])
def test_sweep_and_prune_serve_a_fit(family):
    rows = table("paths").assign(y=lambda t: t["y_poisson"] ** 2 + 1)
    fit = eaic.glm("y ~ x1 + x2 + x3 + x4 + x5", rows[:60], family)
    h = np.append(0, np.sort(np.abs(fit.model.params["slopes"])))
    sweep = eaic.sweep(fit.model, fit.data, h=h, test=fit.data_for(rows[60:]))
    assert (sweep.k, sweep.k_eff[-1], sweep.lowest_is_empty) == (fit.score.k, 1 + (family != "poisson"), False)
    x, y = rows[["x1", "x2", "x3", "x4", "x5"]].to_numpy(), rows["y"].to_numpy()
    z, slopes = (x - x[:60].mean(0)) / x[:60].std(0), fit.model.params["slopes"]
    for point, threshold in enumerate(h):
        eta = z @ (slopes * (np.abs(slopes) > threshold)) + fit.model.params["intercept"]
        density = {
            "gaussian": lambda t, eta=eta: stats.norm.logpdf(y, eta, np.exp(t)),
            "poisson": lambda t, eta=eta: stats.poisson.logpmf(y, np.exp(eta)),
            "negative_binomial": lambda t, eta=eta: stats.nbinom.logpmf(y, np.exp(t), 1 / (1 + np.exp(eta - t))),
            "gamma": lambda t, eta=eta: stats.gamma.logpdf(y, np.exp(t), scale=np.exp(eta - t)),
        }[family]
        best = optimize.minimize_scalar(lambda t, f=density: -f(t)[:60].sum(), bounds=(-5, 5), options={"xatol": 1e-9})
        assert sweep.pruned_log_likelihood[point] == pytest.approx(-best.fun, rel=1e-10)
        assert sweep.test_loss[point] == pytest.approx(-density(best.x)[60:].mean(), rel=1e-6)
    for pick in ("safe", "lowest"):
        row = eaic.find_threshold(fit.model, fit.data, h=h, pick=pick)
        assert row == getattr(sweep, pick)
        pruned = eaic.score(eaic.prune(fit.model, row), fit.data, h=0)
        assert (pruned.k_eff, pruned.log_likelihood) == (row.k_eff, pytest.approx(row.pruned_log_likelihood, rel=1e-12))


@pytest.mark.parametrize("name", ["gaussian_rank_deficient", "gaussian_no_intercept", "multinomial_weights"])
@pytest.mark.parametrize("options", [{}, {"include": "*"}, {"importance": eaic.saliency}])
def test_every_row_of_a_sweep_is_its_pruned_model(name, options):
    fit = fit_case(name)
    sweep = eaic.sweep(fit.model, fit.data, **options)
    rescored = [eaic.score(eaic.prune(fit.model, row), fit.data).log_likelihood for row in sweep]
    assert sweep.pruned_log_likelihood == pytest.approx(rescored, rel=1e-12)
    assert sweep.k_eff[0] > sweep.k_eff[-1]


def test_a_model_with_only_an_intercept_and_the_other_verbs(tmp_path):
    fit = fit_case("poisson_intercept_only")
    assert set(eaic.sweep(fit.model, fit.data).k_eff) == {1}
    fit = fit_case("poisson_exposure")
    eaic.save(fit.model, tmp_path / "glm")
    assert eaic.score(eaic.load(tmp_path / "glm", like=fit.model), fit.data) == fit.score
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)
    assert len(eaic.plot(fit).axes[0].get_yticks()) == 6
    batch = fit.data.in_memory
    assert fit.model.predict(batch.x) + batch.offset == pytest.approx(fit.predict(kind="link"), abs=1e-13)


def test_new_rows_keep_the_fits_levels_and_knots():
    rows = table("counts").assign(code=lambda t: (t["w"] // 1).astype(int))
    fit = eaic.glm("y ~ bs(x1, df=4) + g + C(code) + scale(w)", rows, "poisson", exposure="years")
    new = rows.iloc[[5, 1, 9]].drop(columns="y")
    assert fit.predict(new) == pytest.approx(fit.predict()[[5, 1, 9]])
    assert fit.predict(new.drop(columns="years"), exposure=2) == pytest.approx(
        2 * fit.predict(new) / new["years"].to_numpy()
    )
    assert np.isnan(fit.predict(new.assign(g=["a", None, "b"]))).tolist() == [False, True, False]
    for changed, message in (({"g": "z"}, "'g' is 'z' in row 5"), ({"code": 77}, "not seen"), ({"w": "a"}, "numbers")):
        with pytest.raises(eaic.EAICError, match=message):
            fit.predict(new.assign(**changed))


def test_names_as_they_are_typed_and_responses_as_they_are_stored():
    rows = table("binary")
    plain = eaic.glm("y ~ x1 + I(x1**2) + g", rows, "binomial").score
    renamed = rows.rename(columns={"x1": "Sepal.Length", "g": " re\u0301gion name"})
    for y in (rows["y"].map({0: "no", 1: "yes"}), rows["y"] == 1, rows["y"].astype("Int64"), rows["y"].astype(object)):
        fit = eaic.glm("y ~ Sepal.Length + I(Sepal.Length^2) + région name", renamed.assign(y=y), "binomial")
        assert fit.score == plain
    assert eaic.glm("y ~ .", rows[["y", "x1", "w"]], "binomial", weights="w").coefficients.index.tolist() == [
        "Intercept",
        "x1",
    ]


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        ("y ~ x1", {"y": -1}, {}, "'y' is -1 in row 3, but the poisson family needs whole"),
        ("y ~ x1", {"y": 0.5}, {}, "'y' is 0.5 in row 3"),
        ("w ~ x1", {"w": 0}, {"family": "gamma"}, "'w' is 0 in row 3.*tweedie"),
        ("y ~ x1", {}, {"family": "binomial"}, "'y' is 8 in row 0"),
        ("g ~ x1", {}, {"family": "binomial"}, "multinomial"),
        ("y ~ x1", {"years": 0}, {"exposure": "years"}, "'years' is 0 in row 3, but an exposure must be positive"),
        ("y ~ x1", {"w": -2}, {"weights": "w"}, "'w' is -2 in row 3"),
        ("y ~ x1", {"x1": np.inf}, {}, "'x1' is inf in row 3"),
        ("y ~ x1", {"x1": "1..5"}, {}, "'x1' is '1..5' in row 3, but the column holds numbers"),
        ("y ~ log(w)", {"w": 0}, {}, "'log.w.' has no finite value in row 3, where w = 0"),
        ("y ~ sqrt(w)", {"w": -1}, {}, "'sqrt.w.' has no finite value in row 3"),
        ("y ~ yaers", {}, {}, "no column 'yaers'. Did you mean 'years'"),
        ("y ~ bs(yaers, df=3)", {}, {}, "no column 'yaers'"),
        ("y ~ x1 +* g", {}, {}, "is not a formula"),
        ("x1 + g", {}, {}, "needs one response"),
        ("y ~ nothing(x1)", {}, {}, "can't be evaluated"),
        ("y ~ x1 + offset(off)", {}, {}, "offset="),
        ("y ~ x1 + y", {}, {}, "both sides"),
        ("y ~ C(g, levels=['b', 'a'])", {}, {}, "'c' in row .* not among its levels"),
        ("y ~ np.where(w > 1, 'a', 'b')", {}, {}, "Wrap that term in C"),
        ("y ~ 0", {}, {}, "nothing to fit"),
        ("y ~ x1", {}, {"weights": 0}, "No rows are left"),
        ("y ~ x1", {}, {"offset": np.nan}, "No rows are left.*offset"),
        ("y ~ x1", {}, {"weights": [1, 2]}, "shape"),
        ("y ~ x1", {}, {"link": "logit"}, "takes the links"),
        ("y ~ x1", {}, {"link": "identity", "exposure": "years"}, "needs the log link"),
        ("y ~ x1", {}, {"trials": "y"}, "no trials"),
        ("y ~ x1", {}, {"family": "tweedie", "power": 2}, "gamma"),
    ],
)
def test_bad_input(formula, changes, options, message):
    rows = table("counts").astype(dict.fromkeys(changes, object))
    for name, value in changes.items():
        rows.loc[[3, 8], name] = value
    with pytest.raises(eaic.EAICError, match=message):
        eaic.glm(formula, rows, **{"family": "poisson"} | options)


@pytest.mark.parametrize("term", ["policy", "C(number)", "a:b"])
def test_a_level_for_every_row_is_refused_before_it_is_built(term):
    number = np.arange(200_000)
    rows = {"y": number % 2, "number": number, "policy": np.char.add("p", number.astype(str))}
    rows |= {"a": pd.Categorical(number % 400), "b": pd.Categorical(number % 399)}
    with pytest.raises(eaic.EAICError, match=r"'(policy|C\(number\)|a)' .*row 0"):
        eaic.glm(f"y ~ {term}", rows)


def test_arrays_with_gaps_and_rows_of_no_weight():
    rows = table("gaussian")
    x, y = rows[["x1", "xmiss"]].to_numpy(), rows["y"].where(rows["w"] > 0, np.inf).to_numpy()
    fit, expected = eaic.glm(x, y, weights=rows["w"]), eaic.glm("y ~ x1 + xmiss", rows, weights="w")
    assert fit.score == expected.score
    assert fit.dropped == (rows["xmiss"].isna() & (rows["w"] > 0)).sum()
    assert eaic.glm(x, rows["y"], intercept=False).score == eaic.glm("y ~ 0 + x1 + xmiss", rows).score


def test_a_negative_binomial_does_not_stop_at_the_poisson():
    x = np.array(
        [
            [-2.03, -0.7, -0.88, -0.6, 0.05, -0.41, 0.55, -0.27, 1.35, -3.32],
            [1.22, -0.3, 0.57, 0.75, 1.57, 0.68, -0.38, 0.82, -0.15, -0.87],
        ]
    ).T
    y = np.array([0, 0, 2, 0, 0, 0, 0, 0, 20, 0])

    def cost(b):
        return -stats.nbinom.logpmf(y, np.exp(b[3]), 1 / (1 + np.exp(b[0] + x @ b[1:3] - b[3]))).sum()

    best = optimize.minimize(cost, [0, 0, 0, -1.5])
    assert eaic.glm(x, y, "negative_binomial").score.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    assert -best.fun > eaic.glm(x, y, "poisson").score.log_likelihood + 2


@pytest.mark.parametrize("terms", ["g * h", "g:h", "C(g, contr.sum) * h", "0 + g:h"])
def test_an_empty_cell_has_no_prediction(terms):
    rows = table("gaussian")
    fit, new = eaic.glm(f"y ~ {terms}", rows), pd.DataFrame({"g": ["c", "c", None], "h": ["u", "v", "u"], "y": 0})
    assert fit.predict(new) == pytest.approx([rows.query("g == 'c'")["y"].mean(), np.nan, np.nan], nan_ok=True)
    assert np.isnan(fit.predict(new[2:])).tolist() == [True]
    with pytest.raises(eaic.EAICError, match="no prediction"):
        fit.data_for(new)


def test_predictions_that_would_mislead_are_refused():
    rows = table("counts")
    with pytest.raises(eaic.EAICError, match="depends on the other rows"):
        eaic.glm("y ~ I(w - w.mean())", rows).predict(rows[:3])
    with pytest.raises(eaic.EAICError, match="go with a table"):
        fit_case("poisson_exposure").predict(exposure=1)
