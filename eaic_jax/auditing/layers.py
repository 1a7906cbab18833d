"""Grouping tensors into layers by their names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eaic_jax.tensors.selection import components, natural_order

_NUMBERED = re.compile(r"(.*_)?[0-9]+")


class Groups(NamedTuple):
    names: list[str]
    """In natural order."""
    of_tensor: np.ndarray

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up the rows of each group's tensors."""
        sums = np.zeros((len(self.names), *values.shape[1:]), values.dtype)
        np.add.at(sums, self.of_tensor, values)
        return sums


def grouped(labels: Sequence[str]) -> Groups:
    names = sorted(set(labels), key=lambda name: (natural_order(name), name))
    places = {name: place for place, name in enumerate(names)}
    return Groups(names, np.array([places[label] for label in labels], np.intp))


def _layer(name: str, depth: int) -> str:
    parts = components(name)
    return name[: len(".".join(parts[: min(depth, max(len(parts) - 1, 1))]))]


def layers(names: Sequence[str], depth: int | None) -> Groups:
    """By the first `depth` components. By default, up to the first number that tells layers apart, if there is one."""
    if depth is not None:
        return grouped([_layer(name, depth) for name in names])
    paths = [components(name) for name in names]
    shared = next((i for i, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1), 0)
    ends = (next((i + 1 for i in range(shared, len(p)) if _NUMBERED.fullmatch(p[i])), len(p)) for p in paths)
    return grouped([_layer(name, end) for name, end in zip(names, ends, strict=True)])
