"""Tensors cut into pieces that lie in one place, without copying them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from eaic_jax.core.errors import EAICError

Piece = tuple[int, Any]
"""The number of a tensor, and some of its values."""


def windows(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut an array along its leading axes into parts of at most `most` values."""
    inner = math.prod(shape[1:])
    if math.prod(shape) <= most:
        yield ()
    elif inner <= most:
        for start in range(0, shape[0], most // inner):
            yield (slice(start, min(start + most // inner, shape[0])),)
    else:
        for row in range(shape[0]):
            for window in windows(shape[1:], most):
                yield (slice(row, row + 1), *window)


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def _shards(array: Any) -> list[Any]:
    if not array.is_fully_addressable:
        raise EAICError("A tensor is spread over several processes. Count it where one process holds it all.")
    return [shard.data for shard in array.addressable_shards if shard.replica_id == 0]


def locate(arrays: Sequence[Any]) -> tuple[list[Piece], list[Piece]]:
    """The pieces in host memory, as NumPy views, and those on accelerators. Replicas appear once."""
    on_host, on_devices = [], []
    for number, array in enumerate(arrays):
        if isinstance(array, np.ndarray | np.generic):
            on_host.append((number, np.asarray(array)))
            continue
        if isinstance(array, jax.core.Tracer):
            raise EAICError("This runs on the host, so it can't be traced. Inside jit or vmap, use eaic.ops.")
        if array.is_deleted():
            raise EAICError(
                "A tensor was deleted, most likely donated to a jitted call. Pass the current ones."
            )
        whole = isinstance(array.sharding, jax.sharding.SingleDeviceSharding)
        for shard in [array] if whole else _shards(array):
            if is_accelerator(shard.device):
                on_devices.append((number, shard))
            else:
                on_host.append((number, np.asarray(shard)))
    return [piece for piece in on_host if piece[1].size], [piece for piece in on_devices if piece[1].size]
