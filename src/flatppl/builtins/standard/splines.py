"""The standard module `splines`: interpolants and thin plates here, B-splines in their own file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from jax import lax

from flatppl import program as P
from flatppl.builtins.registry import Library, Real, RealVector
from flatppl.builtins.standard import bsplines
from flatppl.builtins.standard.arguments import differences, increasing, reals
from flatppl.errors import CompilationError, quoted
from flatppl.program import Node
from flatppl.values.requirements import require

MODULE = Library(bsplines.MODULE)
_EXTRAPOLATIONS = ("constant", "linear", "error")
#: With this many known knots or fewer, the slopes are a fixed matrix times the values.
_MOST_DENSE = 512
Slopes = Callable[[Node, Node], Node]


def _piece(x: Node, knots: Node) -> Node:
    """The last piece that starts at or before `x`, or the first. By bisection."""
    last, piece = knots.size - 2, P.constant(0)
    for bit in reversed(range(last.bit_length())):
        ahead = P.minimum(piece + 2**bit, last)
        piece = P.where(P.take(knots, ahead) <= x, ahead, piece)
    return piece


def _interpolant(name: str, slopes_from: Slopes | None) -> None:
    """`slopes_from(widths, secants)` gives the slopes at the knots of a piecewise cubic."""

    def interpolate(x: Real, knots: RealVector, values: RealVector, extrapolation: str = "constant") -> Node:
        if extrapolation not in _EXTRAPOLATIONS:
            raise CompilationError(f"`extrapolation` must be one of {quoted(_EXTRAPOLATIONS)}, not `{extrapolation}`")
        if not 2 <= knots.size == values.size:
            raise CompilationError(
                f"`{name}` needs as many values as knots, and at least 2: not {values.size} and {knots.size}"
            )
        x, knots, values = reals(x, knots, values)
        first, last, pieces = P.take(knots, 0), P.take(knots, knots.size - 1), knots.size - 1
        inside = P.where(x < first, first, P.where(x > last, last, x))
        h, piece = differences(knots), _piece(x, knots)
        d, s = differences(values) / h, inside - P.take(knots, piece)
        if slopes_from is None or pieces == 1:
            rise, ends = P.take(d, piece), (P.take(d, 0), P.take(d, pieces - 1))
        else:
            m = slopes_from(h, d)
            left, right = P.section(m, 0, pieces), P.section(m, 1, pieces + 1)
            powers = (left, (3 * d - 2 * left - right) / h, (left + right - 2 * d) / P.square(h))
            linear, square, cube = (P.take(coefficients, piece) for coefficients in powers)
            rise, ends = linear + s * (square + s * cube), (P.take(m, 0), P.take(m, pieces))
        y = P.take(values, piece) + s * rise
        if extrapolation == "linear":
            y = y + (x - inside) * P.where(x < first, *ends)
        y = require(increasing(knots), y, f"the knots of `{name}` must be finite and strictly increasing")
        if extrapolation == "error":
            return require((x >= first) & (x <= last), y, f"`x` of `{name}` is outside the knots")
        return y

    MODULE.add(name, interpolate)


def _tridiagonal(xp: Any, below: Any, middle: Any, above: Any, b: Any) -> Any:
    if xp is np:
        return P.scipy_linalg(np).solve_banded((1, 1), np.stack([np.roll(above, 1), middle, np.roll(below, -1)]), b)
    return lax.linalg.tridiagonal_solve(below, middle, above, b)


def _natural_slopes(h: Node, d: Node) -> Node:
    zero, size = np.zeros(1), h.size + 1
    below, above = P.concatenate([zero, 1 / h]), P.concatenate([1 / h, zero])
    b = 3 * (P.concatenate([zero, d / h]) + P.concatenate([d / h, zero]))

    def solved(columns: Node) -> Node:
        return P.routine(_tridiagonal, [below, 2 * (below + above), above, columns], columns.shape)

    if h.value is not None and size <= _MOST_DENSE:
        return P.matmul(solved(P.constant(np.eye(size))), b)
    return P.flatten(solved(P.expand(b)))


def _monotone_slopes(h: Node, d: Node) -> Node:
    def pairs(x: Node) -> tuple[Node, Node]:
        return P.section(x, 0, x.size - 1), P.section(x, 1, x.size)

    def at_end(outer: int, inner: int) -> Node:
        width, next_width, own, next_ = (P.take(x, [index]) for x in (h, d) for index in (outer, inner))
        m = ((2 * width + next_width) * own - width * next_) / (width + next_width)
        overshoots = ~P.equal(P.sign(own), P.sign(next_)) & (P.absolute(m) > 3 * P.absolute(own))
        return P.where(P.equal(P.sign(m), P.sign(own)), P.where(overshoots, 3 * own, m), 0.0)

    (h_before, h_after), (before, after) = pairs(h), pairs(d)
    w1, w2 = 2 * h_after + h_before, h_after + 2 * h_before
    inner = P.where(P.sign(before) * P.sign(after) > 0, (w1 + w2) / (w1 / before + w2 / after), 0.0)
    return P.concatenate([at_end(0, 1), inner, at_end(h.size - 1, h.size - 2)])


_interpolant("interp_linear", None)
_interpolant("interp_cubic", _natural_slopes)
_interpolant("interp_pchip", _monotone_slopes)


def _thinplate(x: Node, centers: Node) -> Node:
    if not centers.size:
        raise CompilationError("a thin-plate spline needs at least one center")
    gap = P.sub(*reals(x, centers))
    return P.square(gap) * P.absolute(gap) / 12


@MODULE.function
def thinplate_basis(x: Real, centers: RealVector) -> Node:
    return P.concatenate([_thinplate(x, centers), P.stack([1.0, x])])


@MODULE.function
def thinplate_penalty(centers: RealVector) -> Node:
    rows = P.concatenate([_thinplate(P.expand(centers), centers), np.zeros((centers.size, 2))], 1)
    return P.concatenate([rows, np.zeros((2, centers.size + 2))])
