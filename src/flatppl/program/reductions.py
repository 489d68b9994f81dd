"""Reductions that are built from the primitives, and so have exact derivatives of every order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.linear import Axes, axes_of, matmul, total, without
from flatppl.program.node import Kind, Node, Op, constant, make
from flatppl.program.shaping import (
    broadcast,
    cast,
    common_shape,
    compact,
    concatenate,
    expand,
    flatten,
    reshape,
    section,
    take,
    transpose,
)

#: Stands in for minus infinity as the shift of a sum of exponentials. It is finite in float32 too.
_LOWEST_SHIFT = -1e30


@dataclass(frozen=True)
class LastAxis(Op):
    """The NumPy function `name` along the last axis. Its result carries no derivative."""

    name: str
    keeps_axis: bool = False
    kind: Kind | None = None

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return getattr(xp, self.name)(args[0], axis=-1)

    def __call__(self, x: Node) -> Node:
        return make(self, [x], x.shape if self.keeps_axis else x.shape[:-1], x.kind if self.kind is None else self.kind)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return self(args[0])


_peak, _any = LastAxis("max"), LastAxis("any")
argmax, argsort = LastAxis("argmax", kind=Kind.INT), LastAxis("argsort", True, Kind.INT)


def to_last(x: Node, axes: Axes) -> Node:
    """`x` with `axes` merged into one last axis."""
    axes = axes_of(x, axes)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    merged = math.prod(x.shape[axis] for axis in axes)
    return reshape(transpose(x, [*kept, *axes]), (*without(x.shape, axes), merged))


def take_along(x: Node, index: Node) -> Node:
    """For each leading position of `x`, its entries at `index` on the last axis. Leading axes agree."""
    lanes = x.shape[:-1]
    starts = np.arange(math.prod(lanes)).reshape(lanes + (1,) * (index.ndim - len(lanes))) * x.shape[-1]
    return take(flatten(x), index + starts)


def sort(x: Node) -> Node:
    return take_along(x, argsort(x))


def largest(x: Node, axes: Axes = None) -> Node:
    x = to_last(x, axes)
    return take_along(x, argmax(x)) if x.shape[-1] else broadcast(-math.inf, x.shape[:-1])


def smallest(x: Node, axes: Axes = None) -> Node:
    return cast(-largest(-x, axes), x.kind) if x.size else -largest(x, axes)


def any_of(x: Node, axes: Axes = None) -> Node:
    axes = axes_of(x, axes)
    shape = without(x.shape, axes)
    if not x.size:
        return broadcast(False, shape)
    merged = to_last(compact(x), axes)
    return broadcast(reshape(merged, merged.shape[:-1]) if merged.shape[-1] == 1 else _any(merged), shape)


def all_of(x: Node, axes: Axes = None) -> Node:
    return ~any_of(~x, axes) if x.shape or x.kind != Kind.BOOL else x


def product(x: Node, axes: Axes = None) -> Node:
    """By halving, which needs no division and so is exact at a zero factor."""
    x = to_last(cast(x, max(x.kind, Kind.INT)), axes)
    if not x.shape[-1]:
        return broadcast(cast(1, x.kind), x.shape[:-1])
    while (length := x.shape[-1]) > 1:
        half = length // 2
        x = concatenate(
            [section(x, 0, half, -1) * section(x, half, 2 * half, -1), section(x, 2 * half, length, -1)], -1
        )
    return reshape(x, x.shape[:-1])


def _shift(log: Node, weight: Node) -> Node:
    # A zero weight still counts a little, so that the derivative by it is finite.
    return ew.frozen(log) + ew.frozen(ew.maximum(ew.log(weight), -80.0))


def logsumexp(x: Node, axes: Axes = None, weights: Node | None = None) -> Node:
    """`log(sum(weights * exp(x)))`. Derivatives stay finite at a zero weight."""
    scale = constant(1.0) if weights is None else weights
    shape = common_shape(x.shape, scale.shape)
    x = to_last(broadcast(cast(x, Kind.REAL), shape), axes)
    if not x.shape[-1]:
        return broadcast(-math.inf, x.shape[:-1])
    scale = to_last(broadcast(scale, shape), axes)
    shift = ew.frozen(_finite(_peak(_shift(x, scale))))
    return ew.log(total(scale * ew.exp(x - expand(shift)), -1)) + shift


def _finite(shift: Node) -> Node:
    return ew.minimum(ew.maximum(shift, _LOWEST_SHIFT), -_LOWEST_SHIFT)


def log_mixture(logs: Sequence[Node], weights: Sequence[Node] | None = None) -> Node:
    """`log(sum(weights[i] * exp(logs[i])))` as one elementwise expression."""
    pairs = list(zip(logs, weights or [constant(1.0)] * len(logs), strict=True))
    if len(set(logs)) == 1:
        return logs[0] + ew.log(reduce(ew.add, [weight for _, weight in pairs]))
    shift = ew.frozen(_finite(reduce(ew.maximum, [_shift(log, weight) for log, weight in pairs])))
    return ew.log(reduce(ew.add, [weight * ew.exp(log - shift) for log, weight in pairs])) + shift


def contract(factors: Sequence[Node], axes: Sequence[int]) -> Node:
    """The sum over `axes` of a product of arrays of one shape, without forming that product."""
    shape, pending = factors[0].shape, [compact(factor) for factor in factors]
    copies = math.prod(shape[axis] for axis in axes if all(factor.shape[axis] == 1 for factor in pending))
    while len(pending) > 1:
        first = pending.pop(min(range(len(pending)), key=lambda i: pending[i].size))
        second = pending.pop(min(range(len(pending)), key=lambda i: _growth(first, pending[i])))
        done = [axis for axis in axes if all(factor.shape[axis] == 1 for factor in pending)]
        pending.append(_contract_pair(first, second, done))
    return broadcast(copies * total(pending[0], axes), without(shape, axes))


def _growth(a: Node, b: Node) -> float:
    return math.prod(common_shape(a.shape, b.shape)) / max(1, a.size * b.size)


def _contract_pair(a: Node, b: Node, axes: Sequence[int]) -> Node:
    """The sum of `a * b` over those of `axes` that both span, with the rank kept."""
    shape = common_shape(a.shape, b.shape)
    left = [axis for axis in range(a.ndim) if b.shape[axis] == 1]
    right = [axis for axis in range(a.ndim) if a.shape[axis] == 1 and axis not in left]
    inner = [axis for axis in axes if axis not in left + right]
    shared = [axis for axis in range(a.ndim) if axis not in left + right + inner]
    if not inner:
        return a * b

    def matrices(x: Node, rows: list[int], columns: list[int], rest: list[int]) -> Node:
        lengths = [math.prod(shape[axis] for axis in group) for group in (shared, rows, columns)]
        return reshape(transpose(x, shared + rows + columns + rest), tuple(lengths[0 if shared else 1 :]))

    result = matmul(matrices(a, left, inner, right), matrices(b, inner, right, left))
    order = shared + left + right + inner
    result = reshape(result, tuple(1 if axis in inner else shape[axis] for axis in order))
    return transpose(result, np.argsort(order).tolist())
