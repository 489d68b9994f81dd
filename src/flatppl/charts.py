"""Coordinates for a set. A chart maps a box onto it, and a free chart maps all of space onto that box.

Fits work in the box, where a maximum on an edge can be reached. Samplers work in free coordinates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.program import Kind, Node, Shape
from flatppl.values.sets import ArraySet, Box, Constrained, Joined, split_like


class Chart:
    """Coordinates `t` of shape `shape`, each between `low` and `high`. An open end is not in the set."""

    #: Whether the coordinates are the model's own.
    is_identity = False

    def __init__(
        self, shape: Shape, low: Any = -math.inf, high: Any = math.inf, open_low: Any = False, open_high: Any = False
    ):
        self.shape = shape
        self.low, self.high = np.asarray(low, float), np.asarray(high, float)
        self.open_low, self.open_high = open_low, open_high

    def to_model(self, t: Node) -> Node:
        raise NotImplementedError

    def from_model(self, x: Node) -> Node:
        raise NotImplementedError

    def log_volume(self, t: Node) -> Node:
        """The log Jacobian of `to_model`."""
        return P.constant(0.0)

    def _by_ends(self, both: Node, lower: Node, upper: Node, neither: P.Operand) -> Node:
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        return P.where(has_low, P.where(has_high, both, lower), P.where(has_high, upper, neither))

    def to_box(self, u: Node) -> tuple[Node, Node]:
        """The box coordinates of free ones, and the log Jacobian."""
        low, high = self.low, self.high
        t = self._by_ends(low + (high - low) * P.sigmoid(u), low + P.exp(u), high - P.exp(u), u)
        return t, P.total(
            P.broadcast(self._by_ends(P.log(high - low) + P.log_sigmoid(u) + P.log_sigmoid(-u), u, u, 0.0), u.shape)
        )

    def free_of(self, x: Node) -> Node:
        """The free coordinates of a member."""
        t = self.from_model(x)
        above, below = P.log(t - self.low), P.log(self.high - t)
        return self._by_ends(above - below, above, below, t)

    def constrain(self, u: Node) -> tuple[Node, Node]:
        """The member at free coordinates, and the log Jacobian."""
        t, log_volume = self.to_box(u)
        return self.to_model(t), log_volume + self.log_volume(t)


class _Plain(Chart):
    is_identity = True

    def to_model(self, t: Node) -> Node:
        return t

    def from_model(self, x: Node) -> Node:
        return x


class _Moving(Chart):
    """A box whose ends depend on other parameters: `t` is the distance from an end, or the share of the width."""

    def __init__(self, box: Box) -> None:
        has_low, has_high = (np.True_ if end.value is None else np.isfinite(end.value) for end in (box.low, box.high))
        super().__init__(
            box.shape,
            np.where(has_low | has_high, 0, -math.inf),
            np.where(has_low & has_high, 1, math.inf),
            box.open_low,
        )
        self.origin = P.where(has_low, box.low, P.where(has_high, box.high, 0.0))
        self.scale = P.where(has_high, P.where(has_low, box.high - box.low, -1.0), 1.0)

    def to_model(self, t: Node) -> Node:
        return self.origin + self.scale * t

    def from_model(self, x: Node) -> Node:
        return (x - self.origin) / self.scale

    def log_volume(self, t: Node) -> Node:
        return P.total(P.broadcast(P.log(P.absolute(self.scale)), self.shape))


class _Complex(Chart):
    def to_model(self, t: Node) -> Node:
        return P.take(t, 0, -1) + 1j * P.take(t, 1, -1)

    def from_model(self, x: Node) -> Node:
        return P.stack([P.real(x), P.imag(x)], -1)


def _head(x: Node) -> Node:
    return P.section(x, 0, x.shape[-1] - 1, -1)


def _tail(x: Node) -> Node:
    return P.section(x, 1, x.shape[-1], -1)


def _sums_from(x: Node) -> Node:
    """For each entry, its sum with all after it."""
    return P.reverse(P.cumsum(P.reverse(x, -1)), -1)


def _products_before(factors: Node) -> Node:
    """For each entry, and one past the last, the product of all before it. It is exact at a zero factor."""
    running, reach = P.concatenate([np.ones((*factors.shape[:-1], 1)), factors], -1), 1
    while reach < (n := running.shape[-1]):
        later = P.section(running, 0, n - reach, -1) * P.section(running, reach, n, -1)
        running, reach = P.concatenate([P.section(running, 0, reach, -1), later], -1), 2 * reach
    return running


class _Ordered(Chart):
    """The first entry, and then the gaps."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, np.where(np.arange(shape[-1]), 0, -math.inf), open_low=True)

    def to_model(self, t: Node) -> Node:
        return P.cumsum(t)

    def from_model(self, x: Node) -> Node:
        return P.concatenate([P.section(x, 0, 1, -1), _tail(x) - _head(x)], -1)


class _ZeroSum(Chart):
    def to_model(self, t: Node) -> Node:
        return P.concatenate([t, P.expand(-P.total(t, -1))], -1)

    def from_model(self, x: Node) -> Node:
        return _head(x)


class _Simplex(Chart):
    """Stick breaking: each coordinate is the share that an entry takes of what is left."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, 0, 1)
        self.later = np.arange(shape[-1], 0, -1)

    def to_model(self, t: Node) -> Node:
        return _products_before(1 - t) * P.concatenate([t, np.ones((*t.shape[:-1], 1))], -1)

    def from_model(self, x: Node) -> Node:
        left = _head(_sums_from(x))
        return P.where(left > 0, _head(x) / left, 0.5)

    def log_volume(self, t: Node) -> Node:
        return P.total(P.xlogy(self.later - 1, 1 - t))

    def to_box(self, u: Node) -> tuple[Node, Node]:
        return super().to_box(u - np.log(self.later))

    def free_of(self, x: Node) -> Node:
        return P.log(_head(x)) - P.log(_tail(_sums_from(x))) + np.log(self.later)


class _Triangular(Chart):
    """For n x n matrices whose coordinates are the entries of a lower triangle, row by row."""

    def __init__(self, shape: Shape, offset: int, *ends: Any) -> None:
        self.n = shape[-1]
        self.rows, self.columns = np.tril_indices(self.n, offset)
        super().__init__((*shape[:-2], self.rows.size), *ends)

    def unpack(self, t: Node) -> Node:
        flat = P.scatter_add(t, self.rows * self.n + self.columns, self.n**2, t.ndim - 1)
        return P.reshape(flat, (*t.shape[:-1], self.n, self.n))

    def pack(self, x: Node) -> Node:
        return P.take(P.reshape(x, (*x.shape[:-2], self.n**2)), self.rows * self.n + self.columns, -1)

    def factor(self, x: Node) -> Node:
        one, lanes = P.variable("matrix", x.shape[-2:]), P.reshape(x, (x.size // self.n**2, self.n, self.n))
        return P.reshape(P.vectorize([P.cholesky(one)], {one: lanes}, lanes.shape[0])[0], x.shape)


class _CorrelationFactor(_Triangular):
    """The Cholesky factor of a correlation matrix, from its partial correlations."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, -1, -1, 1, True, True)

    def _log_rest(self, t: Node) -> Node:
        """`log(1 - t^2) / 2`, exact also where `t` is a `tanh` that rounds to 1."""
        if t.op is P.tanh:
            return math.log(2) + (P.log_sigmoid(2 * t.args[0]) + P.log_sigmoid(-2 * t.args[0])) / 2
        return (P.log1p(t) + P.log1p(-t)) / 2

    def to_model(self, t: Node) -> Node:
        rest = self.unpack(self._log_rest(t))
        return (self.unpack(t) + np.eye(self.n)) * P.exp(P.cumsum(rest) - rest)

    def from_model(self, x: Node) -> Node:
        return self.pack(x / P.sqrt(_sums_from(P.square(x))))

    def log_volume(self, t: Node) -> Node:
        return P.total((self.rows - self.columns - 1) * self._log_rest(t))

    def to_box(self, u: Node) -> tuple[Node, Node]:
        return P.tanh(u), 2 * P.total(self._log_rest(P.tanh(u)))

    def free_of(self, x: Node) -> Node:
        squares = P.square(x)
        after = P.concatenate([_tail(_sums_from(squares)), np.zeros((*x.shape[:-1], 1))], -1)
        shaped = P.where(np.eye(self.n, dtype=bool), x > 0, P.equal(x, 0) | np.tri(self.n, dtype=bool))
        valid = P.all_of(shaped, (-2, -1)) & P.all_of(P.absolute(P.total(squares, -1) - 1) < 1e-4, -1)
        return P.where(P.expand(valid), P.asinh(self.pack(x) / P.sqrt(self.pack(after))), -math.inf)


class _Correlation(_CorrelationFactor):
    def to_model(self, t: Node) -> Node:
        factor = super().to_model(t)
        return P.matmul(factor, P.transpose(factor))

    def from_model(self, x: Node) -> Node:
        return super().from_model(self.factor(x))

    def log_volume(self, t: Node) -> Node:
        return P.total((self.n - self.columns - 2) * self._log_rest(t))

    def free_of(self, x: Node) -> Node:
        return super().free_of(self.factor(x))


class _PositiveDefinite(_Triangular):
    """The coordinates are the entries of the Cholesky factor."""

    def __init__(self, shape: Shape) -> None:
        rows, columns = np.tril_indices(shape[-1])
        super().__init__(shape, 0, np.where(rows == columns, 0, -math.inf), math.inf, True)

    def to_model(self, t: Node) -> Node:
        return P.matmul(self.unpack(t), P.transpose(self.unpack(t)))

    def from_model(self, x: Node) -> Node:
        return self.pack(self.factor(x))

    def log_volume(self, t: Node) -> Node:
        diagonal = P.take(t, np.flatnonzero(self.rows == self.columns), -1)
        return P.total(math.log(2) + np.arange(self.n, 0, -1) * P.log(diagonal))


class _Joined(Chart):
    """The charts of the pieces of a vector, end to end."""

    def __init__(self, whole: Joined) -> None:
        self.whole, self.lanes = whole, whole.shape[:-1]
        self.charts = [chart_of(piece) for piece in whole.pieces]
        self.sizes = [math.prod(chart.shape[len(self.lanes) :]) for chart in self.charts]
        ends = [
            self._join([P.broadcast(getattr(chart, end), chart.shape) for chart in self.charts]).value
            for end in ("low", "high", "open_low", "open_high")
        ]
        super().__init__((*self.lanes, sum(self.sizes)), *ends)

    def _join(self, parts: Sequence[Node]) -> Node:
        return P.concatenate(
            [P.reshape(part, (*self.lanes, math.prod(part.shape[len(self.lanes) :]))) for part in parts], -1
        )

    def _split(self, t: Node) -> list[tuple[Chart, Node]]:
        parts = split_like(t, [(size,) for size in self.sizes], len(self.lanes))
        return [(chart, P.reshape(part, chart.shape)) for chart, part in zip(self.charts, parts, strict=True)]

    def _members(self, x: Node) -> list[tuple[Chart, Node]]:
        parts = zip(self.charts, self.whole.pieces, self.whole.split(x), strict=True)
        return [(chart, P.cast(part, piece.kind)) for chart, piece, part in parts]

    def to_model(self, t: Node) -> Node:
        return self._join([chart.to_model(part) for chart, part in self._split(t)])

    def from_model(self, x: Node) -> Node:
        return self._join([chart.from_model(part) for chart, part in self._members(x)])

    def log_volume(self, t: Node) -> Node:
        return reduce(P.add, [chart.log_volume(part) for chart, part in self._split(t)])

    def constrain(self, u: Node) -> tuple[Node, Node]:
        members, volumes = zip(*(chart.constrain(part) for chart, part in self._split(u)), strict=True)
        return self._join(members), reduce(P.add, volumes)

    def free_of(self, x: Node) -> Node:
        return self._join([chart.free_of(part) for chart, part in self._members(x)])


def _box_chart(box: Box) -> Chart:
    if box.kind == Kind.COMPLEX:
        return _Complex((*box.shape, 2))
    if np.asarray(box.is_discrete).any():
        raise Refusal("a set of integers or booleans has no continuous coordinates")
    if box.is_hull:
        raise Refusal("a shifted or scaled constrained set has no coordinates; draw in the set, and compute from that")
    low, high = box.low.value, box.high.value
    if low is None or high is None:
        return _Moving(box)
    with np.errstate(over="ignore", invalid="ignore"):
        if ((low >= high) | (np.isfinite(low) & np.isfinite(high) & np.isinf(high - low))).any():
            raise Refusal("an interval needs a positive, finite width to have coordinates")
    return _Plain(box.shape, low, high, box.open_low)


def chart_of(values: ArraySet) -> Chart:
    shape = values.shape
    if 0 in shape:
        raise Refusal("an empty array has no coordinates")
    if isinstance(values, Box):
        return _box_chart(values)
    if isinstance(values, Joined):
        return _Joined(values)
    assert isinstance(values, Constrained)
    if shape[-1] == 1 and values.constraint not in ("ordered", "posdef"):
        raise Refusal(f"`{values.constraint}(1)` is a single point, and has no coordinates")
    if values.constraint in ("stdsimplex", "zerosum"):
        return (_Simplex if values.constraint == "stdsimplex" else _ZeroSum)((*shape[:-1], shape[-1] - 1))
    matrices = {"corrcholesky": _CorrelationFactor, "correlation": _Correlation, "posdef": _PositiveDefinite}
    chart: Chart = matrices.get(values.constraint, _Ordered)(shape)
    return chart
