"""`load`: a checkpoint's arrays, put into Models."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from eaic_jax.core.errors import EAICError, concerning, reading, some_of
from eaic_jax.core.files import Location, is_location
from eaic_jax.core.keys import as_plain, from_plain, is_key
from eaic_jax.core.meshes import put
from eaic_jax.core.model import Model
from eaic_jax.fitting.population import Population
from eaic_jax.fitting.saving import PENALTIES, STATE, as_stored_model, by_name
from eaic_jax.tensors.checkpoints import Checkpoint
from eaic_jax.tensors.matching import match_names
from eaic_jax.tensors.named import is_parameter
from eaic_jax.tensors.selection import components
from eaic_jax.tensors.sources import checkpoints_of, choose


def _as_leaf(name: str, tensor: Any, leaf: Any) -> Any:
    """The stored values in their own dtype, as the kind of array that `like` has there."""
    if tuple(tensor.shape) != np.shape(as_plain(leaf)):
        raise EAICError(
            f"{name!r} has shape {tuple(tensor.shape)} in the file, but {np.shape(as_plain(leaf))} in like=."
        )
    array = np.asarray(tensor) if not isinstance(tensor, np.ndarray) else tensor.copy()
    if is_key(leaf):
        return from_plain(jax.device_put(array), leaf)
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        placed = (
            leaf.committed if isinstance(leaf, jax.Array) else isinstance(getattr(leaf.sharding, "mesh", None), Mesh)
        )
        return put(array, leaf.sharding) if placed else jax.device_put(array)
    return array.item() if type(leaf) in (bool, int, float) else array


def _made(leaf: Any) -> Any:
    """A value for a stand-in that a checkpoint needn't hold: a random key, or a counter."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), leaf.shape)
    return leaf if is_parameter(leaf) else jnp.zeros(leaf.shape, leaf.dtype)


def _filled(tree: Any, found: dict[str, Any], prefix: str = "") -> Any:
    named = by_name(jax.tree.map(_made, tree), prefix)
    leaves = [_as_leaf(name, found[name], leaf) if name in found else leaf for name, leaf in named.items()]
    return jax.tree.structure(tree).unflatten(leaves)


def _matched(
    checkpoint: Checkpoint, like: Model, rename: Mapping[str, str]
) -> tuple[dict[str, Any], list[str], list[str]]:
    """Tensors under like's names, the names that the file lacks, and the file's parameters that like lacks."""
    params, state = by_name(like.params), by_name(like.state, STATE)
    if checkpoint.record:
        stored, wanted = checkpoint.tensors, params | state
        return stored, [name for name in wanted if name not in stored], [name for name in stored if name not in wanted]
    chosen = choose(checkpoint, None, None)
    stored = dict(zip(chosen.names, chosen.arrays, strict=True))
    copies = {name.removeprefix(checkpoint.root): checkpoint.tensors[name] for name in checkpoint.ties}

    def renamed(name: str) -> str:
        return ".".join(rename.get(part, part) for part in name.split("."))

    partners = match_names(list(map(renamed, params)), list(stored | copies))
    pairs = {name: partners[renamed(name)] for name in params if renamed(name) in partners}
    if len(set(pairs.values())) < len(pairs):
        raise EAICError(f"rename={dict(rename)} gives two of the model's tensors one name.")
    found = {name: (stored | copies)[partner] for name, partner in pairs.items()}
    # Statistics are found by the end of their names. Keeping like's own would silently give another model.
    statistics = [name for name, leaf in state.items() if is_parameter(leaf)]
    others = {f".{name.replace('/', '.')}": checkpoint.tensors[name] for name in checkpoint.reasons}
    home = components(checkpoint.root + next(iter(pairs.values()), ""))
    homes = [f".{'.'.join(home[:depth])}." for depth in range(1, len(home))]
    for name in statistics:
        ending = renamed(name.removeprefix(STATE[:-1]).removeprefix(".variables"))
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
        return PENALTIES[described["kind"]](**described["options"])


def _loaded(checkpoint: Checkpoint, like: Model, rename: Mapping[str, str]) -> Model:
    if (family := checkpoint.record.get("family", like.family.label)) != like.family.label:
        raise EAICError(f"{checkpoint.label} holds a {family} model, but like= is {like.family.label}.")
    found, lacking, spare = _matched(checkpoint, like, rename)
    if lacking or spare:
        causes = [f"it lacks {some_of(lacking)}"] * bool(lacking) + [f"like= lacks {some_of(spare)}"] * bool(spare)
        fix = " If only the names differ, give rename=." * bool(lacking and spare and not checkpoint.record)
        raise EAICError(f"{checkpoint.label} doesn't fit like=: {', and '.join(causes)}.{fix}")
    return like.replace(
        params=_filled(like.params, found),
        state=_filled(like.state, found, STATE),
        penalty=_penalty(checkpoint.label, checkpoint.record.get("penalty"), like),
    )


def _loaded_together(checkpoint: Checkpoint, like: Any) -> Mapping[str, Model]:
    records, models, tensors = checkpoint.record["members"], {}, defaultdict(dict)
    for key, tensor in checkpoint.tensors.items():
        number, _, name = key.partition("/")
        tensors[number][name] = tensor
    with reading(checkpoint.label, "saved Models"):
        for number, record in enumerate(records):
            if isinstance(like, Mapping) and record["name"] not in like:
                raise EAICError(f"{checkpoint.label} holds {record['name']!r}, which like= lacks.")
            with concerning(f"Model {record['name']!r}"):
                own = as_stored_model(like[record["name"]] if isinstance(like, Mapping) else like)
                model = _loaded(Checkpoint(checkpoint.label, tensors[str(number)], {}, record=record), own, {})
            models[record["name"]] = model.replace(diverged=bool(record["diverged"]))
        return Population.from_records(models, records) if "history" in records[0] else models


def load(path: Location, like: Model | Mapping[str, Model], *, rename: Mapping[str, str] | None = None) -> Any:
    """What `save` was given: Models with the arrays of a checkpoint, and the forward and the family of `like`.

    Args:
        path: A file from `save`, which also gives back a built-in penalty. Or any checkpoint that `audit` reads,
            if its tensors have like's names and shapes.
        like: A Model of the same architecture. Only its shapes matter, so it may come from `nnx.eval_shape`. For a
            file of models that differ, one for each name.
        rename: For another library's checkpoint: parts of like's names, such as "kernel", to the file's, such as
            "weight". Nothing is transposed.
    """
    if not is_location(path):
        raise EAICError(f"load needs the path of a checkpoint, but got a {type(path).__name__}.")
    like = like if isinstance(like, Mapping) else as_stored_model(like)
    if not isinstance(rename, Mapping | None):
        raise EAICError(f"rename must be a mapping, such as {{'kernel': 'weight'}}, but is {rename!r}.")
    checkpoint = checkpoints_of(path)[-1]()
    if "members" in checkpoint.record:
        return _loaded_together(checkpoint, like)
    return _loaded(checkpoint, as_stored_model(like), rename or {})
