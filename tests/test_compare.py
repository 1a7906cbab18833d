import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import eaic_jax as eaic
from eaic_jax.scoring.agreement import kendall
from tests import nets

(X, Y), (TEST_X, TEST_Y) = nets.regression(), nets.regression(100, seed=1)
DATA, TEST = eaic.Data(X, Y), eaic.Data(TEST_X, TEST_Y)


def model(*slopes, family="gaussian"):
    return eaic.from_function(nets.linear, {"w": np.array([*slopes, 0, 0, 0][:6], float), "b": 1.0}, family)


MODELS = {
    "short": model(2, -1, 0),
    "true": model(2, -1, 0.5),
    "noisy": model(2, -1, 0.5, 0.2, -0.2, 0.2),
    "off": model(1, -1, 0.5),
}


def pointwise(name, x=X, y=Y):
    params = MODELS[name].params
    return stats.norm(nets.linear(params, x), np.sqrt(np.mean((Y - nets.linear(params, X)) ** 2))).logpdf(y)


def test_ranks_differences_and_paired_standard_errors():
    table = eaic.compare(MODELS, DATA, by="eaic")
    frame = table.to_frame()
    eaic_values = {
        name: 2 * (np.count_nonzero(m.params["w"]) + 2) - 2 * pointwise(name).sum() for name, m in MODELS.items()
    }
    assert frame.index.tolist() == sorted(MODELS, key=eaic_values.get)
    assert (table.best, table.by, frame["rank"].tolist()) == ("true", "eaic", [1, 2, 3, 4])
    for name, row in frame.iterrows():
        assert row["difference"] == pytest.approx(eaic_values[name] - eaic_values["true"])
        assert row["standard_error"] == pytest.approx(2 * 200 * stats.sem(pointwise(name) - pointwise("true")))


def test_held_out_loss_and_agreement():
    table = eaic.compare(MODELS, DATA, test=TEST, criteria={"backwards": lambda m, d: eaic.score(m, d).log_likelihood})
    frame = table.to_frame()
    assert frame["test_loss"].tolist() == pytest.approx(
        [-pointwise(name, TEST_X, TEST_Y).mean() for name in frame.index]
    )
    for name in ("aic", "eaic", "backwards"):
        found = table.agreement[name]
        assert found.tau == pytest.approx(stats.kendalltau(frame[name], frame["test_loss"]).statistic)
        assert found.low <= found.tau <= found.high
        assert found.high - found.low > 0.5  # Four models prove little.
        assert found.regret == pytest.approx(frame["test_loss"][frame[name].idxmin()] - frame["test_loss"].min())
    assert eaic.compare(MODELS, DATA, test=TEST, by="test_loss").best == frame["test_loss"].idxmin()


@pytest.mark.parametrize(("models", "rho"), [(6, 0.0), (6, 0.9), (40, 0.0), (40, 0.7)])
def test_the_interval_covers_the_true_tau(models, rho):
    draws = np.random.default_rng(0).multivariate_normal([0, 0], [[1, rho], [rho, 1]], (400, models))
    _, low, high = np.array([kendall(*draw.T) for draw in draws]).T
    truth = 2 / np.pi * np.arcsin(rho)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert np.mean(high - low) < 3.5 / np.sqrt(models)


def test_tau_with_ties():
    a, b = np.random.default_rng(0).integers(0, 4, (2, 30))
    assert kendall(a, b)[0] == pytest.approx(stats.kendalltau(a, b).statistic)
    assert np.isnan(kendall(a, 0 * b)).all()


def test_a_users_criterion_ranks_and_has_an_error_if_pointwise():
    criteria = {"size": lambda m, d: jnp.abs(m.params["w"]).sum(), "absolute": lambda m, d: np.abs(Y - m.predict(X))}
    by_size = eaic.compare(MODELS, DATA, criteria=criteria, by="size")
    assert by_size.best == "off"
    assert by_size.to_frame()["standard_error"].isna().all()
    errors = {name: np.abs(Y - nets.linear(m.params, X)) for name, m in MODELS.items()}
    found = eaic.compare(MODELS, DATA, criteria=criteria, by="absolute").to_frame()["standard_error"]["off"]
    assert found == pytest.approx(200 * stats.sem(errors["off"] - errors["true"]))


def scored(log_likelihood, k):
    return dataclasses.replace(eaic.score(MODELS["true"], DATA), log_likelihood=log_likelihood, k=k, df=k, k_eff=k)


@pytest.mark.parametrize(
    ("small", "large", "best", "gap", "note"),
    [
        ((-128.4, 3), (-124.9, 5), "large", 3.0, None),
        ((-86.2, 4), (-83.6, 6), "large", 1.2, "little separation"),
        ((-70.0, 4), (-67.0, 7), "small", 0, "tie"),
        ((-60.2, 3), (-58.2, 5), "small", 0, "tie"),
        ((-60.2, 3), (-58.2 + 4e-7, 5), "small", 0, "tie"),
    ],
)
def test_ties_list_the_smaller_model_first(small, large, best, gap, note):
    table = eaic.compare({"large": scored(*large), "small": scored(*small)}, by="aic")
    assert (table.best, len(table.tied)) == (best, 1 + (gap == 0))
    assert table.to_frame()["difference"].tolist() == pytest.approx([0, gap])
    assert note in table.notes[0] if note else not table.notes


def test_flagged_and_undefined_models_never_win():
    exact = eaic.Data(X, nets.linear(MODELS["true"].params, X))
    table = eaic.compare(MODELS | {"broken": MODELS["off"].replace(diverged=True)}, exact, test=TEST)
    assert table.to_frame()["flag"].dropna().to_dict() == {"true": "zero residual", "broken": "diverged"}
    assert table.to_frame()["rank"].isna().tolist() == [False] * 3 + [True] * 2
    assert eaic.compare({"huge": scored(1e6, 199), "fine": scored(-9, 3)}, by="aicc").best == "fine"
    with pytest.raises(eaic.EAICError, match="No model can be ranked"):
        eaic.compare({"true": MODELS["true"]}, exact)


COUNTS = np.arange(200) % 2


@pytest.mark.parametrize(
    ("family", "data", "message"),
    [
        ("binomial", eaic.Data(X[1:], COUNTS[1:]), "n = 200 and n = 199"),
        ("binomial", eaic.Data(X, COUNTS * (np.arange(200) > 1)), "response y"),
        ("binomial", eaic.Data(X, COUNTS, weights=2), "weights"),
        ("binomial", eaic.Data(X, COUNTS, trials=2), "trials"),
        ("gaussian", eaic.Data(X, COUNTS), "probability.*density"),
    ],
)
def test_unlike_observations_are_refused_by_name(family, data, message):
    first = eaic.score(model(1, 1, 1, family="binomial"), eaic.Data(X, COUNTS))
    with pytest.raises(eaic.EAICError, match=f"'a' and 'b' can't be compared.*{message}"):
        eaic.compare({"a": first, "b": eaic.score(model(1, 1, 1, family=family), data)})


def test_a_shuffle_among_equal_labels_does_not_pair():
    rng, models = (
        np.random.default_rng(0),
        {"a": model(1, 1, 1, family="binomial"), "b": model(1, 1, 0, family="binomial")},
    )

    def by_class():
        return [(X[rows], COUNTS[rows]) for rows in (rng.permutation(np.flatnonzero(c == COUNTS)) for c in (0, 1))]

    assert np.isnan(eaic.compare(models, eaic.Data.from_batches(by_class)).to_frame()["standard_error"].iloc[1])
    scores = {
        name: eaic.score(m, eaic.Data(*map(np.concatenate, zip(*by_class(), strict=True))))
        for name, m in models.items()
    }
    assert np.isnan(eaic.compare(scores).to_frame()["standard_error"].iloc[1])


def test_the_same_rows_in_another_order_compare_but_do_not_pair():
    other_features = eaic.Data(2 * X, Y.astype(float), weights=np.ones(200))
    scores = {"a": eaic.score(MODELS["true"], DATA), "b": eaic.score(MODELS["short"], eaic.Data(X[::-1], Y[::-1]))}
    table = eaic.compare(scores | {"c": eaic.score(MODELS["off"], other_features)})
    assert table.to_frame()["standard_error"].isna().to_dict() == {"a": False, "b": True, "c": False}
    assert "another order" in repr(table)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {}, "mapping"),
        (list(MODELS.values()), {}, "mapping"),
        (MODELS, {"data": None}, "data must be"),
        (MODELS, {"by": "waic"}, "'aic'"),
        (MODELS, {"by": "test_loss"}, "not known"),
        (MODELS, {"criteria": {"aic": len}}, "no other column"),
        (MODELS, {"criteria": {"mine": lambda m, d: np.nan}}, "Model 'short'.*'mine'.*NaN"),
        (MODELS, {"r": 1, "h": 1}, "Both r and h"),
    ],
)
def test_bad_input(models, options, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.compare(models, **{"data": DATA} | options)
