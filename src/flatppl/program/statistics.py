"""Sufficient statistics: sums over rows of data that need not be taken again for each parameter value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatppl.program import elementwise as ew
from flatppl.program.linear import Sum, broadcast_axes, collapsed, total
from flatppl.program.node import Kind, Node, Variable, ancestors, constant, dependents
from flatppl.program.ranges import uniform_value, value_range
from flatppl.program.shaping import Take, broadcast, flatten, reshape

_DEEPEST = 24
_FEWEST_ROWS_MERGED = 64
_ROWS_SAMPLED = 2048


class _RowSum:
    """The sum over `axes` of arrays of `shape`. Its results keep those axes, with length 1."""

    def __init__(self, node: Node, parameters: Sequence[Node]) -> None:
        assert isinstance(node.op, Sum)
        self.shape, self.axes = node.args[0].shape, node.op.axes
        self.count = math.prod(self.shape[axis] for axis in self.axes)
        self.varying = set(dependents(node.args, parameters))

    def is_common(self, x: Node) -> bool:
        """Whether all rows share it."""
        return set(self.axes) <= set(broadcast_axes(self.shape, x.shape))

    def is_data(self, x: Node) -> bool:
        return x not in self.varying

    def plain(self, x: Node) -> Node:
        summed = total(broadcast(x, self.shape), self.axes)
        return reshape(summed, collapsed(self.shape, self.axes) if summed.shape else ())

    def of(self, x: Node, depth: int = _DEEPEST) -> Node:
        """The sum, with as much as possible taken out of it."""
        if x.op not in (ew.add, ew.sub, ew.neg, ew.mul, ew.div) or not depth or self.is_common(x) or self.is_data(x):
            return self.plain(x) if (short := self._closed_form(x, depth)) is None else short
        if x.op is ew.neg:
            return -self.of(x.args[0], depth - 1)
        a, b = x.args
        if x.op in (ew.add, ew.sub):
            return x.op.rebuild(x, [self.of(a, depth - 1), self.of(b, depth - 1)])
        if self.is_common(b):
            return x.op.rebuild(x, [self.of(a, depth - 1), b])
        return a * self.of(b, depth - 1) if x.op is ew.mul and self.is_common(a) else self.plain(x)

    def _closed_form(self, x: Node, depth: int) -> Node | None:
        if self.is_common(x) or self.is_data(x) or not depth:
            return None
        if x.op is ew.square:
            return self._squares(x.args[0], depth)
        if x.op is ew.where and self.is_common(x.args[0]):
            return ew.where(x.args[0], self.of(x.args[1], depth - 1), self.of(x.args[2], depth - 1))
        if x.op is ew.where and uniform_value(x.args[2]) == -math.inf and self._is_linear(x.args[0], x.args[1]):
            # One impossible row settles its sum.
            return ew.where(self.plain(~x.args[0]) > 0, -math.inf, self.of(x.args[1], depth - 1))
        if x.op not in (ew.xlogy, ew.xlog1py, ew.times_log, ew.deviance):
            return None
        a, b = x.args
        if x.op is ew.times_log and a.value is not None and self.is_common(b) and value_range(a)[0] < 0:
            gains, losses = (ew.times_log(self.plain(part(a, 0.0)), b) for part in (ew.maximum, ew.minimum))
            return gains + losses
        if self.is_data(a) and self.is_common(b) and value_range(a)[0] >= 0:
            if x.op is not ew.deviance:
                return x.op.rebuild(x, [self.plain(a), b])
            mean = self.plain(a) / self.count
            return self.plain(ew.deviance(a, mean)) + self.count * ew.deviance(mean, b)
        if x.op in (ew.xlogy, ew.xlog1py) and self.is_common(a) and self.is_data(b):
            logs = self.plain(ew.log(b) if x.op is ew.xlogy else ew.log1p(b))
            return ew.where(ew.isinf(logs) & ew.equal(a, 0), 0.0, a * logs)
        return None

    def _is_linear(self, mask: Node, x: Node) -> bool:
        """Whether the mask is known, and `x` has known, finite slopes by some scalars, so that it needs no mask."""

        def is_linear(step: Node) -> bool:
            if step.op in (ew.mul, ew.times_log):
                return step.args[0].value is not None and bool(np.isfinite(value_range(step.args[0])).all())
            return step.op in (ew.add, ew.sub, ew.neg)

        rows = [step for step in ancestors([x], lambda step: step.size == 1) if step.size > 1 and step.value is None]
        return mask.value is not None and all(map(is_linear, rows))

    def _squares(self, x: Node, depth: int) -> Node | None:
        """The sum of squares of data less a common value, about the data's own mean."""
        if x.op not in (ew.add, ew.sub, ew.mul, ew.div):
            return None
        rows, common = x.args if self.is_common(x.args[1]) or x.op is ew.div else x.args[::-1]
        if not self.is_common(common):
            return None
        if x.op in (ew.mul, ew.div):
            inner = self._squares(rows, depth - 1) if depth else None
            return None if inner is None else x.op.rebuild(x, [inner, ew.square(common)])
        # Data that come as an argument are finite.
        is_finite = isinstance(rows.op, Variable) if rows.value is None else np.isfinite(value_range(rows)).all()
        if not self.is_data(rows) or not is_finite:
            return None
        mean = self.plain(rows) / self.count
        # The mean is rounded, so the residuals' own sum is kept: it matters where the offset dwarfs the spread.
        residuals, offset = rows - mean, mean + common if x.op is ew.add else mean - common
        return self.plain(ew.square(residuals)) + offset * (2 * self.plain(residuals) + self.count * offset)


def with_sufficient_statistics(node: Node, parameters: Sequence[Node]) -> Node:
    """A rewrite rule: the sum `node`, with its sums over data alone taken apart from the parameters."""
    if not isinstance(node.op, Sum) or node.kind != Kind.REAL:
        return node
    rows = _RowSum(node, parameters)
    return reshape(broadcast(rows.of(node.args[0]), collapsed(rows.shape, rows.axes)), node.shape)


def _row_codes(columns: Sequence[Any]) -> Any:
    """One integer for each row, equal where all columns are."""
    codes = np.zeros(len(columns[0]), int)
    for column in columns:
        levels, level = np.unique(column, return_inverse=True)
        codes = np.unique(codes * levels.size + level, return_inverse=True)[1]
    return codes


def with_repeated_rows_merged(node: Node) -> Node:
    """A rewrite rule: where data rows repeat, as counts and categories do, each distinct one once, with a weight."""
    if not isinstance(node.op, Sum) or node.shape or (size := node.args[0].size) < _FEWEST_ROWS_MERGED:
        return node
    shape = node.args[0].shape

    def is_rowwise(x: Node) -> bool:
        by_index = x.op == Take(0) and x.args[0].ndim == 1 and x.args[0].size != size
        return x.shape == shape and (isinstance(x.op, ew.Elementwise) or by_index)

    rowwise = [x for x in ancestors(node.args, lambda x: not is_rowwise(x)) if is_rowwise(x)]
    read = [arg for x in rowwise for arg in (x.args[1:] if x.op == Take(0) else x.args)]
    leaves = [x for x in dict.fromkeys(read) if x.size > 1 and not is_rowwise(x)]
    if not leaves or any(leaf.value is None for leaf in leaves):
        return node
    columns = [np.broadcast_to(leaf.value, shape).reshape(-1) for leaf in leaves]
    sample = slice(None, None, max(1, size // _ROWS_SAMPLED))
    for rows in (sample, slice(None)):
        codes = _row_codes([column[rows] for column in columns])
        if codes.max() > codes.size // 2:
            return node
    _, first, counts = np.unique(codes, return_index=True, return_counts=True)
    merged = {leaf: constant(column[first]) for leaf, column in zip(leaves, columns, strict=True)}
    for x in rowwise:  # no further, since a value that all rows share may read the same data
        merged[x] = x.op.rebuild(x, [merged.get(arg, flatten(arg) if arg.shape else arg) for arg in x.args])
    return total(counts * merged[node.args[0]])


def with_common_parts_first(node: Node) -> Node:
    """A rewrite rule: `(rows + a) + b` as `rows + (a + b)`, and `rows / a` as `rows * (1 / a)`.

    Data less an offset are left as written, since they may cancel.
    """
    if node.kind != Kind.REAL or node.op not in (ew.add, ew.sub, ew.div) or node.size < 64:
        return node
    (inner, outer), sign = node.args, 1 if node.op is ew.add else -1
    if node.op is ew.add and outer.size == node.size:
        inner, outer = outer, inner
    if outer.size == node.size or inner.shape != node.shape:
        return node
    if node.op is ew.div:
        return inner * (1 / outer)
    if inner.op not in (ew.add, ew.sub):
        return node
    a, b = inner.args
    rows, small = (a, b) if a.shape == node.shape else (b, a)
    if small.size == node.size or rows.op not in (ew.mul, ew.neg, ew.square) or rows.shape != node.shape:
        return node
    if inner.op is ew.sub and rows is b:
        return (small + sign * outer) - rows
    return rows + ((-small if inner.op is ew.sub else small) + sign * outer)
