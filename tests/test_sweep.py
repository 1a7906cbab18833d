import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import eaic_jax as eaic
from eaic_jax.likelihood import kernels
from eaic_jax.likelihood.baseline import baseline_loss
from eaic_jax.likelihood.evaluation import Evaluator
from tests import nets, oracles
from tests.test_likelihood import Cauchy, Laplace

LAYERS, X, Y = nets.teacher(600)
MODEL, DATA = eaic.from_function(nets.mlp, LAYERS, "categorical"), eaic.Data(X, Y)
GRID = np.random.default_rng(0).permutation([0, 0.2, 0.2, *np.geomspace(0.01, 9, 24)])


def test_the_curves_and_picks_match_a_numpy_loop():
    x, y = X[:400], Y[:400]
    sweep = eaic.sweep(MODEL, eaic.Data(x, y), GRID, test=eaic.Data(X[400:], Y[400:]))
    h = GRID * oracles.sigma(LAYERS)
    logits = np.array([oracles.mlp(oracles.pruned(LAYERS, each), X) for each in h])
    terms = oracles.categorical(logits, np.tile(Y, (len(h), 1)))
    curve, k_eff, whole = terms[:, :400].sum(1), oracles.k_eff(LAYERS, h), terms[np.argmin(h), :400].sum()
    np.testing.assert_allclose(sweep.h, h, rtol=1e-12)
    np.testing.assert_array_equal(sweep.k_eff, k_eff)
    np.testing.assert_allclose(sweep.eaic, 2 * k_eff - 2 * whole, rtol=1e-6)
    np.testing.assert_allclose(sweep.pruned_log_likelihood, curve, rtol=1e-6)
    np.testing.assert_allclose(sweep.pruned_eaic, 2 * k_eff - 2 * curve, rtol=1e-6)
    np.testing.assert_allclose(sweep.test_loss, -terms[:, 400:].mean(1), rtol=1e-6)
    np.testing.assert_allclose(sweep.test_accuracy, (logits.argmax(-1) == Y)[:, 400:].mean(1))
    gain = whole + 400 * stats.entropy(np.bincount(y))
    assert sweep.safe.h == pytest.approx(h[whole - curve <= 0.01 * min(400, gain)].max())
    assert sweep.lowest.h == pytest.approx(h[np.argmin(k_eff - curve)])
    assert 0 < sweep.safe.h < sweep.lowest.h < h.max()
    assert not sweep.notes


def test_the_dispersion_is_maximized_again_and_held_out_uses_it():
    (x, y), (test_x, test_y) = nets.regression(), nets.regression(50, seed=1)
    params = {"w": np.array([2, -1, 0.5, 0.02, 0, 0]), "b": 1.0}
    sweep = eaic.sweep(
        eaic.from_function(nets.linear, params, "gaussian"), eaic.Data(x, y), h=[0.5, 9], test=eaic.Data(test_x, test_y)
    )
    assert sweep.k_eff.tolist() == [4, 1]
    for row in sweep:
        left = oracles.pruned(params, row.h)
        mean, test_mean = nets.linear(left, x), nets.linear(left, test_x)
        assert row.pruned_log_likelihood == pytest.approx(oracles.gaussian(mean, y), rel=1e-12)
        assert row.test_loss == pytest.approx(
            -stats.norm(test_mean, np.sqrt(np.mean((y - mean) ** 2))).logpdf(test_y).mean()
        )
        assert row.test_mse == pytest.approx(np.mean((test_y - test_mean) ** 2))


def scaled(model, data):
    return jax.tree.map(lambda theta: np.abs(theta) * np.linspace(0, 2, theta.size).reshape(theta.shape), model.params)


@pytest.mark.parametrize("options", [{}, {"sigma": "tensor"}, {"exclude": "1.1"}, {"importance": scaled}])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
def test_pruning_by_a_row_gives_exactly_that_row(options, dtype):
    model = MODEL.replace(params=jax.tree.map(lambda a: a.astype(dtype), LAYERS))
    for row in eaic.sweep(model, DATA, [0.3, 1.0], **options):
        pruned = eaic.prune(model, row)
        score = eaic.score(pruned, DATA, h=0, exclude=options.get("exclude"))
        assert (score.log_likelihood, score.k_eff, score.eaic) == (
            row.pruned_log_likelihood,
            row.k_eff,
            row.pruned_eaic,
        )
        assert {leaf.dtype for leaf in jax.tree.leaves(pruned.params)} == {np.dtype(dtype)}


def test_prune_zeroes_what_equals_h_and_keeps_the_rest_bit_for_bit():
    params = {"a": jnp.array([0.5, -0.5, 0.75]), "b": np.array([0.5 + 1e-12, 0.5]), "c": np.array([1e-42, 0], "f")}
    model = eaic.from_function(nets.identity, params, "gaussian")
    left = eaic.prune(model, h=0.5).params
    assert (left["a"].tolist(), left["b"].tolist()) == ([0, 0, 0.75], [0.5 + 1e-12, 0])
    assert eaic.prune(model, h=0).params["c"].tobytes() == params["c"].tobytes()
    assert eaic.prune(model, h=9, include="a").params["b"].tolist() == params["b"].tolist()
    np.testing.assert_array_equal(
        oracles.pooled(eaic.prune(MODEL, r=1).params), oracles.pooled(oracles.pruned(LAYERS, oracles.sigma(LAYERS)))
    )


def test_importance_replaces_the_magnitude():
    plain = eaic.sweep(MODEL, DATA, GRID)
    doubled = eaic.sweep(
        MODEL, DATA, GRID, importance=lambda model, data: jax.tree.map(lambda a: 2 * abs(a), model.params)
    )
    np.testing.assert_array_equal(doubled.pruned_eaic, plain.pruned_eaic)
    row = eaic.sweep(MODEL, DATA, h=[0.3], importance=scaled)[0]
    expected = jax.tree.map(lambda theta, measure: theta * (measure > 0.3), LAYERS, scaled(MODEL, DATA))
    assert row.pruned_log_likelihood == pytest.approx(oracles.categorical(oracles.mlp(expected, X), Y).sum())


def test_a_weight_that_is_already_zero_has_no_importance():
    sparse = eaic.prune(MODEL, r=1)
    sweep = eaic.sweep(sparse, DATA, h=[0], importance=lambda model, data: jax.tree.map(np.ones_like, model.params))
    assert sweep.k_eff[0] == oracles.k_eff(sparse.params, 0) < sweep.k


def test_the_best_constant_is_one_per_position_however_the_batches_are_padded():
    y = np.random.default_rng(0).normal(size=(40, 3)) + np.arange(3)
    wide, weights = np.pad(y[20:], ((0, 0), (0, 2)), constant_values=np.nan), np.tile(np.arange(5) < 3, (20, 1))
    for data in (eaic.Data(y, y), eaic.Data.from_batches(lambda: [(y[:20], y[:20]), (wide, wide, weights)])):
        found = baseline_loss(Evaluator(nets.passing_through("gaussian"), data))
        assert found == pytest.approx(np.sum((y - y.mean(axis=0)) ** 2) / 2)


def cancelling():
    """Pruning one of two weights that cancel is harmful, and pruning both isn't."""
    x, y = nets.regression(slopes=(5.0,))
    params = {"w": jnp.array([5, 0.7, -0.8]), "b": jnp.array(1.0)}
    return eaic.from_function(nets.linear, params, "gaussian"), eaic.Data(x * np.array([1, 8, 7], "f"), y)


def test_safe_looks_past_a_harmful_threshold():
    model, data = cancelling()
    h = [0.1, 0.75, 0.76, 0.77, 0.78, 0.85, 0.9, 2]
    sweep = eaic.sweep(model, data, h=h)
    assert sweep.pruned_log_likelihood[1] < sweep.log_likelihood - 100
    assert (sweep.safe.h, sweep.lowest.h) == (0.9, 0.85)
    assert eaic.find_threshold(model, data, h=h) == sweep.safe


def test_with_no_safe_threshold_nothing_is_pruned():
    sweep = eaic.sweep(MODEL, DATA, [3, 50], importance=scaled, test=DATA)
    assert (sweep.safe.h, sweep.safe.k_eff) == (0, sweep.k)
    assert eaic.score(eaic.prune(MODEL, sweep.safe), DATA).log_likelihood == sweep.log_likelihood
    assert sweep.safe.test_loss == pytest.approx(-sweep.log_likelihood / 600)
    assert "prunes nothing" in repr(sweep)
    assert eaic.find_threshold(MODEL, DATA, [3, 50], importance=scaled) == sweep.safe


def test_it_says_when_lowest_is_empty_or_at_the_edge():
    empty = eaic.sweep(MODEL, eaic.Data(X[:12], Y[:12]))
    assert (empty.lowest.k_eff, empty.lowest_is_empty) == (0, True)
    assert "empty model" in repr(empty)
    edge = eaic.sweep(MODEL, DATA, [0.001, 0.01, 0.05])
    assert (edge.lowest_at_edge, edge.lowest_is_empty) == (True, False)
    assert "edge of the grid" in repr(edge)


def test_a_threshold_with_no_valid_prediction_scores_infinity():
    model = eaic.from_function(lambda p, x: x / p[0] * p[1], jnp.array([0.5, 1.0]), "gaussian")
    data = eaic.Data(X[:, 0], X[:, 1] + 2 * X[:, 0])
    sweep = eaic.sweep(model, data, h=[0.1, 0.6, 2], test=data)
    assert sweep.pruned_eaic[1:].tolist() == sweep.test_loss[1:].tolist() == [np.inf, np.inf]
    assert sweep.lowest == sweep.safe == sweep[0] == eaic.find_threshold(model, data, h=[0.1, 0.6, 2], pick="lowest")


@pytest.mark.parametrize("outlier", [1, 1e5])
def test_the_default_grid_runs_evenly_from_whole_to_empty(outlier):
    layers = nets.mlp_layers((6, 200, 4))
    layers[1][1][0] *= outlier
    sweep = eaic.sweep(MODEL.replace(params=layers), DATA, prune=False)
    assert (sweep.k_eff[0], sweep.k_eff[-1]) == (sweep.k, 0)
    assert 0.1 in sweep.r
    assert len(sweep) <= 33
    assert -np.diff(sweep.k_eff).min() < 0.07 * sweep.k


def test_the_papers_curve_takes_one_pass_and_the_pruned_curve_does_not_grow_with_the_grid():
    passes = []
    data = eaic.Data.from_batches(lambda: passes.append(1) or [(X[:100], Y[:100]), (X[100:], Y[100:])])
    passes.clear()
    sweep = eaic.sweep(MODEL, data, GRID, prune=False)
    assert len(passes) == 1
    assert (sweep.pruned_eaic, sweep.safe) == (None, None)
    assert sweep.eaic[0] == eaic.score(MODEL, data, GRID[0]).eaic
    passes.clear()
    eaic.sweep(MODEL, data, np.linspace(0, 3, 10**5))
    assert len(passes) == 3


def test_models_by_thresholds():
    models = {"a": MODEL, "b": MODEL.replace(params=nets.mlp_layers((6, 3, 4))), "c": MODEL.replace(diverged=True)}
    sweeps = eaic.sweep(models, DATA, GRID)
    assert (list(sweeps), sweeps.diverged) == (["a", "b"], ("c",))
    np.testing.assert_array_equal(
        sweeps.to_frame().loc["b", "pruned_eaic"], eaic.sweep(models["b"], DATA, GRID).pruned_eaic
    )


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "categorical", Cauchy(), Laplace()])
@pytest.mark.parametrize("with_offset", [False, True])
def test_the_best_constant_matches_a_direct_search(family, with_offset):
    rng = np.random.default_rng(0)
    classes = (3,) * (family == "categorical")
    y, w = rng.choice(3, 80, p=[0.2, 0.1, 0.7]), rng.uniform(0, 2, 80)
    options = {
        "offset": rng.normal(size=(80, *classes)) if with_offset else None,
        "trials": 2 if family == "binomial" else None,
    }
    model = nets.passing_through(family)
    evaluator = Evaluator(model, eaic.Data(np.zeros((80, *classes), "f"), y, w, **options))

    def negative(constant):
        eta = np.broadcast_to(constant if classes else constant[0], (80, *classes)) + (
            options["offset"] if with_offset else 0
        )
        spread = {"gaussian": np.sqrt(np.mean(w * (y - eta.T) ** 2) / w), "laplace": np.mean(w * abs(y - eta.T)) / w}
        return -{
            "gaussian": lambda: stats.norm.logpdf(y, eta, spread["gaussian"]),
            "laplace": lambda: stats.laplace.logpdf(y, eta, spread["laplace"]),
            "cauchy": lambda: w * stats.cauchy.logpdf(y, eta),
            "poisson": lambda: w * stats.poisson.logpmf(y, np.exp(eta)),
            "binomial": lambda: w * stats.binom.logpmf(y, 2, special.expit(eta)),
            "categorical": lambda: w * oracles.categorical(eta, y),
        }[model.family.name]().sum()

    best = optimize.minimize(
        negative, np.ones(classes or 1), method="Nelder-Mead", options={"fatol": 1e-7, "xatol": 1e-7}
    )
    assert evaluator.fit().log_likelihood(baseline_loss(evaluator)) == pytest.approx(-best.fun, abs=0.01)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    family=st.sampled_from(["categorical", "gaussian", "poisson", Cauchy()]),
    loader=st.booleans(),
    tolerance=st.sampled_from([0, 0.01, 0.2]),
)
def test_find_threshold_gives_the_sweeps_own_row(seed, family, loader, tolerance):
    rng = np.random.default_rng(seed)
    layers, x, y = nets.teacher(512, seed=seed)
    if family != "categorical":
        y = rng.poisson(np.exp(oracles.mlp(layers, x).clip(max=4)))
    model = eaic.from_function(nets.mlp, layers, family)
    data = (
        eaic.Data.from_batches(lambda: zip(np.split(x, 4), np.split(y, 4), strict=True)) if loader else eaic.Data(x, y)
    )
    options = {"r": rng.exponential(1, 12).round(1), "tolerance": tolerance, "batch_size": 64}
    sweep = eaic.sweep(model, data, **options)
    assert eaic.find_threshold(model, data, pick="safe", **options) == sweep.safe
    assert eaic.find_threshold(model, data, pick="lowest", **options) == sweep.lowest


@pytest.mark.parametrize("pick", ["safe", "lowest"])
def test_find_threshold_skips_most_of_the_work(monkeypatch, pick):
    layers, x, _ = nets.teacher(2**14, widths=(6, 64, 4))
    layers = jax.tree.map(lambda array: 5 * array, layers)  # The bound is tight when the loss is small.
    y = oracles.mlp(layers, x).argmax(axis=1)
    model, data, done = MODEL.replace(params=layers), eaic.Data(x, y), []
    original = kernels.edited_outputs
    monkeypatch.setattr(
        kernels, "edited_outputs", lambda *arguments: done.append(arguments[-1]) or original(*arguments)
    )
    eaic.sweep(model, data, np.geomspace(0.1, 5, 32), batch_size=64)
    whole = sum(done)
    done.clear()
    eaic.find_threshold(model, data, np.geomspace(0.1, 5, 32), pick=pick, batch_size=64)
    assert sum(done) < 0.4 * whole


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eaic.sweep(MODEL, DATA, r=1, h=1), "Both r and h"),
        (lambda: eaic.sweep(MODEL, DATA, h=[-1]), "negative"),
        (lambda: eaic.sweep(MODEL, DATA, np.ones((2, 2))), "one axis"),
        (lambda: eaic.sweep(MODEL, DATA, tolerance=-1), "tolerance"),
        (lambda: eaic.sweep(MODEL, DATA, prune=False, test=DATA), "needs prune=True"),
        (lambda: eaic.sweep(MODEL, DATA, [1], test=eaic.Data(X, Y + 4)), "test data.*out of range"),
        (lambda: eaic.sweep({}, DATA), "empty"),
        (lambda: eaic.sweep({"a": LAYERS}, DATA), "Model 'a'"),
        (lambda: eaic.sweep(MODEL, DATA, importance=lambda m, d: m.params[0]), "like model.params"),
        (lambda: eaic.sweep(MODEL, DATA, importance=lambda m, d: m.params), "negative"),
        (lambda: eaic.sweep(MODEL, DATA, importance=lambda m, d: jax.tree.map(np.size, m.params)), "has shape"),
        (
            lambda: eaic.sweep(MODEL, DATA, importance=lambda m, d: jax.tree.map(lambda a: a * np.nan, m.params)),
            "infinite importance",
        ),
        (lambda: eaic.find_threshold(MODEL, DATA, pick="best"), "'safe', 'lowest'"),
        (lambda: eaic.score(MODEL, DATA, [0.1, 1]), "one threshold"),
        (lambda: eaic.score(MODEL, DATA, batch_size=0), "batch_size"),
        (lambda: eaic.prune(MODEL), "needs a row"),
        (lambda: eaic.prune(MODEL, 0.1), "by name"),
        (lambda: eaic.prune(MODEL, eaic.sweep(MODEL, DATA, [1])[0], h=1), "own rule"),
        (
            lambda: eaic.prune(MODEL.replace(params=nets.mlp_layers((6, 16, 4), 5)), eaic.sweep(MODEL, DATA, [1])[0]),
            "another model",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(eaic.EAICError, match=message):
        call()
