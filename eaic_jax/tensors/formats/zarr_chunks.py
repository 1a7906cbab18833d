"""The values of a zarr array in C order, decompressed a block at a time.

Orbax writes each device's shard as one chunk of up to 2 GB, and TensorStore decompresses only whole chunks. A walk
through the array in C order meets each chunk's values in their stored order, so a stream for each chunk is enough.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import zstandard

from eaic_jax.core.shapes import spans, windows
from eaic_jax.tensors.stored import BLOCK

_READ_BYTES = 2**22
"""For all the open chunks together."""


class Layout(NamedTuple):
    chunk: tuple[int, ...]
    prefix: str
    separator: str
    compressed: bool


def streamable_layout(shape: tuple[int, ...], metadata: dict[str, Any]) -> Layout | None:
    """None unless the chunks tile the array, and each is little-endian values in C order, plain or under zstd."""
    if metadata["zarr_format"] == 2:
        chunk, prefix, separator = metadata["chunks"], "", metadata["dimension_separator"]
        codecs = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        usual = metadata["order"] == "C" and not metadata["dtype"].startswith(">")
    else:
        chunk, prefix, separator = metadata["chunk_grid"]["configuration"]["chunk_shape"], "c/", "/"
        steps = metadata["codecs"]
        options = steps[0].get("configuration", {})
        if len(steps) == 1 and options.get("chunk_shape") == chunk and options.get("index_location") != "start":
            steps = options["codecs"]  # A shard of one chunk is that chunk, followed by an index.
        codecs = [step["name"] for step in steps if step["name"] != "bytes"]
        usual = metadata["chunk_key_encoding"] == {"name": "default"}
        usual &= all(step.get("configuration", {}).get("endian") != "big" for step in steps)
    tiled = not any(size % part for size, part in zip(shape, chunk, strict=True))
    return (
        Layout(tuple(chunk), prefix, separator, bool(codecs)) if usual and tiled and codecs in ([], ["zstd"]) else None
    )


class _Value:
    """One value of a key-value store, as a file."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key, self._position = store, key, 0

    def read(self, size: int) -> bytes:
        try:
            data = self._store.read(self._key, byte_range=slice(self._position, self._position + size)).result().value
        except ValueError as error:  # The store doesn't tell a value's length.
            if not str(error).startswith("OUT_OF_RANGE"):
                raise
            data = self._store.read(self._key, byte_range=slice(self._position, None)).result().value
        self._position += len(data)
        return data


def _open(store: Any, key: str, layout: Layout, read_size: int, may_be_missing: bool) -> Any:
    if store.read(key, byte_range=slice(0, 0)).result().state == "missing":
        if may_be_missing:
            return None
        raise LookupError(f"the chunk {store.path}{key} is missing")
    value: Any = _Value(store, key)
    return zstandard.ZstdDecompressor().stream_reader(value, read_size) if layout.compressed else value


def blocks(
    store: Any, shape: tuple[int, ...], dtype: np.dtype, layout: Layout, zeros_are_omitted: bool
) -> Iterator[np.ndarray]:
    read_size = max(_READ_BYTES * math.prod(layout.chunk[1:]) // math.prod(shape[1:]), 2**16)
    streams = {}
    for window in windows(shape, BLOCK):
        covered = spans(shape, window)
        block = np.zeros([len(span) for span in covered], dtype)
        axes = list(zip(covered, layout.chunk, strict=True))
        for index in itertools.product(*(range(span[0] // side, span[-1] // side + 1) for span, side in axes)):
            starts = [(i * side - span[0], side) for i, (span, side) in zip(index, axes, strict=True)]
            place = block[tuple(slice(max(start, 0), start + side) for start, side in starts)]
            if index not in streams:
                key = layout.prefix + layout.separator.join(map(str, index))
                streams[index] = _open(store, key, layout, read_size, zeros_are_omitted)
            if streams[index] is not None:
                place[...] = np.frombuffer(streams[index].read(place.nbytes), dtype, place.size).reshape(place.shape)
            if all(start + side <= len(span) for (start, side), span in zip(starts, covered, strict=True)):
                del streams[index]
        yield block
