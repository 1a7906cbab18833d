"""A checkpoint's tensors under the names that `count` would give them, and which of them are parameters."""

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.tensors import copies, nesting, quantization, screening
from eaic_jax.tensors.chosen import STATE
from eaic_jax.tensors.formats import opening
from eaic_jax.tensors.formats.contents import Contents, Key
from eaic_jax.tensors.stored import as_stored

OWN_KEY = "eaic_jax"
"""The entry that `save` adds to a safetensors file's metadata."""
OWN_VERSION = 2
"""A file of one Model has version 1, and a file of several has 2."""


@dataclasses.dataclass
class Checkpoint:
    label: str
    tensors: dict[str, Any]
    """Parameters or not."""
    reasons: dict[str, str]
    """For those that aren't."""
    root: str = ""
    """What the parameters' stored names start with, such as "params."."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    quantized: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What `save` knew of the Model."""


def _named(contents: Contents, label: str) -> tuple[dict[Key, str], set[str]]:
    """The name for each key, and the names of the NNX variables, which drop their last key."""
    children = Counter(key[:-1] for key in contents.tensors)
    boxed = {key for key in contents.tensors if len(key) > 1 and key[-1] == "value" and children[key[:-1]] == 1}
    names = {key: ".".join(key[:-1] if key in boxed else key) for key in contents.tensors}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise EAICError(f"{label} has two tensors that are both named {twice[0]!r}.")
    return names, {names[key] for key in boxed}


def _own_record(path: Path, text: str) -> dict[str, Any]:
    with reading(path, "a saved Model"):
        record = json.loads(text)
        if record["version"] > OWN_VERSION:
            raise EAICError(
                f"{path} has format version {record['version']}, from a newer eaic_jax. Upgrade to read it."
            )
        if "members" in record:
            return record | {"state": [], "dispersions": 0, "members": list(map(dict, record["members"]))}
        return record | {"state": list(map(str, record["state"])), "dispersions": int(record["dispersions"])}


def _with_masks_applied(checkpoint: Checkpoint, storages: dict[str, Any]) -> set[str]:
    """Gives the names of the products."""
    masked = copies.masked_weights({n: t for n, t in checkpoint.tensors.items() if n not in checkpoint.quantized})
    for dense, (mask, name, product) in masked.items():
        del checkpoint.tensors[dense]
        checkpoint.tensors[name] = product
        checkpoint.reasons[mask] = "pruning mask, applied to its weight"
        if dense in checkpoint.reasons:
            checkpoint.reasons[name] = checkpoint.reasons.pop(dense)
        if dense in storages:
            storages[name] = storages.pop(dense)
    return {name for _, name, _ in masked.values()}


def open_checkpoint(path: Path, label: str) -> Checkpoint:
    contents = opening.read(path)
    names, boxed = _named(contents, label)
    tensors = {names[key]: tensor for key, tensor in contents.tensors.items()}
    if OWN_KEY in contents.metadata:  # It says which are parameters, so nothing need be guessed.
        record = _own_record(path, contents.metadata[OWN_KEY])
        reasons = dict.fromkeys(filter(tensors.__contains__, record["state"]), STATE)
        return Checkpoint(label, tensors, reasons, record=record)
    # In a flat file, slashes stand for nesting.
    keys = {name: key if len(key) > 1 else tuple(name.split("/")) for key, name in names.items()}
    reasons = {name: reason for name in tensors if (reason := screening.by_name(name, tensors, name in boxed))}
    reasons |= {names[key]: reason for key, reason in contents.reasons.items() if key in names}
    declared = boxed | {names[key] for key in contents.declared}
    reasons |= nesting.beside_the_model({n: key for n, key in keys.items() if n not in reasons}, tensors, declared)
    quantized = [name for name in quantization.quantized(tensors) if reasons.get(name) != screening.OPTIMIZER]
    if not quantized and (method := opening.quantization_method(path)):
        raise EAICError(f"{label} is quantized with {method}, its config.json says. Give the weights from before that.")
    reasons = {name: reason for name, reason in reasons.items() if name not in quantized}
    checkpoint = Checkpoint(label, tensors, reasons, quantized=quantized, notes=contents.notes)
    if kept := [name for name in tensors if name not in reasons]:
        depth = nesting.shared_root([keys[name][: len(keys[name]) - (name in boxed)] for name in kept])
        checkpoint.root = kept[0][: sum(len(part) + 1 for part in keys[kept[0]][:depth])]
    storages = {names[key]: storage for key, storage in contents.storages.items() if key in names}
    masked = _with_masks_applied(checkpoint, storages)
    parameters = {name: tensor for name, tensor in tensors.items() if name not in reasons and name not in quantized}
    if (devices := copies.replicas(parameters)) > 1:
        alike = {name: as_stored(tensor) for name, tensor in tensors.items() if tensor.shape[:1] == (devices,)}
        tensors |= {name: tensor.part(0, tensor.shape[1:]) for name, tensor in alike.items()}
        parameters = {name: tensors[name] for name in parameters}
        checkpoint.notes.append(f"The model is stored {devices} times along a first axis, as for pmap. It counts once.")
    checkpoint.ties = copies.ties(parameters, storages, masked)
    if applied := masked - checkpoint.ties.keys():
        checkpoint.notes.append(f"PyTorch's pruning masks were applied to {len(applied):,} of the tensors.")
    if masked & checkpoint.ties.keys():
        checkpoint.notes.append("A pruned weight is tied to another use of it, where its values still count.")
    reasons |= {name: f"tied to {kept.removeprefix(checkpoint.root)}" for name, kept in checkpoint.ties.items()}
    if 2 * sum("lora_" in name.lower() for name in parameters) > len(parameters) and not any(
        "base_layer" in name for name in parameters
    ):
        checkpoint.notes.append("This is a LoRA adapter. It holds none of the base model's weights.")
    return checkpoint
