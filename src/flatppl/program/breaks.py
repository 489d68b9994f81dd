"""Where an integrand jumps, has a kink or may have a narrow peak, read from its expression."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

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
        size = P.power(P.absolute(level), 1 / other)
        levels = [size, -size]
    else:
        levels = [level] if isinstance(op, P.Broadcast | P.Reshape) and argument.size == 1 else []
    return [root for level in levels for root in _roots(argument, level, x, inside)]


def solved_breaks(integrand: Node, x: Node, ends: Sequence[Node], most: int) -> tuple[list[Node], set[Node]]:
    """At most `most` places along a new last axis, in one array or none, and the jumps that they account for.

    Jumps come first, then kinks, then the centres of squares.
    """
    inside = dict.fromkeys(P.dependents([integrand], [x]))
    jumps: dict[Node, list[Node]] = {}
    kinks: dict[Node, list[Node]] = {}
    centres: dict[Node, list[Node]] = {}
    zero = P.constant(0.0)
    for node in inside:
        if (node.shape != x.shape) if x.shape else (node.size > most):
            continue
        if node.op in (P.less, P.less_equal, P.maximum, P.minimum):
            a, b = node.args if node.args[0] in inside else node.args[::-1]
            if b not in inside and a.kind == Kind.REAL:
                (jumps if node.kind == Kind.BOOL else kinks)[node] = _roots(a, b, x, inside)
        elif node.op in (P.absolute, P.sign):
            (kinks if node.op is P.absolute else jumps)[node] = _roots(node.args[0], zero, x, inside)
        elif node.op is P.square and node.size <= 4 * x.size:
            centres[node] = [P.frozen(root) for root in _roots(node.args[0], zero, x, inside)]
    places: dict[Node, None] = {}
    solved: set[Node] = set()
    for node, roots in (jumps | kinks | centres).items():
        for root in (root for root in roots if root.kind == Kind.REAL and root not in ends):
            places[P.expand(P.broadcast(root, x.shape)) if x.shape else P.flatten(root)] = None
            if sum(place.shape[-1] for place in places) > most:
                return [P.section(P.concatenate(list(places), -1), 0, most, -1)] if most else [], solved
        if roots:
            solved.add(node)
    return [P.concatenate(list(places), -1)] if places else [], solved


def segment_edges(x: Node, low: Node, high: Node, breaks: Sequence[Node]) -> Node:
    """`low`, the `breaks` and `high`, sorted along a new last axis. No segment has two infinite ends."""
    high = P.where(high < low, low, high)
    ends, inner = [P.expand(P.broadcast(end, x.shape)) for end in (low, high)], list(breaks)
    if P.value_range(low)[0] == -P.INF and P.value_range(high)[1] == P.INF:
        inner.append(P.expand(P.where(P.isinf(low) & P.isinf(high), P.broadcast(0.0, x.shape), P.INF)))
    inner = [P.where((root > ends[0]) & (root < ends[1]), root, ends[0]) for root in inner]
    edges = P.concatenate([*ends, *inner], -1)
    # Of equal edges the first stands for all, so that a jump that moves is not held back by a centre that does not.
    held = P.frozen(edges)
    first_equal = P.argmax(P.cast(P.equal(P.expand(P.sort(held)), P.expand(held, -2)), Kind.INT))
    return P.valid_if(~P.isnan(ends[0]) & ~P.isnan(ends[1]), P.take_along(edges, first_equal))
