"""Tensors that their own names show not to be parameters. Rules go by whole components of a name."""

import re
from collections.abc import Mapping
from typing import Any

from eaic_jax.tensors.chosen import NOT_FLOAT, STATE
from eaic_jax.tensors.selection import components, sibling
from eaic_jax.tensors.stored import as_stored, is_float

BUFFER = "buffer"
STATISTIC = "running statistic"
OPTIMIZER = "optimizer state"
RECORD = "record of the training run"

_STATISTICS = re.compile(
    r"(running|moving)_(mean|var|variance)|num_batches_tracked|embed_(avg|sum)|cluster_(size|usage)|init(ializ)?ed"
)
_BUFFERS = re.compile(
    r"position_ids|token_type_ids|(original_)?inv_freq|masked_bias|(causal|attn)_mask|(cos|sin)_cached|freqs_cis"
    r"|final_logits_bias|relative_position_index|relative_coords_table|_float_tensor|cached_(key|value)|pos_weight"
    r"|e_score_correction_bias|slope_rate|(query|key|diagonal)_decay|layer_scalar|(in|out)put_m(in|ax)"
    r"|(weight|bias)_integer|(act|fc|weight)_scaling_factor|x_m(in|ax)"
)
_TABLES = re.compile(r"pe|pos(itional)?_enc(oding)?|tril|(.*_)?mask")
_OBSERVERS = {"activation_post_process", "weight_fake_quant"}
_OPTIMIZER_PART = re.compile(r"opt(imizer)?_states?(_dict)?|param_states|(max_)?exp_avg(_sq)?|momentum_buffer")
_OPTAX_LINK = re.compile(r"(?P<chain>(.*[./])?\d+[./])(?P<field>mu|nu|trace|sum_of_squares|e_g|e_x)[./](?P<rest>.+)")
_RECORD = re.compile(r"best_.*|(last_|val_|train_|test_|global_)*(step|epoch|iter(ation)?|loss|acc(uracy)?\d*|lr)s?")


def _of_optimizer(name: str, parts: list[str], tensors: Mapping[str, Any]) -> bool:
    if any(map(_OPTIMIZER_PART.fullmatch, parts)):
        return True
    link = _OPTAX_LINK.fullmatch(name)
    if not link or link["field"] not in ("mu", "nu"):
        return bool(link)
    # "mu" alone may be a layer, as in a variational autoencoder.
    pair = all(f"{link['chain']}{field}{link['chain'][-1]}{link['rest']}" in tensors for field in ("mu", "nu"))
    return pair or all(part.isdigit() for part in components(link["chain"][:-1]))


def _starts_like_a_table(tensor: Any) -> bool:
    """The first row of a mask, or of sines and cosines, holds only 0, 1 and minus infinity or its stand-ins."""
    row = as_stored(tensor).read(0, min(tensor.shape[-1], 2**14)).astype(float)
    return bool(row.any() and ((row == 0) | (row == 1) | (row <= -1e4)).all())


def _is_buffer(name: str, parts: list[str], tensors: Mapping[str, Any]) -> bool:
    last, shape = parts[-1], tensors[name].shape
    if _BUFFERS.fullmatch(last) or _OBSERVERS.intersection(parts) or parts == ["rope", "freqs"]:
        return True
    if last == "bias":  # GPT-2's causal mask.
        return len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1
    if last.endswith(("_u", "_v")):  # Spectral normalization's vectors.
        return f"{name[:-2]}_orig" in tensors or (len(last) == 2 and "parametrizations" in parts)
    if _TABLES.fullmatch(last) and len(shape) > 1 and is_float(tensors[name].dtype):
        return _starts_like_a_table(tensors[name])
    return (last == "version" and shape == (1,)) or (last == "embed" and f"{name}_avg" in tensors)


def _is_statistic(name: str, parts: list[str], tensors: Mapping[str, Any], boxed: bool) -> bool:
    if _STATISTICS.fullmatch(parts[-1]) or "batch_stats" in parts:
        return True
    # NNX records no kinds of variable, so only the pair of names tells. Linen keeps its own out of "params".
    paired = parts[-1] in ("mean", "var") and sibling(name, "mean") in tensors and sibling(name, "var") in tensors
    return paired and (boxed or "params" not in parts or sibling(name, "scale") in tensors)


def by_name(name: str, tensors: Mapping[str, Any], boxed: bool) -> str | None:
    """Why a tensor is not a parameter, if it isn't. An NNX variable is `boxed`."""
    parts = components(name)
    if _of_optimizer(name, parts, tensors):
        return OPTIMIZER
    if _is_statistic(name, parts, tensors, boxed):
        return STATISTIC
    if _is_buffer(name, parts, tensors):
        return BUFFER
    if not is_float(tensors[name].dtype) and tensors[name].dtype.kind != "c":
        return NOT_FLOAT
    if "rngs" in parts:
        return STATE
    return RECORD if _RECORD.fullmatch(name) and tensors[name].size == 1 else None
