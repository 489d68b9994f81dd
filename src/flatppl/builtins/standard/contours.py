"""Bessel's J and Y, and Airy's function, as contour integrals.

Each contour is a polygon through the saddle point that keeps near the path of steepest descent, so the work is the
same at every order and argument, and little cancels. A point is `u + i theta`, and `heading` is the angle of its step.
"""

from __future__ import annotations

import cmath
import math
from itertools import pairwise
from typing import Any

from flatppl import program as P
from flatppl.program import Node
from flatppl.program.modified_bessel import cliff_panels
from flatppl.program.quadrature import CUTOFF, gauss_panels, positive_root, weighted_sum

#: The directions of the two rays from a saddle. They descend whether it is simple or double.
_OUT, _IN = math.radians(60), math.radians(200)


def _ray(xp: Any, start: Any, angle: float, length: Any) -> list[Any]:
    weights, steps = gauss_panels(xp, [0 * length, length], 72)
    places = start + cmath.exp(1j * angle) * steps
    return [weights, places.real, places.imag, 0 * steps + (angle if angle == _OUT else angle - math.pi)]


def _lengths(xp: Any, second: Any, third: Any) -> tuple[Any, Any]:
    """How far the two rays go, from the sizes of the derivatives of the exponent at the saddle."""
    square, cube = xp.sqrt(CUTOFF / second), xp.cbrt(6 * CUTOFF / third)
    return xp.minimum(2.1 * square, 1.05 * cube), xp.minimum(1.8 * square, 1.3 * cube)


def _joined(xp: Any, *legs: list[Any]) -> list[Any]:
    return [xp.concatenate(parts, -1) for parts in zip(*legs, strict=True)]


def _hankel_contour(xp: Any, v: Any, z: Any, with_real_axis: bool) -> list[Any]:
    """From minus infinity to `infinity + i pi`, for `v >= 0`. The real axis adds nothing to J."""
    bend, waves = xp.sqrt(abs(z - v)) * xp.sqrt(z + v), z > v
    alpha, beta = xp.where(waves, 0, xp.arcsinh(bend / z)), xp.where(waves, xp.arctan2(bend, v), 0)
    (out, back), top, bottom = _lengths(xp, bend, v), (math.pi - beta) / math.sin(_OUT), -beta / math.sin(_IN)
    corner = alpha + top * math.cos(_OUT)
    end = xp.minimum(xp.arcsinh(xp.sinh(corner) + CUTOFF / z), corner + CUTOFF / v)
    weights, u = cliff_panels(xp, corner, xp.where(top < out, end, corner))
    legs = [
        _ray(xp, alpha + 1j * beta, _OUT, xp.minimum(out, top)),
        _ray(xp, alpha + 1j * beta, _IN, xp.minimum(back, bottom)),
        [weights, u, 0 * u + math.pi, 0 * u],
    ]
    if with_real_axis:
        fall = CUTOFF / xp.maximum(v, z)
        far = xp.arcsinh(fall + xp.minimum(xp.cbrt(6 * fall), 800))
        reach = positive_root(xp, bend / 1.5, -CUTOFF, 2 * CUTOFF)
        near = xp.where(waves, -bottom * math.cos(_IN), xp.where(reach < alpha, alpha - reach, -alpha))
        far = xp.where(waves, far, alpha + xp.minimum(far, xp.sqrt(2 * CUTOFF / bend)))
        far = xp.where(bottom < back, xp.maximum(near, far), near)
        for low, high in pairwise([near, xp.clip(alpha, near, far), far]):
            weights, t = cliff_panels(xp, low, high)
            legs.append([weights, -t, 0 * t, 0 * t])
    return _joined(xp, *legs)


def _hankel(u: Node, theta: Node, heading: Node, v: Node, z: Node) -> tuple[Node, Node]:
    """The size and the phase of `exp(z sinh(w) - v w) dw / pi`."""
    size = P.exp(z * P.sinh(u) * P.cos(theta) - v * u) / math.pi
    return size, z * P.cosh(u) * P.where(theta < math.pi, P.sin(theta), 0.0) - v * theta + heading


@weighted_sum(lambda xp, v, z: _hankel_contour(xp, v, z, with_real_axis=False))
def bessel_j_contour(u: Node, theta: Node, heading: Node, v: Node, z: Node) -> Node:
    size, phase = _hankel(u, theta, heading, v, z)
    return size * P.sin(phase)


@weighted_sum(lambda xp, v, z: _hankel_contour(xp, v, z, with_real_axis=True))
def bessel_y_contour(u: Node, theta: Node, heading: Node, v: Node, z: Node) -> Node:
    size, phase = _hankel(u, theta, heading, v, z)
    return -size * P.cos(phase)


def _airy_contour(xp: Any, x: Any) -> list[Any]:
    """From minus infinity to infinity at 60 degrees. For `x > 0` the first part is real, and adds nothing."""
    root = xp.sqrt(abs(x))
    saddle, (out, back) = xp.where(x > 0, root, 1j * root), _lengths(xp, 2 * root, 2 + 0 * x)
    return _joined(xp, _ray(xp, saddle, _OUT, out), _ray(xp, saddle, _IN, xp.where(x < 0, back, 0)))


@weighted_sum(_airy_contour)
def airy_contour(u: Node, theta: Node, heading: Node, x: Node) -> Node:
    """The imaginary part of `exp(w^3 / 3 - x w) dw / pi`."""
    size = P.exp(u * (P.square(u) / 3 - P.square(theta) - x)) / math.pi
    return size * P.sin(theta * (P.square(u) - P.square(theta) / 3 - x) + heading)
