"""Finds the values of draws at which an expression of them equals a point."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Term
from flatppl.measures.dependence import at
from flatppl.measures.fundamental import indicator
from flatppl.measures.inversion import invert
from flatppl.program import Kind, Node
from flatppl.values.data import Value, nodes_of, with_nodes
from flatppl.values.sets import ArraySet, Box, Constrained, RecordSet, Set, enclosing, type_of

Equation = tuple[Node, Node]


def _pieces(expression: Node, y: Node) -> list[Equation]:
    """Takes a concatenation, and the point that it must equal, apart."""
    op, inner = expression.op, expression.args[0] if expression.args else expression
    if isinstance(op, P.Concatenate):
        parts = [(part, op.pull_back(expression, y, index)) for index, part in enumerate(expression.args)]
    elif op == P.Take(0) and inner.op == P.Concatenate(0) and np.ndim(expression.args[1].value) == 1:
        parts = [(P.take(inner, place), P.take(y, index)) for index, place in enumerate(expression.args[1].value)]
    elif isinstance(op, P.Reshape):
        parts = [(inner, P.reshape(y, inner.shape))]
    else:
        return [(expression, y)]
    return [piece for part in parts for piece in _pieces(*part)]


def _rejoined(equations: Sequence[Equation]) -> list[Equation]:
    """Puts a vector together again if the equations name each of its entries once."""
    groups: dict[Node | None, list[Equation]] = {}
    for node, y in equations:
        groups.setdefault(source[0] if (source := P.gathered(node)) else None, []).append((node, y))
    result = groups.pop(None, [])
    for vector, group in groups.items():
        positions = np.concatenate([np.ravel(node.args[1].value) for node, _ in group])
        if vector is not None and np.array_equal(np.sort(positions), np.arange(vector.size)):
            result += _pieces(vector, P.take(P.concatenate([P.flatten(y) for _, y in group]), np.argsort(positions)))
        else:
            result += group
    return result


@dataclass
class Solution:
    """Values of variables at which an expression equals a point, and what that adds to their log density."""

    values: dict[Node, Node] = field(default_factory=dict)
    corrections: list[Term] = field(default_factory=list)
    #: Whether the point is in the image at all.
    possible: Node = field(default_factory=lambda: P.constant(True))

    def finish(self, terms: Sequence[Term]) -> list[Term]:
        """The density of the point, from that of the values."""
        if P.uniform_value(self.possible) == 1:
            return [*terms, *self.corrections]
        masked = [
            replace(t, log_density=P.where(self.possible, t.log_density, 0.0), family=None)
            for t in (*terms, *self.corrections)
        ]
        return [*masked, indicator(self.possible)]


def solve(
    expression: Value, point: Value, unknowns: Mapping[Node, ArraySet], atomic: Collection[Node] = ()
) -> Solution:
    """Assigns to each part of `expression` the youngest unknown in it. Parts without one must be discrete.

    The `atomic` unknowns are real, but have no Lebesgue density.
    """
    point = type_of(expression).conform(point, "the point")
    pending = [piece for pair in zip(nodes_of(expression), nodes_of(point), strict=True) for piece in _pieces(*pair)]
    pending = _rejoined(pending)
    continuous = {variable for variable in unknowns if variable.kind >= Kind.REAL and variable not in atomic}
    values: dict[Node, Node] = {}
    volumes: list[Node] = []
    conditions = [P.constant(True)]

    def open_in(node: Node) -> list[Node]:
        return [source for source in P.variables([node]) if source in unknowns and source not in values]

    while pending:
        node, y = pending.pop(min(range(len(pending)), key=lambda index: len(open_in(pending[index][0]))))
        if not (candidates := open_in(node)):
            if node.kind >= Kind.REAL and P.depends(node, continuous):
                raise Refusal(
                    "this law is singular: one continuous draw determines several parts of it, so it has no density"
                )
            conditions.append(P.equal(node, y))
            continue
        variable = max(reversed(candidates), key=lambda source: (source in continuous, source.size == node.size))
        if variable not in continuous and len(candidates) > 1:
            conditions.append(matches(node, y))  # the draws stay hidden, and are summed over
            continue
        if variable not in continuous and node.kind >= Kind.REAL and P.depends(node, continuous):
            raise Refusal("this law is singular: a discrete draw only shifts a part that another part determines")
        if P.dependents(values.values(), [variable]):  # an earlier solution reads it, and may be read here
            coupled = {known: value for known, value in _resolved(values).items() if P.depends(value, [variable])}
            (node,) = P.substitute([node], _typed(coupled))
        preimage = invert(node, variable, y)
        if any(_can_vanish(scale, source) for scale in preimage.scales for source in open_in(scale)):
            raise Refusal("a discrete factor can be zero, so this law has an atom beside its density")
        conditions += preimage.conditions
        values[variable] = preimage.value
        support = unknowns[variable]
        if variable.kind < Kind.REAL:
            values[variable] = nearest_integer(preimage.value)
            conditions.append(matches(node, y))
        elif variable in atomic:
            pass  # masses are carried over unchanged
        elif isinstance(support, Constrained) and support.constraint != "ordered" and preimage.log_volumes:
            if support.rank == 2 or not preimage.is_similarity:
                raise Refusal(f"only a shift and a common scale keep a density on `{support.constraint}`")
            volumes += [volume * (1 - 1 / support.shape[-1]) for volume in preimage.log_volumes]
        else:
            volumes += preimage.log_volumes
    values = _resolved(values)
    possible = reduce(P.logical_and, [P.all_of(c) for c in P.substitute(conditions, _typed(values))])
    return Solution(values, [Term(-volume) for volume in P.substitute(volumes, _typed(values))], possible)


def _resolved(values: dict[Node, Node]) -> dict[Node, Node]:
    """Later solutions can occur in earlier ones, and the other way round, but never in a cycle."""
    for _ in values:
        if not P.dependents(values.values(), values):
            break
        values = dict(zip(values, P.substitute(list(values.values()), _typed(values)), strict=True))
    return values


def _can_vanish(scale: Node, draw: Node) -> bool:
    low, high = P.value_range(draw, declared=True)
    values = [value for value in (0, 1) if low <= value <= high] if draw.kind < Kind.REAL else []
    return any(P.value_range(at(scale, draw, value)) == (0, 0) for value in values)


def nearest_integer(x: Node) -> Node:
    return P.cast(P.rint(P.where(P.isfinite(x), x, 0.0)), Kind.INT)


def as_drawn(x: Value, support: Set) -> Value:
    """A part of a point as later draws read it: discrete parts have their own type, and are valid as an index.

    Where that changes a number, the point is impossible anyway.
    """

    def fitted(node: Node, part: ArraySet) -> Node:
        if not isinstance(part, Box) or part.kind >= Kind.REAL or node.kind == Kind.COMPLEX:
            return node
        node = nearest_integer(node) if node.kind == Kind.REAL else node
        if node.value is not None and node.size:
            (least, most), low, high = P.value_range(node), P.value_range(part.low)[0], P.value_range(part.high)[1]
            if least < low or most > high:
                node = nearest_integer(P.minimum(P.maximum(node, np.ceil(low)), np.floor(high)))
        return P.cast(node, part.kind) if node.kind > part.kind else node

    parts = array_sets(support)
    if not parts or all(part.kind >= Kind.REAL for part in parts):
        return x
    x = support.conform(x, "the point")
    return with_nodes(x, map(fitted, nodes_of(x), parts, strict=True)) if len(parts) == len(nodes_of(x)) else x


def matches(atom: Node, y: Node) -> Node:
    """Equality, but for the last digits, in which the two executors may differ."""
    return P.isfinite(y) & (P.absolute(atom - y) <= 1e-14 * P.absolute(y))


def _typed(values: Mapping[Node, Node]) -> dict[Node, Node]:
    return {variable: P.cast(value, variable.kind) for variable, value in values.items()}


def array_sets(support: Set) -> list[ArraySet]:
    """The sets of a member's tensors, in their order."""
    if isinstance(support, RecordSet):
        return [part for field in support.fields.values() for part in array_sets(field)]
    return [support] if isinstance(support, ArraySet) else []


def _ends(node: Node, supports: Mapping[Node, ArraySet]) -> list[Node]:
    """Bounds on `node`. Through shifts and scales they stay expressions, of what is not among the variables."""
    if isinstance(box := supports.get(node), Box):
        return [box.low, box.high]
    widest = [P.constant(end) for end in P.value_range(node, declared=True)]
    varying = [arg for arg in node.args if P.depends(arg, supports)]
    if node.op not in (P.add, P.sub, P.mul, P.div) or len(varying) != 1 or node.kind != Kind.REAL:
        return widest
    (inner,), is_first = varying, varying[0] is node.args[0]
    if node.op is P.div and not is_first:
        return widest
    ends = _ends(inner, supports)
    least, most = P.value_range(node.args[is_first], declared=True)
    rises, falls = (least >= 0, most <= 0) if node.op in (P.mul, P.div) else (node.op is P.add or is_first, True)
    infinite = [end.value is not None and bool(np.isinf(end.value).any()) for end in ends]
    images = [P.substitute([node], {inner: P.broadcast(end, inner.shape)})[0] for end in ends]
    if not rises and not falls:
        return widest if any(infinite) else [P.minimum(*images), P.maximum(*images)]
    return [widest[side] if infinite[end] else images[end] for side, end in enumerate((0, 1) if rises else (1, 0))]


def _image(node: Node, widest: ArraySet, supports: Mapping[Node, ArraySet]) -> ArraySet:
    if node in supports:
        return supports[node]
    for vector, scale in (node.args, node.args[::-1]) if node.op is P.mul else ():
        if getattr(supports.get(vector), "constraint", None) == "zerosum" and not scale.shape:
            return supports[vector]
    if not isinstance(widest, Box) or node.kind != Kind.REAL or not P.depends(node, supports):
        return widest
    low, high = map(P.unbroadcast, _ends(node, supports))
    read = [supports[x] for x in P.variables([node]) if x in supports and x.size <= node.size]
    is_hull = any(
        getattr(part, "is_hull", False) or (isinstance(part, Constrained) and part.constraint != "ordered")
        for values in read
        for part in values.parts()
    )
    return replace(widest, low=low, high=high, is_hull=is_hull)


def image_of(expression: Value, supports: Mapping[Node, ArraySet]) -> Set:
    """A set that holds the values of `expression`, whose variables range over `supports`."""
    nodes = iter(nodes_of(expression))

    def refine(part: Set) -> Set:
        if isinstance(part, RecordSet):
            return replace(part, fields={name: refine(field) for name, field in part.fields.items()})
        return _image(next(nodes), part, supports) if isinstance(part, ArraySet) else part

    return refine(enclosing(expression))
