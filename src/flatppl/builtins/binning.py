"""Bins. Each is closed below and open above, but the last is closed at both ends."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.builtins.registry import Real, RealVector, builtin
from flatppl.errors import CompilationError
from flatppl.program import Kind, Node
from flatppl.values.data import (
    Fields,
    Value,
    checked_shape,
    expect,
    known,
    length_of,
    numbers,
    same_fields,
    select_rows,
)
from flatppl.values.requirements import require
from flatppl.values.sets import Box, Set


def _search(xp: Any, edges: Any, x: Any) -> Any:
    return xp.searchsorted(edges, x, side="right").astype(int)


def checked_edges(edges: Node) -> Node:
    if edges.size < 2:
        raise CompilationError("bins need at least two edges")
    edges = P.cast(edges, Kind.REAL)
    rising = P.section(edges, 1, edges.size) > P.section(edges, 0, edges.size - 1)
    return require(rising, edges, "bin edges must increase strictly")


def bin_of(edges: Node, x: Node) -> tuple[Node, Node]:
    """The zero-based bin of each `x`, and whether it lies in any."""
    edges, x = checked_edges(edges), P.cast(x, Kind.REAL)
    if x.shape or edges.size > 64:
        after = P.routine(_search, [P.frozen(edges), P.frozen(x)], x.shape, Kind.INT)
    else:
        after = P.total(edges <= x)
    return P.minimum(P.maximum(after - 1, 0), edges.size - 2), (x >= P.take(edges, 0)) & (
        x <= P.take(edges, edges.size - 1)
    )


def _require_bins(edges: Node, count: int) -> None:
    if edges.size != count + 1:
        raise CompilationError(f"{count} bins need {count + 1} edges, not {edges.size}")


@builtin
def stepwise(edges: RealVector, values: RealVector, x: Real) -> Node:
    _require_bins(edges, values.size)
    index, inside = bin_of(edges, x)
    return P.valid_if(inside, P.cast(P.take(values, index), Kind.REAL))


@builtin
def bincounts(bins: Value, data: Value) -> Node:
    pairs = [(bins, data)]
    if isinstance(bins, Fields):
        columns = expect(data, Fields, "`data` of `bincounts`", "a record like `bins`")
        same_fields(columns.fields, bins.fields, "`data` of `bincounts`")
        pairs = [(edges, columns[name]) for name, edges in bins.fields.items()]
    axes = [
        (numbers(edges, "bin edges", 1, Kind.REAL), P.flatten(numbers(x, "the data", kind=Kind.REAL)))
        for edges, x in pairs
    ]
    if len({x.size for _, x in axes}) > 1:
        raise CompilationError("the fields of `data` differ in size")
    shape = checked_shape(tuple(edges.size - 1 for edges, _ in axes))
    cell, counted = P.constant(0), P.constant(True)
    for edges, x in axes:
        index, inside = bin_of(edges, x)
        cell, counted = cell * (edges.size - 1) + index, counted & inside
    return P.reshape(P.scatter_add(P.broadcast(counted, cell.shape), cell, math.prod(shape)), shape)


@builtin
def selectbins(edges: RealVector, region: Set, counts: Value) -> Value:
    _require_bins(edges, length_of(counts))
    box = expect(region, Box, "`region` of `selectbins`", "an interval")
    at, low, high = (known(node, "which bins are selected") for node in (checked_edges(edges), box.low, box.high))
    return select_rows(counts, np.flatnonzero((at[:-1] <= high) & np.where(box.open_low, at[1:] > low, at[1:] >= low)))
