"""The standard module `polynomials`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flatppl.builtins.registry import Integer, Library, Real
from flatppl.builtins.standard.recurrences import recurrence
from flatppl.program import Node

MODULE = Library()
Coefficients = tuple[Any, Any, Any]


def _member(coefficients: Callable[[Any], Coefficients]) -> None:
    polynomial = recurrence(coefficients)

    def apply(n: Integer, x: Real) -> Node:
        return polynomial(n, x)

    MODULE.add(coefficients.__name__, apply)


@_member
def legendre(k: Any) -> Coefficients:
    return (2 * k + 1) / (k + 1), 0, k / (k + 1)


@_member
def hermite(k: Any) -> Coefficients:
    return 2, 0, 2 * k


@_member
def laguerre(k: Any) -> Coefficients:
    return -1 / (k + 1), (2 * k + 1) / (k + 1), k / (k + 1)


@_member
def chebyshev(k: Any) -> Coefficients:
    return 1 + (k > 0), 0, 1
