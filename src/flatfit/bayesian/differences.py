"""Derivatives by differences, for a program that only JAX could differentiate exactly.

A sampler needs its modes only roughly, and one batch of values in NumPy is ready long before JAX has compiled.
"""

from __future__ import annotations

import numpy as np

from flatfit.objective.base import Array, Box, Derivatives, Hint, Objective
from flatfit.objective.staged import StagedObjective
from flatppl import program as P

#: The points of one Hessian grow with the square of the size.
_MOST_SIZE, _MOST_WORK = 8, 5e7
#: Steps are this share of a standard deviation given the others, and of the distance to an end.
_SHARE = 0.01


class Differences(Objective):
    tolerance = 1e-2

    def __init__(self, exact: StagedObjective, box: Box) -> None:
        self.exact, self.box, self.size = exact, box, exact.size
        self.varied = np.flatnonzero(box.free)
        self.rows, self.columns = (self.varied[at] for at in np.tril_indices(self.varied.size, -1))
        unit = np.eye(self.size)
        ahead = np.vstack([unit[self.varied], unit[self.rows] + unit[self.columns]])
        self.stencil = np.vstack([np.zeros(self.size), ahead, -ahead])
        program = exact.programs.values.batched
        # Each step is a few calls, and a scan's call costs much the same for one point as for hundreds.
        self.work = 15 * program.work + 2 * len(self.stencil) * program.arithmetic
        #: The standard deviations at the highest point so far, and its height.
        self._widths, self._height = np.array([min(hint.sizes, default=1.0) for hint in exact.hints()]) / 100, -np.inf

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self.exact.values(x)

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        varied, rows, columns = self.varied, self.rows, self.columns
        room = np.minimum(x - self.box.low, self.box.high - x)
        steps = _SHARE * np.minimum(self._widths, room)
        values = self.exact.values((x[:, None] + steps[:, None] * self.stencil).reshape(-1, self.size))
        centre, ahead, behind = np.split(values.reshape(len(x), -1), [1, (len(self.stencil) + 1) // 2], axis=1)
        slopes, bends = np.zeros((2, *x.shape))
        slopes[:, varied], both = (ahead - behind)[:, : varied.size] / 2, 2 * centre - ahead - behind
        bends[:, varied], steps = both[:, : varied.size], np.where(self.box.free, steps, 1.0)
        curvature = bends[..., None] * np.eye(self.size)
        mixed = (both[:, varied.size :] - bends[:, rows] - bends[:, columns]) / 2
        curvature[:, rows, columns] = curvature[:, columns, rows] = mixed
        heights = np.where(np.isfinite(both.sum(axis=1)), centre[:, 0], -np.inf)
        if heights[top := heights.argmax()] > self._height - 1:
            self._height = max(self._height, heights[top])
            self._widths = steps[top] / np.sqrt(np.abs(bends[top]) + 1e-8)
        return Derivatives(centre[:, 0], slopes / steps, curvature / steps[:, None] / steps[..., None])

    def hints(self) -> list[Hint]:
        return self.exact.hints()

    def fault(self, x: Array) -> str | None:
        return self.exact.fault(x)


def by_differences(objective: Objective, box: Box) -> Differences | None:
    """None unless the objective is small, and has a scan or a library routine."""
    if not isinstance(objective, StagedObjective) or box.free.sum() > _MOST_SIZE:
        return None
    if not any(isinstance(node.op, P.Scan | P.Routine) for node in P.ancestors([objective.programs.total])):
        return None
    rough = Differences(objective, box)
    return rough if rough.work < _MOST_WORK else None
