"""Which parameters are weights, and which of a weight's axes run over one unit's inputs."""

import math
import re
from collections.abc import Mapping

from eaic_jax.tensors.selection import components, sibling

Shapes = Mapping[str, tuple[int, ...]]

_BIAS_OR_SCALE = re.compile(r"(bias(es)?|intercept|scale|gamma|offset|shift)\d*")
_WEIGHT = re.compile(r"(w[a-z]{0,2}|weights?|kernel|embeddings?|coef[a-z]*|beta|theta|slopes?)\d*")
_SHORT_BIAS = re.compile(r"b[a-z]{0,2}\d*(_.*)?")
_NORMALIZATION = re.compile(r".*norm.*|(ln|bn|gn)(_.*|\d*)")


def are_weights(shapes: Shapes) -> list[bool]:
    """Kernels, embeddings and a linear model's slopes, as against biases, intercepts and scales.

    The name decides first, because attention's biases are matrices and a linear model's slopes are a vector.
    """
    has_matrix = any(len(shape) > 1 for shape in shapes.values())
    has_vector = any(math.prod(shape) > 1 for shape in shapes.values())

    def is_weight(name: str, shape: tuple[int, ...]) -> bool:
        *parents, last = components(name.lower())
        # In "bias_kernel" or "kernel_scale", the last word that means something says what it is.
        word = next((w for w in last.split("_")[::-1] if _BIAS_OR_SCALE.fullmatch(w) or _WEIGHT.fullmatch(w)), "")
        if _BIAS_OR_SCALE.fullmatch(word):
            return False
        if sum(size > 1 for size in shape) > 1:
            return True
        if _SHORT_BIAS.fullmatch(last) or (last == "beta" and sibling(name, "gamma") in shapes):
            return False
        if len(shape) > 1:  # A row or a column is a bias if it is the second of a layer's pair.
            return not (parents and last == "1" and sibling(name, "2") not in shapes)
        if last == "negative_slope" or (parents and _NORMALIZATION.fullmatch(parents[-1])):
            return False
        if math.prod(shape) == 1:  # Such as beta0, or a temperature.
            return bool(word) and not word.endswith("0") and not (has_vector and word in ("beta", "theta"))
        return bool(word) or not has_matrix

    return [is_weight(name, shape) for name, shape in shapes.items()]


def incoming_axes(name: str, shapes: Shapes) -> tuple[int, ...]:
    """The axes of a weight that feed one unit. Flax puts the units last.

    A layer's bias has one entry per unit, so it reveals attention's (heads, features) and stacked layers.
    """
    shape = shapes[name]
    bias = shapes.get(sibling(name, "bias"), ())
    if 0 < len(bias) < len(shape):
        for stacked in range(len(bias)):
            units = len(bias) - stacked
            if bias == shape[:stacked] + shape[-units:]:
                return tuple(range(stacked, len(shape) - units))
    if len(shape) == 3 and components(name)[-2:-1] in (["query"], ["key"], ["value"]):
        return (0,)
    return tuple(range(len(shape) - 1 if len(shape) > 1 else len(shape)))
