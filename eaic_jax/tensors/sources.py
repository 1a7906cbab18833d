"""The parameters of any source: a tree in memory, or a checkpoint."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from eaic_jax.core.errors import EAICError, some_of
from eaic_jax.core.files import is_location
from eaic_jax.tensors import stacks
from eaic_jax.tensors.checkpoints import Checkpoint, open_checkpoint
from eaic_jax.tensors.chosen import NOT_SELECTED, Tensors
from eaic_jax.tensors.formats.opening import find
from eaic_jax.tensors.screening import BUFFER, STATISTIC
from eaic_jax.tensors.selection import Patterns, as_patterns, natural_order, select
from eaic_jax.tensors.stored import Stored, is_float


def _in_memory(source: Any) -> Checkpoint:
    from eaic_jax.core.model import Model
    from eaic_jax.tensors.named import named_tensors

    tensors = named_tensors(source, "*")
    named = dict(zip(tensors.names, tensors.arrays, strict=True))
    if len(named) < len(tensors.arrays):
        raise EAICError("Two leaves of this tree have the same dotted name. Rename one.")
    record = {"dispersions": source.family.dispersions} if isinstance(source, Model) else {}
    return Checkpoint(type(source).__name__, named, tensors.excluded, record=record)


def checkpoints_of(source: Any) -> list[Callable[[], Checkpoint]]:
    """A function that opens each step of a run, or the source's one checkpoint."""
    if not is_location(source):
        return [functools.partial(_in_memory, source)]
    paths, notes = find(source)

    def opened(path: Any) -> Checkpoint:
        checkpoint = open_checkpoint(path, os.fspath(source if os.fspath(source).startswith("hf:/") else path))
        checkpoint.notes += notes
        return checkpoint

    return [functools.partial(opened, path) for path in paths]


def unstacked(checkpoint: Checkpoint) -> Checkpoint:
    """With the layers of each stacked tensor as tensors of their own."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if name not in checkpoint.reasons}
    places, tensors = stacks.stacked_modules(shapes), {}
    for name, tensor in checkpoint.tensors.items():
        tensors |= stacks.layers_of(name, tensor, places[name]) if name in places else {name: tensor}
    if checkpoint.quantized or len(tensors) != len(checkpoint.tensors) + sum(shapes[n][0] - 1 for n in places):
        return checkpoint  # The new names would clash.
    return dataclasses.replace(checkpoint, tensors=tensors)


def _chosen(checkpoint: Checkpoint, include: Patterns, exclude: Patterns) -> list[bool]:
    """An `include` pattern that matches parameters narrows the count to those. One that matches none adds to it."""
    names = list(checkpoint.tensors)
    usual = np.array([name not in checkpoint.reasons for name in names], bool)
    narrowed, added = [], np.zeros(len(names), bool)
    for pattern in as_patterns("include", include) or ():
        hits = np.array(select(names, pattern, None))
        if (hits & usual).any() and pattern != "*":
            narrowed.append(hits)
            continue
        floats = hits & [is_float(tensor.dtype) for tensor in checkpoint.tensors.values()]
        if not floats.any():
            raise EAICError(f"include={pattern!r} matches only tensors that aren't floats, which can't be counted.")
        # Asking for a whole module, such as an averaged copy, is not asking for its statistics.
        weights = floats & [checkpoint.reasons.get(name) not in (BUFFER, STATISTIC) for name in names]
        added |= weights if weights.any() and pattern != "*" else floats
    return select(names, None, exclude, ((usual & np.any(narrowed or [usual], axis=0)) | added).tolist())


def choose(checkpoint: Checkpoint, include: Patterns, exclude: Patterns) -> Tensors:
    if "members" in checkpoint.record:
        raise EAICError(f"{checkpoint.label} holds several models. Load it with eaic.load, and give one of them.")
    label, marks = checkpoint.label, _chosen(checkpoint, include, exclude)
    kept = {name: tensor for (name, tensor), mark in zip(checkpoint.tensors.items(), marks, strict=True) if mark}
    if quantized := [name for name in checkpoint.quantized if name in kept]:
        raise EAICError(
            f"{label} is quantized, so its stored numbers are not its weights: {some_of(quantized)}. "
            "Give the weights from before quantization, or exclude those layers."
        )
    if unreal := [name for name, tensor in kept.items() if not is_float(tensor.dtype.newbyteorder("="))]:
        raise EAICError(f"Only real floats can be counted, but {label} has complex ones: exclude {some_of(unreal)}.")
    reasons = dict.fromkeys(checkpoint.tensors, NOT_SELECTED) | checkpoint.reasons
    excluded = {name: reasons[name] for name in sorted(reasons.keys() - kept.keys(), key=natural_order)}
    if not any(tensor.size for tensor in kept.values()):
        why = ", ".join(f"{reason} ({count:,})" for reason, count in Counter(excluded.values()).most_common(4))
        raise EAICError(f"No parameters are left in {label}. " + (f"Left out: {why}." if why else "It has no tensors."))
    short = [name.removeprefix(checkpoint.root) for name in kept]
    names = short if len(set(short)) == len(short) else list(kept)
    return Tensors(list(kept.values()), names.copy, excluded)


def tensors_of(source: Any, include: Patterns = None, exclude: Patterns = None) -> Tensors:
    """Of a run, the last step's."""
    if is_location(source):
        return choose(checkpoints_of(source)[-1](), include, exclude)
    from eaic_jax.tensors.named import named_tensors

    return named_tensors(source, include, exclude)


def parameters(source: Any, *, include: Patterns = None, exclude: Patterns = None) -> list[tuple[str, Any]]:
    """The (name, array) pairs that `count` counts.

    Args:
        source: A pytree of JAX or NumPy arrays, an NNX module or state, Linen variables, a TrainState or a Model.
            Or the path of a checkpoint, whose parameters are then all read into memory.
        include: Glob patterns. Only parameters that match one are taken.
        exclude: Glob patterns. Parameters that match one are left out.
    """
    everything = None if is_location(source) else "*"  # With a GLM's intercept.
    tensors = tensors_of(source, everything if include is None else include, exclude)
    arrays = (np.asarray(array) if type(array) is Stored else array for array in tensors.arrays)
    return list(zip(tensors.names, arrays, strict=True))
