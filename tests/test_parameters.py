import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import eaic_jax as eaic
from tests import nets

NAMES = ["hidden.bias", "hidden.kernel", "norm.bias", "norm.scale", "out.bias", "out.kernel"]
K = 6 * 16 + 16 + 2 * 16 + 16 * 4 + 4


def names(source, **options):
    return [name for name, _ in eaic.parameters(source, **options)]


def test_every_source_gives_the_parameters_alone():
    net, module = nets.Regularized(nnx.Rngs(0)), nets.LinenRegularized()
    variables = module.init(jax.random.key(0), jnp.ones((1, 6)))
    state = TrainState.create(apply_fn=module.apply, params=variables["params"], tx=optax.adam(1.0))
    models = eaic.from_nnx(net, "categorical"), eaic.from_linen(module, variables, "categorical")
    for source in (net, nnx.state(net), nnx.state(net, nnx.Param), variables, variables["params"], state, *models):
        assert names(source) == NAMES
        assert eaic.count(source).k == K
    assert eaic.count(eaic.from_function(module.apply, variables, "categorical")).k == K
    assert set(eaic.count(variables).excluded) == {"batch_stats.norm.mean", "batch_stats.norm.var"}
    assert "norm.var" in eaic.count(net).excluded


def test_flax_objects_inside_a_container_give_their_parameters_alone():
    net, module = nets.Regularized(nnx.Rngs(0)), nets.LinenRegularized()
    net.table = nnx.data(jnp.ones(5))
    variables = module.init(jax.random.key(0), jnp.ones((1, 6)))
    state = TrainState.create(apply_fn=module.apply, params=variables, tx=optax.adam(1.0))
    for inner in (
        net,
        nnx.state(net, nnx.Variable),
        variables,
        {**variables, "step": 3},
        state,
        eaic.from_nnx(net, "poisson"),
    ):
        assert eaic.count({"inner": [inner], "head": np.ones(3)}).k == K + 3
    assert eaic.count({"encoder": net, "decoder": net}).k == K
    graph, whole = nnx.split(nets.Regularized(nnx.Rngs(0)))
    assert eaic.count(eaic.from_function(lambda p, x: nnx.merge(graph, p)(x), whole, "categorical")).k == K
    with pytest.raises(eaic.EAICError, match="'head' lies beside 'params'"):
        eaic.from_function(nets.linear, {"params": {"w": np.ones(3)}, "head": {"w": np.ones(5)}}, "gaussian")


def test_a_tie_counts_once_but_a_repeated_array_twice():
    assert [name for name in names(nets.Transformer(nnx.Rngs(0))) if "embedding" in name] == ["embed.embedding"]
    array = jnp.ones(3)
    assert eaic.count({"a": array, "b": array}).k == 6


def test_partitioned_linen_parameters_lose_their_box():
    module = linen.Dense(2, kernel_init=linen.with_partitioning(linen.initializers.ones, ("a", None)))
    assert names(module.init(jax.random.key(0), jnp.ones(3))) == ["bias", "kernel"]


def test_a_key_named_params_or_value_is_just_a_key():
    assert names({"params": np.ones(2), "value": np.ones(2)}) == ["params", "value"]


def test_integers_and_keys_are_listed_as_left_out():
    counts = eaic.count({"w": np.ones(3), "step": 7, "ids": np.arange(9), "key": jax.random.key(0), "f": len})
    assert counts.k == 3
    assert set(counts.excluded) == {"step", "ids", "key", "f"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "kernel"}, ["hidden.kernel", "out.kernel"]),
        ({"include": "*kernel", "exclude": "out"}, ["hidden.kernel"]),
        ({"include": ["norm", "out/bias"]}, ["norm.bias", "norm.scale", "out.bias"]),
        ({"exclude": ["*.bias", "n*"]}, ["hidden.kernel", "out.kernel"]),
    ],
)
def test_selection_sets_k_and_sigma(options, expected):
    net = nets.Regularized(nnx.Rngs(0))
    assert names(net, **options) == expected
    values = np.concatenate([array for name, array in eaic.parameters(net) if name in expected], axis=None)
    counts = eaic.count(net, **options)
    assert (counts.k, counts.sigma) == (len(values), pytest.approx(values.std(ddof=1, dtype=float)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "bais"}, "matches no parameter.*hidden.bias"),
        ({"exclude": "*"}, "leave no"),
        ({"include": 3}, "glob"),
    ],
)
def test_a_selection_that_must_be_a_slip_is_refused(options, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.count(nets.Regularized(nnx.Rngs(0)), **options)
