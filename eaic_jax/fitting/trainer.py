"""Running a population's members, in groups, on the devices at hand."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from eaic_jax.core.batch import numbered
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, whole_number
from eaic_jax.core.files import Location
from eaic_jax.core.meshes import is_on_mesh, local, put
from eaic_jax.core.model import Model
from eaic_jax.core.placement import Placement
from eaic_jax.core.progress import progress
from eaic_jax.counting.grid import Grid, make_grid
from eaic_jax.fitting import identity
from eaic_jax.fitting.feeds import Feed, make_feed
from eaic_jax.fitting.groups import Group, free_memory, most_that_fit, split_evenly
from eaic_jax.fitting.history import History, record
from eaic_jax.fitting.members import Entry, Programs, check_fit
from eaic_jax.fitting.population import Population
from eaic_jax.fitting.resuming import Keeper
from eaic_jax.fitting.steps import Recipe
from eaic_jax.likelihood.checks import check_inputs


class Settings(NamedTuple):
    optimizer: optax.GradientTransformation
    epochs: int
    batch_size: int | None
    grid: Grid
    group_size: int | None
    checkpoint: Location | None

    @classmethod
    def checked(
        cls, optimizer: Any, epochs: Any, batch_size: Any, r: Any, h: Any, group_size: Any, checkpoint: Any
    ) -> "Settings":
        optimizer = optax.adam(1e-3) if optimizer is None else optimizer
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise EAICError(f"optimizer must be an Optax optimizer, such as optax.adam(1e-3), but is {optimizer!r}.")
        group_size = None if group_size is None else whole_number("group_size", group_size)
        grid = make_grid(r, h).single("train")
        return cls(optimizer, whole_number("epochs", epochs), batch_size, grid, group_size, checkpoint)


class _Trainer:
    def __init__(self, entries: dict[str, Entry], data: Data, settings: Settings, fold_of: np.ndarray | None) -> None:
        self.given, self.data, self.settings = entries, data, settings
        self.placement = placement = Placement(next(iter(entries.values())).model, data)
        if placement.mesh:
            entries = {name: entry._replace(model=placement.placed(entry.model)) for name, entry in entries.items()}
        self.entries, first = entries, next(iter(entries.values())).model
        self.histories = {name: History(entry.model.family) for name, entry in entries.items()}
        with placement.running():
            check_fit(first, data, placement)
            self.feed: Feed = make_feed(data, first, placement, settings.batch_size, fold_of)
            self.example = functools.cache(self.feed.example)
            programs = Programs(settings.optimizer, self.example)
            self.keys = {name: programs.key(entry) for name, entry in entries.items()}
            self.keeper = None
            if settings.checkpoint is not None:
                self.keeper = Keeper(settings.checkpoint, self._described(fold_of), placement)
        if (most := max(map(self._epochs_done, entries))) > settings.epochs:
            raise EAICError(f"{settings.checkpoint} is already at epoch {most}, past epochs={settings.epochs}.")

    def _epochs_done(self, name: str) -> int:
        return self.keeper.epochs(name) if self.keeper else 0

    def _described(self, fold_of: np.ndarray | None) -> dict[str, dict[str, Any]]:
        grid = self.settings.grid
        common = {
            "the data": identity.of_data(self.data),
            "the number of steps in an epoch": self.feed.steps,
            "the threshold": [float(grid.values), grid.relative],
            "the dealing of the folds": None if fold_of is None else identity.digest(fold_of.tobytes()),
        }
        members = identity.of_members(self.entries, self.keys, self.example(), self.placement)
        return {name: common | own for name, own in members.items()}

    def _shared_out(self, recipe: Recipe, names: list[str]) -> Sequence[Sequence[str]]:
        placement, most = self.placement, self.settings.group_size
        if placement.mesh:
            # A member for each share of the mesh. The rest, or all if the rows are already split, share it by rows.
            size = 1 if self.data.is_split else placement.shares if not most or most >= placement.shares else 1
            whole = len(names) - len(names) % size
            return [names[start : start + size] for start in range(0, whole, size)] + [[n] for n in names[whole:]]
        if not most and not placement.on_cpu and (wanted := math.ceil(len(names) / placement.lanes)) > 1:
            member, memory = self.entries[names[0]].member(), min(map(free_memory, placement.devices))
            most = most_that_fit(recipe, member, self.example(), memory, wanted)
        return split_evenly(names, most or 1)

    def waves(self) -> Iterator[list[Group]]:
        """Groups that train side by side: on a CPU all of them, and otherwise one for each lane."""
        alike, placement = defaultdict(list), self.placement
        for name, key in self.keys.items():
            alike[key, self._epochs_done(name)].append(name)
        with placement.running():
            plans = [(key[0], some) for (key, _), names in alike.items() for some in self._shared_out(key[0], names)]
        groups = (
            Group(recipe, {name: self.entries[name] for name in names}, placement, number % placement.lanes)
            for number, (recipe, names) in enumerate(plans)
        )
        size = len(plans) if placement.on_cpu and not placement.mesh else placement.lanes
        return iter(lambda: list(itertools.islice(groups, size)), [])

    def run(self, groups: Sequence[Group], advance: Callable[[float], None]) -> None:
        histories = self.histories
        for group in groups if self.keeper else ():
            self.keeper.resume(group, histories)  # pyright: ignore[reportOptionalMemberAccess]
            advance(group.epochs * len(group.names))
        for epoch in range(self.settings.epochs):
            going = [g for g in groups if g.epochs == epoch and not all(histories[name].broken for name in g.names)]
            if not going:
                continue
            losses, params = {}, {}
            with self.placement.running():
                for group, at_steps in zip(going, self.feed.epoch(going, epoch, advance), strict=True):
                    losses.update(zip(group.names, at_steps, strict=True))
                    params.update(zip(group.names, group.params(), strict=True))
                    group.epochs += 1
                record(histories, losses, params, self.settings.grid)
                if epoch == 0 and all(histories[name].broken for name in losses):
                    for first_row, batch in numbered(self.data.batches()):
                        check_inputs(batch, first_row)
            if self.keeper:
                self.keeper.save(groups, histories, last=False)
        if self.keeper:
            self.keeper.save(groups, histories, last=True)

    def models(self, group: Group) -> Iterator[tuple[str, Model]]:
        """The trained arrays go back to where the untrained ones were, while there is room."""
        placement = self.placement
        for name, *trained in zip(group.names, group.params(), group.states(), strict=True):
            model = self.given[name].model
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(trained[0]))
            crowded = not placement.on_cpu and size * len(self.entries) > free_memory(placement.devices[0]) // 2

            def put_back(new: Any, old: Any, crowded: bool = crowded) -> Any:
                if is_on_mesh(old):
                    return put(new, old.sharding)
                if not isinstance(old, jax.Array):
                    return np.array(local(new))
                return local(new) if crowded else jax.device_put(local(new), old.sharding if old.committed else None)

            with jax.set_mesh(None):
                params, state = jax.tree.map(put_back, tuple(trained), (model.params, model.state))
            yield name, model.replace(params=params, state=state, diverged=self.histories[name].diverged)


def train_entries(
    entries: dict[str, Entry], data: Data, settings: Settings, fold_of: np.ndarray | None = None
) -> Population:
    trainer, models = _Trainer(entries, data, settings, fold_of), {}
    with progress("Training", len(entries) * settings.epochs) as advance:
        for groups in trainer.waves():
            trainer.run(groups, advance)
            while groups:  # Each group's memory is freed before the next is started.
                models.update(trainer.models(groups.pop()))
    seed_of = {name: entry.seed for name, entry in entries.items()}
    return Population({name: models[name] for name in entries}, seed_of, trainer.histories)
