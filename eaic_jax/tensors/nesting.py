"""Telling the model from what a training script saves beside it, by how the checkpoint is nested."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from eaic_jax.tensors.chosen import KNOWN_COLLECTIONS, STATE
from eaic_jax.tensors.screening import OPTIMIZER, RECORD
from eaic_jax.tensors.selection import components

Keys = Mapping[str, tuple[str, ...]]
"""For each name, the keys that lead to it. A flat file's names have one each."""
COPY = "second copy of the weights"

_ROOTS = ("params", "state_dict", "model_state_dict")
_WRAPPERS = (*_ROOTS, "model", "model_state", "state", "train_state", "net", "network", "module", "weights")
_WRAPPERS += ("optimizer", "target", "fast")  # Older Flax optimizers, and Optax's lookahead, hold the model.
_OPTIMIZERS = re.compile(r"(?i)(.*_)?(opt|optim|optimi[sz]er|scheduler|(grad|amp|loss)_scaler)s?(_[dg]|_state.*|\d*)")
_COPIES = re.compile(r"(?i)(.*_)?(ema|swa|avg|averaged?|best|shadow|slow|target)(_.*)?")
_RECORDS = re.compile(
    r"(?i)(.*_)?(config|cfg|args|h(yper_?)?param(eter)?s|metrics|history|losses|stats|logs?|meta(data)?|data(set)?"
    r"|rng_states?|callbacks|loops)"
)
_LAYER_PART = re.compile(r"weight(_\w+)?|kernel|bias(_\w+)?|embedding|[wb]")


def _groups(keys: Keys, depth: int) -> dict[tuple[str, ...], list[str]]:
    """By their first components. Deeper down, "ema" or "opt" may well name a layer."""
    groups = defaultdict(list)
    for name, key in keys.items():
        parts = key if len(key) > depth else components(name)
        if len(parts) > depth and all(part in _WRAPPERS for part in parts[: depth - 1]):
            groups[tuple(parts[:depth])].append(name)
    return groups


def _has_layers(names: list[str]) -> bool:
    return any(_LAYER_PART.fullmatch(components(name)[-1]) for name in names)


def _of_group(label: str, names: list[str], keys: Keys, tensors: Mapping[str, Any]) -> str | None:
    if not any(pattern.fullmatch(label) for pattern in (_COPIES, _OPTIMIZERS, _RECORDS)):
        return None
    others, nested = keys.keys() - set(names), len(keys[names[0]]) > 1
    ours, theirs = (Counter(tensors[n].shape for n in some if tensors[n].size > 1) for some in (names, others))
    size, rest = (sum(tensors[name].size for name in some) for some in (names, others))
    if not theirs:
        return None
    if _COPIES.fullmatch(label) and ours and ours <= theirs and (2 * size >= rest or (nested and len(names) >= 4)):
        return COPY
    if nested and _OPTIMIZERS.fullmatch(label) and (not _has_layers(names) or ours.keys() == theirs.keys()):
        return OPTIMIZER
    return RECORD if nested and _RECORDS.fullmatch(label) and not _has_layers(names) else None


def _holders(keys: Keys, tensors: Mapping[str, Any]) -> set[tuple[str, ...]]:
    """The keys that are known to hold a model: a "params" collection, or a state dict inside a larger one."""
    held = defaultdict(list)
    for name, key in keys.items():
        depth = next((i + 1 for i, part in enumerate(key[:-1]) if part in _ROOTS), None)
        if depth or (len(key) > 1 and "." in key[-1]):
            held[key[: depth or -1]].append(name)
    # "params" may also be a script's settings.
    found = {key: _has_layers(names) or any(len(tensors[n].shape) > 1 for n in names) for key, names in held.items()}
    return {key for key in held if found[key] or not _has_layers(list(keys.keys() - set(held[key])))}


def beside_the_model(keys: Keys, tensors: Mapping[str, Any], declared: set[str]) -> dict[str, str]:
    """The reason for each tensor that is no part of a model. Those that are `declared` are NNX or PyTorch variables."""
    reasons, keys = {}, dict(keys)
    for depth in (1, 2, 3):
        for group, names in _groups(keys, depth).items():
            if reason := _of_group(group[-1], names, keys, tensors):
                reasons |= dict.fromkeys(names, reason)
                keys = {name: key for name, key in keys.items() if name not in reasons}
    holders, outside = _holders(keys, tensors), defaultdict(list)
    above = {holder[:i] for holder in holders for i in range(len(holder))}
    for name, key in keys.items():
        group = next(key[: i + 1] for i in range(len(key)) if key[: i + 1] not in above or i + 1 == len(key))
        if holders and group not in holders:
            outside[group].append(name)
        elif not holders and key[0] == "params" and len(key) > 1:
            reasons[name] = RECORD
    for group, names in outside.items():
        second_model = _has_layers(names) or group[-1].endswith(("params", "state_dict")) or set(names) <= declared
        if group[-1] in KNOWN_COLLECTIONS or group[-1] in _ROOTS or not second_model:
            reasons |= dict.fromkeys(names, STATE)
    return reasons


def shared_root(keys: list[tuple[str, ...]]) -> int:
    """How many leading keys only wrap the parameters, and so are no part of their names."""
    root = 0
    for depth, parts in enumerate(zip(*(key[:-1] for key in keys), strict=False)):
        if len(set(parts)) > 1:
            break
        if parts[0] in _ROOTS or (parts[0] in _WRAPPERS and depth == root):
            root = depth + 1
    return root
