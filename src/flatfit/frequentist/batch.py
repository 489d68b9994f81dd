"""Fits of many data sets at once. A lane that is not plainly regular is fitted again alone, as `fit` would."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flatfit.arguments import Setup
from flatfit.frequentist.nearby import TOLERANCE
from flatfit.frequentist.recipe import with_objective
from flatfit.objective.base import Array
from flatfit.objective.staged import StagedObjective
from flatfit.problems import FitError, Problem
from flatfit.solver import errors
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.newton import Solution, blas_for, climb
from flatfit.solver.wording import problems_of

_MOST_STEPS = 60


@dataclass
class Estimates:
    """For each lane the flat model values, their errors and the height of the maximum. NaN is undetermined."""

    values: Array
    errors: Array
    logdensity: Array
    #: Which model values are on an end of their range, in the lanes that have no entry in `problems`.
    on_end: Array
    problems: dict[int, list[Problem]]

    @classmethod
    def empty(cls, count: int, size: int) -> Estimates:
        values, errors = np.full((2, count, size), np.nan)
        return cls(values, errors, np.full(count, np.nan), np.zeros((count, size), bool), {})

    def enter(self, row: int, setup: Setup, found: Maximum | FitError) -> None:
        if isinstance(found, FitError):
            self.problems[row] = list(found.problems)
            return
        coordinates = setup.coordinates
        self.problems[row] = list(problems_of(found, coordinates))
        if "unfinished" not in found.causes:
            self.values[row], self.logdensity[row] = coordinates.reported(found.x, found.limit), found.value
            self.errors[row] = np.sqrt(
                coordinates.model_covariance(found.x[None], found.covariance[None])[0].diagonal()
            )


def fitted_alone(setup: Setup, search: bool | None) -> Maximum | FitError:
    """With `search` False, a search still follows a climb that fails."""
    try:
        found = setup.solve(search)[1]
        return setup.solve(True)[1] if search is False and "unfinished" in found.causes else found
    except FitError as error:
        return fitted_alone(setup, True) if search is False else error


@dataclass
class Lanes:
    """`setup.objective` has a lane for each of the data sets in `arrays`."""

    setup: Setup
    arrays: list[Array]

    def alone(self, lane: int) -> Setup:
        arrays = [array[lane : lane + 1] for array in self.arrays]
        return with_objective(self.setup, self.setup.objective.with_data(arrays))

    def climbed(self, starts: Array, lanes: Array | None = None) -> Solution:
        objective = self.setup.objective
        tolerance = max(TOLERANCE, objective.tolerance)
        return climb(objective, starts, self.setup.box, lanes=lanes, tolerance=tolerance, most_steps=_MOST_STEPS)

    def estimate(self, into: Estimates, rows: Array, search: bool | None) -> None:
        setup = self.setup
        if search is None:
            search = not (setup.given[setup.box.free].all() or setup.objective.has_one_maximum())
        left = np.arange(rows.size)
        # With hidden draws each fit has its own inner climbs, and its own check of the integral.
        if not search and isinstance(setup.objective, StagedObjective):
            left = np.setdiff1d(left, self._estimate_regular(into, rows))
        for lane in left.tolist():
            into.enter(int(rows[lane]), setup, fitted_alone(self.alone(lane), search))

    def _estimate_regular(self, into: Estimates, rows: Array) -> Array:
        """Gives the lanes that are settled."""
        box, coordinates = self.setup.box, self.setup.coordinates
        end = self.climbed(np.tile(self.setup.start, (rows.size, 1)))
        lanes = np.flatnonzero(end.converged)
        if not lanes.size:
            return lanes
        end = end[lanes]
        with blas_for(self.setup.objective):
            covariance = errors.covariances(end.curvature, box.free, end.moving)
        # An end of the box that is hardly pressed against may cut a ridge.
        is_pressed = np.square(end.gradient) > 1e-10 * np.abs(end.curvature.diagonal(0, 1, 2))
        regular = (errors.inflation(end.curvature, covariance) < errors.doubtful(self.setup.objective)) & (
            end.moving | is_pressed | ~box.free
        ).all(axis=1)
        x, covariance, at = end.x[regular], covariance[regular], rows[lanes[regular]]
        on_end = errors.on_ends(x, box, end.moving[regular], covariance, self.setup.objective.tolerance)
        into.values[at] = np.where(
            coordinates.own >= 0,
            np.where(on_end, errors.nearest_end(x, box), x)[:, coordinates.own],
            coordinates.to_model(x),
        )
        into.errors[at] = np.sqrt(coordinates.model_covariance(x, covariance).diagonal(0, 1, 2))
        into.logdensity[at] = end.value[regular]
        for index in np.flatnonzero(on_end.any(axis=0)).tolist():
            into.on_end[at] |= on_end[:, index, None] & np.isin(coordinates.labels, coordinates.labels_of([index]))
        return lanes[regular]
