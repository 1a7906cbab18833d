import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import eaic_jax as eaic
from tests import nets, oracles

LAYERS, X, Y = nets.teacher()
DATA = eaic.Data(X, Y)


def snapshot(net):
    leaves = jax.tree.leaves(nnx.state(net))
    return [np.array(jax.random.key_data(a) if str(a.dtype).startswith("key") else a).tolist() for a in leaves]


def test_three_adapters_give_one_score_equal_to_numpy():
    (w1, b1), (w2, b2) = LAYERS
    rng = np.random.default_rng(1)
    mean, variance, scale, shift = rng.uniform(0.5, 1.5, (4, 16)).astype("f")
    params = {
        "hidden": {"kernel": w1, "bias": b1},
        "norm": {"scale": scale, "bias": shift},
        "out": {"kernel": w2, "bias": b2},
    }
    statistics = {"norm": {"mean": mean, "var": variance}}
    net = nets.Regularized(nnx.Rngs(0))
    nnx.update(net, params, statistics)

    def function(p, x):
        x = (x @ p["hidden"]["kernel"] + p["hidden"]["bias"] - mean) / np.sqrt(variance + 1e-5)
        x = x * p["norm"]["scale"] + p["norm"]["bias"]
        return x * (x > 0) @ p["out"]["kernel"] + p["out"]["bias"]

    log_likelihood = oracles.categorical(function(params, X.astype(float)), Y).sum()
    k, k_eff = len(oracles.pooled(params)), oracles.k_eff(params, 0.1 * oracles.sigma(params))
    for model in (
        eaic.from_nnx(net, family="categorical"),
        eaic.from_linen(nets.LinenRegularized(), {"params": params, "batch_stats": statistics}, family="categorical"),
        eaic.from_function(function, params, family="categorical"),
    ):
        score = eaic.score(model, DATA)
        assert (score.n, score.k, score.df, score.k_eff) == (300, k, k, k_eff)
        assert score.log_likelihood == pytest.approx(log_likelihood, abs=1e-3)
        assert score.eaic == pytest.approx(2 * k_eff - 2 * log_likelihood, abs=2e-3)


def test_the_users_module_is_left_as_it_was_and_the_model_is_a_snapshot():
    net = nets.Regularized(nnx.Rngs(0))
    before, model = snapshot(net), eaic.from_nnx(net, "categorical")
    score = eaic.score(model, DATA)
    eaic.prune(model, eaic.sweep(model, DATA, [1.0])[0]).to_nnx().out.bias[...] += 1
    eaic.train(model, DATA, epochs=1)
    assert snapshot(net) == before
    assert (net.dropout.deterministic, net.norm.use_running_average) == (False, False)
    net.out.kernel[...] *= 0
    net(X)
    assert eaic.score(model, DATA) == score


def test_the_way_back_keeps_ties_and_values():
    model = eaic.prune(nets.transformer_model(nets.Transformer(nnx.Rngs(0))), r=0.5)
    net, (x, _, _) = model.to_nnx(), nets.padded(nets.sentences(4))
    assert net.head.embedding is net.embed.embedding
    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(net(x["tokens"], x["mask"], train=False), model.predict(x))
    module = nets.LinenRegularized()
    variables = module.init(jax.random.key(0), X)
    back = eaic.from_linen(module, variables, "categorical").to_variables()
    assert jax.tree.all(jax.tree.map(np.array_equal, back, variables))
    with pytest.raises(eaic.EAICError, match="came from from_nnx"):
        model.to_variables()


def test_a_transformer_over_a_loader_equals_each_sentence_alone():
    net, text = nets.Transformer(nnx.Rngs(0)), nets.sentences()
    with jax.default_matmul_precision("highest"):
        alone = [net(s[None], np.ones((1, len(s)), bool), train=False)[0] for s in text]
    expected = [oracles.categorical(logits, (s + 1) % 11).sum() for logits, s in zip(alone, text, strict=True)]
    model = nets.transformer_model(net)
    for data in (nets.sentence_loader(), eaic.Data(*nets.padded(text))):
        score = eaic.score(model, data)
        assert score.n == sum(map(len, text))
        assert score.k == 11 * 8 + 4 * (8 * 8 + 8) + 2 * 8
        np.testing.assert_allclose(score.pointwise, expected, rtol=1e-5)
    sweep = eaic.sweep(model, nets.sentence_loader(), [0.05, 0.5])
    assert eaic.score(eaic.prune(model, sweep[1]), data).log_likelihood == pytest.approx(sweep.pruned_log_likelihood[1])


def test_a_linen_call_reaches_other_methods_and_unhashable_fields():
    class Two(linen.Module):
        widths: list

        def setup(self):
            self.layer = linen.Dense(self.widths[0])

        def logits(self, x, factor):
            return self.layer(x) * factor

    module = Two([4])
    variables = module.init(jax.random.key(0), X, 1.0, method="logits")
    model = eaic.from_linen(module, variables, "categorical", call=lambda net, x, train: net.logits(x, 2.0))
    layer = variables["params"]["layer"]
    expected = oracles.categorical(2 * oracles.mlp([(layer["kernel"], layer["bias"])], X), Y).sum()
    assert eaic.score(model, DATA).log_likelihood == pytest.approx(expected, abs=1e-3)


def test_a_function_may_hold_integers_and_other_objects():
    params = {"w": jnp.array([1.0, 2.0]), "columns": np.array([3, 0]), "link": jnp.tanh, "power": 2}
    model = eaic.from_function(lambda p, x: p["link"](x[:, p["columns"]] @ p["w"]) ** p["power"], params, "gaussian")
    score = eaic.score(model, eaic.Data(X, X[:, 1]))
    assert score.k == 3
    assert score.log_likelihood == pytest.approx(oracles.gaussian(np.tanh(X[:, 3] + 2.0 * X[:, 0]) ** 2, X[:, 1]))


def test_dropout_that_stays_on_is_refused():
    net = nets.Transformer(nnx.Rngs(0))
    stuck = eaic.from_nnx(net, "categorical", call=lambda net, x, train: net(x["tokens"], x["mask"], train=True))
    with pytest.raises(eaic.EAICError, match="changes with the random key"):
        eaic.score(stuck, nets.sentence_loader())


def test_batch_statistics_are_refused_unless_the_batch_is_all_the_data():
    module = nets.LinenRegularized(rate=0.0)
    model = eaic.from_linen(module, module.init(jax.random.key(0), X), "categorical", call=lambda net, x, train: net(x))
    with pytest.raises(eaic.EAICError, match="other rows of its batch"):
        eaic.score(model, DATA)
    centred = eaic.from_function(lambda p, x: p * (x - x.mean()), jnp.ones(()), "gaussian")
    score = eaic.score(centred, eaic.Data(X[:, 0], X[:, 1]), batch_size=1000)
    assert score.log_likelihood == pytest.approx(oracles.gaussian(X[:, 0] - X[:, 0].mean(), X[:, 1]))


def test_models_survive_pickling():
    for model in (
        eaic.from_function(nets.mlp, LAYERS, "categorical"),
        eaic.from_nnx(nets.Regularized(nnx.Rngs(0)), "categorical"),
    ):
        assert eaic.score(pickle.loads(pickle.dumps(model)), DATA) == eaic.score(model, DATA)


SCALE = {"by": 1.0}


def test_a_model_made_after_a_setting_changed_is_compiled_anew(monkeypatch):
    class Scaler:
        def __call__(self, p, x):
            return p * x * self.by

    scaler, data = Scaler(), eaic.Data(X[:, 0], X[:, 1])
    functions = [lambda p, x: p * x * SCALE["by"], lambda p, x: p * x * by, scaler]
    for by in (1.0, 2.0):
        monkeypatch.setitem(SCALE, "by", by)
        scaler.by = by
        for function in functions:
            score = eaic.score(eaic.from_function(function, jnp.ones(()), "gaussian"), data)
            assert score.log_likelihood == pytest.approx(oracles.gaussian(by * X[:, 0], X[:, 1]))


def test_a_linen_module_may_sow_and_a_family_may_be_replaced_by_name():
    class Sowing(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.sow("extra", "mean", x.mean())
            return linen.Dense(1)(x)

    model = eaic.from_linen(Sowing(), Sowing().init(jax.random.key(0), X), "gaussian").replace(family="poisson")
    (trained,) = eaic.train(model, DATA, epochs=3).values()
    assert eaic.score(trained, DATA).family == "poisson"
    assert eaic.score(trained, DATA).aic < eaic.score(model, DATA).aic


def test_models_of_one_architecture_share_programs(compilations):
    first, second = (eaic.from_nnx(nets.Regularized(nnx.Rngs(seed)), "categorical") for seed in (0, 1))
    eaic.sweep(first, DATA, [0.1, 0.5])
    compilations.clear()
    eaic.sweep(second, DATA, [0.2, 0.3, 0.9])
    eaic.score(second, DATA, r=0.7)
    assert not compilations


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eaic.from_nnx(nets.LinenRegularized(), "gaussian"), "needs an nnx.Module"),
        (lambda: eaic.from_nnx(nnx.Dropout(0.1), "gaussian"), "no floating-point parameters"),
        (lambda: eaic.from_linen(nets.LinenRegularized(), {"out": {}}, "gaussian"), "no 'params'"),
        (lambda: eaic.from_function(nets.mlp, {}, "gaussian"), "empty"),
        (lambda: eaic.from_function(LAYERS, nets.mlp, "gaussian"), "must be a function"),
        (lambda: eaic.from_function(nets.mlp, LAYERS, "gausian"), "'gaussian'"),
        (lambda: eaic.from_function(nets.mlp, LAYERS, eaic.Family()), "Define log_density"),
        (lambda: eaic.score(nets.Regularized(nnx.Rngs(0)), DATA), "from_nnx"),
        (lambda: eaic.score(eaic.from_function(nets.mlp, LAYERS, "categorical"), (X, Y)), r"eaic.Data\(x, y\)"),
        (lambda: eaic.score(eaic.from_function(nets.mlp, LAYERS[1:], "categorical"), DATA), "batch of x = float32"),
        (lambda: eaic.score(eaic.from_function(lambda p, x: (x, x), LAYERS, "gaussian"), DATA), "returned a tuple"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(eaic.EAICError, match=message):
        make()
