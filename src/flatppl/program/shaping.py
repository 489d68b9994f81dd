"""Primitives that move elements about: reshape, transpose, broadcast, take and concatenate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from flatppl.program.node import ELEMENTWISE, Kind, Node, Op, Operand, Shape, constant, make


def cast(x: Operand, kind: Kind) -> Node:
    x = constant(x)
    return x if x.kind == kind else constant(ELEMENTWISE[f"to_{kind.name.lower()}"](x))


@lru_cache(maxsize=4096)
def common_shape(*shapes: Shape) -> Shape:
    distinct = {shape for shape in shapes if shape}
    return np.broadcast_shapes(*distinct) if len(distinct) > 1 else next(iter(distinct), ())


class _Movement(Op):
    linear = moves = True


@dataclass(frozen=True)
class Broadcast(_Movement):
    """Its argument is a scalar, or has the rank of the result."""

    shape: Shape

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return xp.broadcast_to(args[0], self.shape)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return broadcast(args[0], self.shape)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return broadcast(align(args[0], len(self.shape)), (size, *self.shape))

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        from flatppl.program.linear import sum_to

        return sum_to(adjoint, node.args[0].shape)


def broadcast(x: Operand, shape: Shape) -> Node:
    x = constant(x)
    if x.shape == shape:
        return x
    x = unbroadcast(x)
    if x.size == math.prod(shape):
        return reshape(x, shape)
    x = reshape(x, () if x.size == 1 else (1,) * (len(shape) - x.ndim) + x.shape)
    node = make(Broadcast(shape), [x], shape, x.kind, fold=False)
    if x.value is not None:
        node.value = np.broadcast_to(x.value, shape)
    return node


def unbroadcast(x: Node) -> Node:
    """`x` without the copies that a broadcast made."""
    return x.args[0] if type(x.op) is Broadcast else x


def compact(x: Node) -> Node:
    """Like `unbroadcast`, but with the rank kept."""
    inner = unbroadcast(x)
    return inner if inner.ndim == x.ndim else _reshape(inner, (1,) * x.ndim)


def align(x: Node, rank: int) -> Node:
    """`x` with axes inserted after its first, so that the rest has `rank` axes."""
    return reshape(x, x.shape[:1] + (1,) * (rank + 1 - x.ndim) + x.shape[1:])


def batched(args: Sequence[Node], mapped: Sequence[bool], size: int) -> list[Node]:
    """All arguments with the batch axis, by broadcasting those that lack it."""
    return [arg if has else broadcast(arg, (size, *arg.shape)) for arg, has in zip(args, mapped, strict=True)]


@dataclass(frozen=True)
class Reshape(_Movement):
    shape: Shape

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return xp.reshape(args[0], self.shape)

    def numpy(self, node: Node) -> Callable[..., Any]:
        if not self.shape:  # a NumPy scalar computes several times faster than a 0-d array
            return operator.itemgetter((0,) * node.args[0].ndim)
        return operator.methodcaller("reshape", self.shape)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return reshape(args[0], self.shape)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return reshape(args[0], (size, *self.shape))

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        return reshape(adjoint, node.args[0].shape)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def _reshape(x: Node, shape: Shape) -> Node:
    if type(x.op) is Reshape:
        x = x.args[0]
    return x if x.shape == shape else make(Reshape(shape), [x], shape, x.kind)


def reshape(x: Node, shape: Shape) -> Node:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    assert math.prod(shape) == x.size, (x.shape, shape)
    if type(x.op) is Broadcast:
        inner, old, new = x.args[0], _long_axes(x.shape), _long_axes(shape)
        if not inner.shape:
            return broadcast(inner, shape)
        if [x.shape[axis] for axis in old] == [shape[axis] for axis in new]:
            lengths = {to: inner.shape[axis] for axis, to in zip(old, new, strict=True)}
            return broadcast(_reshape(inner, tuple(lengths.get(axis, 1) for axis in range(len(shape)))), shape)
    return _reshape(x, shape)


def flatten(x: Node) -> Node:
    return reshape(x, (x.size,))


def expand(x: Node, axis: int = -1) -> Node:
    """`x` with a new axis of length 1, which is `axis` of the result."""
    axis %= x.ndim + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@dataclass(frozen=True)
class Transpose(_Movement):
    order: tuple[int, ...]

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return args[0].transpose(self.order)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return transpose(args[0], self.order)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return transpose(args[0], (0, *(axis + 1 for axis in self.order)))

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        return transpose(adjoint, np.argsort(self.order).tolist())


def transpose(x: Node, order: Sequence[int] | None = None) -> Node:
    """`x` with its axes in `order`; by default, with the last two swapped."""
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) if order is None else tuple(order)
    shape = tuple(x.shape[axis] for axis in order)
    if [axis for axis in order if x.shape[axis] != 1] == _long_axes(x.shape):
        return reshape(x, shape)
    if isinstance(x.op, Transpose):
        return transpose(x.args[0], [x.op.order[axis] for axis in order])
    if type(x.op) is Broadcast:
        return broadcast(transpose(compact(x), order), shape)
    return make(Transpose(order), [x], shape, x.kind)


def move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return transpose(x, order)


def as_slice(index: Any) -> slice | int | None:
    """The basic index that picks the same positions as a constant index array, if there is one."""
    if index is None or index.ndim > 1 or not index.size:
        return None
    if not index.ndim:
        return int(index)
    first, last = int(index[0]), int(index[-1])
    step = int(index[1]) - first if index.size > 1 else 1
    if step > 0 and last == first + step * (index.size - 1) and (np.diff(index) == step).all():
        return slice(first, last + 1, step)
    return None


@dataclass(frozen=True)
class Take(_Movement):
    """Positions along one axis, counted from 0. They must be in range."""

    axis: int

    def numpy(self, node: Node) -> Callable[..., Any]:
        basic, axis = as_slice(node.args[1].value), self.axis
        if basic is None:
            return lambda x, index: x.take(index, axis, mode="clip")  # "clip" skips a slow range check
        key = (*[slice(None)] * axis, basic)
        return lambda x, _: x[key]

    def jax(self, node: Node) -> Callable[..., Any]:
        import jax.numpy as jnp
        from jax import lax

        basic = as_slice(node.args[1].value)
        if isinstance(basic, int):
            return lambda x, _: lax.index_in_dim(x, basic, self.axis, keepdims=False)
        if basic is not None:
            return lambda x, _: lax.slice_in_dim(x, basic.start, basic.stop, basic.step, self.axis)
        return partial(jnp.take, axis=self.axis, mode="clip")

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return take(args[0], args[1], self.axis)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        (x, index), axis = args, self.axis
        if not mapped[1]:
            return take(x, index, axis + 1)
        if mapped[0]:  # lay the lanes end to end, and shift each lane's positions to its own part
            length = x.shape[axis + 1]
            x = move_axis(x, 0, axis)
            x = reshape(x, (*x.shape[:axis], size * length, *x.shape[axis + 2 :]))
            index = index + align(constant(np.arange(size) * length), index.ndim - 1)
        return move_axis(take(x, index, axis), axis, 0)

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        from flatppl.program.linear import scatter_add

        return scatter_add(adjoint, node.args[1], node.args[0].shape[self.axis], self.axis)


def take(x: Node, index: Any, axis: int = 0) -> Node:
    """`x` at zero-based positions along `axis`, whose place the axes of `index` take."""
    index, axis = cast(index, Kind.INT), axis % x.ndim
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *index.shape, *after)
    if 0 in shape:
        return constant(np.zeros(shape, x.kind.dtype))
    if type(x.op) is Broadcast or type(index.op) is Broadcast:
        return broadcast(take(compact(x), compact(index), axis), shape)
    if x.shape[axis] == 1:
        return broadcast(reshape(x, (*before, *(1,) * index.ndim, *after)), shape)
    if index.value is not None:
        if index.size == x.shape[axis] and as_slice(index.value.reshape(-1)) == slice(0, index.size, 1):
            return reshape(x, shape)
        if x.op == Take(axis) and x.args[1].ndim == 1:
            return take(x.args[0], take(x.args[1], index), axis)
        if x.op == Concatenate(axis) and not index.shape:
            position = int(index.value)
            for part in x.args:
                if position < part.shape[axis]:
                    return take(part, position, axis)
                position -= part.shape[axis]
    return make(Take(axis), [x, index], shape, x.kind)


def section(x: Node, start: int, stop: int, axis: int = 0) -> Node:
    return take(x, np.arange(start, stop), axis)


@dataclass(frozen=True)
class Concatenate(_Movement):
    axis: int

    def evaluate(self, xp: Any, *args: Any) -> Any:
        return xp.concatenate(args, self.axis)

    def numpy(self, node: Node) -> Callable[..., Any]:
        return lambda *parts: np.concatenate(parts, self.axis)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return concatenate(args, self.axis)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        return concatenate(batched(args, mapped, size), self.axis + 1)

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        start = sum(part.shape[self.axis] for part in node.args[:index])
        return section(adjoint, start, start + node.args[index].shape[self.axis], self.axis)


def gathered(x: Node) -> tuple[Node, Node] | None:
    """The vector and the known positions from which `x` is taken, if it is nothing more than that."""
    inner = x.args[0] if type(x.op) is Reshape else x
    if inner.op == Take(0) and inner.args[0].ndim == 1 and inner.args[1].value is not None:
        return inner.args[0], reshape(inner.args[1], x.shape)
    return None


def concatenate(parts: Sequence[Operand], axis: int = 0) -> Node:
    nodes = [constant(part) for part in parts]
    kind, axis = max(node.kind for node in nodes), axis % nodes[0].ndim
    nodes = [cast(node, kind) for node in nodes if node.shape[axis]] or [cast(nodes[0], kind)]
    if len(nodes) == 1:
        return nodes[0]
    sources = [source for node in nodes if (source := gathered(node))]
    if len(sources) == len(nodes) and len({vector for vector, _ in sources}) == 1:
        return take(sources[0][0], concatenate([index for _, index in sources], axis))
    shape = list(nodes[0].shape)
    shape[axis] = sum(node.shape[axis] for node in nodes)
    return make(Concatenate(axis), nodes, tuple(shape), kind)


def stack(parts: Sequence[Operand], axis: int = 0) -> Node:
    """Arrays that broadcast to one shape, along a new axis."""
    nodes = [constant(part) for part in parts]
    shape = common_shape(*(node.shape for node in nodes))
    if all(node.value is not None and node.shape == shape for node in nodes):
        return constant(np.moveaxis(np.array([node.value for node in nodes]), 0, axis))
    return concatenate([expand(broadcast(node, shape), axis) for node in nodes], axis)
