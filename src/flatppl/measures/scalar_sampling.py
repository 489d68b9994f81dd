"""Draws from a scalar measure inside an interval, by inverting its distribution function."""

from __future__ import annotations

import math

import numpy as np

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Measure
from flatppl.measures.family import Distribution
from flatppl.measures.grid_sampling import grid_quantile
from flatppl.measures.quantiles import continuous_root, discrete_root
from flatppl.measures.variates import position_in
from flatppl.program import Kind, Node
from flatppl.values.data import tensor
from flatppl.values.sets import Box

_MOST_ATOMS = 2**16


def tail_point(distribution: Distribution, log_p: Node, upper: Node, box: Box) -> Node:
    """The point of `box` with that log mass below it, or above it where `upper`."""
    family = distribution.family
    if family.tail_point is not None:
        return family.tail_point(log_p, upper, *distribution.parameters)

    def tail_and_excess(x: Node) -> tuple[Node, Node]:
        below, above = distribution.log_tails(x)
        tail = P.where(upper, above, below)
        return tail, P.where(upper, log_p - tail, tail - log_p)

    if box.kind < Kind.REAL:
        return discrete_root(lambda k: tail_and_excess(k)[1], *box.whole_ends())

    def excess_and_log_slope(x: Node) -> tuple[Node, Node]:
        tail, excess = tail_and_excess(x)
        return excess, family.log_density(x, *distribution.parameters) - tail

    return continuous_root(excess_and_log_slope, box.low, box.high)


def by_tails(distribution: Distribution, box: Box, u: Node) -> Node:
    """Measures from whichever side of the distribution the box lies on, so that no digits cancel."""
    low, high = box.whole_ends() if box.kind < Kind.REAL else (box.low, box.high)
    below_low, above_low = distribution.log_tails(low - 1 if box.kind < Kind.REAL else low)
    below_high, above_high = distribution.log_tails(high)
    upper = above_low <= below_high
    larger, smaller = P.where(upper, above_low, below_high), P.where(upper, above_high, below_low)
    log_p = larger + P.log1p(u * P.expm1(smaller - larger))
    x = P.minimum(P.maximum(tail_point(distribution, log_p, upper, box), low), high)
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
