import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn import linear_model

import eaic_jax as eaic
from tests import nets

rng = np.random.default_rng(0)
# Correlated columns of unlike scales, where Adam's own metric would change the answer.
X = ((rng.normal(size=(400, 8)) + 0.5 * rng.normal(size=(400, 1))) * np.geomspace(0.5, 2, 8)).astype("f")
Y = (X @ np.array([2, -1, 0, 0, 0.5, 0, 0, 0.3]) + 3 + rng.normal(0, 0.5, 400)).astype("f")
STEPS = 4000
OPTIMIZERS = {
    "sgd": optax.sgd(optax.cosine_decay_schedule(0.05, STEPS)),
    "momentum": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(optax.cosine_decay_schedule(0.01, STEPS), 0.9)),
    "adam": optax.adam(optax.cosine_decay_schedule(0.02, STEPS)),
}


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def fitted(penalty, optimizer, batch_size, y=Y):
    start = {"w": jnp.full((8, *y.shape[1:]), 0.1), "b": jnp.zeros(y.shape[1:])}
    if batch_size == len(y):
        return own_loop(penalty.wrap(optimizer), start, y)
    options = {"optimizer": optimizer, "epochs": STEPS * batch_size // len(y), "batch_size": batch_size}
    model = eaic.from_function(nets.linear, start, "gaussian")
    (trained,) = eaic.train(model, eaic.Data(X, y), penalties=penalty, **options).values()
    return trained.params


def own_loop(optimizer, params, y=Y, steps=STEPS):
    def loss(params):
        return jnp.mean((nets.linear(params, X) - y) ** 2) / 2

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradient, state, params, value=value, grad=gradient, value_fn=loss)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("batch_size", "tolerance"), [(400, 2e-4), (80, 5e-3)])
@pytest.mark.parametrize("ratio", [1, 0.5])
def test_l1_and_elastic_net_reach_the_exact_solution(optimizer, batch_size, tolerance, ratio):
    exact = linear_model.ElasticNet(alpha=0.2, l1_ratio=ratio, tol=1e-12).fit(X.astype(float), Y.astype(float))
    params = fitted(
        eaic.L1(0.2) if ratio == 1 else eaic.ElasticNet(0.2, l1_ratio=ratio), OPTIMIZERS[optimizer], batch_size
    )
    assert (exact.coef_ == 0).sum() >= 3
    np.testing.assert_array_equal(params["w"] == 0, exact.coef_ == 0)
    np.testing.assert_allclose([*params["w"], params["b"]], [*exact.coef_, exact.intercept_], atol=tolerance)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_l2_reaches_the_ridge_solution(optimizer):
    exact = linear_model.Ridge(alpha=0.3 * 400).fit(X.astype(float), Y.astype(float))
    np.testing.assert_allclose(fitted(eaic.L2(0.3), OPTIMIZERS[optimizer], 80)["w"], exact.coef_, atol=5e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("batch_size", "tolerance"), [(400, 2e-4), (80, 5e-3)])
def test_group_lasso_removes_whole_units(optimizer, batch_size, tolerance):
    y = np.stack([Y, np.random.default_rng(1).normal(0, 1, 400), X[:, 2]], axis=1).astype("f")
    x, centred = X - X.mean(0), y - y.mean(0)
    exact = np.zeros((8, 3))
    for _ in range(5000):  # Proximal gradient descent.
        exact -= 0.2 * x.T @ (x @ exact - centred) / y.size
        exact *= np.maximum(1 - 0.2 * 0.15 / np.linalg.norm(exact, axis=0), 0)
    found = fitted(eaic.GroupLasso(0.15), OPTIMIZERS[optimizer], batch_size, y)["w"]
    assert (found == 0).all(axis=0).tolist() == [False, True, False]
    np.testing.assert_allclose(found, exact, atol=tolerance)


@pytest.mark.parametrize("ratio", [1, 0.5, 0.01])
def test_a_line_search_reaches_the_solution_from_any_start(ratio):
    exact = linear_model.ElasticNet(alpha=0.2, l1_ratio=ratio, tol=1e-12).fit(X.astype(float), Y.astype(float))
    optimizer = eaic.ElasticNet(0.2, ratio).wrap(optax.lbfgs())
    starts = jnp.asarray(np.random.default_rng(0).normal(0, 0.1, (16, 8)), jnp.float32)
    found = jax.lax.map(lambda w: own_loop(optimizer, {"w": w, "b": jnp.zeros(())}, steps=300)["w"], starts)
    np.testing.assert_allclose(found, np.tile(exact.coef_, (16, 1)), atol=2e-3)


def test_strength_zero_changes_nothing_and_strengths_can_be_traced():
    start, adam = {"w": jnp.full(8, 0.1), "b": jnp.zeros(())}, optax.adam(0.05)
    each = jax.vmap(lambda strength: own_loop(eaic.L1(strength).wrap(adam), start, steps=50))(jnp.array([0, 100.0]))
    np.testing.assert_allclose(each["w"][0], own_loop(adam, start, steps=50)["w"], atol=1e-5)
    assert not each["w"][1].any()


def test_a_wrapped_optimizer_works_in_an_nnx_loop():
    net = nnx.Linear(8, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, eaic.L1(100.0).wrap(optax.sgd(0.01)), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean((net(X)[:, 0] - Y) ** 2) / 2)(net))
    assert not net.kernel[...].any()
    assert net.bias[0] > 0


def test_values_follow_the_formulas():
    w = np.array([[3.0, 0], [-4, 0], [0, 1]])
    params = {"kernel": w, "bias": np.ones(2)}
    penalties = [eaic.L1(2), eaic.L2(2), eaic.ElasticNet(2, 0.25), eaic.GroupLasso(2), eaic.L1(2, include="*")]
    assert [float(penalty.value(params)) for penalty in penalties] == [16, 26, 4 + 19.5, 12, 20]


def test_a_group_is_one_units_inputs_in_attention_convolutions_and_stacks():
    shapes = {
        "query": ((9, 2, 4), (2, 4)),
        "out": ((2, 4, 9), (9,)),
        "conv": ((2, 2, 4, 5), (5,)),
        "stack": ((3, 4, 7), (3, 7)),
    }
    found = {
        name: float(eaic.GroupLasso(1).value({name: {"kernel": np.ones(kernel), "bias": np.ones(bias)}}))
        for name, (kernel, bias) in shapes.items()
    }
    assert found == pytest.approx({"query": 8 * 3, "out": 9 * 8**0.5, "conv": 5 * 4, "stack": 21 * 2})


@pytest.mark.parametrize(
    ("params", "covered"),
    [
        (nets.mlp_layers((2, 3, 4)), ["0.0", "1.0"]),
        ({"w": np.ones(3), "b": np.ones(1)}, ["w"]),
        ({"beta": np.ones(3), "intercept": 0.0}, ["beta"]),
        ((np.ones(3), np.ones(1)), ["0"]),
        (np.ones(3), ["params"]),
        ({"beta0": 0.0, "beta": np.ones(3)}, ["beta"]),
        ({"w": 1.0, "b": 0.0}, ["w"]),
        ({"A": np.ones((4, 2)), "B": np.ones((2, 3))}, ["A", "B"]),
        ({"W1": np.ones((4, 8)), "Wo": np.ones(8), "bh": np.ones(8), "b2": np.ones((1, 1))}, ["W1", "Wo"]),
        ([(np.ones((1, 8)), np.ones((1, 8))), (np.ones((8, 1)), np.ones((1, 1)))], ["0.0", "1.0"]),
        ({"bias_kernel": np.ones((3, 3)), "kernel_scale": np.ones(3)}, ["bias_kernel"]),
        ({"W1": np.ones((2, 2)), "b1": np.ones(2), "w2": np.ones(2), "ln_f": {"weight": np.ones(2)}}, ["W1", "w2"]),
        (
            nnx.state(nets.Transformer(nnx.Rngs(0)), nnx.Param),
            [*(f"attention.{name}.kernel" for name in ("key", "out", "query", "value")), "embed.embedding"],
        ),
    ],
)
def test_by_default_biases_and_scales_are_free(params, covered):
    assert eaic.L1(1).covers(params) == covered


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eaic.L1(-1), "not negative"),
        (lambda: eaic.L2([1, 2]), "one finite number"),
        (lambda: eaic.ElasticNet(1, l1_ratio=2), "from 0 to 1"),
        (lambda: eaic.L1(1).value({"bias": np.ones(3)}), "covers none"),
        (lambda: eaic.L1(1).wrap(optax.sgd(1)).update({}, None), "needs the parameters"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(eaic.EAICError, match=message):
        call()
