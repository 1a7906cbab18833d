"""Counting tensors that several processes share. Each counts what it holds, and all get the totals."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from eaic_jax.core.errors import EAICError
from eaic_jax.core.processes import from_everyone, require_agreement
from eaic_jax.counting.method import Method, Thresholds
from eaic_jax.counting.moments import Moments, joined
from eaic_jax.counting.tally import Block, merged


class Everywhere(Method):
    def __init__(self, plan: Callable[[], list[Method]], shapes: object) -> None:
        """`plan` gives the methods for this process's pieces."""
        self._methods: list[Method] = []

        def mine() -> tuple[list[int], object]:
            self._methods = plan()
            return [tensor for method in self._methods for tensor in method.tensors], shapes

        tensors, everyones = zip(*from_everyone(mine), strict=True)
        if any(other != shapes for other in everyones):
            raise EAICError("The processes were given different tensors. Make the same call in each.")
        self.tensors = np.array(list(itertools.chain(*tensors)), np.intp)

    def moments(self) -> Moments:
        return joined(itertools.chain(*from_everyone(lambda: [method.moments() for method in self._methods])))

    def count(self, thresholds: Thresholds) -> Iterator[Block]:
        asked = thresholds.of_pool(0).tobytes(), thresholds.shared
        require_agreement(asked, "The processes were given different thresholds. Make the same call in each.")

        def mine() -> list[Block]:
            return merged(block for method in self._methods for block in method.count(thresholds))

        return itertools.chain(*from_everyone(mine))
