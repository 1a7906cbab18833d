import json
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import eaic_jax as eaic
from eaic_jax.fitting import feeds, resuming
from tests import nets

_, X, Y = nets.teacher(120)


def run(rate=0.3, data=None, **changes):
    """With dropout, BatchNorm, a schedule and L1's running means, all of which must carry over."""
    recipe = {"optimizer": optax.adam(optax.linear_schedule(0.02, 0, 30)), "penalties": eaic.L1(0.01)}
    recipe |= {"seeds": [0, 1], "epochs": 6, "batch_size": 32}

    def make(key):
        return eaic.from_nnx(nets.Regularized(nnx.Rngs(key), rate), "categorical")

    return eaic.train(make, data or eaic.Data(X, Y), **recipe | changes)


def assert_same(first, second, within=0):
    assert list(first) == list(second)
    assert first.history["loss"].tolist() == pytest.approx(second.history["loss"].tolist(), rel=within, abs=0)
    for name in first:
        for a, b in zip(
            *(jax.tree.leaves((m[name].params, m[name].state["variables"])) for m in (first, second)), strict=True
        ):
            np.testing.assert_allclose(a, b, rtol=0, atol=within)


KILLED = """
import os, pathlib, signal, sys
from eaic_jax.fitting import feeds, resuming
from tests.test_resuming import run

def hook(event, arguments):  # At the last moment of the fourth save.
    if event == "os.rename" and str(arguments[1]).endswith("save-4"):
        os.kill(os.getpid(), signal.SIGKILL)

resuming._PATIENCE = 0
sys.addaudithook(hook)
run(checkpoint=sys.argv[1], group_size=1)
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator trains one group at a time")
def test_a_run_that_is_killed_while_saving_resumes_to_the_same_models(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], capture_output=True).returncode == -signal.SIGKILL
    assert sorted(path.name[:10] for path in tmp_path.iterdir()) == ["notes.txt", "save-3", "save-4.orb"]
    epochs, epoch = [], feeds.MemoryFeed.epoch
    monkeypatch.setattr(feeds.MemoryFeed, "epoch", lambda *given: epochs.append(given[2]) or epoch(*given))
    resumed, again = run(checkpoint=tmp_path), run(checkpoint=tmp_path)
    assert epochs == [3, 4, 5]
    assert_same(resumed, run())
    assert_same(resumed, again)
    assert (len(list(tmp_path.iterdir())), (tmp_path / "notes.txt").read_text()) == (2, "mine")


def test_more_epochs_more_members_and_other_groups(tmp_path):
    run(checkpoint=tmp_path, epochs=2, seeds=[1, 2, 3])
    assert_same(run(checkpoint=tmp_path, seeds=[0, 1, 2], group_size=2), run(seeds=[0, 1, 2]), within=0.02)
    assert_same(run(checkpoint=tmp_path, seeds=[3], epochs=2), run(seeds=[3], epochs=2), within=0.02)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run(checkpoint=(folder := tmp_path_factory.mktemp("run")), epochs=2)
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 1}, "already at epoch 2"),
        ({"batch_size": 64}, "the number of steps in an epoch of 'L1.0.01., seed .' has changed"),
        ({"data": eaic.Data(X[::-1], Y[::-1])}, "the data of"),
        ({"rate": 0.1}, "the model or the optimizer of"),
        ({"optimizer": optax.adam(optax.linear_schedule(0.03, 0, 30))}, "the model or the optimizer of"),
        ({"penalties": {"L1(0.01)": eaic.L1(0.02)}}, "the penalty of"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(saved, changes, message):
    before = sorted(saved.rglob("*"))
    with pytest.raises(eaic.EAICError, match=message):
        run(checkpoint=saved, **changes)
    assert sorted(saved.rglob("*")) == before


@pytest.mark.parametrize("change", ["column", "loader", "rate", "sign"])
def test_small_changes_are_noticed(tmp_path, change):
    def train(changed):
        x, y = nets.regression(40, slopes=np.ones(300))
        x[:, 7] += changed in ("column", "loader")
        data = eaic.Data.from_batches(lambda: [(x, y)]) if change == "loader" else eaic.Data(x, y)
        model = eaic.from_function(
            nets.linear, {"w": x[0] * 0 + (-1 if changed == "sign" else 1), "b": 0.0}, "gaussian"
        )
        optimizer = optax.inject_hyperparams(optax.sgd)(1.1e-4 if changed == "rate" else 1e-4)
        return eaic.train(model, data, optimizer=optimizer, epochs=1, checkpoint=tmp_path)

    assert train(None).history.equals(train(None).history)
    with pytest.raises(eaic.EAICError, match="the data of" if change in ("column", "loader") else "the first state"):
        train(change)


def test_a_diverged_member_and_folds_carry_over(tmp_path):
    recipe = {"optimizer": optax.sgd(0.1), "penalties": [None, eaic.L2(1e6)], "epochs": 4}
    data = eaic.Data(*nets.regression())
    eaic.cross_validate(nets.make_linear, data, 2, checkpoint=tmp_path, **recipe | {"epochs": 3})
    found = eaic.cross_validate(nets.make_linear, data, 2, checkpoint=tmp_path, **recipe)
    assert found.to_frame().equals(eaic.cross_validate(nets.make_linear, data, 2, **recipe).to_frame())
    assert len(found.models.diverged) == 2
    with pytest.raises(eaic.EAICError, match="the dealing of the folds"):
        eaic.cross_validate(nets.make_linear, data, 2, checkpoint=tmp_path, fold_seed=1, **recipe)


def test_bad_folders(tmp_path, monkeypatch):
    def train(folder):
        return eaic.train(nets.make_linear, eaic.Data(*nets.regression()), epochs=1, checkpoint=folder)

    monkeypatch.setattr(resuming, "VERSION", 99)
    train(tmp_path / "newer")
    assert (
        json.loads((tmp_path / "newer/save-1/_CHECKPOINT_METADATA").read_text())["custom_metadata"]["eaic_jax"][
            "version"
        ]
        == 99
    )
    monkeypatch.undo()
    (tmp_path / "foreign/save-1").mkdir(parents=True)
    (tmp_path / "file").touch()
    cases = {"newer": "format version 99", "foreign": "can't be read as a checkpoint of train", "file": "Can't write"}
    for name, message in cases.items():
        with pytest.raises(eaic.EAICError, match=message):
            train(tmp_path / name)
    with pytest.raises(eaic.EAICError, match="must be the path of a folder"):
        train(True)
