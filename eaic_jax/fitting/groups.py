"""Members that train in one compiled call, and how many of them fit on a device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.errors import running_users_code
from eaic_jax.core.tracing import intermediates
from eaic_jax.fitting import steps
from eaic_jax.fitting.members import Entry
from eaic_jax.fitting.steps import Member, Recipe
from eaic_jax.tensors.named import is_key

Plan = tuple[np.ndarray, np.ndarray, float]
"""The rows for each of a member's steps, which of them count, and the scale of its loss."""
_USABLE_SHARE = 0.8
_MARGIN = 1.5  # A stack in a loop needs more for each member than one step of one member does.
_ASSUMED_MEMORY = 2**32


def _stack(*leaves: Any) -> Any:
    return jnp.stack(leaves) if is_key(leaves[0]) else np.stack(jax.device_get(leaves))


class Group:
    """One member, or several stacked under vmap."""

    def __init__(self, recipe: Recipe, entries: dict[str, Entry], place: Callable[[Any], Any], float64: bool) -> None:
        self.names, members = list(entries), {name: entry.member() for name, entry in entries.items()}
        self.draws = [(entry.seed, entry.fold) for entry in entries.values()]
        self.stacked = len(members) > 1
        self._recipe, self._float64 = recipe, float64
        with jax.enable_x64(float64), running_users_code("Starting the optimizer"):
            joined = jax.tree.map(_stack, *members.values()) if self.stacked else members[self.names[0]]
            self._member: Member = steps.start(recipe, self.stacked, place(joined))

    def run(self, plans: Sequence[Plan], data: Batch) -> np.ndarray:
        """Take a step for each row of each member's order. The losses have a row for each member."""
        order, real, scale = map(np.stack, zip(*plans, strict=True)) if self.stacked else plans[0]
        with jax.enable_x64(self._float64), running_users_code("A training step"):
            self._member, losses = steps.run(self._recipe, self.stacked, self._member, order, real, data, scale)
            return np.asarray(losses) if self.stacked else np.asarray(losses)[None]

    def _unstacked(self, tree: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(tree)
        fetched = [leaf if is_key(leaf) else np.asarray(leaf) for leaf in leaves]
        if not self.stacked:
            return [structure.unflatten(fetched)]
        return [structure.unflatten([leaf[i] for leaf in fetched]) for i in range(len(self.names))]

    def params(self) -> list[Any]:
        """Each member's, on the host."""
        return self._unstacked(self._member.params)

    def states(self) -> list[Any]:
        return self._unstacked(self._member.state)


def free_memory(device: Any) -> int:
    stats = device.memory_stats() or {}
    return int(_USABLE_SHARE * (stats.get("bytes_limit", _ASSUMED_MEMORY) - stats.get("bytes_in_use", 0)))


def most_that_fit(recipe: Recipe, member: Member, batch: Batch, memory: int, wanted: int) -> int:
    """How many members to stack. The compiler is asked only if they wouldn't fit were nothing ever freed."""
    with running_users_code("A training step"):
        traced = steps.step.trace(recipe, steps.start.eval_shape(recipe, False, member), batch, 1.0)
        values = (*traced.jaxpr.in_avals, *intermediates(traced.jaxpr))
        each = sum(math.prod(value.shape) * value.dtype.itemsize for value in values)
        if each * wanted > memory and (needs := traced.lower().compile().memory_analysis()):
            planned = needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes
            each = min(each, _MARGIN * planned)
    return min(max(int(memory / each), 1), wanted)


def split_evenly(names: Sequence[str], most: int) -> list[Sequence[str]]:
    size = math.ceil(len(names) / math.ceil(len(names) / most))
    return [names[start : start + size] for start in range(0, len(names), size)]
