"""Landau's distribution: two integrals that define it, and a table of the log density that is built from them."""

from __future__ import annotations

import math
from functools import cache, reduce
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.measures.continuous import Tails, symmetric
from flatppl.measures.family import POSITIVE, REAL, Family
from flatppl.program import Node
from flatppl.program.quadrature import CUTOFF, gauss_panels, slope, weighted_sum
from flatppl.program.random import Key

#: Beyond these the asymptotic forms are exact to rounding. Between them the table has equal pieces in `asinh(z)`.
_LEAST, _MOST = -12.0, 1e14
_START, _WIDTH, _TERMS = math.asinh(_LEAST), 0.1, 12
_PIECES = math.ceil((math.asinh(_MOST) - _START) / _WIDTH)


def _zolotarev_rule(xp: Any, r: Any, order: Any) -> Any:
    weights, angle = gauss_panels(xp, [0 * r, xp.minimum(xp.sqrt(2 * xp.log1p(CUTOFF / r)), 2.6)], 80)
    t = angle**2
    series = t * (1 / 2 + t * (1 / 36 + t * (1 / 405 + t / 4200)))
    return weights / math.pi, xp.where(angle < 0.05, series, 1 - angle / xp.tan(angle) + xp.log(angle / xp.sin(angle)))


@weighted_sum(_zolotarev_rule)
def _landau_left(h: Node, r: Node, order: Node) -> Node:
    """Along the path of steepest descent, where nothing oscillates."""
    return P.exp(order * h - r * P.expm1(h))


def _laplace_rule(xp: Any, z: Any, order: Any) -> Any:
    # The fourth power smooths `t log(t)` at 0.
    weights, u = gauss_panels(xp, [np.zeros(1, z.dtype), np.ones(1, z.dtype)], 56)
    end = CUTOFF / (z + 2.5)
    return 4 / math.pi * end * weights * u**3, end * u**4


@weighted_sum(_laplace_rule)
def _landau_right(t: Node, z: Node, order: Node) -> Node:
    return P.exp((order - 1 - t) * P.log(t) - z * t) * P.sin(math.pi * t)


def _log_landau(z: Node, order: int) -> Node:
    """With `order` 1 the density. With 0 the lower tail where `z < 1`, and the upper tail elsewhere."""
    r = P.exp(-1 - z)
    left = P.where(z < -700, -math.inf, order * (-1 - z) - r + P.log(_landau_left(r, order)))
    return P.where(z < 1, left, P.log(_landau_right(z, order)))


@cache
def _table(order: int) -> Any:
    """For each piece, the polynomial through a derivative of the log density at the Chebyshev points. Highest first."""
    z, places = P.variable("z"), np.polynomial.chebyshev.chebpts1(_TERMS)
    derivative = reduce(slope, [z] * order, _log_landau(z, 1))
    points = np.sinh(_START + _WIDTH * (np.arange(_PIECES)[:, None] + (places + 1) / 2))
    with np.errstate(all="ignore"):
        (values,) = P.vectorize([derivative], {z: P.constant(points.ravel())}, points.size)
    return np.linalg.solve(np.vander(places), values.value.reshape(points.shape).T)


@cache
def _tabulated(order: int) -> P.Elementwise:
    """A derivative of the log density, for a fraction of the cost of its integral."""

    def formula(xp: Any, z: Any) -> Any:
        position = (xp.arcsinh(z) - _START) / _WIDTH
        piece = xp.where(position > 0, xp.minimum(position, _PIECES - 1), 0).astype(np.int32)
        t, rows = 2 * (position - piece.astype(z.dtype)) - 1, _table(order).astype(z.dtype)
        return reduce(lambda total, term: total * t + term, (xp.take(row, piece, mode="clip") for row in rows))

    return P.Elementwise(f"landau_{order}", formula, lambda z, y: [_tabulated(order + 1)(z)], derivative="ours")


class Landau(Family):
    parameters = {"loc": REAL, "scale": POSITIVE}

    @staticmethod
    def log_density(x: Node, loc: Node, scale: Node) -> Node:
        z = (x - loc) / scale
        left = (-1 - z) / 2 - P.LOG_ROOT_2PI - P.exp(-1 - z) + P.exp(1 + z) / 24
        return P.where(z < _LEAST, left, P.where(z > _MOST, -2 * P.log(z), _tabulated(0)(z))) - P.log(scale)

    @staticmethod
    def log_tails(x: Node, loc: Node, scale: Node) -> Tails:
        z = (x - loc) / scale
        return symmetric(z - 1, _log_landau(z, 0))

    @staticmethod
    def sample(key: Key, loc: Node, scale: Node) -> Node:
        """The lower tail is the chance that an exponential draw exceeds a function of a uniform angle."""
        angle = math.pi * key.branch("angle").uniform()
        return loc + scale * (P.log(angle / P.sin(angle) / key.exponential()) - angle / P.tan(angle))
