import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import eaic_jax as eaic
from eaic_jax.fitting import groups, members, steps
from tests import nets, oracles

_, X, Y = nets.teacher(500)
DATA = eaic.Data(X, Y)
LINEAR_X, LINEAR_Y = nets.regression(130)
LINEAR = eaic.Data(LINEAR_X, LINEAR_Y)
ON_CPU = jax.default_backend() == "cpu"


def make_nnx(key, rate=0.3):
    return eaic.from_nnx(nets.Regularized(nnx.Rngs(key), rate), "categorical")


def make_linen(key, rate=0.3):
    module = nets.LinenRegularized(rate)
    return eaic.from_linen(module, module.init(key, X[:1]), "categorical")


def only(population):
    (model,) = population.values()
    return model


@pytest.fixture(scope="module")
def population():
    return eaic.train(
        make_nnx, DATA, optimizer=optax.adam(0.02), penalties=[None, eaic.L1(0.02)], seeds=[3, 4], epochs=10
    )


def test_a_population_is_a_read_only_mapping_with_a_history(population):
    assert list(population) == ["no penalty, seed 3", "no penalty, seed 4", "L1(0.02), seed 3", "L1(0.02), seed 4"]
    with pytest.raises(TypeError):
        population["new"] = None
    for name, model in population.items():
        history = population.history.loc[name]
        assert history["epoch"].tolist() == list(range(1, 11))
        assert history["loss"].iloc[-1] < 0.8 * history["loss"].iloc[0]
        assert history["k_eff"].iloc[-1] == oracles.k_eff(model.params, 0.1 * oracles.sigma(model.params))
        assert (np.mean(model.params["out"]["kernel"] == 0) > 0.1) == (model.penalty == eaic.L1(0.02))


def test_a_seed_gives_the_same_model_alone(population):
    alone = only(eaic.train(make_nnx, DATA, optimizer=optax.adam(0.02), penalties=eaic.L1(0.02), seeds=[4], epochs=10))
    found, expected = (oracles.pooled(model.params) for model in (alone, population["L1(0.02), seed 4"]))
    if ON_CPU:
        np.testing.assert_array_equal(found, expected)
    assert (
        np.abs(found - expected).mean()
        < 0.01
        < np.abs(found - oracles.pooled(population["L1(0.02), seed 3"].params)).mean()
    )


@pytest.mark.parametrize("loader", [False, True])
def test_stacked_members_match_single_ones(loader):
    data = eaic.Data.from_batches(lambda: zip(np.split(X, 4), np.split(Y, 4), strict=True)) if loader else DATA
    options = {"optimizer": optax.sgd(0.1), "penalties": [eaic.L2(0.01), eaic.L2(0.1)], "seeds": range(3), "epochs": 2}
    with jax.default_matmul_precision("highest"):
        single, stacked = (eaic.train(make_nnx, data, group_size=size, **options) for size in (1, 4))
    for name in single:
        a, b = ((each[name].params, each[name].state["variables"]) for each in (single, stacked))
        np.testing.assert_allclose(oracles.pooled(a), oracles.pooled(b), atol=1e-5)


@pytest.mark.parametrize("make", [make_nnx, make_linen])
def test_batch_norm_learns_and_dropout_is_fresh_at_each_step(make):
    frozen = {"optimizer": optax.sgd(0.0), "epochs": 80, "batch_size": 500}
    noisy = eaic.train(make, DATA, **frozen)
    assert noisy.history["loss"].std() > 1e-3
    assert eaic.train(lambda key: make(key, 0.0), DATA, **frozen).history["loss"].std() < 1e-5
    model = only(noisy)
    hidden = oracles.mlp([(model.params["hidden"]["kernel"], model.params["hidden"]["bias"])], X)
    statistics = model.state.get("variables", model.state.get("batch_stats"))["norm"]
    np.testing.assert_allclose([statistics["mean"], statistics["var"]], [hidden.mean(0), hidden.var(0)], atol=3e-3)


@pytest.mark.parametrize("form", ["memory", "loader"])
def test_uneven_batches_weights_and_offsets_give_the_stated_objective(form):
    rng = np.random.default_rng(0)
    w, offset = rng.uniform(0.5, 2, 130) * (np.arange(130) > 8), rng.normal(size=130)
    x = np.where(w[:, None] > 0, LINEAR_X, np.nan)
    parts = [eaic.Data(x[rows], LINEAR_Y[rows], w[rows], offset[rows]) for rows in (slice(120), slice(120, None))]
    data = eaic.Data(x, LINEAR_Y, w, offset) if form == "memory" else eaic.Data.from_batches(lambda: parts)
    options = {"batch_size": 120} if form == "memory" else {}
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.1, 600))
    trained = eaic.train(nets.make_linear, data, optimizer=optimizer, penalties=eaic.L2(0.5), epochs=300, **options)
    design = np.c_[LINEAR_X, np.ones(130)]
    exact = np.linalg.solve(
        design.T * w @ design / 121 + np.diag([0.5] * 6 + [0]), design.T * w @ (LINEAR_Y - offset) / 121
    )
    params = only(trained).params
    np.testing.assert_allclose([*params["w"], params["b"]], exact, atol=5e-3)
    assert trained.history["loss"].iloc[-1] == pytest.approx(
        w @ (LINEAR_Y - offset - design @ exact) ** 2 / 242, rel=5e-3
    )


def test_a_loader_in_runs_or_a_convolution_step_by_step_equals_a_plain_loop():
    x, y = np.tile(LINEAR_X, (2, 1))[:111], np.tile(LINEAR_Y, 2)[:111]
    loader = eaic.Data.from_batches(lambda: zip(np.split(x, 37), np.split(y, 37), strict=True))
    start = nets.make_linear(jax.random.key(0))
    theta = np.array([*start.params["w"].tolist(), 0.0])
    for design, response in zip(np.split(np.c_[x, np.ones(111)], 37), np.split(y, 37), strict=True):
        theta -= 0.05 * design.T @ (design @ theta - response) / 3

    def convolved(params, x):
        return jax.lax.conv(x[:, None], params["w"][None, None], (1,), "VALID")[:, 0, 0] + params["b"]

    models = start, eaic.from_function(convolved, start.params, "gaussian")
    options = {"optimizer": optax.sgd(0.05), "epochs": 1}
    for model in models:
        params = only(eaic.train(model, loader, **options)).params
        np.testing.assert_allclose([*params["w"], params["b"]], theta, atol=1e-5 if ON_CPU else 1e-2)
    first, second = (oracles.pooled(only(eaic.train(m, LINEAR, batch_size=9, **options)).params) for m in models)
    np.testing.assert_allclose(first, second, atol=1e-5 if ON_CPU else 1e-2)


def test_padded_positions_may_hold_nan():
    x, y, weights = LINEAR_X.reshape(26, 5, 6).copy(), LINEAR_Y.reshape(26, 5), np.tile(np.arange(5) < 4, (26, 1))
    clean = only(eaic.train(nets.make_linear, eaic.Data(x, y, weights), epochs=2))
    x[:, 4] = np.nan
    holed = only(eaic.train(nets.make_linear, eaic.Data(x, y, weights), epochs=2))
    np.testing.assert_array_equal(holed.params["w"], clean.params["w"])


def test_a_transformer_learns_from_padded_batches_and_stays_tied(compilations):
    def make(key):  # With a fresh closure for each seed.
        return nets.transformer_model(nets.Transformer(nnx.Rngs(key)))

    data, optimizer = nets.sentence_loader(12), optax.adam(0.03)
    models = eaic.train(make, data, optimizer=optimizer, epochs=60, seeds=[0])
    assert eaic.score(only(models), data).log_likelihood / data.n > -0.3
    net = only(models).to_nnx()
    assert net.head.embedding is net.embed.embedding
    compilations.clear()
    eaic.train(make, data, optimizer=optimizer, epochs=1, seeds=range(4), group_size=1)
    assert len(compilations) <= 7  # Those of one seed, with two that move its random keys.


def test_models_that_differ_only_inside_their_closures_are_not_merged():
    factors = iter([1.0, 2.0])

    def make(key):
        factor = next(factors)
        return eaic.from_function(lambda p, x: factor * x[:, 0] * p, jnp.zeros(()), "gaussian")

    first, second = eaic.train(make, LINEAR, optimizer=optax.sgd(0.2), seeds=[0, 1], epochs=60, batch_size=130).values()
    assert float(first.params) == pytest.approx(2 * float(second.params), rel=1e-3)


def test_new_strengths_and_equal_optimizers_do_not_recompile_but_new_rates_apply(compilations):
    def run(rate, strength):
        return only(
            eaic.train(nets.make_linear, LINEAR, optimizer=optax.adam(rate), penalties=eaic.L1(strength), epochs=1)
        )

    slow = run(1e-4, 0.1)
    compilations.clear()
    run(1e-4, 0.2)
    assert not compilations
    assert float(run(1e-2, 0.1).params["b"]) == pytest.approx(100 * float(slow.params["b"]), rel=0.05)


@pytest.mark.parametrize("group_size", [1, 3])
def test_a_member_that_diverges_is_flagged_and_never_wins(group_size):
    penalties = {"fine": eaic.L2(0.01), "overflows": eaic.L2(1e4), "explodes": eaic.L2(21.0)}
    options = {"optimizer": optax.sgd(0.1), "epochs": 30, "group_size": group_size}
    models = eaic.train(nets.make_linear, LINEAR, penalties=penalties, **options)
    assert models.diverged == ("overflows, seed 0", "explodes, seed 0")
    assert np.isfinite(models["explodes, seed 0"].params["w"]).all()
    assert len(models.history.loc["fine, seed 0"]) == 30
    assert eaic.compare(models, LINEAR).best == "fine, seed 0"
    assert list(eaic.sweep(models, LINEAR, [0.1])) == ["fine, seed 0"]
    with pytest.raises(eaic.EAICError, match="diverged"):
        eaic.score(models["explodes, seed 0"], LINEAR)


@pytest.mark.parametrize("dtype", [np.float64, jnp.bfloat16])
def test_parameters_keep_their_type(dtype):
    start = eaic.from_function(nets.linear, {"w": np.zeros(6, dtype), "b": np.zeros((), dtype)}, "gaussian")
    params = only(eaic.train(start, LINEAR, optimizer=optax.sgd(0.2), penalties=eaic.L1(0.1), epochs=30)).params
    assert params["w"].dtype == dtype
    assert (float(params["w"][0]), params["w"][5]) == (pytest.approx(1.9, abs=0.15), 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.05),
        optax.MultiSteps(optax.lion(0.05), 2),
        optax.inject_hyperparams(optax.rmsprop)(learning_rate=0.02),
        optax.chain(optax.adamw(0.05), optax.contrib.reduce_on_plateau()),
        optax.partition({"a": optax.adam(0.05), "b": optax.sgd(0.1)}, {"w": "a", "b": "b"}),
        optax.lbfgs(),
    ],
)
def test_any_optimizer(optimizer):
    trained = eaic.train(
        nets.make_linear, LINEAR, optimizer=optimizer, penalties=eaic.L1(0.05), epochs=150, batch_size=130
    )
    assert trained.history["loss"].iloc[-1] < 0.25 * trained.history["loss"].iloc[0]


def test_groups_are_sized_to_the_memory():
    entry = members.make_entries(make_nnx, None, [0])["no penalty, seed 0"]
    recipe = steps.Recipe(entry.model.forward, entry.model.family, optax.adam(1e-3))
    batch = DATA.in_memory.take(slice(128))
    compiled = steps.step.lower(recipe, steps.start(recipe, False, entry.member()), batch, 1.0).compile()
    needs = compiled.memory_analysis().temp_size_in_bytes + compiled.memory_analysis().argument_size_in_bytes
    assert 10**8 / needs / 4 < groups.most_that_fit(recipe, entry.member(), batch, 10**8, 10**6) <= 10**8 / needs
    assert groups.most_that_fit(recipe, entry.member(), batch, 1, 9) == 1
    assert [len(group) for group in groups.split_evenly(range(10), 4)] == [4, 4, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_model": lambda key: nets.Regularized(nnx.Rngs(key))}, "from_nnx"),
        ({"make_model": nets.Regularized(nnx.Rngs(0))}, "make_model must be"),
        ({"data": eaic.Data(X, Y + 1)}, "out of range"),
        ({"data": eaic.Data(np.where(np.arange(500)[:, None] == 7, np.nan, X), Y)}, r"x\[7, 0\] is nan"),
        ({"data": eaic.Data.from_batches(lambda: [(X, Y)]), "batch_size": 9}, "as they come"),
        ({"optimizer": optax.adam}, "Optax optimizer"),
        ({"penalties": [1e-3]}, "eaic.L1"),
        ({"penalties": []}, "empty"),
        ({"penalties": [eaic.L1(1), eaic.L1(1.0)]}, r"L1\(1\) twice"),
        ({"penalties": eaic.L1(1, include="kernal")}, "matches no parameter"),
        ({"seeds": 3}, r"range\(3\)"),
        ({"seeds": [0, 0]}, "twice"),
        ({"seeds": [-1]}, "at least 0"),
        ({"seeds": range(10**12)}, "at most"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 0.5}, "batch_size"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.train(**{"make_model": make_nnx, "data": DATA, "epochs": 1} | options)
