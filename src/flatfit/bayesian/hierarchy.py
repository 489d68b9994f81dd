"""Hierarchical models: the few parameters that set scales, and the many latents that are nearly Gaussian given those.

For each draw of the few, the latents are drawn from their Laplace approximation. The ratio of the joint density to
that proposal is an unbiased estimate of the marginal one, so the weights correct the approximation as well.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from flatfit.bayesian.free import Ends, FreeDensity
from flatfit.bayesian.importance import Integrand
from flatfit.bayesian.mixture import log_student, student_draws
from flatfit.bayesian.modes import Landscape, Mode, improper, nearest_mode, root_of, tails
from flatfit.objective.base import Array, Box
from flatfit.objective.density import ModelDensity, kept_with
from flatfit.objective.staged import StagedObjective, total_of
from flatfit.objective.structure import DENSE, cholesky
from flatfit.problems import Problem
from flatfit.solver.newton import Status, climb
from flatppl import program as P
from flatppl.charts import Chart
from flatppl.measures.base import Term
from flatppl.program import Kind, Node

_MOST_OUTER, _ELEMENTS_AT_ONCE = 20, 2**19
#: How far the marginal density of a scale is followed, in its logarithm. Beyond, the latents lose their digits.
_REACH = 14.0
_PRODUCTS = (P.mul, P.div, P.power, P.xlogy)


@dataclass(frozen=True)
class Hierarchy:
    #: A mask of the box coordinates.
    is_latent: Array
    #: Whether the prior of a latent narrows with another parameter. A sampler of both would miss the funnel's neck.
    is_centred: bool
    #: Of the latents' free coordinates. Its data are all box coordinates, of which it reads the others.
    objective: StagedObjective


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
    objective = StagedObjective(z, [Term(total)], [x], density.backend)
    own = [variables[index] for index in latents]
    priors = [term.log_density for term in terms if term.point is not None and P.depends(term.point, own)]
    is_centred = any(a in latents and b not in latents for a, b in _interactions(priors, variables))
    return Hierarchy(np.isin(np.arange(x.size), inner), is_centred, objective)


def hierarchy_of(density: FreeDensity) -> Hierarchy | None:
    model, box = density.setup.density, density.setup.box
    if not isinstance(model, ModelDensity) or model.exposed or not isinstance(density.setup.objective, StagedObjective):
        return None
    key = ("hierarchy", box.low.tobytes(), box.high.tobytes(), box.free.tobytes())
    found: Hierarchy | None = kept_with(model, key, lambda: _hierarchy(model, box))
    return found


class Nested:
    """The density of the outer coordinates, with the latents integrated out."""

    def __init__(self, density: FreeDensity, hierarchy: Hierarchy, landscape: Landscape) -> None:
        self.density, self.objective = density, hierarchy.objective
        self.inner = hierarchy.is_latent[density.varied]
        self.outer = outer = ~self.inner
        self.ends = Ends(density.ends.low[outer], density.ends.high[outer])
        self.modes = [
            Mode(mode.centre[outer], root_of((mode.root @ mode.root.T)[np.ix_(outer, outer)]), mode.height)
            for mode in landscape.modes
        ]
        #: The latents are searched for from each joint mode's, for the draws that are nearest to that mode.
        self.starts = np.array([mode.centre[self.inner] for mode in landscape.modes])
        size = self.objective.size
        self.degrees = 10.0 + 4 * size
        self.is_staged = not self.objective.programs.derivatives.left_to_jax
        derivatives = self.objective.programs.derivatives.batched.arithmetic
        self.integrand = Integrand(self._weigh, 4 * (derivatives + 3000 + 100 * size**2 + size**3 / 3))

    def _conditional(self, outer: Array) -> tuple[Array, Array, Array, Array]:
        """For each row: all free coordinates at the latents' mode, its height, and their precision's factor.

        The last mask marks the rows that have those.
        """
        u, size = np.zeros((len(outer), self.density.size)), self.objective.size
        u[:, self.outer] = outer
        nearest = nearest_mode(self.modes, outer)
        objective = self.objective.with_data([self.density.to_box(u)])
        with np.errstate(all="ignore"):
            end = climb(
                objective, self.starts[nearest], Box.unbounded(size), tolerance=0.1, most_steps=40, is_near=True
            )
            has_start = end.status != Status.NO_FINITE_START
            factors = cholesky(np.where(has_start[:, None, None], end.curvature, np.eye(size)))
            # Any Gaussian is a valid proposal, so one that is not at a maximum only costs efficiency.
            if (rows := np.flatnonzero(np.isnan(factors[:, 0, 0]))).size:
                positive = DENSE.made_positive(end.curvature[rows], np.ones((rows.size, size), bool))
                factors[rows] = cholesky(positive * (1 + 1e-8 * np.eye(size)))
        is_found = has_start & np.isfinite(factors).all(axis=(1, 2))
        factors[~is_found] = np.eye(size)
        u[:, self.inner] = end.x
        return u, end.value + self.ends.log_slopes(outer).sum(axis=1), factors, is_found

    def _weigh(self, outer: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        size, parts = self.objective.size, []
        for chunk in np.array_split(outer, min(len(outer), math.ceil(len(outer) * size**2 / _ELEMENTS_AT_ONCE))):
            u, _, factors, is_found = self._conditional(chunk)
            noise = student_draws(len(u), size, self.degrees, rng)
            log_proposal = log_student(np.vecdot(noise, noise), size, self.degrees) + _log_determinants(factors)
            for index in reversed(range(size)):  # solves `factor.T @ step = noise` in place
                later = np.vecdot(factors[:, index + 1 :, index], noise[:, index + 1 :])
                noise[:, index] = (noise[:, index] - later) / factors[:, index, index]
            u[:, self.inner] += noise
            parts.append((np.where(is_found, self.density.values(u) - log_proposal, -np.inf), u))
        return np.concatenate([part[0] for part in parts]), np.vstack([part[1] for part in parts])

    def _laplace(self, outer: Array) -> Array:
        _, heights, factors, is_found = self._conditional(outer)
        return np.where(is_found, heights - _log_determinants(factors), -np.inf)

    def improper(self, mode: Mode) -> Problem | None:
        """A funnel's neck is too thin to show in the joint density's tails, but its mass shows in the marginal."""
        centre, root = mode.centre, mode.root
        mode = Mode(centre, root, float(self._laplace(centre[None])[0]))
        reach = centre + np.outer([-1, 1], np.where(self.ends.bounded, _REACH, 1e3 * np.linalg.norm(root, axis=1)))
        endless, beyond = tails(self._laplace, mode, reach, self.ends)
        endless |= beyond > 100
        return improper(self.density.labels(np.flatnonzero(self.outer)[endless])) if endless.any() else None


def _log_determinants(factors: Array) -> Array:
    return np.asarray(np.log(factors.diagonal(0, 1, 2)).sum(axis=1))
