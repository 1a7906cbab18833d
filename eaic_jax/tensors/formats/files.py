"""Telling a file's format from its first bytes, since a name may have no suffix or the wrong one."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.tensors.formats.contents import Contents, read_json
from eaic_jax.tensors.formats.numpy_files import read_msgpack, read_npz
from eaic_jax.tensors.formats.safetensors_files import read_safetensors
from eaic_jax.tensors.formats.torch_files import read_torch

FORMATS = "safetensors, Orbax, Flax msgpack, .npz and PyTorch"
_OLD_TORCH = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # The number that starts its pickle.
_REFUSED = {
    rb"\Z": "is empty. Its save or download may not have finished.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights. Run `git lfs pull` to fetch them.",
    rb"GGUF": "is a GGUF file, whose weights are usually quantized. Give the model that it was made from.",
    rb"\x80[\x02-\x05]": "is a pickle, which could run code, so it is not read. Save the arrays as safetensors.",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not the weights. Download it again from a direct link.",
}


def _read_zip(path: Path) -> Contents:
    with reading(path, "an .npz archive or a PyTorch file"):
        archive = zipfile.ZipFile(path)
    names = archive.namelist()
    if all(name.endswith(".npy") for name in names):
        return read_npz(path, archive)
    archive.close()
    if any(name.endswith("/constants.pkl") for name in names):
        raise EAICError(f"{path} is a TorchScript program, which is not run. Save model.state_dict() instead.")
    if any(name.endswith("/data.pkl") for name in names):
        return read_torch(path, zipped=True)
    raise EAICError(f"{path} is a zip archive of an unknown format. The formats are {FORMATS}.")


def _read_weights(path: Path) -> Contents:
    with reading(path, "a checkpoint"), path.open("rb") as file:
        start = file.read(32)
    if start[5:9] == b"\0\0\0{":
        return read_safetensors(path)
    if start.startswith(b"PK"):
        return _read_zip(path)
    if _OLD_TORCH in start:
        return read_torch(path, zipped=False)
    for pattern, cause in _REFUSED.items():
        if re.match(pattern, start):
            raise EAICError(f"{path} {cause}")
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    if re.match(rb"(?s)([\x81-\x8f]|\xde..|\xdf....)[\x00-\x7f\xa0-\xbf\xd9]", start):  # A map, and its first key.
        return read_msgpack(path)
    raise EAICError(f"{path} is of an unknown format. The formats are {FORMATS}.")


def shards_of(index: Path) -> dict[str, list[str]]:
    """The tensors that an index puts in each file. Its totals are often wrong, so they are ignored."""
    places, shards = read_json(index, "an index of shards").get("weight_map"), defaultdict(list)
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise EAICError(f"{index} has no weight_map, so it is not an index of shards. Give the model's folder.")
    for name, shard in places.items():
        shards[shard].append(name)
    for shard in shards:
        # Judged by the name, because a Hub cache links each shard to a file elsewhere.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise EAICError(f"{index} names a shard outside its folder: {shard!r}.")
    return shards


def _read_sharded(index: Path) -> Contents:
    contents, shards = Contents(), shards_of(index)
    if missing := [shard for shard in shards if not (index.parent / shard).is_file()]:
        raise EAICError(f"Missing {len(missing)} of the {len(shards)} shards of {index}: {', '.join(missing[:5])}.")
    indexed = {name for names in shards.values() for name in names}
    for shard, names in shards.items():
        held = _read_weights(index.parent / shard)
        keys, wanted = {"/".join(key): key for key in held.tensors}, set(names)
        if lacking := [name for name in names if name not in keys]:
            raise EAICError(f"{index} puts {lacking[0]!r} in {shard}, which has no such tensor.")
        held.tensors = {key: held.tensors[key] for name, key in keys.items() if name in wanted or name not in indexed}
        held.reasons |= {key: "not in the index" for name, key in keys.items() if name not in indexed}
        contents.add(held)
    return contents


def read_file(path: Path) -> Contents:
    if path.suffix == ".json":
        return _read_sharded(path)
    contents = _read_weights(path)
    if (shard := re.search(r"-(\d+)-of-(\d+)\.", path.name)) and int(shard[2]) > 1:
        contents.notes.append(
            f"This is shard {int(shard[1])} of {int(shard[2])} alone. For the model, give its folder."
        )
    return contents
