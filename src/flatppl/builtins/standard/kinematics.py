"""Two-body kinematics, resonances and Wigner's rotation functions."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Integer, Library, Real
from flatppl.builtins.standard.arguments import reals
from flatppl.builtins.standard.recurrences import recurrence
from flatppl.program import Node
from flatppl.values.requirements import require

MODULE = Library()
_MOST_L = 7


@MODULE.function
def kallen(x: Real, y: Real, z: Real) -> Node:
    x, y, z = reals(x, y, z)
    return P.square(x - y - z) - 4 * y * z


@MODULE.function
def breakup_momentum(m: Real, ma: Real, mb: Real) -> Node:
    """0 where Källén's function is negative, so that a closed channel adds no width."""
    m, ma, mb = reals(m, ma, mb)
    product = (m - (ma + mb)) * (m + (ma + mb)) * ((m - (ma - mb)) * (m + (ma - mb)))
    momentum = P.where(product <= 0, 0.0, P.sqrt(product)) / (2 * m)
    return require((m > 0) & (ma >= 0) & (mb >= 0), momentum, "`breakup_momentum` needs `m` > 0 and `ma`, `mb` >= 0")


def _barrier_coefficients(ell: int) -> list[float]:
    """Those of `z^(l + 1) |h_l(sqrt(z))|^2`, with `h_l` a spherical Hankel function. The constant is first."""
    f = math.factorial
    own = [f(ell + k) * f(2 * k) / (f(ell - k) * f(k) ** 2 * 4**k) for k in range(ell, -1, -1)]
    return own + [0.0] * (_MOST_L - ell)


def _barrier(ell: Node, z: Node) -> Node:
    table = P.constant(np.array([_barrier_coefficients(ell) for ell in range(_MOST_L + 1)]))
    row = P.take(table, P.minimum(P.maximum(ell, 0), _MOST_L))
    degree = _MOST_L if ell.value is None else int(np.clip(ell.value, 0, _MOST_L))
    value = reduce(lambda total, coefficient: total * z + coefficient, [P.take(row, k) for k in range(degree, -1, -1)])
    return require((ell >= 0) & (ell <= _MOST_L), value, f"the angular momentum `l` must be from 0 to {_MOST_L}")


@MODULE.function
def blatt_weisskopf(l: Integer, p: Real, d: Real) -> Node:  # noqa: E741
    factor = P.power(d * p, l) / P.sqrt(_barrier(l, P.square(d * p)))
    return require((p >= 0) & (d > 0), factor, "`blatt_weisskopf` needs `p` >= 0 and `d` > 0")


@MODULE.function
def resonance_breitwigner(sigma: Real, m: Real, width: Real, ma: Real, mb: Real, l: Integer, d: Real) -> Node:  # noqa: E741
    mass = P.sqrt(sigma)
    p, p0 = breakup_momentum(mass, ma, mb), breakup_momentum(m, ma, mb)
    barriers = _barrier(l, P.square(d * p0)) / _barrier(l, P.square(d * p))
    running = width * (m / mass) * P.power(p / p0, 2 * l + 1) * barriers
    valid = (width > 0) & (d > 0)
    return require(valid, 1 / (P.square(m) - sigma - 1j * (m * running)), "a resonance needs `width` > 0 and `d` > 0")


@recurrence
def _jacobi(k: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    c, scale = 2 * k + a + b, (k + 1) * (k + a + b + 1)
    below = scale * (c + (c < 0.5))  # at c = 0 the numerators are 0 as well
    return (
        (c + 1) * (c + 2) / (2 * scale),
        (c + 1) * (a - b) * (a + b) / (2 * below),
        (k + a) * (k + b) * (c + 2) / below,
    )


@MODULE.function
def wignerd_doublearg(two_j: Integer, two_m1: Integer, two_m2: Integer, cosbeta: Real) -> Node:
    """By a Jacobi polynomial, since the alternating sum of the definition loses its digits at a large spin."""
    a, b = P.absolute(two_m1 - two_m2) / 2, P.absolute(two_m1 + two_m2) / 2
    degree = (two_j - a - b) / 2
    factorials = [P.lgamma(degree + shift + 1) for shift in (0, a + b, a, b)]
    size = P.exp((factorials[0] + factorials[1] - factorials[2] - factorials[3]) / 2)
    sign = P.where(two_m1 > two_m2, 1 - 2 * P.remainder(P.floor_divide(two_m1 - two_m2, 2), 2), 1)
    halves = P.power((1 - cosbeta) / 2, a / 2) * P.power((1 + cosbeta) / 2, b / 2)
    in_step = P.equal(P.remainder(two_j - two_m1, 2) + P.remainder(two_j - two_m2, 2), 0)
    size = require((degree >= 0) & in_step, sign * size, "`m1` and `m2` must each be one of -j, -j + 1, ..., j")
    return P.valid_if(P.absolute(cosbeta) <= 1, size * halves * _jacobi(degree, cosbeta, a, b))


@MODULE.function
def wignerd(j: Integer, m1: Integer, m2: Integer, cosbeta: Real) -> Node:
    return wignerd_doublearg(2 * j, 2 * m1, 2 * m2, cosbeta)


@MODULE.function
def wignerD_doublearg(
    two_j: Integer, two_m1: Integer, two_m2: Integer, alpha: Real, cosbeta: Real, gamma: Real
) -> Node:
    return P.exp(-0.5j * (two_m1 * alpha + two_m2 * gamma)) * wignerd_doublearg(two_j, two_m1, two_m2, cosbeta)


@MODULE.function
def wignerD(j: Integer, m1: Integer, m2: Integer, alpha: Real, cosbeta: Real, gamma: Real) -> Node:
    return wignerD_doublearg(2 * j, 2 * m1, 2 * m2, alpha, cosbeta, gamma)
