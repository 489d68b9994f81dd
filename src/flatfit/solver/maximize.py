"""From a start, or from none, to the best maximum and the verdict on it."""

from __future__ import annotations

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.solver.diagnosis import Maximum, diagnose, most_steps
from flatfit.solver.newton import Solution, Status, climb
from flatfit.solver.search import SAME_HEIGHT, NoFiniteStart, distinct, search

_ROUGH, _MOST_WORK_FOR_SECOND_ROUTE = 3, 3e6


def _from_start(objective: Objective, box: Box, start: Array) -> Solution:
    """With many rows, most of the way is covered on a sample of them."""
    if (cheap := objective.thinned()) is not None:
        rough = climb(cheap, start[None], box, tolerance=1e-2, most_steps=50)
        if rough.converged[0] and (rough.moving[0] == box.free).all():
            end = climb(objective, rough.x, box, most_steps=20)
            if end.converged[0]:
                end.start = rough.start
                return end
    end = climb(objective, start[None], box)
    # Bold steps over rough ground can land on the slope of another maximum, so a second route checks the first.
    if not end.converged[0] or (end.stumbles[0] >= _ROUGH and objective.work < _MOST_WORK_FOR_SECOND_ROUTE):
        second = climb(objective, start[None], box, is_cautious=True, most_steps=max(200, most_steps(objective) // 4))
        end = (
            second
            if second.value[0] > end.value[0] + (-SAME_HEIGHT if second.status[0] < end.status[0] else SAME_HEIGHT)
            else end
        )
    return end


def maximize(
    objective: Objective, box: Box, start: Array, given: Array, groups: list[Array], searches: bool | None
) -> Maximum:
    """`given` marks the starts that the user chose, and `groups` are the coordinates of each vector parameter.

    Unless `searches` says otherwise, other maxima are looked for if a start is missing or the climb from it fails.
    Raises `NoFiniteStart`.
    """
    start, given = objective.approach(box, start, given, groups)
    first: Maximum | None = None
    unfinished: Array | None = None
    if searches is False or (searches is None and (given[box.free].all() or objective.has_one_maximum())):
        end = _from_start(objective, box, start)
        if end.status[0] != Status.NO_FINITE_START:
            # A search is likelier to help a climb that is still under way than more steps are.
            may_go_on = searches is False or objective.has_one_maximum()
            first = diagnose(objective, box, end) if may_go_on or end.status[0] != Status.OUT_OF_STEPS else None
            unfinished = end.x[0] if first is None else None
        if first is not None:
            if searches is False or first.is_regular or first.value == np.inf or "rounding" in first.causes:
                return first
            if "unfinished" not in first.causes and objective.has_one_maximum():
                return first
        elif searches is False:
            raise NoFiniteStart(start[None])
    ends = search(objective, box, start, given, groups, unfinished)
    if first is not None and ends.value[0] < first.value + (-SAME_HEIGHT if ends.converged[0] else SAME_HEIGHT):
        return first
    end = climb(objective, ends.x[:1], box, most_steps=most_steps(objective))
    end = ends[:1] if end.status[0] == Status.NO_FINITE_START else end
    end.path, end.start = [(ends.start[0], float(objective.values(ends.start[:1])[0])), *end.path], ends.start[:1]
    best = diagnose(objective, box, end)
    if first is not None and "unfinished" in best.causes and best.value < first.value + SAME_HEIGHT:
        return first
    if best.is_regular and best.end.converged[0]:
        best.others = distinct(Solution.joined(best.end, ends[ends.converged]), objective)[1:]
        twins = best.others.x[best.others.value > best.value - SAME_HEIGHT - 1e-12 * abs(best.value)]
        with np.errstate(invalid="ignore"):
            differs = (np.abs(twins - best.x) > 0.02 * np.sqrt(best.covariance.diagonal())).any(axis=0)
        if differs.any():
            best.causes["twin"] = differs
    return best
