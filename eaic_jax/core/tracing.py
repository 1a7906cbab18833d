"""What a traced program will do and hold in memory, known before it is compiled."""

from collections.abc import Iterator
from typing import Any

import jax


def equations(jaxpr: Any) -> Iterator[Any]:
    """A program's operations, those of nested programs included."""
    for equation in jaxpr.eqns:
        yield equation
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if hasattr(parameter, "eqns"):
                yield from equations(parameter)


def intermediates(jaxpr: Any) -> Iterator[Any]:
    """The shape and dtype of every value that a program computes."""
    return (out.aval for equation in equations(jaxpr) for out in equation.outvars if hasattr(out.aval, "shape"))


def with_rows(tree: Any, rows: int) -> Any:
    """Stand-ins for a batch's arrays, with another number of rows."""

    def stand_in(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(stand_in, tree)
