"""Pairing the tensors of two checkpoints by name, whatever wrapped the model when each was saved."""

import re
from collections import Counter
from collections.abc import Iterable

from eaic_jax.core.errors import EAICError
from eaic_jax.tensors.selection import components

_WRAPPERS = re.compile(
    r"^((module|params|model|net|network)\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def _plain(names: Iterable[str], prefix: str = "") -> dict[str, str]:
    """Each name under its plain form. Names that would share one stay as they are."""
    forms = {name: _WRAPPERS.sub("", name.replace("/", ".")).removeprefix(prefix) for name in names}
    uses = Counter(forms.values())
    return {form if uses[form] == 1 else name: name for name, form in forms.items()}


def _prefixes(names: Iterable[str]) -> list[str]:
    """The commonest few, such as the "bert." that a task's head adds to a base model."""
    paths = [components(name)[:-1] for name in names]
    common = Counter(".".join(path[:depth]) + "." for path in paths for depth in (1, 2, 3) if len(path) >= depth)
    return [prefix for prefix, _ in common.most_common(4)]


def match_names(first: list[str], second: list[str]) -> dict[str, str]:
    """For names of the first, their partners in the second. One side may drop a prefix, if that pairs many more."""

    def pairs(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
        return {name: theirs[form] for form, name in ours.items() if form in theirs}

    ours, theirs = _plain(first), _plain(second)
    direct = pairs(ours, theirs)
    if 2 * len(direct) > min(len(first), len(second)):
        return direct
    options = {prefix: pairs(_plain(first, prefix), theirs) for prefix in _prefixes(ours)}
    options |= {f"{prefix} of the second": pairs(ours, _plain(second, prefix)) for prefix in _prefixes(theirs)}
    best = max([direct, *options.values()], key=len)
    if best is not direct and any(len(other) == len(best) and other != best for other in options.values()):
        rivals = " and ".join(prefix for prefix, other in options.items() if len(other) == len(best))
        raise EAICError(f"The tensors under {rivals} match the other checkpoint equally well. Exclude all but one.")
    return best
