"""Adaptive quadrature of a density in a few dimensions: Clenshaw-Curtis rules on boxes that are halved where needed.

The rule has nodes on the faces of a box, so no jump or peak can hide between two boxes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.importance import BUDGET
from flatfit.bayesian.modes import Mode
from flatfit.objective.base import Array

#: By the number of dimensions: the degree of the rule, and the relative error that ends the halving.
_RULES = {1: (16, 1e-10), 2: (16, 1e-8), 3: (12, 1e-5)}
MOST_DIMENSIONS = max(_RULES)
#: The axes are `t`, at `_CORE * sinh(t)` standard deviations from the mode: even near it, logarithmic far out.
_CORE, _EDGES = 3.0, (-40.0, -4.0, 0.0, 4.0, 40.0)
_MOST_POINTS, _POINTS_AT_ONCE, _MOST_ROUNDS = 6e6, 2**16, 100


@cache
def _rule(degree: int) -> tuple[Array, Array, Array]:
    """On [0, 1]: the nodes, their weights, and the rows that give the last three Chebyshev coefficients."""
    angles, orders = np.linspace(math.pi, 0, degree + 1), np.arange(degree + 1)
    coefficients = np.linalg.inv(np.cos(np.outer(angles, orders)))
    return (1 + np.cos(angles)) / 2, 1 / (1 - orders[::2] ** 2) @ coefficients[::2], coefficients[-3:]


def _first_boxes(modes: list[Mode]) -> Array:
    """Each further mode is at the corner of boxes of about its own size."""
    main, size = modes[0], modes[0].centre.size
    boxes = np.array([np.transpose(box) for box in itertools.product(itertools.pairwise(_EDGES), repeat=size)])
    for mode in modes[1:]:
        centre, widths = main.whitened(mode.centre), np.linalg.norm(np.linalg.solve(main.root, mode.root), axis=1)
        cuts = np.arcsinh((centre + np.outer([-8, 0, 8], widths)) / _CORE)
        for (_, axis), cut in np.ndenumerate(cuts):
            is_near = ((boxes[:, 0] < cuts[-1]) & (boxes[:, 1] > cuts[0])).all(axis=1)
            is_cut = is_near & (boxes[:, 0, axis] < cut) & (cut < boxes[:, 1, axis])
            boxes = np.vstack([boxes[~is_cut], _halves(boxes[is_cut], axis, cut)])
    return boxes


def _halves(boxes: Array, axes: Array | int, cuts: Array | float) -> Array:
    lower, upper, rows = boxes.copy(), boxes.copy(), np.arange(len(boxes))
    lower[rows, 1, axes] = upper[rows, 0, axes] = cuts
    return np.vstack([lower, upper])


def _measured(density: FreeDensity, mode: Mode, boxes: Array, degree: int) -> Array:
    """For each box, the logs of its integral and of the error along each axis."""
    (nodes, weights, last), (count, _, size) = _rule(degree), boxes.shape
    t = boxes[:, 0, :, None] + (boxes[:, 1] - boxes[:, 0])[..., None] * nodes

    def log_density(y: Array) -> Array:
        values = density.values(mode.centre + y.reshape(-1, size) @ mode.root.T).reshape(y.shape[:-1])
        return np.asarray(values + np.log(_CORE**2 + np.square(y)) @ np.full(size, 0.5))

    shapes = [(count, *(-1 if at == axis else 1 for at in range(size))) for axis in range(size)]
    y = np.stack(np.broadcast_arrays(*(_CORE * np.sinh(t[:, axis]).reshape(shapes[axis]) for axis in range(size))), -1)
    logs = log_density(y)
    ridges = [_ridges(log_density, y, logs, axis) for axis in range(size)]
    tops = np.max([part.reshape(count, -1).max(axis=1) for part in (logs, *ridges)], axis=0)
    tops = np.nan_to_num(tops, neginf=0.0).reshape(-1, *[1] * (size - 1))
    values, columns = np.exp(logs - tops[..., None]), []
    for axis, ridge in enumerate(ridges):
        lines = np.abs(np.moveaxis(values, axis + 1, -1) @ last.T).sum(axis=-1) / 2 + np.exp(ridge - tops) / degree
        columns.append(_integrated(lines, weights))
    with np.errstate(divide="ignore"):
        scales = tops.ravel() + np.log(boxes[:, 1] - boxes[:, 0]).sum(axis=1)
        return np.asarray(np.log([_integrated(values, weights), *columns]).T + scales[:, None])


def _ridges(log_density: Callable[[Array], Array], y: Array, logs: Array, axis: int) -> Array:
    """For each line of nodes along an axis, the log height of a peak that falls between them, or minus infinity.

    Such a peak leaves no trace in the values, but a parabola through their logarithms points to it.
    """
    y, logs = np.moveaxis(y, axis + 1, -2), np.moveaxis(logs, axis + 1, -1)
    three = np.clip(logs.argmax(axis=-1), 1, logs.shape[-1] - 2)[..., None] + np.arange(-1, 2)
    places, heights = np.take_along_axis(y[..., axis], three, -1), np.take_along_axis(logs, three, -1)
    found, top = np.full(logs.shape[:-1], -np.inf), heights.max(axis=-1)
    with np.errstate(all="ignore"):
        slopes, middles = np.diff(heights) / np.diff(places), (places[..., 1:] + places[..., :-1]) / 2
        bends = -np.diff(slopes)[..., 0] / np.diff(middles)[..., 0]
        vertices = middles[..., 0] + slopes[..., 0] / bends
        peaks = heights[..., 1] + bends * np.square(vertices - places[..., 1]) / 2
        is_suspect = (bends > 0) & (vertices > places[..., 0]) & (vertices < places[..., 2]) & (peaks > top + 1)
    if is_suspect.any():
        points = y[..., 0, :][is_suspect]
        points[:, axis] = vertices[is_suspect]
        found[is_suspect] = log_density(points)
    return np.where(found > top + 1, found, -np.inf)


def _integrated(values: Array, weights: Array) -> Array:
    while values.ndim > 1:
        values = values @ weights
    return values


def affordable_boxes(density: FreeDensity) -> float:
    return min(_MOST_POINTS, max(BUDGET / 3 / density.work, 2e3)) / (_RULES[density.size][0] + 1) ** density.size


def cubature(density: FreeDensity, modes: list[Mode]) -> tuple[float, float]:
    """The log of the integral, and a bound on its error."""
    (degree, tolerance), size = _RULES[density.size], density.size
    at_once, left = max(1, _POINTS_AT_ONCE // (degree + 1) ** size), affordable_boxes(density)
    new, boxes, logs = _first_boxes(modes), np.empty((0, 2, size)), np.empty((0, size + 1))
    rounding = 1e-14 * (1 + abs(modes[0].height))
    for _ in range(_MOST_ROUNDS):
        parts = [_measured(density, modes[0], new[at : at + at_once], degree) for at in range(0, len(new), at_once)]
        boxes, logs, left = np.vstack([boxes, new]), np.vstack([logs, *parts]), left - len(new)
        top = logs.max()
        total = np.exp(logs[:, 0] - top).sum()
        errors = np.exp(logs[:, 1:] - top).sum(axis=1) / total
        if errors.sum() <= max(tolerance, rounding) or left < 2:
            break
        worst = np.argsort(-errors)
        enough = np.searchsorted(np.cumsum(errors[worst]), 0.999 * errors.sum() - tolerance / 4) + 1
        chosen, kept = np.split(worst, [min(enough, math.ceil(left / 4))])
        axes = logs[chosen, 1:].argmax(axis=1)
        new = _halves(boxes[chosen], axes, boxes[chosen, :, axes].mean(axis=1))
        boxes, logs = boxes[kept], logs[kept]
    return float(top + math.log(total) + np.linalg.slogdet(modes[0].root)[1]), float(errors.sum() + rounding)
