"""Records, tables and tuples, and the functions that take values of any type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from flatppl import program as P
from flatppl.builtins.registry import Boolean, builtin
from flatppl.errors import CompilationError
from flatppl.measures.base import Measure
from flatppl.measures.maps import Relabelled
from flatppl.measures.sums import Choice
from flatppl.values.data import (
    Fields,
    Items,
    Record,
    Table,
    Tensor,
    Tuple,
    Value,
    expect,
    is_data,
    length_of,
    names_from,
    nodes_of,
    relabelled,
    with_nodes,
)
from flatppl.values.functions import Function
from flatppl.values.sets import Set, relabelled_set, type_of


def _fields(name: str, converted: Sequence[Value], fields: dict[str, Value]) -> dict[str, Value]:
    if not converted:
        return fields
    if fields or len(converted) > 1:
        raise CompilationError(f"`{name}` takes named fields, or one value to convert")
    return dict(expect(converted[0], Fields, f"the argument of `{name}`", "a record or a table").fields)


@builtin
def record(*converted: Value, **fields: Value) -> Value:
    for name, value in fields.items():
        if not is_data(value):
            raise CompilationError(f"the field `{name}` cannot hold {value.describe()}")
    return Record(_fields("record", converted, fields))


@builtin
def table(*converted: Value, **columns: Value) -> Value:
    columns = _fields("table", converted, columns)
    for name, column in columns.items():
        if not (isinstance(column, Table | Items) or (isinstance(column, Tensor) and column.levels[:1] == (1,))):
            raise CompilationError(f"the column `{name}` must be a vector or a table, not {column.describe()}")
    lengths = {name: length_of(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise CompilationError(
            "the columns differ in length: " + ", ".join(f"`{name}` has {n}" for name, n in lengths.items())
        )
    return Table(columns)


@builtin
def tuple_(*items: Value) -> Value:
    if len(items) < 2:
        raise CompilationError("a tuple has at least two components")
    return Tuple(items)


@builtin
def identity(x: Value) -> Value:
    return x


@builtin
def fixed(x: Value, /) -> Value:
    return x


@builtin
def checked(value: Value, condition: bool) -> Value:
    if not condition:
        raise CompilationError("the condition of `checked` is false")
    return value


@builtin
def ifelse(cond: Boolean, a: Value, b: Value) -> Value:
    if isinstance(a, Tuple) and isinstance(b, Tuple) and len(a.items) == len(b.items):
        return Tuple(tuple(ifelse(cond, *pair) for pair in zip(a.items, b.items, strict=True)))
    if isinstance(a, Tensor | Fields):
        widest = type_of(a).map_boxes(lambda box: replace(box, kind=P.Kind.COMPLEX))
        pairs = zip(nodes_of(a), nodes_of(widest.conform(b, "the second branch of `ifelse`")), strict=True)
        return with_nodes(a, [P.where(cond, *pair) for pair in pairs])
    if cond.value is not None:
        return a if cond.value else b
    if isinstance(a, Measure) and isinstance(b, Measure):
        return Choice(cond, a, b)
    if isinstance(a, Function) and isinstance(b, Function) and a.inputs == b.inputs:
        return replace(a.then(identity), run=lambda bound: ifelse(cond, a.run(bound), b.run(bound)))
    raise CompilationError(f"`ifelse` cannot choose between {a.describe()} and {b.describe()} at run time")


@builtin
def relabel(x: Value, names: Value) -> Value:
    labels = names_from(names, "`names` of `relabel`")
    if isinstance(x, Function):
        return x.then(lambda result: relabel(result, names))
    if isinstance(x, Measure):
        return Relabelled(x, tuple(labels))
    return relabelled_set(x, labels) if isinstance(x, Set) else relabelled(x, labels)
