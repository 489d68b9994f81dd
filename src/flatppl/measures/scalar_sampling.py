"""Draws from a scalar measure inside an interval, by inverting its distribution function."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Mass, Measure
from flatppl.measures.family import Distribution
from flatppl.measures.grid_sampling import grid_quantile
from flatppl.measures.quantiles import continuous_root, discrete_root
from flatppl.measures.variates import position_in
from flatppl.program import Kind, Node
from flatppl.values.data import tensor
from flatppl.values.sets import Box, interval

_MOST_ATOMS = 2**16


def log_tails(measure: Measure, x: Node) -> tuple[Node, Node]:
    """The log masses at or below `x`, and above it."""
    if isinstance(measure, Distribution) and measure.family.log_tails is not None:
        return measure.log_tails(x)
    return measure.log_mass_within(interval(-math.inf, x)), measure.log_mass_within(interval(x, math.inf))


def tail_point(measure: Measure, log_p: Node, upper: Node, box: Box) -> Node:
    """The point of `box` with that log mass below it, or above it where `upper`."""
    if isinstance(measure, Distribution):
        if measure.family.tail_point is not None:
            return measure.family.tail_point(log_p, upper, *measure.parameters)
        if measure.family.period is not None:
            box = interval(*measure.family.period(*measure.parameters))
    if measure.mass == Mass.NORMALIZED:  # the smaller tail is the steeper one
        other = log_p > -math.log(2)
        log_p, upper = P.where(other, P.log_one_minus_exp(log_p), log_p), P.where(other, ~upper, upper)

    def tail_and_excess(x: Node) -> tuple[Node, Node]:
        below, above = log_tails(measure, x)
        tail = P.where(upper, above, below)
        return tail, P.where(upper, log_p - tail, tail - log_p)

    if box.kind < Kind.REAL:
        return discrete_root(lambda k: tail_and_excess(k)[1], *box.whole_ends())

    def excess_and_log_slope(x: Node) -> tuple[Node, Node]:
        tail, excess = tail_and_excess(x)
        return excess, measure.log_density(tensor(x)) - tail

    root = continuous_root(excess_and_log_slope, box.low, box.high)
    return P.where(P.isinf(log_p), P.where(upper, box.high, box.low), root)


def by_tails(measure: Measure, box: Box, u: Node) -> Node:
    """Measures from above, unless the box lies in the lower tail, where that would cancel digits."""
    low, high = box.whole_ends() if box.kind < Kind.REAL else (box.low, box.high)
    below_low, above_low = log_tails(measure, low - 1 if box.kind < Kind.REAL else low)
    below_high, above_high = log_tails(measure, high)
    upper = above_high < below_high + 3
    larger, smaller = P.where(upper, above_low, below_high), P.where(upper, above_high, below_low)
    log_p = larger + P.log1p(P.where(upper, u, 1 - u) * P.expm1(smaller - larger))
    x = P.minimum(P.maximum(tail_point(measure, log_p, upper, box), low), high)
    return P.valid_if(larger > smaller, x)


def atoms_of(box: Box) -> Node | None:
    """The integers of a box, if they are known and few."""
    first, last = (end.value for end in box.whole_ends())
    if box.kind >= Kind.REAL or first is None or last is None or not 0 <= last - first < _MOST_ATOMS:
        return None
    return P.constant(np.arange(int(first), int(last) + 1))


def by_density(measure: Measure, box: Box, u: Node) -> Node:
    if box.kind == Kind.REAL:
        return grid_quantile(lambda x: measure.log_density(tensor(x)), box.low, box.high, u)
    if (atoms := atoms_of(box.widened())) is None:
        raise Refusal(f"to draw from {measure.name}, truncate it to at most {_MOST_ATOMS:,} integers")
    atom = P.variable("an atom", (), Kind.INT)
    log_mass = P.where(box.inside(atom), measure.log_density(tensor(atom)), -math.inf)
    logs = P.vectorize([log_mass], {atom: atoms}, atoms.size)[0]
    sums = P.cumsum(P.exp(logs - P.largest(logs)))
    total = P.take(sums, sums.size - 1)
    return P.valid_if(total > 0, P.cast(P.take(atoms, position_in(sums, u * total)), Kind.REAL))


def inversion_for(measure: Distribution, box: Box, prefers_grid: bool) -> Callable[[Measure, Box, Node], Node]:
    """Tails that need a root finder are exact but slow. A grid that is built once can stand in for them."""
    family = measure.family
    if family.log_tails is None or family.period is not None:
        return by_density
    if prefers_grid and family.tail_point is None and box.kind == Kind.REAL:
        at_ends = [measure.log_density(tensor(end)).value for end in (box.low, box.high)]
        if all(value is not None and value < math.inf for value in at_ends) and np.isfinite(box.log_volume().value):
            return by_density
    return by_tails
