"""Writing a file so that it is either whole or not there."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eaic_jax.core.errors import EAICError

Location = str | os.PathLike[str]
PAGES = (".html", ".htm")


def is_location(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def as_output(path: Location) -> Path:
    if not is_location(path):
        raise EAICError(f"Expected the path of a file to write, but got a {type(path).__name__}.")
    path = Path(path).expanduser()
    if path.is_dir():
        raise EAICError(f"{path} is a folder. Name a file in it.")
    if not path.parent.is_dir():
        raise EAICError(f"Can't write {path}: the folder {path.parent} doesn't exist.")
    return path


def as_report(path: Location, suffixes: tuple[str, ...], sources: Iterable[str]) -> Path:
    """A path to write a report to, which can't be a checkpoint that was named by a slip."""
    if (path := as_output(path)).exists():
        if any(os.path.exists(source) and path.samefile(source) for source in sources):
            raise EAICError(f"{path} is the checkpoint itself. Name another file.")
        if path.suffix.lower() not in suffixes:
            raise EAICError(f"{path} exists and its name doesn't end in {suffixes[0]}, so it is not replaced.")
    return path


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path` in one step."""
    path = as_output(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise EAICError(f"Can't write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)
