"""What every reader gives."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from eaic_jax.core.errors import reading

Key = tuple[str, ...]
"""The keys that lead to a tensor. In a flat file, that is its name alone."""


@dataclasses.dataclass
class Contents:
    tensors: dict[Key, Any] = dataclasses.field(default_factory=dict)
    """NumPy arrays and `Stored` tensors."""
    reasons: dict[Key, str] = dataclasses.field(default_factory=dict)
    """For tensors that the format itself shows not to be parameters."""
    storages: dict[Key, Any] = dataclasses.field(default_factory=dict)
    """Equal for tensors that share their values."""
    declared: set[Key] = dataclasses.field(default_factory=set)
    """Those that were saved as parameter objects."""
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def add(self, other: "Contents", prefix: Key = ()) -> None:
        self.tensors |= {prefix + key: tensor for key, tensor in other.tensors.items()}
        self.reasons |= {prefix + key: reason for key, reason in other.reasons.items()}
        self.storages |= {prefix + key: storage for key, storage in other.storages.items()}
        self.metadata |= other.metadata


def nested_items(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The leaves under mappings and sequences, in their stored order."""
    if isinstance(tree, Mapping | list | tuple):
        for name, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from nested_items(child, (*key, str(name)))
    else:
        yield key or ("params",), tree


def read_json(path: Path, kind: str) -> dict[str, Any]:
    with reading(path, kind):
        return {**json.loads(path.read_bytes())}
