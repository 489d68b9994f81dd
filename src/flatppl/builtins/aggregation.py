"""Index notation: `aggregate` and `metricsum`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flatppl import program as P
from flatppl.builtins.access import Axis
from flatppl.builtins.reductions import REDUCTIONS
from flatppl.builtins.registry import BASE
from flatppl.errors import CompilationError, quoted
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.data import Value, checked_shape, numbers, tensor


def _factors(node: Node) -> list[Node]:
    factors: list[Node] = []
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op is P.mul and len(factors) + len(pending) < 32:
            pending.extend(node.args)
        else:
            factors.append(node)
    return factors


def evaluate_over_axes(name: str, axes: Sequence[Axis], kept: int, body: Value) -> Node:
    """The reduction `name` of `body` over all but the first `kept` axes."""
    cell = numbers(body, "the body of an aggregation", 0, REDUCTIONS[name].kind)
    cells = Cells(tuple(axis.length or 0 for axis in axes))
    for index, axis in enumerate(axes):
        cells.spread_along(index, axis.position, P.constant(np.arange(axis.length or 0)))
    reduced, factors = range(kept, len(axes)), _factors(cell) if name == "sum" else [cell]
    checked_shape(cells.shape[:kept])
    for factor in factors:
        read = set(P.dependents([factor], [axis.position for axis in axes]))
        checked_shape(tuple(axis.length or 0 for axis in axes if axis.position in read))
    if name == "sum" and axes:  # as a contraction, so that a matrix product never forms the whole grid
        return P.contract(cells.lift_nodes(factors), reduced)
    return REDUCTIONS[name].over(cells.lift_nodes([cell])[0], reduced)


def aggregate(reduction: Value, names: Sequence[str], kept: int, body: Callable[[Sequence[Value]], Value]) -> Value:
    """`names` are the axes, with the `kept` output axes first."""
    name = next((name for name in REDUCTIONS if BASE[name] is reduction), None)
    if name is None:
        raise CompilationError(f"the reduction of `aggregate` must be one of {quoted(REDUCTIONS)}")
    axes = [Axis(label, P.variable(f".{label}", (), Kind.INT)) for label in names]
    return tensor(evaluate_over_axes(name, axes, kept, body(axes)))


class _MarkedAxis(Axis):
    """An axis of `metricsum` as one occurrence writes it. A lower one reads arrays through the inverse metric."""

    takes_nested_arrays = False

    def __init__(self, axis: Axis, size: int, lowering: Node | None) -> None:
        super().__init__(axis.name, axis.position, size)
        self.lowering = lowering

    def index(self, x: Node, axis: int) -> Node:
        if self.lowering is not None and x.shape[axis] == self.length:
            x = P.move_axis(P.matmul(P.move_axis(x, axis, -1), self.lowering), -1, axis)
        return super().index(x, axis)


def metricsum(metric: Value, labels: Sequence[str], kept: int, body: Callable[[Sequence[Value]], Value]) -> Value:
    """`labels` are the axes with their markers, with the `kept` output axes first."""
    g = numbers(metric, "the metric", 2)
    size = g.shape[0]
    if g.shape != (size, size) or (g.value is not None and not np.allclose(g.value, g.value.T, rtol=1e-9, atol=1e-12)):
        raise CompilationError("the metric must be a symmetric matrix")
    inverse = P.solve(g, P.constant(np.eye(size)))
    axes = {label[:-1]: Axis(label[:-1], P.variable(f".{label[:-1]}", (), Kind.INT), size) for label in labels}
    marked = [_MarkedAxis(axes[label[:-1]], size, inverse if label[-1] == "_" else None) for label in labels]
    result = evaluate_over_axes("sum", list(axes.values()), kept, body(marked))
    for axis, label in enumerate(labels[:kept]):
        if label[-1] == "_":
            result = P.move_axis(P.matmul(P.move_axis(result, axis, -1), g), -1, axis)
    return tensor(result)
