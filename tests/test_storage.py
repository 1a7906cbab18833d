import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import safetensors.torch
from flax import nnx

import eaic_jax as eaic
from tests import files, nets, oracles


def from_nnx(key):
    return eaic.from_nnx(nets.Regularized(nnx.Rngs(key)), "categorical")


def from_linen(key):
    module = nets.LinenRegularized()
    return eaic.from_linen(module, module.init(key, jnp.ones((2, 6)), train=False), "categorical")


def trained(make):
    data, penalty = eaic.Data(*nets.teacher()[1:]), eaic.ElasticNet(1e-3, l1_ratio=0.25, exclude="out")
    (model,) = eaic.train(make, data, optimizer=optax.adam(0.01), penalties=[penalty], epochs=2).values()
    return eaic.prune(model, r=0.5), data


@pytest.mark.parametrize("make", [from_nnx, from_linen])
def test_a_pruned_model_comes_back_and_others_read_it(make, tmp_path):
    (model, data), path = trained(make), tmp_path / "model.safetensors"
    eaic.save(model, path)
    loaded = eaic.load(path, like=make(jax.random.key(9)))
    assert eaic.score(loaded, data) == eaic.score(model, data)
    assert loaded.penalty == model.penalty
    audit = eaic.audit(path, files.GRID)
    files.assert_counts(audit, model.params)
    assert audit.zeros == (oracles.pooled(model.params) == 0).sum() > 0
    assert eaic.diff(model, path).overlap == 1
    read = safetensors.torch.load_file(path)
    assert all(np.array_equal(read[name].numpy(), array) for name, array in eaic.parameters(model))
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("make", [from_nnx, from_linen])
def test_loading_another_librarys_checkpoint(make, tmp_path):
    model, data = trained(make)
    whole = nnx.state(model.to_nnx()) if make is from_nnx else model.to_variables()
    like = make(jax.random.key(9))
    assert eaic.score(eaic.load(files.as_orbax(whole, tmp_path / "a"), like), data) == eaic.score(model, data)
    with pytest.raises(eaic.EAICError, match=r"lacks .*norm\.mean"):
        eaic.load(files.as_msgpack(model.params, tmp_path / "b"), like)


def test_every_type_and_layout_and_names_that_look_like_buffers(tmp_path):
    values = np.arange(6.0).reshape(2, 3) / 7
    params = {name: values.astype(name).T for name in ("float64", "float16", "bfloat16", "float8_e4m3fn", ">f4")}
    params |= {"mean": 0.1, "var": jnp.ones(2), "ids": np.arange(3), "opt_state": np.float32(2)}
    model = eaic.from_function(nets.identity, params, "gaussian")
    eaic.save(model, tmp_path / "m")
    loaded = eaic.load(tmp_path / "m", like=jax.tree.map(lambda leaf: leaf * 0, model))
    assert oracles.pooled(loaded).tolist() == oracles.pooled(model).tolist()
    assert (loaded.params["bfloat16"].dtype, type(loaded.params["mean"])) == (jnp.bfloat16, float)
    files.assert_counts(eaic.audit(tmp_path / "m", files.GRID), model.params)


def test_ties_and_the_dispersion(tmp_path):
    model = nets.transformer_model(nets.Transformer(nnx.Rngs(0)))
    eaic.save(model, tmp_path / "tied")
    net = eaic.load(tmp_path / "tied", like=nets.transformer_model(nets.Transformer(nnx.Rngs(1)))).to_nnx()
    assert net.head.embedding is net.embed.embedding
    assert oracles.pooled(nnx.state(net, nnx.Param)).tolist() == oracles.pooled(model.params).tolist()
    model = nets.make_linear(jax.random.key(0))
    eaic.save(model, tmp_path / "linear")
    score = eaic.score(model, eaic.Data(*nets.regression()))
    audit = eaic.audit(tmp_path / "linear", log_likelihood=score.log_likelihood)
    assert (audit.aic, audit.eaic) == (score.aic, score.eaic)


def test_format_version_1(tmp_path):
    """Written here by hand, so that a change to `save` can't hide that stored files no longer open."""
    options = {"strength": 0.5, "include": None, "exclude": ["b"]}
    record = {"family": "gaussian", "dispersions": 1, "state": [], "penalty": {"kind": "L1", "options": options}}
    like, arrays = nets.make_linear(jax.random.key(0), 2), {"w": np.array([1, 2], "f"), "b": np.array(3, "f")}
    for version in (1, 99):
        safetensors.numpy.save_file(
            arrays, tmp_path / str(version), {"eaic_jax": json.dumps(record | {"version": version})}
        )
    model = eaic.load(tmp_path / "1", like)
    assert (model.predict(jnp.ones((1, 2))).tolist(), model.penalty) == ([6], eaic.L1(0.5, exclude="b"))
    with pytest.raises(eaic.EAICError, match="newer eaic_jax"):
        eaic.load(tmp_path / "99", like)


def test_refusals_and_a_failed_save(tmp_path, monkeypatch):
    model, path = nets.make_linear(jax.random.key(0)), tmp_path / "m"
    eaic.save(model, path)
    for like, message in (
        (nets.make_linear(jax.random.key(0), 5), r"'w' has shape \(6,\)"),
        (model.replace(family="poisson"), "holds a gaussian model"),
        (model.replace(params={"w": model.params["w"], "c": 1.0}), "it lacks 'c', and like= lacks 'b'"),
        (model.params, "Expected a Model"),
    ):
        with pytest.raises(eaic.EAICError, match=message):
            eaic.load(path, like)
    before = path.read_bytes()

    def fill_the_disk(_, partial, *__):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(eaic.EAICError, match="No space left"):
        eaic.save(model, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_a_population_comes_back_whole(tmp_path):
    penalties = {"a/b": eaic.L1(0.1), "wild": eaic.L2(1e6), "": None}
    data, like = eaic.Data(*nets.regression()), nets.make_linear(jax.random.key(9))
    models = eaic.train(nets.make_linear, data, optimizer=optax.sgd(0.1), penalties=penalties, seeds=[3, 1], epochs=4)
    eaic.save(models, tmp_path / "all")
    loaded = eaic.load(tmp_path / "all", like=like)
    assert (type(loaded), loaded.diverged) == (eaic.Population, ("wild, seed 3", "wild, seed 1"))
    assert loaded.history.equals(models.history)
    assert loaded.to_frame().equals(models.to_frame())
    for name, model in models.items():
        np.testing.assert_array_equal(oracles.pooled(loaded[name].params), oracles.pooled(model.params))
    with pytest.raises(eaic.EAICError, match="holds several models"):
        eaic.audit(tmp_path / "all")


def test_format_version_2_and_models_that_differ(tmp_path):
    likes = {"wide": nets.make_linear(jax.random.key(0), 3), "narrow": nets.make_linear(jax.random.key(0), 1)}
    arrays = {"0/w": np.arange(3, dtype="f"), "0/b": np.ones((), "f"), "1/w": np.ones(1, "f"), "1/b": np.ones((), "f")}
    record = {"family": "gaussian", "dispersions": 1, "penalty": None, "state": [], "diverged": False}
    metadata = {"version": 2, "members": [record | {"name": name} for name in likes]}
    safetensors.numpy.save_file(arrays, tmp_path / "two", {"eaic_jax": json.dumps(metadata)})
    eaic.save(eaic.load(tmp_path / "two", like=likes), tmp_path / "again")
    assert {n: m.params["w"].tolist() for n, m in eaic.load(tmp_path / "again", likes).items()} == {
        "wide": [0, 1, 2],
        "narrow": [1],
    }
    with pytest.raises(eaic.EAICError, match=r"Model 'narrow': 'w' has shape \(1,\) in the file"):
        eaic.load(tmp_path / "two", like=likes["wide"])
    with pytest.raises(eaic.EAICError, match="holds 'narrow', which like= lacks"):
        eaic.load(tmp_path / "two", like={"wide": likes["wide"]})


def test_loading_under_other_names_into_shapes_alone(tmp_path):
    arrays = {"net.weight": np.arange(6, dtype="f").reshape(2, 3), "net.bias": np.ones(3, "f")}
    safetensors.numpy.save_file(arrays, tmp_path / "foreign")
    like = eaic.from_nnx(nnx.eval_shape(lambda: nnx.Linear(2, 3, rngs=nnx.Rngs(0))), "categorical")
    loaded = eaic.load(tmp_path / "foreign", like, rename={"kernel": "weight"})
    assert loaded.predict(np.ones((1, 2))).tolist() == [[4, 6, 8]]
    with pytest.raises(eaic.EAICError, match=r"lacks 'kernel'.*rename="):
        eaic.load(tmp_path / "foreign", like)
