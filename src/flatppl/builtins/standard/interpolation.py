"""Three-point interpolation: `left`, `center` and `right` are the values at alpha = -1, 0 and 1."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from flatppl import program as P
from flatppl.builtins.registry import Library, Real
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import Tensor, numbers

MODULE = Library()
Formula = Callable[[Node, Node, Node, Node], Node]


def _interpolation(formula: Formula) -> Formula:
    def apply(left: Tensor, center: Tensor, right: Tensor, alpha: Real) -> Node:
        # Converters of other formats pass whole templates without a dot.
        anchors = [P.cast(numbers(anchor, "an anchor", kind=Kind.REAL), Kind.REAL) for anchor in (left, center, right)]
        if len({anchor.shape for anchor in anchors} - {()}) > 1:
            raise CompilationError("the three anchors of an interpolation differ in shape")
        return formula(anchors[0], anchors[1], anchors[2], P.cast(alpha, Kind.REAL))

    MODULE.add(formula.__name__, apply)
    return formula


@_interpolation
def interp_pwlin(left: Node, center: Node, right: Node, alpha: Node) -> Node:
    return center + alpha * P.where(alpha >= 0, right - center, center - left)


@_interpolation
def interp_pwexp(left: Node, center: Node, right: Node, alpha: Node) -> Node:
    return center * P.exp(alpha * P.where(alpha >= 0, P.log(right / center), -P.log(left / center)))


def _slope_and_bend(left: Node, center: Node, right: Node, alpha: Node, even: Node) -> Node:
    return center + ((right - left) / 2 * alpha + ((right + left) / 2 - center) * even)


@_interpolation
def interp_poly2_lin(left: Node, center: Node, right: Node, alpha: Node) -> Node:
    size = P.absolute(alpha)
    return _slope_and_bend(left, center, right, alpha, P.where(size > 1, 2 * size - 1, P.square(alpha)))


@_interpolation
def interp_poly6_lin(left: Node, center: Node, right: Node, alpha: Node) -> Node:
    size, t = P.absolute(alpha), P.square(alpha)
    return _slope_and_bend(left, center, right, alpha, P.where(size > 1, size, t * (15 / 8 + t * (3 / 8 * t - 10 / 8))))


@_interpolation
def interp_poly6_exp(left: Node, center: Node, right: Node, alpha: Node) -> Node:
    u, d = right / center, left / center
    up, down = P.log(u), P.log(d)
    s0, a0 = (u + d) / 2 - 1, (u - d) / 2
    s1, a1 = (u * up - d * down) / 2, (u * up + d * down) / 2
    s2, a2 = (u * up * up + d * down * down) / 2, (u * up * up - d * down * down) / 2
    falling = [
        (8 * s0 - 5 * a1 + s2) / 8,
        (3 * a0 - 3 * s1 + a2) / 8,
        (-12 * s0 + 7 * a1 - s2) / 4,
        (-5 * a0 + 5 * s1 - a2) / 4,
        (24 * s0 - 9 * a1 + s2) / 8,
        (15 * a0 - 7 * s1 + a2) / 8,
        P.constant(1.0),
    ]
    inner = reduce(lambda total, coefficient: total * alpha + coefficient, falling)
    return center * P.where(P.absolute(alpha) >= 1, P.exp(alpha * P.where(alpha >= 0, up, -down)), inner)
