"""Functions of scalars: elementary functions, conversions, predicates and shape functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
lazy from jax import lax

from flatppl import program as P
from flatppl.builtins.registry import BASE, Boolean, Integer, Real, RealVector, Scalar, Vector, builtin
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import Text, Value
from flatppl.values.requirements import labelled, require

_LONGEST_HORNER = 64
#: Past it, binomial coefficients overflow.
_HIGHEST_DEGREE = 1000


def add_scalar_function(
    name: str, formula: Callable[[Node], Node], keyword: str = "x", complex_too: bool = False
) -> None:
    def of_real(x: Real) -> Node:
        return formula(x)

    def of_any(x: Scalar) -> Node:
        return formula(x)

    BASE.add(name, of_any if complex_too else of_real, (keyword,))


def _to_integer(x: Node, rounding: P.Elementwise) -> Node:
    if x.kind < Kind.REAL:
        return P.cast(x, Kind.INT)
    whole = P.cast(rounding(x), Kind.INT)
    # In float32 integers have 32 bits, so the test is whether the conversion can be undone.
    fits = (P.absolute(x) < 2.0**63) & (P.absolute(P.cast(whole, Kind.REAL) - x) <= 1)
    if x.shape == () and x.value is not None and not fits.value:
        raise CompilationError(f"{x.value} cannot be converted to an integer")
    return P.checked(labelled(fits, "a real is too wide for conversion to an integer"), whole)


def _from_parts(xp: Any, re: Any, im: Any) -> Any:
    """Unlike `re + 1j * im`, it keeps an infinite part out of the other."""
    if xp is not np:
        return lax.complex(*xp.broadcast_arrays(re, im))
    return np.stack(np.broadcast_arrays(re, im), -1).view(complex)[..., 0][()]


_complex = P.Elementwise("complex", _from_parts, lambda re, im, z: (NotImplemented,) * 2, result=Kind.COMPLEX)


def _modulus(x: Node) -> Node:
    return P.modulus(x) if x.kind == Kind.COMPLEX else P.absolute(P.cast(x, Kind.REAL))


def abs2(x: Node) -> Node:
    return P.square(P.real(x)) + P.square(P.imag(x)) if x.kind == Kind.COMPLEX else P.square(P.cast(x, Kind.REAL))


def conjugate(x: Node) -> Node:
    return P.conj(x) if x.kind == Kind.COMPLEX else x


_ELEMENTARY = (
    "exp",
    "log",
    "sqrt",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
)
_ON_COMPLEX_TOO: dict[str, Callable[[Node], Node]] = {
    **{name: P.ELEMENTWISE[name] for name in (*_ELEMENTARY, "isfinite", "isinf", "isnan")},
    "abs": _modulus,
    "abs2": abs2,
    "conj": conjugate,
    "real": lambda x: P.real(x) if x.kind == Kind.COMPLEX else P.cast(x, Kind.REAL),
    "imag": lambda x: P.imag(x) if x.kind == Kind.COMPLEX else P.constant(0.0),
    "iszero": lambda x: P.equal(x, 0),
}
_ON_REALS: dict[str, Callable[[Node], Node]] = {
    "expm1": P.expm1,
    "log1p": P.log1p,
    "log2": lambda x: P.log(x) / math.log(2),
    "log10": lambda x: P.log(x) / math.log(10),
    "floor": lambda x: _to_integer(x, P.floor),
    "ceil": lambda x: _to_integer(x, P.ceil),
    "round": lambda x: _to_integer(x, P.rint),
    "gamma": P.gamma,
    "loggamma": P.lgamma,
    "invlogit": P.sigmoid,
    "invprobit": P.ndtr,
}
for _name, _formula in _ON_COMPLEX_TOO.items():
    add_scalar_function(_name, _formula, complex_too=True)
for _name, _formula in _ON_REALS.items():
    add_scalar_function(_name, _formula)
add_scalar_function("logit", P.logit, "p")
add_scalar_function("probit", P.ndtri, "p")
add_scalar_function("cis", lambda theta: P.exp(1j * theta), "theta")


@builtin
def atan2(y: Real, x: Real) -> Node:
    return P.atan2(y, P.where(P.equal(x, 0) & P.equal(y, 0), 0.0, x))


@builtin
def min_(a: Real, b: Real) -> Node:
    return P.minimum(a, b)


@builtin
def max_(a: Real, b: Real) -> Node:
    return P.maximum(a, b)


@builtin
def div(a: Integer, b: Integer) -> Node:
    return require(~P.equal(b, 0), P.floor_divide(a, b), "`div` by zero")


@builtin
def mod(a: Integer, b: Integer) -> Node:
    return require(~P.equal(b, 0), P.remainder(a, b), "`mod` by zero")


@builtin
def boolean(x: Real) -> Node:
    return require(P.equal(x, 0) | P.equal(x, 1), P.equal(x, 1), "`boolean` takes only 0 and 1")


@builtin
def integer(x: Real) -> Node:
    return require(P.equal(x, P.floor(x)), _to_integer(x, P.floor), "`integer` does not round; use `round` or `floor`")


@builtin
def complex_(re: Real, im: Real) -> Node:
    return _complex(re, im)


@builtin
def string(x: str) -> Value:
    return Text(x)


@builtin
def land(a: Boolean, b: Boolean) -> Node:
    return a & b


@builtin
def lor(a: Boolean, b: Boolean) -> Node:
    return a | b


@builtin
def lnot(a: Boolean) -> Node:
    return ~a


@builtin
def lxor(a: Boolean, b: Boolean) -> Node:
    return ~P.equal(a, b)


@builtin
def polynomial(coefficients: Vector, x: Scalar) -> Node:
    while coefficients.size > _LONGEST_HORNER:  # Estrin's scheme, which keeps the program short
        padded = P.concatenate([coefficients, np.zeros(coefficients.size % 2, int)])
        pairs = P.reshape(padded, (padded.size // 2, 2))
        coefficients, x = P.take(pairs, 0, 1) + P.take(pairs, 1, 1) * x, x * x
    falling = [P.take(coefficients, index) for index in reversed(range(coefficients.size))]
    return reduce(lambda total, coefficient: total * x + coefficient, falling or [P.constant(0.0)])


@builtin
def bernstein(coefficients: RealVector, x: Real) -> Node:
    if coefficients.size > _HIGHEST_DEGREE + 1:
        raise CompilationError(f"the degree of `bernstein` is past the limit of {_HIGHEST_DEGREE}")
    k = np.arange(coefficients.size)
    binomials = np.array([math.comb(coefficients.size - 1, int(i)) for i in k], float)
    return P.total(coefficients * binomials * P.power(x, k) * P.power(1 - x, k[::-1]))
