"""The Hessian as a sum over stages of `J' (adjoint x local Hessian) J`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.factors import Factors
from flatppl.program.gradient import Adjoints, gradient
from flatppl.program.jacobian import NOWHERE, Jacobians, Port
from flatppl.program.linear import Matmul, gram, matmul, scatter_add, total
from flatppl.program.node import (
    Kind,
    Node,
    NotStaged,
    Operand,
    Shape,
    constant,
    dependents,
    rewrite,
    substitute,
    variable,
)
from flatppl.program.shaping import (
    align,
    broadcast,
    cast,
    common_shape,
    compact,
    concatenate,
    expand,
    flatten,
    reshape,
    section,
    transpose,
)

_LARGEST_EXPANDED_PRODUCT = 2**22
_F = Factors.of
Curvatures = Mapping[tuple[int, int], Factors]

#: Second derivatives of the commonest stages, in fewer operations than differentiating twice gives.
_SHORT_FORMS: dict[ew.Elementwise, Callable[..., Curvatures]] = {
    ew.mul: lambda a, b, y: {(0, 1): Factors()},
    ew.div: lambda a, b, y: {(0, 1): _F(-1) * _F(ew.square(1 / b)), (1, 1): _F(2) * _F(y) * _F(ew.square(1 / b))},
    ew.square: lambda x, y: {(0, 0): _F(2)},
    ew.exp: lambda x, y: {(0, 0): _F(y)},
    ew.log: lambda x, y: {(0, 0): _F(-1) * _F(ew.square(1 / x))},
}


@cache
def _template(op: ew.Elementwise, count: int) -> tuple[list[Node], dict[tuple[int, int], Node | None]]:
    """The second derivatives of `op` in terms of variables. None marks one that only JAX has."""
    assert op.partials is not None
    args = [variable("argument") for _ in range(count)]
    found: dict[tuple[int, int], Node | None] = {}
    for i, slope in enumerate(op.partials(*args, op(*args))):
        if slope is None:
            continue
        for j in range(i, count):
            try:
                second = None if slope is NotImplemented else gradient(cast(slope, Kind.REAL), [args[j]])[0]
            except NotStaged:
                second = None
            if second is not constant(0.0):
                found[i, j] = second
    return args, found


def _curvatures(node: Node, active: Mapping[Node, None]) -> Curvatures:
    op, args = node.op, node.args
    if not isinstance(op, ew.Elementwise) or op in (ew.add, ew.sub, ew.neg, ew.where):
        return {}
    if op in _SHORT_FORMS:
        if op in (ew.mul, ew.div) and args[1] not in active:
            return {}
        return {(i, j): c for (i, j), c in _SHORT_FORMS[op](*args, node).items() if args[i] in active}
    placeholders, found = _template(op, len(args))
    wanted = {(i, j): second for (i, j), second in found.items() if args[i] in active and args[j] in active}
    seconds = [second for second in wanted.values() if second is not None]
    if len(seconds) < len(wanted):
        raise NotStaged(op.name)
    return dict(zip(wanted, map(_F, substitute(seconds, dict(zip(placeholders, args, strict=True)))), strict=True))


class Entries(NamedTuple):
    """Values to be added at positions of a matrix. A position with a negative row or column is padding."""

    rows: Any
    columns: Any
    values: Node


def _contracted(a: Port, b: Port, weight: Factors, shape: Shape) -> Node:
    """The sum over all elements of `a's basis x weight x b's basis`, for shared ports with a basis."""
    bases = [compact(align(port.basis, len(shape))) for port in (a, b) if port.basis is not None]
    spanned = common_shape(*(basis.shape[1:] for basis in bases))
    size = math.prod(spanned)
    scalar, rest = weight.summed(shape, spanned).split(lambda factor: not factor.shape)
    weights = flatten(broadcast(rest.node, spanned))
    ports = [port for port in (a, b) if port.basis is not None]
    flat = [reshape(broadcast(x, (p.width, *spanned)), (p.width, size)) for p, x in zip(ports, bases, strict=True)]
    product = gram(flat[0], weights, flat[1]) if len(flat) == 2 else matmul(flat[0], weights)
    return scalar.node * reshape(product, (a.width, b.width))


def _entries_of(a: Port, b: Port, weight: Factors, shape: Shape) -> Entries:
    rank = len(shape)
    rows, columns = align(a.columns, rank).value[:, None], align(b.columns, rank).value[None]
    spanned = np.broadcast_shapes(rows.shape, columns.shape)
    if a.is_shared and b.is_shared:
        values = reshape(_contracted(a, b, weight, shape), spanned)
    else:
        bases = [expand(align(p.basis, rank), 1 - i) for i, p in enumerate((a, b)) if p.basis is not None]
        values = broadcast((weight * Factors(bases)).summed((a.width, b.width, *shape), spanned).node, spanned)
    return Entries(np.broadcast_to(rows, spanned).ravel(), np.broadcast_to(columns, spanned).ravel(), flatten(values))


class Curvature:
    """A symmetric matrix over `parameters`, kept as a half `T` of `T + T'`."""

    def __init__(self, outputs: Sequence[Node], parameters: Node) -> None:
        self.size = parameters.size
        self.jacobians = Jacobians(outputs, parameters)
        #: For each pair of ports, the weights by the condition under which they count.
        self._weights: dict[tuple[Port, Port, Shape], dict[Node | None, Factors]] = {}
        self._scalars: dict[tuple[int, int], list[Node]] = {}

    def add(self, x: Node, y: Node | None, weight: Factors | Operand, shape: Shape, live: Node | None = None) -> None:
        """Adds the sum over the elements of `shape` of `weight (Jx' Jy + Jy' Jx)`; without `y`, of `weight Jx' Jx`."""
        weight = weight if isinstance(weight, Factors) else _F(weight)
        left, right = (list(self.jacobians(node).items()) for node in (x, x if y is None else y))
        for i, (a, first) in enumerate(left):
            partial = weight * first
            for j, (b, second) in enumerate(right[i:] if y is None else right):
                both = partial * second * _F(0.5) if y is None and j == 0 else partial * second
                self._add_pair(a.only_where(live, len(shape)), b.only_where(live, len(shape)), both, shape, live)

    def _add_pair(self, a: Port, b: Port, weight: Factors, shape: Shape, live: Node | None) -> None:
        if a.is_shared and b.is_shared and a.basis is None and b.basis is None:
            low, high = sorted((int(a.columns.value[0]), int(b.columns.value[0])))
            self._scalars.setdefault((low, high), []).append(weight.only_where(live).summed(shape, ()).node)
            return
        key = (b, a, shape) if (b, a, shape) in self._weights else (a, b, shape)
        weights = self._weights.setdefault(key, {})
        weights[live] = weights[live] + weight if live in weights else weight

    def add_hessian(self, adjoints: Adjoints, sign: float = 1.0) -> None:
        for node, adjoint in adjoints.of.items():
            if isinstance(node.op, Matmul) and all(arg in adjoints.active for arg in node.args):
                raise NotStaged("a large product of two matrices of parameters")
            if node.args and not (node.op.linear or isinstance(node.op, ew.Elementwise | Matmul)):
                raise NotStaged(type(node.op).__name__)
            for (i, j), second in _curvatures(node, adjoints.active).items():
                other = None if i == j else node.args[j]
                self.add(node.args[i], other, _F(sign) * adjoint * second, node.shape, adjoints.branches.live.get(node))

    def entries(self) -> list[Entries]:
        """The entries of the half `T`. Positions repeat, and lie on both sides of the diagonal."""
        found = [
            _entries_of(a, b, reduce(Factors.__add__, (x.only_where(live) for live, x in weights.items())), shape)
            for (a, b, shape), weights in self._weights.items()
        ]
        if self._scalars:
            rows, columns = np.array(list(self._scalars)).T
            found.append(
                Entries(rows, columns, concatenate([expand(reduce(ew.add, x)) for x in self._scalars.values()]))
            )
        return found

    def dense(self) -> Node:
        n, parts = self.size, self.entries()
        if not parts:
            return broadcast(0.0, (n, n))
        by_position: dict[bytes, tuple[Any, Node]] = {}
        for rows, columns, values in parts:
            cells = np.where((rows == NOWHERE) | (columns == NOWHERE), n * n, rows * n + columns)
            before = by_position.get(key := cells.tobytes())
            by_position[key] = cells, values if before is None else before[1] + values
        positions, summands = zip(*by_position.values(), strict=True)
        half = reshape(
            section(scatter_add(concatenate(summands), np.concatenate(positions), n * n + 1), 0, n * n), (n, n)
        )
        return half + transpose(half)


def with_elementwise_products(outputs: Sequence[Node], parameters: Node) -> list[Node]:
    """Writes a matrix product of two varying operands as a sum, which the stages can differentiate twice."""
    varying = set(dependents(outputs, [parameters]))
    if not any(isinstance(node.op, Matmul) and varying.issuperset(node.args) for node in varying):
        return list(outputs)

    def rule(node: Node) -> Node:
        if not isinstance(node.op, Matmul) or node.size * node.args[0].shape[-1] > _LARGEST_EXPANDED_PRODUCT:
            return node
        a, b = node.args
        return total(expand(a) * expand(b, -3), -2) if all(dependents([x], [parameters]) for x in (a, b)) else node

    return rewrite(outputs, rule)


def derivatives(output: Node, parameters: Node) -> tuple[Node, Curvature]:
    """The gradient and the Hessian of a scalar by a vector. Raises `NotStaged` where only JAX has a rule."""
    (output,) = with_elementwise_products([output], parameters)
    adjoints, hessian = Adjoints(output, [parameters]), Curvature([output], parameters)
    hessian.add_hessian(adjoints)
    return adjoints.gradient(parameters), hessian
