"""Primitives that add elements up: sums, scattered sums, running sums and matrix products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from flatppl.program.node import Kind, Node, Op, Shape, constant, make
from flatppl.program.shaping import (
    Broadcast,
    align,
    as_slice,
    batched,
    broadcast,
    cast,
    common_shape,
    compact,
    move_axis,
    reshape,
    take,
    transpose,
)

Axes = int | Sequence[int] | None
#: XLA fuses a running sum that is written out with its neighbours.
_LONGEST_WRITTEN_OUT = 4
#: A matrix product with no more multiplications than this costs less than the call of a library.
_MOST_FUSED_PRODUCTS = 2048


def axes_of(x: Node, axes: Axes) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(x.ndim))
    return tuple(sorted(axis % x.ndim for axis in ([axes] if isinstance(axes, int) else axes)))


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


@dataclass(frozen=True)
class Sum(Op):
    axes: tuple[int, ...]
    linear = copies = True

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return xp.sum(args[0], self.axes)

    def numpy(self, node: Node) -> Callable[..., Any]:
        shape = node.args[0].shape
        if node.kind == Kind.REAL and node.size > 16 and self.axes == (len(shape) - 1,) and shape[-1] <= 64:
            ones = np.ones(shape[-1])  # NumPy's reduction is slow over a short last axis
            return lambda x: x @ ones
        return partial(np.add.reduce, axis=self.axes)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return total(args[0], self.axes)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return total(args[0], [axis + 1 for axis in self.axes])

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        shape = node.args[0].shape
        return broadcast(reshape(adjoint, collapsed(shape, self.axes)), shape)


def total(x: Node, axes: Axes = None) -> Node:
    """The sum over `axes`, by default all."""
    x = cast(x, max(x.kind, Kind.INT))
    axes = axes_of(x, axes)
    shape = without(x.shape, axes)
    if not x.size:
        return broadcast(cast(0, x.kind), shape)
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    if not axes:
        return reshape(x, shape)
    if type(x.op) is Broadcast:
        inner = compact(x)
        copies = math.prod(x.shape[axis] for axis in axes if inner.shape[axis] == 1)
        return reshape(broadcast(copies * total(inner, axes), without(x.shape, axes)), shape)
    return reshape(make(Sum(axes), [x], without(x.shape, axes), x.kind), shape)


def broadcast_axes(shape: Shape, small: Shape) -> list[int]:
    """The axes of `shape` along which an array of shape `small` is repeated."""
    padded = (1,) * (len(shape) - len(small)) + small
    return [axis for axis, length in enumerate(shape) if padded[axis] != length]


def sum_to(x: Node, shape: Shape) -> Node:
    """The sum that undoes a broadcast from `shape`."""
    return reshape(total(x, broadcast_axes(x.shape, shape)), shape)


@dataclass(frozen=True)
class ScatterAdd(Op):
    """The transpose of `Take`."""

    length: int
    axis: int
    linear = copies = True

    def numpy(self, node: Node) -> Callable[..., Any]:
        outer, inner = math.prod(node.shape[: self.axis]), math.prod(node.shape[self.axis + 1 :])
        shape, size, known = node.shape, node.size, node.args[1].value

        def cells(index: Any) -> Any:
            lanes = np.arange(outer)[:, None, None] * self.length
            return ((lanes + np.reshape(index, (1, -1, 1))) * inner + np.arange(inner)).reshape(-1)

        fixed = None if known is None else cells(known)

        def scatter(x: Any, index: Any) -> Any:
            where = cells(index) if fixed is None else fixed
            if node.kind == Kind.REAL:
                return np.bincount(where, x.reshape(-1), size).reshape(shape)
            result: Any = np.zeros(size, node.kind.dtype)
            np.add.at(result, where, x.reshape(-1))
            return result.reshape(shape)

        if fixed is not None and node.kind == Kind.REAL and node.ndim == node.args[0].ndim == 1:
            return lambda x, index: np.bincount(fixed, x, size)
        return scatter

    def jax(self, node: Node) -> Callable[..., Any]:
        import jax.numpy as jnp
        from jax import lax

        if isinstance(basic := as_slice(node.args[1].value), slice):  # XLA fuses a padding, and no scatter
            widths = [(0, 0, 0)] * node.ndim
            widths[self.axis] = (basic.start, self.length - basic.stop, basic.step - 1)
            return lambda x, _: lax.pad(jnp.asarray(x), np.zeros((), x.dtype), widths)
        return lambda x, index: jnp.zeros(node.shape, x.dtype).at[(*[slice(None)] * self.axis, index)].add(x)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return scatter_add(args[0], args[1], self.length, self.axis)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        axis = self.axis
        if not mapped[1]:
            return scatter_add(args[0], args[1], self.length, axis + 1)
        x, index = batched(args, mapped, size)
        index = index + align(constant(np.arange(size) * self.length), index.ndim - 1)
        lanes = scatter_add(move_axis(x, 0, axis), index, size * self.length, axis)
        return move_axis(reshape(lanes, (*node.shape[:axis], size, *node.shape[axis:])), axis, 0)

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        return take(adjoint, node.args[1], self.axis)


def scatter_add(x: Node, index: Any, length: int, axis: int = 0) -> Node:
    """Sums of `x` by position: the axes of `index`, from `axis` on, become one axis of `length`."""
    x, index = cast(x, max(x.kind, Kind.INT)), cast(index, Kind.INT)
    shape = (*x.shape[:axis], length, *x.shape[axis + index.ndim :])
    if not x.size:
        return broadcast(cast(0, x.kind), shape)
    if index.value is not None and index.size == length:
        order = np.argsort(index.value, axis=None)
        if np.array_equal(index.value.reshape(-1)[order], np.arange(length)):
            return take(reshape(x, shape), order, axis)
    return make(ScatterAdd(length, axis), [x, index], shape, x.kind)


@dataclass(frozen=True)
class RunningSum(Op):
    axis: int
    linear = True

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return xp.cumsum(args[0], self.axis)

    def jax(self, node: Node) -> Callable[..., Any]:
        import jax.numpy as jnp

        if (length := node.shape[self.axis]) > _LONGEST_WRITTEN_OUT:
            return super().jax(node)
        return lambda x: jnp.concatenate(list(accumulate(jnp.split(x, length, self.axis))), self.axis)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return cumsum(args[0], self.axis + 1)

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        return reverse(cumsum(reverse(adjoint, self.axis), self.axis), self.axis)


def reverse(x: Node, axis: int = 0) -> Node:
    return take(x, np.arange(x.shape[axis])[::-1], axis)


def cumsum(x: Node, axis: int = -1) -> Node:
    x = cast(x, max(x.kind, Kind.INT))
    return x if x.shape[axis] < 2 else make(RunningSum(axis % x.ndim), [x], x.shape, x.kind)


@dataclass(frozen=True)
class Matmul(Op):
    """The product of two matrices, or of stacks of them that broadcast."""

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return xp.matmul(*args, precision="highest")

    def numpy(self, node: Node) -> Callable[..., Any]:
        return operator.matmul

    def jax(self, node: Node) -> Callable[..., Any]:
        if (inner := node.args[0].shape[-1]) > 16 or node.size * inner > _MOST_FUSED_PRODUCTS:
            return super().jax(node)
        return lambda a, b: (a[..., None] * b[..., None, :, :]).sum(-2)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return matmul(*args)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return matmul(*(align(arg, node.ndim) if has else arg for arg, has in zip(args, mapped, strict=True)))

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        a, b = node.args
        product = matmul(transpose(a), adjoint) if index else matmul(adjoint, transpose(b))
        return sum_to(product, node.args[index].shape)


def _is_identity(x: Node) -> bool:
    if x.value is None or x.ndim != 2 or x.shape[0] != x.shape[1]:
        return False
    return bool((np.diagonal(x.value) == 1).all()) and np.count_nonzero(x.value) == x.shape[0]


def matmul(a: Node, b: Node) -> Node:
    """The matrix product, with NumPy's rules for vectors and stacks."""
    kind = max(a.kind, b.kind, Kind.INT)
    a, b = cast(a, kind), cast(b, kind)
    if b.ndim == 1:
        return reshape(matmul(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if a.ndim == 1:
        return reshape(matmul(reshape(a, (1, *a.shape)), b), (*b.shape[:-2], b.shape[-1]))
    shape = (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if _is_identity(b) or _is_identity(a):
        return a if _is_identity(b) else b
    if a.shape[-1] == 1:
        return a * b
    if a.ndim > 2 and b.ndim == 2:  # one large product is much faster than a stack of small ones
        return reshape(matmul(reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), b), shape)
    if b.ndim > 2 and a.ndim == 2:
        return transpose(matmul(transpose(b), transpose(a)))
    return make(Matmul(), [a, b], shape, kind)


@dataclass(frozen=True)
class Gram(Op):
    """`A diag(w) B'` for `A` of shape (..., j, n), `w` (..., n) and `B` (..., k, n): the `X'WX` of a Hessian."""

    def evaluate(self, xp: Any, *args: Any) -> Any:
        a, w, b = args
        return xp.matmul(a * w[..., None, :], xp.swapaxes(b, -1, -2), precision="highest")

    def numpy(self, node: Node) -> Callable[..., Any]:
        def general(a: Any, w: Any, b: Any) -> Any:
            return (a * w[..., None, :]) @ b.swapaxes(-1, -2)

        def symmetric(a: Any, w: Any, b: Any) -> Any:
            # BLAS does half the work for the product of a matrix with its own transpose.
            sign = 1.0 if w.min() >= 0 else -1.0 if w.max() <= 0 else None
            if sign is None:
                return general(a, w, b)
            root = a * np.sqrt(sign * w)
            return sign * (root @ root.T)

        a, _, b = node.args
        return symmetric if a is b and node.ndim == 2 and a.shape[0] > 16 else general

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return gram(*args)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        ranks = (node.ndim, node.ndim - 1, node.ndim)
        return gram(*(align(x, rank) if has else x for x, has, rank in zip(args, mapped, ranks, strict=True)))

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        a, w, b = node.args
        if index == 1:
            return sum_to(total(a * matmul(adjoint, b), -2), w.shape)
        other = matmul(transpose(adjoint), a) if index else matmul(adjoint, b)
        return sum_to(other * reshape(w, (*w.shape[:-1], 1, w.shape[-1])), node.args[index].shape)


def gram(a: Node, w: Node, b: Node) -> Node:
    shape = (*common_shape(a.shape[:-2], w.shape[:-1], b.shape[:-2]), a.shape[-2], b.shape[-2])
    return make(Gram(), [a, w, b], shape, Kind.REAL)
