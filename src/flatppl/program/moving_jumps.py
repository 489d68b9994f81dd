"""Finds the jumps of an integrand that move with a parameter, where no formula gives their place.

As the edge of a segment, such a jump gives the derivatives of the integral their boundary term.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from flatppl import program as P
from flatppl.program.node import Kind, Node

_BISECTIONS = 48
#: Each step makes one more derivative of a root exact.
_CHORD_STEPS = 3
#: For each operation that jumps, a smooth function of its arguments that changes sign there.
_GAPS: dict[P.Op, Callable[..., Node]] = {
    P.less: P.sub,
    P.less_equal: P.sub,
    P.sign: lambda u: u,
    P.floor: lambda u: P.sin(math.pi * u),
    P.ceil: lambda u: P.sin(math.pi * u),
    P.rint: lambda u: P.cos(math.pi * u),
}
#: Zero. Where its first argument is not zero, its derivatives through the second are NaN.
_spoilt = P.Elementwise(
    "spoilt",
    lambda xp, lost, gap: 0 * lost + xp.zeros_like(gap),
    lambda lost, gap, y: (None, P.where(lost > 0, math.nan, 0.0)),
    derivative="ours",
)


def _moves(node: Node, x: Node) -> bool:
    """Whether it has a derivative with respect to anything but `x`."""
    sources = P.ancestors([node], lambda inner: inner.op is P.frozen or inner.kind < Kind.REAL)
    return any(isinstance(source.op, P.Variable) and source.kind >= Kind.REAL and source is not x for source in sources)


def gaps(nodes: Sequence[Node], x: Node, ignored: Collection[Node]) -> list[Node]:
    """Expressions that change sign where one of `nodes` has a jump that moves, the smallest arrays first."""
    found = [_GAPS[node.op](*node.args) for node in nodes if node.op in _GAPS and node not in ignored]
    moving = [gap for gap in dict.fromkeys(found) if gap.size and _moves(gap, x)]
    return sorted(moving, key=lambda gap: gap.size)


def _at(node: Node, x: Node, points: Node) -> Node:
    """`node` at the points along a last axis. That axis comes after those of `x`."""
    return P.move_axis(P.vectorize([node], {x: P.move_axis(points, -1, 0)}, points.shape[-1])[0], 0, x.ndim)


def _brackets(gap: Node, x: Node, grid: Node, most: int) -> tuple[Node, Node, Node, Node]:
    """For the first changes of sign: the element of `gap` and the two neighbours on the grid. Then their full count."""
    cells = grid.shape[-1] - 1
    values = P.move_axis(_at(gap, x, grid), -1, -2)
    before, after = (P.section(values, start, start + cells, -1) for start in (0, 1))
    changes = ((before > 0) & (after <= 0)) | ((before <= 0) & (after > 0))
    counts = P.cumsum(P.reshape(P.cast(changes, Kind.INT), (*x.shape, gap.shape[-1] * cells)))
    index = P.argmax(P.cast(P.expand(counts, -2) > np.arange(most)[:, None], Kind.INT))
    cell, count = P.remainder(index, cells), P.section(counts, counts.shape[-1] - 1, counts.shape[-1], -1)
    return P.floor_divide(index, cells), P.take_along(grid, cell), P.take_along(grid, cell + 1), count


def _bisected(function: Callable[[Node], Node], left: Node, right: Node) -> Node:
    low, high = (P.variable("an end of a bracket", left.shape) for _ in range(2))
    middle = 0.5 * (low + high)
    is_before = P.equal(function(middle) > 0, function(left) > 0)
    after = [P.frozen(P.where(is_before, *pair)) for pair in ((middle, low), (high, middle))]
    steps = P.constant(np.arange(_BISECTIONS))
    paths = P.scan([low, high], [P.variable("a step", (), Kind.INT)], after, [left, right], [steps])
    return P.frozen(P.take(paths[0], _BISECTIONS - 1))


def _jumps_at(log_integrand: Node, x: Node, point: Node, step: Node) -> Node:
    """Whether the integrand changes more across `point` than beside it, or vanishes there."""
    logs = _at(log_integrand, x, point + step * np.array([-3.0, -1.0, 1.0, 3.0]))
    before, across, after = (P.absolute(P.take(logs, i + 1, -1) - P.take(logs, i, -1)) for i in range(3))
    return ~(across <= 2 * (before + after)) | P.isinf(across)


def located(log_integrand: Node, x: Node, gap: Node, grid: Node, edges: Node, most: int) -> tuple[Node, Node]:
    """The first `most` roots of the elements of `gap`, filled up with infinity, and a zero to add to the integral.

    If the integrand has more jumps than that, the derivatives of this zero are NaN.
    """
    element, left, right, count = _brackets(gap, x, grid, most)

    def own_gap(points: Node) -> Node:
        return P.reshape(P.take_along(_at(gap, x, points), P.expand(element)), points.shape)

    root, step = _bisected(own_gap, left, right), (right - left) / 256
    rise = P.frozen(own_gap(root + step) - own_gap(root - step))
    # A gap that jumps itself has no root there: another gap accounts for that place.
    is_root = (count > np.arange(most)) & (P.absolute(own_gap(root)) < 0.1 * P.absolute(rise)) & P.isfinite(rise)
    moved = root
    for _ in range(_CHORD_STEPS):
        moved = moved - own_gap(moved) * P.where(is_root, 2 * step / rise, 0.0)
    # A root on an edge takes that edge's place, since a sliver between the two would belong to neither side.
    nearest = P.take_along(edges, P.argmax(-P.absolute(P.expand(root) - P.expand(edges, -2))))
    place = P.where(P.absolute(root - nearest) < 1e-9 * step, nearest, root) + (moved - P.frozen(moved))
    last, last_step = (P.section(row, most - 1, most, -1) for row in (root, step))
    lost = (P.take(count, 0, -1) > most) & _jumps_at(log_integrand, x, last, last_step)
    return P.where(is_root, place, P.INF), _spoilt(lost, P.total(_at(gap, x, last), (-2, -1)))
