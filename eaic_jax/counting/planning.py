"""Which way of counting serves which tensors."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eaic_jax.core.threads import cores
from eaic_jax.counting import plain
from eaic_jax.counting.coded import Coded
from eaic_jax.counting.method import FEW, Method, Piece
from eaic_jax.tensors.stored import Stored

LARGE_NARROW = 2**17
"""From this size, a 16-bit tensor repays a histogram of its own."""
_WORTH_LOADING_JAX = 2**27
"""Values to sort per core, on which the kernels win back the second that it takes to load JAX and compile them."""
_counted_without_jax = 0


def _is_coded(array: Any) -> bool:
    return array.itemsize < 4 and array.size >= LARGE_NARROW and array.dtype.isnative


def _needs_no_jax(arrays: Sequence[Any], thresholds: int) -> bool:
    """Whether this process, which has not loaded JAX, is still better off without it."""
    global _counted_without_jax
    if "jax" in sys.modules or not all(isinstance(array, Stored | np.ndarray) for array in arrays):
        return False
    _counted_without_jax += sum(
        array.size // (2 if _is_coded(array) else 4 if thresholds <= FEW else 1) for array in arrays
    )
    return _counted_without_jax < _WORTH_LOADING_JAX * cores()


def _on_host(
    pieces: list[Piece], advance: Callable[[float], None], kernel: Any, wide: Callable[..., Method]
) -> list[Method]:
    if 0 < len(pieces) <= 32 and sum(array.size for _, array in pieces) <= plain.SMALL:
        return [plain.Direct(pieces, advance)]
    coded, single, double = [], [], []
    for piece in pieces:
        (coded if _is_coded(piece[1]) else double if piece[1].itemsize == 8 else single).append(piece)
    kinds = (functools.partial(Coded, kernel=kernel), coded), (wide, single), (wide, double)
    return [kind(held, advance) for kind, held in kinds if held]


def plan(arrays: Sequence[Any], thresholds: int, advance: Callable[[float], None]) -> list[Method]:
    if _needs_no_jax(arrays, thresholds):
        pieces = [piece for piece in enumerate(arrays) if piece[1].size]
        return _on_host(pieces, advance, plain.code_histogram, plain.Sorted)
    from eaic_jax.core.meshes import are_shared
    from eaic_jax.counting import device, host
    from eaic_jax.counting.everywhere import Everywhere
    from eaic_jax.counting.pieces import locate

    def here() -> list[Method]:
        on_host, on_devices = locate(arrays, shared)
        on_devices, fetched = device.worth_compiling(on_devices, thresholds)
        methods = _on_host(on_host + fetched, advance, host.code_histogram, host.Packed)
        return [*methods, device.OnDevice(on_devices, advance)] if on_devices else methods

    shared = are_shared(arrays)
    return [Everywhere(here, [array.shape for array in arrays])] if shared else here()
