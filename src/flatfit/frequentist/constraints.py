"""What is known of each parameter before the fit: the centre and the width that its own constraint gives it."""

from __future__ import annotations

import numpy as np

from flatfit.arguments import Setup
from flatfit.objective.base import Array
from flatfit.objective.density import ModelDensity, kept_with, settings
from flatfit.objective.staged import StagedObjective
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.newton import climb
from flatppl import program as P
from flatppl.measures.base import Term
from flatppl.program.jacobian import NOWHERE, Jacobians


def _from_settings(setup: Setup, density: ModelDensity) -> tuple[Array, Array] | None:
    given = settings(setup.module).parameters if setup.module else {}
    if not any(entry.width is not None for entry in given.values()):
        return None
    centres, widths = np.full((2, setup.start.size), np.nan)
    for block, parameter in zip(density.coordinates.space.blocks, density.coordinates.parameters, strict=True):
        entry, indices = given.get(block.name), density.coordinates.own[parameter.elements]
        if entry is not None and entry.width is not None and entry.auxdata is not None and (indices >= 0).all():
            scale = np.square(entry.width) if entry.constraint == "poisson" else 1.0
            centres[indices], widths[indices] = np.ravel(entry.auxdata * scale), np.ravel(entry.width)
    return centres, widths


def _own_cells(density: ModelDensity) -> tuple[StagedObjective, Array]:
    """The cells of the log density that read a single coordinate, and which coordinates have any."""
    theta = density.coordinates.theta
    terms, is_constrained = [], np.zeros(theta.size, bool)
    hidden = [latent.variable for term in density.terms for latent in term.latents]
    for term in density.terms:
        cells = term.log_density
        if term.family is None or not cells.size or P.depends(cells, hidden):
            continue
        try:
            ports = Jacobians([cells], theta)(cells)
        except P.NotStaged:
            continue
        if not ports or sum(port.width for port in ports if port.is_shared) > 8:
            continue
        columns = np.concatenate([port.pattern(cells.shape) for port in ports])
        last = columns.max(axis=0)
        alone = ((columns == last) | (columns == NOWHERE)).all(axis=0) & (last != NOWHERE)
        if alone.any():
            terms.append(Term(P.where(alone, cells, 0.0)))
            is_constrained[last[alone]] = True
    return StagedObjective(theta, terms), is_constrained


def constraints_of(setup: Setup, x: Array) -> tuple[Array, Array]:
    """For each coordinate; NaN if it is unconstrained.

    An imported file says them. Otherwise a constraint is every measurement, or prior, of that parameter alone.
    """
    density, nothing = setup.density, np.full(x.size, np.nan)
    if not isinstance(density, ModelDensity):
        return nothing, nothing
    if (given := _from_settings(setup, density)) is not None:
        return given
    objective, is_constrained = kept_with(density, "constraints", lambda: _own_cells(density))
    if not is_constrained.any():
        return nothing, nothing
    box = density.coordinates.box
    is_constrained = is_constrained & (objective.structure.diagonal(objective.derivatives(x[None]).curvature)[0] != 0)
    end = climb(objective, x[None], box.holding(~is_constrained))
    bends = objective.structure.diagonal(end.curvature)[0]
    is_known = is_constrained & (bends > 0) & (np.square(end.gradient[0]) < 1e-8 * bends)
    return np.where(is_known, end.x[0], np.nan), 1 / np.sqrt(np.where(is_known, bends, np.nan))


def pulls_of(setup: Setup, maximum: Maximum) -> dict[str, tuple[float, float]]:
    (centres, widths), own = constraints_of(setup, maximum.x), setup.coordinates.own
    pulls, errors = (maximum.limit - centres) / widths, np.sqrt(maximum.covariance.diagonal()) / widths
    return {
        label: (float(pulls[index]), float(errors[index]))
        for label, index in zip(setup.coordinates.labels, own, strict=True)
        if index >= 0 and setup.box.free[index] and np.isfinite(widths[index])
    }
