"""Starts from a fine scan along the coordinates that have many maxima: frequencies, peak positions, change points."""

from __future__ import annotations

import itertools

import numpy as np

from flatfit.objective.base import Array
from flatfit.solver.budget import affordable
from flatfit.solver.starts import Candidates

_MOST_SCANNED, _FEWEST_POINTS, _MOST_POINTS, _PEAKS, _NEIGHBOURS = 8, 256, 4096, 4, 8
#: In a batch, a point costs this share of a step of one climb.
_STEPS_OF_POINT = 0.25


def _with_best_amplitudes(candidates: Candidates, points: Array) -> Array:
    """One Newton step in the coordinates that a mean is linear in. For Gaussian noise that is their maximum."""
    objective = candidates.objective
    moving = np.broadcast_to(candidates.box.free & [hint.is_linear for hint in objective.hints()], points.shape)
    if not moving.any():
        return points
    with np.errstate(all="ignore"):
        _, gradient, curvature = objective.derivatives(points)
        diagonal = np.abs(objective.structure.diagonal(curvature))
        factor = objective.structure.factor(np.nan_to_num(curvature), moving, 1e-9 * diagonal + (diagonal == 0))
        step = np.nan_to_num(factor.solve(gradient)) * factor.ok[:, None]
    return candidates.box.towards(points, points + step)


def _along(candidates: Candidates, x: Array, index: int, grid: Array) -> Array:
    """The highest separate peaks along one coordinate."""
    box, rng, hints = candidates.box, candidates.rng, candidates.objective.hints()
    points = np.tile(x, (2 * grid.size, 1))
    # A peak shows only at about the right width, so in every other point one more coordinate is drawn anew.
    others = [at for at in candidates.free.tolist() if not (hints[at].is_linear or hints[at].grid or hints[at].turn)]
    for turn, other in enumerate(others):
        column = points[2 * turn + 1 :: 2 * len(others), other]
        column[:] = rng.choice(candidates.options[other], column.size) * 10 ** rng.uniform(-1.5, 0, column.size)
    for phase in (at for at in candidates.free.tolist() if hints[at].turn):
        origins = hints[phase].grid or hints[phase].turn * np.linspace(-0.5, 0.5, 16)
        points[:, phase] = rng.choice(origins, len(points))
    points[:, index] = np.repeat(grid, 2)
    points = _with_best_amplitudes(candidates, np.where(box.contains(points), points, x))
    values, peaks = candidates.values(points), list[int]()
    while len(peaks) < _PEAKS and np.isfinite(values[best := int(values.argmax())]):
        peaks.append(best)
        values[max(0, best - _NEIGHBOURS) : best + _NEIGHBOURS] = -np.inf
    return points[peaks]


def _rearranged(candidates: Candidates, x: Array, indices: list[int], count: int) -> Array:
    """For several peaks: the best of `count` random points, and `x` with two of them in each other's place."""
    drawn = _with_best_amplitudes(candidates, candidates.drawn(count, np.zeros(x.size, bool)))
    pairs = list(itertools.combinations(indices, 2))
    swapped = np.tile(x, (len(pairs), 1))
    for point, (a, b) in zip(swapped, pairs, strict=True):
        point[[a, b]] = x[[b, a]]
    swapped = _with_best_amplitudes(candidates, np.where(candidates.box.contains(swapped), swapped, x))
    return np.vstack([drawn[np.argsort(-candidates.values(drawn))[: 2 * _PEAKS]], swapped])


def scanned(candidates: Candidates, x: Array) -> Array:
    """Starts that are `x` with such coordinates moved to some of their best places."""
    box, hints, starts = candidates.box, candidates.objective.hints(), [np.empty((0, x.size))]
    indices = [index for index in candidates.free.tolist() if hints[index].grid]
    most = affordable(candidates.objective, 2 * _STEPS_OF_POINT * (len(indices) + 1), 0, _MOST_POINTS)
    if len(indices) > _MOST_SCANNED or most < 2 * _NEIGHBOURS:
        return starts[0]
    for index in indices:
        grid = np.array(hints[index].grid)
        if (grid := grid[(grid > box.low[index]) & (grid < box.high[index])]).size:
            chosen = np.linspace(0, grid.size - 1, min(most, max(grid.size, _FEWEST_POINTS))).round().astype(int)
            starts.append(_along(candidates, x, index, grid[chosen]))
    if len(indices) > 1:
        starts.append(_rearranged(candidates, x, indices, min(most, 2 * _FEWEST_POINTS)))
    return np.vstack(starts)
