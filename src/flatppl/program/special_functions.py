"""The special functions that the built-in distributions need."""

from __future__ import annotations

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from flatppl.program.elementwise import INF, Elementwise, exp, expm1, log, log1p, special, square, where
from flatppl.program.node import Node, Operand, constant

LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
FAR_TAIL = 8.0
_MOST_WITHOUT_SCIPY = 100_000


def normal_log_density(z: Node) -> Node:
    return -0.5 * square(z) - LOG_ROOT_2PI


def _log_ndtr(xp: Any, x: Any) -> Any:
    if xp is np and not np.ndim(x) and x > -30:  # most are normalisers, which need not wait for SciPy to load
        tail = math.erfc(abs(x) * math.sqrt(0.5)) / 2
        return np.log1p(-tail) if x > 0 else np.log(tail)
    if xp is np:
        return special(xp).log_ndtr(x)
    # JAX's own loses digits in the upper tail, and in the lower one with its default series.
    return xp.where(x > 0, xp.log1p(-special(xp).ndtr(-x)), special(xp).log_ndtr(x, series_order=10))


def _hazard_excess(xp: Any, t: Any) -> Any:
    fraction = 0 * xp.sign(t)
    if xp is not np or ((t >= FAR_TAIL).any() if t.ndim else t >= FAR_TAIL):
        for k in range(16, 0, -1):
            fraction = k / (t + fraction)
    return fraction


def _log_ndtr_slope(x: Node, y: Node) -> list[Node]:
    return [where(x > -FAR_TAIL, exp(normal_log_density(x) - y), hazard_excess(-x) - x)]


def _polygamma(xp: Any, order: Any, x: Any) -> Any:
    def plain(x: Any) -> Any:
        return special(xp).polygamma(order.astype(np.int32), x)

    def reflected(x: Any) -> Any:
        # JAX's own is wrong below -9, and SciPy's loses digits there and takes a step for each integer.
        negative, sign = x < 0, 2 * (order % 2) - 1
        right, left, beyond = plain(xp.stack([xp.where(negative, x - xp.floor(x), x), xp.ceil(x) - x, 1 + abs(x)]))
        return xp.where(negative, (right + sign * left) - sign * beyond, right)

    order, x = xp.broadcast_arrays(order, x)
    if xp is np:
        return (reflected if (x < 0).any() else plain)(x)[()]
    return import_module("jax.lax").cond((x < 0).any(), reflected, plain, x)


def _trigamma(xp: Any, x: Any) -> Any:
    """Every Hessian by a shape parameter has it, and both libraries take their slow general route to it."""

    def positive(x: Any) -> Any:
        inverse = 1 / (x + 10)
        series = 0.0
        for bernoulli in (-3617 / 510, 7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6):
            series = (series + bernoulli) * (inverse * inverse)
        return sum((1 / xp.square(x + k) for k in range(9, -1, -1)), inverse * (1 + inverse / 2 + series))

    if xp is np and not (x < 0).any():
        return positive(x)
    mirrored = positive(xp.where(x < 0, 1 - x, x))
    return xp.where(x < 0, xp.square(np.pi / xp.sin(np.pi * (x - xp.round(x)))) - mirrored, mirrored)[()]


_small_lgamma = np.vectorize(lambda x: INF if x <= 0 and x % 1 == 0 else math.lgamma(x), otypes=[float])


class _LogGamma(Elementwise):
    """Nearly every density has one in its constant. For modest data, computing it here beats loading SciPy."""

    def numpy(self, node: Node) -> Callable[..., Any]:
        x = node.args[0].value
        if x is None or x.size > _MOST_WITHOUT_SCIPY or not (x < 1e300).all():
            return super().numpy(node)
        return _small_lgamma


lgamma = _LogGamma("lgamma", "special.gammaln", lambda x, y: [digamma(x)], derivative="ours")
digamma: Elementwise = Elementwise("digamma", "special.digamma", lambda x, y: [trigamma(x)], derivative="ours")
trigamma: Elementwise = Elementwise("trigamma", _trigamma, lambda x, y: [polygamma(2, x)], derivative="ours")
polygamma: Elementwise = Elementwise(
    "polygamma", _polygamma, lambda n, x, y: (None, polygamma(n + 1, x)), derivative="ours"
)
gamma = Elementwise("gamma", "special.gamma", lambda x, y: [y * digamma(x)], derivative="ours")
ndtr = Elementwise("ndtr", "special.ndtr", lambda x, y: [exp(normal_log_density(x))], image=(0.0, 1.0))
ndtri = Elementwise("ndtri", "special.ndtri", lambda p, y: [exp(-normal_log_density(y))], derivative="ours")
log_ndtr = Elementwise("log_ndtr", _log_ndtr, _log_ndtr_slope, image=(-INF, 0.0), derivative="ours")
#: By how much the hazard of a standard normal law exceeds `t`, from `FAR_TAIL` on. Laplace's continued fraction.
hazard_excess = Elementwise("hazard_excess", _hazard_excess, lambda t, y: [y * (t + y) - 1])


def log_beta(a: Operand, b: Operand) -> Node:
    """Without the cancellation of `lgamma(b) - lgamma(a + b)` at a large `b`."""
    ordered = constant(a) < b
    small, large = where(ordered, a, b), where(ordered, b, a)
    return lgamma(small) - small * log(large) - log_rising(large, small)


def log_one_minus_exp(x: Node) -> Node:
    """`log(1 - exp(x))` for `x <= 0`."""
    return where(x > -math.log(2), log(-expm1(x)), log1p(-exp(x)))


def stirling_remainder(x: Any) -> Any:
    """`lgamma(x + 1) - (x + 1/2) log(x) + x - log(2 pi) / 2`, by its series: exact to rounding from 30 up."""
    t = 1 / (x * x)
    return (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t / 1680))) / x


def _saturated_poisson(xp: Any, k: Any) -> Any:
    if xp is np and k.size > 256 and 0 <= k.min() <= k.max() < k.size / 4 and ((whole := k.astype(int)) == k).all():
        return _saturated_poisson(xp, np.arange(whole.max() + 1.0))[whole]  # counts repeat
    small = xp.minimum(k, 30)
    log_factorial = _small_lgamma(small + 1) if xp is np and k.size <= 4096 else special(xp).gammaln(small + 1)
    large = -0.5 * xp.log(k) - LOG_ROOT_2PI - stirling_remainder(k)
    return xp.where(k < 30, small * xp.log(small + (k == 0)) - small - log_factorial, large)[()]


#: The Poisson log mass of a count at the rate that equals it.
saturated_poisson = Elementwise(
    "saturated_poisson", _saturated_poisson, lambda k, y: [log(k) - digamma(k + 1)], derivative="ours"
)


def log_rising(x: Node, count: Node) -> Node:
    """`lgamma(x + count) - lgamma(x) - count log(x)`, which tends to 0 as `x` grows, without cancellation."""
    large = (x + count - 0.5) * log1p(count / x) - count + (stirling_remainder(x + count) - stirling_remainder(x))
    return where(x < 30, lgamma(x + count) - lgamma(x) - count * log(x), large)
