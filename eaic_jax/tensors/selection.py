"""Choosing tensors by name, for counting, penalties and pruning alike."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from eaic_jax.core.errors import EAICError, nearest

Patterns = str | Sequence[str] | None


def as_patterns(option: str, patterns: Patterns) -> tuple[str, ...] | None:
    if patterns is None:
        return None
    listed = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise EAICError(f"{option} must be a glob pattern or a list of them, but is {patterns!r}.")
    return tuple(map(str, listed))


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def components(name: str) -> list[str]:
    return name.replace("/", ".").split(".")


def sibling(name: str, leaf: str) -> str:
    return name.removesuffix(components(name)[-1]) + leaf


def _hits(pattern: str, names: Sequence[str]) -> list[bool]:
    glob = re.compile(fnmatch.translate(f"*.{pattern.replace('/', '.')}.*"))
    return [name == pattern or bool(glob.match(f".{name.replace('/', '.')}.")) for name in names]


def matching_some(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if any(_hits(pattern, names))]


def _matches(option: str, patterns: Sequence[str], names: Sequence[str]) -> list[bool]:
    found = [False] * len(names)
    for pattern in patterns:
        hits = _hits(pattern, names)
        if not any(hits):  # Most likely a slip, which would otherwise change the count without a word.
            raise EAICError(f"{option}={pattern!r} matches no parameter. {nearest(pattern, names)}")
        found = [a or b for a, b in zip(found, hits, strict=True)]
    return found


def select(
    names: Sequence[str], include: Patterns, exclude: Patterns, default: Sequence[bool] | None = None
) -> list[bool]:
    """Which names are included (with no `include`, those of `default`, or all) and not excluded.

    A pattern is a glob over any run of whole components: "bias", "encoder" and "layers.*.kernel" all work.
    """
    wanted = as_patterns("include", include)
    chosen = (default or [True] * len(names)) if wanted is None else _matches("include", wanted, names)
    dropped = _matches("exclude", as_patterns("exclude", exclude) or (), names)
    return [kept and not gone for kept, gone in zip(chosen, dropped, strict=True)]
