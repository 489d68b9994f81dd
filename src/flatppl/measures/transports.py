"""Maps between a measure and independent standard coordinates.

A coordinate is held as its two log tails, from which a uniform or a normal one follows without loss in either tail.
"""

from __future__ import annotations

from functools import singledispatch

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.measures.base import Measure
from flatppl.measures.continuous import Beta, Normal, Tails
from flatppl.measures.family import Distribution
from flatppl.measures.fundamental import Flat
from flatppl.measures.multivariate import Dirichlet, MvNormal
from flatppl.measures.products import Product, enter_points
from flatppl.measures.quantiles import normal_point
from flatppl.measures.scalar_sampling import log_tails, tail_point
from flatppl.measures.weights import Normalized
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.data import nodes_of, tensor
from flatppl.values.sets import Box


def tails_of_normal(z: Node) -> Tails:
    return Normal.log_tails(z, P.constant(0.0), P.constant(1.0))


def _smaller(below: Node, above: Node) -> tuple[Node, Node]:
    """The smaller tail, and whether it is the upper one."""
    return P.where(above < below, above, below), above < below


def normal_of_tails(below: Node, above: Node) -> Node:
    log_p, upper = _smaller(below, above)
    return P.where(upper, -1.0, 1.0) * normal_point(log_p)


def _interval_of(measure: Measure) -> Box:
    support = measure.support()
    if (
        not isinstance(support, Box)
        or support.shape
        or support.kind != Kind.REAL
        or set(measure.reference()) != {"lebesgue"}
    ):
        raise CompilationError(
            f"{measure.name} has no transport: it is not a continuous scalar, `MvNormal` or `Dirichlet`"
        )
    return support


def _uniform_box(measure: Measure) -> Box | None:
    region = measure.base.region if isinstance(measure, Normalized) and isinstance(measure.base, Flat) else None
    return region if isinstance(region, Box) and set(measure.reference()) == {"lebesgue"} else None


def _require_shape(coordinates: Node, shape: P.Shape, measure: Measure) -> None:
    if coordinates.shape != shape:
        raise CompilationError(f"{measure.name} has coordinates of shape {list(shape)}, not {list(coordinates.shape)}")


def _later_sums(x: Node) -> Node:
    """For each entry but the last, the sum of those after it."""
    return P.section(P.reverse(P.cumsum(P.reverse(x))), 1, x.size)


def _breaks(alpha: Node) -> tuple[Cells, Node, Node]:
    """The grid of a Dirichlet's breaks, and the shapes of the beta law of the fraction that one takes."""
    cells = Cells((alpha.size - 1,))
    return cells, cells.enter_node(P.section(alpha, 0, alpha.size - 1)), cells.enter_node(_later_sums(alpha))


@singledispatch
def to_tails(measure: Measure, x: Node) -> Tails:
    """The coordinates of a point that has the shape of the variate."""
    if isinstance(measure, Distribution) and measure.family is MvNormal:
        mu, cov = measure.parameters
        return tails_of_normal(P.solve(P.cholesky(cov), x - mu, lower=True))
    if isinstance(measure, Distribution) and measure.family is Dirichlet:
        cells, a, b = _breaks(measure.parameters[0])
        taken, left = cells.enter_node(P.section(x, 0, x.size - 1)), cells.enter_node(_later_sums(x))
        below, above = cells.lift_nodes(P.log_beta_tails(a, b, taken / (taken + left), left / (taken + left)))
        return below, above
    if (box := _uniform_box(measure)) is not None:
        x = P.minimum(P.maximum(x, box.low), box.high)
        return P.log((x - box.low) / (box.high - box.low)), P.log((box.high - x) / (box.high - box.low))
    _interval_of(measure)
    return log_tails(measure, x)


@singledispatch
def from_tails(measure: Measure, below: Node, above: Node) -> Node:
    """The point with these coordinates."""
    if isinstance(measure, Distribution) and measure.family is MvNormal:
        mu, cov = measure.parameters
        _require_shape(below, mu.shape, measure)
        return mu + P.matmul(P.cholesky(cov), normal_of_tails(below, above))
    if isinstance(measure, Distribution) and measure.family is Dirichlet:
        cells, a, b = _breaks(measure.parameters[0])
        _require_shape(below, cells.shape, measure)
        tails = cells.enter_node(below), cells.enter_node(above)
        # Each of the two fractions is found by itself, since either may be tiny.
        fractions = from_tails(Distribution(Beta, (a, b)), *tails), from_tails(Distribution(Beta, (b, a)), *tails[::-1])
        taken, left = cells.lift_nodes(fractions)
        one = P.constant([1.0])
        return P.concatenate([taken, one]) * P.concatenate([one, P.exp(P.cumsum(P.log(left)))])
    if (box := _uniform_box(measure)) is not None:
        _require_shape(below, box.shape, measure)
        return P.where(
            below < above, box.low + (box.high - box.low) * P.exp(below), box.high - (box.high - box.low) * P.exp(above)
        )
    box = _interval_of(measure)
    _require_shape(below, (), measure)
    x = tail_point(measure, *_smaller(below, above), box)
    return P.valid_if(~P.isnan(below + above), measure.guarded(x) if isinstance(measure, Distribution) else x)


def _in_one_cell(measure: Product, array: Node) -> tuple[Cells, Node]:
    cells, entered = enter_points(measure.cells, tensor(array), "the measure")
    return cells, nodes_of(entered)[0]


@to_tails.register
def _(measure: Product, x: Node) -> Tails:
    cells, point = _in_one_cell(measure, x)
    below, above = cells.lift_nodes(to_tails(measure.each, point))
    return below, above


@from_tails.register
def _(measure: Product, below: Node, above: Node) -> Node:
    cells, one = _in_one_cell(measure, below)
    return cells.lift_nodes([from_tails(measure.each, one, cells.enter_node(above))])[0]
