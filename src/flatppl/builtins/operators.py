"""The functions behind the operators. None of them broadcasts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from flatppl import program as P
from flatppl.builtins.registry import Real, Scalar, builtin
from flatppl.errors import CompilationError
from flatppl.measures.base import Measure
from flatppl.program import Kind, Node
from flatppl.values.data import Tensor, Text, Value, checked_shape, tensor
from flatppl.values.sets import Set


def _refusal(symbol: str, a: Value, b: Value) -> CompilationError:
    hint = f"; for element-by-element work write `.{symbol}`" if isinstance(a, Tensor) and isinstance(b, Tensor) else ""
    if isinstance(a, Measure) or isinstance(b, Measure):
        hint = "; a measure is not a number: draw from it with `~`, or scale it with `weighted`"
    return CompilationError(f"`{symbol}` cannot combine {a.describe()} with {b.describe()}{hint}")


def _termwise(symbol: str, op: Callable[[Node, Node], Node], a: Value, b: Value) -> Tensor:
    if (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (a.node.shape, a.levels, a.transposed) == (b.node.shape, b.levels, b.transposed)
    ):
        return Tensor(op(a.node, b.node), a.levels, a.transposed)
    raise _refusal(symbol, a, b)


@builtin
def add(a: Value, b: Value) -> Value:
    return _termwise("+", P.add, a, b)


@builtin
def sub(a: Value, b: Value) -> Value:
    return _termwise("-", P.sub, a, b)


@builtin
def neg(x: Tensor) -> Value:
    return replace(x, node=-x.node)


def _role(x: Tensor) -> str:
    if x.levels == (1,):
        return "row" if x.transposed else "column"
    return "matrix" if x.levels == (2,) else "other"


@builtin
def mul(a: Value, b: Value) -> Value:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        raise _refusal("*", a, b)
    if not a.levels or not b.levels:
        array = a if a.levels else b
        return Tensor(a.node * b.node, array.levels, array.transposed)
    left, right = _role(a), _role(b)
    if (left, right) == ("column", "row"):
        checked_shape(a.node.shape + b.node.shape)
        return tensor(P.expand(a.node) * b.node)
    if left in ("matrix", "row") and right in ("matrix", "column") and a.node.shape[-1] == b.node.shape[0]:
        checked_shape(a.node.shape[:-1] + b.node.shape[1:])
        return replace(tensor(P.matmul(a.node, b.node)), transposed=(left, right) == ("row", "matrix"))
    raise _refusal("*", a, b)


@builtin
def divide(a: Value, b: Value) -> Value:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or b.levels:
        raise _refusal("/", a, b)
    return Tensor(a.node / b.node, a.levels, a.transposed)


@builtin
def pow_(base: Scalar, exponent: Scalar) -> Node:
    if max(base.kind, exponent.kind) > Kind.INT or P.value_range(exponent, declared=True)[0] < 0:
        return P.power(base, exponent)
    return P.integer_power(base, exponent)


@builtin
def equal(a: Value, b: Value) -> Node:
    if isinstance(a, Text) and isinstance(b, Text):
        return P.constant(a.text == b.text)
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or a.levels or b.levels:
        raise _refusal("==", a, b)
    if max(a.node.kind, b.node.kind) > Kind.INT:
        raise CompilationError(
            "`==` and `!=` do not compare reals; use `iszero`, or `integer`, `round` or `floor` first"
        )
    return P.equal(a.node, b.node)


@builtin
def unequal(a: Value, b: Value) -> Node:
    return ~equal(a, b)


@builtin
def lt(a: Real, b: Real) -> Node:
    return a < b


@builtin
def le(a: Real, b: Real) -> Node:
    return a <= b


@builtin
def gt(a: Real, b: Real) -> Node:
    return a > b


@builtin
def ge(a: Real, b: Real) -> Node:
    return a >= b


@builtin
def in_(x: Value, S: Set) -> Node:
    return S.contains(x)
