"""How an expression depends on a variable: cell by cell, as a polynomial, or as a power."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.program import Kind, Node

#: The parts of a polynomial by degree, each homogeneous in the variables. A missing part is zero.
Polynomial = dict[int, Node]


class NoRule(Exception):
    """The expression does not have the form that a rule needs."""


def _merged(cells: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    merged = cells.max(tuple(axes), keepdims=True, initial=-1)
    if ((cells != merged) & (cells >= 0)).any():
        raise NoRule
    return np.asarray(merged)


def _lanes_of(node: Node) -> int:
    """The number of lanes, if `node` is a batch of gathers, each from its own array; else 0."""
    source, index = node.args
    if node.op != P.Take(0) or index.op is not P.add or index.args[1].value is None or not index.shape:
        return 0
    lanes, starts = index.shape[0], index.args[1].value
    laid_out = starts.shape[:1] == (lanes,) and np.array_equal(
        starts.ravel() * lanes, np.arange(lanes) * source.shape[0]
    )
    return lanes if laid_out and isinstance(source.op, P.Reshape) and source.args[0].shape[0] == lanes else 0


def _cells_read(node: Node, args: list[np.ndarray], varies: list[bool]) -> np.ndarray:
    op, first = node.op, args[0]
    if isinstance(op, P.Take) and not varies[0]:
        args = [args[1].reshape(args[1].shape + (1,) * (first.ndim - op.axis - 1))]
    elif isinstance(op, P.Take) and node.args[1].value is not None:
        return np.asarray(first.take(node.args[1].value, op.axis))
    elif isinstance(op, P.Take) and (lanes := _lanes_of(node)):
        own = _merged(first.reshape(lanes, -1), [1]).reshape((lanes,) + (1,) * (node.ndim - 1))
        args = [own, args[1].reshape(args[1].shape + (1,) * (first.ndim - 1))]
    elif op.moves and not isinstance(op, P.Take):
        return np.asarray(op.evaluate(np, *args))
    elif isinstance(op, P.Sum):
        return _merged(first, op.axes).reshape(node.shape)
    elif isinstance(op, P.LastAxis):
        args = [_merged(first, [-1]) if op.keeps_axis else _merged(first, [-1])[..., 0]]
    elif isinstance(op, P.Matmul):
        args = [_merged(first, [-1]), _merged(args[1], [-2])]
    elif isinstance(op, P.Routine):
        shape = op.lanes + (1,) * len(op.shape)
        args = [_merged(arg, range(len(op.lanes), arg.ndim)).reshape(shape) for arg in args]
    elif not isinstance(op, P.Elementwise):
        raise NoRule
    return np.asarray(_merged(np.stack([np.broadcast_to(arg, node.shape) for arg in args]), [0])[0])


def cells_read(summands: Sequence[Node], variable: Node, cells: np.ndarray) -> list[np.ndarray]:
    """For each element of each summand, the one number in `cells` that it reads, or -1.

    `cells` numbers the elements of `variable`, with -1 for those that do not count. Raises `NoRule` if one reads two.
    """
    read = {variable: cells}

    def of(node: Node) -> np.ndarray:
        return read[node] if node in read else np.broadcast_to(-1, node.shape)

    for node in P.dependents(summands, [variable])[1:]:
        read[node] = _cells_read(node, list(map(of, node.args)), [arg in read for arg in node.args])
    return list(map(of, summands))


def by_cell(variable: Node, node: Node) -> Node:
    """The elements of `node` that read each element of `variable`, along a new last axis that is filled up with 0."""
    if variable.size == 1:
        return P.reshape(node, (*variable.shape, node.size))
    owners = cells_read([node], variable, np.arange(variable.size).reshape(variable.shape))[0].ravel()
    order = np.argsort(owners)[np.count_nonzero(owners < 0) :]
    cells = owners[order]
    ranks = np.arange(cells.size) - np.searchsorted(cells, cells)
    table = np.full((variable.size, ranks.max(initial=0) + 1), node.size)
    table[cells, ranks] = order
    return P.take(P.concatenate([P.flatten(node), np.zeros(1)]), table.reshape(*variable.shape, -1))


class Cellwise:
    """Summands of which each element belongs to one element of `variable`: by default, the only one that it reads."""

    def __init__(self, variable: Node, summands: Sequence[Node], owners: Sequence[np.ndarray] = ()) -> None:
        self.variable, self.summands, self._owners = variable, summands, owners
        if variable.size != 1 and not owners:
            self._owners = cells_read(summands, variable, np.arange(variable.size).reshape(variable.shape))

    def gather(self, index: int, values: P.Operand) -> Node:
        """For each cell, the sum of `values`, shaped like that summand. The first gets what is no cell's."""
        summand = self.summands[index]
        spread = P.broadcast(P.cast(values, Kind.REAL), summand.shape)
        if self.variable.size == 1:
            return P.reshape(P.total(spread), self.variable.shape)
        cells = np.maximum(self._owners[index], 0)
        return P.reshape(P.scatter_add(spread, cells, self.variable.size), self.variable.shape)

    def totals(self) -> list[Node]:
        return [self.gather(index, summand) for index, summand in enumerate(self.summands)]

    def total_at(self, value: Node) -> Node:
        return at(reduce(P.add, self.totals()), self.variable, value)


def at(node: Node, variable: Node, value: P.Operand) -> Node:
    return P.substitute([node], {variable: P.broadcast(P.cast(value, variable.kind), variable.shape)})[0]


def _product(a: Polynomial, b: Polynomial, times: Callable[[Node, Node], Node] = P.mul) -> Polynomial:
    result: Polynomial = {}
    for i, left in a.items():
        for j, right in b.items():
            part = P.square(left) if left is right and times is P.mul else times(left, right)
            result[i + j] = result[i + j] + part if i + j in result else part
    return result


def _logarithm(node: Node, known: dict[Node, Polynomial | None]) -> Polynomial | None:
    """The logarithm of a product of constants and exponentials."""
    if node not in known:
        return {0: P.log(node)}
    if node.op is P.exp:
        return known.get(node.args[0])
    if node.op is P.power and node.args[0] not in known and (exponent := known[node.args[1]]):
        return _product(exponent, {0: P.log(node.args[0])})
    if node.op in (P.mul, P.div) and all(logs := [_logarithm(arg, known) for arg in node.args]):
        a, b = (log or {} for log in logs)
        combine = P.add if node.op is P.mul else P.sub
        return {degree: combine(a.get(degree, 0.0), b.get(degree, 0.0)) for degree in a.keys() | b.keys()}
    return None


def _expanded(node: Node, known: dict[Node, Polynomial | None]) -> Polynomial | None:
    op = node.op
    if op is P.log:
        return _logarithm(node.args[0], known)
    args = [parts for arg in node.args if (parts := known.get(arg, {0: arg})) is not None]
    if len(args) < len(node.args):
        return None
    if op is P.mul or op is P.square:
        return _product(args[0], args[-1])
    if isinstance(op, P.Matmul):
        return _product(*args, P.matmul)  # type: ignore[call-arg, arg-type]
    # The arguments that the operation is not linear in.
    held = {P.where: 0, P.div: 1}.get(op) if isinstance(op, P.Elementwise) else None
    held = 1 if isinstance(op, P.Take | P.ScatterAdd) else held
    if not (op.linear or op in (P.add, P.sub, P.neg, P.where, P.div, P.CASTS[Kind.REAL])):
        return None
    if held is not None and node.args[held] in known:
        return None

    def part(degree: int) -> Node:
        pairs = enumerate(zip(node.args, args, strict=True))
        own = [x if i == held else p.get(degree, P.broadcast(P.cast(0, x.kind), x.shape)) for i, (x, p) in pairs]
        return op.rebuild(node, own)

    return {degree: part(degree) for degree in {d for i, parts in enumerate(args) if i != held for d in parts}}


def polynomial(node: Node, variables: Collection[Node], degree: int) -> Polynomial:
    """`node` as a polynomial of at most that degree."""
    known: dict[Node, Polynomial | None] = {}
    for inner in P.dependents([node], variables):
        parts = {1: inner} if inner in variables else _expanded(inner, known)
        fits = parts is not None and max(parts) <= degree
        known[inner] = {d: P.broadcast(part, inner.shape) for d, part in (parts or {}).items()} if fits else None
    if (result := known.get(node, {0: node})) is None:
        raise NoRule
    return result


def exponent_of(node: Node, variable: Node) -> float:
    """The `k` for which each element of `node` is a constant times an element of `variable` to the power `k`."""
    if node is variable:
        return 1.0
    if not P.depends(node, [variable]):
        return 0.0
    op, first = node.op, exponent_of(node.args[0], variable)
    if op in (P.mul, P.div):
        return first + (1 if op is P.mul else -1) * exponent_of(node.args[1], variable)
    if op in (P.sqrt, P.square):
        return first * (2 if op is P.square else 0.5)
    if op is P.power and (power := P.uniform_value(node.args[1])) is not None:
        return first * power
    if op.moves and not isinstance(op, P.Concatenate) and not P.dependents(node.args[1:], [variable]):
        return first
    raise NoRule
