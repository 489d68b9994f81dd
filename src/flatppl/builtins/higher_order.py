"""Operations that apply a function: broadcasts, folds, scans, filters and composition."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import builtin
from flatppl.errors import CompilationError, Unknown
from flatppl.measures.base import Measure
from flatppl.measures.maps import Annotated, vouch
from flatppl.measures.products import Product
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells, broadcast_cells, is_collection
from flatppl.values.data import (
    Fields,
    Items,
    Record,
    Table,
    Tensor,
    Tuple,
    Value,
    element,
    elements,
    has_items,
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
    return cells, call_with(f, entered[len(others) :], keywords), entered[: len(others)]


def call_with(f: Function, operands: Arguments, keywords: Collection[str]) -> Value:
    """`f` of the operands, of which the last ones are the `keywords`."""
    split = len(operands) - len(keywords)
    return f.call_mixed(operands[:split], dict(zip(keywords, operands[split:], strict=True)))


def one_by_one(operands: Arguments) -> list[list[Value]] | None:
    """The operands in each cell of a broadcast along one axis, if it is short enough to write out."""
    sequences = [x for x in operands if isinstance(x, Items) or is_collection(x)]
    if any(isinstance(x, Tensor) and x.levels[0] > 1 for x in sequences):
        return None
    lengths = {length_of(x) for x in sequences} - {1}
    if len(lengths) > 1 or not 0 < (count := min(lengths, default=1)) <= _MOST_CELLS_UNROLLED:
        return None
    return [
        [element(x, index % length_of(x)) if any(x is s for s in sequences) else x for x in operands]
        for index in range(count)
    ]


def _unrolled(f: Function, args: Arguments, keywords: Keywords) -> Value | None:
    """A broadcast whose cells differ in shape or need their operands' values."""
    if (rows := one_by_one([*args, *keywords.values()])) is None:
        return None
    results = [call_with(f, row, keywords) for row in rows]
    if isinstance(first := results[0], Record):
        return Table(
            {name: vector_of([row[name] for row in results if isinstance(row, Record)]) for name in first.fields}
        )
    return None if isinstance(first, Measure) else vector_of(results)


@builtin
def broadcast(f: Function, /, *args: Value, **keywords: Value) -> Value:
    try:
        if any(has_items(operand) for operand in (*args, *keywords.values())):
            raise Unknown("a broadcast over a ragged vector must give values, along one axis")
        cells, result, _ = in_one_cell(f, args, keywords)
    except Unknown:
        if (unrolled := _unrolled(f, args, keywords)) is None:
            raise
        return unrolled
    if cells is None:
        return result
    if isinstance(result, Measure):
        return Product(cells, result)
    lifted = cells.lift(result)
    if isinstance(f, Annotated) and args and isinstance(args[0], Tensor) and args[0].outer_shape == cells.shape:
        vouch(lifted, args[0], *(Callback(broadcasted(g), args[1:], keywords) for g in (f.inverse, f.log_volume)))
    return lifted


@builtin
def broadcasted(f: Function, /) -> Function:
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

    def keeps(item: Value) -> Node:
        return numbers(callback(item), "the result of the predicate", 0, Kind.BOOL)

    cells = Cells((length_of(data),))
    if has_items(data):
        kept = P.stack([keeps(item) for item in elements(data)])
    else:
        (kept,) = cells.lift_nodes([keeps(cells.enter(data))])
    return select_rows(data, np.flatnonzero(known(kept, "which elements `filter` keeps")))


@builtin
def fchain(first: Function, /, *later: Function) -> Value:
    def deterministic(result: Value) -> Value:
        if isinstance(result, Measure):
            raise CompilationError("`fchain` composes functions; for kernels use `kchain`")
        return result

    def finish(result: Value, extras: Arguments = ()) -> Value:
        for function in later:
            # A step with further inputs gets the chain's further arguments, unless it can take the result apart.
            splats = isinstance(result, Tuple) or (
                isinstance(result, Fields) and set(result.fields) == set(function.inputs)
            )
            takes_extras = not splats and len(function.inputs) - function.optional == 1 + len(extras)
            result = function(deterministic(result), *(extras if takes_extras else ()))
        return deterministic(result)

    def run(bound: dict[str, Value]) -> Value:
        return finish(first.run(bound), [bound[key] for key in first.inputs[1:] if key in bound and first.ordered])

    if isinstance(first, Operation):
        return operation(first.name, lambda args, keywords: finish(first.call(args, keywords)))
    return Function(first.name, first.inputs, run, first.ordered, first.optional, first.domain)


@builtin
def bijection(f: Function, f_inv: Function, logvolume: Value) -> Value:
    volume = logvolume if isinstance(logvolume, Function) else _constant(logvolume)

    def run(bound: dict[str, Value]) -> Value:
        result = f.run(bound)
        if f.ordered and bound:
            x, *extra = (bound[name] for name in f.inputs if name in bound)
            vouch(result, x, Callback(f_inv, extra, {}), Callback(volume, extra, {}))
        return result

    return Annotated(f.name, f.inputs, run, f.ordered, f.optional, f.domain, inverse=f_inv, log_volume=volume)


def _constant(logvolume: Value) -> Function:
    numbers(logvolume, "`logvolume`", 0, Kind.REAL)
    return operation("`logvolume`", lambda args, keywords: logvolume)
