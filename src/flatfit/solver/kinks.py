"""Maxima at a kink, such as a median, or against a wall, such as the largest value under `Uniform(0, theta)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import minimize

from flatfit.objective.base import Array, Box, Objective, Smoothing
from flatfit.solver.flatness import flatness_of
from flatfit.solver.newton import Solution, Status, climb

_SOFTNESS = (1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10)
_MOST_BY_SIMPLEX = 12


@dataclass
class Corner:
    x: Array
    value: float
    #: The coordinates along which the density has no curvature there.
    sharp: Array
    #: Of the others, with the sharp directions held.
    covariance: Array


def _by_smoothing(objective: Objective, box: Box, end: Solution, noise: float, rounds: bool) -> Corner | None:
    if (smoothing := objective.smoothed(end.x[0], rounds)) is None:
        return None
    # The softest objectives can lead away to a lower maximum.
    tries = (_followed(objective, smoothing, box, end, noise, _SOFTNESS[first:]) for first in (0, 2))
    return next(filter(None, tries), None)


def _followed(
    objective: Objective, smoothing: Smoothing, box: Box, end: Solution, noise: float, ladder: Sequence[float]
) -> Corner | None:
    """Follows the maxima of ever less smoothed objectives. Curvature that grows as they sharpen marks the corner."""
    ends = []
    x = _off_the_wall(objective, smoothing(ladder[0]), box, end)
    for softness in ladder:
        found = climb(smoothing(softness), x[None], box, tolerance=max(1e-6, 0.1 * softness**0.5), most_steps=100)
        if found.status[0] not in (Status.CONVERGED, Status.IRREGULAR):
            break  # as near as rounding allows
        x = found.x[0]
        ends.append(found)
    if len(ends) < 5 or not np.isfinite(value := objective.values(x[None])[0]) or value < end.value[0] - 1e-5 - noise:
        return None
    structure = smoothing(1.0).structure
    for hard in (ends[4], ends[-1]):  # the kinks of many rows lie so close that they show only at the end
        with np.errstate(all="ignore"):
            growth = np.abs(structure.diagonal(hard.curvature)[0] / structure.diagonal(ends[2].curvature)[0])
        if (sharp := ends[-1].moving[0] & ((growth > 5) | (growth < 0.2))).any():
            break
    rest = flatness_of(structure, ends[4].curvature[0], ends[-1].moving[0] & ~sharp)
    return Corner(x, float(value), sharp, rest.covariance())


def _off_the_wall(objective: Objective, smooth: Objective, box: Box, end: Solution) -> Array:
    """A point towards the start or down the slope, since a barrier is too steep to begin from the wall itself."""
    x, slope = end.x[0], end.gradient[0] * box.free
    down = np.nan_to_num(-slope / (np.square(slope) + np.abs(objective.structure.diagonal(end.curvature)[0])))
    shares = np.array([0.0, 1e-6, 1e-4, 1e-2, 0.1, 0.5])[:, None]
    points = box.towards(x, x + np.vstack([shares * (end.start[0] - x), shares * down]))
    return np.asarray(points[np.nan_to_num(smooth.values(points), nan=-np.inf).argmax()])


def _by_simplex(objective: Objective, box: Box, end: Solution, noise: float) -> Corner | None:
    """For a function whose form is not known: Nelder and Mead's method, and then a look at each side."""
    free, x, value = np.flatnonzero(box.free), end.x[0].copy(), float(end.value[0])
    size = np.maximum(np.abs(x - end.start[0]), 1e-3 * np.abs(x))[free]
    size = np.where(size > 0, size, 1.0)

    def loss(u: Array) -> float:
        point = x.copy()
        point[free] += u * size
        height = objective.values(point[None])[0] if box.contains(point).all() else np.nan
        return -float(height) if np.isfinite(height) else np.inf

    # The method can collapse against a wall, so it starts anew, turned at random, until several runs gain nothing.
    rng, idle = np.random.default_rng(0), 0
    for width in np.resize([0.3, 0.03, 3e-3], 60):
        simplex = np.vstack(
            [
                np.zeros(free.size),
                width * np.linalg.qr(rng.normal(size=(free.size, free.size)))[0] * rng.choice([-1, 1]),
            ]
        )
        options = {
            "initial_simplex": simplex,
            "xatol": 1e-12,
            "fatol": 1e-13,
            "maxfev": 600 * free.size,
            "adaptive": free.size > 2,
        }
        found = minimize(loss, np.zeros(free.size), method="Nelder-Mead", options=options)
        x[free], gain, value = x[free] + found.x * size, -found.fun - value, -float(found.fun)
        if (idle := idle + 1 if gain < noise else 0) > 3 + free.size:
            break
    else:
        return None
    # Across a kink the slope jumps by far more than the curvature on either side accounts for.
    offsets = np.eye(x.size)[free] * (1e-7 * size)[:, None]
    here, below, above = (objective.derivatives(points) for points in (x[None], x - offsets, x + offsets))
    jump = np.abs((below.gradient - above.gradient)[np.arange(free.size), free]) / (2e-7 * size)
    diagonal = objective.structure.diagonal(here.curvature)[0]
    sharp = np.zeros(x.size, bool)
    sharp[free] = ~(np.abs(jump / diagonal[free] - 1) < 0.5) | ~np.isfinite(below.value + above.value)
    # Against a wall the simplex can stop short in the other coordinates.
    if (polished := climb(objective, x[None], box.holding(sharp), most_steps=20)).converged[0]:
        x, value = polished.x[0], float(polished.value[0])
    return Corner(x, value, sharp, flatness_of(objective.structure, here.curvature[0], box.free & ~sharp).covariance())


def corner(objective: Objective, box: Box, end: Solution, noise: float) -> Corner | None:
    """The maximum near the point where a climb has stalled, if there is one."""
    with np.errstate(all="ignore"):
        # Rounding the joins of a piecewise formula can push a value past its wall, so the walls are also tried alone.
        found = _by_smoothing(objective, box, end, noise, True) or _by_smoothing(objective, box, end, noise, False)
        if (
            found is None
            and end.status[0] == Status.STALLED
            and box.free.sum() <= _MOST_BY_SIMPLEX
            and objective.work < 1e7
        ):
            return _by_simplex(objective, box, end, noise)
    return found
