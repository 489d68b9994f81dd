"""The joint density of the parameters and the hidden draws, over one vector of free coordinates for the draws.

A Gaussian draw is non-centred: it is its mean plus its scale times a standard normal. The marginal then
stays smooth as that scale goes to zero. A chain keeps its own coordinates, in which it is banded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from flatfit.latents import multinormal
from flatfit.objective.base import Array
from flatfit.problems import InputError
from flatppl import program as P
from flatppl.charts import Chart, chart_of
from flatppl.errors import Refusal
from flatppl.measures.base import Latent, Term, map_terms
from flatppl.measures.conjugates import family_name
from flatppl.program import Node
from flatppl.values.sets import ArraySet

_SPARSE_SHARE = 0.1


def _chart(latent: Latent) -> Chart:
    try:
        if isinstance(latent.support, ArraySet):
            return chart_of(latent.support)
        raise Refusal("it has no fixed shape")
    except Refusal as error:
        raise InputError(f"the hidden draw `{latent.name}` cannot be integrated out: {error.message}") from None


def _is_whole_space(chart: Chart) -> bool:
    return chart.is_identity and bool(np.isinf(chart.low).all() and np.isinf(chart.high).all())


def _with_sparse_products(node: Node) -> Node:
    """A rewrite rule: a fixed matrix that is mostly zero, times a vector, reads only the elements that it needs."""
    if not isinstance(node.op, P.Matmul) or node.ndim != 2 or node.shape[1] != 1 or node.args[0].value is None:
        return node
    matrix = node.args[0].value
    width = max(1, int(np.count_nonzero(matrix, axis=1).max()))
    if width > _SPARSE_SHARE * matrix.shape[1]:
        return node
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :width]
    weights = np.take_along_axis(matrix, columns, 1)
    columns = np.where(weights == 0, columns[:, :1], columns)
    return P.expand(P.total(weights.T * P.take(P.flatten(node.args[1]), columns.T), 0))


def _with_tests_settled(node: Node) -> Node:
    """A rewrite rule: a comparison that the ranges decide, such as whether an exponential is at least 0."""
    if node.op is not P.less_equal or node.value is not None:
        return node
    return P.broadcast(P.at_least(node.args[1], node.args[0]), node.shape)


def coordinates_read(nodes: Sequence[Node], theta: Node) -> Array:
    """A mask of the coordinates that `nodes` are computed from."""
    read = np.zeros(theta.size, bool)
    for node in P.dependents(nodes, [theta]):
        if theta in node.args or (node is theta and theta in nodes):
            source = P.gathered(node)
            read[source[1].value if source else slice(None)] = True
    return read


class Joint:
    """`terms` read `theta`, the free coordinates `u` of all hidden draws, and the variables `data`."""

    def __init__(self, theta: Node, terms: Sequence[Term], data: Sequence[Node] = ()) -> None:
        self.theta, self.data, self.written = theta, list(data), list(terms)
        self.latents = [latent for term in terms for latent in term.latents]
        charts = {latent: _chart(latent) for latent in self.latents}
        sizes = [math.prod(chart.shape) for chart in charts.values()]
        self.u = P.variable("latents", (sum(sizes),))
        #: For each coordinate, the number of its draw.
        self.draws = np.repeat(np.arange(len(sizes)), sizes)
        free = dict(zip(charts, P.unpack(self.u, [chart.shape for chart in charts.values()]), strict=True))
        members: dict[Node, Node] = {}
        priors, others, scales = list[Term](), list[Term](), list[Node]()
        for term in terms:
            own = replace(term, latents=())
            if family_name(term) == "MvNormal" and term.point is not None:
                own = replace(own, log_density=multinormal.log_density(term.point, *term.parameters))
            for latent in term.latents:
                z, chart = free[latent], charts[latent]
                law = family_name(term) if term.point is latent.variable and _is_whole_space(chart) else None
                pending = [other.variable for other in self.latents if other.variable not in members]
                if law in ("Normal", "MvNormal") and not P.dependents(term.parameters, pending):
                    mean, spread = term.parameters
                    shift = multinormal.correlated(spread, z) if law == "MvNormal" else P.unbroadcast(spread) * z
                    members[latent.variable], scale = mean + shift, P.constant(1.0)
                    own = Term(P.normal_log_density(z), origin=term.origin)
                    if law == "Normal":
                        own = replace(
                            own, log_density=P.valid_if(P.at_least(P.unbroadcast(spread), 0), own.log_density)
                        )
                else:
                    members[latent.variable], volume = _constrained(chart, z)
                    priors.append(Term(volume, origin=term.origin))
                    scale = term.parameters[1] if law == "Normal" else P.constant(math.nan)
                scales.append(P.flatten(P.broadcast(scale, z.shape)))
            (priors if term.latents else others).append(own)

        def resolved(nodes: list[Node]) -> list[Node]:
            for _ in range(len(members) + 1):
                nodes = P.substitute(nodes, members)
                if not P.dependents(nodes, members):
                    return P.rewrite(nodes, lambda node: _with_sparse_products(_with_tests_settled(node)))
            raise InputError("the sets of the hidden draws depend on one another in a cycle")

        self.terms = map_terms(resolved, [*others, *priors])
        #: The terms that are no hidden draw's own.
        self.observed = self.terms[: len(others)]
        #: Each draw in model coordinates; and the prior's scale for each coordinate, NaN if it is not Gaussian.
        *self.members, self.scales = resolved([*(latent.variable for latent in self.latents), P.concatenate(scales)])

    @cached_property
    def chain_scales(self) -> Array:
        """A mask of the coordinates that the scales of Gaussian chains read."""
        return coordinates_read([self.scales], self.theta)

    @cached_property
    def centred_scales(self) -> Array:
        """A mask of the coordinates that a Normal's scale reads, if what it divides by that reads a draw."""
        normals = [term for term in self.terms if family_name(term) == "Normal"]
        scales = [term.parameters[1] for term in normals if P.depends(term.log_density, [self.u])]
        return coordinates_read(scales, self.theta)


def _constrained(chart: Chart, z: Node) -> tuple[Node, Node]:
    """The member at free coordinates, and the log Jacobian."""
    return (z, P.constant(0.0)) if _is_whole_space(chart) else chart.constrain(z)
