"""The tensors that a verb works on, whether they came from a tree or from a file."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

STATE = "state, not a parameter"
NOT_FLOAT = "not floating-point"
NOT_SELECTED = "not selected"
KNOWN_COLLECTIONS = ("batch_stats", "cache", "intermediates", "losses", "perturbations", "opt_state")
"""Of those that Flax keeps beside "params"."""


@dataclasses.dataclass(frozen=True)
class Tensors:
    arrays: list[Any]
    make_names: Callable[[], list[str]]
    """Names are made on first use, since a count seldom needs them."""
    excluded: dict[str, str]
    """The reason for each tensor that was left out."""
    always: int = dataclasses.field(default=0, kw_only=True)
    """How many more parameters count at every threshold, such as a GLM's intercept."""

    @property
    def names(self) -> list[str]:
        return self.make_names()


@dataclasses.dataclass(frozen=True)
class Leaves(Tensors):
    """The chosen leaves of a tree."""

    positions: Sequence[int]
    """Where each array is among them all."""
    structure: Any
