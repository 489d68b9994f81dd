"""Reductions, cumulative operations, norms and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import BASE, Real, RealVector, Vector, builtin
from flatppl.builtins.scalars import abs2
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import Record, Table, Tensor, Value, numbers, tensor
from flatppl.values.requirements import require

Axes = Sequence[int]


def _count(x: Node, axes: Axes) -> int:
    count = math.prod(x.shape[axis] for axis in axes)
    if not count:
        raise CompilationError("this reduction is not defined for an empty array")
    return count


def _mean(x: Node, axes: Axes) -> Node:
    return P.total(x, axes) / _count(x, axes)


def _variance(x: Node, axes: Axes) -> Node:
    centred = x - P.reshape(_mean(x, axes), P.collapsed(x.shape, axes))
    return P.total(P.square(centred), axes) / (_count(x, axes) - 1)


def _quantile(x: Node, axes: Axes, p: P.Operand) -> Node:
    last = _count(x, axes) - 1
    values = P.sort(P.to_last(P.cast(x, Kind.REAL), axes))
    position = last * P.where((P.constant(p) >= 0) & (P.constant(p) <= 1), P.cast(p, Kind.REAL), 0.0)
    below = P.floor(position)
    low, high, t = P.take(values, below, -1), P.take(values, P.minimum(below + 1, last), -1), position - below
    between = P.where(P.isfinite(high) | (t > 0), (1 - t) * low + t * high, low)
    return P.valid_if(~P.any_of(P.isnan(x), axes), between)


class Reduction(NamedTuple):
    over: Callable[[Node, Axes], Node]
    #: The widest kind of element that it takes.
    kind: Kind = Kind.REAL


#: The reductions that do not depend on order, which `aggregate` accepts too.
REDUCTIONS = {
    "sum": Reduction(P.total, Kind.COMPLEX),
    "prod": Reduction(P.product, Kind.COMPLEX),
    "mean": Reduction(_mean, Kind.COMPLEX),
    "var": Reduction(_variance),
    "std": Reduction(lambda x, axes: P.sqrt(_variance(x, axes))),
    "maximum": Reduction(P.largest),
    "minimum": Reduction(P.smallest),
    "median": Reduction(lambda x, axes: _quantile(x, axes, 0.5)),
    "lany": Reduction(P.any_of, Kind.BOOL),
    "lall": Reduction(P.all_of, Kind.BOOL),
}


def _add_reduction(name: str, reduction: Reduction) -> None:
    def apply(xs: Value) -> Value:
        if isinstance(xs, Table):
            return Record({column: apply(values) for column, values in xs.fields.items()})
        node = numbers(xs, f"`xs` of `{name}`", kind=reduction.kind)
        if not isinstance(xs, Tensor) or not xs.levels:
            raise CompilationError(f"`xs` of `{name}` must be an array, not {xs.describe()}")
        return Tensor(reduction.over(node, range(xs.levels[0])), xs.levels[1:])

    BASE.add(name, apply)


for _name, _reduction in REDUCTIONS.items():
    _add_reduction(_name, _reduction)


@builtin
def quantile(xs: Tensor, p: Real) -> Value:
    node = numbers(xs, "`xs` of `quantile`", kind=Kind.REAL)
    return tensor(
        require((p >= 0) & (p <= 1), _quantile(node, range(node.ndim), p), "`p` of `quantile` must be between 0 and 1")
    )


def _running(combine: Callable[[Any, Any], Node], xs: Node) -> Node:
    """An inclusive scan by doubling: a few whole-array steps, with the derivatives of `combine`."""
    reach = 1
    while reach < xs.size:
        later = combine(P.section(xs, 0, xs.size - reach), P.section(xs, reach, xs.size))
        xs, reach = P.concatenate([P.section(xs, 0, reach), later]), 2 * reach
    return xs


@builtin
def cumsum(xs: Vector) -> Node:
    return P.cumsum(xs)


@builtin
def cumprod(xs: Vector) -> Node:
    return _running(P.mul, P.cast(xs, max(xs.kind, Kind.INT)))


@builtin
def cummax(xs: RealVector) -> Node:
    return _running(P.maximum, xs)


@builtin
def cummin(xs: RealVector) -> Node:
    return _running(P.minimum, xs)


def _moduli(v: Node) -> Node:
    return P.modulus(v) if v.kind == Kind.COMPLEX else P.absolute(P.cast(v, Kind.REAL))


@builtin
def l1norm(v: Vector) -> Node:
    return P.total(_moduli(v))


@builtin
def l2norm(v: Vector) -> Node:
    # In units of the largest entry, no square overflows or underflows.
    largest = P.frozen(linfnorm(v))
    unit = P.where((largest > 0) & P.isfinite(largest), largest, 1.0)
    return unit * P.sqrt(P.total(abs2(v / unit)))


@builtin
def linfnorm(v: Vector) -> Node:
    return P.largest(P.concatenate([_moduli(v), np.zeros(1)]))


def _unit(v: Node, norm: Node) -> Node:
    if norm.value is not None and v.size and norm.value == 0:
        raise CompilationError("a vector of norm 0 cannot be normalised")
    return v / norm


@builtin
def l1unit(v: Vector) -> Node:
    return _unit(v, P.total(v) if v.kind == Kind.REAL and P.value_range(v)[0] >= 0 else l1norm(v))


@builtin
def l2unit(v: Vector) -> Node:
    return _unit(v, l2norm(v))


@builtin
def logsumexp(v: RealVector) -> Node:
    return P.logsumexp(v)


@builtin
def logsoftmax(v: RealVector) -> Node:
    return v - P.logsumexp(v)


@builtin
def softmax(v: RealVector) -> Node:
    return P.exp(logsoftmax(v))
