"""Scalars, arrays, records, tables and tuples. Their numbers are nodes of the array program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from flatppl import limits
from flatppl import program as P
from flatppl.errors import CompilationError, Unknown, quoted, suggestion
from flatppl.program import Kind, Node, Shape

KIND_NAMES = {Kind.BOOL: "boolean", Kind.INT: "integer", Kind.REAL: "real", Kind.COMPLEX: "complex"}


class Value:
    """Anything that a name can be bound to."""

    def describe(self) -> str:
        """What it is, for a message: "a vector of 3 reals"."""
        return f"a {type(self).__name__.lower()}"


V = TypeVar("V", bound=Value)


@dataclass(frozen=True, eq=False)
class Tensor(Value):
    """A scalar or an array. `levels` has the rank of each level of nesting: (2,) is a matrix, (1, 1) is not."""

    node: Node
    levels: tuple[int, ...]
    transposed: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _known_tensor, (type(self), known(self.node, "a pickled value"), self.levels, self.transposed)

    @property
    def outer_shape(self) -> Shape:
        return self.node.shape[: self.levels[0]] if self.levels else ()

    def describe(self) -> str:
        kind = KIND_NAMES[self.node.kind]
        if not self.levels:
            return f"{'an' if kind == 'integer' else 'a'} {kind} scalar"
        words, shape = [], self.node.shape
        for rank in self.levels:
            noun = {1: "vector", 2: "matrix"}.get(rank, "array")
            size = " x ".join(map(str, shape[:rank]))
            words.append(f"{'transposed ' * self.transposed}{noun}[{size}]")
            shape = shape[rank:]
        return f"{'an' if words[0][0] == 'a' else 'a'} {' of '.join(words)} of {kind}s".replace("complexs", "complexes")


def _known_tensor(kind: type[Tensor], content: Any, levels: tuple[int, ...], transposed: bool) -> Tensor:
    return kind(P.constant(content), levels, transposed)


@dataclass(frozen=True, eq=False)
class Text(Value):
    text: str

    def describe(self) -> str:
        return "a string"


@dataclass(frozen=True, eq=False)
class Items(Value):
    """A vector that is not one array: of strings, or of arrays of different shapes."""

    items: tuple[Value, ...]

    def describe(self) -> str:
        return "a vector of strings" if all(isinstance(item, Text) for item in self.items) else "a ragged vector"


@dataclass(frozen=True, eq=False)
class Fields(Value):
    fields: Mapping[str, Value]

    def describe(self) -> str:
        return f"a {type(self).__name__.lower()} with {quoted(self.fields)}"

    def __getitem__(self, name: str) -> Value:
        if name not in self.fields:
            raise CompilationError(f"`{name}` is not in {self.describe()}{suggestion(name, self.fields)}")
        return self.fields[name]


class Record(Fields):
    pass


class Table(Fields):
    """Each field is a column: a vector or a table."""

    @property
    def rows(self) -> int:
        return length_of(next(iter(self.fields.values())))


@dataclass(frozen=True, eq=False)
class Tuple(Value):
    items: tuple[Value, ...]


def tensor(x: P.Operand) -> Tensor:
    """A scalar, or an array without nesting."""
    node = P.constant(x)
    return Tensor(node, (node.ndim,) if node.shape else ())


def is_data(value: Value) -> bool:
    return isinstance(value, Tensor | Fields | Text | Items)


def has_items(value: Value) -> bool:
    """Whether it is a vector, or a table with a column, that is not one array."""
    return isinstance(value, Items) or (isinstance(value, Table) and any(map(has_items, value.fields.values())))


def expect[V: Value](value: Value, kind: type[V], what: str, noun: str | None = None) -> V:
    if not isinstance(value, kind):
        raise CompilationError(f"{what} must be {noun or 'a ' + kind.__name__.lower()}, not {value.describe()}")
    return value


def numbers(value: Value, what: str, rank: int | None = None, kind: Kind = Kind.COMPLEX) -> Node:
    """The node of a scalar or an unnested array of the given rank, whose elements are at most of `kind`."""
    if (
        isinstance(value, Tensor)
        and value.node.kind <= kind
        and (rank is None or value.levels == ((rank,) if rank else ()))
    ):
        return value.node
    noun = {0: "scalar", 1: "vector", 2: "matrix"}.get(-1 if rank is None else rank, "array")
    wanted = noun if kind == Kind.COMPLEX else f"{KIND_NAMES[kind]} {noun}"
    hint = ""
    if isinstance(value, Tensor) and rank == 0 and value.levels:
        hint = "; for each element use a dot, as in `f.(v)` or `v .+ 1`"
    elif isinstance(value, Tensor) and rank == 2 and value.levels == (1, 1):
        hint = "; `rowstack` makes a matrix of it"
    raise CompilationError(
        f"{what} must be {'an' if wanted[0] in 'ia' else 'a'} {wanted}, not {value.describe()}{hint}"
    )


def known(node: Node, what: str) -> Any:
    """The content of a node that has to be fixed before the program runs."""
    if node.value is None:
        names = dict.fromkeys(getattr(source.op, "name", "") for source in P.variables([node]))
        raise Unknown(f"{what} must be known in advance, but it depends on {quoted(names)}")
    return node.value


def known_integer(value: Value, what: str) -> int:
    return int(known(numbers(value, what, 0, Kind.INT), what))


def checked_shape(shape: Shape) -> Shape:
    if len(shape) > limits.ARRAY_AXES:
        raise CompilationError(f"an array with {len(shape):,} axes is past the limit of {limits.ARRAY_AXES}")
    if math.prod(length or 1 for length in shape) > limits.ARRAY_ELEMENTS:
        raise CompilationError(
            f"an array of shape {list(shape)} is past the limit of {limits.ARRAY_ELEMENTS:,} elements"
        )
    return shape


def shape_from(size: Value, what: str = "a size") -> Shape:
    """The shape that a `size` argument means: an integer, or a vector of them."""
    node = numbers(size, what, 1 if isinstance(size, Tensor) and size.levels else 0, Kind.INT)
    shape = tuple(int(length) for length in np.atleast_1d(known(node, what))[: 2 * limits.ARRAY_AXES])
    if not shape or min(shape) < 0:
        raise CompilationError(f"{what} cannot be {list(shape)}")
    return checked_shape(shape)


def length_of(value: Value) -> int:
    """The length of a vector, or the rows of a table."""
    if isinstance(value, Table):
        return value.rows
    if isinstance(value, Items):
        return len(value.items)
    if isinstance(value, Tensor) and value.levels[:1] == (1,):
        return value.node.shape[0]
    raise CompilationError(f"expected a vector or a table, not {value.describe()}")


def tensors(value: Value) -> Iterator[Tensor]:
    """The scalars and arrays inside a value, depth first."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Fields | Tuple | Items):
        for item in value.fields.values() if isinstance(value, Fields) else value.items:
            yield from tensors(item)


def nodes_of(value: Value) -> list[Node]:
    return [leaf.node for leaf in tensors(value)]


def map_tensors(function: Callable[[Tensor], Value], value: Value, fields: type[Fields] | None = None) -> Value:
    """`value` with each tensor replaced. With `fields`, records and tables become that type."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Fields):
        return (fields or type(value))(
            {name: map_tensors(function, item, fields) for name, item in value.fields.items()}
        )
    if isinstance(value, Tuple | Items):
        return type(value)(tuple(map_tensors(function, item, fields) for item in value.items))
    return value


def with_nodes(value: Value, nodes: Iterable[Node]) -> Value:
    supply = iter(nodes)
    return map_tensors(lambda leaf: replace(leaf, node=next(supply)), value)


def stand_in(value: Value, name: str) -> Value:
    """A value of the same type whose numbers are new variables."""
    return with_nodes(value, [P.variable(name, node.shape, node.kind) for node in nodes_of(value)])


def stacked(cell: Value, nodes: Iterable[Node], rank: int = 1) -> Value:
    """An array or table of cells like `cell`, whose numbers are `nodes` with `rank` more axes in front."""
    if isinstance(cell, Tuple):
        supply = iter(nodes)
        return Tuple(tuple(stacked(item, supply, rank) for item in cell.items))
    if not isinstance(cell, Tensor | Record):
        raise CompilationError(f"{cell.describe()} cannot be an element of an array")
    if isinstance(cell, Record) and rank > 1:
        raise CompilationError("records can only be collected along one axis, as a table")
    supply = iter(nodes)
    return map_tensors(lambda leaf: Tensor(next(supply), (rank, *leaf.levels)), cell, Table)


def element(sequence: Value, index: P.Operand) -> Value:
    """The element of a vector, or the row of a table, at a zero-based position."""
    if isinstance(sequence, Items):
        return sequence.items[int(known(P.constant(index), "an index into a ragged vector"))]
    if isinstance(sequence, Table):
        return Record({name: element(column, index) for name, column in sequence.fields.items()})
    return map_tensors(lambda leaf: Tensor(P.take(leaf.node, index), leaf.levels[1:]), sequence, Record)


def elements(sequence: Value) -> list[Value]:
    return [element(sequence, index) for index in range(length_of(sequence))]


def select_rows(sequence: Value, index: P.Operand) -> Value:
    """The elements or rows at a vector of zero-based positions."""
    if isinstance(sequence, Items):
        return Items(tuple(sequence.items[at] for at in known(P.constant(index), "an index into a ragged vector")))
    if isinstance(sequence, Table):
        return Table({name: select_rows(column, index) for name, column in sequence.fields.items()})
    return map_tensors(lambda leaf: replace(leaf, node=P.take(leaf.node, index)), sequence)


def vector_of(items: Sequence[Value]) -> Value:
    if all(isinstance(item, Text) for item in items):
        return Items(tuple(items))
    for item in items:
        if isinstance(item, Text):
            raise CompilationError("a vector cannot mix strings and numbers")
        if not isinstance(item, Tensor | Items):
            hint = "; use a table" if isinstance(item, Record) else ""
            raise CompilationError(f"a vector of numbers cannot hold {item.describe()}{hint}")
    arrays = [item for item in items if isinstance(item, Tensor)]
    if len({len(item.levels) == 0 for item in arrays}) > 1:
        raise CompilationError("a vector cannot mix scalars and arrays")
    if len(arrays) < len(items) or len({(item.node.shape, item.levels) for item in arrays}) > 1:
        return Items(tuple(items))
    checked_shape((len(arrays), *arrays[0].node.shape))
    return Tensor(P.stack([item.node for item in arrays]), (1, *arrays[0].levels))


def merged_fields[V: Value](parts: Iterable[Mapping[str, V]]) -> dict[str, V]:
    merged: dict[str, V] = {}
    for part in parts:
        if repeated := [name for name in part if name in merged]:
            raise CompilationError(f"the field {quoted(sorted(repeated))} occurs twice")
        merged.update(part)
    return merged


def concatenated(parts: Sequence[Value]) -> Value:
    """The language's `cat`."""
    if all(isinstance(part, Record) for part in parts):
        return Record(merged_fields(part.fields for part in parts if isinstance(part, Record)))
    arrays = [part for part in parts if isinstance(part, Tensor)]
    if len(arrays) == len(parts):
        if not any(part.levels for part in arrays):
            return vector_of(parts)
        if len({(part.levels, part.node.shape[1:]) for part in arrays}) == 1 and arrays[0].levels[0] == 1:
            checked_shape((sum(part.node.size for part in arrays),))
            return Tensor(P.concatenate([part.node for part in arrays]), arrays[0].levels)
    if all(isinstance(part, Text) for part in parts):
        return vector_of(parts)
    if all(isinstance(part, Items) or (isinstance(part, Tensor) and part.levels[:2] == (1, 1)) for part in parts):
        return vector_of([item for part in parts for item in elements(part)])
    given = ", ".join(dict.fromkeys(part.describe() for part in parts))
    raise CompilationError(f"only all scalars, all vectors or all records can be joined, not {given}")


def names_from(value: Value, what: str) -> list[str]:
    """The strings of a vector of distinct names."""
    items = expect(value, Items, what, "a vector of strings").items
    names = [expect(item, Text, what, "a vector of strings").text for item in items]
    if len(set(names)) < len(names):
        raise CompilationError(f"{what} must be distinct")
    return names


def same_fields(given: Iterable[str], wanted: Iterable[str], what: str) -> None:
    given, wanted = list(given), list(wanted)
    if set(given) != set(wanted):
        raise CompilationError(f"{what} must have the fields {quoted(wanted)}, but has {quoted(given)}")


def relabelled(value: Value, names: Sequence[str]) -> Fields:
    """A scalar, the elements of a vector, or the fields of a record or table, under `names` in order."""
    if isinstance(value, Fields):
        parts = list(value.fields.values())
    elif isinstance(value, Tensor) and value.levels and length_of(value) != len(names):
        parts = []
    else:
        parts = [value] if isinstance(value, Tensor) and not value.levels else elements(value)
    if len(parts) != len(names):
        raise CompilationError(f"{len(names)} names cannot label {value.describe()}")
    return (Table if isinstance(value, Table) else Record)(dict(zip(names, parts, strict=True)))
