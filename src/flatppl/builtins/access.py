"""`get` and `get0`: fields, rows, elements and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import BASE, builtin
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import (
    Fields,
    Items,
    Record,
    Table,
    Tensor,
    Text,
    Tuple,
    Value,
    checked_shape,
    element,
    elements,
    known_integer,
    length_of,
    names_from,
    numbers,
    vector_of,
)
from flatppl.values.requirements import INDEX_OUT_OF_RANGE, labelled


@dataclass(frozen=True)
class Selector(Value):
    name: str

    def describe(self) -> str:
        return f"the selector `{self.name}`"


ALL, ONLY = BASE["all"], BASE["only"] = Selector("all"), Selector("only")


@dataclass(eq=False)
class Axis(Value):
    """A label of `aggregate`. It learns its length from the first dimension that it indexes."""

    name: str
    position: Node
    length: int | None = None
    takes_nested_arrays = True

    def describe(self) -> str:
        return f"the axis `.{self.name}`"

    def index(self, x: Node, axis: int) -> Node:
        if self.length not in (None, x.shape[axis]):
            raise CompilationError(f"{self.describe()} indexes dimensions of lengths {self.length} and {x.shape[axis]}")
        self.length = x.shape[axis]
        return P.take(x, self.position, axis)


def _gather(x: Node, index: Node, axis: int, origin: int) -> Node:
    last = x.shape[axis] - 1 + origin
    inside = P.at_least(index, origin) & P.at_least(last, index)
    if index.value is not None and not np.all(inside.value):
        at = np.flatnonzero(~np.broadcast_to(inside.value, index.shape))[0]
        row = f" (entry {at + 1} of the indices)" if index.shape else ""
        raise CompilationError(
            f"the index {index.value.flat[at]}{row} is out of range: indices here run from {origin} to {last}"
        )
    if not x.shape[axis] and index.size:
        raise CompilationError("an empty array has no element to select")
    checked_shape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])
    found, inside = P.take(x, index - origin, axis), labelled(inside, INDEX_OUT_OF_RANGE)
    return P.valid_if(P.reshape(inside, inside.shape + (1,) * (x.ndim - axis - 1) * bool(inside.shape)), found)


def _index_array(array: Tensor, selectors: Sequence[Value], origin: int) -> Tensor:
    node, axis = array.node, 0
    if len(selectors) > node.ndim:
        raise CompilationError(
            f"{array.describe()} cannot take {len(selectors)} {'index' if len(selectors) == 1 else 'indices'}"
        )
    levels = list(array.levels)
    level_of = [level for level, rank in enumerate(levels) for _ in range(rank)]
    for level, selector in zip(level_of, selectors, strict=False):
        rank = node.ndim
        if isinstance(selector, Axis):
            if len(levels) > 1 and not selector.takes_nested_arrays:
                raise CompilationError("a metric sum cannot index nested arrays; `rowstack` makes a matrix")
            node = selector.index(node, axis)
        elif selector is ONLY:
            if node.shape[axis] != 1:
                raise CompilationError(
                    f"`!` selects from an axis of length 1, but this one has length {node.shape[axis]}"
                )
            node = P.take(node, 0, axis)
        elif selector is not ALL:
            wanted = 1 if isinstance(selector, Tensor) and selector.levels else 0
            node = _gather(node, P.cast(numbers(selector, "an index", wanted, Kind.INT), Kind.INT), axis, origin)
        levels[level] -= rank - node.ndim
        axis += rank == node.ndim
    return Tensor(node, tuple(rank for rank in levels if rank), array.transposed and bool(node.shape))


def _get(container: Value, selectors: Sequence[Value], origin: int) -> Value:
    for position, selector in enumerate(selectors):
        if isinstance(container, Tensor):
            return _index_array(container, selectors[position:], origin)
        container = _select(container, selector, origin)
    return container


def _select(container: Value, selector: Value, origin: int) -> Value:
    if isinstance(container, Fields) and isinstance(selector, Text):
        return container[selector.text]
    if isinstance(container, Fields) and isinstance(selector, Items):
        return type(container)({name: container[name] for name in names_from(selector, "the selected names")})
    if isinstance(container, Table):
        keeps_rows = selector is ALL or (isinstance(selector, Tensor) and bool(selector.levels))
        columns = {name: _get(column, [selector], origin) for name, column in container.fields.items()}
        return Table(columns) if keeps_rows else Record(columns)
    if isinstance(container, Items) and selector is ALL:
        return container
    if isinstance(container, Items) and isinstance(selector, Tensor) and selector.levels:
        return vector_of([_select(container, index, origin) for index in elements(selector)])
    if isinstance(container, Tuple | Items):
        index = origin if selector is ONLY and length_of(container) == 1 else known_integer(selector, "this index")
        if not 0 <= index - origin < len(container.items):
            raise CompilationError(f"the index {index} is out of range for {len(container.items)} components")
        return container.items[index - origin]
    raise CompilationError(f"{container.describe()} cannot be indexed by {selector.describe()}")


@builtin
def get(container: Value, selector: Value, /, *more: Value) -> Value:
    return _get(container, [selector, *more], 1)


@builtin
def get0(container: Value, selector: Value, /, *more: Value) -> Value:
    return _get(container, [selector, *more], 0)


def component(container: Value, index: int, count: int) -> Value:
    """One of the `count` parts that a statement such as `a, b = value` takes a value apart into."""
    parts = list(container.fields.values()) if isinstance(container, Record) else None
    parts = list(container.items) if isinstance(container, Tuple) else parts
    if (length := length_of(container) if parts is None else len(parts)) != count:
        raise CompilationError(f"{count} names cannot take apart a value with {length} components")
    return element(container, index) if parts is None else parts[index]
