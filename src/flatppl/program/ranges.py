"""What can be told about the range of a node's values without running the program."""

from __future__ import annotations

import math

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.node import Kind, Node, Operand, Variable, constant
from flatppl.program.shaping import broadcast, unbroadcast

_ANY = (-math.inf, math.inf)
_DEPTH = 8
_RISING = {ew.exp: np.exp, ew.sqrt: np.sqrt, ew.log: np.log, ew.CASTS[Kind.REAL]: float, ew.CASTS[Kind.INT]: np.trunc}


def value_range(node: Node, declared: bool = False, depth: int = _DEPTH) -> tuple[float, float]:
    """Closed bounds on the elements that are not NaN. `declared` trusts the sets of the inputs."""
    if node.kind == Kind.COMPLEX or not node.size:
        return _ANY
    if node.value is not None and not node.args:
        if node.extremes is None:
            low, high = float(node.value.min()), float(node.value.max())
            node.extremes = _ANY if math.isnan(low) else (low, high)
        return node.extremes
    op = node.op
    if isinstance(op, Variable) and declared:
        return op.low, op.high
    known = (0.0, 1.0) if node.kind == Kind.BOOL else getattr(op, "image", _ANY)
    if not depth:
        return known

    def of(index: int) -> tuple[float, float]:
        return value_range(node.args[index], declared, depth - 1)

    if op.moves and len(node.args) == 1:
        return of(0)
    if op is ew.neg:
        ends = [-end for end in of(0)]
    elif op in (ew.add, ew.sub):
        ends = [a + b if op is ew.add else a - b for a in of(0) for b in of(1)]
    elif op is ew.mul:
        ends = [a * b if a and b else 0.0 for a in of(0) for b in of(1)]
    elif op is ew.div and (below := of(1))[0] >= 0:
        ends = [a * b if a and b else 0.0 for a in of(0) for b in (1 / end if end else math.inf for end in below)]
    elif op is ew.where:
        ends = [*of(1), *of(2)]
    elif isinstance(op, ew.Elementwise) and op in _RISING:
        with np.errstate(all="ignore"):
            ends = [float(_RISING[op](end)) for end in of(0)]
    else:
        return known
    return known if any(map(math.isnan, ends)) else (min(ends), max(ends))


def uniform_value(node: Node) -> float | None:
    """The one number that every element of a constant equals, if there is one."""
    if node.value is None:
        return None
    if node.size > 2 and node.value.flat[0] != node.value.flat[-1]:
        return None
    low, high = value_range(node)
    return low if low == high else None


def without_proven_checks(node: Node) -> Node:
    """A rewrite rule for the checks whose operands were not known when they were built, as inside a broadcast."""
    if node.op is ew.less_equal and any(arg.value is not None for arg in node.args):
        return broadcast(at_least(node.args[1], node.args[0]), node.shape)
    return node


def at_least(x: Operand, low: Operand, strict: bool = False) -> Node:
    """`x >= low` or `x > low` as a condition of validity: true at once where the ranges prove it."""
    x, low = constant(x), constant(low)
    least, most = value_range(x)[0], value_range(low)[1]
    has_nan = any(unbroadcast(node).extremes is _ANY for node in (x, low))
    if (least > most if strict else least >= most) and not has_nan:
        return constant(True)
    return x > low if strict else x >= low
