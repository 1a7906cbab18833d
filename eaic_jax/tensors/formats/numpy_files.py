"""NumPy's .npz archives, read a block at a time, and Flax's msgpack files, which are read whole."""

import functools
import math
import mmap
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.tensors.formats.contents import Contents, nested_items
from eaic_jax.tensors.stored import BLOCK, Streams

_NPZ = "an .npz archive"


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)


def _blocks(path: Path, archive: zipfile.ZipFile, member: str) -> Iterator[np.ndarray]:
    with reading(path, _NPZ), archive.open(member) as file:
        shape, transposed, dtype = _header(file)
        if transposed:
            yield np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        while block := file.read(BLOCK * dtype.itemsize):
            yield np.frombuffer(block, dtype)
        raise EOFError(f"{member} ends early")


def read_npz(path: Path, archive: zipfile.ZipFile) -> Contents:
    contents, streams = Contents(), Streams()
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        with reading(path, _NPZ), archive.open(member) as file:
            shape, _, dtype = _header(file)
            if dtype.hasobject:
                raise EAICError(
                    f"{name!r} in {path} is a pickle, which could run code, so it is not read. "
                    "np.savez pickles a nested dict: flatten it first, or use safetensors."
                )
            if dtype.kind == "V" or (dtype.kind == "f" and dtype.itemsize == 1):
                raise EAICError(
                    f"{name!r} in {path} has no type of number: np.savez drops bfloat16 and float8. "
                    "Save it as float32, or use safetensors."
                )
            if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
                raise ValueError(f"the shape of {name!r} doesn't match its size")
        blocks = functools.partial(_blocks, path, archive, member.filename)
        contents.tensors[name,] = streams.tensor(shape, dtype.newbyteorder("="), blocks)
    return contents


def read_msgpack(path: Path) -> Contents:
    from flax.serialization import msgpack_restore

    with reading(path, "Flax msgpack"), path.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            leaves = nested_items(msgpack_restore(mapped))  # pyright: ignore[reportArgumentType]
        return Contents({key: np.asarray(leaf) for key, leaf in leaves if isinstance(leaf, np.ndarray | np.generic)})
