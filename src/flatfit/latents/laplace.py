"""Laplace's approximation of the integral over the hidden draws, and its exact gradient, at given parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flatfit.latents.programs import Programs
from flatfit.objective.base import Array, Box, Derivatives, Objective
from flatfit.objective.sparse.factorisation import Factorisation
from flatfit.solver.newton import Status, climb

#: How near the mode must be, in standard deviations. The log determinant feels that distance in first order.
TOLERANCE = 1e-7
#: A predicted mode is corrected by full Newton steps while each gains much. Otherwise the solver takes over.
_MOST_CORRECTIONS = 8
#: Only absurd parameters need many steps, so a large model gives up on them sooner.
_MOST_WORK = 3e8


@dataclass
class Integral:
    """For each lane. `value` is NaN where the draws have no regular mode."""

    value: Array
    gradient: Array
    mode: Array
    #: Of the curvature at the mode.
    factors: Factorisation


class _Draws(Objective):
    """The joint density as a function of the draws. Each lane has its own parameters."""

    def __init__(self, programs: Programs, x: Array, data: Sequence[Array]) -> None:
        self.programs, self.x, self.data = programs, x, data
        self.size, self.structure = programs.u.size, programs.structure

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self.programs.value(self.x[lanes], x, *(array[lanes] for array in self.data))[0]

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return Derivatives(*self.programs.second_order(self.x[lanes], x, *(array[lanes] for array in self.data)))


class Laplace:
    name = "laplace"

    def __init__(self, programs: Programs) -> None:
        self.programs, self.work = programs, programs.work
        #: How many numbers one lane holds at once.
        self.entries = programs.structure.entries

    def _climbed(self, x: Array, start: Array, data: Sequence[Array]) -> Array:
        """The modes, from the better of each start and the origin. NaN where the solver finds none."""
        draws, lanes = _Draws(self.programs, x, data), np.arange(len(x))
        if start.any():
            start = np.where(
                (draws.values(start, lanes) > np.nan_to_num(draws.values(0 * start, lanes), nan=-np.inf))[:, None],
                start,
                0.0,
            )
        steps = int(np.clip(_MOST_WORK / self.programs.work, 25, 100))
        end = climb(draws, start, Box.unbounded(draws.size), tolerance=0.03, is_near=True, most_steps=steps)
        return np.where((end.status == Status.CONVERGED)[:, None], end.x, np.nan)

    def expansion(
        self, x: Array, start: Array, data: Sequence[Array], tolerance: float, known: Factorisation | None = None
    ) -> Integral:
        """Without the gradient. `start` predicts the modes, and `known` may save factoring the same matrix again.

        All lanes take the same steps, so that what is left of the error cancels in differences between them.
        """
        programs, u = self.programs, np.array(start)
        last, height, before = u, np.full(len(x), -np.inf), np.full(len(x), np.inf)
        has_climbed = np.zeros(len(x), bool)
        for count in range(2 * _MOST_CORRECTIONS):
            value, slope, matrix = programs.second_order(x, u, *data)
            is_same = known is not None and programs.is_gaussian and np.array_equal(known.matrices, matrix)
            factors = known if known is not None and is_same else Factorisation(programs.structure, matrix)
            step = factors.solve(slope)
            squared = np.vecdot(step, slope)
            is_done = is_valid = factors.ok & np.isfinite(value + squared)
            if programs.is_gaussian:
                break
            # Rounding ends the fall of the decrement, sooner if the draws are far from zero in their own errors.
            is_falling = squared < 0.5 * before
            is_done = is_valid & ((squared <= tolerance**2) | (~is_falling & (squared < 1e-8)))
            if is_done.all():
                break
            has_risen = (value > height) | (before < 1e-2)
            is_astray = ~is_done & ~(is_valid & is_falling & has_risen & (has_climbed | (count < _MOST_CORRECTIONS)))
            if (is_done | (is_astray & has_climbed)).all():
                break
            last = np.where(has_risen[:, None], u, last)
            u, height, before = np.where(is_astray[:, None], last, u + step), value, np.where(is_done, 0.0, squared)
            if (rows := np.flatnonzero(is_astray & ~has_climbed)).size:
                u[rows] = self._climbed(x[rows], np.nan_to_num(u[rows]), [array[rows] for array in data])
                has_climbed[rows], height[rows], before[rows] = True, -np.inf, np.inf
        mode = u + step
        if programs.is_gaussian and (squared > 1e3 * (1 + np.abs(value + squared / 2))).any():
            value, squared = programs.value(x, mode, *data)[0], 0 * squared  # the sum would cancel
        value = value + (squared - factors.log_pivots.sum(axis=1) + u.shape[1] * math.log(2 * math.pi)) / 2
        return Integral(np.where(is_done, value, np.nan), step, mode, factors)

    def values(self, x: Array, start: Array, data: Sequence[Array]) -> Array:
        return self.expansion(x, start, data, TOLERANCE).value

    def __call__(
        self, x: Array, start: Array, data: Sequence[Array], tolerance: float, known: Factorisation | None = None
    ) -> Integral:
        found = self.expansion(x, start, data, tolerance, known)
        last_step = found.gradient
        found.gradient, *others = self.programs.with_trace(x, found.mode, found.factors.inverse, *data)
        if not self.programs.is_gaussian:  # the mode moves with the parameters, and the determinant with the mode
            (by_draws,) = others
            found.value += np.vecdot(by_draws, last_step)
            found.gradient = (
                found.gradient + self.programs.mixed(x, found.mode, found.factors.solve(by_draws), *data)[0]
            )
        return found
