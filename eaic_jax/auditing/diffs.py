"""`diff`: which weights died and revived between two checkpoints."""

from typing import Any

import numpy as np

from eaic_jax.auditing.audit_results import CURVE
from eaic_jax.auditing.diff_results import Diff
from eaic_jax.core.errors import EAICError, concerning, some_of, whole_number
from eaic_jax.counting.counter import count_above
from eaic_jax.counting.counts import check_cells, count_tensors
from eaic_jax.counting.grid import Grid, make_grid
from eaic_jax.counting.limits import wide_type
from eaic_jax.tensors.checkpoints import Checkpoint
from eaic_jax.tensors.chosen import Tensors
from eaic_jax.tensors.matching import match_names
from eaic_jax.tensors.selection import Patterns, as_patterns, matching_some, natural_order
from eaic_jax.tensors.sources import checkpoints_of, choose, unstacked
from eaic_jax.tensors.stored import Stored, combined, magnitude_codes


def _smaller(first: Any, second: Any) -> Stored:
    """The smaller magnitude of each pair, which is above h exactly where both are."""
    dtype = first.dtype.newbyteorder("=")
    if dtype != second.dtype.newbyteorder("="):
        dtype = np.promote_types(wide_type(first.dtype), wide_type(second.dtype))

    def keep_smaller(ours: np.ndarray, theirs: np.ndarray) -> None:
        codes = magnitude_codes(ours)
        np.minimum(codes, magnitude_codes(theirs), out=codes)

    return combined(first, second, dtype, keep_smaller)


def _chosen(checkpoints: list[Checkpoint], include: Patterns, exclude: Patterns) -> list[Tensors]:
    """A pattern to exclude need only match in one of them, such as a head that the other lacks."""
    patterns = as_patterns("exclude", exclude) or ()
    fitting = [matching_some(patterns, list(each.tensors)) for each in checkpoints]
    unused, chosen = [pattern for pattern in patterns if pattern not in fitting[0] + fitting[1]], []
    for checkpoint, fits in zip(checkpoints, fitting, strict=True):
        with concerning(checkpoint.label):
            chosen.append(choose(checkpoint, include, fits + unused))
    return chosen


def _aliases(checkpoint: Checkpoint, names: list[str]) -> dict[str, str]:
    """Each name that a chosen tensor goes by. Of a tie, another file may have kept the other name."""
    copies = {a.removeprefix(checkpoint.root): b.removeprefix(checkpoint.root) for a, b in checkpoint.ties.items()}
    return {name: name for name in names} | {copy: kept for copy, kept in copies.items() if kept in names}


def _pairs(checkpoints: list[Checkpoint], ours: list[str], theirs: list[str]) -> dict[str, str]:
    first, second = (_aliases(*side) for side in zip(checkpoints, (ours, theirs), strict=True))
    matches, pairs, taken = match_names(list(first), list(second)), {}, set()
    for a, b in sorted(matches.items(), key=lambda match: first[match[0]] != match[0] or second[match[1]] != match[1]):
        if first[a] not in pairs and second[b] not in taken:
            pairs[first[a]] = second[b]
            taken.add(second[b])
    return pairs


def diff(
    first: Any,
    second: Any,
    r: Any = None,
    *,
    h: Any = None,
    include: Patterns = None,
    exclude: Patterns = None,
    depth: int | None = None,
    curves: bool = True,
) -> Diff:
    """Compare the weights above h in two checkpoints, matching their tensors by name.

    Args:
        first: What `audit` takes. Its sigma sets h for both, or unchanged weights would seem to die.
        second: The later checkpoint, in any format. The folder of a run stands for its last step.
        r: Thresholds in units of that sigma. The default is 0.1. The other options are as for `audit`.
    """
    grid, depth = make_grid(r, h), None if depth is None else whole_number("depth", depth)
    checkpoints = [unstacked(checkpoints_of(source)[-1]()) for source in (first, second)]
    chosen, labels = _chosen(checkpoints, include, exclude), [checkpoint.label for checkpoint in checkpoints]
    ours, theirs = (dict(zip(tensors.names, tensors.arrays, strict=True)) for tensors in chosen)
    pairs = _pairs(checkpoints, list(ours), list(theirs))
    shapes = {a: (tuple(ours[a].shape), tuple(theirs[b].shape)) for a, b in pairs.items()}
    alike = [name for name in ours if name in pairs and shapes[name][0] == shapes[name][1]]
    if not any(ours[name].size for name in alike):
        raise EAICError(
            f"{labels[0]} and {labels[1]} share no parameter of the same name and shape. "
            f"The first has {some_of(list(ours))}. The second has {some_of(list(theirs))}."
        )
    if any(getattr(tensor, "in_order", False) for tensor in theirs.values()):  # Follow the order of its file.
        places = {name: place for place, name in enumerate(theirs)}
        alike.sort(key=lambda name: places[pairs[name]])
    check_cells(3 * len(ours), grid.values.size)
    curve = CURVE if curves else CURVE[:0]
    with concerning(labels[0]):
        before = count_tensors(chosen[0], grid, extra_r=curve)
    census, rows = before._census, {name: row for row, name in enumerate(ours)}
    thresholds, partners = np.append(grid.thresholds(before.sigma), curve * before.sigma), [pairs[n] for n in alike]
    with concerning(labels[1]):
        later = Tensors([theirs[name] for name in partners], partners.copy, {})
        after = count_tensors(later, Grid(thresholds, False, False))
    active = [
        census.tally.k_eff(np.arange(len(ours)))[[rows[name] for name in alike]],
        after.tensor_k_eff,
        count_above([_smaller(ours[name], theirs[pairs[name]]) for name in alike], thresholds),
    ]
    active[0] = active[0][:, np.append(census.columns, census.extra_columns)]
    return Diff(
        first=labels[0],
        second=labels[1],
        sigma=before.sigma,
        names=tuple(alike),
        only_first=tuple(sorted(ours.keys() - pairs.keys(), key=natural_order)),
        only_second=tuple(sorted(theirs.keys() - set(pairs.values()), key=natural_order)),
        reshaped={name: both for name, both in shapes.items() if both[0] != both[1]},
        excluded=chosen[0].excluded | chosen[1].excluded,
        depth=depth,
        curves=curves,
        notes=tuple(dict.fromkeys(checkpoints[0].notes + checkpoints[1].notes)),
        _grid=grid,
        _sizes=after.tensor_k,
        _active=np.stack(active, axis=1),
    )
