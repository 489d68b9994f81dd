"""A search for better and for equal maxima, within a fixed budget of work so that results repeat."""

from __future__ import annotations

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.solver.budget import BUDGET, affordable
from flatfit.solver.newton import Solution, Status, climb
from flatfit.solver.scans import scanned
from flatfit.solver.starts import Candidates, mirrored

_MOST_LANES, _MOST_CANDIDATES, _USUAL_STEPS = 32, 512, 30
_ROUGH_TOLERANCE, _MOST_STEPS, _MOST_SCANS = 1e-3, 100, 4
#: Maxima whose heights differ by less are equal.
SAME_HEIGHT = 1e-6


class NoFiniteStart(Exception):
    def __init__(self, tried: Array) -> None:
        self.tried = tried


def _rough(objective: Objective, starts: Array, box: Box) -> Solution:
    steps = affordable(objective, max(1, len(starts)), _MOST_STEPS // 2, _MOST_STEPS)
    return climb(objective, starts, box, tolerance=max(_ROUGH_TOLERANCE, objective.tolerance), most_steps=steps)


def _starts(objective: Objective, box: Box, start: Array, given: Array, lanes: int) -> tuple[Array, Array]:
    """The starts to climb from, and all the candidates that were looked at."""
    candidates = Candidates(objective, box, start)
    points = candidates.drawn(int(np.clip(4 * BUDGET / objective.work / 8, 16, _MOST_CANDIDATES)), given)
    values = candidates.values(points)
    if not np.isfinite(values).any():
        points = np.vstack([points, candidates.uniform()])
        values = candidates.values(points)
    order = np.argsort(-values, kind="stable")[: np.isfinite(values).sum()]
    first = [start]
    if lanes > 2:
        first += [candidates.swept(start), *(candidates.swept(points[index]) for index in order[: lanes // 16])]
    # The highest candidates are alike and often on a plateau, so half the lanes go to others at random.
    best = order[: max(1, (lanes - len(first)) // 2)]
    others = np.sort(order[len(best) :])[: max(0, lanes - len(first) - len(best))]
    return np.vstack([*first, points[best], points[others]]), np.vstack([start, points[:64]])


def _is_spike(found: Solution, box: Box, regular: Array) -> Array:
    """The lanes that ran up to an end of the box, ever higher, as when a mixture's component shrinks onto one point."""
    with np.errstate(all="ignore"):
        shrunk = np.fmin((found.x - box.low) / (regular - box.low), (box.high - found.x) / (box.high - regular))
    return np.asarray((shrunk < 1e-6).any(axis=1) & np.isin(found.status, (Status.STALLED, Status.OUT_OF_STEPS)))


def ranked(found: Solution, box: Box) -> Solution:
    """The lanes with a finite end, best first. Among equals a regular maximum wins, and then the earlier lane."""
    found = found[found.status != Status.NO_FINITE_START]
    if found.converged.any():
        regular = found[found.converged]
        spikes = _is_spike(found, box, regular.x[regular.value.argmax()])
        # Nearly every mixture has such spikes. They are the answer only if they are where most climbs lead.
        found = found[~spikes] if spikes.mean() < 0.25 else found
    if not len(found.x):
        return found
    top = found.value.max()
    lower = np.where(found.value >= top - (SAME_HEIGHT + 1e-12 * abs(top)), 0.0, top - found.value)
    return found[np.lexsort((~found.converged, lower))]


def _rescanned(objective: Objective, box: Box, found: Solution, lanes: int) -> Solution:
    """Where most climbs end lower than the best, there are many maxima, and a fine scan may show a higher one."""
    if lanes <= 2 or not len(found.x) or (found.converged[0] and np.mean(found.value > found.value[0] - 1e-3) > 0.5):
        return found
    candidates = Candidates(objective, box, found.x[0])
    for _ in range(_MOST_SCANS):
        top = found.value[0]
        if len(starts := scanned(candidates, found.x[0])[:lanes]):
            found = ranked(Solution.joined(found, _rough(objective, starts, box)), box)
        if found.value[0] < top + 1e-3:
            break
    return found


def search(
    objective: Objective, box: Box, start: Array, given: Array, groups: list[Array], known: Array | None
) -> Solution:
    """All the ends that were reached, best first. `given` marks the coordinates whose start the user chose.

    `known` is a point that an earlier climb got to.
    """
    cheap = objective.thinned() or objective
    lanes = affordable(cheap, _USUAL_STEPS, 2, _MOST_LANES)
    starts, tried = _starts(cheap, box, start, given, lanes)
    starts = starts if known is None else np.vstack([known, starts])
    found = _rescanned(cheap, box, ranked(_rough(cheap, starts, box), box), lanes)
    if cheap is not objective and len(found.x):
        rivals = distinct(found[found.converged], cheap)[:4]
        starts = rivals.x[rivals.value > rivals.value[:1] - 1e-2 * np.abs(rivals.value[:1])]
        found = _rough(objective, starts, box) if len(starts) and found.converged[0] else found[:0]
        if not found.converged.any():  # the sample misled, or hid the rows at fault
            found = _rough(objective, _starts(objective, box, start, given, 2)[0], box)
    found = ranked(found, box)
    if not len(found.x):
        raise NoFiniteStart(tried)
    if found.status[0] > Status.IRREGULAR:  # only a regular maximum is checked for twins
        return found
    images = mirrored(found.x[0], box, groups, objective.hints())
    level = cheap.values(found.x[:1])[0]
    images = images[(cheap.values(images) > level - 20) & (images != found.x[0]).any(axis=1)][:lanes]
    return ranked(Solution.joined(found, _rough(objective, images, box)), box) if len(images) else found


def distinct(maxima: Solution, objective: Objective) -> Solution:
    """The first of each group of lanes that lie within a tenth of a standard error of one another."""
    kept: list[int] = []
    for lane, x in enumerate(maxima.x):
        apart = x - maxima.x[kept]
        if not kept or np.abs(np.vecdot(apart, objective.structure.times(maxima.curvature[kept], apart))).min() > 1e-2:
            kept.append(lane)
    return maxima[kept]
