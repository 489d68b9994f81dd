"""The standard random variates that the samplers of the families are made of."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from flatppl import program as P
from flatppl.program import Kind, Node
from flatppl.program.loops import repeat
from flatppl.program.quadrature import slope
from flatppl.program.random import Key
from flatppl.values.cells import Cells

#: Every rejection sampler here accepts more than half of its proposals.
_MOST_ATTEMPTS = 100
#: Counts with a smaller mean are found by adding up their masses.
_LEAST_MEAN_FOR_REJECTION = 10
_MOST_MASSES_ADDED = 100


def rejection(key: Key, propose: Callable[[Key], tuple[Node, Node]], needed: P.Operand = True) -> Node:
    """The first accepted value. `propose` gives whether it accepts, and the value."""
    return repeat(lambda attempt, _: propose(key.at(attempt)), [0.0], _MOST_ATTEMPTS, needed)


def cell_key(cells: Cells, key: Key) -> tuple[Cells, Key]:
    """A copy of the grid, and a key that differs from cell to cell."""
    cells = cells.copy()
    for axis, length in enumerate(cells.shape):
        index = P.variable("the index of a cell", (), Kind.INT)
        cells.spread_along(axis, index, P.constant(np.arange(length)))
        key = key.at(index)
    return cells, key


def for_each(variate: Callable[[Key, Node], Node], key: Key, parameters: Node) -> Node:
    """An independent variate for each element of an array."""
    cells, key = cell_key(Cells(parameters.shape), key)
    return cells.lift_nodes([variate(key, cells.enter_node(parameters))])[0]


def position_in(rising: Node, x: Node) -> Node:
    """The first position, from 0, at which a rising vector is at least `x`; the last one if there is none."""
    last, position = rising.size - 1, P.constant(0)
    for bit in reversed(range(last.bit_length())):
        position = position + (P.take(rising, P.minimum(position + (2**bit - 1), last)) < x) * 2**bit
    return position if last & (last + 1) == 0 else P.minimum(position, last)


def categorical(key: Key, weights: Node) -> Node:
    """A position from 0, in proportion to the weights."""
    sums = P.cumsum(weights)
    return position_in(sums, key.uniform() * P.take(sums, sums.size - 1))


def _slope_by_shape(shape: Node, log_x: Node, result: Node) -> tuple[Node, None]:
    """The change of a gamma variate's logarithm at a fixed quantile."""
    x, alone = P.exp(result), P.variable("shape", shape.shape)
    below, above = P.log_gamma_tails(alone, x)
    log_density = shape * result - x - P.lgamma(shape)
    moved = P.where(
        x < shape, -P.exp(below - log_density) * slope(below, alone), P.exp(above - log_density) * slope(above, alone)
    )
    return P.where(
        result < -36, (P.digamma(shape + 1) - result) / shape, P.substitute([moved], {alone: shape})[0]
    ), None


def _second(xp: object, parameter: Node, x: Node) -> Node:
    return x + 0 * parameter


#: These two are their last argument, which a rejection sampler drew, with a derivative by the parameter.
_moving_with_shape = P.Elementwise("log_gamma_variate", _second, _slope_by_shape, derivative="ours")
_without_derivative = P.Elementwise("variate", _second, lambda p, x, y: (p * math.nan, None), derivative="ours")


def log_gamma(key: Key, shape: Node) -> Node:
    """The logarithm of a gamma variate of rate 1, which cannot underflow (Marsaglia and Tsang 2000)."""
    small = shape < 1
    d = P.where(small, shape + 1, shape) - 1 / 3

    def propose(key: Key) -> tuple[Node, Node]:
        z = key.normal()
        log_v = 3 * P.log1p(z * (1 / P.sqrt(9 * d)))
        return -key.branch("test").exponential() < 0.5 * P.square(z) + d * (log_v - P.expm1(log_v)), log_v

    log_x = P.log(d) + rejection(key, propose, shape > 0)
    return _moving_with_shape(shape, P.frozen(P.where(small, log_x - key.exponential() / shape, log_x)))


def _by_adding_masses(key: Key, at_zero: Node, ratio: Callable[[Node], Node], needed: Node) -> Node:
    """A count whose mass at `k` is `ratio(k)` times that at `k - 1`."""

    def advance(step: Node, count: Node, mass: Node, left: Node) -> list[Node]:
        # Rounding may leave a little over when the masses have run out.
        return [(left <= mass) | (mass < 1e-17), step, mass * ratio(step + 1.0), left - mass]

    return repeat(advance, [0.0, at_zero, key.uniform()], _MOST_MASSES_ADDED, needed)


def _transformed_rejection(
    key: Key, mean: Node, a: Node, b: Node, log_height: Node, log_mass: Callable[[Node], Node], needed: Node
) -> Node:
    """The frame of Hoermann's samplers of 1993. `a` and `b` shape the hat."""

    def propose(key: Key) -> tuple[Node, Node]:
        u = key.uniform() - 0.5
        edge = 0.5 - P.absolute(u)
        k = P.floor((2 * a / edge + b) * u + mean)
        log_hat = log_height - P.log(a / P.square(edge) + b)
        return (k >= 0) & (log_hat - key.branch("test").exponential() <= log_mass(k)), k

    return rejection(key, propose, needed)


def poisson(key: Key, rate: Node) -> Node:
    small = rate < _LEAST_MEAN_FOR_REJECTION
    b = 0.931 + 2.53 * P.sqrt(rate)
    log_height = P.log(1.1239 + 1.1328 / (b - 3.4))

    def log_mass(k: Node) -> Node:
        return P.saturated_poisson(k) - P.deviance(k, rate)

    many = _transformed_rejection(key, rate + 0.43, 0.02483 * b - 0.059, b, log_height, log_mass, ~small)
    return P.where(small, _by_adding_masses(key, P.exp(-rate), lambda k: rate / k, small), many)


def binomial_log_mass(k: Node, n: Node, p: Node, q: Node) -> Node:
    """As a ratio of Poisson masses, in which no digits cancel at a large `n`."""
    counts = P.saturated_poisson(k) + P.saturated_poisson(n - k) - P.saturated_poisson(n)
    return counts - P.deviance(k, n * p) - P.deviance(n - k, n * q)


def binomial(key: Key, n: Node, success: Node) -> Node:
    p = P.minimum(success, 1 - success)
    small, spread = n * p < _LEAST_MEAN_FOR_REJECTION, P.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread

    def log_mass(k: Node) -> Node:
        return P.where(k <= n, binomial_log_mass(k, n, p, 1 - p), -math.inf)

    log_height = P.log((2.83 + 5.1 / b) * spread) + log_mass(P.floor((n + 1) * p))
    many = _transformed_rejection(key, n * p + 0.5, 0.0248 * b + 0.01 * p - 0.0873, b, log_height, log_mass, ~small)
    few = _by_adding_masses(key, P.exp(n * P.log1p(-p)), lambda k: (n + 1 - k) / k * (p / (1 - p)), small)
    count = P.where(small, P.minimum(few, n), many)
    return P.where(success > 0.5, n - count, count)


def von_mises(key: Key, kappa: Node) -> Node:
    """An angle about 0, from the wrapped Cauchy proposal of Best and Fisher (1979)."""
    # Their r is 1 + excess / kappa. This form is accurate for every kappa.
    excess = 0.5 + 0.5 / (P.sqrt(1 + 4 * P.square(kappa)) + 2 * kappa)
    narrowing = P.sqrt(excess / (excess + 2 * kappa))

    def propose(key: Key) -> tuple[Node, Node]:
        half = P.atan(narrowing * P.tan(math.pi * (key.uniform() - 0.5)))
        c = excess + 2 * kappa * P.square(P.sin(half))
        return -key.branch("test").exponential() <= P.log(c) + 1 - c, 2 * half

    return _without_derivative(kappa, rejection(key, propose))
