"""`toys`: pseudo-experiments, each drawn and fitted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flatfit.arguments import Choices, Model, Setup, Values, box_and_start
from flatfit.frequentist import jobs
from flatfit.frequentist.batch import Estimates, Lanes
from flatfit.frequentist.experiment import DataSets, Experiment, without_padding
from flatfit.frequentist.fits import Fits, assembled, outcome_of
from flatfit.frequentist.generation import MOST_TOYS, Generator, block_size, blocks
from flatfit.frequentist.recipe import Recipe, module_of, with_integration
from flatfit.objective.base import Array
from flatfit.objective.coordinates import Coordinates
from flatfit.problems import InputError, listed, warn_of, whole_number
from flatfit.provenance import recorded
from flatfit.results import Result
from flatppl.api.literals import as_python
from flatppl.executors.numpy_executor import Backend


@dataclass
class ToyJob(jobs.Job):
    """Toys that are drawn at the flat model values `truth`. A piece is a range of their numbers."""

    recipe: Recipe
    truth: Array
    seed: int
    search: bool | None = None
    stream: str = "toys"
    label = "toys"

    @cached_property
    def setup(self) -> Setup:
        """What has no start of its own starts from the truth."""
        setup = self.recipe.setup()
        truth = setup.box.towards(setup.start, _coordinates_of(self.truth, setup.coordinates))
        start = np.where(setup.given | ~setup.box.free, setup.start, truth)
        return replace(setup, start=start, given=np.ones(start.size, bool))

    @cached_property
    def generator(self) -> Generator:
        x = _coordinates_of(self.truth, self.setup.coordinates)
        return Generator(Experiment.of(self.setup.density), x, self.seed, self.stream)

    def pieces(self, first: int, count: int) -> list[jobs.Piece]:
        return jobs.ranges(blocks(first, count, block_size(self.truth.size, self.generator.size)))

    def lanes(self, sets: DataSets) -> Lanes:
        return Lanes(replace(self.setup, objective=self.generator.experiment.objective(sets)), sets.arrays)

    def __call__(self, piece: tuple[int, int]) -> jobs.Outcome:
        estimates = Estimates.empty(piece[1] - piece[0], self.truth.size)
        for sets in self.generator(*piece):
            self.lanes(sets).estimate(estimates, sets.rows, self.search)
        return outcome_of(estimates, piece[0], self.setup.coordinates.labels)


def _coordinates_of(truth: Array, coordinates: Coordinates) -> Array:
    try:
        return box_and_start(coordinates, Choices(truth, *np.full((3, truth.size), np.nan)))[1]
    except InputError as error:
        raise InputError(
            str(error).replace("start or fixed value", "true value").replace(" or its bounds", "")
        ) from None


def _job(recipe: Recipe, truth: Any, start: Values, seed: int, search: bool | None) -> ToyJob:
    coordinates, choices = recipe.setup().coordinates, recipe.choices
    flat = coordinates.spread(truth.values if isinstance(truth, Result) else truth, "`truth`")  # type: ignore[attr-defined]
    for default in (choices.fixed, choices.start):
        flat = np.where(np.isnan(flat), default, flat)
    if missing := [coordinates.labels[at] for at in np.flatnonzero(np.isnan(flat))]:
        raise InputError(f"`truth` has no value for {listed(missing)}")
    own_starts = replace(choices, start=coordinates.spread(start, "`start`"))
    return ToyJob(replace(recipe, choices=own_starts), flat, seed, search)


@recorded
def toys(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    truth: Any = None,
    n: int = 1000,
    seed: int = 0,
    first: int = 0,
    search: bool | None = None,
    integrate: str = "auto",
    executor: Any = None,
    resume: jobs.Resume = None,
    backend: Backend = None,
) -> Fits:
    """Draws the toys numbered `first` to `first + n - 1` at `truth`, and fits each. No observed data are needed.

    `truth` is a dict or a `Fit`; what it leaves out comes from `fixed`, `start` or an imported file. Every observation
    fluctuates, auxiliary ones too. The fits start from the truth, and search further only if they fail or if `search`.
    """
    first = whole_number(first, "first", 0, MOST_TOYS - 1)
    n = whole_number(n, "n", 1, MOST_TOYS - first)
    recipe = Recipe.without_data(module_of(model, target, data, "toys"), target, start, fixed, bounds, backend)
    job = _job(replace(recipe, choices=with_integration(recipe.choices, integrate)), truth, start, seed, search)
    coordinates = job.setup.coordinates
    result = assembled(
        jobs.run(job, job.pieces(first, n), executor, resume),
        first,
        n,
        coordinates,
        target=recipe.target,
        truth=coordinates.named(job.truth),
        seed=int(seed),
        _identity=job.identity(),
    )
    warn_of(result.problems)
    return result


def toy_data(
    model: Model, target: str | None = None, *, data: Any = None, truth: Any = None, number: int = 0, seed: int = 0
) -> list[Any]:
    """The data of one toy, as `toys` draws it: an array or a dict of arrays for each `likelihoodof`."""
    number = whole_number(number, "number", 0, MOST_TOYS - 1)
    recipe = Recipe.without_data(module_of(model, target, data, "toy_data"), target, None, None, None, None)
    (sets,) = _job(recipe, truth, None, seed, None).generator(number, number + 1)
    return [as_python(item) for item in without_padding(sets, 0).items]
