"""`save` and `load`: a Model's arrays as a safetensors file."""

import json
import os
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from eaic_jax.core.errors import EAICError, reading, some_of
from eaic_jax.core.files import Location, is_location, replacing
from eaic_jax.core.model import Model, as_model
from eaic_jax.fitting import penalties
from eaic_jax.tensors.checkpoints import OWN_KEY, OWN_VERSION, Checkpoint
from eaic_jax.tensors.matching import match_names
from eaic_jax.tensors.named import is_key, is_parameter, leaf_names
from eaic_jax.tensors.selection import components
from eaic_jax.tensors.sources import checkpoints_of, choose

_STATE = "__state__."
_PENALTIES = {kind.__name__: kind for kind in (penalties.L1, penalties.L2, penalties.ElasticNet, penalties.GroupLasso)}


def _named(tree: Any, prefix: str = "") -> dict[str, Any]:
    leaves = jax.tree.leaves(tree)
    named = {prefix + name: leaf for name, leaf in zip(leaf_names(tree), leaves, strict=True)}
    if len(named) < len(leaves):
        raise EAICError("Two of this model's arrays have the same dotted name. Rename one.")
    return named


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _described(penalty: Any) -> dict[str, Any] | None:
    if type(penalty) not in _PENALTIES.values():
        return None if penalty is None else {"kind": "custom"}
    options = {name: v if v is None or isinstance(v, tuple) else float(v) for name, v in vars(penalty).items()}
    return {"kind": type(penalty).__name__, "options": options}


def save(model: Model, path: Location) -> None:
    """Write a Model as one safetensors file, which replaces any file at `path` only once it is whole.

    Parameters have the names that `parameters` gives, and other state goes under "__state__.". The forward is code,
    so it is not stored: `load` takes it from `like`.
    """
    model = as_model(model)
    state = _named(model.state, _STATE)
    arrays = {name: np.asarray(_plain(leaf), order="C") for name, leaf in (_named(model.params) | state).items()}
    record = {
        "version": OWN_VERSION,
        "family": model.family.label,
        "dispersions": model.family.dispersions,
        "penalty": _described(model.penalty),
        "state": [name for name, array in arrays.items() if name in state or not is_parameter(array)],
    }
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, partial, {"format": "flax", OWN_KEY: json.dumps(record)})
        except safetensors.SafetensorError as error:
            raise EAICError(f"Can't write {os.fspath(path)}: {error}") from error
        partial.chmod(mode)  # The library makes its file private, whatever the umask.


def _as_leaf(name: str, tensor: Any, leaf: Any) -> Any:
    """The stored values in their own dtype, as the kind of array that `like` has there."""
    if tuple(tensor.shape) != np.shape(_plain(leaf)):
        raise EAICError(f"{name!r} has shape {tuple(tensor.shape)} in the file, but {np.shape(_plain(leaf))} in like=.")
    array = np.asarray(tensor) if not isinstance(tensor, np.ndarray) else tensor.copy()
    if is_key(leaf):
        return jax.random.wrap_key_data(jax.device_put(array), impl=jax.random.key_impl(leaf))
    if isinstance(leaf, jax.Array) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, leaf.sharding if leaf.committed else None)
    return array.item() if type(leaf) in (bool, int, float) else array


def _filled(tree: Any, found: dict[str, Any], prefix: str = "") -> Any:
    leaves = [
        _as_leaf(name, found[name], leaf) if name in found else leaf for name, leaf in _named(tree, prefix).items()
    ]
    return jax.tree.structure(tree).unflatten(leaves)


def _by_name(checkpoint: Checkpoint, like: Model) -> tuple[dict[str, Any], list[str], list[str]]:
    """Tensors under like's names, the names that the file lacks, and the file's parameters that like lacks."""
    params, state = _named(like.params), _named(like.state, _STATE)
    if checkpoint.record:
        stored, wanted = checkpoint.tensors, params | state
        return stored, [name for name in wanted if name not in stored], [name for name in stored if name not in wanted]
    chosen = choose(checkpoint, None, None)
    stored = dict(zip(chosen.names, chosen.arrays, strict=True))
    copies = {name.removeprefix(checkpoint.root): checkpoint.tensors[name] for name in checkpoint.ties}
    pairs = match_names(list(params), list(stored | copies))
    found = {name: (stored | copies)[partner] for name, partner in pairs.items()}
    # Statistics are found by the end of their names. Keeping like's own would silently give another model.
    statistics = [name for name, leaf in state.items() if is_parameter(leaf)]
    others = {f".{name.replace('/', '.')}": checkpoint.tensors[name] for name in checkpoint.reasons}
    home = components(checkpoint.root + next(iter(pairs.values()), ""))
    homes = [f".{'.'.join(home[:depth])}." for depth in range(1, len(home))]
    for name in statistics:
        ending = name.removeprefix(_STATE[:-1]).removeprefix(".variables")
        closeness = {
            other: sum(other.startswith(start) for start in homes) for other in others if other.endswith(ending)
        }
        nearest = [other for other in closeness if closeness[other] == max(closeness.values())]
        nearest = [other for other in nearest if other.count(".") == min(each.count(".") for each in nearest)]
        if len(nearest) > 1:
            raise EAICError(f"{checkpoint.label} has several candidates for {ending[1:]!r}: {some_of(nearest)}.")
        if nearest:
            found[name] = others[nearest[0]]
    lacking = [name for name in (*params, *statistics) if name not in found]
    return found, lacking, [name for name in stored if name not in set(pairs.values())]


def _penalty(path: Any, described: Any, like: Model) -> Any:
    with reading(path, "a saved Model"):
        if described is None or described["kind"] == "custom":
            return described and like.penalty
        return _PENALTIES[described["kind"]](**described["options"])


def load(path: Location, like: Model) -> Model:
    """A Model with the arrays of a checkpoint, and the forward and the family of `like`.

    Args:
        path: A file from `save`, which also gives back a built-in penalty. Or any checkpoint that `audit` reads,
            if its tensors have like's names and shapes.
        like: A Model of the same architecture. It is not changed.
    """
    if not is_location(path):
        raise EAICError(f"load needs the path of a checkpoint, but got a {type(path).__name__}.")
    like = as_model(like.replace(diverged=False) if isinstance(like, Model) else like)
    checkpoint = checkpoints_of(path)[-1]()
    if (family := checkpoint.record.get("family", like.family.label)) != like.family.label:
        raise EAICError(f"{checkpoint.label} holds a {family} model, but like= is {like.family.label}.")
    found, lacking, spare = _by_name(checkpoint, like)
    if lacking or spare:
        causes = [f"it lacks {some_of(lacking)}"] * bool(lacking) + [f"like= lacks {some_of(spare)}"] * bool(spare)
        raise EAICError(f"{checkpoint.label} doesn't fit like=: {', and '.join(causes)}.")
    return like.replace(
        params=_filled(like.params, found),
        state=_filled(like.state, found, _STATE),
        penalty=_penalty(path, checkpoint.record.get("penalty"), like),
    )
