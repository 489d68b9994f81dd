"""The modified Bessel functions of real order, in logs."""

from __future__ import annotations

from typing import Any

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.node import Kind, Node, Operand, constant
from flatppl.program.quadrature import CUTOFF, gauss_panels, positive_root, weighted_sum
from flatppl.program.shaping import cast
from flatppl.program.special_functions import lgamma, saturated_poisson

__all__ = ["log_bessel_i", "log_bessel_i_scaled", "log_bessel_k_scaled"]

_TERMS = 64
_SMALL = 0.1


def power_series(v: Node, q: Node, terms: int) -> Node:
    """`0F1(; v + 1; q) - 1`, which is the series of both I and J, to `terms` powers of `q`."""
    total = constant(0.0)
    for k in range(terms, 0, -1):
        total = q / (k * (v + k)) * (1 + total)
    return total


def _largest_term(xp: Any, v: Any, z: Any) -> Any:
    return xp.floor(z / 2 * (z / (xp.hypot(v, z) + v)))


_peak = ew.Elementwise("bessel_peak", _largest_term)


def _series_rule(xp: Any, v: Any, z: Any, shift: Any) -> Any:
    """The terms about the largest. Where they form a wide bell, a sum over every n-th is exact to rounding."""
    peak = _largest_term(xp, v, z)
    stride = xp.maximum(1, xp.floor(xp.sqrt((peak + 1) / (1 + (peak + 1) / (peak + v + 1))) / 1.5))
    return stride, xp.maximum(0, peak - _TERMS // 2 * stride) + stride * np.arange(_TERMS, dtype=z.dtype)


def _log_term(k: Node, v: Node, z: Node) -> Node:
    """A term of the series of `exp(-z) I_v(z)` is a product of two Poisson masses."""
    return (saturated_poisson(k) - ew.deviance(k, z / 2)) + (saturated_poisson(k + v) - ew.deviance(k + v, z / 2))


@weighted_sum(_series_rule)
def _bessel_i_sum(k: Node, v: Node, z: Node, shift: Node) -> Node:
    # The first term is spelled out, since the Poisson form has no derivative by a count of 0.
    first = v * ew.log(z / 2) - lgamma(v + 1) - z
    return ew.exp(ew.where(k > 0, _log_term(k, v, z), first) - shift)


def _log_bessel_i(v: Operand, z: Operand, scaled: bool) -> Node:
    v, z = cast(v, Kind.REAL), cast(z, Kind.REAL)
    small = ew.xlogy(v, z / 2) - lgamma(v + 1) + ew.log1p(power_series(v, ew.square(z) / 4, 5))
    held = ew.frozen(v), ew.frozen(z)
    shift = _log_term(_peak(*held), *held)
    large = shift + ew.log(_bessel_i_sum(v, z, shift))
    result = ew.where(z < _SMALL, small - z, large) if scaled else ew.where(z < _SMALL, small, large + z)
    return ew.valid_if((v >= 0) & (z >= 0), result)


def log_bessel_i(v: Operand, z: Operand) -> Node:
    """`log(I_v(z))` for `v, z >= 0`."""
    return _log_bessel_i(v, z, scaled=False)


def log_bessel_i_scaled(v: Operand, z: Operand) -> Node:
    """`log(I_v(z)) - z` for `v, z >= 0`."""
    return _log_bessel_i(v, z, scaled=True)


def cliff_panels(xp: Any, low: Any, high: Any) -> Any:
    """A rule for an integrand that is like an exponential until it falls doubly exponentially towards `high`."""
    return gauss_panels(xp, [low, xp.maximum(low, high - 45), xp.maximum(low, high - 8), high], 48)


def _bessel_k_rule(xp: Any, v: Any, z: Any, shift: Any) -> Any:
    peak, bend = xp.arcsinh(abs(v) / z), xp.hypot(v, z)
    low = xp.maximum(0, peak - positive_root(xp, bend, -CUTOFF, 2 * CUTOFF))
    return cliff_panels(xp, low, peak + 2 * xp.arcsinh(xp.sqrt(CUTOFF / 2) / xp.sqrt(bend)))


def _rise(t: Node, z: Node) -> Node:
    """`z (cosh(t) - 1)`."""
    return 2 * (z * ew.sinh(t / 2)) * ew.sinh(t / 2)


@weighted_sum(_bessel_k_rule)
def _bessel_k_integral(t: Node, v: Node, z: Node, shift: Node) -> Node:
    return (ew.exp(v * t - shift - _rise(t, z)) + ew.exp(-v * t - shift - _rise(t, z))) / 2


def log_bessel_k_scaled(v: Operand, z: Operand) -> Node:
    """`log(K_v(z)) + z` for `z >= 0`."""
    v, z = cast(v, Kind.REAL), cast(z, Kind.REAL)
    order, point = ew.absolute(ew.frozen(v)), ew.frozen(z)
    peak = ew.asinh(order / point)
    shift = order * peak - _rise(peak, point)
    return ew.valid_if(z >= 0, ew.where(z > 0, shift + ew.log(_bessel_k_integral(v, z, shift)), ew.INF))
