"""safetensors files. The library validates them, and the values are read in parts from their offsets."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.tensors.formats.contents import Contents
from eaic_jax.tensors.stored import Stored, named_dtype

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tensor(path: Path, version: tuple[int, ...], data_start: int, name: str, entry: dict[str, Any]) -> Stored:
    if entry["dtype"] not in _DTYPES:
        raise EAICError(f"{name!r} holds {entry['dtype']} values, so {path} is quantized. Give the original weights.")
    offset = data_start + entry["data_offsets"][0]

    def fill(start: int, out: np.ndarray) -> None:
        with reading(path, "safetensors"), path.open("rb") as file:
            file.seek(offset + start * out.itemsize)
            if file.readinto(out.view(np.uint8).data) < out.nbytes or _version(os.fstat(file.fileno())) != version:
                raise EAICError(f"{path} changed while it was being read. Wait until its save has finished.")

    return Stored(tuple(entry["shape"]), named_dtype(_DTYPES[entry["dtype"]]), fill)


def read_safetensors(path: Path) -> Contents:
    with reading(path, "safetensors"), path.open("rb") as file:
        version, length = _version(os.fstat(file.fileno())), int.from_bytes(file.read(8), "little")
        with safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    tensors = {(name,): _tensor(path, version, 8 + length, name, entry) for name, entry in header.items()}
    return Contents(tensors, metadata=metadata)
