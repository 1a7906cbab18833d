"""Checkpoints written by the real libraries."""

import json

import flax.serialization
import flax.traverse_util
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import torch

from tests import oracles

GRID = np.array([0.1, 0, 0.01, 1.96, 1, 0.3, 0.5, 0.7, 2.5, 0.03])


def weights(seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)

    def draw(*shape, spread=0.5):
        return np.asarray(rng.normal(0, spread, shape) * (rng.random(shape) > 0.1)).astype(dtype)

    layers = {f"layer_{i}": {"kernel": draw(48, 36), "bias": draw(36, spread=0.05)} for i in (0, 2, 10)}
    return layers | {"embed": {"embedding": draw(300, 48, spread=1)}, "temperature": draw()}


def flat(tree, separator="."):
    return {name: np.asarray(a) for name, a in flax.traverse_util.flatten_dict(tree, sep=separator).items()}


def as_torch(array):
    if array.dtype.itemsize > 2 or (array.dtype.kind != "f" and "float" not in array.dtype.name):
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


def as_safetensors(tree, path):
    safetensors.numpy.save_file(flat(tree), path)
    return path


def as_shards(tree, folder):
    folder.mkdir()
    tensors, places = flat(tree), {}
    for number in range(3):
        names, shard = list(tensors)[number::3], f"model-0000{number + 1}-of-00003.safetensors"
        safetensors.numpy.save_file({name: tensors[name] for name in names}, folder / shard)
        places |= dict.fromkeys(names, shard)
    index = {"metadata": {"total_size": 1}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def as_orbax(tree, path, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


def as_msgpack(tree, path):
    path.write_bytes(flax.serialization.to_bytes(tree))
    return path


def as_npz(tree, path, save=np.savez):
    with path.open("wb") as file:
        save(file, **flat(tree))
    return path


def as_state_dict(tree, path, **options):
    torch.save({name: as_torch(array) for name, array in flat(tree).items()}, path, **options)
    return path


WRITERS = {
    "safetensors": as_safetensors,
    "shards": as_shards,
    "orbax": as_orbax,
    "orbax zarr3": lambda tree, path: as_orbax(tree, path, use_zarr3=True),
    "orbax files": lambda tree, path: as_orbax(tree, path, use_ocdbt=False, use_compression=False),
    "msgpack": as_msgpack,
    "npz": as_npz,
    "npz compressed": lambda tree, path: as_npz(tree, path, np.savez_compressed),
    "torch": as_state_dict,
    "torch legacy": lambda tree, path: as_state_dict(tree, path, _use_new_zipfile_serialization=False),
}


def assert_counts(audit, tree):
    """For an audit over GRID."""
    assert audit.k == oracles.pooled(tree).size
    assert abs(audit.sigma / oracles.sigma(tree) - 1) < 1e-12
    assert audit.k_eff.tolist() == oracles.k_eff(tree, GRID * oracles.sigma(tree)).tolist()
