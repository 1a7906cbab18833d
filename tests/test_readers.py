import json

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from hypothesis import given, settings
from hypothesis import strategies as st

import eaic_jax as eaic
from eaic_jax.counting import coded
from eaic_jax.tensors import stored
from eaic_jax.tensors.formats import orbax_folders, zarr_chunks
from tests import files, oracles
from tests.files import GRID, WRITERS, assert_counts, flat, weights


@pytest.fixture
def small_blocks(monkeypatch):
    """Stream even small Orbax tensors."""
    monkeypatch.setattr(orbax_folders, "STREAMED_FROM", 0)
    monkeypatch.setattr(zarr_chunks, "BLOCK", 500)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_format_and_type(writer, dtype, tmp_path, small_blocks):
    if writer == "torch legacy" and "float8" in dtype:
        pytest.skip("PyTorch can't read these back itself")
    tree = weights(dtype=dtype)
    path = WRITERS[writer](tree, tmp_path / "no suffix")
    if "npz" in writer and dtype.startswith(("bf", "float8")):
        with pytest.raises(eaic.EAICError, match=r"drops bfloat16|can't be read as an .npz"):
            eaic.audit(path)
        return
    assert_counts(eaic.audit(path, GRID), tree)
    assert_counts(eaic.count(path, GRID), tree)
    read = dict(eaic.parameters(path))
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in read.items()} == {
        name: (a.dtype, a.shape, a.tobytes()) for name, a in flat(tree).items()
    }


@pytest.mark.parametrize("writer", ["safetensors", "orbax", "npz"])
def test_tensors_of_several_sheets_by_each_way_of_counting(writer, counter, tmp_path, monkeypatch):
    monkeypatch.setattr(coded, "MOST_KEPT", 25_000)  # The second narrow tensor must be read again.
    rng = np.random.default_rng(0)
    tree = {
        "a": rng.normal(size=2**21 + 3).astype("f2"),
        "b": rng.normal(size=2**18 + 1).astype("f2"),
        "c": rng.normal(size=(1025, 1031)).astype("f"),
        "d": rng.normal(3, 1e-3, size=2**17 + 5).astype("f"),
        "e": np.zeros(2**17, "f"),
        "f": rng.normal(size=7),
    }
    audit = eaic.audit(WRITERS[writer](tree, tmp_path / "model"), GRID)
    assert_counts(audit, tree)
    assert audit.tensor_sigma == pytest.approx([oracles.sigma(tree[name]) for name in audit.names], rel=1e-10)


def test_empty_and_odd_arrays(tmp_path):
    tree = {"a": np.arange(12.0).reshape(3, 4).T, "b": np.arange(5, dtype=">f4"), "c": np.zeros((0, 3), "f")}
    path = files.as_npz(tree, tmp_path / "a.npz")
    assert_counts(eaic.audit(path, GRID, units=True), tree)
    assert all(np.array_equal(array, tree[name]) for name, array in eaic.parameters(path))
    assert "c" in repr(eaic.audit(files.as_safetensors({"c": tree["c"], "w": np.ones(2)}, tmp_path / "b")))


def test_msgpack_arrays_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 1000)
    assert_counts(eaic.audit(files.as_msgpack(weights(), tmp_path / "m"), GRID), weights())


def test_orbax_from_another_number_of_devices(tmp_path, small_blocks):
    oracles.run_python(
        f"""
import jax, numpy as np, orbax.checkpoint as ocp
mesh, values = jax.make_mesh((2, 3), ("a", "b")), np.arange(12 * 18 * 6, dtype="f").reshape(12, 18, 6)
specs = {{"rows": ("a",), "both": ("a", "b"), "last": (None, "a", "b"), "copies": ()}}
tree = {{name: jax.device_put(values, jax.NamedSharding(mesh, jax.P(*spec))) for name, spec in specs.items()}}
for zarr3 in (False, True):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=zarr3)).save(f"{tmp_path}/{{zarr3}}", tree)
""",
        XLA_FLAGS="--xla_force_host_platform_device_count=6",
        JAX_PLATFORMS="cpu",
    )
    for name in ("False", "True"):
        arrays = [array for _, array in eaic.parameters(tmp_path / name)]
        assert np.array_equal(arrays, [np.arange(12 * 18 * 6).reshape(12, 18, 6)] * 4)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), min_size=1, max_size=3), st.integers(1, 200), st.data()
)
def test_streamed_chunks_equal_the_array(axes, block, data):
    shape, chunk = tuple(count * side for count, side in axes), [side for _, side in axes]
    values = np.random.default_rng(block).normal(size=shape).astype("f")
    values[: chunk[0]] = 0  # Such chunks are not stored.
    metadata = {
        "chunks": chunk,
        "dtype": "<f4",
        "fill_value": 0,
        "compressor": data.draw(st.sampled_from([None, {"id": "zstd"}])),
    }
    spec = {"driver": "zarr", "kvstore": "memory://a/", "metadata": metadata}
    array = ts.open(spec, create=True, shape=shape, dtype="float32").result()
    array[...] = values
    layout = zarr_chunks.streamable_layout(shape, array.spec().to_json()["metadata"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zarr_chunks, "BLOCK", block)
        parts = list(zarr_chunks.blocks(array.kvstore, shape, values.dtype, layout, True))
    assert np.concatenate(parts, axis=None).tolist() == values.ravel().tolist()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 29), st.integers(1, 30)), max_size=20))
def test_streams_can_be_read_in_any_order(reads):
    streams = stored.Streams()
    values = [np.arange(30.0) + 100 * i for i in range(6)]
    tensors = [streams.tensor((30,), v.dtype, lambda v=v: iter(np.array_split(v, 4))) for v in values]
    for i, start, size in reads:
        assert tensors[i].read(start, size).tolist() == values[i][start : start + size].tolist()


@pytest.mark.parametrize("writer", ["safetensors", "orbax", "orbax zarr3"])
def test_memory_does_not_follow_the_largest_tensor(writer, tmp_path):
    row = np.random.default_rng(0).normal(size=2**20).astype("f2")
    path = WRITERS[writer]({"w": np.tile(row, (300, 1))}, tmp_path / "model")
    done = oracles.run_python(
        f"""
import eaic_jax as eaic, pathlib
print(eaic.audit({str(path)!r}, h=1, units=True).k_eff, eaic.diff({str(path)!r}, {str(path)!r}, h=1).k_eff_second)
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
""",
        JAX_PLATFORMS="cpu",
    )
    *counts, kilobytes = map(int, done.split())
    assert counts == [300 * np.count_nonzero(np.abs(row) > 1)] * 2
    assert kilobytes * 1024 < 300 * row.nbytes


def test_a_small_audit_needs_no_jax(tmp_path):
    path = files.as_safetensors({"w": np.arange(2.0**18), "v": np.ones(2**18, "bfloat16")}, tmp_path / "m")
    code = (
        f"import sys, eaic_jax as e; print(e.audit({str(path)!r}, h=1).k_eff, {{'jax', 'pandas'}} & set(sys.modules))"
    )
    assert oracles.run_python(code) == f"{2**18 - 2} set()"


def test_a_folder_gives_its_one_model(tmp_path):
    folder = files.as_shards(weights(), tmp_path / "model")
    files.as_safetensors(weights(1), folder / "consolidated.safetensors")
    files.as_state_dict(weights(2), folder / "pytorch_model.bin")
    (folder / "checkpoint-5").mkdir()
    for source in (folder, folder / "model.safetensors.index.json"):
        assert_counts(eaic.audit(source, GRID), weights())
    assert "shard 2 of 3 alone" in eaic.audit(folder / "model-00002-of-00003.safetensors").findings[0]


def test_the_index_decides_and_links_are_followed_last(tmp_path):
    folder = files.as_shards(weights(), tmp_path / "snapshot")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    del index["weight_map"]["temperature"]
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    audit = eaic.audit(folder, GRID)
    assert audit.excluded == {"temperature": "not in the index"}
    assert_counts(audit, weights() | {"temperature": None})


def test_orbax_items_and_its_newer_interface(tmp_path):
    from orbax.checkpoint import v1

    items = {"params": ocp.args.StandardSave(weights()), "opt_state": ocp.args.StandardSave(weights(1))}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(7, args=ocp.args.Composite(**items, extra=ocp.args.JsonSave({"a": 1})))
    v1.save(tmp_path / "new", jax.tree.map(np.asarray, weights()))
    for path in ("run", "run/7", "run/7/params", "new"):
        audit = eaic.audit(tmp_path / path, GRID)
        assert_counts(audit, weights())
        assert set(audit.names) == set(flat(weights()))


def test_a_folder_says_what_it_passes_over(tmp_path):
    for seed, name in enumerate(["epoch=0-step=9.pth.tar", "epoch=1-step=10.pth.tar", "best.pt"]):
        files.as_state_dict(weights(seed), tmp_path / name)
    audit = eaic.audit(tmp_path, GRID)
    assert_counts(audit, weights(1))
    assert audit.source.endswith("step=10.pth.tar")
    assert "'best.pt'" in audit.findings[0]
    (tmp_path / "run").mkdir()
    files.as_orbax(weights(), tmp_path / "run/mlp_2")
    (tmp_path / "run/mlp_3").mkdir()
    assert_counts(eaic.audit(tmp_path / "run", GRID), weights())
    (tmp_path / "tuned/checkpoint-3").mkdir(parents=True)
    files.as_shards(weights(), tmp_path / "tuned/checkpoint-2")
    assert "in progress: 'checkpoint-3'" in eaic.audit(tmp_path / "tuned").findings[0]
