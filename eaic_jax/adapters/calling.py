"""Calling users' code: telling it whether it is training, and noticing when it has changed."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

from eaic_jax.core.errors import EAICError

Call = Callable[[Any, Any, bool], Any]

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "eaic_jax")
_MOST_PARTS = 256
_NAMED = (types.ModuleType, type)
_TRUE_IN_TRAINING = ("train", "training", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average")


def keywords(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the offered arguments that a function names."""
    try:
        named = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}
    return {name: value for name, value in offered.items() if name in named}


def mode_flags(train: bool) -> dict[str, Any]:
    return {name: (name in _TRUE_IN_TRAINING) == train for name in _TRUE_IN_TRAINING + _FALSE_IN_TRAINING}


def call_module(net: Any, x: Any, train: bool) -> Any:
    """The default `call`. A flag left at its default would keep dropout always on, or always off."""
    return net(x, **keywords(net.__call__, mode_flags(train)))


def _global_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def surroundings(value: Any, depth: int = 4) -> Any:
    """A snapshot of the variables and attributes that a user's function can read.

    It is part of a forward's identity. Otherwise a model made after one of them changed would get the program
    that was compiled before.
    """
    if isinstance(value, int | float | str) or (hasattr(value, "shape") and not isinstance(value, _NAMED)):
        return value
    if depth == 0 or isinstance(value, _NAMED):
        return getattr(value, "__name__", None)  # Not the object, which may not pickle.
    if isinstance(value, types.FunctionType) and hasattr(value, "__wrapped__"):
        return surroundings(inspect.unwrap(value), depth)
    if isinstance(value, types.FunctionType):
        if str(value.__module__).partition(".")[0] in _LIBRARIES:
            return None
        parts = [value.__globals__.get(name) for name in sorted(_global_names(value.__code__))]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A cell may be unset.
                parts.append(cell.cell_contents)
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, dict | list | tuple):
        parts = list(itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_PARTS))
    elif hasattr(value, "__dict__") and type(value).__module__.partition(".")[0] not in _LIBRARIES:
        parts = [*vars(value).values(), type(value).__call__]
    else:
        return None
    return [surroundings(part, depth - 1) for part in parts]


def as_call(call: Call | None) -> Call:
    if call is not None and not callable(call):
        raise EAICError(f"call={call!r} is not a function. Give call=lambda net, x, train: ...")
    return call or call_module
