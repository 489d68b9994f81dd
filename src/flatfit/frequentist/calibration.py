"""The distribution of a test statistic, from toys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flatfit.frequentist import jobs
from flatfit.frequentist.batch import Lanes, fitted_alone
from flatfit.frequentist.generation import MOST_TOYS
from flatfit.frequentist.nearby import TOLERANCE
from flatfit.frequentist.ratio import HIGHER, Ratio, statistic_of
from flatfit.frequentist.recipe import Recipe
from flatfit.frequentist.toys import ToyJob
from flatfit.objective.base import Array
from flatfit.problems import FitError, Problem, whole_number
from flatfit.solver.conditional import has_height, predicted
from flatfit.solver.newton import Solution, Status, climb

#: Statistics nearer than this are equal. Counts give ties, which the fits' tolerance must not break.
_TIE = 1e-4


def maxima(lanes: Lanes, search: bool) -> tuple[Solution, Array]:
    """The free fit of each lane, and its height: NaN where none was found."""
    end = lanes.climbed(np.tile(lanes.setup.start, (len(lanes.arrays[0]), 1)))
    heights = np.where(end.converged, end.value, np.nan)
    for lane in np.flatnonzero(~end.converged | search).tolist():
        found = fitted_alone(lanes.alone(lane), search)
        if not isinstance(found, FitError) and "unfinished" not in found.causes and not found.value < heights[lane]:
            end.assign(lane, found.end)
            end.x[lane], heights[lane] = found.x, found.value if np.isfinite(found.value) else np.nan
    return end, heights


@dataclass
class StatisticJob(ToyJob):
    """For each toy, the statistic that tests `value` of the flat model value `element`."""

    statistic: str = "qtilde"
    element: int = 0
    value: float = 0.0

    def __call__(self, piece: tuple[int, int]) -> jobs.Outcome:
        statistics = np.empty(piece[1] - piece[0])
        for sets in self.generator(*piece):
            statistics[sets.rows] = self._statistics(self.lanes(sets))
        return {"first": piece[0], "statistics": statistics}

    def _statistics(self, lanes: Lanes) -> Array:
        index = self.setup.coordinates.own[self.element]
        free, top = maxima(lanes, bool(self.search))
        best, drop = free.x[:, index].copy(), np.where(np.isnan(top), np.nan, 0.0)
        needed = np.isfinite(top) & (statistic_of(self.statistic, 1.0, best, self.value) > 0) & (best != self.value)
        if (rows := np.flatnonzero(needed)).size:
            x, heights = self._conditional(lanes, free[rows], rows, index)
            if (higher := np.flatnonzero(heights > top[rows] + HIGHER)).size:
                again = lanes.climbed(x[higher], rows[higher])
                best[rows[higher]] = again.x[:, index]
                top[rows[higher]] = np.where(has_height(again), again.value, np.nan)
            drop[rows] = np.maximum(top[rows] - heights, 0.0)
        return np.where(np.isnan(drop), np.nan, statistic_of(self.statistic, 2 * drop, best, self.value))

    def _conditional(self, lanes: Lanes, free: Solution, rows: Array, index: int) -> tuple[Array, Array]:
        objective, box = lanes.setup.objective, lanes.setup.box
        held = np.broadcast_to(np.arange(objective.size) == index, free.x.shape)
        starts = predicted(objective, free, box, held, np.where(held, self.value, free.x))
        tolerance = max(TOLERANCE, objective.tolerance)
        end = climb(objective, starts, box.holding([index]), lanes=rows, tolerance=tolerance, is_near=True)
        heights = np.where(has_height(end), end.value, np.nan)
        for at in np.flatnonzero(~has_height(end)):
            alone = lanes.alone(rows[at])
            alone = replace(alone, box=box.holding([index]), start=np.where(held[at], self.value, alone.start))
            found = fitted_alone(alone, False)
            if isinstance(found, FitError):
                heights[at] = -np.inf if end.status[at] == Status.NO_FINITE_START else np.nan
            elif "unfinished" not in found.causes:
                end.x[at], heights[at] = found.x, found.value
        return end.x, heights


@dataclass
class Toys:
    """How many toys to draw under each hypothesis, and who fits them."""

    count: int
    seed: int
    executor: Any

    def __post_init__(self) -> None:
        whole_number(self.count, "toys", 1, MOST_TOYS)

    def statistics(self, ratio: Ratio, statistic: str, value: float, x: Array, stream: str) -> Array:
        """Of toys that are drawn at the coordinates `x`. NaN stands for a toy whose fits failed."""
        coordinates, recipe = ratio.setup.coordinates, Recipe.of(ratio.setup)
        recipe = replace(recipe, choices=replace(recipe.choices, start=np.nan * recipe.choices.start))
        element = coordinates.element(ratio.name, "`poi`")
        job = StatisticJob(
            recipe, coordinates.to_model(x[None])[0], self.seed, ratio.search, stream, statistic, element, value
        )
        return self.gathered(job)

    def gathered(self, job: ToyJob) -> Array:
        found = np.empty(self.count)
        for _, outcome in jobs.run(job, job.pieces(0, self.count), self.executor):
            found[outcome["first"] :][: outcome["statistics"].size] = outcome["statistics"]
        return found


def share_above(statistics: Array, observed: Any) -> Any:
    """Among the toys that were fitted, the share whose statistic is at least `observed`."""
    ordered = np.sort(statistics[~np.isnan(statistics)])
    share = 1 - np.searchsorted(ordered, np.asarray(observed) - _TIE) / (ordered.size or np.nan)
    return np.where(np.isnan(observed), np.nan, share)[()]


def failures(statistics: Array, p_value: float, labels: tuple[str, ...]) -> Iterator[Problem]:
    """Toys whose fits failed matter once they could move the p-value by more than its Monte Carlo error."""
    failed = int(np.isnan(statistics).sum())
    if failed and not failed <= np.sqrt(p_value * (1 - p_value) * statistics.size) / 2:
        message = (
            f"the fits of {failed:,} of {statistics.size:,} toys failed, and are left out. "
            "Give `bounds` that keep the model valid."
        )
        yield Problem("not_converged", labels, message)
