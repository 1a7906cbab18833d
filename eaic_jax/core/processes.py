"""What the processes of a `jax.distributed` job tell one another."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.shapes import next_power_of_two

Found = TypeVar("Found")
_LINK_WORDS = "gloo", "nccl", "coordination", "barrier", "getkeyvalue"


def spans_processes(sharding: Any) -> bool:
    """Whether other processes hold part of an array. They must all then make the same call."""
    if sharding.is_fully_addressable:
        return False
    if (count := len({device.process_index for device in sharding.device_set})) < jax.process_count():
        raise EAICError(f"An array lies on {count} of the {jax.process_count()} processes. Use a mesh that spans all.")
    return True


@contextmanager
def talking() -> Iterator[None]:
    """Says what a failure to reach another process means."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error) if isinstance(error, EAICError) else str(error)
        if "Lost touch" in str(error) or not any(word in cause.lower() for word in _LINK_WORDS):
            raise
        raise EAICError(
            f"Lost touch with another process, so there is no result. It may have died ({cause.splitlines()[0][:300]})."
        ) from error


def from_everyone(find: Callable[[], Found]) -> list[Found]:
    """Each process's result, in their order. If one fails, all do, so that none is left waiting."""
    from jax.experimental.multihost_utils import process_allgather

    try:
        found, problem = find(), None
    except Exception as error:
        found, problem = None, error
    # As bytes, since JAX would narrow 64-bit numbers on the way.
    mine = np.frombuffer(pickle.dumps((found, problem and str(problem))), np.uint8)
    with talking(), jax.set_mesh(None):
        longest = int(process_allgather(np.int32(len(mine))).max())
        everyones = process_allgather(np.pad(mine, (0, next_power_of_two(longest) - len(mine))))
    if problem:
        raise problem
    results = [pickle.loads(each.tobytes()) for each in np.asarray(everyones)]
    for process, (_, message) in enumerate(results):
        if message is not None:
            raise EAICError(f"Process {process} failed: {message}")
    return [found for found, _ in results]


def require_agreement(value: Any, problem: str) -> None:
    if any(other != value for other in from_everyone(lambda: value)):
        raise EAICError(problem)
