"""`save`: Models' arrays as a safetensors file."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.files import Location, replacing
from eaic_jax.core.keys import as_plain
from eaic_jax.core.meshes import are_shared, to_host
from eaic_jax.core.model import Model, as_model
from eaic_jax.core.processes import from_everyone
from eaic_jax.fitting import penalties
from eaic_jax.fitting.population import Population
from eaic_jax.tensors.checkpoints import OWN_KEY, OWN_VERSION
from eaic_jax.tensors.named import is_parameter, leaf_names

STATE = "__state__."
PENALTIES = {kind.__name__: kind for kind in (penalties.L1, penalties.L2, penalties.ElasticNet, penalties.GroupLasso)}


def by_name(tree: Any, prefix: str = "") -> dict[str, Any]:
    leaves = jax.tree.leaves(tree)
    named = {prefix + name: leaf for name, leaf in zip(leaf_names(tree), leaves, strict=True)}
    if len(named) < len(leaves):
        raise EAICError("Two of this model's arrays have the same dotted name. Rename one.")
    return named


def _described(penalty: Any) -> dict[str, Any] | None:
    if type(penalty) not in PENALTIES.values():
        return None if penalty is None else {"kind": "custom"}
    options = {name: v if v is None or isinstance(v, tuple) else float(v) for name, v in vars(penalty).items()}
    return {"kind": type(penalty).__name__, "options": options}


def _packed(model: Model) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    model = as_model(model)
    state = by_name(model.state, STATE)
    arrays = {
        name: np.asarray(to_host(as_plain(leaf)), order="C") for name, leaf in (by_name(model.params) | state).items()
    }
    return arrays, {
        "family": model.family.label,
        "dispersions": model.family.dispersions,
        "penalty": _described(model.penalty),
        "state": [name for name, array in arrays.items() if name in state or not is_parameter(array)],
    }


def _packed_together(models: Mapping[str, Model]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not models or not all(isinstance(name, str) for name in models):
        raise EAICError("save needs a Model, or a mapping to Models from at least one name, all of them text.")
    arrays, members = {}, []
    for number, (name, model) in enumerate(models.items()):
        with concerning(f"Model {name!r}"):
            own, record = _packed(as_stored_model(model))
        arrays |= {f"{number}/{key}": array for key, array in own.items()}
        record |= models.record(name) if isinstance(models, Population) else {}
        members.append(record | {"name": name, "diverged": model.diverged})
    return arrays, {"members": members}


def as_stored_model(model: Any) -> Model:
    return as_model(model.replace(diverged=False) if isinstance(model, Model) else model)


def save(models: Model | Mapping[str, Model], path: Location) -> None:
    """Write a Model, a population or any mapping of names to Models as one safetensors file.

    It replaces any file at `path` only once it is whole. Parameters have the names that `parameters` gives, and other
    state goes under "__state__.". The forward is code, so it is not stored: `load` takes it from `like`.
    """
    several = isinstance(models, Mapping)
    arrays, record = _packed_together(models) if several else _packed(models)
    write = functools.partial(_write, arrays, {"version": OWN_VERSION if several else 1} | record, path)
    if are_shared(jax.tree.leaves(list(models.values()) if several else models)):
        from_everyone(lambda: None if jax.process_index() else write())
    else:
        write()


def _write(arrays: dict[str, np.ndarray], record: dict[str, Any], path: Location) -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, partial, {"format": "flax", OWN_KEY: json.dumps(record)})
        except safetensors.SafetensorError as error:
            raise EAICError(f"Can't write {os.fspath(path)}: {error}") from error
        partial.chmod(mode)  # The library makes its file private, whatever the umask.
