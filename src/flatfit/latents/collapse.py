"""Makes the marginal of a list of terms: over its hidden draws, or over some of its own coordinates as well."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from flatfit.latents.joint import Joint
from flatfit.latents.laplace import Laplace
from flatfit.latents.marginal import Marginal
from flatfit.latents.programs import StagedPrograms
from flatfit.objective.base import Array, Box
from flatppl import program as P
from flatppl.executors.numpy_executor import Backend
from flatppl.measures.base import Latent, Term, map_terms
from flatppl.program import Node
from flatppl.values.sets import REALS


def marginal_of(
    theta: Node, terms: Sequence[Term], box: Box, data: Sequence[Node] = (), backend: Backend = None
) -> Marginal:
    """`terms` read `theta`, which lies in `box`, their own `latents`, and the variables `data`."""
    joint = Joint(theta, terms, data)
    try:
        return Marginal(Laplace(StagedPrograms(joint, backend)), box)
    except P.NotStaged:
        from flatfit.latents.traced import TracedPrograms

        return Marginal(Laplace(TracedPrograms(joint, backend, box)), box)


def part_of(box: Box, places: Array) -> Box:
    return Box(*(getattr(box, item.name)[places] for item in fields(box)))


@dataclass(frozen=True)
class Collapsed:
    """A density with some of its coordinates integrated out. `objective` is a function of the others, `kept`."""

    objective: Marginal
    kept: Array
    #: For the number of each draw of `objective` that stands for coordinates, their places.
    places: dict[int, Array]


def collapsed(
    theta: Node, terms: Sequence[Term], hidden: Array, box: Box | None = None, backend: Backend = None
) -> Collapsed:
    """Integrates the unbounded coordinates `hidden` of `theta` out of `terms`, by Laplace's method.

    Those that a Gaussian term scores directly are non-centred, as hidden draws are. Some coordinate must be left.
    """
    left, terms = np.isin(np.arange(theta.size), hidden), list(terms)
    kept, found = np.flatnonzero(~left), dict[Latent, Array]()

    def claim(places: Array) -> Latent:
        left[places] = False
        latent = Latent(f"coordinates {len(found) + 1}", P.variable("hidden", places.shape), REALS.power(places.shape))
        found[latent] = places
        return latent

    points = {}
    for index, term in enumerate(terms):
        source = None if term.point is None or term.latents else P.gathered(term.point)
        if source is not None and source[0] is theta:
            places = np.asarray(source[1].value)
            if left[places].all() and np.unique(places).size == places.size:
                terms[index] = replace(term, latents=(latent := claim(places),))
                points[term.point] = latent.variable
    if left.any():
        terms.insert(0, Term(P.constant(0.0), latents=(claim(np.flatnonzero(left)),)))
    rest = P.variable("theta", kept.shape)
    parts = [(kept, rest), *((places.ravel(), P.flatten(latent.variable)) for latent, places in found.items())]
    terms = map_terms(lambda nodes: _from_parts(nodes, theta, parts, points), terms)
    objective = marginal_of(
        rest, terms, Box.unbounded(kept.size) if box is None else part_of(box, kept), backend=backend
    )
    latents = objective.programs.joint.latents
    return Collapsed(objective, kept, {latents.index(latent): places for latent, places in found.items()})


def _from_parts(
    nodes: list[Node], theta: Node, parts: Sequence[tuple[Array, Node]], known: dict[Node | None, Node]
) -> list[Node]:
    """`nodes` with `theta` put together from `parts`. What reads one part reads it directly, and so no other."""
    place = np.argsort(np.concatenate([places for places, _ in parts]))
    sizes = [places.size for places, _ in parts]
    owner, starts = np.repeat(np.arange(len(parts)), sizes)[place], np.cumsum([0, *sizes])
    new = {theta: P.take(P.concatenate([values for _, values in parts]), place)}
    for node in P.dependents(nodes, [theta]):
        if node in known:
            new[node] = known[node]
        elif (source := P.gathered(node)) is not None and source[0] is theta:
            owners = np.unique(owner[source[1].value])
            if owners.size == 1:
                new[node] = P.take(parts[owners[0]][1], place[source[1].value] - starts[owners[0]])
    return P.substitute(nodes, new)
