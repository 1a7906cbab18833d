import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import eaic_jax as eaic
from tests import nets, oracles
from tests.nets import passing_through


class Cauchy(eaic.Family):
    def log_density(self, y, eta):
        return -jnp.log(jnp.pi * (1 + (y - eta) ** 2))


class Laplace(eaic.Family):
    bounded, dispersion_power = True, 1

    def loss(self, y, eta):
        return jnp.abs(y - eta)

    def constant(self, y):
        return jnp.full_like(y, -math.log(2))


def case(name, rng, shape):
    """A model's output, data for it with weights and an offset, and SciPy's log-likelihood of each element."""
    output, offset = rng.normal(size=(2, *shape, *[3] * (name == "categorical"))).astype("f")
    eta = output.astype(float) + offset
    w = rng.uniform(0.2, 3, shape) * (rng.random(shape) > 0.2)
    w.flat[0] = 1
    live, safe_w, trials = w > 0, np.where(w > 0, w, 1), None
    if name in ("gaussian", "laplace", "cauchy"):
        y = rng.normal(size=shape)
        terms = {
            "gaussian": stats.norm(eta, np.sqrt(np.sum(w * (y - eta) ** 2) / live.sum() / safe_w)).logpdf(y),
            "laplace": stats.laplace(eta, np.sum(w * np.abs(y - eta)) / live.sum() / safe_w).logpdf(y),
            "cauchy": w * stats.cauchy(eta).logpdf(y),
        }[name]
    elif name == "binomial":
        trials = rng.integers(1, 9, shape)
        y = rng.binomial(trials, 0.4)
        terms = w * stats.binom.logpmf(y, trials, special.expit(eta))
    elif name == "poisson":
        y = rng.poisson(rng.choice([1, 45, 80], shape))
        terms = w * stats.poisson.logpmf(y, np.exp(eta))
    else:
        y = rng.integers(0, 3, shape)
        terms = w * oracles.categorical(eta, y)
    arguments = {"y": np.where(live, y, -100), "weights": w, "offset": offset, "trials": trials}
    return ({"laplace": Laplace(), "cauchy": Cauchy()}.get(name, name), output, arguments, np.where(live, terms, 0))


FAMILIES = ["gaussian", "binomial", "poisson", "categorical", "laplace", "cauchy"]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32), shape=st.sampled_from([(40,), (7, 7)]))
def test_families_match_scipy(name, seed, shape):
    family, x, arguments, terms = case(name, np.random.default_rng(seed), shape)
    model = passing_through(family)
    score = eaic.score(model, eaic.Data(x, **arguments))
    live = arguments["weights"] > 0
    assert score.n == live.sum()
    assert score.k == score.k_eff == 1 + (name in ("gaussian", "laplace"))
    assert score.log_likelihood == pytest.approx(terms.sum(), rel=1e-11)
    by_row = terms.reshape(len(x), -1).sum(1)[live.reshape(len(x), -1).any(1)]
    np.testing.assert_allclose(score.pointwise, by_row, rtol=1e-9)
    np.testing.assert_allclose(jax.jit(eaic.ops.log_likelihood)(model, x, **arguments), terms, rtol=2e-4, atol=2e-4)


def test_criteria_follow_their_formulas():
    x, y = nets.regression(30)
    params = {"w": np.array([2, -1, 0.5, 0.01, 0, 0]), "b": np.array(1.0)}
    model, log_likelihood = (
        eaic.from_function(nets.linear, params, "gaussian"),
        oracles.gaussian(nets.linear(params, x), y),
    )
    score = eaic.score(model, eaic.Data(x, y))
    assert (score.k, score.k_eff) == (8, 5)
    expected = np.array([16, 16 + 2 * 8 * 9 / 21, 8 * np.log(30), 10]) - 2 * log_likelihood
    assert [score.aic, score.aicc, score.bic, score.eaic] == pytest.approx(expected, rel=1e-12)
    assert eaic.score(model, eaic.Data(x[:9], y[:9])).aicc is None
    assert eaic.score(model, eaic.Data(x[:10], y[:10])).aicc is not None
    assert eaic.score(model, eaic.Data(x, y), h=0.75, exclude="b").k_eff == 3


@pytest.mark.parametrize("batch_size", [None, 777, 10**6])
def test_a_million_terms_sum_as_in_float64(batch_size):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(0, 3, (10**6, 3)).astype("f"), rng.integers(0, 3, 10**6)
    score = eaic.score(passing_through("categorical"), eaic.Data(logits, y), batch_size=batch_size)
    assert score.log_likelihood == pytest.approx(math.fsum(oracles.categorical(logits, y)), abs=1e-5)


def test_huge_counts_large_responses_and_bfloat16_logits_keep_their_digits():
    rng = np.random.default_rng(0)
    eta = rng.uniform(13, 14, 50).astype("f")
    y = rng.poisson(np.exp(eta.astype(float)))
    expected = stats.poisson.logpmf(y, np.exp(eta.astype(float))).sum()
    assert eaic.score(passing_through("poisson"), eaic.Data(eta, y)).log_likelihood == pytest.approx(expected, abs=1e-6)

    x, y = 1e9 + rng.normal(size=(2, 50))
    double = eaic.from_function(nets.identity, {"w": np.ones(())}, "gaussian")
    assert eaic.score(double, eaic.Data(x, y)).log_likelihood == pytest.approx(oracles.gaussian(x, y), abs=1e-9)
    assert not jax.config.jax_enable_x64

    logits, y = rng.normal(0, 5, (50, 9)).astype(jnp.bfloat16), rng.integers(0, 9, 50)
    half = eaic.from_function(nets.identity, {"w": jnp.ones((), jnp.bfloat16)}, "categorical")
    assert eaic.score(half, eaic.Data(logits, y)).log_likelihood == pytest.approx(oracles.categorical(logits, y).sum())


def test_a_users_model_keeps_its_own_types():
    seen = set()

    def apply(params, x):
        seen.add((x.dtype, jnp.zeros(1).dtype))
        return x * params

    eaic.sweep(eaic.from_function(apply, jnp.ones(()), "gaussian"), eaic.Data(np.arange(9.0), np.ones(9)), h=[0, 2])
    assert seen == {(np.dtype("f"), np.dtype("f"))}


@pytest.mark.parametrize("output", [(-1,), (-1, 1)])
@pytest.mark.parametrize("response", [(-1,), (-1, 1)])
def test_a_column_and_a_vector_agree(output, response):
    x, y = np.random.default_rng(0).normal(size=(2, 16)).astype("f")
    data = eaic.Data(x.reshape(output), y.reshape(response), weights=np.ones((16, 1)), offset=np.zeros(16))
    assert eaic.score(passing_through("gaussian"), data).log_likelihood == pytest.approx(oracles.gaussian(x, y))


def test_a_weight_per_row_goes_with_the_rows_of_a_square_y():
    eta, y, w = np.zeros((2, 2), "f"), np.array([[0, 0], [3, 3]]), np.array([1.0, 0.0])
    assert eaic.score(passing_through("poisson"), eaic.Data(eta, y, w)).log_likelihood == pytest.approx(-2)


def test_a_position_of_weight_zero_may_hold_anything():
    x, y = np.array([0.5, np.nan, 1, 2], "f"), np.array([1, np.nan, 0, 3])
    data = eaic.Data(x, y, weights=[1, 0, 1, 1], offset=[0, -np.inf, 0, 0])
    for family in ("gaussian", "poisson"):
        clean = eaic.Data(x[[0, 2, 3]], y[[0, 2, 3]])
        assert eaic.score(passing_through(family), data) == eaic.score(passing_through(family), clean)


def test_an_exact_fit_is_flagged():
    y = np.linspace(1, 2, 20)
    for response in (y, y.astype("f")):
        assert eaic.score(passing_through("gaussian"), eaic.Data(y, response)).flag == "zero residual"
    assert eaic.score(passing_through("gaussian"), eaic.Data(y * 1e-12, y * 1.001e-12)).flag is None


ONES, LOGITS = np.ones(9, "f"), np.arange(27, dtype="f").reshape(9, 3)


def but(values, row, value):
    values = values.astype(float)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("family", "x", "y", "options", "message"),
    [
        ("gaussian", LOGITS, ONES, {}, "one output"),
        ("gaussian", ONES[:, None], LOGITS, {}, "never broadcast"),
        ("gaussian", LOGITS[:3].ravel(), np.ones((9, 9)), {}, "never broadcast"),
        ("binomial", LOGITS[:, :2], ONES, {}, "family='categorical'"),
        ("categorical", LOGITS, np.eye(3)[[0] * 9], {}, "one-hot"),
        ("categorical", ONES[:, None], 0 * ONES, {}, "one more axis"),
        ("categorical", LOGITS, but(ONES, 4, 3), {}, r"y\[4\] is 3, out of range.*0 to 2"),
        ("categorical", LOGITS, but(ONES, 4, -100), {}, r"y\[4\] is -100.*weight 0"),
        ("categorical", LOGITS, but(ONES, 4, 0.5), {}, "whole-number"),
        ("categorical", special.softmax(np.sin(LOGITS), 1), ONES, {}, "final softmax"),
        ("categorical", LOGITS, ONES, {"offset": ONES}, "offset has shape"),
        ("binomial", ONES, but(ONES, 2, 2), {}, r"y\[2\] is 2.*0 or 1"),
        ("binomial", ONES, 4 * ONES, {"trials": 3}, "up to the trials"),
        ("poisson", ONES, but(ONES, 8, -1), {}, r"y\[8\] is -1"),
        ("poisson", ONES, ONES / 2, {}, "whole numbers"),
        ("poisson", ONES, ONES, {"trials": 3}, "no trials"),
        ("poisson", but(ONES, 3, 1e4), ONES, {}, "Row 3 has no finite poisson"),
        ("gaussian", np.arange(9) * 10**12, ONES, {}, "wrap to int32"),
        ("gaussian", but(ONES, 5, np.nan), ONES, {}, r"x\[5\] is nan"),
    ],
)
def test_bad_responses_and_outputs(family, x, y, options, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.score(passing_through(family), eaic.Data(x, y, **options))


def test_a_non_finite_output_or_parameter_is_named():
    data = eaic.Data(but(np.ones(5000), 4500, -1), np.arange(5000))
    with pytest.raises(eaic.EAICError, match="output for row 4500 is NaN"):
        eaic.score(eaic.from_function(lambda p, x: jnp.log(p * x), jnp.ones(()), "gaussian"), data)
    with pytest.raises(eaic.EAICError, match="parameters in 'w'"):
        eaic.score(eaic.from_function(nets.identity, {"w": jnp.array(jnp.inf)}, "gaussian"), data)
