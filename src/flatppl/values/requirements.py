"""Labels for the conditions under which a result has a value, so that a compiled function can say which one failed."""

from __future__ import annotations

from functools import cache

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node

INVALID_PARAMETER = "a distribution parameter is outside its declared value set"
INDEX_OUT_OF_RANGE = "index out of range"


class Requirement(P.Elementwise):
    """The identity on booleans. Its name says what is wrong where they are false."""

    def __post_init__(self) -> None:
        self.rules.append(lambda holds: holds if P.uniform_value(holds) is not None else None)


@cache
def _requirement(fault: str) -> Requirement:
    return Requirement(fault, lambda xp, holds: holds, least=Kind.BOOL, host=lambda holds: holds)


def labelled(holds: Node, fault: str) -> Node:
    return _requirement(fault)(holds)


def require(condition: Node, result: Node, message: str) -> Node:
    """`result`, given a condition: an error if that is known to fail, and no value where it fails at run time."""
    condition = P.all_of(condition)
    if condition.value is not None and not condition.value:
        raise CompilationError(message)
    return P.valid_if(labelled(condition, message), result)
