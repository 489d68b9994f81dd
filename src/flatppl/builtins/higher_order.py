"""Operations that apply a function: broadcasts, folds, scans, filters and composition."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import builtin
from flatppl.errors import CompilationError, Unknown
from flatppl.measures.base import Measure
from flatppl.measures.maps import Annotated
from flatppl.measures.products import Product
from flatppl.program import Kind
from flatppl.values.cells import Cells, broadcast_cells, is_collection
from flatppl.values.data import (
    Fields,
    Items,
    Record,
    Table,
    Tensor,
    Value,
    element,
    elements,
    known,
    length_of,
    map_tensors,
    nodes_of,
    numbers,
    select_rows,
    stacked,
    stand_in,
    vector_of,
    with_nodes,
)
from flatppl.values.functions import Arguments, Callback, Function, Keywords, Operation, operation
from flatppl.values.sets import type_of

_MOST_CELLS_UNROLLED = 10_000


def in_one_cell(
    f: Function, args: Arguments, keywords: Keywords, *others: Value
) -> tuple[Cells | None, Value, list[Value]]:
    """The grid that the operands and `others` span, and `f` of the operands and `others` in one cell."""
    cells, entered = broadcast_cells([*others, *args, *keywords.values()])
    own = entered[len(others) :]
    return (
        cells,
        f.call_mixed(own[: len(args)], dict(zip(keywords, own[len(args) :], strict=True))),
        entered[: len(others)],
    )


def _one_by_one(f: Function, args: Arguments, keywords: Keywords) -> Value | None:
    """A broadcast along one axis, for cells that differ in shape or need their operands' values."""
    operands = [*args, *keywords.values()]
    sequences = [x for x in operands if isinstance(x, Items) or is_collection(x)]
    if any(isinstance(x, Tensor) and x.levels[0] > 1 for x in sequences):
        return None
    lengths = {length_of(x) for x in sequences} - {1}
    if len(lengths) > 1 or not 0 < (count := min(lengths, default=1)) <= _MOST_CELLS_UNROLLED:
        return None
    results = []
    for index in range(count):
        own = [element(x, index % length_of(x)) if any(x is s for s in sequences) else x for x in operands]
        results.append(f.call_mixed(own[: len(args)], dict(zip(keywords, own[len(args) :], strict=True))))
    if isinstance(first := results[0], Record):
        return Table(
            {name: vector_of([row[name] for row in results if isinstance(row, Record)]) for name in first.fields}
        )
    return None if isinstance(first, Measure) else vector_of(results)


@builtin
def broadcast(f: Function, /, *args: Value, **keywords: Value) -> Value:
    try:
        if any(isinstance(operand, Items) for operand in (*args, *keywords.values())):
            raise Unknown("a broadcast over a ragged vector must give values, along one axis")
        cells, result, _ = in_one_cell(f, args, keywords)
    except Unknown:
        if (unrolled := _one_by_one(f, args, keywords)) is None:
            raise
        return unrolled
    if cells is None:
        return result
    return Product(cells, result) if isinstance(result, Measure) else cells.lift(result)


@builtin
def broadcasted(f: Function, /) -> Value:
    return operation(f.name, lambda args, keywords: broadcast(f, *args, **keywords))


def run_scan(step: Callable[[Value, Value], Value], first: Value, xs: Value) -> Value:
    """The states after each element of `xs`."""
    length_of(xs)
    if not isinstance(first, Tensor | Fields) or isinstance(xs, Items):
        raise CompilationError(f"cannot scan over {xs.describe()} with {first.describe()} as the state")
    item = map_tensors(
        lambda x: Tensor(P.variable("an element", x.node.shape[1:], x.node.kind), x.levels[1:]), xs, Record
    )
    widest = type_of(first).map_boxes(lambda box: replace(box, kind=Kind.COMPLEX))
    while True:  # an integer first state, such as 0, may become real
        state = stand_in(first, "the state")
        after = nodes_of(widest.conform(step(state, item), "the result of each step, like the first state,"))
        kinds = [max(old.kind, new.kind) for old, new in zip(nodes_of(first), after, strict=True)]
        if kinds == [node.kind for node in nodes_of(first)]:
            break
        first = with_nodes(first, map(P.cast, nodes_of(first), kinds, strict=True))
    return stacked(
        first,
        P.scan(
            nodes_of(state),
            nodes_of(item),
            list(map(P.cast, after, kinds, strict=True)),
            nodes_of(first),
            nodes_of(xs),
        ),
    )


@builtin
def scan(f: Function, init: Value, xs: Value, /, *extra: Value, **named: Value) -> Value:
    callback = Callback(f, extra, named)
    callback.refuse_if_ambiguous(xs, "scan")
    return run_scan(callback, init, xs)


@builtin
def reduce_(f: Function, xs: Value, /, *extra: Value, **named: Value) -> Value:
    """By halving, since `f` is associative."""
    callback = Callback(f, extra, named)
    if not length_of(xs):
        raise CompilationError("`reduce` needs at least one element")
    if isinstance(xs, Items):
        return functools.reduce(callback, elements(xs))
    widest = type_of(element(xs, 0)).map_boxes(lambda box: replace(box, kind=Kind.COMPLEX))
    while (length := length_of(xs)) > 1:
        cells = Cells((length // 2,))
        left, right = (cells.enter(select_rows(xs, np.arange(start, length - 1 + start, 2))) for start in (0, 1))
        pairs = cells.lift(widest.conform(callback(left, right), "the result of each step, like an element,"))
        odd = select_rows(xs, np.arange(length - length % 2, length))
        xs = with_nodes(xs, [P.concatenate(both) for both in zip(nodes_of(pairs), nodes_of(odd), strict=True)])
    return element(xs, 0)


@builtin
def filter_(pred: Function, data: Value, /, *extra: Value, **named: Value) -> Value:
    callback = Callback(pred, extra, named)
    callback.refuse_if_ambiguous(data, "filter")
    if isinstance(data, Tensor) and data.levels and data.levels[0] > 1:
        rank = data.levels[0]
        data = Tensor(
            P.reshape(data.node, (math.prod(data.outer_shape), *data.node.shape[rank:])), (1, *data.levels[1:])
        )
    cells = Cells((length_of(data),))
    keep = numbers(callback(cells.enter(data)), "the result of the predicate", 0, Kind.BOOL)
    return select_rows(data, np.flatnonzero(known(cells.lift_nodes([keep])[0], "which elements `filter` keeps")))


@builtin
def fchain(first: Function, /, *later: Function) -> Value:
    def deterministic(result: Value) -> Value:
        if isinstance(result, Measure):
            raise CompilationError("`fchain` composes functions; for kernels use `kchain`")
        return result

    def finish(result: Value) -> Value:
        for function in later:
            result = function(deterministic(result))
        return deterministic(result)

    if isinstance(first, Operation):
        return operation(first.name, lambda args, keywords: finish(first.call(args, keywords)))
    return first.then(finish)


@builtin
def bijection(f: Function, f_inv: Function, logvolume: Value) -> Value:
    own = {field.name: getattr(f, field.name) for field in fields(Function)}
    return Annotated(**own, inverse=f_inv, log_volume=logvolume)
