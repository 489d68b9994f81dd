"""Older spellings that are still accepted, and what to write today. Those here show only in the types of values."""

from __future__ import annotations

from collections.abc import Sequence

from flatppl.measures.base import Measure
from flatppl.values.data import Table, Value
from flatppl.values.functions import Function


def todays_spelling(builtin: str | None, args: Sequence[Value], keywords: Sequence[str]) -> str | None:
    """For a call of a built-in. `args` end with the values of `keywords`."""
    if builtin == "record" and keywords and any(isinstance(field, Table) for field in args):
        return "a record holds a table; write `record(t)` for its columns, or keep the table beside the record"
    if builtin == "rand" and not keywords and len(args) == 2 and isinstance(args[1], Measure | Function):
        return "`rand(state, M)` has its arguments in the older order; write `rand(M, state)`"
    if builtin == "ksuperpose" and len(args) == 2:
        return "`ksuperpose(K, weights)(...)` is curried; write `ksuperpose(K, weights, ...)` as one call"
    return None


LAW_OF_MEASURE = "`lawof` is given a measure; write the measure alone, or `lawof(draw(M))` to integrate out its draws"
