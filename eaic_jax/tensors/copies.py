"""Weights that a checkpoint stores twice, or in two parts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from eaic_jax.tensors.stored import BLOCK, Stored, as_stored, combined

_EMBEDDING = re.compile(r"embed|(^|[._/])(emb|wte|shared)([._/]|$)", re.IGNORECASE)
_HEAD = re.compile(
    r"head|logits|vocab_projector|lm_loss|embed_out|(^|[./])(decoder|output(_projection|_layer)?|proj_out|generator|fc_out)[./]\w+$"
)
_SHARED = re.compile(r"shared|decoder|target|tgt")
_POSITIONS = re.compile(r"pos(ition|[._/]|$)|wpe", re.IGNORECASE)
_MASKED = (
    (re.compile(r"(.*)_orig"), r"\1_mask", r"\1"),  # torch.nn.utils.prune
    (re.compile(r"(.*)parametrizations\.(\w+)\.original"), r"\1parametrizations.\2.0.mask", r"\1\2"),  # torch.ao
)


def _equal_bytes(first: Any, second: Any) -> bool:
    """Whether two tensors are the same, and not merely both constant."""
    a, b, varied = as_stored(first), as_stored(second), False
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    # Most pairs differ at once, so the first look is short.
    for start, stop in itertools.pairwise([0, *range(min(1024, a.size), a.size, BLOCK), a.size]):
        ours, theirs = (each.read(start, stop - start).view(f"u{a.itemsize}") for each in (a, b))
        if not np.array_equal(ours, theirs):
            return False
        varied = varied or bool((ours != ours[:1]).any())
    return varied


def replicas(tensors: Mapping[str, Any]) -> int:
    """How many equal copies of the whole model lie along a first axis."""
    firsts = {tensor.shape[:1] for tensor in tensors.values()}
    if len(firsts) != 1 or len(tensors) < 2 or any(len(tensor.shape) < 2 for tensor in tensors.values()):
        return 1
    largest = as_stored(max(tensors.values(), key=lambda tensor: tensor.size))
    count, shape = largest.shape[0], (largest.size // max(largest.shape[0], 1),)
    equal = all(_equal_bytes(largest.part(0, shape), largest.part(i * shape[0], shape)) for i in range(1, count))
    return count if equal and len(largest.shape) > 2 else 1


def _may_share(first: str, second: str) -> bool:
    """Two towers that start from one model have equal embeddings too, without being tied."""
    return bool(_HEAD.search(first) or _HEAD.search(second) or _SHARED.search(first) or _SHARED.search(second))


def _standing(name: str) -> tuple[bool, bool]:
    """Of tied names, the embedding's is the one to keep, as it is in files that store only one."""
    return not _EMBEDDING.search(name), "embed_tokens" in name or "decoder" in name


def ties(tensors: Mapping[str, Any], storages: Mapping[str, Any], masked: set[str]) -> dict[str, str]:
    """For each second copy, the tensor that it is tied to.

    Equal bytes prove nothing in general, since fresh norms and biases are alike. They do for an embedding and a head.
    """
    found, owners, embeddings = {}, {}, defaultdict(list)
    for name in sorted(tensors, key=lambda name: (name in masked, _standing(name))):
        tensor = tensors[name]
        if name in storages and tensor.size and owners.setdefault(storages[name], name) != name:
            found[name] = owners[storages[name]]
        elif len(tensor.shape) == 2 and not _POSITIONS.search(name):
            is_embedding = _EMBEDDING.search(name)
            alike = embeddings[tensor.shape] if is_embedding or _HEAD.search(name) else []
            candidates = (other for other in alike if _may_share(other, name))
            if original := next((other for other in candidates if _equal_bytes(tensors[other], tensor)), None):
                found[name] = original
            elif is_embedding:
                alike.append(name)
    for name in [name for name in tensors if name.endswith(".decoder.bias") and name not in found]:
        original = name.removesuffix("decoder.bias") + "bias"  # BERT's head holds its bias under two names.
        if original in tensors and original not in found and np.array_equal(tensors[original], tensors[name]):
            found[name] = original
    return found


def masked_weights(tensors: Mapping[str, Any]) -> dict[str, tuple[str, str, Stored]]:
    """For each dense weight that PyTorch prunes by a mask: the mask's name, the product's name, and the product."""
    found = {}
    for (name, tensor), (pattern, mask_name, plain_name) in itertools.product(tensors.items(), _MASKED):
        match = pattern.fullmatch(name)
        if match and (mask := match.expand(mask_name)) in tensors and tensors[mask].shape == tensor.shape:
            product = combined(tensor, tensors[mask], tensor.dtype, lambda a, b: np.multiply(a, b, out=a))
            found[name] = mask, match.expand(plain_name), product
    return found
