"""Gaussians for the latents of a hierarchy, one for each lane, from a dense or a sparse curvature."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.objective.structure import DENSE, Structure, cholesky
from flatfit.solver.newton import Status, climb
lazy from flatfit.objective.sparse.factorisation import Factorisation, Sparse


class _DenseFactors:
    """What `Factorisation` is to a sparse matrix."""

    def __init__(self, matrices: Array) -> None:
        self.matrices, self.lower = matrices, cholesky(matrices)
        self.log_pivots = 2 * np.log(self.lower.diagonal(0, 1, 2))
        self.ok = np.isfinite(self.log_pivots).all(axis=1)

    def _substituted(self, b: Array, is_transposed: bool) -> Array:
        """NumPy has no triangular solve for a stack."""
        x, size, lower = np.zeros(b.shape), b.shape[-1], self.lower
        for at in reversed(range(size)) if is_transposed else range(size):
            row, known = (lower[:, :, at], slice(at + 1, None)) if is_transposed else (lower[:, at], slice(at))
            x[..., at] = (b[..., at] - np.vecdot(row[:, known], x[..., known])) / row[:, at]
        return x

    def solve(self, b: Array) -> Array:
        return self.draw(self._substituted(b, is_transposed=False))

    def draw(self, noise: Array) -> Array:
        return self._substituted(noise, is_transposed=True)


class Gaussians(NamedTuple):
    modes: Array
    #: The log density there. It is not finite in a lane that has no Gaussian.
    heights: Array
    #: Of the precision.
    factors: _DenseFactors | Factorisation


def _factored(structure: Structure, matrices: Array) -> _DenseFactors | Factorisation:
    if structure is DENSE:
        return _DenseFactors(matrices)
    assert isinstance(structure, Sparse)
    return Factorisation(structure, matrices)


def work_of(structure: Structure, size: int) -> float:
    """Of one factorisation."""
    if structure is DENSE:
        return 40 * size**2 + size**3 / 3
    assert isinstance(structure, Sparse)
    return structure.work


def solved(objective: Objective, starts: Array) -> Gaussians:
    """Where one Newton step is exact."""
    value, gradient, curvature = objective.derivatives(starts, np.arange(len(starts)))
    factors = _factored(objective.structure, curvature)
    step = factors.solve(gradient)
    return Gaussians(starts + step, value + np.vecdot(step, gradient) / 2, factors)


def climbed(objective: Objective, starts: Array) -> Gaussians:
    size, structure = objective.size, objective.structure
    end = climb(objective, starts, Box.unbounded(size), tolerance=0.1, most_steps=40, is_near=True)
    has_start = end.status != Status.NO_FINITE_START
    factors = _factored(structure, end.curvature)
    # Any Gaussian is a valid proposal, so one that is not at a maximum only costs efficiency.
    if (rows := np.flatnonzero(has_start & ~factors.ok)).size:
        curvature = end.curvature.copy()
        curvature[rows] = structure.made_positive(curvature[rows], np.ones((rows.size, size), bool))
        if structure is DENSE:
            curvature[rows] *= 1 + 1e-8 * np.eye(size)
        factors = _factored(structure, curvature)
    return Gaussians(end.x, np.where(has_start, end.value, -np.inf), factors)
