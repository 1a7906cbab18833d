"""From penalties and seeds to the members of a population, checked and sorted by the program that they need."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from eaic_jax.core.batch import Batch, numbered
from eaic_jax.core.data import Data
from eaic_jax.core.errors import EAICError, concerning, running_users_code, whole_number
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.penalty import Penalty
from eaic_jax.core.placement import Placement
from eaic_jax.counting.counts import count
from eaic_jax.fitting.steps import Member, Recipe, batch_loss
from eaic_jax.likelihood.checks import check_response
from eaic_jax.likelihood.chunks import Chunker

MOST_MEMBERS = 2**16


class Entry(NamedTuple):
    model: Model
    """Untrained, with its penalty."""
    seed: int
    fold: int | None = None
    """The one that it must not see."""

    def member(self) -> Member:
        # Explicit types, so that one program serves a member alone and in a population.
        penalty = jax.tree.map(np.float64, self.model.penalty)
        params = jax.tree.map(lambda a: np.float64(a) if isinstance(a, float) else a, self.model.params)
        return Member(params, self.model.state, penalty, np.uint32(self.seed), np.uint32(0))


def _named_penalties(penalties: Any) -> dict[str, Penalty | None]:
    if penalties is None or isinstance(penalties, Penalty) or not isinstance(penalties, Iterable):
        penalties = [penalties]
    if isinstance(penalties, Mapping):
        named = [(str(name), penalty) for name, penalty in penalties.items()]
    else:
        named = [("no penalty" if penalty is None else str(penalty), penalty) for penalty in penalties]
    for _, penalty in named:
        if penalty is not None and not isinstance(penalty, Penalty):
            raise EAICError(f"penalties holds {penalty!r}. Give None or penalties, such as eaic.L1(1e-4).")
    _refuse_repeats("penalties", [name for name, _ in named])
    return dict(named)


def _refuse_repeats(what: str, values: list[Any]) -> None:
    if not values:
        raise EAICError(f"{what} is empty, so there is nothing to train. Give at least one.")
    if len(set(values)) < len(values):
        repeated = next(value for i, value in enumerate(values) if value in values[:i])
        raise EAICError(f"{what} holds {repeated} twice. Drop one, so that each member has its own name.")


def make_entries(
    make_model: Callable[[jax.Array], Model] | Model, penalties: Any, seeds: Iterable[int]
) -> dict[str, Entry]:
    """Every penalty x seed. The penalties of one seed start from the same weights."""
    if not isinstance(seeds, Iterable):
        raise EAICError(f"seeds must list the seeds, such as [{seeds!r}] or range({seeds!r}).")
    named = _named_penalties(penalties)
    listed = [whole_number("Each seed", seed, 0) for _, seed in zip(range(MOST_MEMBERS + 1), seeds, strict=False)]
    if len(listed) * len(named) > MOST_MEMBERS or max(listed, default=0) >= 2**32:
        raise EAICError(f"A population has at most {MOST_MEMBERS:,} members, with seeds below 2^32.")
    _refuse_repeats("seeds", listed)
    models = {}
    for seed in listed:
        made = make_model(jax.random.key(seed)) if _is_factory(make_model) else make_model  # pyright: ignore[reportCallIssue]
        with concerning("make_model must be a function from a random key to a Model"):
            models[seed] = as_model(made)
    return {
        f"{name}, seed {seed}": Entry(model.replace(penalty=penalty), seed)
        for name, penalty in named.items()
        for seed, model in models.items()
    }


def _is_factory(make_model: Any) -> bool:
    return callable(make_model) and not hasattr(make_model, "eval") and not hasattr(make_model, "apply")


def check_fit(model: Model, data: Data, placement: Placement) -> None:
    """Refuse, before any training, what scoring would refuse after it and can be seen without running."""
    count(model)
    placement.require_same(data)
    chunker = Chunker(model, data, 2, placement)
    for first_row, batch in numbered(data.batches()):
        check_response(model.family, batch, chunker.plan(batch)[1], first_row)


def _signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@dataclasses.dataclass
class Programs:
    """Gives models that compute the same function one Recipe, even if each was made with fresh closures."""

    optimizer: optax.GradientTransformation
    example: Callable[[], Batch]
    _known: dict[Any, Recipe] = dataclasses.field(default_factory=dict)
    _texts: dict[Recipe, str] = dataclasses.field(default_factory=dict)

    def _text(self, recipe: Recipe, member: Member) -> str:
        if recipe not in self._texts:
            loss = jax.jit(functools.partial(batch_loss, recipe))
            with running_users_code("A training step"):
                lowered = loss.lower(member.params, member.state, self.example(), jax.random.key(0), 1.0)
            self._texts[recipe] = lowered.as_text()
        return self._texts[recipe]

    def key(self, entry: Entry) -> tuple[Recipe, Any]:
        """Equal for members that can be stacked."""
        member, own = entry.member(), Recipe(entry.model.forward, entry.model.family, self.optimizer)
        arrays = _signature((member.params, member.state))
        if (own, arrays) not in self._known:
            alike = dict.fromkeys(recipe for (_, other), recipe in self._known.items() if other == arrays)
            same = (recipe for recipe in alike if self._text(recipe, member) == self._text(own, member))
            self._known[own, arrays] = next(same, own)
        return self._known[own, arrays], _signature(member)
