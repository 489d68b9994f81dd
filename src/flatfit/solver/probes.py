"""Looks at the log density around a point where the Hessian says too little."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.solver.budget import affordable
from flatfit.solver.flatness import Flatness
from flatfit.solver.newton import Solution, Status, climb

_RUNGS = (1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_MOST_PROFILED, _STEPS_OF_PROFILE = 12, 40
#: A drop that is beyond doubt, and the number of slow steps that marks an asymptote.
_CLEAR_DROP, _CRAWLS_OF_ASYMPTOTE = 1e-2, 6


def noise_of(objective: Objective, box: Box, end: Solution) -> float:
    """The change of value that means nothing: measured, by moving the point in its last digits."""
    x = end.x[0]
    points = box.towards(x, x + box.free * np.spacing(x) * np.random.default_rng(0).integers(-4, 5, (6, x.size)))
    values = objective.values(points)
    return float(1e-7 + 1e-12 * abs(end.value[0]) + np.ptp([end.value[0], *values[np.isfinite(values)]]))


def conditional_errors(objective: Objective, end: Solution) -> Array:
    with np.errstate(divide="ignore"):
        return np.asarray(1 / np.sqrt(np.abs(objective.structure.diagonal(end.curvature)[0])))


def way_up(objective: Objective, box: Box, end: Solution, flat: Flatness, noise: float) -> Array | None:
    """A higher point along a direction of negative or vanishing curvature, as from a saddle."""
    x, directions = end.x[0], list(flat.directions())
    if len(directions) > 1:  # where all second derivatives vanish, a product of parameters may still rise
        directions += list(np.random.default_rng(0).choice([-1.0, 1.0], (4, len(directions))) @ directions)
    if not directions:
        return None
    lengths = np.concatenate([10.0 ** np.arange(-8, 8), -(10.0 ** np.arange(-8, 8))])
    points = box.towards(x, x + (lengths[:, None, None] * np.array(directions)).reshape(-1, x.size))
    heights = np.nan_to_num(objective.values(points), nan=-np.inf, posinf=-np.inf)
    return points[heights.argmax()] if heights.max() > end.value[0] + 10 * noise else None


def singular_coordinates(objective: Objective, box: Box, end: Solution) -> Array:
    """Those along which the density has a pole at this point: it falls by like amounts at 1e2, 1e4 and 1e6 steps."""
    x, step = end.x[0], np.maximum(conditional_errors(objective, end), np.spacing(np.abs(end.x[0])))
    tiny = box.free & (step <= 1e-7 * np.maximum(np.abs(x), np.abs(end.start[0])))
    found = np.zeros(x.size, bool)
    for index in np.flatnonzero(tiny)[:200]:
        for side in (1, -1):
            points = np.tile(x, (3, 1))
            points[:, index] += side * step[index] * np.array([1e1, 1e3, 1e5])
            if box.contains(points).all():
                near, far = -np.diff(objective.values(points))
                found[index] |= near > 0.01 and 0.3 * near < far < 3 * near
    return found


@dataclass
class Profiles:
    """Outward profiles of some coordinates. Rows are coordinates, and columns the lower and the upper side."""

    indices: Array
    #: How far the profile stays level, or infinity if it does all the way.
    level_for: Array
    #: The first point that is clearly lower, or NaN.
    lower: Array
    #: The highest point seen, its value, and whether that side was still rising at its last rung.
    best: Array
    best_value: float
    rising: Array


def suspects(end: Solution, flat: Flatness) -> Array:
    """The coordinates that the curvature may not determine, the likeliest first."""
    if flat.among.sum() <= _MOST_PROFILED:
        return np.flatnonzero(flat.among)
    next_step = np.abs(flat.step(end.gradient[0]))
    score = np.maximum(flat.shares, next_step / (np.abs(end.x[0] - end.start[0]) + 1e-300) * (next_step > 0))
    score[flat.among & (flat.diagonal == 0)] = 1.0
    return np.argsort(-score, kind="stable")[: np.count_nonzero(score > 1e-4)]


def profiles(objective: Objective, box: Box, end: Solution, indices: Array, noise: float) -> Profiles:
    indices = indices[: affordable(objective, _STEPS_OF_PROFILE, 1, _MOST_PROFILED)]
    x, top, noise = end.x[0], float(end.value[0]), 10 * noise
    reach = np.maximum(
        np.abs(x - end.start[0]), np.minimum(100 * conditional_errors(objective, end), np.maximum(np.abs(x), 1))
    )
    held, side = np.repeat(indices, 2), np.tile([-1.0, 1.0], indices.size)
    edge = np.where(side < 0, box.low[held], box.high[held])
    room = np.abs(edge - x[held])
    points, heights = np.tile(x, (held.size, 1)), np.full(held.size, top)
    level_for, lower = np.full(held.size, np.inf), np.full(points.shape, np.nan)
    best, best_value, rising = x, top, np.zeros(held.size, bool)
    going = np.flatnonzero(room > 0)
    for rung in _RUNGS:
        if not going.size:
            break
        distance = rung * reach[held[going]]
        # An end of the box is approached ever closer, but not reached.
        left = np.maximum(
            room[going] * np.exp(-np.minimum(distance / room[going], 60)), 4 * np.abs(np.spacing(edge[going]))
        )
        target = np.where(
            distance > 0.1 * room[going], edge[going] - side[going] * left, x[held[going]] + side[going] * distance
        )
        starts, distance = points[going], np.abs(target - x[held[going]])
        # Along a straight ridge, the line through the maximum and the last rung leads to the next.
        ahead = (
            x + (starts - x) * ((target - x[held[going]]) / (starts - x)[np.arange(going.size), held[going]])[:, None]
        )
        ahead = box.towards(starts, np.where(np.isfinite(ahead), ahead, starts))
        starts[np.arange(going.size), held[going]] = ahead[np.arange(going.size), held[going]] = target
        starts = np.where((objective.values(ahead) > objective.values(starts) + noise)[:, None], ahead, starts)
        found = climb(
            objective, starts, box.holding(held[going, None] == np.arange(x.size)), tolerance=1e-4, most_steps=100
        )
        values = np.where(found.status == Status.NO_FINITE_START, -np.inf, found.value)
        rising[going] = (values > top + noise) & (values >= heights[going] - noise)
        if values.max() > best_value:
            best, best_value = found.x[values.argmax()], float(values.max())
        points[going], heights[going] = found.x, values
        fell = values < top - noise
        level_for[going[fell]] = np.minimum(level_for[going[fell]], distance[fell])
        done = values < top - _CLEAR_DROP
        lower[going[done & np.isfinite(values)]] = found.x[done & np.isfinite(values)]
        going = going[~done]
    return Profiles(
        indices, level_for.reshape(-1, 2), lower.reshape(-1, 2, x.size), best, best_value, rising.reshape(-1, 2)
    )


def is_asymptote(objective: Objective, box: Box, below: Array) -> Array:
    """For points below a level stretch: whether the way back up never ends.

    Newton's method reaches the end of a ridge in a few steps, but gains only a fixed share a step up an asymptote.
    """
    known = np.isfinite(below).all(axis=1)
    result = np.zeros(len(below), bool)
    if known.any():
        result[known] = climb(objective, below[known], box, may_stretch=False).crawls >= _CRAWLS_OF_ASYMPTOTE
    return result


def has_only_drifted(objective: Objective, end: Solution) -> Array:
    """The coordinates that are within an error of their start, so that a drift along a ridge can pass for a heading."""
    bends = objective.structure.diagonal(objective.derivatives(end.start).curvature)[0]
    return np.asarray(np.abs(bends) * np.square(end.x[0] - end.start[0]) < 1)


def headings(box: Box, end: Solution) -> Array:
    """For each coordinate +1 or -1 if the climb was carrying it off to that infinity, and otherwise 0.

    Up an asymptote each step gains a fixed share of what is left, and yet the steps do not shrink.
    """
    count = min(int(end.crawls[0]), len(end.path) - 1) // 2
    if count < _CRAWLS_OF_ASYMPTOTE // 2:
        return np.zeros(end.x.shape[1])
    early, middle, late = (end.path[-1 - back][0] for back in (2 * count, count, 0))
    first, second = middle - early, late - middle
    keeps_pace = (first * second > 0) & (np.abs(second) > 0.4 * np.abs(first))
    is_open = np.isinf(np.where(second > 0, box.high, box.low))
    return np.asarray(np.sign(second) * (keeps_pace & is_open & (np.abs(second) > 1e-2 * np.abs(late - end.start[0]))))
