"""Quantiles of scalar measures, in logarithms so that they reach the far tails."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.program import Node
from flatppl.program.loops import repeat

#: `exp` of this is past the range of a float, in both directions.
_FARTHEST = 750.0
_MOST_STEPS = 120


def _normal_point(xp: Any, log_p: Any) -> Any:
    special = P.special(xp)
    if xp is np:
        return special.ndtri_exp(log_p)
    deep = xp.minimum(log_p, -50.0)
    z = -xp.sqrt(-2 * deep - xp.log(-4 * math.pi * deep))
    for _ in range(4):
        z = z + (P.log_ndtr.function(xp)(z) - deep) / (z + 1 / z)
    near = xp.where(log_p > -0.5, -special.ndtri(-xp.expm1(log_p)), special.ndtri(xp.exp(log_p)))
    return xp.where(xp.isfinite(log_p) & (log_p < -50), z, near)


#: The inverse of `log_ndtr`.
normal_point = P.Elementwise(
    "normal_point", _normal_point, lambda log_p, z: [P.exp(log_p - P.normal_log_density(z))], derivative="ours"
)


def stretched(t: Node, low: Node, high: Node) -> tuple[Node, Node]:
    """A rising map of the line onto (low, high) that resolves every scale near an end, and its log slope."""
    no_low, no_high = P.isinf(low), P.isinf(high)
    width = high - low
    between = P.where(t < 0, low + width * P.sigmoid(t), high - width * P.sigmoid(-t))
    x = P.where(no_low, P.where(no_high, P.sinh(t), high - P.exp(-t)), P.where(no_high, low + P.exp(t), between))
    inner = P.log(width) + P.log_sigmoid(t) + P.log_sigmoid(-t)
    return x, P.where(no_low, P.where(no_high, P.log(P.cosh(t)), -t), P.where(no_high, t, inner))


def continuous_root(excess: Callable[[Node], tuple[Node, Node]], low: Node, high: Node) -> Node:
    """Where a rising function crosses zero. `excess` gives its value, on a scale of about 1, and its log slope.

    Two Newton steps from the root make its derivatives exact to third order, by the inverse function rule.
    """

    def advance(step: Node, t: Node, below: Node, above: Node, last_move: Node) -> list[Node]:
        x, log_stretch = stretched(t, low, high)
        value, log_slope = excess(x)
        past = P.where(P.isnan(value), t > 0, value > 0)  # it fails only far out
        below, above = P.where(past, below, t), P.where(past, t, above)
        newton = t - value * P.exp(-log_slope - log_stretch)
        near = P.absolute(value) < 1e-10
        trusted = (newton >= below) & (newton <= above) & (P.absolute(newton - t) <= 0.7 * last_move)
        # Most roots are near 0, so the bracket is halved on a scale that is logarithmic far from there.
        halfway = P.where(above - below > 1, P.sinh(0.5 * (P.asinh(below) + P.asinh(above))), 0.5 * (below + above))
        after = P.where(trusted, newton, P.where(near, t, halfway))
        return [near | P.equal(after, t), after, below, above, P.absolute(after - t)]

    x = P.frozen(stretched(repeat(advance, [0.0, -_FARTHEST, _FARTHEST, 20.0], _MOST_STEPS), low, high)[0])
    for _ in range(2):
        value, log_slope = excess(x)
        after = x - value * P.exp(-log_slope)
        x = P.where((P.absolute(value) < 1e-2) & (after > low) & (after < high), after, x)
    return x


def discrete_root(excess: Callable[[Node], Node], first: Node, last: Node) -> Node:
    """The least integer from `first` to `last`, which may be infinite, at which a rising function is at least 0."""

    def advance(step: Node, above: Node, below: Node) -> list[Node]:
        probe = P.minimum(P.floor(0.5 * (below + above)), below + 2.0**step)
        reached = excess(probe) >= 0
        settled = (probe <= below) | (probe >= above)
        return [settled, P.where(reached & ~settled, probe, above), P.where(reached, below, probe)]

    return repeat(advance, [last, first - 1], _MOST_STEPS)
