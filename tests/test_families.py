"""The families whose dispersion has no closed form, as networks use them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import eaic_jax as eaic
from eaic_jax.likelihood import series
from tests import nets


def tweedie(y, mean, phi, power):
    """By summing a Poisson number of gamma amounts."""
    rate, shape, scale = (
        mean ** (2 - power) / (phi * (2 - power)),
        (2 - power) / (power - 1),
        phi * (power - 1) * mean ** (power - 1),
    )
    j = np.arange(1, 30 + 3 * int(np.max(y ** (2 - power) / (phi * (2 - power)))) + 120)[:, None]
    terms = stats.poisson.logpmf(j, rate) + stats.gamma.logpdf(np.where(y > 0, y, 1), j * shape, scale=scale)
    return np.where(y > 0, special.logsumexp(terms, axis=0), -rate)


DENSITIES = {
    "gamma": lambda y, mean, phi, w: stats.gamma.logpdf(y, w / phi, scale=mean * phi / w),
    "inverse_gaussian": lambda y, mean, phi, w: stats.invgauss.logpdf(y, mean * phi / w, scale=w / phi),
    "tweedie": lambda y, mean, phi, w: tweedie(y, mean, phi / w, 1.5),
    "negative_binomial": lambda y, mean, phi, w: w * stats.nbinom.logpmf(y, 1 / phi, 1 / (1 + phi * mean)),
}


def sample(name, shape, rng):
    eta = rng.normal(0.5, 0.5, shape).astype("f")
    mean = np.exp(eta.astype(float)) * rng.gamma(2, 0.5, shape)
    counts = rng.poisson(mean)
    return eta, {"negative_binomial": counts, "tweedie": counts * rng.gamma(3, 1 / 3, shape)}.get(name, mean)


@pytest.mark.parametrize("shape", [(50,), (2500, 3)])
@pytest.mark.parametrize("name", DENSITIES)
def test_a_network_is_scored_at_the_best_dispersion(name, shape):
    rng = np.random.default_rng(0)
    (eta, y), w = sample(name, shape, rng), rng.uniform(0.5, 2, shape) * (rng.random(shape) > 0.1)
    live, model = w > 0, nets.passing_through(name)

    def terms(t):
        return DENSITIES[name](y[live], np.exp(eta[live].astype(float)), np.exp(t), w[live])

    best = optimize.minimize_scalar(lambda t: -terms(t).sum(), bounds=(-2, 2), options={"xatol": 1e-7})
    score = eaic.score(model, eaic.Data(eta, np.where(live, y, -1), w), batch_size=700)
    assert (score.k, score.dispersion) == (2, pytest.approx(np.exp(best.x), rel=1e-5))
    assert score.log_likelihood == pytest.approx(-best.fun, rel=0, abs=1e-7)
    by_row = np.bincount(np.nonzero(live)[0], terms(np.log(score.dispersion)))
    assert score.pointwise == pytest.approx(by_row[np.unique(np.nonzero(live)[0])], abs=1e-10)
    traced = jax.jit(lambda given: eaic.ops.log_likelihood(model, eta, y, w, dispersion=given))
    assert np.asarray(traced(None))[live] == pytest.approx(terms(best.x), abs=2e-3)
    assert np.asarray(traced(0.7))[live] == pytest.approx(terms(np.log(0.7)), abs=2e-4)


@settings(max_examples=60)
@given(st.sampled_from([1.01, 1.2, 1.5, 1.9, 1.99]), st.floats(-4, 3.5))
def test_the_tweedie_series(power, log_terms):
    precision = 10**log_terms * (2 - power)
    with jax.enable_x64(True):
        found = float(series.saturated_tweedie(jnp.asarray(precision), power))
    assert found == pytest.approx(tweedie(np.ones(1), 1, 1 / precision, power)[0], rel=1e-11, abs=1e-9)


@given(st.floats(-8, 3))
def test_stirlings_error(power):
    x = 10**power
    with jax.enable_x64(True):
        found = float(series.stirling_error(jnp.asarray(x)))
    assert found == pytest.approx(special.gammaln(x + 1) - (x + 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2, abs=1e-11)


@pytest.mark.parametrize("name", [*DENSITIES, eaic.make_family("binomial", link="probit")])
def test_training_reaches_the_glm(name):
    rng = np.random.default_rng(1)
    eta, y = sample(name, (200,), rng)
    x, y = eta[:, None] - 0.5, y if isinstance(name, str) else (y > 1.5) * 1.0

    def make(_):
        return eaic.from_function(nets.linear, {"w": jnp.zeros(1), "b": jnp.zeros(())}, name)

    optimizer, data = optax.adam(optax.cosine_decay_schedule(0.1, 200)), eaic.Data(x, y)
    (model,) = eaic.train(make, data, optimizer=optimizer, epochs=200, batch_size=200).values()
    ranking = eaic.compare({"network": model, "glm": eaic.glm(x, y, name)}, data, by="aic")
    assert ranking.to_frame()["difference"].max() < 1e-3
    assert "weight" not in ranking.to_frame()
