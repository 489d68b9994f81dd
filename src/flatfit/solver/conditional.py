"""Maxima with some coordinates held at given values: the points of profiles, contours, limits and impacts."""

from __future__ import annotations

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.solver.diagnosis import MOST_STEPS, diagnose
from flatfit.solver.newton import Solution, Status, climb
from flatfit.solver.probes import conditional_errors

_MOST_HALVINGS, _MOST_GIVING_WAY = 6, 8
_GIVING_WAY = 4.0 ** np.arange(-3, 5)


def predicted(objective: Objective, near: Solution, box: Box, held: Array, values: Array) -> Array:
    """For each lane of `near`, where its quadratic model peaks once the `held` coordinates take `values`."""
    structure, shift = objective.structure, np.where(held, values - near.x, 0.0)
    with np.errstate(all="ignore"):
        factor = structure.factor(near.curvature, near.moving & ~held)
        response = factor.solve(-structure.times(near.curvature, shift)) * factor.ok[:, None]
    return np.where(held, values, box.towards(near.x, near.x + np.nan_to_num(response)))


def _valid_beside(objective: Objective, near: Solution, box: Box, x: Array, lanes: Array | None) -> Array:
    """The best point that differs from `x` in one free coordinate. On a wall, they must give way to a held one."""
    free = np.flatnonzero(box.free)[:_MOST_GIVING_WAY]
    sizes = np.minimum(conditional_errors(objective, near), 1 + np.abs(x))
    steps = (np.arange(x.size) == free[:, None]) * sizes
    points = box.towards(x, x + np.vstack([0 * x, *(share * steps for share in (*_GIVING_WAY, *-_GIVING_WAY))]))
    with np.errstate(all="ignore"):
        values = objective.values(points, None if lanes is None else np.repeat(lanes, len(points)))
    return np.asarray(points[np.nan_to_num(values, nan=-np.inf, posinf=-np.inf).argmax()])


def conditional(
    objective: Objective,
    near: Solution,
    box: Box,
    held: Array,
    values: Array,
    tolerance: float,
    lanes: Array | None = None,
    halvings: int = _MOST_HALVINGS,
) -> Solution:
    """For each lane, the maximum with the `held` coordinates at `values`, followed from the maximum `near`.

    `held` and `values` have a row for each lane. A lane that does not converge is examined as a fit would be.
    """
    starts = predicted(objective, near, box, held, values)
    found = climb(objective, starts, box.holding(held), lanes=lanes, tolerance=tolerance, is_near=True)
    for lane in np.flatnonzero(~found.converged).tolist():
        row, data = slice(lane, lane + 1), None if lanes is None else lanes[lane : lane + 1]
        own = box.holding(held[lane])
        start = np.where(held[row], values[row], near.x[row])
        again = climb(objective, start, own, lanes=data, tolerance=tolerance, most_steps=MOST_STEPS)
        if again.status[0] == found.status[lane] == Status.NO_FINITE_START and not near.converged[lane]:
            start = _valid_beside(objective, near[row], own, start[0], data)[None]
            again = climb(objective, start, own, lanes=data, tolerance=tolerance, most_steps=MOST_STEPS)
        if again.status[0] == found.status[lane] == Status.NO_FINITE_START and halvings:
            halfway = conditional(
                objective, near[row], box, held[row], (near.x[row] + values[row]) / 2, tolerance, data, halvings - 1
            )
            if halfway.status[0] != Status.NO_FINITE_START:
                again = conditional(objective, halfway, box, held[row], values[row], tolerance, data, halvings // 2)
        if found.status[lane] != Status.NO_FINITE_START and not again.value[0] > found.value[lane] - 1e-9:
            again = found[[lane]]
        if again.status[0] in (Status.STALLED, Status.OUT_OF_STEPS) and lanes is None:
            verdict = diagnose(objective, own, again)
            again, is_found = verdict.end, "unfinished" not in verdict.causes
            again.x[0], again.value[0] = verdict.x, verdict.value
            again.status[0] = Status.IRREGULAR if is_found and not again.converged[0] else again.status[0]
        found.assign(lane, again)
    return found


def has_height(found: Solution) -> Array:
    """Whether each lane has found the height of its maximum, even if not a single regular point."""
    return np.asarray(found.status <= Status.IRREGULAR)
