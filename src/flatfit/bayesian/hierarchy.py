"""Splits a hierarchical model into its many latents, which are nearly Gaussian given the few that scale them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flatfit.bayesian.free import FreeDensity
from flatfit.objective.base import Array, Box
from flatfit.objective.density import ModelDensity, kept_with
from flatfit.objective.staged import StagedObjective, total_of
from flatppl import program as P
from flatppl.charts import Chart
from flatppl.measures.base import Term
from flatppl.program import Kind, Node

_MOST_OUTER = 20
#: Thousands of curvatures are factored, so a sparse one pays at a far smaller size than in a fit.
_MOST_ALWAYS_DENSE = 60
_PRODUCTS = (P.mul, P.div, P.power, P.xlogy)


@dataclass(frozen=True)
class Hierarchy:
    #: A mask of the box coordinates.
    is_latent: Array
    #: Whether the prior of a latent narrows with another parameter. A sampler of both would miss the funnel's neck.
    is_centred: bool
    #: Whether the others only scale the latents, by themselves or by a matrix factor, as in a non-centred model.
    is_scaled: bool
    #: Of the latents' free coordinates. Its data are all box coordinates, of which it reads the others.
    objective: StagedObjective


def coordinates_read(outputs: Sequence[Node], theta: Node) -> Array:
    """A mask of the elements of `theta` that `outputs` may depend on."""
    is_read = np.full(theta.size, theta in outputs)
    for node in P.dependents(outputs, [theta]):
        if theta in node.args:
            source = P.gathered(node)
            is_read[slice(None) if source is None else source[1].value] = True
    return is_read


def _interactions(outputs: list[Node], variables: list[Node]) -> set[tuple[int, int]]:
    """The pairs of variables, both ways round, of which one scales the other somewhere."""
    reads = {variable: frozenset([index]) for index, variable in enumerate(variables)}
    pairs = set()
    for node in P.dependents(outputs, variables):
        if node not in reads:
            parts = [reads.get(arg, frozenset()) for arg in node.args]
            reads[node] = frozenset().union(*parts) if node.kind >= Kind.REAL else frozenset()
            if len(parts) == 2 and (node.op in _PRODUCTS or isinstance(node.op, P.Matmul | P.Routine)):
                left, right = parts
                pairs |= {(a, b) for a in left for b in right if a not in right or b not in left}
    return pairs | {(b, a) for a, b in pairs}


def _hierarchy(density: ModelDensity, box: Box) -> Hierarchy | None:
    coordinates = density.coordinates
    space, places = coordinates.space, [parameter.coordinates for parameter in coordinates.parameters]
    variables = [P.variable(block.name, block.chart.shape) for block in space.blocks]
    position, volume = space.from_box(variables)
    terms = density.target.terms(position)
    total = total_of(terms) + volume
    pairs, latents = _interactions([total], variables), list[int]()
    if any(term.latents for term in terms):
        return None
    is_bounded = [bool(np.isfinite([box.low[at], box.high[at]]).any()) for at in places]
    for index in sorted(range(len(places)), key=lambda index: (-places[index].size, is_bounded[index])):
        at = places[index]
        may_join = at.size > 1 or (latents and np.isinf([box.low[at], box.high[at]]).sum() != 1)
        if may_join and box.free[at].all() and not any((index, other) in pairs for other in latents):
            latents.append(index)
    inner = np.concatenate([places[index] for index in sorted(latents)] or [np.zeros(0, int)])
    if not inner.size or not 0 < box.free.sum() - inner.size <= _MOST_OUTER:
        return None
    z, x = P.variable("latents", inner.shape), P.variable("others", box.low.shape)
    pieces = space.split(x)
    for index, free in zip(sorted(latents), P.unpack(z, [variables[at].shape for at in sorted(latents)]), strict=True):
        ends = (end[places[index]].reshape(free.shape) for end in (box.low, box.high))
        pieces[index], log_slope = Chart(free.shape, *ends).to_box(free)
        total = total + log_slope
    (total,) = P.substitute([total], dict(zip(variables, pieces, strict=True)))
    objective = StagedObjective(z, [Term(total)], [x], density.backend, _MOST_ALWAYS_DENSE)
    own = [variables[index] for index in latents]
    priors = [term.log_density for term in terms if term.point is not None and P.depends(term.point, own)]
    parameters = [node for term in terms for node in term.parameters]

    def is_mixed(nodes: list[Node]) -> bool:
        return any(a in latents and b not in latents for a, b in _interactions(nodes, variables))

    outer_nodes = set(P.dependents([total], [x])) - set(P.dependents([total], [z])) - {x}
    is_plain = all(P.unbroadcast(node).size <= x.size - z.size for node in outer_nodes)
    is_scaled = is_mixed(parameters) and (is_plain or any(isinstance(node.op, P.Routine) for node in outer_nodes))
    return Hierarchy(np.isin(np.arange(x.size), inner), is_mixed(priors), is_scaled, objective)


def hierarchy_of(density: FreeDensity) -> Hierarchy | None:
    model, box = density.setup.density, density.setup.box
    if not isinstance(model, ModelDensity) or model.exposed or not isinstance(density.setup.objective, StagedObjective):
        return None
    key = ("hierarchy", box.low.tobytes(), box.high.tobytes(), box.free.tobytes())
    found: Hierarchy | None = kept_with(model, key, lambda: _hierarchy(model, box))
    return found
