"""Broadcasting: an expression is built once, for one cell, and then lifted over all cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.program import Node, Shape
from flatppl.values.data import Record, Table, Tensor, Tuple, Value, checked_shape, map_tensors, nodes_of, stacked


@dataclass
class Cells:
    """A grid of cells, and the arrays whose elements the variables of one cell stand for."""

    shape: Shape
    #: For each axis, from a variable to the stack of its values along that axis.
    _lanes: list[dict[Node, Node]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._lanes = [dict(lanes) for lanes in self._lanes] or [{} for _ in self.shape]

    def copy(self) -> Cells:
        return Cells(self.shape, self._lanes)

    def enter_node(self, array: Node) -> Node:
        """One cell of an array whose leading axes are those of the grid, or have length 1."""
        rank = len(self.shape)
        spanned = [axis for axis in range(rank) if array.shape[axis] != 1]
        node = P.reshape(array, (*(array.shape[axis] for axis in spanned), *array.shape[rank:]))
        declared = P.value_range(node, declared=True) if node.value is None else ()
        for axis in spanned:
            cell = P.variable("an element of a broadcast", node.shape[1:], node.kind, *declared)
            self._lanes[axis][cell] = node
            node = cell
        return node

    def enter(self, collection: Value) -> Value:
        """One element of an array, or one row of a table."""

        def cell(leaf: Tensor) -> Tensor:
            left = leaf.levels[0] - len(self.shape)
            levels = leaf.levels[1:] if left <= 0 else (left, *leaf.levels[1:])
            node = self.enter_node(leaf.node)
            return Tensor(node, levels if sum(levels) == node.ndim else (node.ndim,) if node.shape else ())

        return map_tensors(cell, collection, Record)

    def spread(self, cell: Node, array: Node) -> None:
        """Declares that the variable `cell` stands for the elements of `array`, which spans the whole grid."""
        for axis in range(len(self.shape)):
            inner = cell if axis == len(self.shape) - 1 else P.variable("cells", array.shape[1:], array.kind)
            self._lanes[axis][inner] = array
            array = inner

    def spread_along(self, axis: int, cell: Node, array: Node) -> None:
        """Declares that the variable `cell` runs through `array` along one axis of the grid."""
        self._lanes[axis][cell] = array

    def subset(self, positions: Sequence[int]) -> Cells:
        """Some cells of a grid with one axis."""
        (lanes,) = self._lanes
        return Cells(
            (len(positions),), [{cell: P.take(array, np.array(positions, int)) for cell, array in lanes.items()}]
        )

    @property
    def variables(self) -> list[Node]:
        """Those that differ from cell to cell."""
        return [cell for lanes in self._lanes for cell in lanes]

    def lift_nodes(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions of one cell, for all cells."""
        lifted = list(nodes)
        for size, lanes in zip(reversed(self.shape), reversed(self._lanes), strict=True):
            lifted = P.vectorize(lifted, lanes, size)
        return lifted

    def lift(self, cell: Value) -> Value:
        for node in nodes_of(cell):
            checked_shape(self.shape + node.shape)
        return stacked(cell, self.lift_nodes(nodes_of(cell)), len(self.shape))


def is_collection(value: Value) -> bool:
    return isinstance(value, Table) or (isinstance(value, Tensor) and bool(value.levels))


def _unwrapped(operand: Value, rank: int) -> Value:
    """`[[v]]` holds `v` constant against a matrix: its wrappers count as axes of length 1."""
    if isinstance(operand, Tensor) and operand.levels[:rank] == operand.node.shape[:rank] == (1,) * rank:
        return Tensor(operand.node, (rank, *operand.levels[rank:]))
    return operand


def broadcast_cells(operands: Sequence[Value]) -> tuple[Cells | None, list[Value]]:
    """The grid of a broadcast and its operands in one cell. There is no grid if no operand is a collection."""
    rank = max((x.levels[0] for x in operands if isinstance(x, Tensor) and x.levels), default=1)
    operands, shapes = [_unwrapped(operand, rank) for operand in operands], []
    for operand in operands:
        if isinstance(operand, Record | Tuple):
            raise CompilationError(f"{operand.describe()} cannot be an operand of a broadcast")
        if is_collection(operand):
            shapes.append(operand.outer_shape if isinstance(operand, Tensor) else (getattr(operand, "rows", 0),))
    if not shapes:
        return None, list(operands)
    lengths = [set(along) - {1} for along in zip(*shapes, strict=False)]
    if len({len(shape) for shape in shapes}) > 1 or any(len(along) > 1 for along in lengths):
        given = " and ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise CompilationError(
            f"the shapes {given} do not broadcast: they need the same number of axes, with lengths equal or 1"
        )
    cells = Cells(checked_shape(tuple(min(along, default=1) for along in lengths)))
    return cells, [cells.enter(operand) if is_collection(operand) else operand for operand in operands]
