"""A fit that brings its own data to a comparison."""

from abc import ABC, abstractmethod
from typing import Any

from eaic_jax.core.data import Data
from eaic_jax.core.model import Model
from eaic_jax.core.score import Score


class Fitted(ABC):
    model: Model
    data: Data
    score: Score

    @abstractmethod
    def data_for(self, table: Any) -> Data:
        """Other rows, in the form that `model` takes."""
