"""Impacts: how far the parameter of interest moves when another one is held an error away from its best value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flatfit.arguments import Setup
from flatfit.frequentist import jobs
from flatfit.frequentist.constraints import constraints_of, pulls_of
from flatfit.frequentist.generation import blocks
from flatfit.frequentist.nearby import Neighbourhood
from flatfit.frequentist.ratio import HIGHER, poi_of
from flatfit.frequentist.recipe import Recipe, with_objective
from flatfit.objective.base import Array
from flatfit.problems import FitError, InputError, Problem, listed
from flatfit.results import Result, Table
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.newton import Solution
from flatfit.solver.wording import problems_of
lazy from flatfit.display import frequentist_plots

_FITS_PER_PIECE = 128


class Shifts(NamedTuple):
    prefit_up: float
    prefit_down: float
    postfit_up: float
    postfit_down: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Impacts(Result, Mapping[str, Shifts]):
    """A dict from the label of each free nuisance parameter to the shifts of `poi`, largest post-fit impact first."""

    poi: str
    shifts: Mapping[str, Shifts]
    #: For a constrained parameter, its distance from the auxiliary measurement and its error, in pre-fit widths.
    pulls: Mapping[str, tuple[float, float]]

    def __getitem__(self, label: str) -> Shifts:
        return self.shifts[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shifts)

    def __len__(self) -> int:
        return len(self.shifts)

    def table(self) -> Table:
        rows = np.array(list(self.values())).reshape(-1, 4)
        return Table(
            f"Impacts on {self.poi}", {"parameter": list(self), **dict(zip(Shifts._fields, rows.T, strict=True))}
        )

    def plot(self, ax: Any = None, *, most: int = 20, **figure: Any) -> Any:
        """The `most` largest impacts, with the pulls over them."""
        return frequentist_plots.impacts(self, ax, most, **figure)


@dataclass
class _ImpactJob(jobs.Job):
    """A piece is a range of the fits, each of which holds one of the coordinates `held` at one of `values`."""

    recipe: Recipe | None
    top: Solution
    held: Array
    values: Array
    label = "impacts"

    @cached_property
    def setup(self) -> Setup:
        assert self.recipe is not None
        setup = self.recipe.setup()
        return with_objective(setup, setup.density.objective)

    @cached_property
    def near(self) -> Neighbourhood:
        return Neighbourhood(self.setup.objective, self.setup.box, self.top)

    def __call__(self, piece: tuple[int, int]) -> jobs.Outcome:
        found = self.near.at(self.held[slice(*piece)], self.values[slice(*piece)])
        return {"first": piece[0], "x": found.x, "value": found.value}


def impacts_of(setup: Setup, maximum: Maximum, poi: str | None, executor: Any, resume: jobs.Resume) -> Impacts:
    coordinates, box = setup.coordinates, setup.box
    name, element = poi_of(setup, poi)
    if "unfinished" in maximum.causes or not np.isfinite(maximum.value):
        raise FitError(list(problems_of(maximum, coordinates)))
    if tied := [
        label
        for label in coordinates.labels_of(np.flatnonzero(box.free))
        if coordinates.own[coordinates.element(label, "")] < 0
    ]:
        raise InputError(f"impacts move one parameter at a time, but the set of {listed(tied)} ties them together")
    elements = np.array(
        [at for at, index in enumerate(coordinates.own) if at != element and index >= 0 and box.free[index]], int
    )
    labels, indices = [coordinates.labels[at] for at in elements], coordinates.own[elements]
    widths = np.nan_to_num(constraints_of(setup, maximum.x)[1])
    steps = np.stack([sign * size for size in (widths, np.sqrt(maximum.covariance.diagonal())) for sign in (1, -1)])
    wanted = maximum.x + steps
    reached = box.towards(maximum.x, wanted)[:, indices].T
    moves = np.isfinite(reached) & (reached != maximum.x[indices, None])
    top = replace(maximum.end[[0]], x=maximum.x[None].copy(), value=np.array([maximum.value]), path=[])
    recipe = None if executor is None and resume is None else Recipe.of(setup)
    job = _ImpactJob(recipe, top, np.broadcast_to(indices[:, None], moves.shape)[moves], reached[moves])
    vars(job)["setup"] = setup
    index, (found, heights) = coordinates.own[element], np.empty((2, job.held.size))
    for _, outcome in jobs.run(job, jobs.ranges(blocks(0, found.size, _FITS_PER_PIECE)), executor, resume):
        rows = slice(outcome["first"], outcome["first"] + outcome["value"].size)
        found[rows], heights[rows] = outcome["x"][:, index] - maximum.x[index], outcome["value"]
    shifts, (failed, higher) = np.where(np.isnan(reached), np.nan, 0.0), np.zeros((2, *moves.shape), bool)
    shifts[moves] = np.where(np.isfinite(heights), found, np.nan)
    failed[moves], higher[moves] = ~np.isfinite(heights), heights > maximum.value + HIGHER
    cut = np.isfinite(reached) & (reached != wanted[:, indices].T)
    problems = [problem for problem in problems_of(maximum, coordinates) if problem.kind != "at_bound"]
    for kind, which, text in (
        ("at_bound", cut, "a full step would leave the range of {}, so it stops at the edge."),
        ("not_converged", failed, "no maximum was found with {} moved, so those impacts are NaN."),
        (
            "not_converged",
            higher,
            "moving {} leads to a higher maximum, so the fit was only a local one. Fit with `search=True`.",
        ),
    ):
        if names := tuple(label for label, row in zip(labels, which, strict=True) if row.any()):
            problems.append(Problem(kind, names, text.format(listed(names))))  # type: ignore[arg-type]
    order = np.argsort(-np.nan_to_num(np.abs(shifts[:, 2:])).max(axis=1).round(10), kind="stable")
    return Impacts(
        poi=name,
        shifts={labels[at]: Shifts(*shifts[at].tolist()) for at in order},
        pulls={label: pull for label, pull in pulls_of(setup, maximum).items() if label != name},
        problems=tuple(problems),
    )
