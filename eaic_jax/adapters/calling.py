"""Telling users' code whether it is training."""

import inspect
from collections.abc import Callable
from typing import Any

from eaic_jax.core.errors import EAICError

Call = Callable[[Any, Any, bool], Any]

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


def as_call(call: Call | None) -> Call:
    if call is not None and not callable(call):
        raise EAICError(f"call={call!r} is not a function. Give call=lambda net, x, train: ...")
    return call or call_module
