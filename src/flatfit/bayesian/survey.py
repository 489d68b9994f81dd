"""The landscape to draw from. A hierarchy's joint mode is far from its mass, or missing, so it is not sought."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.hierarchy import coordinates_read, hierarchy_of
from flatfit.bayesian.modes import Landscape, Mode, improper, landscape_of, with_tails
from flatfit.bayesian.nested import WIDTH_OF_SCALE, nested_of
from flatfit.objective.staged import StagedObjective
from flatppl import program as P

#: Up to this size it costs little to climb into a funnel's neck.
_MOST_CLIMBED = 20


def _scanned(density: FreeDensity) -> Landscape | None:
    hierarchy = hierarchy_of(density)
    if hierarchy is None or not (hierarchy.is_centred or hierarchy.is_scaled):
        return None
    nested = nested_of(density, [Mode(density.from_box(density.with_jacobian().start), np.eye(density.size), 0.0)])
    mode = nested.scanned() if nested else None
    return with_tails(density, Landscape([mode], has_mode=False)) if mode else None


def _with_scales_held(density: FreeDensity, search: bool | None) -> Landscape | None:
    """The modes of all else, given the bounded parameters that the priors of vectors read."""
    setup = density.setup
    if density.size <= _MOST_CLIMBED or not isinstance(setup.objective, StagedObjective):
        return None
    theta, is_read = setup.objective.programs.theta, np.zeros(setup.start.size, bool)
    for term in setup.objective.programs.terms:
        if term.point is not None and term.point.size > 1 and P.depends(term.point, [theta]):
            own = coordinates_read([term.point], theta)
            is_read |= coordinates_read(term.parameters, theta) & ~own
    is_held = is_read[density.varied] & density.ends.bounded
    if not is_held.any():
        return None
    start = density.with_jacobian().start
    found = landscape_of(
        FreeDensity(replace(setup, box=setup.box.holding(density.varied[is_held]), start=start)), search
    )
    modes = []
    for mode in found.modes:
        centre, root = density.from_box(start), np.diag(np.full(density.size, WIDTH_OF_SCALE))
        centre[~is_held], root[np.ix_(~is_held, ~is_held)] = mode.centre, mode.root
        modes.append(Mode(centre, root, float(density.values(centre[None])[0])))
    if found.improper is not None:
        return replace(found, modes=modes)
    missed = tuple(problem for problem in found.problems if problem.kind == "multimodal")
    return with_tails(density, Landscape(modes, has_mode=False, problems=missed))


def survey(density: FreeDensity, search: bool | None) -> Landscape:
    """With `search=True` the joint density is searched as it stands."""
    found = None if search else _scanned(density) or _with_scales_held(density, search)
    found, hierarchy = found or landscape_of(density, search, is_rough=True), hierarchy_of(density)
    if hierarchy is not None and hierarchy.is_centred and found.improper is None:
        nested = nested_of(density, found.modes)
        if nested is not None and (labels := nested.endless()):
            return replace(found, improper=improper(labels))
    return found
