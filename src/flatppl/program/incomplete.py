"""The regularised incomplete gamma and beta functions, in logs.

The tail that lies away from the mean is the density at `x` times an integral that falls from 1, and the other is its
complement. A lower tail first has its shape raised by 1, by parts, so that the integrand falls at least like `exp(-s)`.
"""

from __future__ import annotations

from typing import Any

from flatppl.program import elementwise as ew
from flatppl.program.node import Kind, Node, Operand
from flatppl.program.quadrature import CUTOFF, gauss_panels, positive_root, weighted_sum
from flatppl.program.shaping import cast
from flatppl.program.special_functions import log_one_minus_exp, saturated_poisson

__all__ = [
    "betainc",
    "betaincc",
    "gammainc",
    "gammaincc",
    "log_beta_tails",
    "log_betainc",
    "log_betaincc",
    "log_gamma_tails",
    "log_gammainc",
    "log_gammaincc",
]

#: Whether a point is at an end of the support, and the log of the tail that holds all the mass there.
End = tuple[Node, Operand]
#: Below this point the upper gamma tail stays flat for too long for one Gauss rule.
_LEAST_UPPER = 1e-8


def _both_tails(far: Node, is_lower: Node, valid: Node, bottom: End, top: End) -> tuple[Node, Node]:
    near = log_one_minus_exp(far)
    below = ew.where(bottom[0], -ew.INF, ew.where(top[0], top[1], ew.where(is_lower, far, near)))
    above = ew.where(bottom[0], bottom[1], ew.where(top[0], -ew.INF, ew.where(is_lower, near, far)))
    return ew.valid_if(valid, below), ew.valid_if(valid, above)


def _end(x: Node, shape: Node, first: Operand, second: Operand) -> End:
    """The end `x = 0`. The log is 0 there, but the shapes 1 and 2 give it a slope or a bend."""
    bend = ew.where(ew.equal(shape, 2), -ew.square(x) / 2 * second, 0.0)
    return x <= 0, ew.where(ew.equal(shape, 1), first, bend)


def _gamma_rule(xp: Any, a: Any, x: Any) -> Any:
    down = positive_root(xp, a, 2 * (a - x) - CUTOFF, 2 * CUTOFF)
    fall = CUTOFF / x
    up = xp.minimum(positive_root(xp, x / 2, x - a, CUTOFF), xp.log1p(fall + xp.sqrt(2 * fall)))
    weights, places = gauss_panels(xp, [0 * x, xp.where(x < a, -down, up)], 64)
    return abs(weights), places


@weighted_sum(_gamma_rule)
def _gamma_ratio(s: Node, a: Node, x: Node) -> Node:
    """The tail away from `a`, over `x^a exp(-x) / gamma(a)`, by the substitution `t = x exp(s)`."""
    return ew.exp(a * s - x * ew.expm1(s))


def log_gamma_tails(a: Operand, x: Operand) -> tuple[Node, Node]:
    """The log masses of a gamma law of shape `a` and rate 1, below `x` and above it."""
    a, x = cast(a, Kind.REAL), cast(x, Kind.REAL)
    is_lower = (x < a) | (x < _LEAST_UPPER)
    ratio = _gamma_ratio(a + is_lower, x)
    far = saturated_poisson(a) - ew.deviance(a, x) + ew.where(is_lower, ew.log1p(x * ratio), ew.log(a) + ew.log(ratio))
    return _both_tails(far, is_lower, (a > 0) & (x >= 0), _end(x, a, -x, 1.0), (x >= ew.INF, 0.0))


def _beta_rule(xp: Any, a: Any, b: Any, x: Any, y: Any) -> Any:
    def reach(s: Any, level: float, steps: int) -> Any:
        """Where the log of the integrand has fallen by `level`. Newton's method on the log of the fall."""
        for _ in range(steps):
            grown = y * xp.expm1(s)
            fall = a * xp.log1p(grown) + b * xp.log1p(x * xp.expm1(-s))
            slope = (a * y - b * x + a * grown) / (1 + grown)
            s = xp.maximum(s + xp.log(level / fall) * fall / slope, s / 2)
        return s

    middle = reach(1 / (1 + a * y - b * x + xp.sqrt((a + b) * x * y)), 5.0, 3)
    return gauss_panels(xp, [0 * x, middle, reach(3 * middle, CUTOFF, 3)], 40)


@weighted_sum(_beta_rule)
def _beta_ratio(s: Node, a: Node, b: Node, x: Node, y: Node) -> Node:
    """The lower tail over `x^a y^b / B(a, b)`, by the substitution `logit(t) = logit(x) - s`."""
    return ew.exp(-a * ew.log1p(y * ew.expm1(s)) - b * ew.log1p(x * ew.expm1(-s)))


def log_beta_tails(a: Operand, b: Operand, x: Operand, y: Operand | None = None) -> tuple[Node, Node]:
    """The log masses of a beta law below `x` and above it. `y` is `1 - x`, if that is known more exactly."""
    a, b, x = cast(a, Kind.REAL), cast(b, Kind.REAL), cast(x, Kind.REAL)
    y = 1 - x if y is None else cast(y, Kind.REAL)
    is_lower, n = b * x < a * y, a + b
    p, q, u, v = (ew.where(is_lower, own, other) for own, other in ((a, b), (b, a), (x, y), (y, x)))
    saturated = saturated_poisson(a) + saturated_poisson(b) - saturated_poisson(n)
    binomial = saturated - ew.deviance(a, n * x) - ew.deviance(b, n * y)
    far = binomial - ew.log1p(p / q) + ew.log1p(n * u * _beta_ratio(p + 1, q, u, v))
    ends = _end(x, a, b * ew.log1p(-x), b * (b + 1)), _end(y, b, a * ew.log1p(-y), a * (a + 1))
    return _both_tails(far, is_lower, (a > 0) & (b > 0) & (x >= 0) & (y >= 0), *ends)


def log_gammainc(a: Operand, x: Operand) -> Node:
    return log_gamma_tails(a, x)[0]


def log_gammaincc(a: Operand, x: Operand) -> Node:
    return log_gamma_tails(a, x)[1]


def log_betainc(a: Operand, b: Operand, x: Operand) -> Node:
    return log_beta_tails(a, b, x)[0]


def log_betaincc(a: Operand, b: Operand, x: Operand) -> Node:
    return log_beta_tails(a, b, x)[1]


def _mass(own: Node, other: Node) -> Node:
    """An empty tail takes its derivatives from the full one."""
    return ew.where(own <= -ew.INF, ew.expm1(-other) * ew.exp(other), ew.exp(own))


def gammainc(a: Operand, x: Operand) -> Node:
    return _mass(*log_gamma_tails(a, x))


def gammaincc(a: Operand, x: Operand) -> Node:
    return _mass(*log_gamma_tails(a, x)[::-1])


def betainc(a: Operand, b: Operand, x: Operand) -> Node:
    return _mass(*log_beta_tails(a, b, x))


def betaincc(a: Operand, b: Operand, x: Operand) -> Node:
    return _mass(*log_beta_tails(a, b, x)[::-1])
