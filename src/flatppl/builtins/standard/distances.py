"""The standard module `distances`."""

from __future__ import annotations

from flatppl import program as P
from flatppl.builtins.registry import Library, Real, RealVector
from flatppl.builtins.standard.arguments import reals
from flatppl.errors import CompilationError
from flatppl.measures.continuous import folded
from flatppl.measures.family import SIMPLEX
from flatppl.program import Node
from flatppl.values.cells import Cells
from flatppl.values.data import Tensor, numbers
from flatppl.values.functions import Function
from flatppl.values.requirements import require

MODULE = Library()


def _pair(u: Node, v: Node) -> list[Node]:
    if u.shape != v.shape:
        raise CompilationError(f"a distance takes vectors of one length, not {u.size} and {v.size}")
    return reals(u, v)


def _root(x: Node) -> Node:
    """With the slope 0 at 0, so that the distance of a point to itself does not spoil a gradient."""
    return P.where(x <= 0, 0.0, P.sqrt(x))


@MODULE.function
def squared_euclidean(u: RealVector, v: RealVector) -> Node:
    return P.total(P.square(P.sub(*_pair(u, v))))


@MODULE.function
def euclidean(u: RealVector, v: RealVector) -> Node:
    return _root(squared_euclidean(u, v))


@MODULE.function
def manhattan(u: RealVector, v: RealVector) -> Node:
    return P.total(P.absolute(P.sub(*_pair(u, v))))


@MODULE.function
def chebyshev(u: RealVector, v: RealVector) -> Node:
    return P.largest(P.absolute(P.sub(*_pair(u, v)))) if u.size or v.size else P.constant(0.0)


@MODULE.function
def minkowski(u: RealVector, v: RealVector, p: Real) -> Node:
    # In units of the largest gap no power overflows. Below p = 1 a gap of 0 has no slope, and is left out.
    unit, gaps = P.frozen(chebyshev(u, v)), folded(u - v)
    scaled = gaps / P.where(unit > 0, unit, 1.0)
    total = P.total(P.where((gaps <= 0) & (p < 2), 0.0, P.power(scaled, p)))
    finite = P.where(unit <= 0, 0.0, unit * P.power(total, 1 / p))
    return require(p > 0, P.where(P.isinf(p), chebyshev(u, v), finite), "`p` of `minkowski` must be positive")


@MODULE.function
def cosine(u: RealVector, v: RealVector) -> Node:
    """As half the squared distance of the unit vectors, which keeps its digits at a small angle."""
    u, v = _pair(u, v)
    lengths = [P.sqrt(P.total(P.square(x))) for x in (u, v)]
    distance = squared_euclidean(u / lengths[0], v / lengths[1]) / 2
    return require((lengths[0] > 0) & (lengths[1] > 0), distance, "`cosine` is not defined for a zero vector")


@MODULE.function
def jensenshannon(u: RealVector, v: RealVector) -> Node:
    u, v = _pair(u, v)
    middle = (u + v) / 2
    parts = [P.where(x > 0, P.deviance(x, middle), middle) for x in (u, v)]
    distance = _root(P.total(parts[0] + parts[1]) / 2)
    return require(SIMPLEX.test(u) & SIMPLEX.test(v), distance, f"`jensenshannon` takes {SIMPLEX.wording}")


@MODULE.function
def cross_distance(distance: Function, x: Tensor, y: Tensor) -> Node:
    for points in (x, y):
        if points.levels != (1, 1):
            raise CompilationError(f"the points must be a vector of vectors, not {points.describe()}")
    cells = Cells((x.node.shape[0], y.node.shape[0]))
    one, other = (Tensor(cells.enter_node(P.expand(points.node, axis)), (1,)) for points, axis in ((x, 1), (y, 0)))
    return cells.lift_nodes([numbers(distance(one, other), "the result of `distance`", 0)])[0]


@MODULE.function
def pairwise_distance(distance: Function, x: Tensor) -> Node:
    return cross_distance(distance, x, x)
