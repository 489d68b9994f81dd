"""Stand-ins for a marginal that are cheaper or safer to climb. They have its values and gradient, but another curvature."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flatfit.latents.anchors import Anchor
from flatfit.objective.base import Array, Derivatives, Objective
from flatfit.objective.structure import DENSE

if TYPE_CHECKING:
    from flatfit.latents.marginal import Marginal

#: How near the modes must be, for a gradient that only guides.
_TOLERANCE = 1e-2


class Steadied(Objective):
    """Above its best value the log density hardly bends in a scale, and Newton's step throws that far too low.

    For the scale `s` of a Gaussian, Fisher's information is the curvature less three times the slope over `s`.
    """

    def __init__(self, marginal: Marginal) -> None:
        self.marginal, self.size, self.work = marginal, marginal.size, marginal.work
        self.tolerance = marginal.tolerance

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self.marginal.values(x, lanes)

    def steadied(self, x: Array, gradient: Array, curvature: Array) -> Array:
        box = self.marginal.box
        room = np.where(np.isinf(box.high) & np.isfinite(box.low), self.marginal.inside(x) - box.low, np.inf)
        # A slope that is worth less than one unit on the way to zero is left alone: the maximum may lie there.
        extra = 3 * np.maximum(-gradient / room - room**-2, 0.0)
        return np.asarray(curvature + extra[..., None] * np.eye(self.size))

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        value, gradient, curvature = self.marginal.derivatives(x, lanes, _TOLERANCE)
        return Derivatives(value, gradient, self.steadied(x, gradient, curvature))


class Secant(Steadied):
    """For large models: a curvature that costs no further factorisation.

    That of the joint density at the modes is cheap, and is nearly all there is for fixed effects. What the log
    determinant adds to it is learnt from the gradients on the way (Dennis, Martinez and Tapia, 1989).
    """

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return self.marginal.extended(self._evaluated, x, lanes)

    def _evaluated(self, x: Array, data_sets: Array) -> Derivatives:
        pairs = zip(x.copy(), data_sets.tolist(), strict=True)
        return Derivatives(*map(np.array, zip(*(self._at(*pair) for pair in pairs), strict=True)))

    def _at(self, x: Array, data_set: int) -> tuple[float, Array, Array]:
        marginal, data_sets = self.marginal, np.array([data_set])
        near, data = marginal.anchors.nearest(x, data_set), marginal.summaries(data_sets)
        found = marginal.integral(x[None], marginal.predicted(x[None], data_sets), data, _TOLERANCE / 10)
        gradient = found.gradient[0]
        if not np.isfinite(found.value[0] + gradient.sum()):
            return np.nan, gradient, np.eye(x.size)
        response, known = marginal.response(x, found, data, None if near is None else near.curvature)
        known = self.steadied(x, gradient, known)
        curvature = known if near is None else near.curvature if near.excess is None else known + near.excess
        curvature = DENSE.made_positive(curvature[None], np.ones((1, x.size), bool))[0]
        if near is not None:
            step, fall = x - near.x, near.gradient - gradient
            expected = curvature @ step
            if step @ fall > 0.05 * (step @ expected) > 0:  # the update of Broyden, Fletcher, Goldfarb and Shanno
                curvature += np.outer(fall, fall) / (step @ fall) - np.outer(expected, expected) / (step @ expected)
        marginal.anchors.add(Anchor(x, gradient, curvature, found.mode[0], response, curvature - known), data_set)
        return found.value[0], gradient, curvature
