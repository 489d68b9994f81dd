"""The standard module `special-functions`."""

from __future__ import annotations

import math
from collections.abc import Callable

from flatppl import program as P
from flatppl.builtins.registry import Integer, Library, Real
from flatppl.builtins.standard.arguments import reals
from flatppl.builtins.standard.contours import airy_contour, bessel_j_contour, bessel_y_contour
from flatppl.measures.continuous import folded
from flatppl.program import Node
from flatppl.program.modified_bessel import power_series
from flatppl.values.requirements import require

MODULE = Library()
_ROOT_PI = math.sqrt(math.pi)
#: Below this argument J and I are summed as power series.
_SERIES_END = 2.0


def _bell(x: Node) -> Node:
    return 2 / _ROOT_PI * P.exp(-P.square(x))


_erf = P.Elementwise("erf", "special.erf", lambda x, y: [_bell(x)], image=(-1.0, 1.0))
_erfc = P.Elementwise("erfc", "special.erfc", lambda x, y: [-_bell(x)], image=(0.0, 2.0))


def _erfcx(x: Node) -> Node:
    t = math.sqrt(2) * x
    far = math.sqrt(2) / _ROOT_PI / (t + P.hazard_excess(t))
    return P.where(t < P.FAR_TAIL, P.exp(P.square(x)) * _erfc(x), far)


def _log_beta(a: Node, b: Node) -> Node:
    return P.valid_if((a > 0) & (b > 0), P.log_beta(a, b))


@MODULE.function
def polygamma(n: Integer, x: Real) -> Node:
    return require(n >= 0, P.polygamma(n, x), "`n` of `polygamma` must be at least 0")


def _sin_pi(x: Node) -> Node:
    """Exactly 0 at a whole number."""
    whole = P.rint(x)
    return (1 - 2 * (whole - 2 * P.floor(whole / 2))) * P.sin(math.pi * (x - whole))


def _times(factor: Node, x: Node) -> Node:
    """A factor of exactly 0 also cancels an infinity."""
    return P.where(P.equal(factor, 0) & P.isinf(x), 0.0, factor * x)


def _series(v: Node, z: Node, sign: int) -> Node:
    return P.power(z / 2, v) * P.exp(-P.lgamma(v + 1)) * (1 + power_series(v, sign / 4 * P.square(z), 13))


def _at_either_sign(function: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    """At a negative argument J and I gain the factor `exp(i pi v)`. It is NaN where that is not real."""

    def extended(v: Node, z: Node) -> Node:
        value = function(v, folded(z))
        if v.value is not None and z.value is not None and ((z.value < 0) & (v.value % 1 != 0)).any():
            return (_sin_pi(v + 0.5) + 1j * _sin_pi(v)) * value
        return P.where(z < 0, P.where(P.equal(v, P.rint(v)), _sin_pi(v + 0.5), math.nan), 1.0) * value

    return extended


def _j_and_y(v: Node, z: Node) -> tuple[Node, Node]:
    order = folded(v)
    j = P.where(P.isinf(z), 0.0, P.where(z < _SERIES_END, _series(order, z, -1), bessel_j_contour(order, z)))
    y = P.where(P.isinf(z), 0.0, P.where(P.equal(z, 0), -math.inf, bessel_y_contour(order, z)))
    sine, cosine = _sin_pi(order), _sin_pi(order + 0.5)
    return P.where(v < 0, cosine * j - _times(sine, y), j), P.where(v < 0, sine * j + _times(cosine, y), y)


def _bessel_i(v: Node, z: Node, log_scale: Node) -> Node:
    """`exp(log_scale - z) I_v(z)`."""
    order = folded(v)
    small, large = _series(order, z, 1) * P.exp(log_scale - z), P.exp(P.log_bessel_i_scaled(order, z) + log_scale)
    reflection = _times(2 / math.pi * _sin_pi(order), P.exp(P.log_bessel_k_scaled(order, z) + log_scale - 2 * z))
    return P.where(z < _SERIES_END, small, large) + P.where(v < 0, reflection, 0.0)


def _log_bessel_k(v: Node, z: Node) -> Node:
    return P.where(z >= math.inf, -math.inf, P.log_bessel_k_scaled(v, z) - z)


#: The members by their arguments, all real.
_MEMBERS: dict[tuple[str, ...], dict[str, Callable[..., Node]]] = {
    ("x",): {
        "erf": _erf,
        "erfc": _erfc,
        "erfcx": _erfcx,
        "log_ndtr": P.log_ndtr,
        "digamma": P.digamma,
        "airy": lambda x: P.where(P.isinf(x) | (x > 200), 0.0, airy_contour(x)),
    },
    ("a", "x"): {f.__name__: f for f in (P.gammainc, P.gammaincc, P.log_gammainc, P.log_gammaincc)},
    ("a", "b"): {"beta": lambda a, b: P.exp(_log_beta(a, b)), "logbeta": _log_beta},
    ("a", "b", "x"): {f.__name__: f for f in (P.betainc, P.betaincc, P.log_betainc, P.log_betaincc)},
    ("v", "z"): {
        "bessel_j": _at_either_sign(lambda v, z: _j_and_y(v, z)[0]),
        "bessel_y": lambda v, z: P.valid_if(z >= 0, _j_and_y(v, z)[1]),
        "bessel_i": _at_either_sign(lambda v, z: P.where(P.isinf(z), math.inf, _bessel_i(v, z, z))),
        "bessel_k": lambda v, z: P.exp(_log_bessel_k(v, z)),
        "bessel_i_scaled": _at_either_sign(lambda v, z: _bessel_i(v, z, P.constant(0.0))),
        "bessel_k_scaled": lambda v, z: P.exp(P.log_bessel_k_scaled(v, z)),
        "log_bessel_i": P.log_bessel_i,
        "log_bessel_k": _log_bessel_k,
    },
}


def _of_reals(function: Callable[..., Node], count: int) -> Callable[..., Node]:
    def one(a: Real) -> Node:
        return function(*reals(a))

    def two(a: Real, b: Real) -> Node:
        return function(*reals(a, b))

    def three(a: Real, b: Real, c: Real) -> Node:
        return function(*reals(a, b, c))

    return (one, two, three)[count - 1]


for _inputs, _functions in _MEMBERS.items():
    for _name, _function in _functions.items():
        MODULE.add(_name, _of_reals(_function, len(_inputs)), _inputs)
