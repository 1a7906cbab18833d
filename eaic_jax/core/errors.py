"""The one error type, and the checks that many arguments share."""

import difflib
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class EAICError(ValueError):
    """Something is wrong with the input. The message names the cause and the fix."""


def nearest(word: Any, choices: Iterable[str]) -> str:
    """A sentence that offers the choices most like a word that matched none."""
    choices = list(choices)
    close = difflib.get_close_matches(str(word), choices, n=3) if len(choices) > 8 else []
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"Choose from {', '.join(map(repr, choices[:8]))}{', ...' if len(choices) > 8 else ''}."


def some_of(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise EAICError(f"{name}={value!r} is not known. {nearest(value, choices)}")
    return value


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise EAICError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return math.nan


def finite(name: str, value: Any) -> float:
    if not math.isfinite(number := _number(value)):
        raise EAICError(f"{name} must be one finite number, but is {value!r}.")
    return number


def non_negative(name: str, value: Any) -> float:
    number = _number(value)
    if not 0 <= number < math.inf:
        raise EAICError(f"{name} must be one finite number that is not negative, but is {value!r}.")
    return number


@contextmanager
def running_users_code(what: str) -> Iterator[None]:
    try:
        yield
    except EAICError:
        raise
    except Exception as error:
        raise EAICError(f"{what} failed with {type(error).__name__}: {error}") from error


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Libraries report a damaged file by errors of many types."""
    try:
        yield
    except (EAICError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise EAICError(f"Can't read {error.filename or path}: {error.strerror}.") from error
        cause = str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
        raise EAICError(
            f"{path} can't be read as {kind}. It may be truncated, damaged or still being written ({cause})."
        ) from error


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Say which of several models or batches an error is about."""
    try:
        yield
    except EAICError as error:
        raise EAICError(f"{subject}: {error}" if subject else str(error)) from error.__cause__
