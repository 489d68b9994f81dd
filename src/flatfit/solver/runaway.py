"""A climb towards infinity that has stopped on the way, where it can pass for a maximum or a ridge."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.solver.newton import Solution, Status, climb

_RUNGS, _SHRINK = 6, 1e-2


class Runaway(NamedTuple):
    #: The coordinates that go to infinity.
    which: Array
    #: A point on the way, near the limit and yet clear of rounding.
    point: Solution
    #: Whether the log density rises without limit.
    diverges: bool


def _inwards(objective: Objective, box: Box, x: Array, lead: int) -> Solution:
    """The profile where the coordinate `lead` is nearer to 0. Other large ones are likely to go as a power of it."""
    large = box.free & (np.abs(x) > np.abs(x[lead]) ** 0.25)
    starts = np.where(large, x * _SHRINK ** np.array([[0.0], [0.5], [1.0]]), x)
    starts[:, lead] = x[lead] * _SHRINK
    starts = box.towards(x, starts)
    best = np.nan_to_num(objective.values(starts), nan=-np.inf).argmax()
    return climb(objective, starts[[best]], box.holding([lead]), tolerance=1e-3, most_steps=50)


def runaway(objective: Objective, box: Box, end: Solution, noise: float) -> Runaway | None:
    """Follows the profile of the largest coordinate back: it falls either ever faster, or by like amounts."""
    x, top = end.x[0], end.value[0]
    is_open = box.free & np.isinf(np.where(x > 0, box.high, box.low))
    lead, unclear = int((np.abs(x) * is_open).argmax()), 1e-2 + 10 * noise
    if not is_open[lead]:
        return None
    rungs = [_inwards(objective, box, x, lead)]
    if rungs[0].status[0] == Status.NO_FINITE_START or top - rungs[0].value[0] > 1e3 * unclear:
        return None
    while len(rungs) < _RUNGS and rungs[-1].status[0] != Status.NO_FINITE_START:
        rungs.append(_inwards(objective, box, rungs[-1].x[0], lead))
    drops = np.nan_to_num(-np.diff([top, *(rung.value[0] for rung in rungs)]), nan=np.inf)
    which = is_open & (np.abs(x) > 3 * np.abs(rungs[0].x[0]))
    if drops.size > 3 and drops[3] > 0.5 and abs(drops[2] / drops[3] - 1) < 0.1:
        return Runaway(which, rungs[0], True)
    # The end of a ridge is abrupt, but a limit is neared by a power law: a slight fall comes before a greater one.
    is_gradual = (drops[:-1] > 1e-6) & (drops[:-1] < 0.1) & (drops[1:] > 5 * drops[:-1])
    if drops[0] < unclear and is_gradual.any() and drops[1:].max() > 1e-2 and which.any():
        return Runaway(which, rungs[int(np.abs(drops[1:]).argmin())], False)
    return None
