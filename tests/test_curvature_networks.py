"""`loo` and `degrees_of_freedom` for networks, against explicit Jacobians in NumPy and against held-out data."""

import functools

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from flax import nnx
from scipy import special

import eaic_jax as eaic
from eaic_jax.curvature import passes, spectra
from tests import nets, oracles

_, X, Y = nets.teacher(4150)
DATA, TEST = eaic.Data(X[:150], Y[:150]), eaic.Data(X[150:], Y[150:])


@functools.cache
def population():
    model = eaic.from_function(nets.mlp, nets.mlp_layers((6, 24, 4), 1), "categorical")
    penalties = {str(strength): eaic.L2(strength) for strength in (1e-4, 3e-3, 2e-2, 0.15)} | {"L1": eaic.L1(1e-2)}
    trained = eaic.train(model, DATA, optimizer=optax.adam(2e-2), penalties=penalties, epochs=250, batch_size=150)
    return {name.split(",")[0]: model for name, model in trained.items()}


def explicit(model):
    """Each tensor's Jacobian as (row, class, m, k), the logits, and the gradient and Hessian in those."""
    whole = jax.tree.leaves(jax.jacrev(nets.mlp)(model.params, X[:150]))
    logits = oracles.mlp(model.params, X[:150])
    p = special.softmax(logits, axis=1)
    jacobians = [np.asarray(each, float).reshape(150, 4, -1, each.shape[-1]) for each in whole]
    return jacobians, logits, p - np.eye(4)[Y[:150]], p[:, :, None] * (np.eye(4) - p[:, None])


def test_loo_follows_its_definition():
    model = population()["0.003"]
    jacobians, logits, g, hessian = explicit(model)

    def curvature(j, h):
        return np.einsum("ncmk,ncd,ndmk->mk", j, h, j)

    rotated, ridges = [], []
    for j, theta in zip(jacobians, jax.tree.leaves(model.params), strict=True):
        pushed = np.einsum("ncd,ndmk->ncmk", hessian, j)
        u, v = (np.linalg.eigh(np.einsum(rule, j, pushed))[1] for rule in ("ncak,ncbk->ab", "ncma,ncmb->ab"))
        rotated.append(u.T @ j @ v)
        s, t = curvature(rotated[-1], hessian), u.T @ np.atleast_2d(theta) @ v
        slope = np.einsum("nc,ncmk->mk", g, rotated[-1])

        def change(log_ridge, s=s, t=t, slope=slope):
            step = -(slope + np.exp(log_ridge) * t) / (s + np.exp(log_ridge))
            return (slope * step + s * step**2 / 2).sum()

        ridges.append(np.exp(scipy.optimize.brentq(change, np.log(s.max()) - 24, np.log(s.max()) + 8)))
    discounted = hessian
    for _ in range(5):  # Four rounds of discounting.
        inverses = [1 / (curvature(j, discounted) + ridge) for j, ridge in zip(rotated, ridges, strict=True)]
        reach = sum(np.einsum("ncmk,mk,ndmk->ncd", j, each, j) for j, each in zip(rotated, inverses, strict=True))
        discounted = hessian @ np.linalg.inv(np.eye(4) + reach @ hessian)
    expected = special.log_softmax(logits + np.einsum("ncd,nd->nc", reach, g), axis=1)[np.arange(150), Y[:150]]
    found = eaic.loo(model, DATA)
    assert list(found.prior.values()) == pytest.approx(np.array(ridges) / 150, rel=0.01, abs=1e-7)
    assert found.pointwise == pytest.approx(expected, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("name", ["0.02", "L1"])
def test_degrees_of_freedom_follow_their_definition(name):
    model = population()[name]
    jacobians, _, _, hessian = explicit(model)
    free = oracles.pooled(model.params) != 0
    j = np.concatenate([each.reshape(150, 4, -1) for each in jacobians], axis=2)[..., free]
    matrix, found = np.einsum("ncp,ncd,ndq->pq", j, hessian, j, optimize=True), eaic.degrees_of_freedom(model, DATA)
    sizes = [leaf.size for leaf in jax.tree.leaves(model.params)]
    for result in (found, eaic.degrees_of_freedom(model, DATA, prior=eaic.L2(0.1, include="*"))):
        prior = 150 * np.repeat(list(result.prior.values()), sizes)[free]
        if result is found or free.all():
            assert result.value == pytest.approx(np.trace(np.linalg.solve(matrix + np.diag(prior), matrix)), rel=1e-3)
    assert list(result.prior.values()) == pytest.approx([0.1] * 4)
    assert (found.method, found.standard_error, found.k) == ("exact", 0, 268)
    assert found.value < free.sum() < (269 if name != "L1" else 100)
    probed = eaic.degrees_of_freedom(model, DATA, method="matrix-free", probes=64)
    assert abs(probed.value - found.value) < 3 * probed.standard_error < 0.15 * found.value


def smooth(layers, x):
    return jnp.tanh(x @ layers[0][0] + layers[0][1]) @ layers[1][0] + layers[1][1]


def test_at_an_optimum_the_penalty_is_read_off():
    model, penalty = (
        eaic.from_function(smooth, nets.mlp_layers((6, 24, 4), 1), "categorical"),
        eaic.L2(0.02, include="*"),
    )
    (model,) = eaic.train(
        model, DATA, optimizer=optax.adam(1e-2), penalties=penalty, epochs=900, batch_size=150
    ).values()
    found = eaic.loo(model.replace(penalty=None), DATA)
    assert [found.prior[name] for name in ("0.0", "1.0", "1.1")] == pytest.approx([0.02] * 3, rel=0.03)


def test_rescaling_relu_layers_changes_nothing():
    model = population()["0.003"]
    (kernel, bias), (last, last_bias) = model.params
    rescaled = model.replace(params=[(kernel * 370, bias * 370), (last / 370, last_bias)])
    for method in ("exact", "matrix-free"):
        first, second = (eaic.degrees_of_freedom(each, DATA, method=method).value for each in (model, rescaled))
        assert first == pytest.approx(second, rel=2e-3)
    assert eaic.loo(model, DATA).pointwise == pytest.approx(eaic.loo(rescaled, DATA).pointwise, rel=5e-3, abs=1e-5)


def test_compare_picks_by_loo_and_says_where_it_is_doubtful():
    table = eaic.compare(population(), DATA, test=TEST)
    frame, results = table.to_frame(), {name: eaic.loo(model, DATA) for name, model in population().items()}
    assert (table.by, frame.index[-2:].tolist()) == ("loo", frame["test_loss"].sort_values().index[-2:].tolist())
    assert table.agreement["loo"].tau > max(table.agreement["eaic"].tau, 0.5)
    assert frame["loo"].to_dict() == pytest.approx({name: -2 * each.log_likelihood for name, each in results.items()})
    difference = 2 * (results[frame.index[0]].pointwise - results[frame.index[1]].pointwise)
    assert frame["standard_error"].iloc[1] == pytest.approx(np.sqrt(150) * difference.std(ddof=1))
    assert all(word in str(table) for word in ("Ranked by loo", " eaic ", "  leverage\n", "High leverage"))
    assert [results[name].reliable for name in ("0.0001", "0.02", "0.15")] == [False, True, True]
    for name in ("0.02", "0.15"):
        assert results[name].loss == pytest.approx(frame.loc[name, "test_loss"], rel=0.35)
    assert "loo" not in eaic.compare(population(), DATA, by="eaic").to_frame()
    for result in (table, results["0.02"], eaic.degrees_of_freedom(population()["0.02"], DATA)):
        assert eaic.plot(result).axes[0].has_data()
        assert result.to_frame().columns[-1] in str(result) + "flag"


def test_a_loader_and_chunks_that_are_not_kept(monkeypatch):
    model = population()["0.003"]
    expected = eaic.loo(model, DATA)
    monkeypatch.setattr(spectra, "_MOST_KEPT_BYTES", 60_000)
    monkeypatch.setattr(passes, "_CPU_VALUES", 2**15)
    loader = eaic.Data.from_batches(lambda: ((X[i:j], Y[i:j]) for i, j in ((0, 64), (64, 128), (128, 150))))
    assert eaic.loo(model, loader).pointwise == pytest.approx(expected.pointwise, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("family", ["categorical", "gaussian"])
def test_many_outputs_through_a_few_directions(family, monkeypatch):
    layers, x, y = nets.teacher(150, (6, 12, 20))
    noisy = oracles.mlp(layers, x) + np.random.default_rng(0).normal(size=(150, 20))
    data, model = eaic.Data(x, y if family == "categorical" else noisy), eaic.from_function(nets.mlp, layers, family)
    few = eaic.loo(model, data, prior=eaic.L2(0.02, include="*"))
    monkeypatch.setattr(spectra, "CLASS_DIRECTIONS", 20)
    monkeypatch.setattr(spectra, "MOST_DIRECTIONS", 20)
    every = eaic.loo(model, data, prior=eaic.L2(0.02, include="*"))
    gaps = [each.log_likelihood - each.training_pointwise.sum() for each in (few, every)]
    assert gaps[0] != gaps[1]
    assert gaps[0] == pytest.approx(gaps[1], rel=0.2)


def test_a_transformer_on_padded_rows():
    data = eaic.Data(*nets.padded(nets.sentences()))
    model = nets.transformer_model(nets.Transformer(nnx.Rngs(0)))
    model = model.replace(params=jax.tree.map(lambda leaf: leaf + 0.01, model.params))
    found = eaic.loo(model, data)
    assert list(found.prior) == [name for name, _ in eaic.parameters(model)]
    assert found.training_pointwise == pytest.approx(eaic.score(model, data).pointwise)
    assert (found.pointwise < found.training_pointwise).all()
    assert np.isfinite(found.log_likelihood)


class Laplace(eaic.Family):
    def log_density(self, y, eta):
        return -jnp.abs(y - eta) - jnp.log(2)


class Logits(eaic.Family):
    vector_output = discrete = True

    def log_density(self, y, eta):
        return (jax.nn.log_softmax(eta) * (y[..., None] == jnp.arange(4))).sum(axis=-1)


def test_a_users_own_family():
    model = population()["0.02"]
    assert eaic.loo(model.replace(family=Logits()), DATA).pointwise == pytest.approx(
        eaic.loo(model, DATA).pointwise, rel=2e-3
    )
    flat, data = nets.passing_through(Laplace()), eaic.Data(X[:9, 0], X[:9, 1])
    with pytest.raises(eaic.EAICError, match=r"'a': The laplace loss has no curvature.*cross_validate"):
        eaic.compare({"a": flat}, data, by="loo")
    table = eaic.compare({"a": flat}, data)
    assert (table.by, "no curvature" in table.notes[0]) == ("eaic", True)


@pytest.mark.parametrize("verb", [eaic.loo, eaic.degrees_of_freedom])
def test_bad_input(verb, monkeypatch):
    model = population()["0.02"]
    root = eaic.from_function(lambda p, x: jnp.sqrt(jnp.abs(p["w"])) * x, {"w": jnp.zeros(())}, "gaussian")
    with pytest.raises(eaic.EAICError, match="NaN or infinite for 'w'"):
        verb(root, eaic.Data(np.ones(4), np.ones(4)))
    with pytest.raises(eaic.EAICError, match="prior must be a penalty"):
        verb(model, DATA, prior=0.1)
    with pytest.raises(eaic.EAICError, match="isn't diagonal"):
        verb(model, DATA, prior=eaic.GroupLasso(0.1))
    monkeypatch.setattr(passes, "MOST_ROW_VALUES", 100)
    with pytest.raises(eaic.EAICError, match="over the limit of 100"):
        verb(model, DATA)


def test_an_exact_fit_and_scores():
    exact, data = nets.passing_through("gaussian"), eaic.Data(X[:9, 0], X[:9, 0])
    with pytest.raises(eaic.EAICError, match="fits its data exactly"):
        eaic.loo(exact, data)
    assert eaic.compare({"exact": exact, "half": exact.replace(params={"w": jnp.float32(0.5)})}, data).best == "half"
    scores = {"a": eaic.score(population()["0.02"], DATA)}
    assert eaic.compare(scores).by == "eaic"
    with pytest.raises(eaic.EAICError, match="need Models, not Scores"):
        eaic.compare(scores, by="loo")
