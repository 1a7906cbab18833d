"""`train`: a population over penalties x seeds."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from eaic_jax.core.batch import numbered
from eaic_jax.core.data import Data, as_data
from eaic_jax.core.devices import devices_of
from eaic_jax.core.errors import EAICError, whole_number
from eaic_jax.core.model import Model
from eaic_jax.core.penalty import Penalty
from eaic_jax.core.progress import progress
from eaic_jax.core.threads import cores
from eaic_jax.counting.grid import Grid, make_grid
from eaic_jax.fitting.feeds import Feed, make_feed
from eaic_jax.fitting.groups import Group, free_memory, most_that_fit, split_evenly
from eaic_jax.fitting.history import History, record
from eaic_jax.fitting.members import Entry, Programs, check_fit, make_entries
from eaic_jax.fitting.population import Population
from eaic_jax.likelihood.checks import check_inputs


class Settings(NamedTuple):
    optimizer: optax.GradientTransformation
    epochs: int
    batch_size: int | None
    grid: Grid
    group_size: int | None

    @classmethod
    def checked(cls, optimizer: Any, epochs: Any, batch_size: Any, r: Any, h: Any, group_size: Any) -> "Settings":
        optimizer = optax.adam(1e-3) if optimizer is None else optimizer
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise EAICError(f"optimizer must be an Optax optimizer, such as optax.adam(1e-3), but is {optimizer!r}.")
        group_size = None if group_size is None else whole_number("group_size", group_size)
        return cls(optimizer, whole_number("epochs", epochs), batch_size, make_grid(r, h).single("train"), group_size)


class _Trainer:
    def __init__(
        self, entries: dict[str, Entry], data: Data, batch_size: int | None, fold_of: np.ndarray | None
    ) -> None:
        self.entries, self.data = entries, data
        first = next(iter(entries.values())).model
        check_fit(first, data)
        devices = devices_of(first.params)
        self.device, self.float64 = devices[0], first.is_float64
        self.spread = len(devices) > 1
        self.threaded = self.device.platform == "cpu" and not self.spread
        threads = cores() if self.threaded else 1
        self.feed: Feed = make_feed(
            data, first, self.place, self.device.platform == "cpu", threads, batch_size, fold_of
        )
        self.histories = {name: History(entry.model.family) for name, entry in entries.items()}

    def place(self, tree: Any) -> Any:
        return jax.device_put(tree, None if self.spread else self.device)

    def waves(self, optimizer: optax.GradientTransformation, group_size: int | None) -> Iterator[list[Group]]:
        """Groups that train side by side: on a CPU all of them, and on an accelerator one at a time."""
        example = functools.cache(self.feed.example)
        programs, alike, plans = Programs(optimizer, example), defaultdict(list), []
        with jax.enable_x64(self.float64):
            for name, entry in self.entries.items():
                alike[programs.key(entry)].append(name)
            for (recipe, _), names in alike.items():
                most = group_size or (1 if self.threaded or self.spread or len(names) == 1 else None)
                most = most or most_that_fit(
                    recipe, self.entries[names[0]].member(), example(), free_memory(self.device), len(names)
                )
                plans += [(recipe, some) for some in split_evenly(names, most)]
        groups = (
            Group(recipe, {name: self.entries[name] for name in names}, self.place, self.float64)
            for recipe, names in plans
        )
        return iter([list(groups)]) if self.threaded else ([group] for group in groups)

    def run(self, groups: Sequence[Group], epochs: int, grid: Grid, advance: Callable[[float], None]) -> None:
        for epoch in range(epochs):
            losses, params = {}, {}
            for group, at_steps in zip(groups, self.feed.epoch(groups, epoch, advance), strict=True):
                losses.update(zip(group.names, at_steps, strict=True))
                params.update(zip(group.names, group.params(), strict=True))
            record(self.histories, losses, params, grid)
            groups = [group for group in groups if not all(self.histories[name].broken for name in group.names)]
            if epoch == 0 and all(self.histories[name].broken for name in losses):
                for first_row, batch in numbered(self.data.batches()):
                    check_inputs(batch, first_row)
            if not groups:
                return

    def models(self, group: Group) -> Iterator[tuple[str, Model]]:
        """The trained arrays go back to where the untrained ones were, while there is room."""
        for name, *trained in zip(group.names, group.params(), group.states(), strict=True):
            model = self.entries[name].model
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(trained[0]))
            crowded = self.device.platform != "cpu" and size * len(self.entries) > free_memory(self.device) // 2

            def put_back(new: Any, old: Any, crowded: bool = crowded) -> Any:
                if not isinstance(old, jax.Array):
                    return np.array(new)
                return new if crowded else jax.device_put(new, old.sharding if old.committed else None)

            params, state = jax.tree.map(put_back, tuple(trained), (model.params, model.state))
            yield name, model.replace(params=params, state=state, diverged=self.histories[name].diverged)


def train_entries(
    entries: dict[str, Entry], data: Data, settings: Settings, fold_of: np.ndarray | None = None
) -> Population:
    trainer, models = _Trainer(entries, data, settings.batch_size, fold_of), {}
    with progress("Training", len(entries) * settings.epochs) as advance:
        for groups in trainer.waves(settings.optimizer, settings.group_size):
            trainer.run(groups, settings.epochs, settings.grid, advance)
            while groups:  # Each group's memory is freed before the next is started.
                models.update(trainer.models(groups.pop()))
    seed_of = {name: entry.seed for name, entry in entries.items()}
    return Population({name: models[name] for name in entries}, seed_of, trainer.histories)


def train(
    make_model: Callable[[jax.Array], Model] | Model,
    data: Data,
    *,
    optimizer: optax.GradientTransformation | None = None,
    penalties: Iterable[Penalty | None] | Mapping[str, Penalty | None] | Penalty | None = None,
    seeds: Iterable[int] = (0,),
    epochs: int = 20,
    batch_size: int | None = None,
    r: float | None = None,
    h: float | None = None,
    group_size: int | None = None,
) -> Population:
    """Train a model for each penalty and seed, minimizing `deviance / (2 n) + penalty`.

    That is the mean cross-entropy, or half the mean squared error, plus the penalty. A member that diverges is
    flagged, and the others go on.

    Args:
        make_model: A function from a random key to an untrained Model, or a Model to go on from.
        optimizer: Any Optax optimizer. The default is `optax.adam(1e-3)`.
        penalties: Penalties, with None for no penalty, or a mapping from your own names to them.
        seeds: Each sets a member's first weights, the order of its batches and its dropout.
        batch_size: The most rows in a batch, 128 by default. A loader's batches are used as they come.
        r: The threshold for k_eff in the history, 0.1 by default; or give `h`.
        group_size: The most members to stack under vmap. By default 1 on a CPU, where each core takes a
            member, and on an accelerator as many as fit in its memory.
    """
    data, settings = as_data(data), Settings.checked(optimizer, epochs, batch_size, r, h, group_size)
    return train_entries(make_entries(make_model, penalties, seeds), data, settings)
