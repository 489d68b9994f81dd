"""The Jacobian of any node by one vector of parameters, in a form that keeps its structure.

A Jacobian is a sum of ports, each times an elementwise coefficient. Elementwise stages change only
the coefficients; linear stages move or add up the ports. Which parameters an element depends on
follows from the index data, so it is known before the program runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.factors import Factors
from flatppl.program.gradient import active_nodes, partials_of
from flatppl.program.linear import Matmul, ScatterAdd, Sum, scatter_add, without
from flatppl.program.node import Node, NotStaged, Shape, ancestors, constant
from flatppl.program.shaping import (
    Concatenate,
    align,
    broadcast,
    compact,
    concatenate,
    expand,
    flatten,
    reshape,
    take,
    transpose,
    unbroadcast,
)

#: Past this many ports one matrix product is cheaper than a sum for each pair.
_MOST_PORTS = 6
#: A sparse port becomes dense once each element reads this share of the columns that any does.
_DENSE_SHARE = 0.2
_LARGEST_CHEAP_COPY = 2**20
NOWHERE = -1


class Port(NamedTuple):
    """For each element, `width` parameters and the derivatives by them, both along a leading axis.

    `columns` is constant, and `NOWHERE` pads it. Without a `basis` the width and the derivative are 1.
    """

    columns: Node
    basis: Node | None = None

    @property
    def width(self) -> int:
        return self.columns.shape[0]

    @property
    def is_shared(self) -> bool:
        """Whether all elements read the same parameters."""
        return self.columns.ndim == 1

    def pattern(self, shape: Shape) -> Any:
        return np.broadcast_to(align(self.columns, len(shape)).value, (self.width, *shape))

    def values(self, coefficient: Factors, shape: Shape) -> Node:
        scaled = coefficient.node if self.basis is None else align(self.basis, len(shape)) * coefficient.node
        return broadcast(scaled, (self.width, *shape))

    def only_where(self, condition: Node | None, rank: int) -> Port:
        if condition is None or self.basis is None or self.basis.value is not None:
            return self
        return Port(self.columns, ew.where(condition, align(self.basis, rank), 0.0))


Jacobian = dict[Port, Factors]


def _port(columns: Node, basis: Node | None) -> Port:
    columns = compact(columns)
    basis = None if basis is None else broadcast(compact(basis), (columns.shape[0], *compact(basis).shape[1:]))
    return Port(flatten(columns) if columns.size == columns.shape[0] else columns, basis)


def _add(jacobian: Jacobian, port: Port, coefficient: Factors) -> None:
    jacobian[port] = jacobian[port] + coefficient if port in jacobian else coefficient


def _dense(columns: Any, values: Node) -> Port:
    """One shared port from entries whose columns may repeat, and may differ between elements."""
    distinct, slots = np.unique(columns, return_inverse=True)
    if distinct[0] == NOWHERE and distinct.size > 1:  # its values are zero, so any slot will do
        distinct, slots = distinct[1:], np.maximum(slots - 1, 0)
    if columns.ndim == 1:
        if distinct.size == columns.size:
            return Port(constant(columns), values)
        return Port(constant(distinct), scatter_add(values, slots, distinct.size))
    shape, size = values.shape[1:], math.prod(values.shape[1:])
    cells = slots.reshape(columns.shape) * size + np.arange(size).reshape(shape)
    return Port(constant(distinct), reshape(scatter_add(values, cells, distinct.size * size), (distinct.size, *shape)))


def _from_entries(columns: Any, values: Node) -> Jacobian:
    """The cheapest ports for `values` at `columns`, which have one shape."""
    width = columns.shape[0]
    # A pattern that is a broadcast is the same for all elements, and may be too large to look through.
    if width > 1 and all(n == 1 or not step for n, step in zip(columns.shape[1:], columns.strides[1:], strict=True)):
        return {_dense(columns[(slice(None), *[0] * (columns.ndim - 1))], values): Factors()}
    rows = columns.reshape(width, -1)
    top = rows.max(axis=1)
    uniform = ((rows == top[:, None]) | (rows == NOWHERE)).all(axis=1)
    if width <= _MOST_PORTS and not (width > 1 and uniform.all()):
        jacobian: Jacobian = {}
        for slot in np.flatnonzero(top != NOWHERE):
            where = top[slot : slot + 1] if uniform[slot] else columns[slot : slot + 1]
            _add(jacobian, _port(constant(where), None), Factors.of(take(values, slot)))
        return jacobian
    if uniform.all():
        return {_dense(top, values): Factors()}
    is_dense = width >= _DENSE_SHARE * np.count_nonzero(np.bincount(rows.ravel() + 1))
    return {_dense(columns, values) if is_dense else Port(constant(columns), values): Factors()}


def _entries(jacobian: Jacobian, shape: Shape, width: int = 0) -> tuple[Any, Node]:
    """The columns and values of all ports, stacked, and padded to `width`."""
    padding = (max(0, width - sum(port.width for port in jacobian)), *shape)
    columns = np.concatenate([*(port.pattern(shape) for port in jacobian), np.full(padding, NOWHERE)])
    return columns, concatenate([*(port.values(c, shape) for port, c in jacobian.items()), broadcast(0.0, padding)])


def _shared(port: Port, coefficient: Factors, shape: Shape) -> tuple[Port, Factors]:
    """The same derivatives as a shared port with a basis of the full shape, and a scalar coefficient."""
    scalar, rest = coefficient.split(lambda factor: not factor.shape)
    values = port.values(rest, shape)
    return Port(port.columns, values) if port.is_shared else _dense(port.pattern(shape), values), scalar


def consolidated(jacobian: Jacobian, shape: Shape) -> Jacobian:
    """With ports merged where that saves more in pairs than the copy costs."""
    shared = {port: c for port, c in jacobian.items() if port.is_shared}
    indexed = {port: c for port, c in jacobian.items() if not port.is_shared}
    wide = [port.width for port in shared if port.width > 1]
    if len(shared) > _MOST_PORTS or (len(wide) > 1 and sum(wide) * math.prod(shape) <= _LARGEST_CHEAP_COPY):
        by_columns: dict[Node, list[Node]] = {}
        for port, coefficient in shared.items():
            by_columns.setdefault(port.columns, []).append(port.values(coefficient, shape))
        values = concatenate([reduce(ew.add, parts) for parts in by_columns.values()])
        shared = {_dense(np.concatenate([columns.value for columns in by_columns]), values): Factors()}
    if len(indexed) > _MOST_PORTS:
        for port, coefficient in _from_entries(*_entries(indexed, shape)).items():
            _add(shared, port, coefficient)
        return shared
    return shared | indexed


class Jacobians:
    """The Jacobians of the nodes of a program by the vector `parameters`, built as they are asked for."""

    def __init__(self, outputs: Sequence[Node], parameters: Node) -> None:
        self.active = active_nodes(outputs, [parameters])
        self._known: dict[Node, Jacobian] = {
            parameters: {_port(constant(np.arange(parameters.size)[None]), None): Factors()}
        }
        self._merged: set[Node] = set()

    def __call__(self, node: Node) -> Jacobian:
        if node not in self.active:
            return {}
        if node not in self._known:
            for step in ancestors([node], lambda step: step in self._known or step not in self.active):
                if step in self.active and step not in self._known:
                    self._known[step] = self._of(step) if step.size else {}
        if node not in self._merged:
            self._merged.add(node)
            self._known[node] = consolidated(self._known[node], node.shape)
        return self._known[node]

    def _of(self, node: Node) -> Jacobian:
        op = node.op
        if isinstance(op, ew.Elementwise):
            return self._elementwise(node)
        if isinstance(op, Concatenate):
            width = max(sum(port.width for port in self(arg)) for arg in node.args)
            columns, values = zip(*(_entries(self(arg), arg.shape, width) for arg in node.args), strict=True)
            return (
                _from_entries(np.concatenate(columns, op.axis + 1), concatenate(values, op.axis + 1)) if width else {}
            )
        varying = [index for index, arg in enumerate(node.args) if arg in self.active]
        if len(varying) > 1 or not (op.linear or isinstance(op, Matmul)):
            raise NotStaged(type(op).__name__)
        jacobian: Jacobian = {}
        for port, coefficient in self(node.args[varying[0]]).items():
            for new_port, new_coefficient in _through(node, varying[0], port, coefficient).items():
                _add(jacobian, new_port, new_coefficient)
        return jacobian

    def _elementwise(self, node: Node) -> Jacobian:
        jacobian: Jacobian = {}
        if node.op is ew.where:  # selected, not multiplied: the other branch may have no finite slope
            condition, sides = node.args[0], []
            for arg, live in zip(node.args[1:], (condition, ~condition), strict=True):
                sides.append({port.only_where(live, node.ndim): c for port, c in self(arg).items()})
            for port in sides[0] | sides[1]:
                a, b = (side[port].node if port in side else 0.0 for side in sides)
                jacobian[port] = Factors([unbroadcast(ew.where(condition, a, b))])
            return jacobian
        for index, slope in partials_of(node, self.active).items():
            # Ports wait to be merged while they are only added up, as in a long linear predictor.
            source = self(node.args[index]) if slope.by_shape else self._known[node.args[index]]
            if not jacobian and not slope.by_shape:
                jacobian = dict(source)
                continue
            for port, coefficient in source.items():
                _add(jacobian, port, slope * coefficient)
        return jacobian


def _apply(node: Node, index: int, stacked: Node) -> Node:
    """The linear stage `node` on each of a stack of values for its argument `index`."""
    lanes, shape = stacked.shape[0], node.args[index].shape
    args = [
        broadcast(align(stacked, len(shape)), (lanes, *shape)) if i == index else x for i, x in enumerate(node.args)
    ]
    return node.op.batch(node, args, [i == index for i in range(len(args))], lanes)


def _through(node: Node, index: int, port: Port, coefficient: Factors) -> Jacobian:
    """One port of the argument of a linear stage, as ports of its result."""
    op, shape = node.op, node.args[index].shape
    scalar, rest = coefficient.split(lambda factor: not factor.shape)
    is_static = all(arg.value is not None for arg in node.args[1:])
    if op.moves and (is_static or port.is_shared):
        columns = port.columns if port.is_shared else _apply(node, index, port.columns)
        moved = Factors.of(take(_apply(node, index, expand(rest.node, 0)), 0)) if rest.by_shape else rest
        return {_port(columns, None if port.basis is None else _apply(node, index, port.basis)): scalar * moved}
    if not port.is_shared and (entries := _summed_entries(node, index, port, rest)) is not None:
        return {new: scalar * c for new, c in _from_entries(*entries).items()}
    port, scalar = _shared(port, coefficient, shape)
    assert port.basis is not None
    basis = _apply(node, index, port.basis)
    if port.width == 1:
        return {Port(port.columns): scalar * Factors.of(take(basis, 0))}
    return {Port(port.columns, basis): scalar}


def _summed_entries(node: Node, index: int, port: Port, coefficient: Factors) -> tuple[Any, Node] | None:
    """Where a stage adds up elements that read different parameters, each summand becomes an entry."""
    op, shape = node.op, node.args[index].shape
    columns, values = port.pattern(shape), port.values(coefficient, shape)
    if isinstance(op, Sum):
        order = [0, *(axis + 1 for axis in op.axes), *(axis + 1 for axis in without(tuple(range(len(shape))), op.axes))]
        folded = (columns.size // node.size, *node.shape)
        return columns.transpose(order).reshape(folded), reshape(transpose(values, order), folded)
    if isinstance(op, Matmul) and node.ndim == 2 and port.width == 1 and shape[index] == 1:
        matrix = transpose(node.args[0]) if index else node.args[1]  # a fixed matrix times a vector
        lanes = (matrix.shape[0], *node.shape)
        scaled = reshape(matrix * reshape(values, (matrix.shape[0], 1)), lanes)
        return np.broadcast_to(columns.reshape(-1, 1, 1), lanes), scaled
    if isinstance(op, ScatterAdd) and node.ndim == 1 and node.args[1].value is not None:
        targets = np.tile(node.args[1].value.reshape(-1), port.width)
        by_target = np.argsort(targets, kind="stable")
        rank = np.empty_like(targets)
        rank[by_target] = np.arange(targets.size) - np.searchsorted(targets[by_target], targets[by_target])
        padded = np.full((rank.max() + 1, node.size), NOWHERE)
        padded[rank, targets] = columns.reshape(-1)
        return padded, reshape(scatter_add(flatten(values), rank * node.size + targets, padded.size), padded.shape)
    return None
