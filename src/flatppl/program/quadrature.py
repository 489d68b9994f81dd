"""Special functions that are integrals or series, as elementwise primitives with derivatives of every order.

A derivative is the same sum over the differentiated integrand, at the same points. So it is as accurate as the
function, in every argument, and both executors run the same arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
lazy import jax

from flatppl.program import elementwise as ew
from flatppl.program.interpreter import Interpreter
from flatppl.program.node import Kind, Node, constant, dependents, variable

#: An integrand is cut off where its log has fallen by this much.
CUTOFF = 45.0
_ROWS_AT_ONCE = 256


@cache
def _gauss_legendre(points: int) -> tuple[Any, Any]:
    """On [0, 1]."""
    places, weights = np.polynomial.legendre.leggauss(points)
    return (places + 1) / 2, weights / 2


def gauss_panels(xp: Any, edges: Sequence[Any], points: int) -> tuple[Any, Any]:
    """Weights and places of a Gauss rule between each two of `edges`, whose last axis has length 1."""
    edges = xp.broadcast_arrays(*edges)
    places, weights = (part.astype(xp.result_type(*edges)) for part in _gauss_legendre(points))
    panels = [((high - low) * weights, low + (high - low) * places) for low, high in pairwise(edges)]
    return xp.concatenate([panel[0] for panel in panels], -1), xp.concatenate([panel[1] for panel in panels], -1)


def slope(result: Node, by: Node) -> Node:
    """The derivative of an elementwise expression of scalars."""
    slopes = {by: constant(1.0)}
    for node in dependents([result], [by]):
        op = node.op
        if node.kind < Kind.REAL or not isinstance(op, ew.Elementwise) or op.partials is None:
            continue
        if op is ew.where:
            slopes[node] = ew.where(node.args[0], *(slopes.get(arg, 0.0) for arg in node.args[1:]))
            continue
        pairs = zip(node.args, op.partials(*node.args, node), strict=True)
        if parts := [slopes[arg] * own for arg, own in pairs if arg in slopes and own is not None]:
            slopes[node] = reduce(ew.add, parts)
    return slopes.get(result, constant(0.0))


@cache
def _bound(function: Callable[..., Any], xp: Any) -> Callable[..., Any]:
    """`function` for one executor. JAX then traces it once, however many derivatives call it."""
    return partial(function, np) if xp is np else jax.jit(partial(function, xp))


def weighted_sum(rule: Callable[..., Sequence[Any]]) -> Callable[[Callable[..., Node]], ew.Elementwise]:
    """Decorates `integrand(*coordinates, *args)` into the primitive of `args` that sums it over the points of a rule.

    `rule(xp, *args)` gets arrays with a last axis of length 1, and gives the weights and then the coordinates of the
    points along that axis. The integrand is an elementwise expression.
    """

    def decorate(integrand: Callable[..., Node]) -> ew.Elementwise:
        arity = rule.__code__.co_argcount - 1
        inputs = [variable(name) for name in integrand.__code__.co_varnames[: integrand.__code__.co_argcount]]

        @cache
        def expression(by: tuple[int, ...]) -> Node:
            return slope(expression(by[:-1]), inputs[by[-1] - arity]) if by else integrand(*inputs)

        @cache
        def body(by: tuple[int, ...], xp: Any, dtype: Any) -> Callable[..., list[Any]]:
            def kernel(node: Node) -> Any:
                return node.op.numpy(node) if xp is np and node.op is not ew.where else node.op.function(xp)  # type: ignore[attr-defined]

            def load(node: Node) -> Any:
                return node.value.astype(dtype) if node.kind == Kind.REAL else node.value

            return Interpreter(inputs, [expression(by)], kernel, load).run

        @cache
        def primitive(by: tuple[int, ...]) -> ew.Elementwise:
            def add_up(xp: Any, *args: Any) -> Any:
                columns = [arg[..., None] for arg in args]
                weights, *coordinates = _bound(rule, xp)(*columns)
                values = body(by, xp, args[0].dtype)(*coordinates, *columns)[0]
                return xp.where(weights == 0, 0, weights * values).sum(-1).astype(args[0].dtype)

            def formula(xp: Any, *args: Any) -> Any:
                args = tuple(xp.broadcast_arrays(*args))
                if xp is not np or args[0].size <= _ROWS_AT_ONCE:
                    return _bound(add_up, xp)(*args)
                blocks = [np.array_split(arg.ravel(), math.ceil(arg.size / _ROWS_AT_ONCE)) for arg in args]
                return np.concatenate([add_up(np, *rows) for rows in zip(*blocks, strict=True)]).reshape(args[0].shape)

            def partials(*args: Node) -> list[Node | None]:
                return [primitive(tuple(sorted((*by, index))))(*args[:arity]) for index in range(arity)]

            name = "_".join([integrand.__name__.lstrip("_"), *map(str, by)])
            return ew.Elementwise(name, formula, partials, derivative="ours")

        return primitive(())

    return decorate


def positive_root(xp: Any, a: Any, b: Any, c: Any) -> Any:
    """The positive `s` with `a s^2 + b s = c`, for `a, c > 0`."""
    size = abs(b) + xp.hypot(b, 2 * xp.sqrt(a) * xp.sqrt(c))
    return xp.where(b > 0, 2 * c / size, size / (2 * a))
