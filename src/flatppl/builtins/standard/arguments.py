"""Checks and conversions of arguments that the standard modules share."""

from __future__ import annotations

from flatppl import program as P
from flatppl.program import Kind, Node


def reals(*nodes: Node) -> list[Node]:
    return [P.cast(node, Kind.REAL) for node in nodes]


def increasing(x: Node) -> Node:
    """Whether a vector is finite and strictly increasing."""
    return P.all_of(P.isfinite(x)) & P.all_of(differences(x) > 0)


def differences(x: Node) -> Node:
    return P.section(x, 1, x.shape[0]) - P.section(x, 0, x.shape[0] - 1)
