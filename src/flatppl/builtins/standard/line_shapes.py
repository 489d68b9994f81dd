"""The line shapes of particle physics whose normaliser or density is a special function."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.measures.continuous import Tails, folded, symmetric
from flatppl.measures.family import POSITIVE, REAL, Family
from flatppl.program import Node
from flatppl.program.quadrature import CUTOFF, gauss_panels, weighted_sum
from flatppl.program.random import Key
from flatppl.values.sets import POSREALS, Box, interval


def _argus_rule(xp: Any, a: Any, c: Any) -> Any:
    # Past the first panel the integrand is spent, unless `c` is small and it goes on like `exp(-a s)`.
    end = CUTOFF / a
    return gauss_panels(xp, [0 * a, xp.minimum(end, xp.minimum(4, 2 * CUTOFF / (a + abs(c)))), end + 1], 48)


@weighted_sum(_argus_rule)
def _argus_ratio(s: Node, a: Node, c: Node) -> Node:
    return P.exp(c * P.expm1(-s) - a * s)


def _log_argus_area(a: Node, c: Node) -> Node:
    """The log of the integral of `w^(a - 1) exp(c w)` from 0 to 1."""
    falling = P.lgamma(a) + P.log_gammainc(a, -c) - a * P.log(-c)
    return P.where(c < -0.5, falling, c + P.log(_argus_ratio(a, c)))


class Argus(Family):
    parameters = {"resonance": POSITIVE, "slope": REAL, "power": POSITIVE}

    @staticmethod
    def support(resonance: Node, slope: Node, power: Node) -> Box:
        return interval(0, resonance)

    @staticmethod
    def log_density(x: Node, m: Node, slope: Node, power: Node) -> Node:
        w = (m - x) * (m + x) / P.square(m)
        log_norm = P.log(P.square(m) / 2) + _log_argus_area(power + 1, slope)
        # At the ends the density is 0. Said outright, the derivatives of a mixture stay finite there.
        return P.where((x > 0) & (x < m), P.log(x) + power * P.log(w) + slope * w - log_norm, -math.inf)

    @staticmethod
    def log_tails(x: Node, m: Node, slope: Node, power: Node) -> Tails:
        a, r = power + 1, P.square(x / m)
        w, log_area = (m - x) * (m + x) / P.square(m), _log_argus_area(a, slope)
        above = a * P.log(w) + _log_argus_area(a, slope * w) - log_area
        # Where the mass below is too small to show in its complement, the density has barely changed from its start.
        weights, places = gauss_panels(np, [np.zeros(1), np.ones(1)], 5)
        near = [power * P.log1p(-r * place) - slope * r * place for place in places]
        below = P.log(r) + slope - log_area + P.log_mixture(near, [P.constant(weight) for weight in weights])
        is_near = r * (a + P.absolute(slope)) < 0.05
        is_rising = (slope * w < -a) & ~is_near
        # On a steep slope the mass below is a difference of upper gamma tails.
        outer, inner = P.log_gammaincc(a, -slope * w), P.log_gammaincc(a, -slope)
        steep = outer + P.log_one_minus_exp(inner - outer) - P.log_gammainc(a, -slope)
        side = P.where(is_near | is_rising, -1, 1)
        return symmetric(side, P.where(is_near, below, P.where(is_rising, steep, above)))


def _pole(m: Node, width: Node) -> tuple[Node, Node, Node]:
    """The square root of `m^2 + i m width`: its squared modulus, and its real and imaginary parts."""
    size = m * P.sqrt(P.square(m) + P.square(width))
    real = P.sqrt((size + P.square(m)) / 2)
    return size, real, m * width / (2 * real)


class RelativisticBreitWigner(Family):
    parameters = {"mean": POSITIVE, "width": POSITIVE}
    support = POSREALS
    decays = True

    @staticmethod
    def log_density(x: Node, m: Node, width: Node) -> Node:
        size, _, q = _pole(m, width)
        return P.log(4 / math.pi * size * q) - P.log(P.square((x - m) * (x + m)) + P.square(m * width))

    @staticmethod
    def log_tails(x: Node, m: Node, width: Node) -> Tails:
        size, p, q = _pole(m, width)
        bump = q / (2 * p) * P.log1p(4 * p * x / (P.square(x - p) + P.square(q)))
        gap = (x - p) * (x + p) - P.square(q)
        below, above = P.atan2(2 * q * x, -gap) + bump, P.atan2(2 * q * x, gap) - bump
        # Far out those two parts cancel. There the density is a series in Chebyshev polynomials of the second kind.
        r, terms = size / P.square(x), [P.constant(0.0), P.constant(1.0)]
        for _ in range(4):
            terms.append(r * (2 * P.square(m) / size * terms[-1] - r * terms[-2]))
        far = 4 * q / x * r * sum(term / (2 * k + 3) for k, term in enumerate(terms[1:]))
        return symmetric(x - p, P.log(P.where(x < p, below, P.where(r < 1e-3, far, above)) / math.pi))


#: The step of the trapezoidal rule for the Voigt profile. Its error is `exp(-(pi / step)^2)`.
_STEP = 0.5
_GRIDS = (np.arange(-13, 14) + np.array([[0.5], [0.0]])) * _STEP


def _voigt_rule(xp: Any, x: Any, y: Any, is_odd: Any) -> Any:
    weights, grids = np.exp(-(_GRIDS**2)).astype(x.dtype), _GRIDS.astype(x.dtype)
    return xp.where(is_odd > 0, weights[1], weights[0]), xp.where(is_odd > 0, grids[1], grids[0])


@weighted_sum(_voigt_rule)
def _voigt_sum(t: Node, x: Node, y: Node, is_odd: Node) -> Node:
    return y / (P.square(x - t) + P.square(y))


def _voigt_tail_rule(xp: Any, x: Any, y: Any) -> Any:
    # The integrand bends twice, near `start` and near 1, and these may be any number of decades apart.
    start = y / xp.hypot(xp.hypot(x, y), 1)
    low = xp.log(start)
    high = xp.maximum(low, -2)
    near = [xp.minimum(low + length, high) for length in (0, 2.5, 6, 12)]
    edges = [*near, xp.maximum(near[-1], high - 25), high, 0 * low + 0.5, 0 * low + 2.3]
    (first_weights, first), (weights, logs) = gauss_panels(xp, [0 * start, start], 24), gauss_panels(xp, edges, 24)
    return xp.concatenate([first_weights, weights * xp.exp(logs)], -1), xp.concatenate([first, xp.exp(logs)], -1)


@weighted_sum(_voigt_tail_rule)
def _voigt_tail(w: Node, x: Node, y: Node) -> Node:
    """The mass above `x >= 0`. A Cauchy variate is a normal one over a half-normal `w`, so given `w` all is normal."""
    return 2 * P.exp(P.normal_log_density(w)) * P.ndtr(-x * P.sin(P.atan(w / y)))


class Voigtian(Family):
    parameters = {"mean": REAL, "width": POSITIVE, "sigma": POSITIVE}

    @staticmethod
    def log_density(point: Node, mean: Node, width: Node, sigma: Node) -> Node:
        """The convolution by the trapezoidal rule, on a grid that avoids `x`, plus the residue at the pole.

        After Matta and Reichel (1971). No terms cancel, however narrow either part is.
        """
        x, y = (point - mean) / (math.sqrt(2) * sigma), width / (math.sqrt(8) * sigma)
        halves = P.rint(P.frozen(2 / _STEP * x))
        phase, q = 2 * math.pi / _STEP * x - math.pi * halves, P.exp(-2 * math.pi / _STEP * y)
        waves = (P.cos(phase - 2 * x * y) + q * P.cos(2 * x * y)) / (1 + q * (2 * P.cos(phase) + q))
        residue = P.where(y < math.pi / _STEP, 2 * P.exp(P.square(y) - P.square(x)) * q * waves, 0.0)
        profile = _STEP / math.pi * _voigt_sum(x, y, halves - 2 * P.floor(halves / 2)) + residue
        return P.log(profile) - (P.log(sigma) + P.LOG_ROOT_2PI)

    @staticmethod
    def log_tails(x: Node, mean: Node, width: Node, sigma: Node) -> Tails:
        tail = P.log(_voigt_tail(folded(x - mean) / sigma, width / (2 * sigma)))
        return symmetric(x - mean, P.where(P.isinf(x), -math.inf, tail))

    @staticmethod
    def sample(key: Key, mean: Node, width: Node, sigma: Node) -> Node:
        cauchy = P.tan(math.pi * (key.branch("Cauchy").uniform() - 0.5))
        return mean + sigma * P.ndtri(key.uniform()) + width / 2 * cauchy
