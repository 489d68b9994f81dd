"""Conditional maxima near a known one, by steps that need only gradients.

One inverse Hessian, that of the known maximum, starts BFGS for all lanes. A lane that meets a bound or does not settle
is handed to Newton's method.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.objective.structure import DENSE, Dense
from flatfit.solver.conditional import conditional, has_height
from flatfit.solver.errors import ILL_CONDITIONED, inflation, inverse, principal_axes
from flatfit.solver.newton import Solution, Status, blas_for

#: In standard errors.
TOLERANCE = 1e-3
_MOST_STEPS = 40
#: In standard errors: the longest step.
_FAR = 2.0
#: How far, in standard errors, and in how many coordinates, a second maximum is looked for.
_PROBE, _MOST_PROBED = 0.5, 6
#: The curvatures of the lanes that go to Newton's method together hold about this many numbers.
_MOST_NUMBERS = 2**20


class Points(NamedTuple):
    """`value` is NaN where no maximum was found, and minus infinity where the model allows no point."""

    x: Array
    value: Array
    #: The derivative of the profile by the held coordinate.
    slope: Array
    #: Whether it is a single point with a positive curvature.
    is_regular: Array


@dataclass
class Neighbourhood:
    """The surroundings of the one lane of `top`."""

    objective: Objective
    box: Box
    top: Solution
    _latest: tuple[Array, Array] | None = None

    @cached_property
    def covariance(self) -> Array | None:
        """Over the moving coordinates, if the maximum is regular."""
        if not self.top.converged[0] or not isinstance(self.objective.structure, Dense):
            return None
        with blas_for(self.objective):
            covariance = inverse(self.top.curvature, self.top.moving)[0]
        return covariance if inflation(self.top.curvature[0], covariance) < ILL_CONDITIONED else None

    def about(self, objective: Objective, x: Array, value: float) -> Neighbourhood:
        """That of another maximum, whose curvature is much the same."""
        other = Neighbourhood(objective, self.box, self.top[[0]])
        other.top.x[0], other.top.value[0] = x, value
        vars(other)["covariance"] = self.covariance
        return other

    def _solver(self, held: Array) -> tuple[Array, Array]:
        """For each lane, the column of the covariance that holding a coordinate removes, and it over its variance."""
        assert self.covariance is not None
        columns, variances = self.covariance[held], self.covariance[held, held]
        return columns, columns / np.where(variances > 0, variances, 1.0)[:, None]

    def response(self, held: Array) -> Array:
        """For each of the coordinates `held`, how the maximum of the quadratic model moves per unit of it."""
        response = np.zeros((held.size, self.objective.size))
        if self.covariance is not None:
            is_moving = self.top.moving[0, held, None]
            response = np.where(is_moving, self._solver(held)[1], -self.top.curvature[0, held] @ self.covariance)
        response[np.arange(held.size), held] = 1.0
        return response

    def at(self, held: Array, values: Array, origins: Array | None = None, tolerance: float = TOLERANCE) -> Points:
        """For each lane the maximum with the coordinate `held` at `values`, reached from `origins` or from the top."""
        with np.errstate(all="ignore"), blas_for(self.objective):
            return self._at(held, values, self.top.x[0 * held] if origins is None else origins, tolerance)

    def curvature_at(self, x: Array) -> Array:
        """As a batch of one. The latest is kept."""
        if self._latest is None or not np.array_equal(self._latest[0], x):
            self._latest = x.copy(), self.objective.derivatives(x[None]).curvature
        return self._latest[1]

    def ways_up(self, held: int, x: Array, value: float, probes: bool) -> Array:
        """Points beside the conditional fit `x` from which a higher one may be reached.

        A systematic that acts the same way up and down can make `x` a saddle, which gradients do not show, or one of
        two maxima. If `probes`, the second is looked for too.
        """
        if not self.objective.has_slopes or not isinstance(self.objective.structure, Dense):
            return x[None][:0]
        box, curvature = self.box.holding(np.arange(x.size) == held), self.curvature_at(x)
        inside = box.free & (box.low < x) & (x < box.high)
        if not inside.any() or not np.isfinite(curvature).all():
            return x[None][:0]
        if not DENSE.factor(curvature, inside[None]).ok[0]:
            bends, axes = principal_axes(curvature[0], inside)
            return box.towards(x, x + np.outer([1, -1], axes[:, 0]))[: 2 * (bends[0] < -1e-6)]
        if not probes or self.covariance is None:
            return x[None][:0]
        # A second maximum lies against the pull. Towards it a profile falls far less than its error, which has grown.
        covariance, before = inverse(curvature, inside[None])[0], self.covariance.diagonal()
        growth = covariance.diagonal() / np.where(before > 0, before, np.inf)
        soft = np.argsort(-growth)[: min(_MOST_PROBED, np.count_nonzero(growth > 1.1))]
        steps = _PROBE * covariance[soft] / np.sqrt(covariance[soft, soft])[:, None]
        points = box.towards(x, x + np.where(x[soft] > self.top.x[0, soft], -1, 1)[:, None] * steps)
        heights, gradients = self.objective.slopes(points) if soft.size else (np.empty(0), points)
        rising = np.nan_to_num(heights - value + np.maximum(np.vecdot(gradients, points - x), 0), nan=-np.inf)
        return points[np.argsort(-rising)[: int((rising > -(_PROBE**2) / 8).any())]]

    def _at(self, held: Array, values: Array, origins: Array, tolerance: float) -> Points:
        lanes = np.arange(held.size)
        starts = self.box.towards(origins, origins + self.response(held) * (values - origins[lanes, held])[:, None])
        starts[lanes, held] = values
        found = Points(starts, np.full(held.size, np.nan), np.full(held.size, np.nan), np.ones(held.size, bool))
        if self.covariance is not None and self.objective.has_slopes:
            unmoved = np.where(held[:, None] == np.arange(starts.shape[1]), starts, origins)
            self._by_gradients(held, unmoved, found, tolerance)
        left, count = np.flatnonzero(np.isnan(found.value)), max(1, _MOST_NUMBERS // self.objective.size**2)
        for at in range(0, left.size, count):
            rows = left[at : at + count]
            self._by_newton(held[rows], values[rows], origins[rows], rows, found)
        return found

    def _by_newton(self, held: Array, values: Array, origins: Array, rows: Array, found: Points) -> None:
        near, mask = self.top[0 * held], held[:, None] == np.arange(self.objective.size)
        near.x = origins.copy()
        targets, tolerance = np.where(mask, values[:, None], origins), max(TOLERANCE, self.objective.tolerance)
        ends = conditional(self.objective, near, self.box, mask, targets, tolerance)
        missing = np.where(ends.status == Status.NO_FINITE_START, -np.inf, np.nan)
        found.x[rows], found.value[rows] = ends.x, np.where(has_height(ends), ends.value, missing)
        found.slope[rows], found.is_regular[rows] = ends.gradient[mask], ends.converged

    def _by_gradients(self, held: Array, unmoved: Array, found: Points, tolerance: float) -> None:
        """Fills in the lanes that converge inside the box."""
        assert self.covariance is not None
        box, covariance, x = self.box, self.covariance, found.x.copy()
        rows, (columns, scaled) = np.arange(held.size), self._solver(held)
        moving = self.top.moving & (held[:, None] != np.arange(x.shape[1]))
        pressed = np.flatnonzero(box.free & ~self.top.moving[0])
        outwards = np.where(x[:, pressed] - box.low[pressed] < box.high[pressed] - x[:, pressed], -1.0, 1.0)
        outwards *= held[:, None] != pressed
        # The inverse curvature of each lane is the covariance plus `left' right`.
        left, right = -columns[:, None], scaled[:, None]

        def ascent(gradient: Array) -> Array:
            gradient = gradient * moving
            return (gradient @ covariance + (DENSE.times(right, gradient)[:, None] @ left)[:, 0]) * moving

        value, gradient = self.objective.slopes(x)
        step = ascent(gradient)
        # Far from the top the predicted point can be worse than no prediction at all.
        if (far := np.flatnonzero(~(np.vecdot(gradient, step) < _FAR**2) & (unmoved != x).any(axis=1))).size:
            other_value, other_gradient = self.objective.slopes(unmoved[far])
            is_better = ~(other_value < value[far])
            for array, other in ((x, unmoved[far]), (value, other_value), (gradient, other_gradient)):
                array[far[is_better]] = other[is_better]
            step = ascent(gradient)
        share = np.ones(held.size)
        for _ in range(_MOST_STEPS):
            gain = np.vecdot(gradient, step)
            share = np.minimum(share, _FAR / np.sqrt(gain))
            ahead = x + share[:, None] * step
            if not (going := box.contains(ahead).all(axis=1)).all():
                share = np.where(going, share, share / 4)
                ahead = x + share[:, None] * step
                going = box.contains(ahead).all(axis=1)
            going &= np.isfinite(value + gain) & (share > 1e-3)
            if (ended := going & (gain < tolerance**2)).any():
                done = ended & (gradient[:, pressed] * outwards >= 0).all(axis=1)
                found.x[rows[done]], found.value[rows[done]] = ahead[done], (value + gain / 2)[done]
                found.slope[rows[done]] = gradient[done, held[rows[done]]]
            if not (going := going & ~ended).any():
                return
            if not going.all():
                rows, x, ahead, value, gradient, step, share, moving, outwards, left, right = (
                    array[going]
                    for array in (rows, x, ahead, value, gradient, step, share, moving, outwards, left, right)
                )
            new_value, new_gradient = self.objective.slopes(ahead)
            better = new_value > value - 1e-9 - 1e-13 * np.abs(value)
            if not better.all():
                new_value = np.where(better, new_value, value)
                ahead, new_gradient = (
                    np.where(better[:, None], *pair) for pair in ((ahead, x), (new_gradient, gradient))
                )
            s, y, plain = ahead - x, gradient - new_gradient, ascent(new_gradient)
            z, bend = step - plain, np.vecdot(s, y)
            b = np.where(bend > 0, 1 / bend, 0.0)[:, None]
            w = b * ((1 + b * np.vecdot(y, z)[:, None]) / 2 * s - z)
            left, right = (
                np.concatenate([old, a[:, None], c[:, None]], 1) for old, a, c in ((left, s, w), (right, w, s))
            )
            step = plain + s * np.vecdot(w, new_gradient)[:, None] + w * np.vecdot(s, new_gradient)[:, None]
            x, value, gradient, share = ahead, new_value, new_gradient, np.where(better, 1.0, 0.3 * share)
