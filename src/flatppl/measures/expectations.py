"""Asimov data: the mean of each cell of a measure's variate."""

from __future__ import annotations

from contextlib import nullcontext
from functools import reduce, singledispatch

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Measure
from flatppl.measures.binned import BinnedPoissonProcess
from flatppl.measures.family import Distribution
from flatppl.measures.fundamental import Dirac, Flat
from flatppl.measures.law import Draw, Law
from flatppl.measures.maps import Pushforward, Relabelled
from flatppl.measures.products import Joint, Product, joined
from flatppl.measures.sums import Choice, KernelSuperposition, Superposition
from flatppl.measures.weights import LogScaled, Normalized, Scaled
from flatppl.program import Node
from flatppl.values.data import Tensor, Value, nodes_of, relabelled, stand_in, with_nodes
from flatppl.values.sets import Box, type_of


def _no_mean(measure: Measure) -> Refusal:
    return Refusal(f"the mean of {measure.name} has no closed form")


@singledispatch
def expected_value(measure: Measure) -> Value:
    """The mean of the normalised measure. In a law, each draw takes its mean given the means of its parents."""
    raise _no_mean(measure)


@expected_value.register
def _(measure: Distribution) -> Value:
    if measure.family.mean is None:
        raise _no_mean(measure)
    return Tensor(measure.guarded(measure.family.mean(*measure.parameters)), measure.support().levels)


@expected_value.register
def _(measure: Dirac) -> Value:
    return measure.value


@expected_value.register
def _(measure: Flat) -> Value:
    box = measure.region
    if not isinstance(box, Box):
        raise _no_mean(measure)
    return Tensor(
        P.broadcast(0.5 * P.where(box.is_discrete, P.add(*box.whole_ends()), box.low + box.high), box.shape), box.levels
    )


@expected_value.register
def _(measure: Scaled | LogScaled | Normalized) -> Value:
    return expected_value(measure.base)


@expected_value.register
def _(measure: Product) -> Value:
    return measure.cells.lift(expected_value(measure.each))


@expected_value.register
def _(measure: BinnedPoissonProcess) -> Value:
    return expected_value(measure.counts())


@expected_value.register
def _(measure: Joint) -> Value:
    return joined([expected_value(component) for component in measure.components], measure.names)


@expected_value.register
def _(measure: Relabelled) -> Value:
    return relabelled(expected_value(measure.base), measure.names)


@expected_value.register
def _(measure: Law) -> Value:
    def on_draw(draw: Draw, own: Measure) -> Value:
        with draw.origin.span or nullcontext():
            return expected_value(own)

    return measure.expression.run(on_draw)


def _is_affine(image: list[Node], variables: list[Node]) -> bool:
    nodes = P.dependents(image, variables)
    moving = set(nodes)

    def keeps_means(node: Node) -> bool:
        moves = [arg in moving for arg in node.args]
        if node.op is P.mul or isinstance(node.op, P.Matmul):
            return sum(moves) == 1
        if node.op is P.div or node.op.linear:
            return not any(moves[1:]) or isinstance(node.op, P.Concatenate)
        return node in variables or node.op in (P.add, P.sub, P.neg)

    return all(map(keeps_means, nodes))


@expected_value.register
def _(measure: Pushforward) -> Value:
    mean = expected_value(measure.base)
    x = stand_in(mean, "the variate")
    if not _is_affine(nodes_of(measure.function(x)), nodes_of(x)):
        raise _no_mean(measure)
    return measure.function(mean)


def _alike(measures: list[Measure]) -> tuple[Value, list[tuple[Node, ...]]]:
    """The first mean, and for each of its arrays that of every measure."""
    means = [expected_value(measure) for measure in measures]
    widest = type_of(means[0])
    return means[0], list(zip(*(nodes_of(widest.conform(mean, "each component")) for mean in means), strict=True))


@expected_value.register
def _(measure: Choice) -> Value:
    first, parts = _alike([measure.chosen, measure.otherwise])
    return with_nodes(first, [P.where(measure.condition, *pair) for pair in parts])


@expected_value.register
def _(measure: Superposition) -> Value:
    first, parts = _alike(list(measure.components))
    shares = [component.total_mass() / measure.total_mass() for component in measure.components]
    return with_nodes(first, [reduce(P.add, map(P.mul, shares, means, strict=True)) for means in parts])


@expected_value.register
def _(measure: KernelSuperposition) -> Value:
    mean, share = expected_value(measure.component), measure.weight * measure.component.total_mass()
    parts = measure.cells.lift_nodes([share * node for node in nodes_of(mean)])
    return with_nodes(mean, [P.total(part, range(len(measure.cells.shape))) / measure.total_mass() for part in parts])
