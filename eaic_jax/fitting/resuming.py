"""A training run's checkpoints, through Orbax.

A folder holds numbered saves. Each has the whole state of the members that were training then, one by one, so a run
can resume in other groups and on other devices. A save is removed once later ones hold all of its members.
"""

import itertools
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eaic_jax.core.errors import EAICError, reading
from eaic_jax.core.files import Location, is_location
from eaic_jax.core.keys import as_plain, from_plain
from eaic_jax.core.placement import Placement
from eaic_jax.core.processes import from_everyone, require_agreement
from eaic_jax.fitting.groups import Group
from eaic_jax.fitting.history import History
from eaic_jax.fitting.steps import Member

VERSION = 1
_KEY = "eaic_jax"
_SAVE = re.compile(r"save-(\d+)")
_PATIENCE = 10
"""Training gets this many times as long as the last save took before the next."""


def _arrays(member: Member) -> dict[str, Any]:
    leaves = enumerate(leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in jax.tree.leaves(member))
    return {str(i): as_plain(leaf) for i, leaf in leaves if leaf.size}


def _filled(like: Member, arrays: Mapping[str, Any]) -> Member:
    def fill(place: int, leaf: Any) -> Any:
        return from_plain(arrays.get(str(place), leaf), leaf)

    leaves, structure = jax.tree.flatten(like)
    return structure.unflatten(itertools.starmap(fill, enumerate(leaves)))


def _same(stored: Any, now: Any) -> bool:
    return math.isclose(stored, now, abs_tol=1e-4) if isinstance(now, float) else stored == now


class Keeper:
    """`settings` has, for each member, what must not have changed. A key that only one side has isn't compared."""

    def __init__(self, folder: Location, settings: Mapping[str, Mapping[str, Any]], placement: Placement) -> None:
        import orbax.checkpoint as ocp

        if not is_location(folder):
            raise EAICError(f"checkpoint must be the path of a folder, but is {folder!r}.")
        self._folder, self._settings, self._placement = Path(folder).expanduser().resolve(), settings, placement
        me, self._next_save = jax.process_index(), 0.0
        alone = {} if placement.shared else {"primary_host": me, "active_processes": {me}}
        options = ocp.options.MultiprocessingOptions(**alone, barrier_sync_key_prefix=f"eaic{me}" if alone else None)
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
        self._orbax, self._checkpointer = ocp, ocp.Checkpointer(handler, multiprocessing_options=options)
        self._tidies = me == 0 or not placement.shared
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            numbers = sorted(int(found[1]) for path in self._folder.iterdir() if (found := _SAVE.fullmatch(path.name)))
        if placement.shared:
            require_agreement(numbers, f"The processes see different saves in {folder}. Give a folder that all share.")
        self._numbers = numbers
        self._stored = {name: each | {"save": number} for number in numbers for name, each in self._record(number)}
        for name in settings.keys() & self._stored.keys():
            stored, now = self._stored[name]["settings"], settings[name]
            if changed := [
                key.partition(" under ")[0] for key in now if not _same(stored.get(key, now[key]), now[key])
            ]:
                raise EAICError(
                    f"{folder} holds another run: {changed[0]} of {name!r} has changed. "
                    "Give a new folder, or delete that one."
                )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EAICError(f"Can't write a checkpoint in {self._folder}: {error.strerror or error}.") from error

    def _path(self, number: int) -> Path:
        return self._folder / f"save-{number}"

    def _record(self, number: int) -> Any:
        with reading(self._path(number), "a checkpoint of train"):
            record = self._checkpointer.metadata(self._path(number)).custom_metadata[_KEY]  # pyright: ignore
            if record["version"] > VERSION:
                raise EAICError(f"{self._folder} has format version {record['version']}, from a newer eaic_jax.")
            return record["members"].items()

    def epochs(self, name: str) -> int:
        """How many a member has done."""
        return self._stored[name]["epochs"] if name in self._stored else 0

    def _restored(self, name: str, like: Member) -> Member:
        ocp, stored = self._orbax, self._stored[name]
        item = {stored["key"]: _arrays(like)}
        if self._placement.mesh:
            arguments = ocp.checkpoint_utils.construct_restore_args(item)
        else:
            arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
        with reading(self._path(stored["save"]), "a checkpoint of train"), self._placement.running():
            restore = ocp.args.PyTreeRestore(item, restore_args=arguments, partial_restore=True)
            return _filled(like, self._checkpointer.restore(self._path(stored["save"]), args=restore)[stored["key"]])

    def resume(self, group: Group, histories: Mapping[str, History]) -> None:
        if epochs := self.epochs(group.names[0]):
            group.resume(list(map(self._restored, group.names, group.members())), epochs)
            for name in group.names:
                vars(histories[name]).update(self._stored[name]["history"])

    def save(self, groups: Sequence[Group], histories: Mapping[str, History], last: bool) -> None:
        """If one is due, and anything has changed."""
        groups = [group for group in groups if group.epochs > self.epochs(group.names[0])]
        due = last or time.monotonic() >= self._next_save
        if not groups or not (from_everyone(lambda: due)[0] if self._placement.shared else due):
            return
        began, number, arrays, members = time.monotonic(), max(self._numbers, default=0) + 1, {}, {}
        for group in groups:
            for name, member in zip(group.names, group.members(), strict=True):
                members[name] = {"key": str(len(arrays)), "epochs": group.epochs, "settings": self._settings[name]}
                members[name]["history"] = histories[name].to_record()
                arrays[members[name]["key"]] = _arrays(member)
        with self._writing(), self._placement.running():
            record = {_KEY: {"version": VERSION, "members": members}}
            self._checkpointer.save(
                self._path(number), args=self._orbax.args.PyTreeSave(arrays), custom_metadata=record
            )
            self._stored |= {name: each | {"save": number} for name, each in members.items()}
            needed = {each["save"] for each in self._stored.values()}
            for old in set(self._numbers) - needed if self._tidies else ():
                self._path(old).rename(self._folder / f"save-{old}.stale")  # So that half of one is never read.
            for path in self._folder.iterdir() if self._tidies else ():
                if re.fullmatch(r"save-\d+\.(stale|orbax-checkpoint-tmp.*)", path.name):
                    shutil.rmtree(path)
        self._numbers = sorted(needed)
        self._next_save = time.monotonic() + _PATIENCE * (time.monotonic() - began)
