"""Each member's loss and k_eff by epoch, and whether it has diverged."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from eaic_jax.core.family import Family
from eaic_jax.counting.counter import NotFinite, take_census
from eaic_jax.counting.grid import Grid

BLOW_UP = 1e4
"""A final loss this many times the first (or times 1, if that is more) is divergence too, though finite."""


@dataclasses.dataclass
class History:
    family: Family
    loss: list[float] = dataclasses.field(default_factory=list)
    k_eff: list[int] = dataclasses.field(default_factory=list)
    first_loss: float = 0.0
    broken: bool = False
    """Whether the loss or a parameter stopped being finite. Nothing is recorded from then on."""

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "family"}

    @property
    def diverged(self) -> bool:
        return self.broken or self.loss[-1] > BLOW_UP * max(abs(self.first_loss), 1)


def _k_eff(params: Mapping[str, Any], grid: Grid) -> dict[str, int]:
    """Of every member whose parameters are finite, each by its own sigma, in one count."""
    leaves = [jax.tree.leaves(tree) for tree in params.values()]
    if not leaves:
        return {}
    pools = np.repeat(np.arange(len(leaves)), [len(each) for each in leaves])
    try:
        census = take_census([leaf for each in leaves for leaf in each], grid, pools)
    except NotFinite as error:
        bad = set(pools[error.tensors])
        return _k_eff({name: tree for i, (name, tree) in enumerate(params.items()) if i not in bad}, grid)
    return dict(zip(params, census.k_eff(pools).tolist(), strict=True))


def record(
    histories: Mapping[str, History], losses: Mapping[str, np.ndarray], params: Mapping[str, Any], grid: Grid
) -> None:
    """Add an epoch, from the members' losses at each of its steps and their parameters after it."""
    going = [name for name in losses if not histories[name].broken and np.isfinite(losses[name]).all()]
    k_eff = _k_eff({name: params[name] for name in going}, grid)
    for name, at_steps in losses.items():
        history = histories[name]
        history.broken = name not in k_eff
        if not history.broken:
            history.first_loss = history.first_loss if history.loss else float(at_steps[0])
            history.loss.append(float(at_steps.mean(dtype=np.float64)))
            history.k_eff.append(k_eff[name] + history.family.dispersions)
