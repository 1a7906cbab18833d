"""Tensors cut into pieces that lie in one place, without copying them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from eaic_jax.core.errors import EAICError
from eaic_jax.counting.method import Piece
from eaic_jax.tensors.stored import Stored


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def _shards(array: Any) -> list[Any]:
    if array.sharding.num_devices == 1:
        return [array]
    return [shard.data for shard in array.addressable_shards if shard.replica_id == 0]


def locate(arrays: Sequence[Any], shared: bool) -> tuple[list[Piece], list[Piece]]:
    """The pieces in host memory, as NumPy views, and those on accelerators. Replicas appear once.

    If processes share the work, the first takes the tensors that each has a copy of.
    """
    on_host, on_devices = [], []
    # Asking each of thousands of tensors for its device would take longer than counting them.
    nowhere_else = jax.device_count() == 1 and not is_accelerator(jax.devices()[0])
    try:
        for number, array in enumerate(arrays):
            if shared and jax.process_index() and getattr(array, "is_fully_addressable", True):
                continue
            if type(array) is Stored:
                on_host.append((number, array))
                continue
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
