"""Finds the sums over many rows in a program, and fuses those of one pass into a single loop.

The loop reads each row once and keeps no array of the full length. It runs in cache-sized chunks in
NumPy, or as one XLA kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flatppl import program as P
from flatppl.program import Kind, Node, Shape

#: A smaller sum stays in the cache as it is.
_FEWEST_ELEMENTS = 2**15
_FEWEST_ROWS = 256


def _summed_rows(node: Node) -> dict[int, int] | None:
    """For a sum over a long axis: which arguments have that axis, and where."""
    op, axes = node.op, None
    if isinstance(op, P.Sum):
        axes = {0: max(op.axes, key=node.args[0].shape.__getitem__)}
    elif isinstance(op, P.Matmul):
        axes = {0: node.args[0].ndim - 1, 1: node.args[1].ndim - 2}
    elif isinstance(op, P.Gram):
        axes = {index: arg.ndim - 1 for index, arg in enumerate(node.args)}
    if axes is None or node.kind != Kind.REAL or node.args[0].shape[axes[0]] < max(_FEWEST_ROWS, node.size // 8):
        return None
    return axes if max(arg.size for arg in node.args) >= _FEWEST_ELEMENTS else None


def _row_arguments(node: Node, axis: int) -> dict[int, int] | None:
    """If each row of `node` along `axis` needs only that row of its arguments: which have rows, and where."""
    op, args, length = node.op, node.args, node.shape[axis]
    if isinstance(op, P.Elementwise | P.Broadcast):
        places = {index: axis - node.ndim + arg.ndim for index, arg in enumerate(args)}
        return {index: at for index, at in places.items() if at >= 0 and args[index].shape[at] == length}
    if isinstance(op, P.Reshape):
        before = math.prod(node.shape[:axis])
        found = [at for at, n in enumerate(args[0].shape) if n == length and math.prod(args[0].shape[:at]) == before]
        return {0: found[0]} if found else None
    if isinstance(op, P.Transpose):
        return {0: op.order[axis]}
    if isinstance(op, P.Concatenate) and op.axis != axis:
        return dict.fromkeys(range(len(args)), axis)
    if isinstance(op, P.Sum):
        return {0: P.without(tuple(range(args[0].ndim)), op.axes)[axis]}
    if isinstance(op, P.Take):
        if op.axis <= axis < op.axis + args[1].ndim:
            return {1: axis - op.axis}
        return {0: axis if axis < op.axis else axis + 1 - args[1].ndim}
    if isinstance(op, P.Matmul) and axis >= node.ndim - 2:
        index = axis - node.ndim + 2
        return {index: args[index].ndim - 2 + index}
    return None


Row = tuple[Node, int]


@dataclass(eq=False)
class Pass:
    """Sums over the same rows, none of which needs another."""

    length: int
    sums: list[Node]
    #: Each row-wise node with its row axis, and which of its arguments have rows.
    stages: dict[Row, dict[int, int]]
    #: The arrays that are cut into chunks, and the values that all chunks share.
    columns: list[Row]
    shared: list[Node]

    @classmethod
    def of(cls, length: int, sums: list[Node]) -> Pass:
        stages: dict[Row, dict[int, int]] = {}
        columns: dict[Row, None] = {}
        shared: dict[Node, None] = {}
        pending = [(node, _summed_rows(node) or {}) for node in sums]
        while pending:
            node, rows = pending.pop()
            for index, arg in enumerate(node.args):
                row = (arg, rows.get(index, -1))
                if index not in rows:
                    shared[arg] = None
                elif row not in stages and row not in columns:
                    if (inner := _row_arguments(*row) if arg.args else None) is None:
                        columns[row] = None
                    else:
                        stages[row] = inner
                        pending.append((arg, inner))
        return cls(length, sums, stages, list(columns), [node for node in shared if node.value is None])

    def body(self, rows: int) -> P.Body:
        """The sums over `rows` rows, as a program of the columns' chunks and the shared values."""

        def shortened(shape: Shape, axis: int) -> Shape:
            return (*shape[:axis], rows, *shape[axis + 1 :])

        new = {(x, axis): P.variable("rows", shortened(x.shape, axis), x.kind) for x, axis in self.columns}
        shared = {x: P.variable("shared", x.shape, x.kind) for x in self.shared}
        inputs = (*new.values(), *shared.values())

        def arguments(node: Node, axes: dict[int, int]) -> list[Node]:
            return [new[arg, axes[i]] if i in axes else shared.get(arg, arg) for i, arg in enumerate(node.args)]

        for (node, axis), axes in sorted(self.stages.items(), key=lambda item: item[0][0].serial):
            args, shape = arguments(node, axes), shortened(node.shape, axis)
            if isinstance(node.op, P.Reshape | P.Broadcast):
                new[node, axis] = (P.reshape if isinstance(node.op, P.Reshape) else P.broadcast)(args[0], shape)
            else:
                new[node, axis] = node.op.rebuild(node, args)
        return P.Body(
            inputs, tuple(node.op.rebuild(node, arguments(node, _summed_rows(node) or {})) for node in self.sums)
        )

    def chunk(self, arrays: Sequence[Any], start: int, stop: int) -> list[Any]:
        return [
            array[(*[slice(None)] * axis, slice(start, stop))]
            for array, (_, axis) in zip(arrays, self.columns, strict=True)
        ]

    @property
    def widest_row(self) -> int:
        return max(node.size for node, _ in (*self.stages, *self.columns)) // self.length

    @property
    def is_elementwise(self) -> bool:
        """Whether it has no matrix product, at which BLAS beats XLA."""
        return not any(isinstance(node.op, P.Matmul | P.Gram) for node in (*self.sums, *(x for x, _ in self.stages)))


def passes_of(outputs: Sequence[Node]) -> list[Pass]:
    """The passes over long axes, each after those whose results it needs."""
    level: dict[Node, int] = {}
    groups: dict[tuple[int, int], list[Node]] = {}
    for node in P.ancestors(outputs):
        level[node] = max([level[arg] for arg in node.args], default=0)
        if (axes := _summed_rows(node)) is not None:
            groups.setdefault((level[node], node.args[0].shape[axes[0]]), []).append(node)
            level[node] += 1
    return [Pass.of(length, groups[at, length]) for at, length in sorted(groups)]
