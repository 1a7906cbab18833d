"""Which of a checkpoint's tensors are not parameters, judged by whole components of their names, and by shapes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from eaic_jax.tensors.chosen import KNOWN_COLLECTIONS, NOT_FLOAT, STATE
from eaic_jax.tensors.selection import components, sibling
from eaic_jax.tensors.stored import is_float

BUFFER = "buffer"
STATISTIC = "running statistic"
OPTIMIZER = "optimizer state"
AVERAGE = "averaged copy of the weights"
RECORD = "record of the training run"

_STATISTICS = re.compile(r"(running|moving)_(mean|var|variance)|num_batches_tracked")
_BUFFERS = re.compile(
    r"position_ids|token_type_ids|(original_)?inv_freq|masked_bias|(causal|attn)_mask|(cos|sin)_cached|freqs_cis"
    r"|final_logits_bias|relative_position_index|relative_coords_table|_float_tensor|cached_(key|value)"
)
_OPTIMIZER_PART = re.compile(r"opt(imizer)?_states?(_dict)?|param_states|(max_)?exp_avg(_sq)?|momentum_buffer")
_OPTIMIZER_ROOT = re.compile(r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|(grad|amp|loss)_scaler)(_[dg]|_state.*|\d*)")
_AVERAGE_ROOT = re.compile(r"(.*_)?(ema|swa)(_.*)?")
_RECORD = re.compile(r"(best_|last_|val_|train_|test_|global_)*(step|epoch|iter(ation)?|loss|acc(uracy)?\d*|lr)s?")
_ROOTS = ("params", "state_dict", "model_state_dict")
"""Keys that hold all the parameters, so that what lies beside them is something else."""
_WRAPPERS = (*_ROOTS, "model", "model_state", "state", "train_state", "net", "network", "module", "target", "optimizer")
_QUANTIZED = re.compile(
    r"qweight|qzeros|qvalue|W_q|(nested_)?(absmax|quant_map)|quant_state|SCB|weight_packed|_packed_params"
)
_SCALES = re.compile(r"weight_scale(_inv|_2)?|scale_weight")


def _twin(name: str, this: str, that: str) -> str:
    return re.sub(rf"(?<![^./]){this}(?=[./])", that, name, count=1)


def _of_optimizer(name: str, parts: list[str], tensors: Mapping[str, Any]) -> bool:
    if any(map(_OPTIMIZER_PART.fullmatch, parts)):
        return True
    # Older Flax optimizers hold the model itself.
    if len(parts) > 1 and _OPTIMIZER_ROOT.fullmatch(parts[0].lower()) and parts[1] not in ("model", "target"):
        return True
    moment = re.search(r"(?<![^./])\d+[./](mu|nu|trace)[./]", name)  # A link of an Optax chain.
    return bool(
        moment and (moment[1] == "trace" or {_twin(name, "mu", "nu"), _twin(name, "nu", "mu")} <= tensors.keys())
    )


def _is_buffer(name: str, parts: list[str], tensors: Mapping[str, Any]) -> bool:
    last, shape = parts[-1], tensors[name].shape
    if last == "bias":  # GPT-2's causal mask.
        return len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1
    if last.endswith(("_u", "_v")):  # Spectral normalization's vectors.
        return f"{name[:-2]}_orig" in tensors or (len(last) == 2 and "parametrizations" in parts)
    return bool(_BUFFERS.fullmatch(last)) or (last == "version" and shape == (1,)) or parts == ["rope", "freqs"]


def _by_name(name: str, tensors: Mapping[str, Any]) -> str | None:
    parts = components(name)
    if _of_optimizer(name, parts, tensors):
        return OPTIMIZER
    # NNX records no kinds of variable, so only the pair of names tells.
    paired = parts[-1] in ("mean", "var") and {sibling(name, "mean"), sibling(name, "var")} <= tensors.keys()
    if _STATISTICS.fullmatch(parts[-1]) or "batch_stats" in parts or (paired and "params" not in parts):
        return STATISTIC
    if _is_buffer(name, parts, tensors):
        return BUFFER
    if not is_float(tensors[name].dtype) and tensors[name].dtype.kind != "c":
        return NOT_FLOAT
    if "rngs" in parts:
        return STATE
    return RECORD if _RECORD.fullmatch(name) and tensors[name].size == 1 else None


def _beside_roots(keys: Mapping[str, tuple[str, ...]], boxed: set[str]) -> Iterable[str]:
    """Names that lie beside a key which holds the parameters."""
    holders = {key[:i]: part for key in keys.values() for i, part in enumerate(key[:-1]) if part in _ROOTS}
    for name, key in keys.items():
        for i, part in enumerate(key):
            # In an NNX module, "params" may be one attribute among others.
            if key[:i] in holders and part not in _ROOTS and (name not in boxed or part in KNOWN_COLLECTIONS):
                yield name


def screen(tensors: Mapping[str, Any], keys: Mapping[str, tuple[str, ...]], boxed: set[str]) -> dict[str, str]:
    """The reason for each tensor that is not a parameter. `keys` lead to them, and NNX variables are `boxed`."""
    reasons = {name: reason for name in tensors if (reason := _by_name(name, tensors))}
    left = {name: keys[name] for name in tensors if name not in reasons}
    averaged = [name for name in left if any(_AVERAGE_ROOT.fullmatch(part) for part in _leading(name, left[name]))]
    if len(averaged) < len(left):
        reasons |= dict.fromkeys(averaged, AVERAGE)
        left = {name: key for name, key in left.items() if name not in reasons}
    reasons |= dict.fromkeys(_beside_roots(left, boxed), STATE)
    if any(key[0] in _WRAPPERS and "." in key[1] for key in left.values() if len(key) > 1):  # A nested state dict.
        reasons |= {name: RECORD for name, key in left.items() if len(key) == 1 and "." not in name}
    return reasons


def _leading(name: str, key: tuple[str, ...]) -> list[str]:
    """The first component of a name, and the first after any wrapper. Deeper down, "ema" may name a layer."""
    parts = components(name)[:-1]
    return parts[: 2 if len(key) > 1 and key[0] in _WRAPPERS else 1]


def shared_root(keys: list[tuple[str, ...]]) -> int:
    """How many leading keys only wrap the parameters, and so are no part of their names."""
    root = 0
    for depth, parts in enumerate(zip(*(key[:-1] for key in keys), strict=False)):
        if len(set(parts)) > 1:
            break
        if parts[0] in _ROOTS or (parts[0] in _WRAPPERS and depth == root):
            root = depth + 1
    return root


def quantized(tensors: Mapping[str, Any]) -> list[str]:
    """The tensors that hold quantized weights, or that are needed to decode them."""
    found = {}
    for name, tensor in tensors.items():
        parts = components(name)
        weight, floats = sibling(name, "weight"), is_float(tensor.dtype)
        if marker := next(filter(_QUANTIZED.fullmatch, parts), None):
            owner = name[: name.rindex(marker)]
            found |= dict.fromkeys([owner[:-1], f"{owner}weight", f"{owner}scales", name])
        elif _SCALES.fullmatch(parts[-1]) and weight in tensors and tensors[weight].itemsize == 1:
            found |= dict.fromkeys([weight, name])
        elif not floats and tensor.dtype.kind not in "bc" and len(tensor.shape) > 1:
            if re.fullmatch(r"weight|kernel|embedding|w|_data|.*_blocks", parts[-1]):
                found[name] = None
        elif tensor.dtype.name.startswith(("float4_", "float6_", "float8_e8m0")):
            found[name] = None
    return [name for name in found if name in tensors]
