"""Gaussian integrals: the value of the terms at their peak, times its volume."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.measures.base import Latent, Term
from flatppl.measures.conjugates import family_name
from flatppl.measures.continuous import Normal
from flatppl.measures.dependence import Cellwise, NoRule, at, polynomial
from flatppl.measures.family import Distribution
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.sets import Box, interval

_MOST_DENSE_LATENTS = 4000
_LARGEST_JACOBIAN = 2**26


def is_unbounded(latent: Latent) -> bool:
    box = latent.support
    return (
        isinstance(box, Box)
        and box.kind == Kind.REAL
        and (P.uniform_value(box.low), P.uniform_value(box.high)) == (-P.INF, P.INF)
    )


def _completed_square(z: Node, summands: Sequence[Node]) -> tuple[Node, Node, Node]:
    """For each element: the log integral over all reals, the peak and the precision."""
    parts, zero = [polynomial(summand, [z], 2) for summand in summands], P.constant(0.0)
    if not any(2 in own for own in parts):
        raise NoRule
    cells = Cellwise(z, summands)
    slope, curvature = (
        reduce(P.add, [cells.gather(index, at(own.get(degree, zero), z, 1.0)) for index, own in enumerate(parts)])
        for degree in (1, 2)
    )
    precision = -2 * curvature
    peak = slope / precision
    return cells.total_at(peak) + (P.LOG_ROOT_2PI - 0.5 * P.log(precision)), peak, precision


def by_cells(latent: Latent, terms: Sequence[Term]) -> Node:
    """For terms that are quadratic in each element apart. The result is a polynomial in other latents again."""
    if not is_unbounded(latent):
        raise NoRule
    return _completed_square(latent.variable, [term.log_density for term in terms])[0]


def _without_tests(summands: Sequence[Node], z: Node, box: Box) -> list[Node]:
    """`summands` without the comparisons of `z` that hold almost everywhere in `box`."""
    low, high = P.value_range(box.low)[0], P.value_range(box.high)[1]
    decided = {}
    for node in P.dependents(summands, [z]):
        if node.op in (P.less, P.less_equal):
            a, b = node.args
            if (b is z and P.value_range(a)[1] <= low) or (a is z and high <= P.value_range(b)[0]):
                decided[node] = P.broadcast(True, node.shape)
    return P.substitute(summands, decided)


def within_bounds(latent: Latent, terms: Sequence[Term]) -> Node:
    """The same on an interval, where a normal term and no convex one make sure that there is a peak."""
    z, box = latent.variable, latent.support
    if not isinstance(box, Box) or box.kind != Kind.REAL or all(family_name(term) != "Normal" for term in terms):
        raise NoRule
    summands = _without_tests([term.log_density for term in terms], z, box)
    if any(P.value_range(polynomial(summand, [z], 2).get(2, P.constant(0.0)))[1] > 0 for summand in summands):
        raise NoRule
    whole, peak, precision = _completed_square(z, summands)
    cells = Cells(z.shape)
    mean, sigma = (cells.enter_node(x) for x in (peak, 1 / P.sqrt(precision)))
    low, high = [x if not x.shape else cells.enter_node(P.broadcast(x, z.shape)) for x in (box.low, box.high)]
    return whole + cells.lift_nodes([Distribution(Normal, (mean, sigma)).log_mass_within(interval(low, high))])[0]


def _whitened(term: Term, variables: Sequence[Node]) -> tuple[Node, Node]:
    """The constant and the linear part of the residuals, whose squares sum to minus twice the term's variable part."""
    name = family_name(term)
    if name not in ("Normal", "MvNormal") or term.point is None or P.depends(term.parameters[1], variables):
        raise NoRule
    mean, spread = term.parameters
    parts = polynomial(term.point - mean, variables, 1)
    constant, linear = (P.broadcast(parts.get(degree, 0.0), mean.shape) for degree in (0, 1))
    if name == "Normal":
        return P.flatten(constant / spread), P.flatten(linear / spread)
    size = mean.shape[-1]
    covariance, residual = P.variable("covariance", (size, size)), P.variable("residual", (size,))
    white, count = P.solve(P.cholesky(covariance), residual, lower=True), mean.size // size

    def whiten(x: Node) -> Node:
        lanes = {covariance: P.reshape(spread, (count, size, size)), residual: P.reshape(x, (count, size))}
        return P.flatten(P.vectorize([white], lanes, count)[0])

    return whiten(constant), whiten(linear)


def jointly(latents: Sequence[Latent], terms: Sequence[Term]) -> Node:
    """For normal terms with affine means, and terms that are affine themselves, by one dense factorisation."""
    variables = [latent.variable for latent in latents]
    size = sum(variable.size for variable in variables)
    normal = [term for term in terms if family_name(term) in ("Normal", "MvNormal")]
    if not normal or size > _MOST_DENSE_LATENTS or not all(map(is_unbounded, latents)):
        raise NoRule
    constant, linear = map(P.concatenate, zip(*(_whitened(term, variables) for term in normal), strict=True))
    if size * constant.size > _LARGEST_JACOBIAN:
        raise NoRule
    affine = [
        polynomial(term.log_density, variables, 1).get(1, P.constant(0.0)) for term in terms if term not in normal
    ]
    whole, shapes = P.variable("latents", (size,)), [variable.shape for variable in variables]
    outputs = [linear, reduce(P.add, map(P.total, affine), P.constant(0.0))]
    outputs = P.substitute(outputs, dict(zip(variables, P.unpack(whole, shapes), strict=True)))
    rows, slope = P.vectorize(outputs, {whole: P.constant(np.eye(size))}, size)
    precision = P.matmul(rows, P.transpose(rows))
    peak = P.unpack(P.solve(precision, slope - P.matmul(rows, constant)), shapes)
    values = P.substitute([P.total(term.log_density) for term in terms], dict(zip(variables, peak, strict=True)))
    return reduce(P.add, values) + (size * P.LOG_ROOT_2PI - P.total(P.log(P.diagonal(P.cholesky(precision)))))
