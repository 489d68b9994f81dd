"""Coordinates for NUTS in which weakly informed effects are in units of their prior, which removes their funnel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flatfit.bayesian.free import FreeDensity, volume_of
from flatfit.bayesian.hierarchy import coordinates_read
from flatfit.bayesian.modes import Mode
from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatfit.objective.staged import StagedObjective
from flatppl import program as P
from flatppl.charts import Chart
from flatppl.measures import continuous
from flatppl.measures.base import Term
from flatppl.program import Node

#: Effects whose posterior keeps a smaller share of the prior's width mix faster if they stay centred. Down to the
#: second share they may still have a funnel.
WEAK, FAIRLY_WEAK = 0.7, 0.4


class _Effects(NamedTuple):
    #: Among the free coordinates.
    places: Array
    #: As functions of the box coordinates.
    location: Node
    scale: Node


def box_program(density: FreeDensity, u: Node) -> tuple[Node, Node]:
    """The box coordinates of free ones, and the log Jacobian."""
    setup = density.setup
    inside, log_slope = Chart(u.shape, density.ends.low, density.ends.high).to_box(u)
    if setup.box.free.all():
        return inside, log_slope
    spread = P.take(inside, np.maximum(np.cumsum(setup.box.free) - 1, 0))
    return P.where(setup.box.free, spread, setup.start), log_slope


def _effects(density: FreeDensity, term: Term, theta: Node) -> _Effects | None:
    """If the term is a prior that is Normal in the free coordinates of a vector, with a scale that varies."""
    if term.family not in (continuous.Normal, continuous.LogNormal) or term.point is None or term.point.size < 2:
        return None
    source, box = P.gathered(term.point), density.setup.box
    if source is None or source[0] is not theta or not P.depends(term.parameters[1], [theta]):
        return None
    at, low = np.ravel(source[1].value), -np.inf if term.family is continuous.Normal else 0.0
    if coordinates_read(term.parameters, theta)[at].any() or np.unique(at).size < at.size:
        return None  # a chain's steps are centred on one another
    if not (box.free[at] & (box.low[at] == low) & (box.high[at] == np.inf)).all():
        return None
    location, scale = (P.flatten(P.broadcast(node, term.point.shape)) for node in term.parameters)
    return _Effects(np.searchsorted(density.varied, at), location, scale)


class Decentring:
    """The free coordinates `u` as a program of the sampler's `w`. Without such effects the two are the same."""

    def __init__(self, density: FreeDensity, mode: Mode, weak: float) -> None:
        objective, theta = density.setup.objective, volume_of(density.coordinates)[0]
        self.w = u = standard = P.variable("w", (density.size,))
        self.log_jacobian, self.places = P.constant(0.0), np.zeros(0, int)
        widths, units, is_used = np.linalg.norm(mode.root, axis=1), np.ones(density.size), np.zeros(density.size, bool)
        for term in objective.programs.terms if isinstance(objective, StagedObjective) else []:
            effects = _effects(density, term, theta)
            if effects is None or is_used[effects.places].any():
                continue
            places, given = effects.places, [effects.location, effects.scale]
            (scales,) = Batched([theta], [effects.scale], "numpy")(density.to_box(mode.centre[None]))[0]
            if not np.median(widths[places] / scales) > weak:
                continue
            # Parents come first. What a prior has read, or set, cannot be set by a later one.
            is_used |= coordinates_read(given, theta)[density.varied]
            is_used[places] = True
            location, scale = P.substitute(given, {theta: box_program(density, u)[0]})
            u = _with(u, places, location + scale * P.take(self.w, places))
            self.log_jacobian += P.total(P.log(scale))
            location, scale = P.substitute(given, {theta: box_program(density, self.w)[0]})
            standard = _with(standard, places, (P.take(self.w, places) - location) / scale)
            self.places, units[places] = np.concatenate([self.places, places]), scales
        self.u = u
        self._to_free, self._from_free = (Batched([self.w], [node], "numpy") for node in (u, standard))
        #: The mode's Gaussian in the new coordinates, roughly.
        self.start = Mode(self.from_free(mode.centre[None])[0], mode.root / units[:, None], mode.height)

    def to_free(self, w: Array) -> Array:
        return self._to_free(w.reshape(-1, w.shape[-1]))[0].reshape(w.shape) if self.places.size else w

    def from_free(self, u: Array) -> Array:
        return self._from_free(u)[0] if self.places.size else u


def _with(vector: Node, places: Array, values: Node) -> Node:
    return P.where(np.isin(np.arange(vector.size), places), P.scatter_add(values, places, vector.size), vector)
