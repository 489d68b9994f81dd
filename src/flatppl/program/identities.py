"""Identities applied as nodes are built: dropped no-ops, and forms that keep their accuracy in the tails.

None of them reorders arithmetic, so a model's own rounding is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from flatppl.program import elementwise as ew
from flatppl.program import special_functions as special
from flatppl.program.node import Kind, Node, ancestors, constant, make
from flatppl.program.ranges import uniform_value, value_range

Rule = Callable[..., Node | None]


def _rule(op: ew.Elementwise) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        op.rules.append(rule)
        return rule

    return register


def _negated(a: Node, b: Node) -> bool:
    return (a.op is ew.neg and a.args[0] is b) or (b.op is ew.neg and b.args[0] is a)


@_rule(ew.add)
def _add(a: Node, b: Node) -> Node | None:
    if uniform_value(a) == 0:
        return b
    if uniform_value(b) == 0:
        return a
    return a - b.args[0] if b.op is ew.neg else None


@_rule(ew.sub)
def _sub(a: Node, b: Node) -> Node | None:
    if uniform_value(b) == 0:
        return a
    if uniform_value(a) == 0:
        return -b
    if uniform_value(a) == 1 and b.op in (ew.sigmoid, special.ndtr):
        return b.op.rebuild(b, [-b.args[0]])
    if uniform_value(a) == 1 and b.op is ew.exp and b.kind == Kind.REAL:
        return -ew.expm1(b.args[0])
    return None


@_rule(ew.mul)
def _mul(a: Node, b: Node) -> Node | None:
    for factor, other in ((a, b), (b, a)):
        if (value := uniform_value(factor)) in (1, -1):
            return other if value == 1 else -other
    # One order, so that both spellings are one node. Constants go first, as their age differs between equal programs.
    return b * a if (a.value is None, a.serial) > (b.value is None, b.serial) else None


@_rule(ew.div)
def _div(a: Node, b: Node) -> Node | None:
    return a if uniform_value(b) == 1 else None


@_rule(ew.neg)
def _neg(x: Node) -> Node | None:
    return x.args[0] if x.op is ew.neg else None


@_rule(ew.logical_not)
def _not(x: Node) -> Node | None:
    return x.args[0] if x.op is ew.logical_not else None


@_rule(ew.power)
def _power(base: Node, exponent: Node) -> Node | None:
    match uniform_value(exponent):
        case 0:
            return ew.cast(1, base.kind)
        case 1:
            return base
        case 2:
            return ew.square(base)
        case 3:
            return ew.square(base) * base
        case 4:
            return ew.square(ew.square(base))
        case 0.5:
            return ew.sqrt(base)
        case -1:
            return 1 / base
    return None


@_rule(ew.square)
def _square(x: Node) -> Node | None:
    return ew.square(x.args[0]) if x.op is ew.neg else None


def _logical(absorbing: bool) -> Rule:
    def rule(a: Node, b: Node) -> Node | None:
        for known, other in ((a, b), (b, a)):
            if (value := uniform_value(known)) is not None:
                return constant(absorbing) if value == absorbing else other
        return a if a is b else None

    return rule


ew.logical_and.rules.append(_logical(False))
ew.logical_or.rules.append(_logical(True))
ew.frozen.rules.append(lambda x: x if x.op is ew.frozen or x.kind < Kind.REAL else None)
ew.gate.rules.append(lambda live, x: x if x.value is not None or uniform_value(live) == 1 else None)
ew.checked.rules.append(lambda ok, n: n if uniform_value(ok) == 1 else None)


@_rule(ew.CASTS[Kind.REAL])
def _to_real(x: Node) -> Node | None:
    """An integer that was computed from a failed check becomes NaN."""

    def opaque(node: Node) -> bool:
        return node.kind != Kind.INT or not isinstance(node.op, ew.Elementwise) or node.op is ew.where

    checks = [node.args[0] for node in ancestors([x], opaque) if node.op is ew.checked]
    if not checks:
        return None
    return ew.valid_if(reduce(ew.logical_and, checks), make(ew.CASTS[Kind.REAL], [x], x.shape, Kind.REAL))


@_rule(ew.where)
def _where(condition: Node, a: Node, b: Node) -> Node | None:
    if (value := uniform_value(condition)) is not None:
        return a if value else b
    if a is b:
        return a
    if a.op is b.op and a.op in (ew.sigmoid, special.ndtr):
        return a.op.rebuild(a, [ew.where(condition, a.args[0], b.args[0])])
    if _negated(a, b):
        sign = ew.where(condition, 1, -1)
        return -sign * b if a.op is ew.neg else sign * a
    return None


def log_of(x: Node) -> Node | None:
    """`log(x)` in a form that survives the underflow of `x`, if there is one."""
    if x.kind != Kind.REAL:
        return None
    if x.op is ew.exp:
        return x.args[0]
    if x.op is ew.sigmoid:
        return ew.log_sigmoid(x.args[0])
    if x.op is special.ndtr:
        return special.log_ndtr(x.args[0])
    return None


ew.log.rules.append(log_of)


@_rule(ew.log1p)
def _log1p(x: Node) -> Node | None:
    if x.op is ew.neg and x.args[0].op in (ew.sigmoid, special.ndtr):
        return ew.log(1 - x.args[0])
    return -ew.log_sigmoid(-x.args[0]) if x.op is ew.exp else None


def _times_log(a: Node, log: Node, finite: bool, stable: bool) -> Node | None:
    low, high = value_range(a)
    if low == high == 0:
        return constant(0.0)
    if finite or (a.value is not None and (low > 0 or high < 0)):
        return a * log
    return ew.times_log(a, log) if stable else None


@_rule(ew.times_log)
def _never_zero(a: Node, log: Node) -> Node | None:
    return a * log if a.value is not None and value_range(a)[0] > 0 else None


@_rule(ew.xlogy)
def _xlogy(a: Node, b: Node) -> Node | None:
    finite = b.value is not None and value_range(b)[0] > 0 and value_range(b)[1] < ew.INF
    return _times_log(a, ew.log(b), finite, log_of(b) is not None)


@_rule(ew.xlog1py)
def _xlog1py(a: Node, b: Node) -> Node | None:
    finite = b.value is not None and value_range(b)[0] > -1 and value_range(b)[1] < ew.INF
    return _times_log(a, ew.log1p(b), finite, _log1p(b) is not None)


@_rule(ew.deviance)
def _deviance(count: Node, rate: Node) -> Node | None:
    if rate.op is not ew.exp:
        return None
    centre = ew.frozen(ew.log(ew.where(count > 0, count, 1.0)))
    # Both logs are near `centre`, so their difference is small where the count is large.
    own = ew.where(count > 0, ew.log(count), 0.0) - centre
    return (rate - count) - ew.times_log(count, (rate.args[0] - centre) - own)
