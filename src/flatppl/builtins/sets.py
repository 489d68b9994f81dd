"""The named sets and the set constructors."""

from __future__ import annotations

from flatppl.builtins.registry import BASE, Real, Size, builtin
from flatppl.errors import CompilationError
from flatppl.values import sets
from flatppl.values.sets import Set

BASE.update(sets.NAMED_SETS, anything=sets.ANYTHING)


@builtin
def interval(lo: Real, hi: Real) -> Set:
    if lo.value is not None and hi.value is not None and not lo.value <= hi.value:
        raise CompilationError(f"the interval from {lo.value} to {hi.value} is empty")
    return sets.interval(lo, hi)


@builtin
def cartpow(S: Set, size: Size) -> Set:
    return S.power(size)


@builtin
def cartprod(*parts: Set, **fields: Set) -> Set:
    if parts and fields:
        raise CompilationError("name all parts of `cartprod`, or none")
    return sets.RecordSet(fields) if fields else parts[0] if len(parts) == 1 else sets.product_of(parts)


def _add_constrained(constraint: sets.Constraint, rank: int) -> None:
    def build(n: int) -> Set:
        if n < 1:
            raise CompilationError(f"`n` of `{constraint}` must be at least 1")
        return sets.constrained(constraint, *(n,) * rank)

    BASE.add(constraint, build)


_add_constrained("stdsimplex", 1)
_add_constrained("ordered", 1)
_add_constrained("zerosum", 1)
_add_constrained("corrcholesky", 2)
