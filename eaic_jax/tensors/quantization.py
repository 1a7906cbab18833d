"""Recognizing quantized weights, whose stored numbers are not the weights."""

import re
from collections.abc import Mapping
from typing import Any

from eaic_jax.tensors.selection import components, sibling
from eaic_jax.tensors.stored import is_float

_QUANTIZED = re.compile(
    r"qweight|qzeros|qvalue|W_q|(nested_)?(absmax|quant_map)|quant_state|SCB|weight_packed|_packed_params"
)
_SCALES = re.compile(r"weight_scale(_inv|_2)?|scale_weight")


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
