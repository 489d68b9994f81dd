"""Where an integrand jumps, has a kink or may have a narrow peak, read from its expression."""

from __future__ import annotations

from collections.abc import Callable, Collection

from flatppl import program as P
from flatppl.program.node import Kind, Node

_INVERSES: dict[P.Op, Callable[[Node], Node]] = {
    P.neg: P.neg,
    P.exp: P.log,
    P.log: P.exp,
    P.log1p: P.expm1,
    P.sqrt: P.square,
    P.sigmoid: P.logit,
    P.logit: P.sigmoid,
    P.tanh: P.atanh,
    P.atan: P.tan,
}


def _roots(node: Node, level: Node, x: Node, inside: Collection[Node]) -> list[Node]:
    """The values of `x` at which `node` equals `level`, as far as that can be read off. Extra ones do no harm."""
    if node is x:
        return [level]
    op, varying = node.op, [index for index, arg in enumerate(node.args) if arg in inside]
    if op is P.mul and node.args[0] is node.args[1]:
        op, varying = P.square, [0]
    if len(varying) != 1:
        return []
    argument, other, first = node.args[varying[0]], node.args[-1 - varying[0]], varying == [0]
    if op in _INVERSES:
        levels = [_INVERSES[op](level)]
    elif op in (P.square, P.absolute):
        size = P.sqrt(level) if op is P.square else level
        levels = [size] if P.uniform_value(level) == 0 else [size, -size]
    elif op in (P.add, P.mul):
        levels = [level - other if op is P.add else level / other]
    elif op is P.sub:
        levels = [level + other if first else other - level]
    elif op is P.div:
        levels = [level * other if first else other / level]
    elif op is P.power and first:
        levels = [P.power(level, 1 / other)]
    else:
        levels = [level] if isinstance(op, P.Broadcast | P.Reshape) and argument.size == 1 else []
    return [root for level in levels for root in _roots(argument, level, x, inside)]


def _breaks(integrand: Node, x: Node, most: int) -> list[Node]:
    """Arrays with one more axis than `x`: the jumps, then the kinks, then the centres of squares."""
    inside = dict.fromkeys(P.dependents([integrand], [x]))
    jumps: list[Node] = []
    kinks: list[Node] = []
    centres: list[Node] = []
    zero = P.constant(0.0)
    for node in inside:
        if (node.shape != x.shape) if x.shape else (node.size > most):
            continue
        if node.op in (P.less, P.less_equal, P.maximum, P.minimum):
            a, b = node.args if node.args[0] in inside else node.args[::-1]
            if b not in inside and a.kind == Kind.REAL:
                (jumps if node.kind == Kind.BOOL else kinks).extend(_roots(a, b, x, inside))
        elif node.op in (P.absolute, P.sign):
            (kinks if node.op is P.absolute else jumps).extend(_roots(node.args[0], zero, x, inside))
        elif node.op is P.square and node.size <= 4 * x.size:
            centres += map(P.frozen, _roots(node.args[0], zero, x, inside))
    found = [root for root in dict.fromkeys([*jumps, *kinks, *centres]) if root.kind == Kind.REAL]
    return [P.expand(P.broadcast(root, x.shape)) if x.shape else P.flatten(root) for root in found]


def segment_edges(integrand: Node, x: Node, low: Node, high: Node, most: int) -> Node:
    """`low`, at most `most` break points and `high`, sorted along a new last axis. No segment has two infinite ends."""
    high = P.where(high < low, low, high)
    ends = [P.expand(P.broadcast(end, x.shape)) for end in (low, high)]
    inner = [root for root in _breaks(integrand, x, most) if root not in ends]
    if inner:
        inner = [P.concatenate(inner, -1)]
        inner = [P.section(inner[0], 0, min(most, inner[0].shape[-1]), -1)]
    if P.value_range(low)[0] == -P.INF and P.value_range(high)[1] == P.INF:
        inner.append(P.expand(P.where(P.isinf(low) & P.isinf(high), P.broadcast(0.0, x.shape), P.INF)))
    inner = [P.where((root > ends[0]) & (root < ends[1]), root, ends[0]) for root in inner]
    edges = P.concatenate([*ends, *inner], -1)
    # Of equal edges the first stands for all, so that a jump that moves is not held back by a centre that does not.
    held = P.frozen(edges)
    first_equal = P.argmax(P.cast(P.equal(P.expand(P.sort(held)), P.expand(held, -2)), Kind.INT))
    return P.valid_if(~P.isnan(ends[0]) & ~P.isnan(ends[1]), P.take_along(edges, first_equal))
