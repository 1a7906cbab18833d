import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

import eaic_jax as eaic
from tests import nets, oracles
from tests.test_likelihood import Cauchy


def test_a_classifier_against_its_explicit_jacobian():
    layers, x, y = nets.teacher(200)
    weights = np.random.default_rng(0).uniform(0, 2, 200) * (np.arange(200) % 9 > 0)
    flat, unflatten = jax.flatten_util.ravel_pytree(layers)
    jacobian = np.asarray(jax.jacfwd(lambda theta: nets.mlp(unflatten(theta), x))(flat), float)
    shares = special.softmax(oracles.mlp(layers, x), axis=1)[:, :, None]
    variances = (shares * jacobian**2).sum(1) - (shares * jacobian).sum(1) ** 2
    expected = np.abs(flat) * np.sqrt(weights @ variances / (weights > 0).sum())
    data = eaic.Data(np.where(weights[:, None] > 0, x, np.nan), y, weights)
    for probes, within in ((16, 0.5), (2000, 0.08)):
        found = oracles.pooled(eaic.saliency(eaic.from_function(nets.mlp, layers, "categorical"), data, probes=probes))
        assert np.quantile(np.abs(found / expected - 1), 0.95) < within


@pytest.mark.parametrize(
    ("family", "information"),
    [
        ("gaussian", lambda y, eta: np.ones_like(eta)),
        ("poisson", lambda y, eta: np.exp(eta)),
        ("gamma", lambda y, eta: np.ones_like(eta)),
        (
            eaic.make_family("binomial", "probit"),
            lambda y, e: stats.norm.pdf(e) ** 2 / (stats.norm.cdf(e) * stats.norm.sf(e)),
        ),
        (Cauchy(), lambda y, eta: (2 * (y - eta) / (1 + (y - eta) ** 2)) ** 2),
    ],
)
def test_one_output_and_a_probe_for_each_row_is_exact(family, information):
    x, y, w = nets.regression(50)[0].astype(float), np.ones(50), np.linspace(-0.3, 0.2, 6)
    found = eaic.saliency(eaic.from_function(nets.linear, {"w": w, "b": 0.5}, family), eaic.Data(x, y), probes=50)
    assert found["w"] == pytest.approx(np.abs(w) * np.sqrt(information(y, x @ w + 0.5) @ x**2 / 50), rel=1e-10)


def test_pruning_by_saliency_ignores_how_layers_are_scaled():
    layers, x, y = nets.teacher(600)
    (kernel, bias), (last, last_bias) = layers
    scales = 2.0 ** np.arange(-8, 8, dtype="f")
    rescaled, data = [(kernel * scales, bias * scales), (last / scales[:, None], last_bias)], eaic.Data(x, y)
    models = [eaic.from_function(nets.mlp, each, "categorical") for each in (layers, rescaled)]
    first, second = (eaic.sweep(model, data, importance=eaic.saliency) for model in models)
    assert first.k_eff.tolist() == second.k_eff.tolist()
    assert first.pruned_log_likelihood == pytest.approx(second.pruned_log_likelihood, rel=1e-5)
    assert second.safe.k_eff < eaic.sweep(models[1], data).safe.k_eff
    assert eaic.find_threshold(models[1], data, r=second.r, importance=eaic.saliency) == second.safe


def test_every_layer_of_a_transformer_on_a_loader():
    model = nets.transformer_model(nets.Transformer(nnx.Rngs(0)))
    model = model.replace(params=jax.tree.map(lambda leaf: leaf + 0.1, model.params))
    found = dict(eaic.parameters(eaic.saliency(model, nets.sentence_loader(), probes=8)))
    unfelt = {name for name, values in found.items() if values.max() < 1e-6}
    assert unfelt == {"attention.key.bias"}  # It shifts all of a softmax's inputs alike.


def test_a_curvature_that_is_not_finite():
    model = eaic.from_function(lambda p, x: jnp.sqrt(p["w"]) * x, {"w": jnp.zeros(())}, "gaussian")
    with pytest.raises(eaic.EAICError, match="NaN or infinite for 'w'"):
        eaic.saliency(model, eaic.Data(np.ones(4), np.ones(4)), probes=1)
