"""Sums of squares that are linear in a few unknowns: a triangular factor takes the place of the rows of data."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.linear import Matmul, Sum, total
from flatppl.program.node import Kind, Node, constant
from flatppl.program.shaping import Reshape, concatenate, flatten, reshape, unbroadcast

_MOST_COLUMNS = 64
_ROWS_A_COLUMN = 8
_DEEPEST = 24
_ONE = constant(1.0)
#: Rows as the sum of known columns times the unknown scalar or vector under which they are filed.
_Columns = dict[Node, Any]


def _linear_forms(rows: int) -> Callable[[Node, int], _Columns | None]:
    @cache
    def form(x: Node, depth: int) -> _Columns | None:
        if x.kind != Kind.REAL or not depth:
            return None
        if x.value is not None and x.size in (1, rows):
            return {_ONE: np.broadcast_to(np.reshape(x.value, (-1, 1)), (rows, 1))}
        if unbroadcast(x).size == 1:
            return {reshape(unbroadcast(x), ()): np.ones((rows, 1))}
        if x.size != rows:
            return None
        if isinstance(x.op, Matmul) and x.shape == (rows, 1) and x.args[0].value is not None:
            return {x.args[1]: x.args[0].value} if x.args[1].size <= _MOST_COLUMNS else None
        if not isinstance(x.op, Reshape) and x.op not in (ew.add, ew.sub, ew.neg, ew.mul, ew.div):
            return None
        parts = [part for arg in x.args if (part := form(arg, depth - 1)) is not None]
        if len(parts) < len(x.args):
            return None
        a, b = parts[0], parts[-1]
        if x.op in (ew.add, ew.sub):
            return {key: x.op.numpy(x)(a.get(key, 0), b.get(key, 0)) for key in a | b}
        if x.op is ew.mul and a.keys() == {_ONE}:
            a, b = b, a
        if x.op in (ew.mul, ew.div):
            return {key: x.op.numpy(x)(a[key], b[_ONE]) for key in a} if b.keys() == {_ONE} else None
        return {key: -a[key] for key in a} if x.op is ew.neg else a

    return form


def with_factored_squares(node: Node) -> Node:
    """A rewrite rule: `X b` is as long as `R b`, for `X = Q R`. Unlike `b' X'X b`, this does not cancel."""
    if not isinstance(node.op, Sum) or node.shape or node.args[0].op is not ew.square:
        return node
    residuals, scale = node.args[0].args[0], _ONE
    while residuals.op in (ew.mul, ew.div) and not all(arg.shape for arg in residuals.args):
        a, b = residuals.args
        if residuals.op is ew.div and b.shape:
            return node
        residuals, scale = (a, residuals.op.rebuild(residuals, [scale, b])) if a.shape else (b, scale * a)
    with np.errstate(all="ignore"):
        columns = _linear_forms(residuals.size)(residuals, _DEEPEST)
    if columns is None or sum(key.size for key in columns) > min(_MOST_COLUMNS, residuals.size / _ROWS_A_COLUMN):
        return node
    design = np.hstack(list(columns.values()))
    if not np.isfinite(design).all():
        return node
    unknowns = concatenate([flatten(key) for key in columns])
    factor = np.asarray(np.linalg.qr(design, "r"))
    # The zeros of the factor must not turn an infinite unknown into NaN.
    return total(ew.square(total(ew.where(factor == 0, 0.0, factor * unknowns), 1) * scale))
