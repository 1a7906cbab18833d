import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import eaic_jax as eaic
from tests import nets, oracles

rng = np.random.default_rng(0)
TREE = {"a": jnp.asarray(rng.normal(size=(20, 9)), jnp.bfloat16), "b": jnp.asarray(np.array([0.1, 1e-42, 0, -3], "f"))}


@pytest.mark.parametrize("h", [0, 0.1, 1e-43, rng.exponential(size=(5, 6))])
def test_k_eff_is_exact_for_concrete_and_traced_thresholds(h):
    np.testing.assert_array_equal(jax.jit(lambda tree: eaic.ops.k_eff(tree, h))(TREE), oracles.k_eff(TREE, h))
    single = np.asarray(h, np.float32)
    np.testing.assert_array_equal(jax.jit(eaic.ops.k_eff)(TREE, single), oracles.k_eff(TREE, single))


def test_a_traced_float64_threshold_is_rounded_down():
    with jax.enable_x64(True):
        assert jax.jit(eaic.ops.k_eff)(TREE["b"], np.array([0.1, float(np.float32(0.1))])).tolist() == [2, 1]


def test_under_vmap_and_scan():
    stacked = jnp.asarray(rng.normal(size=(3, 50)), jnp.float32)
    expected = [oracles.k_eff(row, 0.5 * oracles.sigma(row)) for row in stacked]

    def one(row):
        return eaic.ops.k_eff(row, 0.5 * eaic.ops.sigma(row))

    assert jax.vmap(one)(stacked).tolist() == jax.lax.map(one, stacked).tolist() == expected


def test_k_eff_refuses_what_it_cannot_count():
    with pytest.raises(eaic.EAICError, match="overflow int32"):
        jax.eval_shape(eaic.ops.k_eff, [jax.ShapeDtypeStruct((2**30,), np.float32)] * 2, 0.1)
    with pytest.raises(eaic.EAICError, match="float64"):
        eaic.ops.k_eff(np.ones(3), 0.1)
    with pytest.raises(eaic.EAICError, match="negative"):
        eaic.ops.k_eff(TREE, -1)


def test_log_likelihood_over_stacked_models_with_its_gradient():
    x, y = nets.regression(20)
    models = [nets.make_linear(jax.random.key(seed)) for seed in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    found = jax.vmap(lambda model: eaic.ops.log_likelihood(model, x, y, dispersion=4.0))(stacked)
    means = [nets.linear(jax.device_get(model.params), x) for model in models]
    np.testing.assert_allclose(found, [stats.norm(mean, 2).logpdf(y) for mean in means], rtol=1e-5)
    weights = np.arange(20) > 0
    masked = np.where(weights, y, np.nan)
    gradient = jax.grad(lambda m: eaic.ops.log_likelihood(m, x, masked, weights, dispersion=4.0).sum())(models[0])
    np.testing.assert_allclose(gradient.params["w"], x[1:].T @ (y - means[0])[1:] / 4, rtol=1e-4, atol=1e-5)


def test_a_label_out_of_range_is_not_a_number():
    found = eaic.ops.log_likelihood(nets.passing_through("categorical"), np.zeros((3, 2)), np.array([0, 2, -1]))
    np.testing.assert_allclose(found, [-np.log(2), np.nan, np.nan], rtol=1e-6)
