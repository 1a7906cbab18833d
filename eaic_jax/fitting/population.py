"""The result of `train`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from eaic_jax.core.display import ResultMapping, Table, frame
from eaic_jax.core.model import Model
from eaic_jax.fitting.history import History

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Population(ResultMapping[Model]):
    """A read-only mapping from names, such as "L1(0.001), seed 0", to trained Models."""

    _members: Mapping[str, Model]
    _seeds: Mapping[str, int]
    _histories: Mapping[str, History]

    def record(self, name: str) -> dict[str, Any]:
        """What a file keeps of a member, besides its Model."""
        return {"seed": self._seeds[name], "history": self._histories[name].to_record()}

    @classmethod
    def from_records(cls, models: Mapping[str, Model], records: Sequence[Mapping[str, Any]]) -> "Population":
        named = dict(zip(models, records, strict=True))
        histories = {name: History(models[name].family, **record["history"]) for name, record in named.items()}
        return cls(models, {name: record["seed"] for name, record in named.items()}, histories)

    @property
    def diverged(self) -> tuple[str, ...]:
        return tuple(name for name, model in self.items() if model.diverged)

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each member and epoch, indexed by name.

        `loss` is the mean over the epoch's batches of deviance / 2n, without the penalty, and `k_eff` is counted
        after the epoch. A member's rows end where its numbers stopped being finite.
        """
        histories = self._histories.values()
        columns = {
            "name": [name for name, history in self._histories.items() for _ in history.loss],
            "epoch": [epoch + 1 for history in histories for epoch in range(len(history.loss))],
            "loss": [loss for history in histories for loss in history.loss],
            "k_eff": [k_eff for history in histories for k_eff in history.k_eff],
        }
        return frame(columns, index="name")

    def _columns(self) -> dict[str, list[Any]]:
        histories = [self._histories[name] for name in self]
        return {
            "name": list(self),
            "epochs": [len(history.loss) for history in histories],
            "loss": [None if history.broken else history.loss[-1] for history in histories],
            "k_eff": [None if history.broken else history.k_eff[-1] for history in histories],
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each member, as it ended."""
        columns = self._columns() | {
            "penalty": [model.penalty for model in self.values()],
            "seed": [self._seeds[name] for name in self],
            "diverged": [model.diverged for model in self.values()],
        }
        return frame(columns, index="name")

    def _tables(self) -> list[Table]:
        flags = ["diverged" * model.diverged for model in self.values()]
        return [Table(f"Population of {len(self):,}", self._columns() | {"flag": flags})]
