"""Checks that hold on any four devices, in one process or several. `tests/test_meshes.py` starts them."""

import contextlib
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eaic_jax as eaic
from tests import nets, oracles

LAYERS, X, Y = nets.teacher(304)
GRID = [0.1, 0.5, 1]
TRAINING = {"optimizer": optax.adam(0.01), "penalties": eaic.L1(1e-3), "epochs": 2, "batch_size": 76}


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("rows", "units"), (kind,) * 2)


def on(mesh, array, *spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), array.__getitem__)


def classifier(layers=LAYERS):
    return eaic.from_function(nets.mlp, layers, "categorical")


def split_layers(mesh, axes="units"):
    (first, bias), (last, last_bias) = LAYERS
    return [(on(mesh, first, None, axes), on(mesh, bias, axes)), (on(mesh, last, axes), last_bias)]


@contextlib.contextmanager
def recording(module, name):
    """The arguments of each call of a kernel."""
    kernel, calls = getattr(module, name), []

    def spy(*arguments):
        calls.append(arguments)
        return kernel(*arguments)

    spy.trace = kernel.trace
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, spy)
        yield calls


def gathered_shapes(kernel, arguments, mesh):
    with jax.set_mesh(mesh):
        text = kernel.lower(*arguments).compile().as_text()
    return {shape for line in text.splitlines() if "all-gather" in line for shape in re.findall(r"\[([\d,]+)\]", line)}


def counts():
    from eaic_jax.counting import device, pieces

    mesh, values = make_mesh(AxisType.Explicit), np.random.default_rng(0).standard_normal((5, 400, 300), np.float32)
    specs = [(), ("rows",), (None, "units"), ("rows", "units")]
    tree = [*(on(mesh, each, *spec) for each, spec in zip(values, specs, strict=False)), values[4]]
    for accelerator in (False, True):
        with pytest.MonkeyPatch.context() as patch, jax.set_mesh(mesh):
            patch.setattr(pieces, "is_accelerator", lambda _, answer=accelerator: answer)
            patch.setattr(device, "WORTH_A_PROGRAM", 0)
            found = eaic.count(tree, np.linspace(0, 2, 30))
        assert (found.k, found.sigma) == (values.size, pytest.approx(oracles.sigma(values), rel=1e-11))
        np.testing.assert_array_equal(found.tensor_k_eff, [oracles.k_eff(each, found.h) for each in values])
    values[3, -1, -1] = np.nan  # In the last device's part alone.
    with pytest.raises(eaic.EAICError, match="NaN or infinite parameters in 'w'"):
        eaic.count({"w": on(mesh, values[3], "rows", "units")})


def sweeps():
    from eaic_jax.likelihood import kernels

    expected = eaic.sweep(classifier(), eaic.Data(X, Y), GRID)
    everything = ("rows", "units")
    for kind, axes, rows in ((AxisType.Auto, "units", None), (AxisType.Explicit, everything, everything)):
        mesh = make_mesh(kind)
        model = classifier(split_layers(mesh, axes))
        with jax.set_mesh(mesh), recording(kernels, "edited_outputs") as calls:
            data = eaic.Data(on(mesh, X, rows), on(mesh, Y.astype("i"), rows)) if rows else eaic.Data(X, Y)
            found = eaic.sweep(model, data, GRID, batch_size=100)
            pruned = eaic.prune(model, found[1])
            assert eaic.score(pruned, data).pointwise.sum() == pytest.approx(
                expected[1].pruned_log_likelihood, rel=1e-6
            )
        assert (found.k_eff.tolist(), found.safe.k_eff) == (expected.k_eff.tolist(), expected.safe.k_eff)
        assert found.pruned_log_likelihood == pytest.approx(expected.pruned_log_likelihood, rel=1e-6)
        assert pruned.params[0][0].sharding.is_equivalent_to(model.params[0][0].sharding, 2)
        assert calls[0][4].addressable_shards[0].data.shape == (100 if rows else 50, 6)
        assert not gathered_shapes(kernels.edited_outputs, calls[0], make_mesh()) & {"6,16", "16", "16,4"}
    whole = jax.jit(lambda kernel: kernel + 1, out_shardings=NamedSharding(make_mesh(), P()))
    assert "6,16" in gathered_shapes(whole, [split_layers(make_mesh())[0][0]], make_mesh())  # The check can fail.
    ranked = eaic.compare({"split": model, "whole": classifier()}, data).to_frame()
    assert ranked.loc["split", "loo"] == pytest.approx(eaic.loo(classifier(), eaic.Data(X, Y)).loss * 608, rel=1e-3)


def training(folder):
    from eaic_jax.fitting import steps

    mesh = make_mesh()
    expected = eaic.train(classifier(), eaic.Data(X, Y), seeds=range(3), **TRAINING)
    model = classifier(split_layers(mesh))
    for data, stacked in ((eaic.Data(X, Y), [False, True]), (eaic.Data(on(mesh, X, "rows"), Y), [False])):
        with recording(steps, "run") as calls:
            run = {"seeds": range(3), "checkpoint": folder / str(len(stacked))}
            eaic.train(model, data, **run | TRAINING | {"epochs": 1})
            found = eaic.train(model, data, **run | TRAINING)
        assert sorted({call[1] for call in calls}) == stacked
        assert found.history["loss"].tolist() == pytest.approx(expected.history["loss"].tolist(), rel=1e-4)
        for call in {call[1]: call for call in calls}.values():
            # A quarter of the kernel and of its moments where two members share the mesh, and otherwise a half.
            held = [leaf for leaf in jax.tree.leaves(call[2]) if leaf.shape[-2:] == (6, 16)]
            assert {leaf.addressable_shards[0].data.size for leaf in held} == {48}
            assert not {s for s in gathered_shapes(steps.run, call, mesh) if s.endswith(("6,16", "16,4", "304,6"))}
    eaic.save(found, folder / "models")
    loaded = eaic.load(folder / "models", like=model)["L1(0.001), seed 2"]
    assert loaded.params[0][0].sharding == model.params[0][0].sharding
    assert eaic.score(loaded, data).aic == pytest.approx(eaic.score(expected["L1(0.001), seed 2"], data).aic, rel=1e-4)


def flax_on_explicit_axes():
    """Dropout's keys and BatchNorm's statistics, made under the caller's mesh."""

    def history():
        models = eaic.train(
            eaic.from_nnx(nets.Regularized(nnx.Rngs(0)), "categorical"), eaic.Data(X, Y), seeds=[0, 1], epochs=1
        )
        return models.history["loss"].tolist()

    expected, mesh = history(), make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert history() == pytest.approx(expected, rel=1e-4)
        assert jax.jit(eaic.ops.k_eff)(split_layers(mesh), 0.25) == oracles.k_eff(LAYERS, 0.25)
        named = eaic.from_function(
            lambda p, x: jnp.dot(x, p, out_sharding=P(None, "units")), on(mesh, LAYERS[0][0]), "categorical"
        )
        with pytest.raises(eaic.EAICError, match="Drop out_sharding="):
            eaic.score(named, eaic.Data(X, Y))


def lanes():
    from eaic_jax.fitting import steps
    from eaic_jax.likelihood import kernels

    def devices(calls, place):
        return {device for call in calls for device in jax.tree.leaves(call[place])[0].devices()}

    data, results = eaic.Data(X, Y), []
    for layers, used in (
        (LAYERS, jax.local_devices()),
        (jax.device_put(LAYERS, jax.local_devices()[1]), jax.local_devices()[1:2]),
    ):
        with recording(kernels, "edited_outputs") as swept, recording(steps, "run") as trained:
            sweep = eaic.sweep(classifier(layers), data, np.linspace(0.1, 1, 8))
            models = eaic.train(classifier(layers), data, seeds=range(4), **TRAINING)
        assert devices(swept, 2) == devices(trained, 2) == set(used)
        results.append((sweep.pruned_eaic.tolist(), models.history["loss"].tolist()))
    assert results[0] == results[1]
    with jax.set_mesh(jax.make_mesh((len(jax.local_devices()),), ("rows",), devices=jax.local_devices())):
        assert eaic.glm(X, Y).score.k == 8


def disagreement():
    model, rows = classifier(split_layers(make_mesh())), slice(jax.process_index(), None, 2)
    with pytest.raises(eaic.EAICError, match="processes were given different data"):
        eaic.score(model, eaic.Data(X[rows], Y[rows]))
    with pytest.raises(eaic.EAICError, match="processes were given different thresholds"):
        eaic.count(model, r=1 + jax.process_index())


def death():
    """The second process dies once it has read its share of the weights."""
    from eaic_jax.counting import counter

    model = classifier(split_layers(make_mesh()))
    eaic.count(model)
    if jax.process_index():
        counter._tally = lambda *_: os._exit(9)
    print(eaic.count(model))


def main(check, folder):
    if check == "death":
        return death()
    counts(), sweeps(), training(Path(folder))
    (flax_on_explicit_axes(), disagreement()) if jax.process_count() > 1 else lanes()
    print("passed")
