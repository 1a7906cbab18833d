import csv
import json
import os
import pickle
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import eaic_jax as eaic
from eaic_jax.auditing import units
from tests import files, oracles
from tests.files import GRID, flat, weights

PUBLIC = json.loads((Path(__file__).parent / "reference/checkpoints.json").read_text())


@pytest.fixture
def path(tmp_path):
    return files.as_safetensors(weights(), tmp_path / "model.safetensors")


@pytest.mark.skipif(not os.environ.get("EAIC_TEST_DOWNLOADS"), reason="set EAIC_TEST_DOWNLOADS=1 to download 750 MB")
@pytest.mark.parametrize("model", PUBLIC, ids=lambda model: model["repo"])
def test_public_models(model):
    address, grid = f"hf://{model['repo']}", list(map(float, model["k_eff"]))
    audit = eaic.audit(address, grid)
    assert (audit.k, audit.k_eff.tolist()) == (model["k"], list(model["k_eff"].values()))
    assert audit.sigma == pytest.approx(model["sigma"], rel=1e-11)
    assert set(audit.excluded) == set(model["excluded"])
    offline = f"import eaic_jax as eaic; print(eaic.audit('{address}/{model['file']}', {grid}).k_eff.tolist())"
    assert oracles.run_python(offline, HF_HUB_OFFLINE="1") == str(audit.k_eff.tolist())


@pytest.mark.parametrize(("by", "depth"), [("tensor", None), ("layer", None), ("layer", 1), ("total", None)])
def test_every_column(path, by, depth):
    tree, table = weights(), eaic.audit(path, GRID, depth=depth).to_frame(by)
    everything, h = oracles.pooled(tree), GRID * oracles.sigma(tree)
    parts = {"tensor": flat(tree), "layer": tree, "total": {0: tree}}[by]
    assert len(table) == len(parts) * len(GRID)
    for name, part in parts.items():
        rows, values = table if by == "total" else table.loc[name], oracles.pooled(part)
        assert rows["k_eff"].tolist() == oracles.k_eff(part, h).tolist()
        assert rows["h"].to_numpy() == pytest.approx(h)
        assert (set(rows["k"]), set(rows["zeros"])) == ({values.size}, {(values == 0).sum()})
        assert rows["below_share"].to_numpy() == pytest.approx([np.mean(abs(values) <= each) for each in h])
        if values.size > 1:
            assert rows["gaussian_share"].to_numpy() == pytest.approx(stats.halfnorm.cdf(h, 0, oracles.sigma(part)))
        if by != "total":
            expected = ((values - everything.mean()) ** 2).sum() / (everything.var() * everything.size)
            assert rows["variance_share"].to_numpy() == pytest.approx(expected)


def test_layers_at_each_depth():
    names = ["m.h.10.a.w", "m.h.2.a.w", "m.h.2.b.w", "m.embed.w", "scale"]
    tree = {name: np.arange(3.0) for name in names}
    found = {depth: list(eaic.audit(tree, depth=depth).to_frame("layer").index) for depth in (None, 1, 2, 9)}
    assert found[None] == ["m.embed", "m.h.2", "m.h.10", "scale"]
    assert (found[1], found[2]) == (["m", "scale"], ["m.embed", "m.h", "scale"])
    assert found[9] == ["m.embed", "m.h.2.a", "m.h.2.b", "m.h.10.a", "scale"]


@settings(max_examples=30)
@given(st.lists(st.integers(2, 5), min_size=2, max_size=4), st.booleans(), st.integers(1, 60), st.integers(0, 99))
def test_rows_and_columns_wholly_below(shape, flax, block, seed):
    rng = np.random.default_rng(seed)
    array = (rng.normal(size=shape) ** 5).astype(["f4", "f8", "bfloat16"][seed % 3])
    axes = (len(shape) - 2, len(shape) - 1) if flax else (0, 1)
    h = np.abs(array.astype(float)).ravel()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "BLOCK", block)
        found = eaic.audit({"kernel" if flax else "weight": array, "z": np.zeros(3)}, h=h, units=True).units
    for axis, total, below in zip(axes, found[::2], found[1::2], strict=True):
        largest = np.abs(np.moveaxis(array.astype(float), axis, 0)).reshape(shape[axis], -1).max(axis=1)
        assert total.tolist() == [shape[axis], 0]
        assert below.tolist() == [(largest <= h[:, None]).sum(axis=1).tolist(), [0] * len(h)]


def test_attentions_units():
    query, out = np.ones((6, 2, 3), "f"), np.ones((2, 3, 6), "f")
    query[:, 1, 2] = out[0, 1] = 0
    table = eaic.audit({"query": {"kernel": query}, "out": {"kernel": out}}, h=0, units=True).to_frame()
    assert table[["rows", "rows_below", "columns", "columns_below"]].to_numpy().tolist() == [[6, 1, 6, 0], [6, 0, 6, 1]]


def test_findings_and_one_screen():
    rng = np.random.default_rng(0)
    tree = {f"a.long.name.for.a.block.{i}.weight": rng.normal(size=(50, 100)) for i in range(80)}
    tree["a.long.name.for.a.block.41.weight"][:40] = 0
    plain = eaic.audit(tree, np.geomspace(0.001, 3, 256), units=True, log_likelihood=-1e9)
    assert "block.41 (8" in plain.findings[2]
    assert not any("sets sigma" in finding for finding in plain.findings)
    loud = eaic.audit(tree | {"embed.weight": rng.normal(0, 30, (100, 100))})
    assert any(finding.startswith("embed.weight sets sigma") for finding in loud.findings)
    for text in (repr(plain), repr(loud)):
        assert len(text.splitlines()) <= 40
        assert max(map(len, text.splitlines())) <= 100
        assert "not proven useless" in text
        assert "eaic.sweep" in text
    assert len(repr(plain.table("tensor")).splitlines()) == 3 + 80 * 256
    assert repr(pickle.loads(pickle.dumps(plain))) == repr(plain)


def test_constant_weights(tmp_path, command):
    audit = eaic.audit({"w": np.zeros((3, 3))}, h=[0, np.inf], units=True)
    assert (audit.k_eff.tolist(), audit.zeros) == ([0, 0], 9)
    path = files.as_safetensors({"w": np.zeros(3)}, tmp_path / "m")
    outputs = [command("audit", path, "--h", "0,inf", "--format", style)[1] for style in ("json", "csv", "table")]
    assert json.loads(outputs[0])["h"] == [0, None]
    assert not any(word in text.lower() for text in outputs for word in ("nan,", " nan", "infinity"))


def test_criteria(path):
    audit = eaic.audit(path, [0.1, 1], log_likelihood=-100.25)
    assert (audit.aic, audit.eaic.tolist()) == (2 * audit.k + 200.5, (2 * audit.k_eff + 200.5).tolist())
    assert eaic.audit(path).aic is None
    with pytest.raises(eaic.EAICError, match="log_likelihood"):
        eaic.audit(path, log_likelihood=np.nan)


@pytest.mark.parametrize("form", ["manager", "files", "list", "folders"])
def test_steps_share_the_first_ones_h(form, tmp_path, command):
    steps = {5: weights(), 40: weights() | {"temperature": np.float32(1000)}, 300: weights(1)}
    sources = [tmp_path]
    if form == "manager":
        with ocp.CheckpointManager(tmp_path) as manager:
            for step, tree in steps.items():
                manager.save(step, args=ocp.args.StandardSave(tree))
        (tmp_path / "301.orbax-checkpoint-tmp").mkdir()
    elif form == "folders":
        for step, tree in steps.items():
            files.as_shards(tree, tmp_path / f"checkpoint-{step}")
    else:
        paths = [files.as_safetensors(tree, tmp_path / f"step_{step}.safetensors") for step, tree in steps.items()]
        sources = sorted(paths) if form == "list" else sources  # As a shell orders them.
    audit, h = eaic.audit(sources, GRID), GRID * oracles.sigma(steps[5])
    files.assert_counts(audit, steps[300])
    assert audit.steps.k_eff.tolist() == [oracles.k_eff(tree, h).tolist() for tree in steps.values()]
    assert audit.steps.sigma == pytest.approx([oracles.sigma(tree) for tree in steps.values()])
    assert audit.steps.zeros.tolist() == [(oracles.pooled(tree) == 0).sum() for tree in steps.values()]
    assert ("in progress" in audit.findings[0]) == (form == "manager")
    assert len(eaic.plot(audit).axes[1].lines[0].get_ydata()) == 3
    assert "3 checkpoints at one h" in command("audit", *sources)[1]
    rows = csv.DictReader(command("audit", *sources, "--format", "csv")[1].splitlines())
    assert [int(row["k_eff"]) for row in rows] == audit.steps.k_eff[:, 0].tolist()


def test_the_command(path, command, tmp_path):
    tree, options = weights(), ["--r", "0.01,0.1, 1", "--log-likelihood", "-7.5", "--units"]
    k_eff = oracles.k_eff(tree, np.array([0.01, 0.1, 1]) * oracles.sigma(tree))
    status, out, error = command("audit", path, *options, "--format", "json", "--plot", tmp_path / "a.png")
    found = json.loads(out)
    assert (status, error, found["k_eff"], found["eaic"]) == (0, "", k_eff.tolist(), (2 * k_eff + 15.0).tolist())
    assert (found["k"], found["excluded"]) == (oracles.pooled(tree).size, {})
    assert np.sum([layer["k_eff"] for layer in found["layers"]], axis=0).tolist() == k_eff.tolist()
    assert {tensor["name"] for tensor in found["tensors"]} == set(flat(tree))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader(command("audit", path, "--h", "0.1:10:3", "--format", "csv")[1].splitlines()))
    assert sum(int(row["k_eff"]) for row in rows if float(row["h"]) == 1) == oracles.k_eff(tree, 1)
    assert f"{k_eff[1]:,}" in command("audit", path)[1]
    assert "embed.embedding  not selected" in command("audit", path, "--exclude", "embed", "--by", "excluded")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--r", "a"], "not a grid"),
        (["--r", "0,01"], "not a grid"),
        (["--r", "0:1:5"], "not a grid"),
        (["--r", "-1"], "not negative"),
        (["--r", "1", "--h", "1"], "Both r and h"),
        (["--by", "step"], "several checkpoints"),
        (["--plot", "a.txt"], ".png"),
        (["--html", "no/such/a.html"], "doesn't exist"),
    ],
)
def test_bad_options(path, command, options, message):
    status, out, error = command("audit", path, *options)
    assert (status, out) == (2, "")
    assert message in error
