import csv
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import eaic_jax as eaic
from tests.glms import CASES, FOLDER, fit_case, table

F, L = sm.families, sm.families.links


@pytest.mark.parametrize(
    ("first", "second", "aics", "gap"),
    [
        ((-128.4, 3), (-124.9, 5), (262.8, 259.8), 3.0),
        ((-86.2, 4), (-83.6, 6), (180.4, 179.2), 1.2),
        ((-70.0, 4), (-67.0, 7), (148.0, 148.0), 0),
        ((-95.0, 3), (-92.8, 5), (196.0, 195.6), 0.4),
        ((-120.4, 4), (-116.9, 7), (248.8, 247.8), 1.0),
        ((-60.2, 3), (-58.2, 5), (126.4, 126.4), 0),
    ],
)
def test_worked_values(first, second, aics, gap, command, tmp_path):
    ranking = eaic.compare({"second": eaic.Score.from_values(*second), "first": eaic.Score.from_values(*first)})
    rows = ranking.to_frame()
    assert rows.loc[["first", "second"], "aic"].tolist() == pytest.approx(aics)
    assert (ranking.by, ranking.best, len(ranking.tied)) == ("aic", "second" if gap else "first", 1 if gap else 2)
    assert rows["difference"].tolist() == [0, pytest.approx(gap)]
    assert rows["weight"].tolist() == pytest.approx(np.array([1, np.exp(-gap / 2)]) / (1 + np.exp(-gap / 2)))
    sign = 1 if gap else -1
    assert rows[["fit_gained", "penalty_paid"]].iloc[1].tolist() == pytest.approx(
        [2 * sign * (second[0] - first[0]), 2 * sign * (second[1] - first[1])]
    )
    assert ("tie" in repr(ranking), "little separation" in repr(ranking)) == (gap == 0, 0 < gap < 2)
    lines = [
        "Name;Log likelihood;k",
        *(f"{n};{v:.1f};{k}".replace(".", ",") for n, (v, k) in (("=a", first), ("b", second))),
    ]
    (tmp_path / "fits.csv").write_text("\n".join(lines))
    models = json.loads(command("compare", tmp_path / "fits.csv", "--format", "json")[1])["models"]
    assert [model["aic"] for model in models] == rows["aic"].tolist()
    assert "'=a," in command("compare", tmp_path / "fits.csv", "--format", "csv")[1]


def test_given_values():
    score = eaic.Score.from_values(log_likelihood=-10, k=3, n=20, k_eff=2)
    assert (score.aic, score.aicc, score.bic, score.eaic) == (26, 27.5, 20 + 3 * np.log(20), 24)
    bare = eaic.Score.from_values(-10, 2.5)
    assert (bare.aic, bare.aicc, bare.bic, bare.eaic) == (25, None, None, None)
    with pytest.raises(eaic.EAICError, match="n = 20 and n = 21"):
        eaic.compare({"bare": bare, "a": score, "b": eaic.Score.from_values(-9, 3, 21)})
    for bad in ((np.nan, 1), (-1, -1), (-1, 1, 0), (-1, 1, 2.5), ("a", 1)):
        with pytest.raises(eaic.EAICError):
            eaic.Score.from_values(*bad)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("name,log_likelihood\na,-1", [], "no column 'k'"),
        ("name,log_likelihood,k\na,-1,2\na,-2,2", [], "row 3"),
        ("name,log_likelihood,k\na,-1,2\nb,,2", [], "row 3"),
        ("name,log_likelihood,k\na,-1,2\nb,-2,two", [], "'two' in row 3"),
        ("name,log_likelihood,k\na,-1,-2", [], "Row 2"),
        ("name,log_likelihood,k\n", [], "no rows"),
        ("name,log_likelihood,k\na,-1,2", ["--by", "bic"], "column named n"),
        ("name,log_likelihood,k,n\na,-1,2,9\nb,-1,2,10", [], "observations differs"),
    ],
)
def test_a_bad_table_of_fits(text, options, message, command, tmp_path):
    (tmp_path / "fits.csv").write_text(text)
    status, out, error = command("compare", tmp_path / "fits.csv", *options)
    assert (status, out) == (2, "")
    assert message in error


def test_formulas_share_their_rows(command):
    rows, formulas = table("gaussian"), [CASES[name]["formula"] for name in ("gaussian_basic", "gaussian_missing_rows")]
    fits = eaic.glm(formulas, rows)
    assert [fit.score.n for fit in fits.values()] == [103, 103]
    assert len(eaic.compare(fits).tied) == 2  # On those rows they are one model.
    assert "17 of 120 rows were dropped, for missing values in xmiss" in repr(fits)
    arguments = ["glm", FOLDER / "gaussian.csv", "--formula", "y ~ x1", "--formula", formulas[1]]
    found = json.loads(command(*arguments, "--format", "json")[1])
    assert (found["dropped"], found["best"]) == (17, formulas[1])
    assert found["models"][0]["aic"] == pytest.approx(CASES["gaussian_missing_rows"]["expected"]["aic"])
    assert [term["term"] for term in found["models"][1]["coefficients"]] == ["Intercept", "x1"]
    _, out, error = command(*arguments, "--format", "csv")
    assert ([row["n"] for row in csv.DictReader(out.splitlines())], "17 of 120" in error) == (["103"] * 2, True)
    assert "17 of 120" in command(*arguments)[1]


def unfair_pairs():
    counts, trials, binary = table("counts"), table("trials"), table("binary")
    yield "observations differs", fit_case("gaussian_basic"), fit_case("gaussian_missing_rows")
    ones = binary.index[binary["y"] == 1]
    gaps = binary.assign(a=binary["x1"].drop(ones[0]), b=binary["x1"].drop(ones[1]))
    yield "different rows", *(eaic.glm(f"y ~ {name}", gaps, "binomial") for name in "ab")
    rates = eaic.glm("I(y / years) ~ x1", counts, "tweedie", weights="years")
    yield "response.*not rates", eaic.glm("y ~ x1", counts, "tweedie", exposure="years"), rates
    each = trials.loc[trials.index.repeat(trials["m"])]
    each = each.assign(s=each.groupby(level=0).cumcount().to_numpy() < each["s"])
    yield "grouped", eaic.glm("s ~ x1", trials, "binomial", trials="m"), eaic.glm("s ~ x1", each, "binomial")
    yield "a probability and the other a density", eaic.glm("y ~ x1", counts, "poisson"), eaic.glm("y ~ x1", counts)
    yield "probability at zero", *(eaic.glm("y ~ x1", table("tweedie"), name) for name in ("tweedie", "gaussian"))
    yield "weights differ", eaic.glm("y ~ x1", counts, weights="w"), eaic.glm("y ~ x1", counts)
    yield "response", eaic.glm("I(x1**2) ~ w", counts), eaic.glm("x1 ~ w", counts)
    yield "finite slope", *eaic.glm(["sqrt(y) ~ w", "y ~ w"], counts).values()
    yield "response", eaic.glm("scale(x1) ~ w", counts), eaic.glm("x1 ~ w", counts)
    yield "probability and the other a density", eaic.glm("y ~ w", counts, "poisson"), eaic.glm("log1p(y) ~ w", counts)


def test_unfair_comparisons_are_refused_with_their_cause():
    for cause, first, second in unfair_pairs():
        with pytest.raises(eaic.EAICError, match=cause):
            eaic.compare({"first": first, "second": second})


def test_the_same_rows_in_another_order_are_the_same_data():
    rows = table("gaussian")
    shuffled = rows.sample(frac=1, random_state=0)
    fits = {
        name: eaic.glm("y ~ xmiss", each)
        for name, each in (("a", rows), ("b", shuffled), ("c", shuffled.reset_index(drop=True)))
    }
    assert len(eaic.compare(fits).tied) == 3


def test_a_transformed_response_is_corrected_and_labelled():
    rows, case = table("positive"), CASES["gaussian_log_response"]
    fits = dict(
        eaic.glm({"log": case["formula"], "log10": "np.log10(y) ~ x1 + g", "root": "I(-y**0.5) ~ x1 + g"}, rows)
    )
    ranking = eaic.compare(fits | {"gamma": eaic.glm("y ~ x1 + g", rows, "gamma")}, test=rows[:50])
    found, y = ranking.to_frame(), rows["y"].to_numpy()
    assert found.loc[["log", "log10"], "aic"].tolist() == pytest.approx([case["aic_original_scale"]] * 2)
    assert found.loc["root", "log_likelihood"] == pytest.approx(
        fits["root"].score.log_likelihood - np.log(2 * y**0.5).sum()
    )
    density = stats.lognorm.logpdf(y, case["dispersion"] ** 0.5, scale=np.exp(fits["log"].predict()))
    assert found.loc["log", "test_loss"] == pytest.approx(-density[:50].mean())
    assert "'log' models log(y), so its log L is corrected" in repr(ranking)
    alike = eaic.compare(eaic.glm([case["formula"], "log(y) ~ 1"], rows))
    assert alike.to_frame()["aic"].iloc[0] == pytest.approx(case["expected"]["aic"])


def test_an_undefined_aicc_never_wins():
    fits = eaic.glm([CASES["gaussian_aicc_undefined"]["formula"], "y ~ x1"], table("tiny"))
    assert eaic.compare(fits, by="aicc").best == "y ~ x1"


def statsmodels_fits():
    counts, positive, trials = table("counts"), table("positive"), table("trials")
    yield "gaussian_rank_deficient", smf.ols("y ~ x1 + x2 + xsum + g*h", table("gaussian")).fit()
    yield "gaussian_missing_rows", smf.glm("y ~ x1 + I(x1**2) + np.log(z) + g*xmiss", table("gaussian")).fit()
    yield (
        "gaussian_zero_weights",
        smf.wls("y ~ x1 + np.log(z) + g", table("gaussian"), weights=table("gaussian")["w"]).fit(),
    )
    yield "gamma_log_weights", smf.glm("y ~ x1 + g", positive, family=F.Gamma(L.Log()), var_weights=positive["w"]).fit()
    yield "poisson_exposure", smf.poisson("y ~ x1 + g*h", counts, exposure=counts["years"]).fit(disp=0)
    yield (
        "poisson_intercept_only",
        smf.glm("y ~ 1", counts, family=F.Poisson(), exposure=counts["years"], offset=counts["off"]).fit(),
    )
    options = {"family": F.Binomial(L.CLogLog()), "offset": trials["off"], "freq_weights": trials["w"]}
    yield "binomial_trials_cloglog", smf.glm("s + I(m - s) ~ x1 + g", trials, **options).fit()
    yield (
        "tweedie_weights",
        smf.glm(
            "y ~ x1 + g", table("tweedie"), family=F.Tweedie(var_power=1.5), var_weights=table("tweedie")["w"]
        ).fit(),
    )


@pytest.mark.filterwarnings("ignore:::statsmodels", "ignore::statsmodels.tools.sm_exceptions.ModelWarning")
def test_statsmodels_results_are_recounted():
    for name, theirs in statsmodels_fits():
        rows = eaic.compare({"theirs": theirs, "ours": fit_case(name)}).to_frame()
        assert rows["k"].tolist() == [CASES[name]["expected"]["k"]] * 2, name
        assert rows["aic"].tolist() == pytest.approx([CASES[name]["expected"]["aic"]] * 2, abs=1e-5), name
        assert rows["k_eff"].nunique() == 1 or name == "gaussian_rank_deficient"
    counts, classes = table("counts"), table("multinomial")
    fits = {
        "estimated": smf.negativebinomial("y_over ~ x1", counts).fit(disp=0),
        "given": smf.glm("y_over ~ x1", counts, family=F.NegativeBinomial(alpha=2.0)).fit(),
        "classes": sm.MNLogit(pd.factorize(classes["y"])[0], sm.add_constant(classes["x1"])).fit(disp=0),
    }
    for theirs in fits.values():
        assert eaic.compare({"theirs": theirs}).scores["theirs"].aic == pytest.approx(theirs.aic, abs=1e-5)
    plain = smf.glm("y ~ x1 + w", counts, family=F.Poisson())
    assert eaic.compare({"a": plain.fit()}).scores["a"].aic == pytest.approx(plain.fit().aic)
    refitted = smf.ols("y ~ x1", counts).fit_regularized(alpha=0.1, refit=True)
    for theirs in (smf.rlm("y ~ x1", counts).fit(), plain.fit_constrained("w = 0"), refitted):
        with pytest.raises(eaic.EAICError, match=r"from_values|glm_path"):
            eaic.compare({"theirs": theirs})
