"""Adaptive quadrature of a density in a few dimensions: Clenshaw-Curtis rules on boxes that are halved where needed.

The rule has nodes on the faces of a box, so no jump or peak can hide between two boxes.
"""

from __future__ import annotations

import itertools
import math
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
    y, log_slopes = _CORE * np.sinh(t), np.log(_CORE * np.cosh(t))

    def along(axis: int, array: Array) -> Array:
        return array[:, axis].reshape(count, *(-1 if at == axis else 1 for at in range(size)))

    u = np.stack(np.broadcast_arrays(*(along(axis, y) for axis in range(size))), -1).reshape(-1, size)
    logs = density.values(mode.centre + u @ mode.root.T).reshape(count, *[degree + 1] * size)
    logs += sum(along(axis, log_slopes) for axis in range(size))
    tops = np.nan_to_num(logs.reshape(count, -1).max(axis=1), neginf=0.0)
    values, columns = np.exp(logs - tops.reshape(-1, *[1] * size)), []
    for axis in range(size):
        lines = np.abs(np.moveaxis(values, axis + 1, -1) @ last.T).sum(axis=-1) / 2
        columns.append(_integrated(lines, weights))
    with np.errstate(divide="ignore"):
        scales = tops + np.log(boxes[:, 1] - boxes[:, 0]).sum(axis=1)
        return np.asarray(np.log([_integrated(values, weights), *columns]).T + scales[:, None])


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
