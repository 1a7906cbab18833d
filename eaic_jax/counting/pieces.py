"""Tensors cut into pieces that lie in one place, without copying them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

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
    if array.sharding.num_devices == 1:
        return [array]
    if not array.is_fully_addressable:
        raise EAICError("A tensor is spread over several processes. Count it where one process holds it all.")
    return [shard.data for shard in array.addressable_shards if shard.replica_id == 0]


def locate(arrays: Sequence[Any]) -> tuple[list[Piece], list[Piece]]:
    """The pieces in host memory, as NumPy views, and those on accelerators. Replicas appear once."""
    on_host, on_devices = [], []
    # Asking each of thousands of tensors for its device would take longer than counting them.
    nowhere_else = jax.device_count() == 1 and not is_accelerator(jax.devices()[0])
    try:
        for number, array in enumerate(arrays):
            if nowhere_else or isinstance(array, np.ndarray | np.generic | Tracer):
                on_host.append((number, np.asarray(array)))
                continue
            if array.is_deleted():
                raise RuntimeError("Array has been deleted.")
            for shard in _shards(array):
                if is_accelerator(shard.device):
                    on_devices.append((number, shard))
                else:
                    on_host.append((number, np.asarray(shard)))
    except jax.errors.TracerArrayConversionError:
        raise EAICError("This runs on the host, so it can't be traced. Inside jit or vmap, use eaic.ops.") from None
    except RuntimeError as error:
        raise EAICError(f"A tensor can't be read. If it was donated, pass the current one. {error}") from error
    return [piece for piece in on_host if piece[1].size], [piece for piece in on_devices if 0 not in piece[1].shape]
