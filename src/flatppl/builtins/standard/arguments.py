"""Checks and conversions of arguments that the standard modules share."""

from __future__ import annotations

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node


def reals(*nodes: Node) -> list[Node]:
    return [P.cast(node, Kind.REAL) for node in nodes]


def require(condition: Node, message: str, result: Node) -> Node:
    """`result` where all of `condition` holds. A known failure is an error, and one at run time gives NaN."""
    holds = P.all_of(condition)
    if holds.value is not None and not holds.value:
        raise CompilationError(message)
    return P.valid_if(holds, result)


def increasing(x: Node) -> Node:
    """Whether a vector is finite and strictly increasing."""
    return P.all_of(P.isfinite(x)) & P.all_of(differences(x) > 0)


def differences(x: Node) -> Node:
    return P.section(x, 1, x.shape[0]) - P.section(x, 0, x.shape[0] - 1)
