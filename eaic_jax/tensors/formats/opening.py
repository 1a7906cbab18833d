"""From what a user names to the contents of each checkpoint there."""

import os
from pathlib import Path

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.core.files import Location
from eaic_jax.tensors.formats.contents import Contents, read_json
from eaic_jax.tensors.formats.files import read_file
from eaic_jax.tensors.formats.folders import checkpoints_in
from eaic_jax.tensors.formats.hub import download
from eaic_jax.tensors.formats.orbax_folders import read_orbax


def find(location: Location) -> tuple[list[Path], list[str]]:
    """One checkpoint, or the steps of a run in order, and what to tell the user."""
    text = os.fspath(location)
    if text.startswith("hf:/"):  # A Path keeps only one of the two slashes.
        return [download(f"hf://{text[3:].lstrip('/')}")], []
    path = Path(text).expanduser()
    with reading(path, "a checkpoint"):
        if "://" in text:
            raise EAICError(f"{text} is not on this machine. Copy it here, or give an hf://org/name address.")
        if not text or not path.exists():
            hint = f" For a model on the Hugging Face Hub, write hf://{text}." if len(path.parts) == 2 else ""
            raise EAICError(f"{text!r} doesn't exist.{hint * (not path.suffix[1:].isalpha())}")
        if path.is_dir():
            return checkpoints_in(path)
        if not path.is_file():
            raise EAICError(f"{text} is not an ordinary file. A checkpoint is read twice, so it can't be a pipe.")
    return [path], []


def read(path: Path) -> Contents:
    """A checkpoint that `find` gave. A step's folder still has to be searched."""
    while path.is_dir() and (inner := find(path)[0][-1]) != path:
        path = inner
    return read_orbax(path) if path.is_dir() else read_file(path)


def quantization_method(path: Path) -> str | None:
    """According to the config.json that lies with a checkpoint."""
    config = (path if path.is_dir() else path.parent) / "config.json"
    try:
        settings = read_json(config, "JSON").get("quantization_config")
    except EAICError:  # The weights don't depend on it, and their names show quantization too.
        return None
    return str(settings.get("quant_method", "an unnamed method")) if settings and isinstance(settings, dict) else None
