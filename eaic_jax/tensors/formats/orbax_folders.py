"""Orbax checkpoints, read through TensorStore, so that neither the model nor its devices are needed."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.tensors.formats.contents import Contents, read_json
from eaic_jax.tensors.stored import Streams, named_dtype

STREAMED_FROM = 2**24
"""Bytes. TensorStore reads a smaller tensor whole."""
UNFINISHED = ".orbax-checkpoint-tmp"
_KIND = "an Orbax checkpoint"
_CACHE = {"total_bytes_limit": 2**26}


def orbax_items(folder: Path) -> list[Path]:
    """The folders of arrays that make up one checkpoint, if this is one."""
    if (folder / "_METADATA").is_file():
        return [folder]
    if (folder / "_CHECKPOINT_METADATA").is_file() or (folder / "default" / "_METADATA").is_file():
        return sorted(item for item in folder.iterdir() if (item / "_METADATA").is_file() or UNFINISHED in item.name)
    return []


def _blocks(item: Path, array: Any, dtype: np.dtype, zeros_are_omitted: bool) -> Iterator[np.ndarray]:
    from eaic_jax.tensors.formats import zarr_chunks

    with reading(item, _KIND):
        large = array.size * dtype.itemsize >= STREAMED_FROM and array.shape
        if large and (layout := zarr_chunks.streamable_layout(array.shape, array.spec().to_json()["metadata"])):
            yield from zarr_chunks.blocks(array.kvstore, array.shape, dtype, layout, zeros_are_omitted)
        else:
            yield array.read().result()


def _read_item(item: Path, streams: Streams) -> Contents:
    import tensorstore as ts

    metadata, contents = read_json(item / "_METADATA", _KIND), Contents()
    zeros_are_omitted = not metadata.get("store_array_data_equal_to_fill_value")
    with reading(item, _KIND):
        spec: Any = {"driver": "file", "path": f"{item.absolute()}/"}
        if metadata.get("use_ocdbt", (item / "manifest.ocdbt").exists()):
            spec = {"driver": "ocdbt", "base": spec}
        # The cache is for the index of the arrays. Without it, each of them would read the index again.
        store, opening = ts.KvStore.open(spec, context=ts.Context({"cache_pool": _CACHE})).result(), {}
        for entry in metadata["tree_metadata"].values():
            key, value = tuple(str(part["key"]) for part in entry["key_metadata"]), entry["value_metadata"]
            if value["skip_deserialize"] or value["value_type"] == "string":
                continue
            if {"", ".."} & set(".".join(key).split("/")):
                raise EAICError(f"{item} names an array outside its folder: {'.'.join(key)!r}.")
            options = {
                "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
                "fill_missing_data_reads": zeros_are_omitted,
                "cache_pool": {"total_bytes_limit": 0},
            }
            opening[key] = ts.open(options, kvstore=store / f"{'.'.join(key)}/", read=True)
        for key, future in opening.items():
            array = future.result()
            dtype = named_dtype(array.dtype.name)
            blocks = functools.partial(_blocks, item, array, dtype, zeros_are_omitted)
            contents.tensors[key] = streams.tensor(array.shape, dtype, blocks)
    return contents


def read_orbax(folder: Path) -> Contents:
    contents, streams, items = Contents(), Streams(), orbax_items(folder)
    for each in (folder, *items, *[folder.absolute().parent] * (items == [folder])):
        if UNFINISHED in each.name:
            raise EAICError(f"{each} is a save in progress, or one that was interrupted. Give a finished checkpoint.")
    for item in items:
        bare = item == folder or item.name in ("default", "pytree")
        contents.add(_read_item(item, streams), () if bare else (item.name,))
    return contents
