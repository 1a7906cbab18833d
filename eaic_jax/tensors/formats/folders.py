"""Finding the checkpoints in a folder."""

import re
from collections.abc import Iterable
from pathlib import Path

from eaic_jax.core.errors import EAICError, some_of
from eaic_jax.tensors.formats.orbax_folders import UNFINISHED, orbax_items

_SUFFIXES = (".safetensors", ".msgpack", ".npz", ".bin", ".pt", ".pth", ".pth.tar", ".ckpt")
"""In order of preference, where a folder has one model in several formats."""
_USUAL = re.compile(r"(model|(diffusion_)?(pytorch|flax)_model|adapter_model)\.[a-z]+(\.index\.json)?")
_NOT_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args|random_states)([._].*)?|\..*")
_SHARD = re.compile(r".*-\d+-of-\d+\..*")
_STEP = re.compile(r"(?P<stem>.*?)(?P<step>\d+)(?P<suffix>(\.[a-z]+)*)")
_STEP_STEM = re.compile(r"(?i)(.*(step|checkpoint|ckpt|epoch|iter|model)s?[-_=]?)?")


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
    matches = [
        match
        for match in matches
        if match["suffix"] in ("", *_SUFFIXES)
        and (_STEP_STEM.fullmatch(match["stem"]) or orbax_items(folder / match[0]))
    ]
    if len({(re.sub(r"\d+", "", match["stem"]), match["suffix"]) for match in matches}) != 1:
        return []
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match["step"]))]


def _is_finished(step: Path) -> bool:
    try:
        return step.is_file() or bool(checkpoints_in(step))
    except EAICError:
        return False


def _passed_over(names: Iterable[str], why: str) -> list[str]:
    names = sorted(names)
    return [f"Passed over, {why}: {some_of(names)}."] if names else []


def checkpoints_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The folder's one checkpoint, or those of a run from first to last, and what to tell the user."""
    if orbax_items(folder):
        return [folder], []
    names = [entry.name for entry in folder.iterdir()]
    unfinished = [name for name in names if UNFINISHED in name]
    steps = _steps(folder, [name for name in names if name not in unfinished])
    weights = {name for name in names if name.endswith(_SUFFIXES) and not _NOT_WEIGHTS.fullmatch(name)}
    if steps and not any(map(_USUAL.fullmatch, names)):
        if len(steps) > 1 and not _is_finished(steps[-1]):
            unfinished.append(steps.pop().name)
        others = _passed_over(weights - {step.name for step in steps}, "with no step's number")
        return steps, _passed_over(unfinished, "as a save in progress") + others
    if name := weights_among(names, folder):
        suffix = Path(name.removesuffix(".index.json")).suffix
        others = (other for other in weights - {name} if other.endswith(suffix) and not _SHARD.fullmatch(other))
        return [folder / name], _passed_over(others, f"in favour of {name}")
    if unfinished or UNFINISHED in folder.name:
        raise EAICError(f"{folder} has only a save in progress, or one that was interrupted. Give a finished one.")
    if {"manifest.ocdbt", "_CHECKPOINT_METADATA", "_sharding"} & set(names):
        raise EAICError(f"{folder} is an Orbax folder with no _METADATA. It is incomplete, or holds no arrays.")
    inside = sorted(name for name in names if (folder / name).is_dir() and not name.startswith("."))
    hint = f" If it is in a subfolder, name that: {', '.join(inside[:8])}." if inside else ""
    raise EAICError(f"{folder} holds no checkpoint.{hint}")
