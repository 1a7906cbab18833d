"""What a traced program will hold in memory, known before it is compiled."""

from collections.abc import Iterator
from typing import Any

import jax


def intermediates(jaxpr: Any) -> Iterator[Any]:
    """The shape and dtype of every value that a program computes, nested programs included."""
    for equation in jaxpr.eqns:
        yield from (output.aval for output in equation.outvars if hasattr(output.aval, "shape"))
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if hasattr(parameter, "eqns"):
                yield from intermediates(parameter)


def with_rows(tree: Any, rows: int) -> Any:
    """Stand-ins for a batch's arrays, with another number of rows."""

    def stand_in(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(stand_in, tree)
