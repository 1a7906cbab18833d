"""Layers that a scan or a vmap has stacked along a first axis, as one tensor for each layer."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from eaic_jax.tensors.selection import components
from eaic_jax.tensors.stored import Stored

MOST_LAYERS = 1024
_VECTORS = ("bias", "scale", "b", "offset")
_MATRICES = ("kernel", "w")
_SCANNED = re.compile(r"(?i).*(scan|vmap|stacked).*|((?!.*conv).*_)?(layers|blocks)|(encoder|decoder)_?block")


def _is_stacked(part: str, members: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether every tensor of a module has the same first axis, and that is one more than such a layer has."""
    first = next(iter(members.values()))
    if any(len(shape) < 2 or shape[0] != first[0] for shape in members.values()) or not 1 < first[0] <= MOST_LAYERS:
        return False
    leaves = [(components(name)[-1], shape) for name, shape in members.items()]
    kernels = [shape for leaf, shape in leaves if leaf in _MATRICES]
    if not kernels or any(len(shape) < 3 for shape in kernels):
        return False
    vectors = [shape for leaf, shape in leaves if leaf in _VECTORS]
    # Attention's (heads, features) bias goes with a kernel of three axes that ends in both.
    if vectors:
        return bool(_SCANNED.fullmatch(part)) or not all(
            any(kernel[1:] == shape for kernel in kernels) for shape in vectors
        )
    return bool(_SCANNED.fullmatch(part)) and not all(len(s) == 4 and s[0] == s[1] for s in kernels)


def stacked_modules(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """For each stacked tensor, where in its name the layer's number belongs."""
    if not any(components(name)[-1] in _MATRICES for name in shapes):
        return {}
    modules = defaultdict(dict)
    for name, shape in shapes.items():
        for end in [match.end() for match in re.finditer(r"[./]", name)] or [0]:
            modules[name[:end]][name] = shape
    found = {}
    for prefix in sorted(modules, key=len):
        members, part = modules[prefix], components(prefix[:-1])[-1]
        listed = all(components(name[len(prefix) :])[0].isdigit() for name in members)
        if not listed and _is_stacked(part, members):
            # The outermost such module, unless all it holds is one that is named as a stack.
            outer = found.get(next(iter(members)))
            if outer is None or (_SCANNED.fullmatch(part) and len(members) == len(modules[prefix[:outer]])):
                found |= dict.fromkeys(members, len(prefix))
    return found


def layers_of(name: str, tensor: Any, place: int) -> dict[str, Any]:
    """Named as the layers of a list would be, so that they match a checkpoint that was not scanned."""
    shape, mark = tensor.shape[1:], name[place - 1] if place else "."
    tensor = tensor if type(tensor) is Stored else np.asarray(tensor)
    return {
        f"{name[:place]}{i}{mark}{name[place:]}": (
            tensor.part(i * math.prod(shape), shape) if type(tensor) is Stored else tensor[i]
        )
        for i in range(tensor.shape[0])
    }
