"""B-splines by the recursion of Cox and de Boor, for all basis functions at once."""

from __future__ import annotations

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Library, Real, RealVector
from flatppl.builtins.standard.arguments import differences, reals
from flatppl.errors import CompilationError
from flatppl.program import Node
from flatppl.program.quadrature import gauss_panels
from flatppl.values.requirements import require

MODULE = Library()
_MOST_DEGREE = 100


def _apart(knots: Node, steps: int) -> tuple[Node, Node]:
    """Each knot, and the one `steps` later."""
    return P.section(knots, 0, knots.size - steps), P.section(knots, steps, knots.size)


class _Basis:
    def __init__(self, knots: Node, degree: int) -> None:
        if not 0 <= degree <= _MOST_DEGREE:
            raise CompilationError(f"the degree of a B-spline must be from 0 to {_MOST_DEGREE}, not {degree}")
        if knots.size < 2 * (degree + 1):
            raise CompilationError(f"B-splines of degree {degree} need {2 * (degree + 1)} knots, not {knots.size}")
        (self.knots,), self.degree, self.count = reals(knots), degree, knots.size - degree - 1
        self.start, self.end = P.take(self.knots, degree), P.take(self.knots, self.count)

    def checked(self, result: Node) -> Node:
        ordered = P.all_of(P.isfinite(self.knots)) & P.all_of(differences(self.knots) >= 0)
        spread = P.all_of(P.less(*_apart(self.knots, self.degree + 1))) & (self.start < self.end)
        message = (
            f"the knots must be finite and in order, with none more than {self.degree + 1} times, "
            "and the active interval must not be empty"
        )
        return require(ordered & spread, result, message)

    def spans(self, x: Node) -> Node:
        """1 for the span that holds `x`, along the last axis."""
        low, high = _apart(self.knots, 1)
        inner, at_end = (x < self.end) & (low <= x) & (x < high), P.equal(x, self.end) & (low < x) & (x <= high)
        return P.valid_if(~P.isnan(x), P.cast((x >= self.start) & (inner | at_end), P.Kind.REAL))

    def values(self, x: Node, order: int = 0) -> Node:
        if order < 0:
            raise CompilationError(f"the order of a derivative must be at least 0, not {order}")
        if order > self.degree:
            return P.constant(np.zeros(self.count))
        return _raised(self.spans(x), x, self.knots, self.degree, order)

    def antiderivative(self, x: Node) -> Node:
        """That of a B-spline is a sum of those of the next degree, from its own on."""
        x = P.where(x < self.start, self.start, P.where(x > self.end, self.end, x))
        knots = P.concatenate([self.knots, P.take(self.knots, [self.knots.size - 1])])
        higher = _raised(P.concatenate([self.spans(x), np.zeros(1)]), x, knots, self.degree + 1, 0)
        low, high = _apart(self.knots, self.degree + 1)
        return (high - low) / (self.degree + 1) * P.reverse(P.cumsum(P.reverse(higher)))


def _raised(basis: Node, x: Node, knots: Node, degree: int, order: int) -> Node:
    """From degree 0 to `degree`. The last `order` steps differentiate."""
    for p in range(1, degree + 1):
        low, high = _apart(knots, p)
        scaled, count = basis * P.where(high > low, 1 / (high - low), 0.0), low.size - 1
        rising, falling = (p * scaled, -p * scaled) if p > degree - order else ((x - low) * scaled, (high - x) * scaled)
        basis = P.section(rising, 0, count, -1) + P.section(falling, 1, count + 1, -1)
    return basis


@MODULE.function
def bspline_derivative(x: Real, knots: RealVector, degree: int, order: int = 1) -> Node:
    basis = _Basis(knots, degree)
    return basis.checked(basis.values(x, order))


@MODULE.function
def bspline_basis(x: Real, knots: RealVector, degree: int) -> Node:
    return bspline_derivative(x, knots, degree, 0)


@MODULE.function
def bspline_integral(a: Real, b: Real, knots: RealVector, degree: int) -> Node:
    basis = _Basis(knots, degree)
    return basis.checked(basis.antiderivative(b) - basis.antiderivative(a))


@MODULE.function
def bspline_penalty(knots: RealVector, degree: int, order: int = 2) -> Node:
    """By a Gauss rule on each span, which is exact."""
    basis = _Basis(knots, degree)
    if not 0 <= order <= degree:
        raise CompilationError(f"`order` of `bspline_penalty` must be from 0 to the degree, {degree}, not {order}")
    most = degree - order + 1
    weights, places = gauss_panels(np, [np.zeros(1), np.ones(1)], most)
    low, high = (P.expand(ends) for ends in _apart(P.section(basis.knots, degree, basis.count + 1), 1))
    values = basis.values(P.expand(P.flatten(low + (high - low) * places)), order)
    penalty = P.matmul(P.transpose(values) * P.flatten((high - low) * weights), values)
    knot, later = _apart(basis.knots, most)
    smooth = (knot < later) | (knot <= basis.start) | (knot >= basis.end)
    message = f"a penalty of order {order} allows no inner knot more than {most} times"
    return require(smooth, basis.checked((penalty + P.transpose(penalty)) / 2), message)
