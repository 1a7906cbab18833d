"""Members that train in one compiled call, and how many of them fit on a device."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eaic_jax.core.batch import Batch
from eaic_jax.core.errors import running_users_code
from eaic_jax.core.keys import is_key
from eaic_jax.core.meshes import local, put, to_host
from eaic_jax.core.placement import Placement
from eaic_jax.core.tracing import intermediates
from eaic_jax.fitting import steps
from eaic_jax.fitting.members import Entry
from eaic_jax.fitting.steps import Member, Recipe

Plan = tuple[np.ndarray, np.ndarray, float]
"""The rows for each of a member's steps, which of them count, and the scale of its loss."""
_USABLE_SHARE = 0.8
_MARGIN = 1.5  # A stack in a loop needs more for each member than one step of one member does.
_ASSUMED_MEMORY = 2**32


def _stack(*leaves: Any) -> Any:
    return jnp.stack(leaves) if is_key(leaves[0]) else np.stack(jax.device_get(leaves))


class Group:
    """One member, or several stacked under vmap. A mesh's free axes split the members, or else one member's rows."""

    def __init__(self, recipe: Recipe, entries: dict[str, Entry], placement: Placement, lane: int) -> None:
        self.names, self.draws = list(entries), [(entry.seed, entry.fold) for entry in entries.values()]
        self.stacked, self.epochs = len(entries) > 1, 0
        by_rows = placement.shares > 1 and not self.stacked
        self._recipe = dataclasses.replace(recipe, rows=placement.split()) if by_rows else recipe
        self._placement, self._lane, self._shardings = placement, lane, None
        with placement.running(), running_users_code("Starting the optimizer"):
            member = self._joined([entry.member() for entry in entries.values()])
            if placement.mesh:  # What the optimizer keeps for a tensor is split as that tensor is.
                like = {leaf.shape: leaf.sharding for leaf in jax.tree.leaves(member.params)}
                rest = placement.split() if self.stacked else placement.sharding()
                shapes = steps.start.eval_shape(recipe, self.stacked, member).optimizer_state
                kept = jax.tree.map(lambda leaf: like.get(leaf.shape, rest), shapes)
                self._shardings = jax.tree.map(lambda leaf: leaf.sharding, member)._replace(optimizer_state=kept)
            self._member: Member = steps.start(recipe, self.stacked, member, _frozen(self._shardings))

    def _joined(self, members: Sequence[Member]) -> Member:
        placement = self._placement
        if not self.stacked or not placement.mesh:
            return placement.put(jax.tree.map(_stack, *members) if self.stacked else members[0], self._lane)

        def stack(*leaves: Any) -> jax.Array:
            return put(jnp.stack(leaves), placement.split(*leaves[0].sharding.spec))

        return jax.tree.map(stack, *placement.put(members))

    def resume(self, members: Sequence[Member], epochs: int) -> None:
        with self._placement.running():
            joined, self.epochs = self._joined(members), epochs
            self._member = joined if self._shardings is None else jax.tree.map(put, joined, self._shardings)

    def run(self, plans: Sequence[Plan], data: Callable[[int], Batch]) -> np.ndarray:
        """Take a step for each row of each member's order, on a lane's data. The losses have a row for each member."""
        order, real, scale = map(np.stack, zip(*plans, strict=True)) if self.stacked else plans[0]
        with self._placement.running(), running_users_code("A training step"):
            given = self._member, order, real, data(self._lane), scale, _frozen(self._shardings)
            self._member, losses = steps.run(self._recipe, self.stacked, *given)
            return to_host(losses) if self.stacked else to_host(losses)[None]

    def _unstacked(self, tree: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(tree)
        fetched = leaves if self._placement.mesh else list(map(local, leaves))
        if not self.stacked:
            return [structure.unflatten(fetched)]
        with self._placement.running():
            return [structure.unflatten([leaf[i] for leaf in fetched]) for i in range(len(self.names))]

    def params(self) -> list[Any]:
        """Each member's, on the host unless they lie on a mesh."""
        return self._unstacked(self._member.params)

    def states(self) -> list[Any]:
        return self._unstacked(self._member.state)

    def members(self) -> list[Member]:
        return self._unstacked(self._member)


def _frozen(shardings: Member | None) -> tuple[Any, ...] | None:
    return None if shardings is None else tuple(jax.tree.leaves(shardings))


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
