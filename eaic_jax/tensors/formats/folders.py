"""Finding the checkpoints in a folder."""

import re
from collections.abc import Iterable
from pathlib import Path

from eaic_jax.core.errors import EAICError
from eaic_jax.tensors.formats.orbax_folders import UNFINISHED, orbax_items

_SUFFIXES = (".safetensors", ".msgpack", ".npz", ".bin", ".pt", ".pth", ".ckpt")
"""In order of preference, where a folder has one model in several formats."""
_USUAL = re.compile(r"(model|(diffusion_)?(pytorch|flax)_model|adapter_model)\.[a-z]+(\.index\.json)?")
_NOT_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args|random_states)([._].*)?|\..*")
_SHARD = re.compile(r".*-\d+-of-\d+\..*")
_STEP = re.compile(r"(?P<stem>(.*(step|checkpoint|ckpt|epoch|iter|model)s?[-_=]?)?)(?P<step>\d+)(\.[a-z]+)?", re.I)


def weights_among(names: Iterable[str], where: object) -> str | None:
    """The file, or the index, that holds a folder's one model."""
    names = [name for name in sorted(names) if not _NOT_WEIGHTS.fullmatch(name)]
    by_format = [[name for name in names if name.removesuffix(".index.json").endswith(s)] for s in _SUFFIXES]
    for group in by_format:
        if usual := [name for name in group if _USUAL.fullmatch(name)]:
            return min(usual, key=lambda name: (name.startswith("adapter"), len(name)))
    found = [name for group in by_format for name in group]
    whole = [name for name in found if not _SHARD.fullmatch(name)]
    if found and not whole:
        raise EAICError(f"{where} has shards, such as {found[0]}, but their .index.json is missing.")
    if len({Path(name).stem for name in whole}) > 1:
        raise EAICError(f"{where} holds several checkpoints: {', '.join(whole[:5])}. Name one.")
    return whole[0] if whole else None


def _steps(folder: Path, names: list[str]) -> list[Path]:
    """Files or folders named by one stem and a number, in the order of that number."""
    matches = [match for name in names if not _NOT_WEIGHTS.fullmatch(name) and (match := _STEP.fullmatch(name))]
    matches = [match for match in matches if match[5] in (None, *_SUFFIXES)]
    if len({(match["stem"], match[5]) for match in matches}) != 1:
        return []
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match["step"]))]


def checkpoints_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The folder's one checkpoint, or those of a run from first to last, and what to tell the user."""
    if orbax_items(folder):
        return [folder], []
    names = [entry.name for entry in folder.iterdir()]
    unfinished = [name for name in names if UNFINISHED in name]
    steps = _steps(folder, [name for name in names if name not in unfinished])
    if steps and not any(map(_USUAL.fullmatch, names)):
        return steps, [f"{name} is a save in progress, and was passed over." for name in unfinished]
    if name := weights_among(names, folder):
        return [folder / name], []
    if unfinished or UNFINISHED in folder.name:
        raise EAICError(f"{folder} has only a save in progress, or one that was interrupted. Give a finished one.")
    if {"manifest.ocdbt", "_CHECKPOINT_METADATA", "_sharding"} & set(names):
        raise EAICError(f"{folder} is an Orbax folder with no _METADATA. It is incomplete, or holds no arrays.")
    inside = sorted(name for name in names if (folder / name).is_dir() and not name.startswith("."))
    hint = f" If it is in a subfolder, name that: {', '.join(inside[:8])}." if inside else ""
    raise EAICError(f"{folder} holds no checkpoint.{hint}")
